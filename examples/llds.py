"""LLDS: PPO, with a penalty on replies that were not bad and yet became less likely, which is how runs collapse.

    bash train.sh recipe=demo loss.objective=examples/llds.py:llds learner.contexts_per_update=100

Nothing has become less likely before a step's second update, so the step must have several.
"""

import torch
from torch import Tensor

from memsearcher import Tokens, ppo


def llds(
    tokens: Tokens, clip: float = 0.2, dual_clip: float = 3.0, weight: float = 0.2
) -> tuple[Tensor, dict[str, Tensor]]:
    losses, logged = ppo(tokens, clip, dual_clip)
    fall = tokens.old_logprobs - tokens.logprobs
    fall_of_reply = torch.zeros_like(fall).index_add(0, tokens.replies, fall.detach())[tokens.replies]
    penalty = fall.clamp(min=0) * ((tokens.advantages >= 0) & (fall_of_reply > 0))
    return losses + weight * penalty, logged | {"penalty": penalty}
