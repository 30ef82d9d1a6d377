"""Answering datasets so that nothing is lost, and the statistics of the answers."""

CONCURRENCY = 256  # Questions in progress at once, unless the user says otherwise.
