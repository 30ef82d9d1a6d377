"""`replay`: training on a run's saved rollouts, with no engine and no retriever."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from memsearcher.agent.chat import Chat
from memsearcher.agent.protocol import Protocol
from memsearcher.algorithm.advantages import AnswerLogprobs
from memsearcher.algorithm.group import Sample
from memsearcher.core.trajectory import Rollout
from memsearcher.datasets.trajectories import read_rollouts
from memsearcher.inference.tokenizer import load_chat
from memsearcher.learner.checkpoints import step_folder
from memsearcher.learner.export import is_merged, merge
from memsearcher.original.prompts import with_imported_texts
from memsearcher.storage.run_layout import DISTILLED, MODEL, WARM_START, rollout_files
from memsearcher.training.checkpoints import CheckpointManager, last_intact_step
from memsearcher.training.config import Config
from memsearcher.training.export import export_model, write_card
from memsearcher.training.logging import MetricsLogger
from memsearcher.training.loop import run_grpo
from memsearcher.training.metrics import PhaseTimer
from memsearcher.training.preflight import ENVIRONMENT_CHECKS, Plan, start_model
from memsearcher.training.resume import with_stored_settings
from memsearcher.training.run_folder import claim_folder
from memsearcher.training.scoring import AnswerScorer
from memsearcher.training.setup import Hardware
from memsearcher.training.stopping import interruptible
from memsearcher.training.workers.group import start_learners
from memsearcher.training.workers.learners import Learners, restarting
from memsearcher.utils.cluster import Cluster
from memsearcher.utils.errors import UserError

log = logging.getLogger(__name__)


def replay(source: Path, config: Config) -> Path:
    """Take one step on each rollout file of `source`, scored by `config`, and return the trained model's folder."""
    source, run = source.expanduser().resolve(), config.save_path
    config = with_stored_settings(config, replay_of=source)
    if config.skips_grpo:
        raise UserError("A replay takes steps of GRPO. Set steps to their number, or to null.")
    saved = dict(list(rollout_files(source).items())[: config.steps])
    if not saved:
        raise UserError(f"{source} has no rollout/step_N.jsonl. Give a run that had rollout.save_every above 0.")
    if source == run:
        raise UserError(f"A replay would overwrite {source}. Set another save_path.")
    if max(saved) > len(saved):
        log.warning("%s did not save every step's rollouts, so the later ones are off-policy here.", source)
    if config.distill.steps:
        start = start_model(str(source / DISTILLED / MODEL))
    elif config.sft.steps:
        start = start_model(str(step_folder(source / WARM_START, config.sft.steps)))
    else:
        start = start_model(config.model)
    protocol = with_imported_texts(config.protocol)

    with Cluster(config.cluster.backend != "local") as cluster:
        plan = Plan(config, cluster, inputs=config, samples=False, replay_of=source)
        for check in ENVIRONMENT_CHECKS.values():
            check(plan)
        hardware = plan.hardware
        with claim_folder(config, replay_of=source):
            if hardware.backend == "ray":
                cluster.start()
            with interruptible():
                last = restarting(config, run, lambda: _learn([*saved.values()], config, hardware, protocol, start))
            final = step_folder(run, last)
            if not is_merged(final):
                merge(final)
                write_card(final)
            return export_model(final)


def _learn(files: list[Path], config: Config, hardware: Hardware, protocol: Protocol, start: Path) -> int:
    """Train from the last checkpoint on, and return the last step."""
    run = config.save_path
    done = last_intact_step(run)
    steps = range(done + 1, max(len(files), done) + 1)
    with (
        start_learners(config, hardware, protocol, start) as learners,
        MetricsLogger(config, steps) as logger,
        CheckpointManager(config, run, learners, steps, config.save_every, timer=logger.timer) as checkpoints,
    ):
        if done:
            learners.load(step_folder(run, done), done)
        if steps and config.learner.activation_checkpointing == "auto":
            learners.profile_memory(load_chat(start, protocol).max_context_tokens)
        # The files already hold the refilled groups.
        without_refills = replace(config, rollout=replace(config.rollout, refill_rounds=0))
        run_grpo(
            without_refills,
            steps,
            _SavedRollouts(files, learners, logger.timer, lambda: load_chat(start, protocol)),
            checkpoints,
            logger,
        )
    return steps.stop - 1


@dataclass(frozen=True)
class _SavedRollouts:
    """The loop's `Workers`, with files in place of a sampler."""

    files: list[Path]
    learners: Learners
    timer: PhaseTimer
    chat: Callable[[], Chat]

    def roll_out(self, step: int) -> list[Rollout]:
        return read_rollouts(self.files[step - 1])

    def roll_out_more(self, count: int, label: str) -> list[Rollout]:
        return []

    def answer_logprobs(self, rollouts: Sequence[Rollout]) -> list[AnswerLogprobs]:
        return AnswerScorer(self.chat(), partial(self.learners.logprobs, temperature=1.0))(rollouts)

    def update(self, step: int, groups: Sequence[Sequence[Sample]]) -> dict[str, float]:
        with self.timer.phase("learn"):
            return self.learners.update(step, groups)

    def sync_weights(self) -> None:
        pass
