"""Sampling through SGLang's `/generate`, from version 0.4.9 on."""

from typing import Any

from memsearcher.agent.interfaces import Completion, Request
from memsearcher.agent.trajectory import Reply
from memsearcher.inference.remote import (
    ModelServer,
    ServedModel,
    model_cards,
    raise_if_overflow,
    sglang_model_info,
    window_of,
)
from memsearcher.utils.http_client import RetryPolicy, Transient, api_key


class SGLangSampler(ModelServer):
    engine = "sglang"

    def __init__(self, url: str, retry_policy: RetryPolicy) -> None:
        super().__init__(
            url.strip().rstrip("/").removesuffix("/generate"), retry_policy, api_key("MEMSEARCHER_API_KEY")
        )

    async def introduce(self, name: str | None = None) -> ServedModel:
        told = await sglang_model_info(self)
        card = next(iter(await model_cards(self, "/v1/models")), {})
        return ServedModel(name or card.get("id"), told.get("model_path"), told.get("tokenizer_path"), window_of(card))

    async def sample(self, request: Request) -> Completion | Reply:
        """No seed is sent: 0.4.9 has no such parameter."""
        sampling = request.sampling
        parameters: dict[str, Any] = {"temperature": sampling.temperature, "max_new_tokens": request.max_tokens}
        if sampling.top_p < 1 or sampling.top_k:
            parameters |= {"top_p": sampling.top_p, "top_k": sampling.top_k or -1}
        if not request.prompt_ids:
            parameters |= {"stop": [request.stop_text]} if request.stop_text else {}
            return await self.generate("/generate", {"text": request.text, "sampling_params": parameters}, _text)
        parameters["stop_token_ids"] = sorted(request.stop_ids)
        # 0.4.9 gives the sampled ids only within the log-probabilities.
        body = {"input_ids": request.prompt_ids, "sampling_params": parameters, "return_logprob": True}
        return await self.generate("/generate", body, _tokens)


def _text(reply: Any) -> Reply:
    meta = reply.get("meta_info") or {}
    finish = meta.get("finish_reason") or {"type": "stop"}
    if finish["type"] == "abort":
        raise_if_overflow(str(finish.get("message")))
        raise Transient(f"it gave up on the request: {finish.get('message')!r:.200}")
    if not isinstance(reply["text"], str):
        raise TypeError(reply)
    counts = (int(meta.get(name, 0)) for name in ("prompt_tokens", "completion_tokens"))
    return Reply(reply["text"], finish["type"] != "length", *counts)


def _tokens(reply: Any) -> Completion | Reply:
    text = _text(reply)
    entries = (reply.get("meta_info") or {}).get("output_token_logprobs")
    return Completion([int(entry[1]) for entry in entries], [entry[0] for entry in entries]) if entries else text
