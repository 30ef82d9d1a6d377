"""A whole run: warm start, distillation, evaluate, GRPO, export the best step, and evaluate that."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from memsearcher.learner.checkpoints import step_folder
from memsearcher.learner.export import is_merged, merge
from memsearcher.storage.files import write_record
from memsearcher.storage.run_layout import DISTILLED, MODEL, SUMMARY, WARM_START
from memsearcher.training.checkpoints import CheckpointManager, last_intact_step, stored_progress
from memsearcher.training.config import Config
from memsearcher.training.data import Batches
from memsearcher.training.distillation import distillation_config
from memsearcher.training.export import export_model, write_card
from memsearcher.training.logging import MetricsLogger
from memsearcher.training.loop import run_grpo
from memsearcher.training.preflight import start_model
from memsearcher.training.prepare import prepare
from memsearcher.training.resume import check_inputs, with_stored_settings
from memsearcher.training.setup import Setup
from memsearcher.training.sft.warm_start import warm_start
from memsearcher.training.validation import Evaluator
from memsearcher.training.workers.group import WorkerGroup, start_learners
from memsearcher.training.workers.learners import restarting
from memsearcher.utils.errors import UserError

log = logging.getLogger(__name__)


def train(config: Config) -> dict[str, Any]:
    """Run or resume the recipe, and return what `summary.json` holds."""
    config = with_stored_settings(config)
    with prepare(config) as setup:
        start = warm_start(config, setup) if config.sft.steps else setup.model
        if config.distill.teacher and config.skips_grpo:
            return _train_stage(distillation_config(config, start_model(config.distill.teacher)), setup, start)
        if config.distill.teacher:
            distilled = config.save_path / DISTILLED
            if not (distilled / SUMMARY).is_file():
                distilled.mkdir(exist_ok=True)
                stage = distillation_config(config, start_model(config.distill.teacher))
                _train_stage(stage, replace(setup, held_out=[]), start)
            start = distilled / MODEL
        return _train_stage(config, setup, start)


def train_warm_start(config: Config) -> Path:
    """Run the warm start alone, and return its model's folder. `train` with the same settings goes on from it."""
    config = with_stored_settings(config)
    if not config.sft.steps:
        raise UserError("This recipe has no warm start. Set sft.steps to the number of supervised steps.")
    with prepare(config, samples=False) as setup:
        return warm_start(config, setup)


def _train_stage(config: Config, setup: Setup, start: Path) -> dict[str, Any]:
    summary = restarting(config, config.save_path, lambda: _train_from_checkpoint(config, setup, start))
    write_record(config.save_path / SUMMARY, summary)
    return summary


def _train_from_checkpoint(config: Config, setup: Setup, start: Path) -> dict[str, Any]:
    """Run GRPO from the last checkpoint, or from the model in `start`, and return the summary."""
    run = config.save_path
    done = last_intact_step(run)
    last = max(config.num_steps(len(setup.questions)), done)
    steps = range(done + 1, last + 1)
    stored = stored_progress(run, done)
    batches = Batches(setup.questions, config.rollout.questions, config.seed, done, stored, setup.mixture)
    inputs = {"data_sha256": batches.sha256, "passages_sha256": setup.index.get("passages_sha256")}
    check_inputs(config, stored, inputs)

    with (
        start_learners(config, setup.hardware, setup.chat.protocol, start) as learners,
        MetricsLogger(config, steps) as logger,
        WorkerGroup(config, setup, start, learners, batches, logger.timer) as workers,
        CheckpointManager(
            config, run, learners, steps, config.save_every, lambda step: batches.progress(step) | inputs, logger.timer
        ) as checkpoints,
    ):
        evaluator = Evaluator(config, setup, workers, checkpoints, logger)
        before = evaluator.evaluate(start, "before")
        if start.parent == run / WARM_START:
            write_card(start)
        if done:
            log.info("Resuming after step %d of %d", done, last)
        workers.resume_from(done)
        evaluator.validate(done)

        run_grpo(config, steps, workers, checkpoints, logger, evaluator.validate)

        best_step = checkpoints.best if config.validation_interval else None
        best = step_folder(run, best_step or last)
        merged = dict.fromkeys([best, step_folder(run, last)])
        for folder in merged:
            if not is_merged(folder):
                merge(folder)
        after = evaluator.evaluate(best, "after", load=True)
        for folder in merged:
            write_card(folder)

    summary = {"steps": last, "model": str(export_model(best)), "best_step": best_step}
    return summary | _test_results("before", before) | _test_results("after", after)


def _test_results(stage: str, evaluation: dict[str, Any]) -> dict[str, Any]:
    """Return one evaluation's part of `summary.json`. `evaluation` is empty if the run has no test questions."""
    if not evaluation:
        return {f"em_{stage}": None, f"f1_{stage}": None, stage: {}}
    mean = evaluation["mean"]
    return {
        f"em_{stage}": mean["em"],
        f"f1_{stage}": mean["f1"],
        stage: {"datasets": evaluation["datasets"], "mean": mean},
    }
