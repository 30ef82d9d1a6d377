"""Replies that a program writes in the model's place, as the warm start's teachers do."""

from collections.abc import Generator

from memsearcher.agent.parsing import format_call
from memsearcher.agent.trajectory import Passage

# It yields replies, and is sent the passages that each call found. One that gives no answer is dropped.
Script = Generator[str, list[Passage], None]


def search(query: str) -> str:
    return f"<think>I need to look something up.</think>{format_call(query)}"


def remember(memory: str) -> str:
    return f"<memory>{memory}</memory>"


def answer(text: str) -> str:
    return f"<think>My memory has what I need.</think>\\boxed{{{text}}}"
