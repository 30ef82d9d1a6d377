"""CSV and TSV. The header tells the separator, so nothing is guessed from the rows."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from memsearcher.datasets.formats.table import find_header, under_header
from memsearcher.datasets.formats.text import MAX_ROW_CHARS, TOO_LARGE
from memsearcher.utils.errors import UserError

_SEPARATORS = "\t,;|"  # With one column it is the first, so that commas in the text need no quotes.


def read(path: Path, head: list[str], rest: Iterator[str], columns: Sequence[str]) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS + 2))
    splits = list(itertools.product(range(len(head)), _SEPARATORS))
    rows = [next(csv.reader([head[n][:65_536]], delimiter=sign, skipinitialspace=True), []) for n, sign in splits]
    index, separator = splits[found := find_header(path, rows, columns)]
    lines = enumerate(itertools.chain(head[index + 1 :], rest), index + 2)
    yield from under_header(rows[found], _records(path, lines, separator))


def _records(path: Path, lines: Iterator[tuple[int, str]], separator: str) -> Iterator[tuple[str, list[str]]]:
    for number, line in lines:
        place = f"{path}, line {number}"
        source = _limited(itertools.chain([(number, line)], lines), place)
        try:
            cells = next(reader := csv.reader(source, delimiter=separator, strict=True, skipinitialspace=True))
            if separator == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                raise csv.Error  # Two stray quotation marks, with whole rows between them.
        except csv.Error:
            if reader.line_num > 1 or separator != "\t" or line.count('"') % 2:
                raise UserError(
                    f"{place} has a quotation mark that is not closed, or text after a closing one. "
                    'Put the whole cell in quotes, and write each " inside it as "".'
                ) from None
            cells = line.rstrip("\n").split("\t")  # Many TSV files quote nothing, and a title may open a cell.
        yield place, cells


def _limited(lines: Iterator[tuple[int, str]], place: str) -> Iterator[str]:
    size = 0
    for _, line in lines:
        if (size := size + len(line)) > MAX_ROW_CHARS + 1:
            raise UserError(f"{place} {TOO_LARGE}")
        yield line
