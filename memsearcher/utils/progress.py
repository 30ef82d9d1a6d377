"""Progress as a bar in a terminal, and as plain lines in a log file."""

import logging
import sys
import time
from datetime import timedelta

from tqdm import tqdm

log = logging.getLogger(__name__)


class Progress:
    """A log gets the first and the last advance, and at most one every `interval` seconds between them."""

    def __init__(self, label: str, total: int, done: int = 0, interval: float = 5.0) -> None:
        self._label, self._total, self._interval = label, total, interval
        self._done = done
        self._first: tuple[float, int] | None = None  # The time and the count at the first advance.
        self._logged = -float("inf")
        self._bar = None
        if done < total and sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
            self._bar = tqdm(desc=label, total=total, initial=done, unit="", unit_scale=total > 1e6, dynamic_ncols=True)

    def advance(self, count: int = 1, note: str = "") -> None:
        self._done += count
        if self._bar is not None:
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(count)
            if self._done >= self._total:
                self._bar.close()
            return
        now = time.monotonic()
        if self._done < self._total and now - self._logged < self._interval:
            return
        self._logged, estimate = now, ""
        # The pace leaves out the first advance, which also pays for whatever came before the work.
        since, done_then = self._first = self._first or (now, self._done)
        if self._done > done_then:
            pace = (now - since) / (self._done - done_then)
            estimate = f"{timedelta(seconds=round(pace * (self._total - self._done)))} left"
        log.info("  ".join(filter(None, [f"{self._label} {self._done}/{self._total}", note, estimate])))

    def advance_to(self, done: int) -> None:
        if done > self._done:
            self.advance(done - self._done)
