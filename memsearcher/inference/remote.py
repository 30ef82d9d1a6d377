"""What the samplers of model servers share."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from memsearcher.agent.interfaces import Completion, ContextOverflow
from memsearcher.agent.trajectory import Reply
from memsearcher.utils.http_client import Refusal, RetryPolicy, Service, Transient

# As SGLang, vLLM, llama.cpp, OpenAI and Anthropic word it. Any other refusal is a fault, and never a wrong answer.
_OVERFLOW = re.compile(
    r"context[ _](length|size|window)|maximum (allowed|model) length|max_model_len|prompt is too long", re.IGNORECASE
)
_ADVICE = "Check the URL and the server's log, and run the same command again."
_ADVICE_BY_STATUS = {
    **dict.fromkeys((401, 403), "Check the key in MEMSEARCHER_API_KEY."),
    **dict.fromkeys((404, 405), "An OpenAI-compatible server's URL must end in /v1. Any other is taken for SGLang's."),
}


@dataclass(frozen=True)
class ServedModel:
    """What a server tells of its model."""

    name: str | None = None
    path: str | None = None  # A hub name, or a folder on the server's machine.
    tokenizer: str | None = None
    window: int | None = None
    adapter: str | None = None  # A LoRA adapter's path. The three fields above are then its parent's.


class ModelServer(Service):
    has_extensions = True  # It is vLLM or SGLang, and so takes fields that OpenAI does not define.
    keeps_special_tokens = False  # Servers drop them from a reply's text unless they are asked not to.

    def __init__(self, url: str, retry_policy: RetryPolicy, key: str | None) -> None:
        super().__init__(url, "model server", _ADVICE, retry_policy, key)

    async def generate(self, path: str, body: Any, read: Callable[[Any], Completion | Reply]) -> Completion | Reply:
        try:
            return await self.post(path, body, read)
        except Refusal as refusal:
            if refusal.status in (400, 413, 422):
                raise_if_overflow(refusal.reason)
            raise

    def _advice_on(self, status: int) -> str:
        return _ADVICE_BY_STATUS.get(status, _ADVICE)

    def _decoding(self) -> dict[str, bool]:
        return {"skip_special_tokens": False} if self.keeps_special_tokens else {}


async def model_cards(server: Service, path: str) -> list[dict[str, Any]]:
    cards = (await server.describe(path)).get("data")
    return [card for card in cards if isinstance(card, dict) and "id" in card] if isinstance(cards, list) else []


async def sglang_model_info(server: Service, root: str = "") -> dict[str, Any]:
    return await server.describe(f"{root}/model_info") or await server.describe(f"{root}/get_model_info")


def raise_if_overflow(message: str) -> None:
    if _OVERFLOW.search(message):
        raise ContextOverflow


def reported_error(reply: Any) -> str | None:
    """What a server says went wrong, in a reply whose status is 200. Gateways may put it in the choice."""
    for part in (reply, *(reply.get("choices") or [])[:1]):
        if error := part.get("error") or (part.get("object") == "error" and part):
            return repr(error.get("message") or error if isinstance(error, dict) else error)
    return None


def raise_if_error(reply: Any) -> None:
    if message := reported_error(reply):
        raise_if_overflow(message)
        raise Transient(f"it said {message}")


def first_choice(reply: Any) -> tuple[dict[str, Any], bool]:
    """Of a reply in OpenAI's shape, and whether it ended before its limit."""
    raise_if_error(reply)
    choice = reply["choices"][0]
    if (finish := choice.get("finish_reason")) in ("abort", "error", "content_filter"):
        raise Transient(f"it gave up on the request: {finish}")
    return choice, finish not in ("length", "model_length")


def token_counts(reply: Any) -> tuple[int, int]:
    usage = reply.get("usage") or {}
    return whole_number(usage.get("prompt_tokens") or 0), whole_number(usage.get("completion_tokens") or 0)


def whole_number(value: Any) -> int:
    """A token's id, or a count of tokens. Any other value makes its reply unreadable."""
    if not 0 <= (number := int(value)) < 2**31:
        raise ValueError(value)
    return number


def parent_of(card: dict[str, Any], cards: list[dict[str, Any]]) -> dict[str, Any]:
    """The card of the model that a LoRA adapter belongs to. Any other model is its own."""
    if not card.get("parent"):
        return card
    # vLLM lets an adapter give any name for its parent, and serves one base model.
    bases = [listed for listed in cards if not listed.get("parent")]
    return next((base for base in bases if base["id"] == card["parent"]), bases[0] if bases else card)


def window_of(card: dict[str, Any]) -> int | None:
    """One short of the stated length, because SGLang 0.4.9 refuses a request that could just fill it."""
    length = card.get("max_model_len")
    return length - 1 if isinstance(length, int) and length > 1 else None
