"""A batching sampler with a KV cache, on transformers alone: the default where vLLM is not installed."""

import asyncio
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from memsearcher.agent.interfaces import Completion, Request, Sampling
from memsearcher.inference.kv_cache import Cache, Prompts, SharedPrefixCache, choose_cache
from memsearcher.inference.prefix_cache import PrefixCache
from memsearcher.inference.weights import for_text, quietly
from memsearcher.utils.errors import EngineError
from memsearcher.utils.hub import NO_HUB_KERNELS

if TYPE_CHECKING:
    from memsearcher.inference.local import EngineSettings

_BATCH_TOKENS = 32_768  # Bounds the KV cache, padding included.
_BATCH_REQUESTS = 1024  # Bounds the logits.
_PACKED_FOR_ROWS = 64
_QUIET_SECONDS = 0.004  # A batch starts once no request has come for this long,
_MAX_WAITING = 4096  # or once this many are waiting.

_Waiting = tuple[Request, asyncio.Future[Completion]]


class TransformersSampler:
    """A sampler that gathers concurrent requests into batches, and decodes them in a thread."""

    def __init__(self, settings: "EngineSettings") -> None:
        model: Any = AutoModelForCausalLM.from_pretrained(
            settings.model, dtype=getattr(torch, settings.precision), **NO_HUB_KERNELS
        )
        self.model = model.to(settings.device).requires_grad_(False)
        self._cache = choose_cache(model)
        _pack_weights(self.model)
        self._finished = PrefixCache()
        self._thread = ThreadPoolExecutor(1)
        self._waiting: list[_Waiting] = []
        self._worker: asyncio.Task[None] | None = None

    async def sample(self, request: Request) -> Completion:
        future = asyncio.get_running_loop().create_future()
        self._waiting.append((request, future))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        completion: Completion = await future
        return completion

    async def load_weights(self, folder: Path) -> None:
        self._load(folder, None)

    def set_weights(self, weights: dict[str, Tensor]) -> None:
        """Replace the weights with these, named as in the model's files. No request may be running."""
        self._load(None, weights)

    def forget_prefixes(self) -> None:
        """Empty the prefix cache, and give its memory back."""
        self._finished = PrefixCache()
        torch.cuda.empty_cache()

    def _load(self, folder: Path | None, weights: dict[str, Tensor] | None) -> None:
        """Load through transformers, which renames and fuses some models' weights."""
        options = {"config": self.model.config, "dtype": self.model.dtype, "output_loading_info": True}
        with quietly():
            fresh, report = type(self.model).from_pretrained(folder, state_dict=weights, **options, **NO_HUB_KERNELS)
        if missing := sorted(for_text(fresh, report["missing_keys"])):
            raise EngineError(f"{folder or 'The update'} lacks the weight {missing[0]}. It must hold the whole model.")
        self.model.load_state_dict(fresh.state_dict())
        _pack_weights(self.model)
        self.forget_prefixes()

    def close(self) -> None:
        self._waiting.clear()
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _work(self) -> None:
        """Decode batches until no request is waiting."""
        while self._waiting:
            seen = 0
            while seen < len(self._waiting) < _MAX_WAITING:
                seen = len(self._waiting)
                await asyncio.sleep(_QUIET_SECONDS)
            if batch := self._next_batch():
                await self._run(batch)
        torch.cuda.empty_cache()  # A learner on the same GPU counts on that memory.

    def _next_batch(self) -> list[_Waiting]:
        """Take the oldest request and those nearest to it in length, so that little of the batch is padding."""
        self._waiting = [entry for entry in self._waiting if not entry[1].cancelled()]
        if not self._waiting:
            return []
        oldest = self._waiting[0][0]
        alike = [entry for entry in self._waiting if entry[0].sampling == oldest.sampling]
        batch: list[_Waiting] = []
        prompts = set()
        prompt_width = reply_width = 0
        alike.sort(key=lambda entry: abs(len(entry[0].prompt_ids) - len(oldest.prompt_ids)))
        for request, future in alike[:_BATCH_REQUESTS]:
            prompts.add(request.prompt_ids)
            prompt_width = max(prompt_width, len(request.prompt_ids))
            reply_width = max(reply_width, request.max_tokens)
            copies = len(prompts) if self._cache is SharedPrefixCache else len(batch) + 1
            if batch and prompt_width * copies + reply_width * (len(batch) + 1) > _BATCH_TOKENS:
                break
            batch.append((request, future))
        taken = {future for _, future in batch}
        self._waiting = [entry for entry in self._waiting if entry[1] not in taken]
        return batch

    async def _run(self, batch: list[_Waiting]) -> None:
        loop = asyncio.get_running_loop()

        def resolve(row: int, completion: Completion) -> None:
            if not batch[row][1].done():
                batch[row][1].set_result(completion)

        def finish(row: int, completion: Completion) -> None:
            loop.call_soon_threadsafe(resolve, row, completion)

        def is_wanted(row: int) -> bool:
            return not batch[row][1].cancelled()

        try:
            requests = [request for request, _ in batch]
            prefill = partial(self._cache, self.model, finished=self._finished)
            await loop.run_in_executor(self._thread, _decode, prefill, requests, finish, is_wanted)
        except Exception as error:
            for _, future in batch:
                if not future.done():
                    future.set_exception(EngineError(f"The transformers sampler failed: {error!r}"))


def _pack_weights(model: Any) -> None:
    """On a CPU in bfloat16, give each linear layer a copy of its weight in oneDNN's layout.

    Otherwise every product makes that copy, which for a few rows takes as long as the product.
    """
    onednn = torch.ops.mkldnn
    is_suited = (model.device.type, model.dtype) == ("cpu", torch.bfloat16) and torch.backends.mkldnn.is_available()
    if not (is_suited and onednn._is_mkldnn_bf16_supported()):
        return

    def linear(weight: Tensor, bias: Tensor | None, states: Tensor) -> Any:
        return onednn._linear_pointwise(states, weight, bias, "none", [], "")

    for module in model.modules():
        if type(module) is torch.nn.Linear and module.weight.dtype == torch.bfloat16:
            packed = onednn._reorder_linear_weight(module.weight, _PACKED_FOR_ROWS)
            module.forward = partial(linear, packed, module.bias)  # type: ignore[method-assign]


@torch.inference_mode()
def _decode(
    prefill: Callable[[Prompts], Cache],
    requests: list[Request],
    finish: Callable[[int, Completion], None],
    is_wanted: Callable[[int], bool],
) -> None:
    """Decode a batch, and call `finish` for each request as soon as it ends.

    Requests share a row of the cache for as long as their tokens are equal. A cancelled request leaves the batch.
    """
    prompts = {prompt: row for row, prompt in enumerate(dict.fromkeys(request.prompt_ids for request in requests))}
    cache = prefill(list(prompts))
    completions = [Completion([], []) for _ in requests]
    rngs = [random.Random(request.seed) for request in requests]  # So a sample does not depend on its batch.
    rows = {index: prompts[request.prompt_ids] for index, request in enumerate(requests)}  # Of those that still run.
    while True:
        draws: list[list[float]] = [[] for _ in range(len(cache.logits))]
        for index, row in rows.items():
            draws[row].append(rngs[index].random())
        width = max(map(len, draws))
        padded = torch.tensor([own + [0.0] * (width - len(own)) for own in draws], device=cache.logits.device)
        chosen_tokens, chosen_logprobs = _choose(cache.logits, requests[0].sampling, padded)
        # The requests of a row take its results in the order of their draws.
        tokens = [iter(values) for values in chosen_tokens.tolist()]
        logprobs = [iter(values) for values in chosen_logprobs.tolist()]
        steps = {}
        for index, row in rows.items():
            request = requests[index]
            completion = completions[index]
            token = next(tokens[row])
            completion.token_ids.append(token)
            completion.logprobs.append(next(logprobs[row]))
            if token in request.stop_ids or len(completion.token_ids) == request.max_tokens:
                if request.may_call:  # Only then will passages follow, in a request that continues this one.
                    cache.keep(row)
                finish(index, completion)
            elif is_wanted(index):
                steps[index] = row, token
        if not steps:
            return
        distinct = {step: row for row, step in enumerate(sorted(set(steps.values())))}
        rows = {index: distinct[step] for index, step in steps.items()}
        cache.step([row for row, _ in distinct], [token for _, token in distinct])


def _choose(logits: Tensor, sampling: Sampling, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Return a token and its log-probability for each of [rows, n] uniform draws, from [rows, vocabulary] logits."""
    logprobs = (logits.float() / (sampling.temperature or 1.0)).log_softmax(dim=-1)
    if logprobs[:, 0].isnan().any():  # One bad logit spoils its whole row.
        raise FloatingPointError("the model's output is not finite")
    if sampling.temperature == 0:
        tokens = logprobs.argmax(dim=-1, keepdim=True).expand_as(draws)
    elif sampling.top_k or sampling.top_p < 1:
        best, best_ids = logprobs.topk(min(sampling.top_k or logprobs.shape[-1], logprobs.shape[-1]))
        shares = best.softmax(dim=-1)
        shares[shares.cumsum(dim=-1) - shares >= sampling.top_p] = 0
        tokens = best_ids.gather(-1, _draw(shares, draws))
    else:
        tokens = _draw(logprobs.exp(), draws)
    return tokens, logprobs.gather(-1, tokens)


def _draw(shares: Tensor, draws: Tensor) -> Tensor:
    """Return the first index at which each row's running total reaches each of its draws: [rows, n]."""
    totals = shares.cumsum(dim=-1)
    return torch.searchsorted(totals, (draws * totals[:, -1:]).clamp(min=1e-30))
