"""A step's time and a whole run's cost, scaled up from the trial's steps."""

from contextlib import suppress
from dataclasses import dataclass

from memsearcher.training.config import Config
from memsearcher.training.data import read_data
from memsearcher.training.setup import Hardware
from memsearcher.utils.errors import UserError


@dataclass
class TrialStep:
    """What one step of the trial held, and the seconds that it took."""

    trajectories: int = 0  # Without their branches.
    turns: float = 1.0  # The mean of a trajectory.
    context_tokens: float = 0.0  # The mean of a context.
    rollout: float = 0.0
    learn: float = 0.0
    sync: float = 0.0


def project(config: Config, hardware: Hardware, trial: TrialStep) -> tuple[str, dict[str, float]]:
    """Return the projection as a text and as figures. Time is taken to grow with the number of turns in a step.

    Nobody knows yet how many turns the policy will take, so there is a range: from the trial's to the protocol's limit.
    """
    if config.protocol.traits.reads_document:
        return "none: a reader's time depends on the length of its documents", {}
    work = max(trial.rollout, trial.learn) if hardware.overlap else trial.rollout + trial.learn
    work *= config.rollout.questions * config.rollout.group_size / trial.trajectories
    low, high = (work * turns / trial.turns + trial.sync for turns in (trial.turns, config.protocol.max_turns))
    figures = {"step_seconds_low": low, "step_seconds_high": high}
    text = f"{low:,.0f} to {high:,.0f} s a step, at {trial.turns:.1f} to {config.protocol.max_turns} turns a trajectory"
    text += f" and {trial.context_tokens:,.0f} tokens a context. Longer contexts take longer."

    if steps := _num_steps(config):
        on_gpus = hardware.device == "cuda"
        gpus = config.cluster.ranks + config.sampler.gpus if on_gpus else 1
        name, unit = ("gpu_hours", "GPU-hours") if on_gpus else ("hours", "hours")
        least, most = (steps * gpus * seconds / 3600 for seconds in (low, high))
        figures |= {f"{name}_low": least, f"{name}_high": most}
        text += f" {steps:,} steps take {least:,.1f} to {most:,.1f} {unit}, without evaluations and checkpoints."
    return text, figures


def _num_steps(config: Config) -> int | None:
    """Return the run's GRPO steps, or None if they depend on training questions that are not here yet."""
    if config.steps is not None:
        return config.steps
    with suppress(UserError, OSError):
        return config.num_steps(len(read_data(config).training))
    return None
