"""The settings of the loss. `configs/train.yaml` explains each field."""

from dataclasses import dataclass
from typing import Literal

from memsearcher.utils.errors import require

Denominator = Literal["tokens", "contexts"]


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

    def __post_init__(self) -> None:
        require(0 < self.clip < 1, "clip must be between 0 and 1")
        require(self.dual_clip > 1, "dual_clip must be above 1")
        require(self.kl_coef >= 0 and self.entropy_coef >= 0, "kl_coef and entropy_coef must be 0 or more")
        require(self.kl_clamp > 0, "kl_clamp must be above 0")
        require(self.importance_cap >= 1, "importance_cap must be 1 or more")
