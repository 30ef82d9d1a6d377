"""What CSV files and workbooks share: finding the header, and naming the cells below it."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from memsearcher.datasets.columns import Cell, advice, column_name, is_known
from memsearcher.utils.errors import UserError

MAX_TITLE_ROWS = 50


def find_header(rows: Sequence[Sequence[str]], columns: Collection[str]) -> int | None:
    """Of the rows that name one of `columns`, the first with the most known names. A lone cell may be a title."""
    scores = {}
    for index, cells in enumerate(rows):
        names = [column_name(cell[:80]) for cell in cells if cell.strip()]
        if not set(columns).isdisjoint(names):
            known = {name for name in names if name in columns or is_known(name)}
            scores[index] = len(known), len(names) > 1 and not names[-1].endswith((".", "?", "!"))
    return max(scores, key=scores.__getitem__, default=None)


def no_header(path: Path, rows: Iterable[Sequence[str]], columns: Sequence[str]) -> UserError:
    """With the names in the row that is most like a header."""
    filled = [names for cells in rows if (names := [column_name(cell[:80]) for cell in cells if cell.strip()])]
    names = max(filled, key=lambda names: (any(map(is_known, names)), len(names) > 1), default=[])
    told = f"{path} has no header that names a '{columns[0]}' column in its first {MAX_TITLE_ROWS} rows"
    return UserError(told + advice(names, columns))


def under_header(
    header: Sequence[str], rows: Iterable[tuple[str, Sequence[str]]]
) -> Iterator[tuple[str, dict[str, Cell]]]:
    """Rows as objects. A name that the header repeats is numbered: answer, answer_2."""
    plain, names, seen = [column_name(cell) for cell in header], [], Counter[str]()
    for name in plain:
        seen[name] += 1
        names.append(f"{name}_{seen[name]}" if name and seen[name] > 1 else name)
    width = max(index for index, name in enumerate(names) if name) + 1
    for place, cells in rows:
        filled = [index for index, cell in enumerate(cells) if cell.strip()]
        if not filled or (filled == [0] and cells[0].strip() == "```"):
            continue
        if filled[-1] >= width:
            raise UserError(
                f"{place} has {filled[-1] + 1} cells under a header of {width}. "
                "Put quotes around text that holds the separator, or give the column a name."
            )
        padded = [*cells, *[""] * (width - len(cells))]
        if not all(name == column_name(cell[:80]) for name, cell in zip(plain, padded, strict=False)):  # Joined files.
            yield place, {n: c if isinstance(c, Cell) else Cell(c) for n, c in zip(names, padded, strict=False) if n}
