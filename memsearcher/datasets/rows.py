"""Rows of a file in any accepted format, each with its place for error messages. Formats are told by content."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from memsearcher.datasets.columns import Row, column_name, unique_fields
from memsearcher.datasets.formats import delimited, json_values, parquet
from memsearcher.datasets.formats.table import MAX_TITLE_ROWS
from memsearcher.datasets.formats.text import read_lines
from memsearcher.utils.errors import UserError


def read_rows(path: Path, columns: Sequence[str | None], encoding: str | None = None) -> Iterator[tuple[str, Row]]:
    """Stream `(place, row)`. Blank rows are passed over; a broken one never is.

    Keys are in lower case, with underscores for spaces. A table's header is a row that names one of `columns`.
    """
    if not path.exists() or path.is_dir():
        raise UserError(f"{path} {'is a folder, not a file' if path.is_dir() else 'does not exist'}. Check the path.")
    if not path.is_file():
        raise UserError(f"{path} is a pipe or a device, and cannot be read twice. Save it to a file first.")
    for place, row in _reader(path, [column_name(name) for name in columns if name], encoding):
        if not isinstance(row, dict):
            raise UserError(f"{place} is not a JSON object. Write each row as {{...}}, with named fields.")
        yield place, unique_fields([(column_name(key), value) for key, value in row.items()], place)


def _reader(path: Path, columns: Sequence[str], encoding: str | None) -> Iterator[tuple[str, Any]]:
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"PAR1":
        return parquet.read(path)
    if magic == b"PK\x03\x04":
        from memsearcher.datasets.formats import workbook

        return workbook.read(path, columns)
    if magic == b"\xd0\xcf\x11\xe0":
        raise UserError(f"{path} is an old or a password-protected Excel file. Save it as plain .xlsx or as CSV.")
    lines = read_lines(path, encoding)
    head = list(itertools.islice(lines, MAX_TITLE_ROWS))
    start = "".join(line[:1000] for line in head)
    if not start.strip() or json_values.START.match(start):
        return json_values.read(path, itertools.chain(head, lines), columns)
    return delimited.read(path, head, lines, columns)
