"""Where a step's time goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class PhaseTimer:
    def __init__(self) -> None:
        self._seconds = dict.fromkeys(("rollout", "learn", "sync", "save"), 0.0)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._seconds[name] += time.monotonic() - started

    def take(self) -> dict[str, float]:
        """The seconds since the last call, as metrics."""
        seconds, self._seconds = self._seconds, dict.fromkeys(self._seconds, 0.0)
        return {f"time_{name}": value for name, value in seconds.items()}
