"""Rows of a JSON Lines or Parquet file, each with its place for error messages. Formats are told by content."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from memsearcher.errors import UserError

Row = dict[str, Any]


def read_rows(path: Path) -> Iterator[tuple[str, Row]]:
    """Stream `(place, row)`, with keys in lower case. Blank lines are passed over; a broken one never is."""
    if not path.is_file():
        raise UserError(f"{path} {'is a folder, not a file' if path.is_dir() else 'does not exist'}. Check the path.")
    with path.open("rb") as file:
        magic = file.read(4)
    for place, row in _parquet_rows(path) if magic == b"PAR1" else _json_rows(path, magic.startswith(b"\x1f\x8b")):
        if not isinstance(row, dict):
            raise UserError(f"{place} is not a JSON object. Give JSON Lines (one object a line) or Parquet.")
        yield place, {key.strip().lower(): value for key, value in row.items()}


def as_text(value: Any) -> str | None:
    """A string or a number as text, with 1969.0 as 1969. None for anything else."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value) if type(value) in (str, int, float) and value == value else None  # NaN is a missing value.


def _parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=1024)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"{path}, row {number}", row
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is a damaged Parquet file ({error}). Download or write it again.") from error


def _json_rows(path: Path, compressed: bool) -> Iterator[tuple[str, Any]]:
    try:
        with gzip.open(path) if compressed else path.open("rb") as file:
            utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            file.seek(0)
            lines = io.TextIOWrapper(file, "utf-16" if utf16 else "utf-8", errors="surrogateescape")
            for number, line in enumerate(lines, 1):
                if line := line.lstrip("\ufeff").strip():  # Files joined with `cat` have a mark at each seam.
                    place = f"{path}, line {number}"
                    yield place, _parse(line, place)
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise UserError(f"{path} is damaged or cut short ({error}). Download or write it again.") from error


def _parse(line: str, place: str) -> Any:
    try:
        line.encode()
        return json.loads(line)
    except UnicodeError:
        raise UserError(f"{place} is not UTF-8. Save the file as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "nested too deeply, or a huge number")
        raise UserError(
            f"{place} is not valid JSON ({cause}). Give JSON Lines (one object a line) or Parquet."
        ) from None
