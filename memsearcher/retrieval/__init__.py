"""Index folders, the search server and its client."""
