"""A JSON Lines file with a line for each question, which survives a kill at any moment."""

import json
import logging
from array import array
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from memsearcher.utils.files import FORMAT_VERSION, json_line, replacing

log = logging.getLogger(__name__)

Complain = Callable[[str], object]

_ABSENT = -1
_MAX_NAMED_LINES = 5


class RowLog:
    """Lines are appended as they are ready, each with its question's `row`. Only their offsets stay in memory."""

    def __init__(self, path: Path, num_rows: int) -> None:
        self._path = path
        self._offsets = array("q", [_ABSENT]) * num_rows
        self._file = path.open("a+b")
        self._file.seek(0)
        self._size = self._num_lines = 0
        for line in self._file:
            if not line.endswith(b"\n"):
                break
            with suppress(ValueError, TypeError, LookupError):  # A damaged line's question is simply done again.
                self._offsets[json.loads(line)["row"]] = self._size
            self._size += len(line)
            self._num_lines += 1
        self._file.truncate(self._size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def __contains__(self, row: int) -> bool:
        return self._offsets[row] != _ABSENT

    def __len__(self) -> int:
        return len(self._offsets) - self._offsets.count(_ABSENT)

    def append(self, row: int, fields: Mapping[str, Any]) -> None:
        self._offsets[row] = self._size
        self._size += self._file.write(json_line({**fields, "row": row, "format_version": FORMAT_VERSION}).encode())
        self._num_lines += 1
        self._file.flush()

    def keep_only(self, rows: Self) -> None:
        """Rows that the other log lacks leave the file at `finish`."""
        for row in range(len(self._offsets)):
            if row not in rows:
                self._offsets[row] = _ABSENT

    def finish(self) -> None:
        """Close it, with each row once and in the questions' order."""
        offsets = array("q", (offset for offset in self._offsets if offset != _ABSENT))
        if len(offsets) < self._num_lines or any(offsets[i - 1] > offsets[i] for i in range(1, len(offsets))):
            with replacing(self._path) as partial, partial.open("wb") as ordered:
                for offset in offsets:
                    self._file.seek(offset)
                    ordered.write(self._file.readline())
        self._file.close()


def read_log(
    path: Path,
    only: Container[int] | None = None,
    complain: Complain = log.warning,
    is_whole: Callable[[dict[str, Any]], bool] = bool,
) -> Iterator[dict[str, Any]]:
    """The whole lines of a log. `complain` gets one sentence about any others. `only` holds line numbers, from 0."""
    if not path.is_file():
        return
    damaged = []
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file):
                if (only is None or number in only) and not line.isspace():
                    try:
                        fields = json.loads(line)
                    except (ValueError, RecursionError):
                        fields = None
                    if isinstance(fields, dict) and is_whole(fields):
                        yield fields
                    else:
                        damaged.append(str(number + 1))
    finally:  # A reader may stop early.
        if damaged:
            more = f" and {len(damaged) - _MAX_NAMED_LINES:,} more" if damaged[_MAX_NAMED_LINES:] else ""
            lines = f"line{'s' * (len(damaged) > 1)} {', '.join(damaged[:_MAX_NAMED_LINES])}{more}"
            complain(f"{path} is damaged at {lines}. What stood there is missing; the other lines were read.")


def read_steps(path: Path, complain: Complain = log.warning) -> list[dict[str, Any]]:
    """A log with a line of numbers for each step."""

    def is_whole(line: dict[str, Any]) -> bool:
        return type(line.get("step")) is int and all(isinstance(value, int | float | None) for value in line.values())

    return list(read_log(path, None, complain, is_whole))
