"""The `memsearcher` command."""
