"""Policy objectives. Each is given one context's sampled tokens, and gives their losses and what is to be logged."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

MAX_LOG_RATIO = 20.0  # Far beyond every clip. An overflow in exp would turn a clipped gradient of 0 into NaN.

Losses = tuple[Tensor, dict[str, Tensor]]


@dataclass(frozen=True)
class Tokens:
    """Every tensor is [tokens]."""

    logprobs: Tensor  # Under the policy, with a gradient.
    old_logprobs: Tensor  # Under the policy that sampled.
    reference_logprobs: Tensor  # Under the start model. With no KL term, they are the policy's.
    entropy: Tensor
    advantages: Tensor
    replies: Tensor  # Which of the context's replies a token is in, from 0.

    @property
    def log_ratio(self) -> Tensor:
        return (self.logprobs - self.old_logprobs).clamp(max=MAX_LOG_RATIO)


def ppo(tokens: Tokens, clip: float = 0.2, dual_clip: float = 3.0, clip_high: float | None = None) -> Losses:
    """The paper's: a clipped ratio for each token."""
    advantages = tokens.advantages
    losses, logged = _clipped(tokens.log_ratio.exp(), advantages, clip, clip if clip_high is None else clip_high)
    # The dual clip: with a negative advantage, the clipped loss still grows with the ratio without bound.
    ceiling = -advantages * dual_clip
    dual_clipped = (advantages < 0) & (losses > ceiling)
    return torch.where(dual_clipped, ceiling, losses), logged | {"dual_clip_share": dual_clipped.float()}


def clip_higher(tokens: Tokens, clip: float = 0.2, dual_clip: float = 3.0, clip_high: float = 0.28) -> Losses:
    """DAPO's, which lets an unlikely token rise further."""
    return ppo(tokens, clip, dual_clip, clip_high)


def gspo(tokens: Tokens, clip_low: float = 3e-4, clip_high: float = 4e-4) -> Losses:
    """One ratio for the context, the geometric mean of its tokens'. Each token's gradient has its own advantage."""
    mean = (tokens.logprobs - tokens.old_logprobs).mean().detach()
    ratio = (mean + (tokens.logprobs - tokens.logprobs.detach())).clamp(max=10).exp()  # The limit is verl's.
    return _clipped(ratio, tokens.advantages, clip_low, clip_high)


def cispo(tokens: Tokens, clip_high: float = 0.2) -> Losses:
    """The ratio is clipped as a weight, so no token loses its gradient."""
    ratio = tokens.log_ratio.detach().exp()
    weight = ratio.clamp(max=1 + clip_high)
    return -weight * tokens.advantages * tokens.logprobs, {"clip_share": (weight < ratio).float()}


def _clipped(ratio: Tensor, advantages: Tensor, low: float, high: float) -> Losses:
    plain = -advantages * ratio
    clipped = torch.maximum(plain, -advantages * ratio.clamp(1 - low, 1 + high))
    return clipped, {"clip_share": (clipped > plain).float()}


OBJECTIVES: dict[str, Callable[..., Losses]] = {
    "ppo": ppo,
    "clip_higher": clip_higher,
    "dr_grpo": ppo,  # What differs is its advantage and its denominator: see `settings.IMPLIED`.
    "gspo": gspo,
    "cispo": cispo,
}
