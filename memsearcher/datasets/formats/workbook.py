"""Excel workbooks. A cell is read as the text that it shows, or not at all."""

import datetime
import itertools
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from memsearcher.datasets.formats.cells import (
    MAX_TITLE_ROWS,
    Unreadable,
    is_header,
    no_header,
    title_likeness,
    under_header,
)
from memsearcher.utils.errors import UserError

MAX_UNPACKED_BYTES = 500_000_000  # All of a workbook's texts are held in memory.

_Rows = Iterator[tuple[str, list[Any]]]


def read(path: Path, columns: Collection[str]) -> Iterator[tuple[str, Any]]:
    try:
        with ExitStack() as stack:
            yield from _read(path, columns, stack)
    except UserError:
        raise
    except Exception as error:  # openpyxl lets out whatever its zip and XML readers raise.
        raise UserError(f"{path} is damaged, or is not an .xlsx workbook ({error!r:.100}). Save it as CSV.") from error


def _read(path: Path, columns: Collection[str], stack: ExitStack) -> Iterator[tuple[str, Any]]:
    from openpyxl import load_workbook

    if sum(entry.file_size for entry in stack.enter_context(zipfile.ZipFile(path)).infolist()) > MAX_UNPACKED_BYTES:
        raise UserError(f"{path} unpacks to more than {MAX_UNPACKED_BYTES:,} bytes. Save it as CSV.")
    warnings.filterwarnings("ignore", module="openpyxl")  # Of styles and extensions, which are not read.
    # Opened twice, because a formula that was never computed has no value, and would pass for an empty cell.
    values, formulas = (
        stack.enter_context(closing(load_workbook(stack.enter_context(path.open("rb")), True, data_only=computed)))
        for computed in (True, False)
    )
    tables = {}
    for sheet in (sheet for sheet in values.worksheets if sheet.sheet_state == "visible"):
        rows = _rows(path, sheet, formulas[sheet.title])
        head = list(itertools.islice(rows, MAX_TITLE_ROWS))
        if headers := [index for index, (_, cells) in enumerate(head) if is_header(cells, columns)]:
            index = min(headers, key=lambda index: title_likeness(head[index][1]))
            tables[sheet.title] = under_header(head[index][1], itertools.chain(head[index + 1 :], rows))
    if not tables:
        raise no_header(str(path), columns)
    if len(tables) > 1:
        raise UserError(
            f"{path} has such a table on each of the sheets {list(tables)}. Save each as a file of its own."
        )
    yield from next(iter(tables.values()))


def _rows(path: Path, values: Any, formulas: Any) -> _Rows:
    for sheet in (values, formulas):
        sheet.reset_dimensions()  # Some programs store a wrong size, which would hide rows.
    for number, (cells, written) in enumerate(zip(values.iter_rows(), formulas.iter_rows(), strict=True), 1):
        place = f"{path}, sheet {values.title!r}, row {number}"
        yield place, [_shown(cell, own, place) for cell, own in zip(cells, written, strict=True)]


def _shown(cell: Any, written: Any, place: str) -> str | Unreadable:
    value = cell.value
    if value is None and written.data_type == "f" and cell.data_type != "str":
        trouble = "is a formula with no stored result. Open the workbook and save it, or type the text"
    elif cell.data_type == "e":
        trouble = f"holds the error {value}. Mend it"
    elif isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        trouble = f"is a date or a time ({value}), which has many spellings. Format it as Text, and type it again"
    elif isinstance(value, bool):
        return str(value).upper()
    elif isinstance(value, int | float):
        return _number(value, cell.number_format)
    else:
        return "" if value is None else str(value)
    return Unreadable(f"{place}: cell {cell.coordinate} {trouble}.")


def _number(value: float, style: str) -> str:
    """Percentages, fixed decimals and leading zeros as shown. Otherwise Excel's 15 digits, with no decoration."""
    if not (found := re.fullmatch(r"(?:#,##)?(0+)(?:\.(0+))?(%?)", style)):
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    digits, decimals, percent = found[1], found[2] or "", found[3]
    shown = f"{value * (100 if percent else 1):.{len(decimals)}f}"
    return shown.zfill(len(digits) + len(decimals) + bool(decimals)) + percent
