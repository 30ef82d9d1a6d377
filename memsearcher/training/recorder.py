"""What a run reports as it goes: the console, `metrics.jsonl`, the other loggers and saved rollouts."""

import logging
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Self

from memsearcher.files import FORMAT_VERSION, json_line, write_text
from memsearcher.progress import Progress
from memsearcher.training import health
from memsearcher.training.config import Config
from memsearcher.training.folder import StepLog
from memsearcher.training.group import Group
from memsearcher.training.layout import METRICS, ROLLOUTS, VALIDATION, rollout_files
from memsearcher.training.loggers import LOGGERS
from memsearcher.training.stopping import write_patiently

log = logging.getLogger(__name__)

_PHASES = ("rollout", "learn", "sync", "save")
_ON_CONSOLE = ("reward", "em", "turns", "format_failures", "tied_groups", "kl")


class Recorder:
    def __init__(self, config: Config, steps: range) -> None:
        """Drops the lines and rollouts of steps after the last checkpoint, because those steps are done again."""
        self._config, run = config, config.save_path
        done, minutes = steps.start - 1, config.recovery.wait_minutes
        self._metrics, self._validation = (StepLog(run / name, done, minutes) for name in (METRICS, VALIDATION))
        for step, file in rollout_files(run).items():
            if step >= steps.start:
                file.unlink()
        self.validated = {line["step"]: line["em"] for line in self._validation.kept}
        self._first, self._last = self._metrics.kept[: health.WINDOW], deque(self._metrics.kept, health.WINDOW)
        self._warned: dict[str, str] = {}
        self._seconds = dict.fromkeys(_PHASES, 0.0)
        self._progress = Progress("GRPO", steps.stop - 1, done=done) if "console" in config.logger else None
        self._closing = ExitStack()
        self._loggers = {
            name: self._closing.enter_context(LOGGERS[name](config)) for name in LOGGERS if name in config.logger
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # A logger that met a full disk raises that again.
            self._closing.close()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time a block. It is reported with the next `record`."""
        started = time.monotonic()
        yield
        self._seconds[name] += time.monotonic() - started

    def record(self, step: int, groups: Sequence[Group], metrics: dict[str, float]) -> None:
        metrics = metrics | {f"time_{name}": seconds for name, seconds in self._seconds.items()}
        self._seconds = dict.fromkeys(_PHASES, 0.0)
        self._metrics.append(step, {"reward": None, "loss": None} | metrics)  # No loss if all was skipped.
        every, stamp = self._config.rollout.save_every, {"step": step, "format_version": FORMAT_VERSION}
        if every and (step == 1 or step % every == 0):
            rows = (stamp | {"group": index} | row for index, group in enumerate(groups) for row in group.rows())
            path, text = self._config.save_path / ROLLOUTS / f"step_{step}.jsonl", "".join(map(json_line, rows))
            write_patiently(path, lambda: write_text(path, text), self._config.recovery.wait_minutes)
        self._tell_loggers(step, metrics)
        if self._progress:
            self._progress.advance(note="  ".join(f"{n} {metrics[n]:.3f}" for n in _ON_CONSOLE if n in metrics))
        self._watch(step, metrics)

    def record_validation(self, step: int, scores: dict[str, float]) -> None:
        self._validation.append(step, scores)
        self.validated[step] = scores["em"]
        self._tell_loggers(step, {f"validation_{name}": value for name, value in scores.items()})

    def _tell_loggers(self, step: int, metrics: dict[str, float]) -> None:
        for name, logger in list(self._loggers.items()):
            try:
                logger(step, metrics)
            except Exception as error:  # Whatever it is, it is not worth a run.
                log.warning("The %s logger failed (%s), and is off from now on. %s goes on.", name, error, METRICS)
                del self._loggers[name]

    def _watch(self, step: int, metrics: dict[str, float]) -> None:
        """Each warning is given when its sign appears, not at every step while it lasts."""
        self._first = [*self._first, metrics][: health.WINDOW]
        self._last.append(metrics)
        found = health.warnings(self._first, self._last)
        for kind in found.keys() - self._warned.keys():
            log.warning("Warning at step %d: %s", step, found[kind])
        self._warned = found
