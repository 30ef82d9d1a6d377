"""Rows of a file in any accepted format, each with its place for error messages. Formats are told by content."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from memsearcher.datasets.formats import delimited, json_values, parquet, workbook
from memsearcher.datasets.formats.cells import column_name
from memsearcher.datasets.formats.text import DAMAGE, damaged, first_characters
from memsearcher.utils.errors import UserError

Row = dict[str, Any]

_OLD_EXCEL = b"\xd0\xcf\x11\xe0"


def read_rows(path: Path, columns: Collection[str]) -> Iterator[tuple[str, Row]]:
    """Stream `(place, row)`. Blank rows are passed over; a broken one never is.

    Keys are in lower case, with underscores for spaces. A table's header is its first row to name one of `columns`.
    """
    if not path.exists() or path.is_dir():
        raise UserError(f"{path} {'is a folder, not a file' if path.is_dir() else 'does not exist'}. Check the path.")
    if not path.is_file():
        raise UserError(f"{path} is a pipe or a device, and cannot be read twice. Save it to a file first.")
    try:
        for place, row in _reader(path, columns):
            if not isinstance(row, dict):
                raise UserError(f"{place} is not a JSON object. Write each row as {{...}}, with named fields.")
            yield place, _with_plain_keys(row, place)
    except DAMAGE as error:
        raise damaged(path, error) from error


def _reader(path: Path, columns: Collection[str]) -> Iterator[tuple[str, Any]]:
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"PAR1":
        return parquet.read(path)
    if magic == b"PK\x03\x04":
        return workbook.read(path, columns)
    if magic == _OLD_EXCEL:
        raise UserError(f"{path} is an old or a password-protected Excel file. Save it as plain .xlsx or as CSV.")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    start = first_characters(path)
    if json_values.looks_like_json(start) or (
        suffix in (".json", ".jsonl") and not delimited.has_header(start, columns)
    ):
        return json_values.read(path, columns)
    return delimited.read(path, columns)


def _with_plain_keys(row: Row, place: str) -> Row:
    plain: Row = {}
    for key, value in row.items():
        if plain.setdefault(name := column_name(key), value) is not value and plain[name] != value:
            raise UserError(f"{place} has two fields named {name!r}, with different values. Drop or rename one.")
    return plain
