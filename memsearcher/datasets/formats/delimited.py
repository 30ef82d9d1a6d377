"""CSV and TSV. The header tells the separator, so nothing is guessed from the rows."""

import csv
import itertools
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from memsearcher.datasets.formats.cells import MAX_TITLE_ROWS, is_header, no_header, title_likeness, under_header
from memsearcher.datasets.formats.text import MAX_ROW_CHARS, decoded, numbered_lines, open_text, too_large
from memsearcher.utils.errors import UserError

_SEPARATORS = "\t,;|"


def has_header(start: str, columns: Collection[str]) -> bool:
    return _find_header(start.split("\n")[:MAX_TITLE_ROWS], columns) is not None


def read(path: Path, columns: Collection[str]) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    with open_text(path) as file:
        lines = decoded(path, numbered_lines(path, file))
        head = list(itertools.islice(lines, MAX_TITLE_ROWS))
        if not any(line.strip() for _, line in head):
            return
        if not (found := _find_header([line for _, line in head], columns)):
            raise no_header(str(path), columns)
        index, separator, header = found
        records = _records(path, itertools.chain(head[index + 1 :], lines), separator)
        yield from under_header(header, records)


def _find_header(lines: list[str], columns: Collection[str]) -> tuple[int, str, list[str]] | None:
    """The first line that names one of the columns and is not a title.

    With one column, the separator is a tab, so that commas in the text need no quotes.
    """
    found = []
    for (index, line), separator in itertools.product(enumerate(lines), _SEPARATORS):
        cells = next(csv.reader([line[:65_536].rstrip("\n")], delimiter=separator, skipinitialspace=True))
        if is_header(cells, columns):
            found.append((index, separator, cells))
    return min(found, key=lambda own: (title_likeness(own[2]), own[0], -len(own[2])), default=None)


def _records(path: Path, lines: Iterator[tuple[int, str]], separator: str) -> Iterator[tuple[str, list[str]]]:
    for number, line in lines:
        place, taken = f"{path}, line {number}", [line]
        try:
            source = itertools.chain([line], _continued(lines, taken, place))
            cells = next(csv.reader(source, delimiter=separator, strict=True, skipinitialspace=True))
            if separator == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                raise csv.Error  # Two stray quotation marks, with whole rows between them.
        except csv.Error:
            if len(taken) > 1 or separator != "\t" or line.count('"') % 2:
                raise UserError(
                    f"{place} has a quotation mark that is not closed, or text after a closing one. "
                    'Put the whole cell in quotes, and write each " inside it as "".'
                ) from None
            cells = line.rstrip("\n").split("\t")  # Many TSV files quote nothing, and a title may open a cell.
        yield place, cells


def _continued(lines: Iterator[tuple[int, str]], taken: list[str], place: str) -> Iterator[str]:
    """The further lines of a row whose quoted cell holds a line break."""
    size = len(taken[0])
    for _, line in lines:
        taken.append(line)
        if (size := size + len(line)) > MAX_ROW_CHARS:
            raise too_large(place)
        yield line
