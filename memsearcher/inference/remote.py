"""What the samplers of model servers share."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from memsearcher.agent.interfaces import Completion, ContextOverflow
from memsearcher.agent.trajectory import Reply
from memsearcher.utils.http_client import Refusal, RetryPolicy, Service

# As SGLang, vLLM, llama.cpp and OpenAI word it. Any other refusal is a fault, and never a wrong answer.
_OVERFLOW = re.compile(r"context[ _](length|size|window)|maximum (allowed|model) length|max_model_len", re.IGNORECASE)
_ADVICE = "Check the URL, the server's log and any key in MEMSEARCHER_API_KEY, and run the same command again."


@dataclass(frozen=True)
class ServedModel:
    """What a server tells of its model."""

    name: str | None = None
    path: str | None = None  # A hub name, or a folder on the server's machine.
    tokenizer: str | None = None
    window: int | None = None


class ModelServer(Service):
    def __init__(self, url: str, retry_policy: RetryPolicy, key: str | None) -> None:
        super().__init__(url, "model server", _ADVICE, retry_policy, key)

    async def generate(self, path: str, body: Any, read: Callable[[Any], Completion | Reply]) -> Completion | Reply:
        try:
            return await self.post(path, body, read)
        except Refusal as refusal:
            if refusal.status in (400, 413, 422):
                raise_if_overflow(refusal.reason)
            raise


async def model_cards(server: Service, path: str) -> list[dict[str, Any]]:
    cards = (await server.describe(path)).get("data")
    return [card for card in cards if isinstance(card, dict) and "id" in card] if isinstance(cards, list) else []


async def sglang_model_info(server: Service, root: str = "") -> dict[str, Any]:
    return await server.describe(f"{root}/model_info") or await server.describe(f"{root}/get_model_info")


def raise_if_overflow(message: str) -> None:
    if _OVERFLOW.search(message):
        raise ContextOverflow


def window_of(card: dict[str, Any]) -> int | None:
    """One short of the stated length, because SGLang 0.4.9 refuses a request that could just fill it."""
    length = card.get("max_model_len")
    return length - 1 if isinstance(length, int) else None
