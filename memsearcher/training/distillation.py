"""On-policy distillation: the student samples, and a frozen teacher with the same tokenizer scores its tokens.

It is the GRPO loop with another objective, and with the teacher in the reference model's place.
"""

from dataclasses import replace
from pathlib import Path

from memsearcher.algorithm.advantages import ADVANTAGES
from memsearcher.algorithm.loss import distillation
from memsearcher.algorithm.settings import DISTILLATION
from memsearcher.storage import run_layout
from memsearcher.training.config import Config
from memsearcher.training.config_files import REWARDS
from memsearcher.utils.user_code import Function


def distillation_config(config: Config, teacher: Path) -> Config:
    """Return the settings of the distillation stage.

    Before GRPO it is a run of its own in `RUN/distill`. With `steps=0` it is the whole run, and is validated as one.
    """
    settings = config.distill
    functions = replace(
        config.functions,
        objective=Function("objective", DISTILLATION, {DISTILLATION: distillation}),
        # The loss reads neither, so they serve only the metrics. The user's own may be costly, or need answers.
        reward=Function("reward", "monotone", REWARDS),
        advantage=Function("advantage", "grpo", ADVANTAGES),
    )
    loss = replace(
        config.loss,
        objective=DISTILLATION,
        objective_args={},
        kl_coef=0.0,
        entropy_coef=0.0,
        denominator="tokens",
        skip_tied_groups=False,
        old_policy="sampler",  # It has no ratio to the old policy, so it needs no pass for one.
    )
    learning_rate = settings.learning_rate or config.learner.learning_rate
    stage = replace(
        config,
        steps=settings.steps,
        distill=replace(settings, teacher=str(teacher)),
        functions=functions,
        loss=loss,
        learner=replace(config.learner, learning_rate=learning_rate, warmup_steps=0, decay_steps=0),
        rollout=replace(config.rollout, branches=0, refill_rounds=0),
    )
    if config.skips_grpo:
        return stage
    return replace(stage, save_path=config.save_path / run_layout.DISTILLED, validate_every=0)
