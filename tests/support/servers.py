"""A scripted HTTP server on loopback, for faults and exact replies."""

import asyncio
import socket
import threading
from contextlib import contextmanager

from aiohttp import web


@contextmanager
def scripted_server(handler):
    """Answer every request with `await handler(request)`, and give the URL."""
    loop, listener = asyncio.new_event_loop(), socket.create_server(("127.0.0.1", 0), backlog=1024)
    thread = threading.Thread(target=loop.run_forever, daemon=True)

    async def start():
        runner = web.ServerRunner(web.Server(handler, handler_cancellation=True), shutdown_timeout=0.1)
        await runner.setup()
        await web.SockSite(runner, listener).start()
        return runner

    thread.start()
    runner = asyncio.run_coroutine_threadsafe(start(), loop).result()
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
