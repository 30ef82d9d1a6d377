"""Errors that reach the user as one message, without a traceback."""


class UserError(Exception):
    """Something that the user can fix. The message names the cause and the fix."""


class ServiceError(UserError):
    """A retriever or an engine failed. It must never become an observation, a reward or a wrong answer."""


class EngineError(ServiceError):
    """An engine failed, or the process that held it died. A new one may do better."""


class WriteError(UserError):
    """A disk is full or out of reach. Nothing was changed, so the write can be tried again."""

    @classmethod
    def at(cls, path: object, cause: object) -> "WriteError":
        return cls(f"Cannot write {path} ({cause!s:.200}). Check the free space on its disk.")


def require(condition: object, message: str) -> None:
    """Check a field of a settings dataclass. The config loader adds where the value came from."""
    if not condition:
        raise ValueError(message)
