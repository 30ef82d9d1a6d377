"""What CSV files and workbooks share: finding the header, and reading a cell as text or as a list."""

import ast
import functools
import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from memsearcher.utils.errors import UserError

MAX_TITLE_ROWS = 50

_QUOTED = r"""(?:'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+")"""


class Cell(str):
    """A table's text. Unlike a JSON string, it may stand for a list."""


@dataclass(frozen=True)
class Unreadable:
    """A cell whose text is not known. That is an error only in a column that is used."""

    message: str


@functools.lru_cache(maxsize=256)
def column_name(key: str) -> str:
    return re.sub(r"[\s_-]+", "_", key.replace("(s)", "s").strip("\ufeff\u200b\u00a0 \t\r\n:*").lower())


def is_header(cells: Iterable[object], columns: Collection[str]) -> bool:
    return any(isinstance(cell, str) and len(cell) < 80 and column_name(cell) in columns for cell in cells)


def title_likeness(cells: Sequence[object]) -> tuple[bool, bool]:
    """For choosing among rows that could be the header. "Questions, round 1" yields to a row that names answers."""
    return not any("answer" in str(cell).lower() for cell in cells), sum(map(bool, cells)) < 2


def no_header(place: str, columns: Collection[str]) -> UserError:
    return UserError(
        f"{place} has no header that names a '{next(iter(columns))}' column in its first {MAX_TITLE_ROWS} rows. "
        "Add one, or give JSON, JSON Lines or Parquet."
    )


def under_header(
    header: Sequence[Any], rows: Iterable[tuple[str, Sequence[Any]]]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Rows as objects. A name that the header repeats is numbered: answer, answer_2."""
    plain = [column_name(str(cell)) for cell in header]
    names = [f"{n}_{plain[:i].count(n) + 1}" if n and n in plain[:i] else n for i, n in enumerate(plain)]
    width = max(index for index, name in enumerate(names) if name) + 1
    for place, cells in rows:
        filled = [index for index, cell in enumerate(cells) if str(cell).strip()]
        if not filled or all(names[i : i + 1] == [column_name(str(cells[i])[:80])] for i in filled):
            continue  # Blank, or the header again where files were joined.
        if filled[-1] >= width:
            raise UserError(
                f"{place} has {filled[-1] + 1} cells under a header of {width}. "
                "Put quotes around text that holds the separator, or give the column a name."
            )
        padded = [*cells, *[""] * width]
        yield place, {n: Cell(c) if isinstance(c, str) else c for n, c in zip(names, padded, strict=False) if n}


def as_text(value: Any) -> str | None:
    """A string or a number as text, with 1969.0 as 1969. None for anything else."""
    if isinstance(value, Unreadable):
        raise UserError(value.message)
    if isinstance(value, bool) or not isinstance(value, str | int | float) or value != value:  # NaN is missing.
        return None
    if isinstance(value, float) and re.fullmatch(r"-?\d+\.0", str(value)):
        return str(value).removesuffix(".0")
    return str(value)


def as_list(value: Any) -> list[Any]:
    """A list, one value or nothing. A cell may hold a list as JSON, pandas or NumPy writes one.

    So may a string that starts like a list of strings, as in a table that was converted to JSON or Parquet.
    """
    if isinstance(value, list):
        return value
    if value is None or value != value:
        return []
    text = value.strip() if isinstance(value, str) else ""
    if text.startswith("[" if isinstance(value, Cell) else ('["', "['")) and text.endswith("]"):
        try:
            return list(json.loads(text, parse_float=str))
        except (ValueError, RecursionError):
            if re.fullmatch(rf"\[\s*+(?:{_QUOTED}[\s,]*+)++\]", text):
                return [_unquoted(item) for item in re.findall(_QUOTED, text)]
    return [value]


def _unquoted(item: str) -> str:
    try:
        return str(ast.literal_eval(item))
    except (SyntaxError, ValueError):
        return item[1:-1]
