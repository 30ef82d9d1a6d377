"""Sampling through any OpenAI-compatible `/v1/completions`, or the chat route of a server that has none."""

import logging
import re
from typing import Any, Literal

from memsearcher.agent.interfaces import Completion, Request
from memsearcher.agent.trajectory import Reply
from memsearcher.inference.chat_completions import ChatCompletions
from memsearcher.inference.remote import (
    ModelServer,
    ServedModel,
    first_choice,
    model_cards,
    parent_of,
    sglang_model_info,
    token_counts,
    whole_number,
    window_of,
)
from memsearcher.utils.errors import ServiceError, UserError
from memsearcher.utils.http_client import RetryPolicy, api_key, status_and_reason

log = logging.getLogger(__name__)

Api = Literal["auto", "completions", "chat"]

_ROUTE = re.compile(r"(/chat)?/completions$|(?<=/v1)/models$")
# How gateways say that a model has no /completions, where the status does not.
_ONLY_CHAT = re.compile(
    r"\b(chat|messages)\b|unsupported|not (support|implemented|work with)|(unknown|unexpected) (route|endpoint)", re.I
)


def is_openai_url(url: str) -> bool:
    url = url.strip().rstrip("/")
    return url.endswith("/v1") or bool(_ROUTE.search(url))


def base_url(url: str) -> str:
    """People also give the whole URL of a route."""
    return _ROUTE.sub("", url.strip().rstrip("/"))


class OpenAISampler(ModelServer):
    """vLLM and SGLang are sent token ids. Other servers get text, and none of those two's sampling settings."""

    engine = "openai"

    def __init__(self, url: str, retry_policy: RetryPolicy, api: Api = "auto") -> None:
        super().__init__(base_url(url), retry_policy, api_key("MEMSEARCHER_API_KEY", "OPENAI_API_KEY"))
        self._name: str | None = None
        self.api = api  # The first answer settles "auto", so that one run never mixes the two routes.
        self.chat = ChatCompletions(self)
        self.completions_warning: str | None = None  # Given once "auto" has settled on /completions.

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
        if self.api != "chat":
            try:
                reply = await self._complete(request)
            except ServiceError as error:
                if self.api == "completions" or not _lacks_completions(error):
                    raise
            else:
                if self.api == "auto" and self.completions_warning:
                    log.warning("%s", self.completions_warning)
                self.api = "completions"
                return reply
        reply = await self.chat.sample(request, self._fields(request))
        if self.api == "auto":
            log.info("%s has no /completions for this model, so its chat completions are used", self.url)
            self.api = "chat"
        return reply

    def _advice_on(self, status: int) -> str:
        if status in (400, 404, 422) and not self._name:
            return "Check the URL. The server lists no models, so it may need --model-name."
        return "Check the URL and --model-name." if status in (404, 405) else super()._advice_on(status)

    def _fields(self, request: Request) -> dict[str, Any]:
        """What both routes are sent."""
        sampling = request.sampling
        body: dict[str, Any] = {"model": self._name} if self._name else {}
        body |= {"temperature": sampling.temperature, "top_p": sampling.top_p}
        body |= self._decoding()
        if sampling.temperature:
            body["seed"] = request.seed
        if self.has_extensions:  # vLLM would otherwise take these from the model, and Qwen's penalty is 1.05.
            body |= {"repetition_penalty": 1.0, "top_k": sampling.top_k or -1}
        return body

    async def _complete(self, request: Request) -> Completion | Reply:
        body = self._fields(request) | {"max_tokens": request.max_tokens}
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


def _lacks_completions(error: ServiceError) -> bool:
    status, reason = status_and_reason(error)
    return status in (403, 404, 405, 410, 501) or (status in (400, 422, 500) and bool(_ONLY_CHAT.search(reason)))


def _text(reply: Any) -> Reply:
    choice, ended = first_choice(reply)
    if not isinstance(choice["text"], str):
        raise TypeError(reply)
    return Reply(choice["text"], ended, *token_counts(reply))


def _tokens(reply: Any) -> Completion | Reply:
    """Older servers ignore `return_token_ids`. Evaluation has no use for log-probabilities, so none are asked for."""
    text, token_ids = _text(reply), reply["choices"][0].get("token_ids")
    return Completion(list(map(whole_number, token_ids)), []) if token_ids else text
