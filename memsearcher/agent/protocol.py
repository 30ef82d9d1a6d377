"""A protocol is everything that decides what the model sees. It is data, saved beside every checkpoint."""

import re
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Literal

from memsearcher.errors import require
from memsearcher.files import write_record

PROTOCOL_FILE = "protocol.json"


@dataclass(frozen=True)
class Protocol:
    """`configs/protocol/default.yaml` explains each field."""

    name: str
    system: str
    user: str
    prefill: str
    passage: str
    passage_separator: str
    tool_response: str
    memory_instruction: str
    missing_memory: Literal["stop", "keep", "clear"]
    default_top_n: int
    max_top_n: int
    max_calls: int
    max_query_chars: int
    max_turns: int
    max_question_tokens: int
    max_passage_tokens: int
    max_memory_tokens: int
    max_reply_tokens: int
    max_response_tokens: int

    def __post_init__(self) -> None:
        for field in fields(self):
            require(field.type is not int or getattr(self, field.name) > 0, f"{field.name} must be 1 or more")
        require(self.default_top_n <= self.max_top_n, "default_top_n must be at most max_top_n")
        require("{question}" in self.user and "{memory}" in self.user, "user must hold {question} and {memory}")
        require("{text}" in self.passage or "{contents}" in self.passage, "passage must hold {text} or {contents}")
        require("{results}" in self.tool_response, "tool_response must hold {results}")

    def save(self, folder: Path) -> None:
        write_record(folder / PROTOCOL_FILE, asdict(self))


def fill(template: str, **values: str) -> str:
    """Replace each `{name}` in one pass. Other braces, and any inside the values, stay text."""
    return re.sub(r"\{(\w+)\}", lambda slot: values.get(slot[1], slot[0]), template)
