"""The search server, with the routes and replies of the authors' retriever and of Search-R1's."""

import socket
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, BeforeValidator, Field

from memsearcher.retrieval.batcher import Batcher, Busy
from memsearcher.retrieval.client import KEY_VARIABLE
from memsearcher.retrieval.index import Found, Index
from memsearcher.retrieval.metrics import Metrics
from memsearcher.utils.http_server import guarded_routes, new_app, server_for
from memsearcher.utils.text import encodable

# The `original` protocol may ask for this much, and Search-R1 sends a whole step's queries in one request.
MAX_QUERY_CHARS, MAX_TOP_N, MAX_QUERIES = 32_768, 1_000, 8_192
MAX_PASSAGES, MAX_BODY_BYTES = 100_000, 8 * 2**20

_Query = Annotated[
    str, Field(max_length=MAX_QUERY_CHARS), BeforeValidator(lambda text: encodable(text) if type(text) is str else text)
]
_Queries = Annotated[list[_Query], Field(max_length=MAX_QUERIES)]
_TopN = Annotated[int, Field(ge=1, le=MAX_TOP_N)]


class _Options(BaseModel):
    top_n: _TopN = 10
    return_score: bool = False


class SearchRequest(_Options):
    query: _Query


class BatchSearchRequest(_Options):
    query: _Queries


class RetrieveRequest(BaseModel):
    queries: _Queries
    topk: _TopN | None = None
    return_scores: bool = False


def create_app(index: Index, cache_mb: int = 64) -> FastAPI:
    app, routes = new_app("MemSearcher retriever", MAX_BODY_BYTES), guarded_routes(KEY_VARIABLE)
    batcher = Batcher(index.search, cache_mb * 10**6, metrics := Metrics())

    async def find(queries: list[str], top_n: int) -> list[Found]:
        if len(queries) * top_n > MAX_PASSAGES:
            raise HTTPException(422, f"A request may ask for {MAX_PASSAGES:,} passages in all. Split it.")
        try:
            with metrics.request_seconds.time():
                return await batcher.find(queries, top_n)
        except Busy:
            metrics.busy.inc()
            raise HTTPException(503, "Too many queries are waiting.", {"Retry-After": "5"}) from None

    async def find_as_the_authors(queries: list[str], top_n: int) -> tuple[list[Any], list[Any]]:
        if not queries or not all(query.strip() for query in queries):
            raise HTTPException(400, "The query is blank.")
        found = await find(queries, top_n)
        return [[vars(passage) for passage, _ in hits] for hits in found], [[s for _, s in hits] for hits in found]

    @routes.post("/search")
    async def search(request: SearchRequest) -> JSONResponse:
        (passages,), (scores,) = await find_as_the_authors([request.query], request.top_n)
        return JSONResponse([passages, scores] if request.return_score else passages)

    @routes.post("/batch_search")
    async def batch_search(request: BatchSearchRequest) -> JSONResponse:
        passages, scores = await find_as_the_authors(request.query, request.top_n)
        return JSONResponse([passages, scores] if request.return_score else passages)

    @routes.post("/retrieve")
    async def retrieve(request: RetrieveRequest) -> JSONResponse:
        """Search-R1's trainer passes on whatever its policy wrote, so blank queries and an empty list are served."""
        found = await find(request.queries, request.topk or 3)
        if request.return_scores:
            return JSONResponse({"result": [[{"document": vars(p), "score": s} for p, s in hits] for hits in found]})
        return JSONResponse({"result": [[vars(passage) for passage, _ in hits] for hits in found]})

    @routes.get("/metrics")
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "healthy", "index": index.description}

    @app.exception_handler(RequestValidationError)
    async def refuse(_: Request, error: RequestValidationError) -> JSONResponse:
        """FastAPI's own reply repeats the input, and fails with a 500 where that is NaN or not valid Unicode."""
        return JSONResponse({"detail": [{k: own[k] for k in ("type", "loc", "msg")} for own in error.errors()]}, 422)

    app.include_router(routes)
    return app


def serve(index: Index, listener: socket.socket, cache_mb: int = 64) -> None:
    """Answer on an open socket until the process is told to stop."""
    server_for(create_app(index, cache_mb), listener).run([listener])
