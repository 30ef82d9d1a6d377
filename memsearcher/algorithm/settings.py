"""The settings of the loss. `configs/train.yaml` explains each field."""

from dataclasses import dataclass, field
from typing import Any, Literal

from memsearcher.utils.errors import require

Denominator = Literal["tokens", "contexts", "constant"]

# The advantage and the denominator that an objective was published with. Others have those of `ppo`.
IMPLIED = {"ppo": ("grpo", "tokens"), "dr_grpo": ("dr_grpo", "constant"), "gspo": ("grpo", "contexts")}


@dataclass(frozen=True)
class LossSettings:
    clip: float
    dual_clip: float
    kl_coef: float
    kl_clamp: float
    entropy_coef: float
    denominator: Denominator
    skip_tied_groups: bool = False
    old_policy: Literal["learner", "sampler"] = "learner"
    importance_cap: float = 2.0
    objective: str = "ppo"
    objective_args: dict[str, Any] = field(default_factory=dict)
    constant_tokens: int = 1024

    def __post_init__(self) -> None:
        require(0 < self.clip < 1, "clip must be between 0 and 1")
        require(self.dual_clip > 1, "dual_clip must be above 1")
        require(self.kl_coef >= 0 and self.entropy_coef >= 0, "kl_coef and entropy_coef must be 0 or more")
        require(self.kl_clamp > 0, "kl_clamp must be above 0")
        require(self.constant_tokens > 0, "constant_tokens must be above 0")
        require(self.importance_cap >= 1, "importance_cap must be 1 or more")
