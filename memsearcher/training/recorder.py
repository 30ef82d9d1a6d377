"""What a run reports as it goes: the console, `metrics.jsonl`, TensorBoard and saved rollouts."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self

from tensorboard.summary import Writer

from memsearcher.files import FORMAT_VERSION, json_line, write_text
from memsearcher.progress import Progress
from memsearcher.training.config import Config
from memsearcher.training.folder import METRICS, ROLLOUTS
from memsearcher.training.group import Group, describe

_PHASES = ("rollout", "learn", "sync", "save")
_ON_CONSOLE = ("reward", "em", "turns", "format_failures", "tied_groups", "kl")


class Recorder:
    def __init__(self, config: Config, steps: range) -> None:
        """Drops the lines and rollouts of steps after the last checkpoint, because those steps are done again."""
        self._config = config
        self._metrics = config.save_path / METRICS
        lines = self._metrics.read_text().splitlines(keepends=True) if self._metrics.exists() else []
        write_text(self._metrics, "".join(lines[: steps.start - 1]))
        for file in (config.save_path / ROLLOUTS).glob("step_*.jsonl"):
            number = file.stem.removeprefix("step_")
            if number.isdigit() and int(number) >= steps.start:
                file.unlink()
        self._progress = Progress("GRPO", steps.stop - 1, done=steps.start - 1) if "console" in config.logger else None
        events = config.save_path / "tensorboard" / config.project_name / config.experiment_name
        self._board = Writer(str(events)) if "tensorboard" in config.logger else None
        self._seconds = dict.fromkeys(_PHASES, 0.0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._board:
            self._board.close()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time a block. It is reported with the next `record`."""
        started = time.monotonic()
        yield
        self._seconds[name] += time.monotonic() - started

    def record(self, step: int, groups: Sequence[Group], report: dict[str, float]) -> None:
        metrics = describe(groups) | report | {f"time_{name}": seconds for name, seconds in self._seconds.items()}
        self._seconds = dict.fromkeys(_PHASES, 0.0)
        stamp = {"step": step, "format_version": FORMAT_VERSION}
        with self._metrics.open("a") as file:
            file.write(json_line(stamp | {"reward": None, "loss": None} | metrics))  # No loss if all was skipped.

        every = self._config.rollout.save_every
        if every and (step == 1 or step % every == 0):
            rows = (stamp | {"group": index} | row for index, group in enumerate(groups) for row in group.rows())
            write_text(self._config.save_path / ROLLOUTS / f"step_{step}.jsonl", "".join(map(json_line, rows)))
        if self._board:
            for name, value in metrics.items():
                self._board.add_scalar(name, value, step)
        if self._progress:
            self._progress.advance(note="  ".join(f"{n} {metrics[n]:.3f}" for n in _ON_CONSOLE if n in metrics))
