"""The KV cache of the transformers sampler. A batch starts with a row for each prompt, and rows then fork and end."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from memsearcher.inference import prefix_cache
from memsearcher.inference.prefix_cache import PrefixCache, shared_length

Prompts = Sequence[tuple[int, ...]]

_ATTENTION = "memsearcher_shared_prefix"
_PLAIN_MODELS = ("llama", "qwen2", "qwen3")  # Other models may look at the name of their attention.
_PREFILL_TOKENS = {"cpu": 512, "cuda": 8192}  # On a CPU, larger activations are paged in anew at every layer.
_SPAN_TOKENS = {"cpu": 64, "cuda": 2048}  # SDPA computes even what a mask hides, so short spans waste less.


class RowCache:
    """A cache for any model. It wraps transformers' cache, in which every row has a copy of its prompt."""

    def __init__(self, model: Any, prompts: Prompts, finished: PrefixCache) -> None:
        """Prefill the prompts, padded on the left."""
        self._model = model
        width = max(map(len, prompts))
        token_ids = torch.tensor([(0,) * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        self._mask = torch.tensor(mask, device=model.device)
        positions = (self._mask.cumsum(dim=1) - 1).clamp(min=0)
        # An index copies the last states. Given a slice of them, torch copies the whole head for each prompt instead.
        last = torch.tensor([width - 1], device=model.device)
        output = model(
            token_ids, attention_mask=self._mask, position_ids=positions, use_cache=True, logits_to_keep=last
        )
        self._is_recurrent = "cache_params" in output  # As Mamba, which has no attention at all.
        self._cache = output.cache_params if self._is_recurrent else output.past_key_values
        self.logits = output.logits[:, -1]

    def step(self, sources: list[int], tokens: list[int]) -> None:
        """Decode one token. Row i becomes the former row `sources[i]`, followed by `tokens[i]`."""
        device = self._mask.device
        if sources != list(range(len(self._mask))):
            self._cache.reorder_cache(torch.tensor(sources, device=device))
            self._mask = self._mask[sources]
        positions = self._mask.sum(dim=1, keepdim=True)
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        inputs = {"attention_mask": self._mask, "position_ids": positions, "past_key_values": self._cache}
        if self._is_recurrent:
            inputs = {"cache_params": self._cache}
        self.logits = self._model(torch.tensor(tokens, device=device)[:, None], **inputs, use_cache=True).logits[:, -1]

    def keep(self, row: int) -> None:
        """Do nothing. There is no prefix caching here, since a recurrent state cannot be rewound to a prefix."""


class _Span(NamedTuple):
    """Tokens of a prompt that are yet to be computed."""

    prompt: int
    start: int
    end: int
    copy_of: int | None  # The prompt from which the tokens before `start` are to be copied.


class SharedPrefixCache:
    """A cache that keeps a prompt's keys and values once for all its rows, and copies only those of the replies.

    A prefix that a prompt shares with another, or with a finished request, is not computed again.
    """

    def __init__(self, model: Any, prompts: Prompts, finished: PrefixCache) -> None:
        self._model, self._finished = model, finished
        device, layers = model.device, model.get_decoder().layers
        self._rows = list(prompts)  # Each row's tokens.
        self._prompt_of = list(range(len(prompts)))  # By row.
        self._lengths = list(map(len, prompts))  # By prompt.
        dtype = _attention_dtype(device, model.dtype)
        shape = (2, len(prompts), model.config.num_key_value_heads, max(self._lengths), layers[0].self_attn.head_dim)
        # By layer: [keys or values, prompts, key heads, tokens, width], padded on the right.
        self._prompts = [torch.zeros(shape, dtype=dtype, device=device) for _ in layers]
        self._replies = [kept[:, :, :, :0].clone() for kept in self._prompts]  # The same, by row.

        logits: dict[int, Tensor] = {}
        for spans in self._plan(prompts):
            logits |= self._prefill(prompts, spans)
        self.logits = torch.stack([logits[prompt] for prompt in self._prompt_of])

    def step(self, sources: list[int], tokens: list[int]) -> None:
        """Decode one token. Row i becomes the former row `sources[i]`, followed by `tokens[i]`."""
        if sources != list(range(len(self._rows))) or not self._replies[0].shape[3]:
            self._rearrange(sources)
        inputs = [[token, len(self._rows[row])] for row, token in zip(sources, tokens, strict=True)]
        token_ids, positions = torch.tensor(inputs, device=self._model.device).split(1, dim=1)
        self._rows = [(*self._rows[row], token) for row, token in zip(sources, tokens, strict=True)]
        output = self._model(token_ids, position_ids=positions, use_cache=False, attend=self._attend_in_reply)
        self.logits = output.logits[:, -1]

    def keep(self, row: int) -> None:
        """Add a finished row's keys and values to the prefix cache, unless they exceed its whole size."""
        a_token = len(self._prompts) * self._prompts[0][:, 0, :, 0].numel() * self._model.dtype.itemsize
        if self._rows[row] in self._finished or len(self._rows[row]) * a_token > prefix_cache.MAX_BYTES:
            return
        prompt = self._prompt_of[row]
        layers = [
            torch.cat([prompts[:, prompt, :, : self._lengths[prompt]], replies[:, row]], dim=2).to(self._model.dtype)
            for prompts, replies in zip(self._prompts, self._replies, strict=True)
        ]
        self._finished.add(self._rows[row], torch.stack(layers))

    def _plan(self, prompts: Prompts) -> list[list[_Span]]:
        """Copy cached prefixes into the KV cache, and split the remaining tokens into prefill passes."""
        device = self._model.device.type
        passes: list[list[_Span]] = []
        room, previous = 0, None
        for index in sorted(range(len(prompts)), key=prompts.__getitem__):  # Each shares most with the one before.
            known = prompts[index][:-1]  # The last token is always computed, for its logits.
            start, copy_of = (0 if previous is None else shared_length(known, prompts[previous])), previous
            found = self._finished.find(known)
            if found is not None and found.shape[3] > start:
                start, copy_of = found.shape[3], None
                for kept, states in zip(self._prompts, found, strict=True):
                    kept[:, index, :, :start] = states
            while start < len(prompts[index]):
                if not room:
                    passes.append([])
                    room = _PREFILL_TOKENS[device]
                end = min(start + room, start + _SPAN_TOKENS[device], len(prompts[index]))
                passes[-1].append(_Span(index, start, end, copy_of))
                room, start, copy_of = room - (end - start), end, None
            previous = index
        return passes

    def _prefill(self, prompts: Prompts, spans: list[_Span]) -> dict[int, Tensor]:
        """Compute these spans in one pass, and return the logits after each prompt that ends in it."""
        device = self._model.device
        token_ids: list[int] = []
        positions: list[int] = []
        last = {}
        for prompt, start, end, _ in spans:
            token_ids += prompts[prompt][start:end]
            positions += range(start, end)
            if end == len(prompts[prompt]):
                last[prompt] = len(token_ids) - 1
        places = torch.arange(max(self._lengths), device=device)
        masks = [places[: span.end] <= places[span.start : span.end, None] for span in spans]
        output = self._model(
            torch.tensor([token_ids], device=device),
            position_ids=torch.tensor([positions], device=device),
            use_cache=False,
            logits_to_keep=torch.tensor(list(last.values()), dtype=torch.long, device=device),
            attend=partial(self._attend_in_prompts, spans, masks),
        )
        return dict(zip(last, output.logits[0], strict=True))

    def _attend_in_prompts(
        self, spans: list[_Span], masks: list[Tensor], layer: int, query: Tensor, new: Tensor, scale: float
    ) -> Tensor:
        """Store the spans' keys and values, and return their attention's output."""
        kept = self._prompts[layer]
        sizes = [span.end - span.start for span in spans]
        grouped = query[0].unflatten(0, (kept.shape[2], -1))  # [key heads, heads of each, tokens, width]
        outputs = []
        for span, mask, queries, states in zip(
            spans, masks, grouped.split(sizes, dim=2), new[:, 0].split(sizes, dim=2), strict=True
        ):
            own = kept[:, span.prompt, :, : span.end]
            if span.copy_of is not None:
                own[:, :, : span.start] = kept[:, span.copy_of, :, : span.start]
            own[:, :, span.start :] = states
            keys, values = own[:, :, None].expand(-1, -1, grouped.shape[1], -1, -1)
            outputs.append(scaled_dot_product_attention(queries, keys, values, mask, scale=scale))
        return torch.cat(outputs, dim=2).flatten(0, 1).transpose(0, 1)[None]

    def _attend_in_reply(self, layer: int, query: Tensor, new: Tensor, scale: float) -> Tensor:
        """Return the attention output for one new token a row. Heads that share a key count as that many queries."""
        keys, values = self._prompts[layer]
        self._replies[layer] = torch.cat([self._replies[layer], new], dim=3)
        reply_keys, reply_values = self._replies[layer]
        grouped = query.reshape(len(query), keys.shape[1], -1, query.shape[-1]) * scale
        scores = self._times_prompt(grouped, keys.mT).masked_fill(self._row_padding, -torch.inf)
        weights = torch.cat([scores, grouped @ reply_keys.mT], dim=-1).softmax(dim=-1)
        on_prompt, on_reply = weights.split([keys.shape[2], reply_keys.shape[2]], dim=-1)
        output: Tensor = self._times_prompt(on_prompt, values) + on_reply @ reply_values
        return output.reshape(len(query), 1, query.shape[1], -1)

    def _times_prompt(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Multiply [rows, heads, queries, n] by each row's prompt in [prompts, heads, n, m], one product a prompt."""
        prompt, sibling = self._slots
        _, heads, queries, width = rows.shape
        stacked = rows.new_zeros(len(matrices), heads, self._most_siblings, queries, width)
        stacked[prompt, :, sibling] = rows
        product: Tensor = (stacked.flatten(2, 3) @ matrices).unflatten(2, (-1, queries))
        return product[prompt, :, sibling]

    def _rearrange(self, sources: list[int]) -> None:
        """Fork and drop rows, and give each row its slot: its prompt, and its index among that prompt's rows."""
        device = self._model.device
        self._prompt_of = [self._prompt_of[row] for row in sources]
        rows = torch.tensor(sources, device=device)
        for layer, replies in enumerate(self._replies):
            self._replies[layer] = replies.index_select(1, rows)
        live = sorted(set(self._prompt_of))
        if 2 * len(live) <= len(self._lengths):  # Dropping the finished prompts is now worth a copy.
            self._lengths = [self._lengths[prompt] for prompt in live]
            self._prompt_of = [live.index(prompt) for prompt in self._prompt_of]
            for layer, prompts in enumerate(self._prompts):
                self._prompts[layer] = prompts[:, live, :, : max(self._lengths)]
        counts: Counter[int] = Counter()
        slots = []
        for prompt in self._prompt_of:
            slots.append((prompt, counts[prompt]))
            counts[prompt] += 1
        self._slots = torch.tensor(slots, device=device).T
        self._most_siblings = max(counts.values())
        lengths = torch.tensor([self._lengths[prompt] for prompt in self._prompt_of], device=device)
        self._row_padding = torch.arange(max(self._lengths), device=device) >= lengths[:, None, None, None]


Cache = RowCache | SharedPrefixCache


def choose_cache(model: Any) -> type[Cache]:
    """Return the cache to use with this model, and give the model the attention function that the cache needs."""
    config = model.config
    is_plain = config.model_type in _PLAIN_MODELS and not getattr(config, "sliding_window", None)
    has_fixed_positions = is_plain and config.rope_parameters["rope_type"] not in ("dynamic", "longrope")
    if not has_fixed_positions or config._attn_implementation != "sdpa":
        return RowCache
    model.set_attn_implementation(_ATTENTION)
    return SharedPrefixCache


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, _: None, attend: Any, **options: Any) -> Any:
    dtype = _attention_dtype(query.device, query.dtype)
    output = attend(module.layer_idx, query.to(dtype), torch.stack([key, value]).to(dtype), options["scaling"])
    return output.to(query.dtype), None


def _attention_dtype(device: torch.device, computed: torch.dtype) -> torch.dtype:
    """Return the precision of attention. On a CPU, a product in bfloat16 compiles a kernel for each new shape."""
    return torch.float32 if device.type == "cpu" else computed


AttentionInterface.register(_ATTENTION, _attend)
