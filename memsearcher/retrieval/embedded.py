"""A search server on loopback, in a child process that cannot outlive its parent."""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from memsearcher.errors import ServiceError, UserError
from memsearcher.retrieval.manifest import Manifest


@contextmanager
def embedded_retriever(folder: Path) -> Iterator[str]:
    """Serve an index folder on a free port while the block runs, and give its URL."""
    Manifest.load(folder)
    command = [sys.executable, "-m", __name__, str(folder)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout is not None
            report = child.stdout.readline().strip()
            if not report.startswith("http://"):
                raise ServiceError(report or f"The retriever for {folder} stopped while starting. Its log is above.")
            yield report
        finally:
            child.kill()


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # Returns when the parent's end of the pipe closes, however the parent ends.
    os._exit(0)


def _main(folder: Path) -> None:
    """Tells the parent one line: the URL, or why there is none."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    report = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    from memsearcher.retrieval.index import Index
    from memsearcher.retrieval.server import serve

    try:
        index = Index(folder)
    except (UserError, OSError) as error:
        print(error, file=report, flush=True)
        return
    listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", file=report, flush=True)
    serve(index, listener)


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
