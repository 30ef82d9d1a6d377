"""Reading the policy's replies: tool calls, memory and the boxed answer. The rules are the authors'."""

import json
import re

from memsearcher.agent.protocol import Protocol

TOOL_NAME = "wikipedia_search"


class BadCall(Exception):
    """The policy's mistake. It is shown the message, which never quotes its own text."""


def blocks(text: str, tag: str) -> list[str]:
    """The trimmed contents of each `<tag>` block, or none at all if the tags do not pair up."""
    opens = [match.start() for match in re.finditer(f"<{tag}>", text)]
    closes = [match.start() for match in re.finditer(f"</{tag}>", text)]
    if len(opens) != len(closes) or any(start > end for start, end in zip(opens, closes, strict=True)):
        return []
    return [block.strip() for block in re.findall(f"<{tag}>(.*?)</{tag}>", text, re.DOTALL)]


def parse_memory(reply: str) -> str | None:
    return next(iter(blocks(reply, "memory")), None)


def parse_call(call: str, protocol: Protocol) -> tuple[str, int]:
    """The query and the number of passages that a tool call asks for."""
    try:
        parsed = json.loads(call)
    except (ValueError, RecursionError):
        raise BadCall("the call is not valid JSON") from None
    if not isinstance(parsed, dict) or not isinstance(parsed.get("arguments"), dict):
        raise BadCall('the call needs "name" and an object of "arguments"')
    if parsed.get("name") != TOOL_NAME:
        raise BadCall(f"the only tool is {TOOL_NAME}")
    query, top_n = parsed["arguments"].get("query"), parsed["arguments"].get("top_n", protocol.default_top_n)
    if not isinstance(query, str) or not query.strip() or re.search("[\ud800-\udfff]", query):
        raise BadCall("query must be some text")
    if len(query) > protocol.max_query_chars:
        raise BadCall(f"query must be at most {protocol.max_query_chars} characters")
    if isinstance(top_n, str) and re.fullmatch("[0-9]{1,9}", top_n):
        top_n = int(top_n)
    if type(top_n) is not int or not 1 <= top_n <= protocol.max_top_n:
        raise BadCall(f"top_n must be a whole number from 1 to {protocol.max_top_n}")
    return query, top_n


def format_call(query: str) -> str:
    """The tool call that `parse_call` reads back as `query`."""
    call = json.dumps({"name": TOOL_NAME, "arguments": {"query": query}}, ensure_ascii=False)
    return f"<tool_call>{call}</tool_call>"


def last_box(text: str) -> str | None:
    r"""The contents of the last `\boxed{...}`. The form `\boxed 5` wins over it, and runs to the next `$`."""
    if "\\boxed " in text:
        return text.rpartition("\\boxed ")[2].partition("$")[0]
    _, found, rest = text.rpartition("\\boxed")
    if not found or not rest.startswith("{"):
        return None
    depth = 0
    for position, character in enumerate(rest):
        depth += (character == "{") - (character == "}")
        if depth == 0:
            return rest[1:position]
    return None


def parse_answer(reply: str) -> str | None:
    """The last box outside the model's closed thoughts."""
    return last_box(without_thoughts(reply))


def without_thoughts(reply: str) -> str:
    return re.sub("<think>.*?</think>", "", reply, flags=re.DOTALL)
