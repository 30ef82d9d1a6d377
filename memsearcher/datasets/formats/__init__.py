"""A reader for each file format. `rows.read_rows` chooses among them."""
