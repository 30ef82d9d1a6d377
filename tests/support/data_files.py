"""Workbooks and Parquet files for the readers' tests."""

import openpyxl
import pyarrow
import pyarrow.parquet


def workbook(path, *sheets, formats=(), merged=()):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
        for cell, style in dict(formats).items():
            sheet[cell].number_format = style
        for cells in merged:
            sheet.merge_cells(cells)
    book.save(path)
    return path


def parquet(path, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path
