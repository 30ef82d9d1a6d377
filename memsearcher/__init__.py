"""Train and evaluate search agents that carry a short rewritten memory instead of their history.

The names in `__all__` are the public Python API. Every module below this one is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from memsearcher.agent.events import Event
    from memsearcher.agent.trajectory import Passage
    from memsearcher.serving.api import AsyncMemSearcher, MemSearcher
    from memsearcher.serving.results import Answer
    from memsearcher.utils.errors import ServiceError, UserError

__version__ = "0.1.0"
__all__ = ["Answer", "AsyncMemSearcher", "Event", "MemSearcher", "Passage", "ServiceError", "UserError"]


def __getattr__(name: str) -> Any:
    """Imported on first use, so that `memsearcher.learner` runs with torch and transformers alone."""
    for home in ("utils.errors", "agent.trajectory", "serving.results", "serving.api") if name in __all__ else ():
        if found := getattr(importlib.import_module(f"{__name__}.{home}"), name, None):
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
