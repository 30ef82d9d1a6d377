"""Progress as plain log lines, which read the same in a terminal and in a scheduler's log file."""

import logging
import time
from datetime import timedelta

log = logging.getLogger(__name__)


class Progress:
    """Logs the first and the last advance, and at most one every `interval` seconds between them."""

    def __init__(self, label: str, total: int, done: int = 0, interval: float = 5.0) -> None:
        self._label, self._total, self._interval = label, total, interval
        self._done = self._done_at_start = done
        self._started = time.monotonic()
        self._logged = -float("inf")

    def advance(self, count: int = 1, note: str = "") -> None:
        self._done += count
        now = time.monotonic()
        if self._done < self._total and now - self._logged < self._interval:
            return
        self._logged = now
        pace = (now - self._started) / (self._done - self._done_at_start)
        left = timedelta(seconds=round(pace * (self._total - self._done)))
        log.info("  ".join(filter(None, [f"{self._label} {self._done}/{self._total}", note, f"{left} left"])))

    def advance_to(self, done: int) -> None:
        if done > self._done:
            self.advance(done - self._done)
