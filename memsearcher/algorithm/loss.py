"""The GRPO objective, token by token. Every tensor is [tokens]; the learner weights and sums them."""

import torch
from torch import Tensor

from memsearcher.algorithm.settings import LossSettings

_MAX_LOG_RATIO = 20.0  # Far beyond every clip. An overflow in exp would turn a clipped gradient of 0 into NaN.


def grpo_terms(
    logprobs: Tensor,
    old_logprobs: Tensor,
    reference_logprobs: Tensor,
    entropy: Tensor,
    advantages: Tensor,
    settings: LossSettings,
) -> dict[str, Tensor]:
    """The `loss`, and its parts for the log."""
    ratio = (logprobs - old_logprobs).clamp(max=_MAX_LOG_RATIO).exp()
    plain = -advantages * ratio
    clipped = torch.maximum(plain, -advantages * ratio.clamp(1 - settings.clip, 1 + settings.clip))
    # The dual clip: with a negative advantage, the clipped loss still grows with the ratio without bound.
    ceiling = -advantages * settings.dual_clip
    dual_clipped = (advantages < 0) & (clipped > ceiling)
    policy_loss = torch.where(dual_clipped, ceiling, clipped)
    if settings.old_policy == "sampler":
        # The ratio is now also the importance weight from another engine or older weights, so it is truncated.
        policy_loss = policy_loss * (settings.importance_cap / ratio.detach()).clamp(max=1)

    to_reference = (reference_logprobs - logprobs).clamp(max=_MAX_LOG_RATIO)
    kl = (to_reference.exp() - to_reference - 1).clamp(max=settings.kl_clamp)  # The k3 estimator.

    return {
        "loss": policy_loss + settings.kl_coef * kl - settings.entropy_coef * entropy,
        "policy_loss": policy_loss,
        "kl": kl,
        "entropy": entropy,
        "clip_share": (clipped > plain).float(),
        "dual_clip_share": dual_clipped.float(),
        "old_policy_kl": old_logprobs - logprobs,
    }
