"""Saved rollouts into the learner again, with no engine and no retriever."""

import logging
from pathlib import Path

from memsearcher.agent.protocol import Protocol
from memsearcher.cluster import Cluster
from memsearcher.errors import UserError
from memsearcher.hub import model_folder
from memsearcher.learning.checkpoints import step_folder
from memsearcher.learning.export import is_merged, merge
from memsearcher.original.prompts import with_imported_texts
from memsearcher.samplers.tokenizer import load_chat
from memsearcher.training.card import write_card
from memsearcher.training.checks import Checks
from memsearcher.training.config import Config
from memsearcher.training.folder import claim_folder
from memsearcher.training.group import describe, read_attempts
from memsearcher.training.grpo import every_context, score
from memsearcher.training.hardware import Hardware
from memsearcher.training.keeper import Keeper, last_whole_step
from memsearcher.training.layout import WARM_START, rollout_files
from memsearcher.training.learners import Learners, restarting
from memsearcher.training.recorder import Recorder
from memsearcher.training.stopping import interruptible, uninterrupted

log = logging.getLogger(__name__)


def replay(source: Path, config: Config) -> Path:
    """Each of the run's rollout files is one step, scored by `config`. Gives the folder of the merged model."""
    source, run = source.expanduser().resolve(), config.save_path
    if not (saved := dict(list(rollout_files(source).items())[: config.steps])):
        raise UserError(f"{source} has no rollout/step_N.jsonl. Give a run that had rollout.save_every above 0.")
    if source == run:
        raise UserError(f"A replay would overwrite {source}. Set another save_path.")
    if max(saved) > len(saved):
        log.warning("%s did not save every step's rollouts, so the later ones are off-policy here.", source)
    start = model_folder(str(step_folder(source / WARM_START, config.sft.steps)) if config.sft.steps else config.model)
    protocol = with_imported_texts(config.protocol)

    with Cluster() as cluster:
        checks = Checks(config, cluster, samples=False, replay_of=source)
        for check in checks.of_the_place:
            check()
        hardware = checks.found_hardware
        with claim_folder(config, replay_of=source):
            cluster.start()
            with interruptible():
                last = restarting(config, run, lambda: _learn([*saved.values()], config, hardware, protocol, start))
            if not is_merged(final := step_folder(run, last)):
                merge(final)
                write_card(final)
    return final


def _learn(files: list[Path], config: Config, hardware: Hardware, protocol: Protocol, start: Path) -> int:
    """From the last checkpoint on. Gives the last step."""
    run = config.save_path
    steps = range((done := last_whole_step(run)) + 1, max(len(files), done) + 1)
    with (
        Learners(config, hardware, protocol, start) as learners,
        Recorder(config, steps) as recorder,
        Keeper(config, run, learners, steps, config.save_every, lambda _: {}) as keeper,
    ):
        if done:
            learners.load(step_folder(run, done), done)
        if steps and config.learner.activation_checkpointing == "auto":
            learners.rehearse(load_chat(start, protocol).max_context_tokens)
        for step in steps:
            groups = [score(*own, config) for own in read_attempts(files[step - 1])]
            with uninterrupted():
                with recorder.phase("learn"):
                    report = learners.update(step, [every_context(group, config) for group in groups])
                recorder.record(step, groups, describe(groups) | report)
                keeper.finish(step)
    return steps.stop - 1
