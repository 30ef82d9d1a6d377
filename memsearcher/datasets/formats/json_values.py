"""JSON Lines, a JSON array, or an object that wraps one as TriviaQA's files do. None is ever loaded whole.

The json module parses each row. ijson would refuse the NaN that Python writes, and cannot name a line.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from memsearcher.datasets.columns import column_name, unique_fields
from memsearcher.datasets.formats.text import MAX_DEPTH, MAX_ROW_CHARS, too_deep, too_large, within_limits
from memsearcher.utils.errors import UserError

_WRAPPED = re.compile(r""""(data|questions|rows|examples|items|records)"\s*:\s*\[(?=\s*\{)""", re.IGNORECASE)
_SPACE = re.compile(r"(?:[\s,\ufeff]++|(?://|```).*)++")  # With a comment, or the fence of a chat's code block.


class _Decimal(float):
    """A number that remembers how it was written, since an answer of 3.10 is not 3.1."""

    def __init__(self, written: str) -> None:
        self._written = written

    def __str__(self) -> str:
        return self._written


def looks_like_json(start: str) -> bool:
    return bool(re.match(f"(?:{_SPACE.pattern})?" + r"""(\{\s*["'}]|\[\s*([\[\]{"]|$))""", start))


def read(path: Path, lines: Iterator[str], columns: Collection[str]) -> Iterator[tuple[str, Any]]:
    """`text` slides over the file, with at least the longest allowed row ahead of `start`."""
    text, start, end, line, more, place = "", 0, 0, 1, True, ""
    number: int | None = None  # Of the row, inside an array.
    first, wrapped = True, False
    decoder = json.JSONDecoder(parse_float=_Decimal, object_pairs_hook=lambda pairs: unique_fields(pairs, place))
    while more or end < len(text) or number is not None:
        line, start = line + text.count("\n", start, end), end
        if more and (size := len(text) - start) < MAX_ROW_CHARS + 16:  # And more than a cut \\u escape.
            kept = [text[start:]]
            while size < 1.25 * MAX_ROW_CHARS + 16 and (more := bool(piece := next(lines, ""))):
                kept.append(piece)
                size += len(piece)
            text, start, end = "".join(kept), 0, 0
        place = f"{path}, line {line}"
        if space := _SPACE.match(text, start):
            end = space.end()
        elif number is None and text.startswith("[", start):
            end, number, first = start + 1, 0, False
        elif first and (opened := _wrapped_array(text, start, columns)):
            end, number, first, wrapped = opened, 0, False, True
        elif number is not None and text.startswith("]", start):
            end, number = start + 1, None
            if wrapped:  # The rest of the wrapper is read as an object of its own.
                text, start, end = '{"":0' + text[end:], 0, 0
                if _wrapped_array(text, 0, ()):
                    raise UserError(f"{place} starts a second list of rows. Save each as a file.")
        elif start < len(text) or number is not None:
            value, end = _decode(decoder, text, start, place)
            if number is not None:
                yield f"{place}, row {(number := number + 1)}", value
            elif not wrapped:
                yield place, value
            first, wrapped = False, wrapped and number is not None


def _wrapped_array(text: str, start: int, columns: Collection[str]) -> int | None:
    """Where the rows begin, if the object at `start` has them under a usual name and is not itself a row."""
    with contextlib.suppress(ValueError, RecursionError, AttributeError):
        fields = json.JSONDecoder().raw_decode(text, start)[0].items()
        if any(column_name(key) in columns and not isinstance(value, list) for key, value in fields):
            return None
    for found in itertools.islice(_WRAPPED.finditer(text, start), 20):
        with contextlib.suppress(ValueError, RecursionError):
            json.loads(text[start : found.end()] + "]}")  # Fails unless the name is the object's own.
            return found.end()
    return None


def _decode(decoder: json.JSONDecoder, text: str, start: int, place: str) -> tuple[Any, int]:
    try:
        value, end = decoder.raw_decode(text, start)
    except RecursionError:
        raise too_deep(place) from None
    except json.JSONDecodeError as error:
        if (end := len(text) if error.msg.startswith("Unterminated") else error.pos) - start <= MAX_ROW_CHARS:
            cause = f"{error.msg.removesuffix(' at').lower()}, after {text[start : error.pos][-30:]!r}"
            raise UserError(f"{place} is not valid JSON ({cause}). Mend it, or write the file again.") from None
    except ValueError:
        raise UserError(f"{place} has a number with too many digits. Put it in quotes.") from None
    if end - start > MAX_ROW_CHARS:
        raise too_large(place)
    if text.count("[", start, end) + text.count("{", start, end) > MAX_DEPTH:
        within_limits(place, value)
    return value, end
