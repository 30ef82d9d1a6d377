"""The learner's settings. `configs/train.yaml` explains each field."""

from dataclasses import dataclass
from typing import Literal

from memsearcher.utils.errors import require

Device = Literal["cpu", "cuda"]
Precision = Literal["float32", "bfloat16"]
MiniBatches = Literal["even", "fixed"]


@dataclass(frozen=True)
class LearnerSettings:
    learning_rate: float
    weight_decay: float
    max_grad_norm: float
    contexts_per_update: int
    micro_batch_tokens: int
    activation_checkpointing: bool | int | Literal["auto"]
    max_skipped_updates: int
    lora_rank: int = 0
    lora_alpha: int = 32
    mini_batches: MiniBatches = "even"
    warmup_steps: int = 0
    decay_steps: int = 0
    compile: bool = False

    def __post_init__(self) -> None:
        for name in ("learning_rate", "weight_decay", "lora_rank", "warmup_steps", "decay_steps"):
            require(getattr(self, name) >= 0, f"{name} must be 0 or more")
        for name in ("max_grad_norm", "contexts_per_update", "micro_batch_tokens", "max_skipped_updates", "lora_alpha"):
            require(getattr(self, name) > 0, f"{name} must be above 0")
        layers = self.activation_checkpointing
        require(
            layers == "auto" or int(layers) >= 0, "activation_checkpointing must be auto, true, false, or 0 or more"
        )

    def learning_rate_at(self, step: int) -> float:
        """Return the rate of a step, from 1. After `decay_steps` it stays constant, so an extended run still learns."""
        rising = step / self.warmup_steps if self.warmup_steps else 1
        falling = max(self.decay_steps + 1 - step, 1) / self.decay_steps if self.decay_steps else 1
        return self.learning_rate * min(rising, falling)

    def recomputed_layers(self, num_layers: int) -> int:
        """Return how many layers to recompute. With `auto`, that is all of them until the memory has been measured."""
        setting = self.activation_checkpointing
        return num_layers if setting is True or setting == "auto" else min(int(setting), num_layers)

    @property
    def lora_scaling(self) -> float:
        return self.lora_alpha / self.lora_rank if self.lora_rank else 0.0
