"""JSON Lines, a JSON array, or an object that wraps one as TriviaQA's files do. None is ever loaded whole."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TextIO

from memsearcher.datasets.formats.cells import column_name
from memsearcher.datasets.formats.text import MAX_DEPTH, MAX_ROW_CHARS, is_unicode, not_utf8, open_text, too_large
from memsearcher.utils.errors import UserError

_WRAPPERS = ("data", "questions", "rows", "examples", "items", "records")
_CHUNK_CHARS = 262_144
_NOT_SPACE = re.compile(r"[^\s\ufeff]")


class _Decimal(float):
    """A number that remembers how it was written, since an answer of 3.10 is not 3.1."""

    def __init__(self, written: str) -> None:
        self._written = written

    def __str__(self) -> str:
        return self._written


def looks_like_json(start: str) -> bool:
    return bool(re.match(r"""[\s\ufeff]*(\{\s*["'}]|\[\s*([\[\]{"]|$))""", start))


def read(path: Path, columns: Collection[str]) -> Iterator[tuple[str, Any]]:
    with open_text(path) as file:
        scanner = _Scanner(path, file)
        if scanner.peek() == "{":
            yield from _first_object(scanner, columns)
        while start := scanner.peek():
            if start == "[":
                yield from _array(scanner)
            else:
                yield scanner.value()


def _first_object(scanner: "_Scanner", columns: Collection[str]) -> Iterator[tuple[str, Any]]:
    """A row or a wrapper. It is read key by key, as only its keys tell which."""
    place, started, wraps = scanner.place, scanner.offset, False
    row: dict[str, Any] = {}
    scanner.take("{")
    while scanner.peek() != "}":
        if scanner.peek() != '"':
            raise scanner.invalid("expected a name in double quotes")
        _, key = scanner.value()
        scanner.take(":")
        if scanner.peek() == "[" and column_name(key) in _WRAPPERS and not any(column_name(k) in columns for k in row):
            yield from _array(scanner)
            wraps = True
        elif (value := scanner.value(depth=1)[1]) != row.setdefault(key, value) and value == value:
            raise _repeated(place, key)
        if not wraps and scanner.offset - started > MAX_ROW_CHARS:
            raise too_large(place)
        if scanner.peek() != "}":
            scanner.take(",")
    scanner.take("}")
    if not wraps:
        yield place, row


def _array(scanner: "_Scanner") -> Iterator[tuple[str, Any]]:
    scanner.take("[")
    number = 0
    while scanner.peek() != "]":
        number += 1
        place, row = scanner.value()
        yield f"{place}, row {number}", row
        if scanner.peek() != "]":
            scanner.take(",")
    scanner.take("]")


class _Scanner:
    """Takes one JSON value at a time from a window that slides over the file."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self._path, self._file = path, file
        self._window, self._position, self._line = "", 0, 1
        self._last_line = 1  # Of the last value or sign, which is where a missing sign belongs.
        self.offset = 0
        self._decoder = json.JSONDecoder(parse_float=_Decimal, object_pairs_hook=self._object)

    @property
    def place(self) -> str:
        return f"{self._path}, line {self._line}"

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while not (found := _NOT_SPACE.search(self._window, self._position)):
            self._advance(len(self._window))
            if not self._read():
                return ""
        self._advance(found.start())
        return found[0]

    def take(self, sign: str) -> None:
        if self.peek() != sign:
            raise self.invalid(f"expected '{sign}'", self._last_line)
        self._advance(self._position + 1)
        self._last_line = self._line

    def value(self, depth: int = 0) -> tuple[str, Any]:
        self.peek()
        place = self.place
        value, end = self._decode()
        text = self._window[self._position : end]
        if len(text) > MAX_ROW_CHARS:
            raise too_large(place)
        if not is_unicode(text):
            raise not_utf8(place)
        if depth + text.count("[") + text.count("{") > MAX_DEPTH and depth + _depth(value) > MAX_DEPTH:
            raise self._too_deep()
        self._advance(end)
        self._last_line = self._line
        return place, value

    def invalid(self, cause: str, line: int = 0) -> UserError:
        place = f"{self._path}, line {line or self._line}"
        return UserError(f"{place} is not valid JSON ({cause}). Mend it, or write the file again.")

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._window, self._position)
                if end < len(self._window) - 2 or not self._read():  # A number may go on in the next chunk.
                    return value, end
            except RecursionError:
                raise self._too_deep() from None
            except json.JSONDecodeError as error:
                unfinished = error.msg.startswith("Unterminated") or error.pos > len(self._window) - 16
                if unfinished and len(self._window) - self._position > MAX_ROW_CHARS:
                    raise too_large(self.place) from None
                if not (unfinished and self._read()):
                    line = self._line + self._window.count("\n", self._position, error.pos)
                    where = f", on line {line}" if line > self._line else ""
                    raise self.invalid(error.msg.removesuffix(" at").lower() + where) from None
            except ValueError:
                raise self.invalid("a number has too many digits") from None

    def _read(self) -> bool:
        more = self._file.read(max(_CHUNK_CHARS, len(self._window) - self._position))
        if more:
            self._window, self._position = self._window[self._position :] + more, 0
        return bool(more)

    def _advance(self, end: int) -> None:
        self._line += self._window.count("\n", self._position, end)
        self.offset += end - self._position
        self._position = end

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = dict(pairs)
        if len(fields) < len(pairs):
            for key, value in pairs:
                if fields[key] != value:
                    raise _repeated(self.place, key)
        return fields

    def _too_deep(self) -> UserError:
        return UserError(f"{self.place} is nested more than {MAX_DEPTH} levels deep. Flatten it or drop it.")


def _repeated(place: str, key: str) -> UserError:
    return UserError(f"{place} has two fields named {key!r:.60}, with different values. Drop or rename one.")


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
        depth += 1
    return depth
