"""What CSV files and workbooks share: finding the header, and naming the cells below it."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from memsearcher.datasets.columns import KNOWN_COLUMN, Cell, Row, advice, column_name
from memsearcher.utils.errors import UserError

MAX_TITLE_ROWS = 50


def find_header(path: Path, rows: Sequence[Sequence[str]], columns: Sequence[str]) -> int:
    """Of the rows that name one of `columns`, the first with the most known names. A lone cell may be a title."""

    def likeness(names: list[str]) -> tuple[bool, int, bool]:
        known = {name for name in names if name in columns or KNOWN_COLUMN.fullmatch(name)}
        return not known.isdisjoint(columns), len(known), len(names) > 1 and not names[-1].endswith((".", "?", "!"))

    named = [[column_name(cell[:80]) for cell in cells if cell.strip()] for cells in rows]
    if set(columns).isdisjoint(best := max(filter(None, named), key=likeness, default=[])):
        told = f"{path} has no header that names a '{columns[0]}' column in its first {MAX_TITLE_ROWS} rows"
        raise UserError(told + advice(best, columns))
    return named.index(best)


def under_header(header: Sequence[str], rows: Iterable[tuple[str, Sequence[str]]]) -> Iterator[tuple[str, Row]]:
    """Rows as objects. A name that the header repeats is numbered: answer, answer_2."""
    plain, seen = [column_name(cell) for cell in header], defaultdict[str, Iterator[int]](lambda: itertools.count(1))
    names = [f"{name}_{number}" if name and (number := next(seen[name])) > 1 else name for name in plain]
    width = max(index for index, name in enumerate(names) if name) + 1
    for place, cells in rows:
        if "".join(cells[width:]).strip():
            raise UserError(
                f"{place} has {len(cells)} cells under a header of {width}. "
                "Put quotes around text that holds the separator, or give the column a name."
            )
        padded = [*cells, *[""] * (width - len(cells))]
        is_blank = padded[0].strip() in ("", "```") and not "".join(cells[1:]).strip()
        is_header = all(name == column_name(cell[:80]) for name, cell in zip(plain, padded, strict=False))
        if not is_blank and not is_header:  # Joined files repeat it.
            yield place, {n: c if isinstance(c, Cell) else Cell(c) for n, c in zip(names, padded, strict=False) if n}
