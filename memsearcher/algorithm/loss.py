"""The loss of each sampled token: the objective, a KL term and an entropy bonus. The learner weights and sums them."""

from torch import Tensor

from memsearcher.algorithm.objectives import MAX_LOG_RATIO, Tokens
from memsearcher.algorithm.settings import LossSettings


def token_losses(policy_loss: Tensor, tokens: Tokens, settings: LossSettings) -> dict[str, Tensor]:
    """The `loss`, and its parts for the log. `policy_loss` is what the objective gave."""
    if settings.old_policy == "sampler" and settings.objective != "cispo":
        # The ratio is now also the importance weight from another engine or older weights, so it is truncated.
        # CISPO has done that itself.
        policy_loss = policy_loss * (settings.importance_cap / tokens.log_ratio.detach().exp()).clamp(max=1)

    to_reference = (tokens.reference_logprobs - tokens.logprobs).clamp(max=MAX_LOG_RATIO)
    kl = (to_reference.exp() - to_reference - 1).clamp(max=settings.kl_clamp)  # The k3 estimator.

    return {
        "loss": policy_loss + settings.kl_coef * kl - settings.entropy_coef * tokens.entropy,
        "policy_loss": policy_loss,
        "kl": kl,
        "entropy": tokens.entropy,
        "old_policy_kl": tokens.old_logprobs - tokens.logprobs,
    }
