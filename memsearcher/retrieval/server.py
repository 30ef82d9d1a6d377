"""The search server, with the routes and replies of the authors' retriever."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

from memsearcher import __version__
from memsearcher.retrieval.index import Index


class _Options(BaseModel):
    top_n: int = Field(default=10, ge=1)
    return_score: bool = False


class SearchRequest(_Options):
    query: str


class BatchSearchRequest(_Options):
    query: list[str]


def create_app(index: Index) -> FastAPI:
    # The interactive docs are off because their page loads scripts from the internet.
    app = FastAPI(title="MemSearcher retriever", version=__version__, docs_url=None, redoc_url=None)
    searcher = ThreadPoolExecutor(1)  # One thread owns the index, and the event loop stays free for /health.

    async def find(queries: list[str], top_n: int) -> tuple[list[list[dict[str, str]]], list[list[float]]]:
        if not queries or not all(query.strip() for query in queries):
            raise HTTPException(400, "The query is blank.")
        encodable = [query.encode(errors="replace").decode() for query in queries]
        found = await asyncio.get_running_loop().run_in_executor(searcher, index.search, encodable, top_n)
        return [[vars(passage) for passage, _ in hits] for hits in found], [[s for _, s in hits] for hits in found]

    @app.exception_handler(RequestValidationError)
    async def refuse(_: Request, error: RequestValidationError) -> JSONResponse:
        """FastAPI's own reply repeats the input, and fails with a 500 where that is NaN or not valid Unicode."""
        return JSONResponse({"detail": [{key: e[key] for key in ("type", "loc", "msg")} for e in error.errors()]}, 422)

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "healthy", "index": index.manifest.describe()}

    @app.post("/search")
    async def search(request: SearchRequest) -> JSONResponse:
        (passages,), (scores,) = await find([request.query], request.top_n)
        return JSONResponse([passages, scores] if request.return_score else passages)

    @app.post("/batch_search")
    async def batch_search(request: BatchSearchRequest) -> JSONResponse:
        passages, scores = await find(request.query, request.top_n)
        return JSONResponse([passages, scores] if request.return_score else passages)

    return app


def serve(index: Index, listener: socket.socket) -> None:
    """Answer on an open socket until the process is told to stop."""
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on sockets that it opens.
    config = uvicorn.Config(create_app(index), log_level="warning", access_log=False, timeout_keep_alive=75)
    uvicorn.Server(config).run([listener])
