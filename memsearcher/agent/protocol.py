"""A protocol is everything that decides what the model sees. It is data, saved beside every checkpoint."""

import re
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Literal

from memsearcher.utils.errors import require
from memsearcher.utils.files import write_record

PROTOCOL_FILE = "protocol.json"
IMPORTED = "(imported)"  # Stands for one of the authors' texts until `memsearcher.original.prompts` fills it in.
MAX_GATHERED_SEARCHES = 3  # IRCoT shows at most this many searches' worth of passages.

_USER_SLOTS = {
    "memsearcher": ("{question}", "{memory}"),
    "react": ("{question}",),
    "rag": ("{question}", "{passages}"),
    "direct": ("{question}",),
    "ircot": ("{question}", "{passages}", "{memory}"),
    "iter-retgen": ("{question}", "{passages}"),
}


@dataclass(frozen=True)
class Protocol:
    """`configs/protocol/default.yaml` explains each field."""

    name: str
    agent: str  # A built-in, or only the name of a user's own.
    rules: Literal["standard", "original"]
    system: str
    user: str
    prefill: str
    passage: str
    passage_separator: str
    tool_response: str
    memory_instruction: str
    missing_memory: Literal["stop", "keep", "clear"]
    cut_reply: Literal["stop", "read"]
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
    tools: dict[str, str] | None = None  # The lines that each of a user's tools adds to the system prompt.

    def __post_init__(self) -> None:
        for field in fields(self):
            require(field.type is not int or getattr(self, field.name) > 0, f"{field.name} must be 1 or more")
        require(self.default_top_n <= self.max_top_n, "default_top_n must be at most max_top_n")
        require(self.agent == "memsearcher" or not self.is_original, f"agent {self.agent} needs protocol=default")
        require(self.has_own_agent or self.agent in _USER_SLOTS, f"agent must be one of {', '.join(_USER_SLOTS)}")
        slots = _USER_SLOTS.get(self.agent, ("{question}",))
        require(self.user == IMPORTED or all(s in self.user for s in slots), f"user must hold {' and '.join(slots)}")
        require("{text}" in self.passage or "{contents}" in self.passage, "passage must hold {text} or {contents}")
        require("{results}" in self.tool_response, "tool_response must hold {results}")

    @property
    def is_original(self) -> bool:
        return self.rules == "original"

    @property
    def has_own_agent(self) -> bool:
        return ":" in self.agent

    @property
    def prompt_budget(self) -> int:
        """The most tokens that the question, the memory and any passages can add to a prompt."""
        searches = (MAX_GATHERED_SEARCHES if self.agent == "ircot" else 1) * (
            "{passages}" in self.user or self.has_own_agent
        )
        passage = self.max_passage_tokens + len(self.passage + self.passage_separator)
        return self.max_question_tokens + self.max_memory_tokens + searches * self.default_top_n * passage

    @property
    def response_budget(self) -> int:
        """The most tokens that may follow a prompt. A context that keeps its history has each turn's budget."""
        return self.max_response_tokens * (self.max_turns if self.agent == "react" else 1)

    def save(self, folder: Path) -> None:
        write_record(folder / PROTOCOL_FILE, asdict(self))


def fill(template: str, **values: str) -> str:
    """Replace each `{name}` in one pass. Other braces, and any inside the values, stay text."""
    return re.sub(r"\{(\w+)\}", lambda slot: values.get(slot[1], slot[0]), template)
