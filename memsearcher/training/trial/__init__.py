"""`doctor --run`."""
