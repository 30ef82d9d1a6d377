"""Parquet, a few hundred rows at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from memsearcher.utils.errors import UserError


def read(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=256)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"{path}, row {number}", row
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is a damaged Parquet file ({error}). Download or write it again.") from error
