"""The learner's settings. `configs/train.yaml` explains each field."""

from dataclasses import dataclass
from typing import Literal

from memsearcher.errors import require

Device = Literal["cpu", "cuda"]
Precision = Literal["float32", "bfloat16"]
Denominator = Literal["tokens", "contexts"]


@dataclass(frozen=True)
class LossSettings:
    clip: float
    dual_clip: float
    kl_coef: float
    kl_clamp: float
    entropy_coef: float
    denominator: Denominator

    def __post_init__(self) -> None:
        require(0 < self.clip < 1, "clip must be between 0 and 1")
        require(self.dual_clip > 1, "dual_clip must be above 1")
        require(self.kl_coef >= 0 and self.entropy_coef >= 0, "kl_coef and entropy_coef must be 0 or more")
        require(self.kl_clamp > 0, "kl_clamp must be above 0")


@dataclass(frozen=True)
class LearnerSettings:
    learning_rate: float
    weight_decay: float
    max_grad_norm: float
    contexts_per_update: int
    micro_batch_tokens: int
    activation_checkpointing: bool
    max_skipped_updates: int

    def __post_init__(self) -> None:
        for name in ("learning_rate", "weight_decay"):
            require(getattr(self, name) >= 0, f"{name} must be 0 or more")
        for name in ("max_grad_norm", "contexts_per_update", "micro_batch_tokens", "max_skipped_updates"):
            require(getattr(self, name) > 0, f"{name} must be above 0")
