"""What the retriever's server and the agent's share: the socket, the key and the size limit."""

import hmac
import socket
from typing import Any

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from memsearcher import __version__
from memsearcher.utils.errors import UserError
from memsearcher.utils.http_client import api_key


def listen(host: str, port: int) -> socket.socket:
    """Call it before anything loads, which can take long."""
    try:
        return socket.create_server((host, port), backlog=2048)
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on {host}:{port} ({error}). Try another --port.") from error


def new_app(title: str, max_body_bytes: int) -> FastAPI:
    # The interactive docs are off because their page loads scripts from the internet.
    app = FastAPI(title=title, version=__version__, docs_url=None, redoc_url=None)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=max_body_bytes)
    return app


def guarded_routes(key_variable: str) -> APIRouter:
    """If that environment variable is set, its value is the key that these routes need."""
    key = api_key(key_variable)

    async def check_key(request: Request) -> None:
        if not hmac.compare_digest(request.headers.get("Authorization", "").encode(), f"Bearer {key}".encode()):
            advice = f"This server needs its key. Set {key_variable} to it, or send it as a bearer token"
            raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})

    return APIRouter(dependencies=[Depends(check_key)] if key else [])


def server_for(app: FastAPI, listener: socket.socket, **options: Any) -> uvicorn.Server:
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on sockets that it opens.
    return uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False, timeout_keep_alive=75, **options))
