"""A whole run: warm start, evaluate, GRPO, merge, and evaluate the merged weights."""

import asyncio
import logging
import math
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from memsearcher.errors import UserError
from memsearcher.evaluation.folder import OtherSettings, claim_folder, dataset_folders
from memsearcher.evaluation.run import describe_settings
from memsearcher.evaluation.runner import answer_missing
from memsearcher.evaluation.summary import summarise
from memsearcher.files import write_record
from memsearcher.hub import weights_fingerprint
from memsearcher.learning.checkpoints import saved_steps, step_folder
from memsearcher.learning.export import is_merged, merge
from memsearcher.retrieval.client import check_retriever
from memsearcher.training import weight_sync
from memsearcher.training.config import Config
from memsearcher.training.folder import EVALUATION, SUMMARY
from memsearcher.training.grpo import run_grpo
from memsearcher.training.learners import Learners
from memsearcher.training.prepare import Setup, prepare
from memsearcher.training.recorder import Recorder
from memsearcher.training.rollouts import Rollouts
from memsearcher.training.sft import warm_start

log = logging.getLogger(__name__)


def train(config: Config) -> dict[str, Any]:
    """Run or resume the recipe, and return what `summary.json` holds."""
    with prepare(config) as setup:
        done = max(saved_steps(config.save_path), default=0)
        last = max(config.steps or math.ceil(len(setup.questions) / config.rollout.questions), done)
        steps = range(done + 1, last + 1)
        start = warm_start(config, setup) if config.sft.steps else setup.model
        final = step_folder(config.save_path, last)

        with (
            Learners(config, setup, start, with_reference=config.loss.kl_coef > 0) as learners,
            Rollouts(config, setup, start, learners.locate()) as rollouts,
        ):
            before = _evaluate(config, setup, rollouts, start, "before")
            sync = weight_sync.connect(config, setup.hardware, learners, rollouts)
            if done:
                log.info("Resuming after step %d of %d", done, last)
                sync.release()
                learners.load(step_folder(config.save_path, done))
                sync.send()
            with Recorder(config, steps) as recorder:
                run_grpo(config, steps, setup.questions, rollouts, learners, sync, recorder)
            if not is_merged(final):
                merge(final)
            if setup.held_out:
                rollouts.call("load_weights", final)
            after = _evaluate(config, setup, rollouts, final, "after")

        summary: dict[str, Any] = {"steps": last, "model": str(final)}
        for stage, result in (("before", before), ("after", after)):
            summary |= {f"{metric}_{stage}": result["mean"][metric] if result else None for metric in ("em", "f1")}
            summary[stage] = {part: result[part] for part in ("datasets", "mean") if result}
        write_record(config.save_path / SUMMARY, summary)
        return summary


def train_warm_start(config: Config) -> Path:
    """The warm start alone. `train` with the same settings goes on from it."""
    if not config.sft.steps:
        raise UserError("This recipe has no warm start. Set sft.steps to the number of supervised steps.")
    with prepare(config) as setup:
        return warm_start(config, setup)


def _evaluate(config: Config, setup: Setup, rollouts: Rollouts, model: Path, stage: str) -> dict[str, Any]:
    """The held-out summary of `model`, which the workers hold. Answers that it gave before are kept."""
    if not setup.held_out:
        return {}
    out, hardware = config.save_path / EVALUATION / stage, setup.hardware
    name = model.relative_to(config.save_path) if model.is_relative_to(config.save_path) else config.model
    identity = {"model": str(name), "weights": weights_fingerprint(model)}
    identity |= {"engine": hardware.engine, "precision": hardware.precision}
    index = check_retriever(setup.retriever_url)
    settings = describe_settings(identity, setup.chat.protocol, index, config.data.test_limit)
    with ExitStack() as stack:
        try:
            if {folder.name for folder in dataset_folders(out)} - {dataset.name for dataset in setup.held_out}:
                raise OtherSettings
            stack.enter_context(claim_folder(out, settings, setup.held_out))
        except OtherSettings:  # The run has gone on, or has other test files.
            shutil.rmtree(out)
            stack.enter_context(claim_folder(out, settings, setup.held_out))
        if fault := asyncio.run(answer_missing(rollouts.answer, setup.held_out, out)):
            raise fault
        summary = summarise(out, servers={})
    if (em := summary["mean"]["em"]) is not None:
        log.info("Held-out EM %s GRPO: %.3f", stage, em)
    return summary
