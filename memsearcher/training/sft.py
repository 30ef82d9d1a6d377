"""The warm start: supervised steps on demonstrations, so that GRPO begins with a policy that keeps the format."""

import asyncio
import logging
from pathlib import Path

from memsearcher.agent.trajectory import Trajectory
from memsearcher.errors import UserError
from memsearcher.files import FORMAT_VERSION, json_line, write_text
from memsearcher.learning.checkpoints import saved_steps, step_folder
from memsearcher.learning.export import is_merged, merge
from memsearcher.learning.packing import Sample
from memsearcher.progress import Progress
from memsearcher.retrieval.client import SearchClient
from memsearcher.training.batches import batch_at
from memsearcher.training.config import Config, SFTSettings
from memsearcher.training.demonstrations import demonstrate
from memsearcher.training.folder import METRICS, WARM_START
from memsearcher.training.learners import Learners
from memsearcher.training.prepare import Setup
from memsearcher.training.teachers import TEACHERS

log = logging.getLogger(__name__)

_WARM_UP_SHARE = 0.05


def warm_start(config: Config, setup: Setup) -> Path:
    """The folder of the warm-started model, which is trained unless the run has it already."""
    folder = step_folder(config.save_path / WARM_START, config.sft.steps)
    if config.sft.steps not in saved_steps(folder.parent):
        demonstrations = asyncio.run(_demonstrations(config, setup))
        with Learners(config, setup, setup.model, with_reference=False) as learners:
            _imitate(config, learners, demonstrations)
            learners.save(folder)
    if not is_merged(folder):
        merge(folder)
    return folder


async def _demonstrations(config: Config, setup: Setup) -> list[Trajectory]:
    settings, teacher = config.sft, TEACHERS[config.sft.teacher]
    async with SearchClient(setup.retriever_url) as client:
        kept = await demonstrate(teacher, setup.questions, settings.demonstrations, setup.chat, client, config.seed)
    if not kept:
        raise UserError(
            f"The {settings.teacher} teacher could answer none of the {len(setup.questions)} training questions. "
            "Check that the retriever's corpus holds their evidence, or set sft.steps=0."
        )
    log.info("Warm start on %d demonstrations", len(kept))
    return kept


def _imitate(config: Config, learners: Learners, demonstrations: list[Trajectory]) -> None:
    settings, lines = config.sft, []
    progress = Progress("Warm start", settings.steps)
    for step in range(1, settings.steps + 1):
        batch = batch_at(demonstrations, settings.batch_size, step, config.seed)
        samples = [Sample(context) for trajectory in batch for context in trajectory.contexts]
        report = learners.imitate(samples, _learning_rate(step, settings))
        lines.append(json_line({"step": step, "format_version": FORMAT_VERSION, **report}))
        if "console" in config.logger:
            progress.advance(note=f"loss {report['loss']:.3f}" if report else "skipped")
    write_text(config.save_path / WARM_START / METRICS, "".join(lines))


def _learning_rate(step: int, settings: SFTSettings) -> float:
    rising = step / (settings.steps * _WARM_UP_SHARE)
    falling = (settings.steps + 1 - step) / settings.steps
    return settings.learning_rate * min(rising, falling)
