"""Parquet."""

from collections.abc import Iterator
from pathlib import Path

from memsearcher.datasets.formats.text import MAX_ROW_CHARS, TOO_LARGE, open_file, within_limits
from memsearcher.utils.errors import UserError


def read(path: Path) -> Iterator[tuple[str, object]]:
    from pyarrow.parquet import ParquetFile

    with open_file(path) as file:
        table = ParquetFile(file, pre_buffer=False, buffer_size=2**20)
        groups = [table.metadata.row_group(index) for index in range(table.num_row_groups)]
        for group in (group for group in groups if group.num_rows):
            counts = (group.column(index).num_values for index in range(group.num_columns))
            if max(group.total_byte_size // 8, *counts) > MAX_ROW_CHARS * group.num_rows:
                raise UserError(f"{path}, at some place, {TOO_LARGE}")
        # A few rows at a time, since one stored value may stand for the same huge text in each.
        size = max(1, min(256, 2**28 // max((group.total_byte_size + 1 for group in groups), default=1)))
        rows = (row for batch in table.iter_batches(size, use_threads=False) for row in batch.to_pylist())
        yield from (within_limits(f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
