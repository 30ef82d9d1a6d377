"""Sampling through any OpenAI-compatible `/v1/completions`."""

import re
from typing import Any

from memsearcher.agent.interfaces import Completion, Request
from memsearcher.agent.trajectory import Reply
from memsearcher.inference.remote import (
    ModelServer,
    ServedModel,
    model_cards,
    parent_of,
    raise_if_error,
    sglang_model_info,
    whole_number,
    window_of,
)
from memsearcher.utils.errors import UserError
from memsearcher.utils.http_client import RetryPolicy, Transient, api_key

_ROUTE = re.compile(r"(/chat)?/completions$|(?<=/v1)/models$")


def is_openai_url(url: str) -> bool:
    url = url.strip().rstrip("/")
    return url.endswith("/v1") or bool(_ROUTE.search(url))


def base_url(url: str) -> str:
    """People also give the whole URL of a route."""
    return _ROUTE.sub("", url.strip().rstrip("/"))


class OpenAISampler(ModelServer):
    """vLLM and SGLang are sent token ids. Other servers get text, and none of those two's sampling settings."""

    engine = "openai"

    def __init__(self, url: str, retry_policy: RetryPolicy) -> None:
        super().__init__(base_url(url), retry_policy, api_key("MEMSEARCHER_API_KEY", "OPENAI_API_KEY"))
        self._name: str | None = None

    async def introduce(self, name: str | None = None) -> ServedModel:
        cards = await model_cards(self, "/models")
        card = choose_model(cards, name, self.url, "--model-name")
        parent, is_sglang = parent_of(card, cards), card.get("owned_by") == "sglang"
        self.has_extensions = is_sglang or card.get("owned_by") == "vllm"
        # Given only an adapter's name, SGLang answers with the base model.
        self._name = f"{parent['id']}:{card['id']}" if is_sglang and parent is not card else card.get("id")
        # SGLang's card repeats the served name. Its own route, beside /v1, tells the path.
        told = await sglang_model_info(self, "/..") if is_sglang else {}
        path = told.get("model_path") or parent.get("root")
        adapter = None if parent is card else card.get("root") or card["id"]
        return ServedModel(card.get("id"), path, told.get("tokenizer_path"), window_of(parent), adapter)

    async def sample(self, request: Request) -> Completion | Reply:
        sampling = request.sampling
        body: dict[str, Any] = {"model": self._name} if self._name else {}
        body |= {"max_tokens": request.max_tokens, "temperature": sampling.temperature, "top_p": sampling.top_p}
        body |= self._decoding()
        if sampling.temperature:
            body["seed"] = request.seed
        if self.has_extensions:  # vLLM would otherwise take these from the model, and Qwen's penalty is 1.05.
            body |= {"repetition_penalty": 1.0, "top_k": sampling.top_k or -1}
        if self.has_extensions and request.prompt_ids:
            body |= {"prompt": request.prompt_ids, "stop_token_ids": sorted(request.stop_ids), "return_token_ids": True}
            return await self.generate("/completions", body, _tokens)
        body |= {"prompt": request.text} | ({"stop": [request.stop_text]} if request.stop_text else {})
        return await self.generate("/completions", body, _text)


def choose_model(cards: list[dict[str, Any]], name: str | None, url: str, flag: str) -> dict[str, Any]:
    """The named model's card, or the only one. Empty if the server lists none and none is named."""
    by_name = {str(card["id"]): card for card in cards}
    if name in by_name or (name is None and len(by_name) == 1):
        return by_name[name] if name else cards[0]
    if by_name:
        listed = ", ".join(map(repr, sorted(by_name)[:10])) + (" and more" if len(by_name) > 10 else "")
        raise UserError(f"{url} serves {listed}. Choose one of them with {flag}.")
    return {"id": name} if name else {}


def _text(reply: Any) -> Reply:
    raise_if_error(reply)
    choice, usage = reply["choices"][0], reply.get("usage") or {}
    finish = choice.get("finish_reason")
    if finish in ("abort", "error", "content_filter"):
        raise Transient(f"it gave up on the request: {finish}")
    if not isinstance(choice["text"], str):
        raise TypeError(reply)
    counts = (whole_number(usage.get(name) or 0) for name in ("prompt_tokens", "completion_tokens"))
    return Reply(choice["text"], finish != "length", *counts)


def _tokens(reply: Any) -> Completion | Reply:
    """Older servers ignore `return_token_ids`. Evaluation has no use for log-probabilities, so none are asked for."""
    text, token_ids = _text(reply), reply["choices"][0].get("token_ids")
    return Completion(list(map(whole_number, token_ids)), []) if token_ids else text
