"""Train and evaluate search agents that carry a short rewritten memory instead of their history.

The names in `__all__` are the public Python API. Every module below this one is internal.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

# Imported on first use, so that `memsearcher.learning` runs with torch and transformers alone.
_HOMES = {
    "MemSearcher": "serving.api",
    "AsyncMemSearcher": "serving.api",
    "Answer": "serving.results",
    "Event": "serving.results",
    "Passage": "agent.trajectory",
    "UserError": "errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
