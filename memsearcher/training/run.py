"""A whole run: warm start, evaluate, GRPO, merge, and evaluate the merged weights."""

import asyncio
import logging
import math
from pathlib import Path
from statistics import fmean
from typing import Any

from memsearcher.errors import UserError
from memsearcher.evaluation.runner import describe_settings, evaluate, stored_results
from memsearcher.files import write_record
from memsearcher.learning.checkpoints import saved_steps, step_folder
from memsearcher.learning.export import is_merged, merge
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

Results = dict[str, dict[str, Any]]


def train(config: Config) -> dict[str, Any]:
    """Run or resume the recipe, and return what `summary.json` holds."""
    with prepare(config) as setup:
        done = max(saved_steps(config.save_path), default=0)
        last = max(config.steps or math.ceil(len(setup.questions) / config.rollout.questions), done)
        steps = range(done + 1, last + 1)
        start = warm_start(config, setup) if config.sft.steps else setup.model
        final = step_folder(config.save_path, last)

        with (
            Learners(config, setup.hardware, start, with_reference=config.loss.kl_coef > 0) as learners,
            Rollouts(config, setup.hardware, start, setup.retriever_url, learners.locate()) as rollouts,
            Recorder(config, steps) as recorder,
        ):
            before = _evaluate(config, setup, rollouts, start, "before", reuse=done > 0)
            sync = weight_sync.connect(config, setup.hardware, learners, rollouts)
            if done:
                log.info("Resuming after step %d of %d", done, last)
                sync.release()
                learners.load(step_folder(config.save_path, done))
                sync.send()
            run_grpo(config, steps, setup.questions, rollouts, learners, sync, recorder)
            if not is_merged(final):
                merge(final)
            if setup.held_out:
                rollouts.call("load_weights", final)
            after = _evaluate(config, setup, rollouts, final, "after", reuse=not steps)

        summary: dict[str, Any] = {"steps": last, "model": str(final)}
        for metric in ("em", "f1"):
            summary |= {f"{metric}_before": _mean(before, metric), f"{metric}_after": _mean(after, metric)}
        summary |= {"before": before, "after": after}
        write_record(config.save_path / SUMMARY, summary)
        return summary


def train_warm_start(config: Config) -> Path:
    """The warm start alone. `train` with the same settings goes on from it."""
    if not config.sft.steps:
        raise UserError("This recipe has no warm start. Set sft.steps to the number of supervised steps.")
    with prepare(config) as setup:
        return warm_start(config, setup)


def _evaluate(config: Config, setup: Setup, rollouts: Rollouts, model: Path, stage: str, reuse: bool) -> Results:
    if not setup.held_out:
        return {}
    out, retriever = config.save_path / EVALUATION / stage, config.retriever
    settings = describe_settings(
        model=str(model),
        engine=setup.hardware.engine,
        protocol=config.protocol,
        retriever=str(retriever.url or retriever.index or retriever.corpus),
        data=config.data.test,
        limit=config.data.test_limit,
    )
    stored = stored_results(out, settings) if reuse else None
    results = stored or asyncio.run(evaluate(rollouts.answer, setup.held_out, out, settings))
    if (em := _mean(results, "em")) is not None:
        log.info("Held-out EM %s GRPO: %.3f", stage, em)
    return results


def _mean(results: Results, metric: str) -> float | None:
    """Over datasets, as the paper averages. None without held-out answers."""
    values = [result[metric] for result in results.values() if result[metric] is not None]
    return fmean(values) if values else None
