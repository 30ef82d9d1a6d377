"""A trained agent at work: the Python API, and the web service."""
