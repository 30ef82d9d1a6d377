"""Answering the held-out questions with the run's own workers: before GRPO, during it, and after it."""

import asyncio
import logging
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from memsearcher.evaluation.folder import OtherSettings, claim_folder, dataset_folders
from memsearcher.evaluation.metrics import EM_SUM
from memsearcher.evaluation.run import describe_settings
from memsearcher.evaluation.runner import answer_missing
from memsearcher.evaluation.summary import summarise
from memsearcher.training.checkpoint_manager import CheckpointManager
from memsearcher.training.config import Config
from memsearcher.training.distributed.worker_group import WorkerGroup
from memsearcher.training.logging import MetricsLogger
from memsearcher.training.setup import Setup
from memsearcher.utils.coroutines import run_to_end
from memsearcher.utils.hub import weights_fingerprint
from memsearcher.utils.ray_actors import seconds_left
from memsearcher.utils.run_layout import EVALUATION

log = logging.getLogger(__name__)


class HeldOut:
    def __init__(
        self, config: Config, setup: Setup, workers: WorkerGroup, checkpoints: CheckpointManager, logger: MetricsLogger
    ) -> None:
        self._config, self._setup, self._workers, self._checkpoints, self._logger = (
            config,
            setup,
            workers,
            checkpoints,
            logger,
        )

    def evaluate(self, model: Path, stage: str, load: bool = False) -> dict[str, Any]:
        """The summary of `model`, which the workers hold unless they must `load` it. Earlier answers are kept."""
        if not self._setup.held_out:
            return {}
        run = self._config.save_path
        name = model.relative_to(run) if model.is_relative_to(run) else self._config.model
        identity = {"model": str(name), "weights": weights_fingerprint(model)}
        summary = self._answer(run / EVALUATION / stage, identity, model if load else None)
        if (em := summary["mean"]["em"]) is not None:
            log.info("Held-out EM %s GRPO: %.3f", stage, em)
        return summary

    def validate(self, step: int) -> None:
        """If it is due. The best step so far gets a checkpoint, which is kept."""
        every, scores = self._config.validate_every, self._logger.validated
        if every and step and step % every == 0 and step not in scores:
            out = self._config.save_path / EVALUATION / f"step_{step}"
            shutil.rmtree(out, ignore_errors=True)  # Of a run that was stopped, and has done this step again.
            mean = self._answer(out, {"model": f"step {step}"}, None)["mean"]
            log.info("Held-out EM at step %d: %.3f", step, mean["em"])
            if mean["em"] > max(scores.values(), default=-1):
                self._checkpoints.save()  # While the last best one is still kept, in case the run stops here.
            self._logger.log_validation(step, {name: mean[name] for name in ("em", "f1", EM_SUM) if name in mean})
        self._checkpoints.best = max(scores, key=scores.__getitem__, default=None)

    def _answer(self, out: Path, identity: dict[str, str], load: Path | None) -> dict[str, Any]:
        setup, workers = self._setup, self._workers
        identity |= {"engine": setup.hardware.engine, "precision": setup.hardware.precision}
        settings = describe_settings(
            identity, setup.chat.protocol, setup.index, self._config.functions.agent, self._config.data.test_limit
        )

        def answer() -> None:
            if load:
                workers.rollouts.call("load_weights", load)
            answering = answer_missing(workers.rollouts.answer, setup.held_out, out)
            if fault := run_to_end(asyncio.wait_for(answering, seconds_left())):
                raise fault

        with ExitStack() as stack:
            try:
                if {folder.name for folder in dataset_folders(out)} - {dataset.name for dataset in setup.held_out}:
                    raise OtherSettings
                stack.enter_context(claim_folder(out, settings, setup.held_out))
            except OtherSettings:  # The run has gone on, or has other test files.
                shutil.rmtree(out)
                stack.enter_context(claim_folder(out, settings, setup.held_out))
            workers.with_retries("evaluate", answer)
            return summarise(out, servers={})
