"""The output head, a chunk of tokens at a time, so that no [tokens, vocabulary] tensor is ever kept."""

from typing import Any

import torch
from torch import Tensor

from memsearcher.learner.compilation import fused

CHUNK = 512


class ChunkedHead(torch.autograd.Function):
    """Computes log-probabilities and entropies from states [L, dim], the head [vocabulary, dim] and targets [L]."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, targets: Tensor, temperature: float, compiled: bool
    ) -> tuple[Tensor, Tensor]:
        score = fused(scores) if compiled else scores
        logprobs, entropy = (states.new_empty(len(states), dtype=torch.float32) for _ in range(2))
        for rows in _chunks(len(states)):
            logprobs[rows], entropy[rows] = score(states[rows] @ weight.T, targets[rows], temperature)
        ctx.save_for_backward(states, weight, targets, entropy)
        ctx.temperature, ctx.compiled = temperature, compiled
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor, d_entropy: Tensor) -> tuple[Tensor | None, ...]:
        """Recompute each chunk's logits, and apply their gradient."""
        states, weight, targets, entropy = ctx.saved_tensors
        gradient: Any = fused(_logits_gradient) if ctx.compiled else _logits_gradient
        d_logprobs, d_entropy = d_logprobs / ctx.temperature, d_entropy / ctx.temperature
        d_states = torch.empty_like(states)
        d_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for rows in _chunks(len(states)):
            columns = (values[rows, None].detach() for values in (targets, entropy, d_logprobs, d_entropy))
            d_logits = gradient(states[rows] @ weight.T, *columns, ctx.temperature)
            d_states[rows] = d_logits @ weight
            if d_weight is not None:
                d_weight += d_logits.T @ states[rows]
        return d_states, d_weight, None, None, None


def scores(logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Return the targets' log-probabilities and the entropies, from logits [L, vocabulary]."""
    log_p = (logits.float() / temperature).log_softmax(dim=1)
    return log_p.gather(1, targets[:, None])[:, 0], -(log_p.exp() * log_p).sum(dim=1)


def _logits_gradient(
    logits: Tensor, targets: Tensor, entropy: Tensor, d_logprobs: Tensor, d_entropy: Tensor, temperature: float
) -> Tensor:
    """Return the gradient of `scores`. For log p(target) it is onehot - p, and for the entropy H, -p (log p + H)."""
    log_p = (logits.float() / temperature).log_softmax(dim=1)
    p = log_p.exp()
    gradient = log_p.add_(entropy).mul_(-d_entropy).sub_(d_logprobs).mul_(p)
    at_targets = gradient.gather(1, targets) + d_logprobs  # Before rounding, since the two nearly cancel.
    return gradient.to(logits.dtype).scatter_(1, targets, at_targets.to(logits.dtype))


def _chunks(length: int) -> list[slice]:
    return [slice(start, start + CHUNK) for start in range(0, length, CHUNK)]
