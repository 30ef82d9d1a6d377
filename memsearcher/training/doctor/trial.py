"""`doctor --run`: two tiny steps of a recipe on its own model, engines and ranks, and a test of the weight sync.

Two real steps move the weights less than bfloat16's noise, so a sync that did nothing would look right. The second
step therefore goes on with supervised updates until the sampler's weights are plainly stale. Only then are they sent.
"""

import logging
import math
import resource
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch

from memsearcher.algorithm.group import Group, Sample
from memsearcher.core.trajectory import CONTEXT, Context, Rollout, Trajectory
from memsearcher.datasets.questions import read_questions, write_questions
from memsearcher.inference.gpus import ask_driver
from memsearcher.learner.learner import Learner
from memsearcher.retrieval.server.client import check_retriever
from memsearcher.storage.run_layout import WORLD
from memsearcher.training.checkpoints import CheckpointManager
from memsearcher.training.config import Config, DistillSettings, RecoverySettings, RetrieverSettings
from memsearcher.training.data import Batches
from memsearcher.training.doctor.projection import TrialStep, project
from memsearcher.training.doctor.report import TrialReport
from memsearcher.training.generated_inputs import generate_questions, with_inputs_in
from memsearcher.training.logging import MetricsLogger
from memsearcher.training.loop import run_grpo
from memsearcher.training.metrics import PhaseTimer
from memsearcher.training.prepare import prepare
from memsearcher.training.setup import Setup
from memsearcher.training.workers.group import WorkerGroup, start_learners
from memsearcher.training.workers.learners import Learners
from memsearcher.utils.cluster import Cluster
from memsearcher.utils.errors import UserError
from memsearcher.utils.hub import first_line, is_hub_name
from memsearcher.utils.machine import scratch_folder

log = logging.getLogger(__name__)

_STEPS = range(1, 3)
_MIN_QUESTIONS, _GROUP_SIZE, _MAX_TURNS, _REPLY_TOKENS = 4, 4, 2, 128
_QUESTIONS_A_GPU = 32  # With fewer, an engine is mostly idle, and its time says little about a whole step.
# A gap is the mean absolute difference of the two sides' log-probabilities, in nats a sampled token.
_STALE_GAP = 0.3
_MAX_GAP = {"bfloat16": 0.075, "float32": 0.005}
_RATES = [1e-6 * 2**doublings for doublings in range(18)]  # A large model needs the first few, and LoRA many more.


def run_trial(config: Config) -> TrialReport:
    """Run the trial, and return its report. A failure is part of the report, and is not raised."""
    report = TrialReport()
    cards = [line.strip() for line in ask_driver("name,driver_version")]
    report.facts["machines"] = f"{len(cards)} x {cards[0]}" if cards else "nvidia-smi lists no GPU here"
    report.facts["recipe"] = _describe_recipe(config)
    with ExitStack() as stack:
        try:
            tiny = _cut_down(config, stack.enter_context(_trial_folder(config)))
            setup = stack.enter_context(prepare(tiny))
            report.facts |= {"machines": setup.machines, "layout": _describe_layout(tiny, setup)}
            measured = _take_steps(_with_load(tiny, config, setup), setup, report)
            report.facts["projection"], report.projected = project(config, setup.hardware, measured)
            report.failure = check_gaps(report.gaps, _MAX_GAP[setup.hardware.precision])
        except Exception as error:
            if not isinstance(error, UserError):
                log.exception("The trial failed")
            cause = getattr(error, "cause", None) or error  # Ray wraps an actor's error in its traceback.
            message = str(error) if isinstance(error, UserError) else f"{type(cause).__name__}: {first_line(cause)}"
            report.failure = f"in the phase '{report.current_phase}': {message}"
        report.enter("done")
    return report


def check_gaps(gaps: dict[str, float], limit: float) -> str | None:
    """Return what is wrong with the log-probability gaps, or None. A gap that is NaN fails."""
    if not gaps["at_start"] <= limit:
        return f"before any update, the sampler and the learner differ by more than {limit:g}. Please report this."
    if not gaps["before_sync"] >= _STALE_GAP:
        return "the learner's weights could not be moved far enough to test the sync. Please report this."
    if not gaps["after_sync"] <= limit:
        return f"after a weight sync, the sampler and the learner differ by more than {limit:g}. Please report this."
    return None


def _take_steps(config: Config, setup: Setup, report: TrialReport) -> TrialStep:
    report.enter("start_learner")
    with start_learners(config, setup.hardware, setup.chat.protocol, setup.model) as learners:
        report.enter("start_sampler")
        batches = Batches(setup.questions, config.rollout.questions, config.seed, 0, {})
        with (
            _WatchedWorkers(config, setup, learners, batches, report) as workers,
            _QuietLogger(config, _STEPS) as logger,
        ):
            report.enter("largest_pack")
            workers.resume_from(0)
            report.enter("other")
            never = _STEPS.stop  # A checkpoint can take tens of GB, so the run ends before one is due.
            checkpoints = CheckpointManager(config, config.save_path, learners, range(1, never + 1), never)
            run_grpo(config, _STEPS, workers, checkpoints, logger)

            # The last step's questions again, so that prefixes cached under the old weights would show too.
            groups = [trajectories for _, trajectories in workers.roll_out(_STEPS[-1])]
            report.enter("compare")
            engines = workers.rollouts.num_engines  # They take the questions in turn, and each must agree.
            gaps = [workers.gap(_samples(groups[first::engines])) for first in range(engines)]
            report.gaps["after_sync"] = max(gaps, key=lambda gap: math.inf if math.isnan(gap) else gap)
            return workers.measured


class _WatchedWorkers(WorkerGroup):
    """Workers that time each phase, and after the last update move the learner far from the sampler's weights."""

    def __init__(self, config: Config, setup: Setup, learners: Learners, batches: Batches, report: TrialReport) -> None:
        super().__init__(config, setup, setup.model, learners, batches, PhaseTimer())
        self.learners, self.report = learners, report
        self.measured = TrialStep()

    def roll_out(self, step: int) -> list[Rollout]:
        with self._timed("rollout", keep=step == _STEPS[0]):  # A later one may have overlapped with learning.
            rollouts = super().roll_out(step)
        if step == _STEPS[0]:
            groups = [trajectories for _, trajectories in rollouts]
            trunks = [one for group in groups for one in group if not one.fork]
            self.measured.trajectories = len(trunks)
            self.measured.turns = fmean(len(one.turns) for one in trunks)
            self.measured.context_tokens = fmean(len(sample.context.token_ids) for sample in _samples(groups))
        return rollouts

    def update(self, step: int, groups: Sequence[Sequence[Sample]]) -> dict[str, float]:
        with self._timed("learn"):
            metrics = super().update(step, groups)
            if not metrics["updates"]:
                raise UserError(f"The gradient of step {step} was not finite. Try precision=float32.")
        self.report.gaps.setdefault("at_start", metrics["logprob_gap"])
        if step == _STEPS[-1]:
            with self.report.phase("move_weights"):
                self._move_weights(step, groups)
        return metrics

    def sync_weights(self) -> None:
        with self._timed("sync"):
            super().sync_weights()
            for memory in self.learners.call_each(_memory_gb):
                for name, gb in memory.items():
                    self.report.peak_gb[name] = max(self.report.peak_gb.get(name, 0), gb)

    def gap(self, samples: Sequence[Sample]) -> float:
        """Return the mean absolute difference between the learner's and the sampler's log-probabilities."""
        now = self.learners.logprobs(samples)
        pairs = (
            zip(sample.context.logprobs, logprobs, strict=True) for sample, logprobs in zip(samples, now, strict=True)
        )
        return fmean(abs(sampled - scored) for by_token in pairs for sampled, scored in by_token)

    @contextmanager
    def _timed(self, phase: str, keep: bool = True) -> Iterator[None]:
        """Time a phase for the report, and keep its latest time for the projection. The first pass compiles."""
        started = time.monotonic()
        with self.report.phase(phase):
            yield
        if keep:
            setattr(self.measured, phase, time.monotonic() - started)

    def _move_weights(self, step: int, groups: Sequence[Sequence[Sample]]) -> None:
        """Take supervised steps at a doubling learning rate, until the sampler's weights are plainly stale.

        The gap is measured on other questions than those taught, as it would be after a sync that did nothing.
        """
        taught = [Sample(_backwards(sample.context)) for sample in groups[0]]
        others = [sample for group in groups[1:_MIN_QUESTIONS] for sample in group[:2]]
        for rate in _RATES:
            self.learners.sft_step(step, taught, rate)
            gap = self.gap(others)
            self.report.gaps["before_sync"] = gap
            if gap >= _STALE_GAP:
                return


class _QuietLogger(MetricsLogger):
    """A logger without health warnings. The trial's replies are cut short, so they would all fail the format."""

    def log_step(self, step: int, groups: Sequence[Group], metrics: dict[str, float]) -> None:
        log.info("Step %d of %d", step, len(_STEPS))


def _backwards(context: Context) -> Context:
    """Return a context with its reply reversed. A confident model would learn nothing from the reply itself."""
    start = context.loss_mask.index(True)
    reply = [token for token, sampled in zip(context.token_ids, context.loss_mask, strict=True) if sampled]
    result = Context()
    result.add_input(context.token_ids[:start])
    result.add_sampled(reply[::-1], [0.0] * len(reply))
    return result


def _samples(groups: Sequence[Sequence[Trajectory]]) -> list[Sample]:
    return [Sample(context) for group in groups for trajectory in group for context in trajectory.contexts]


def _memory_gb(_: Learner) -> dict[str, float]:
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    found = {"rank_host": host}
    if torch.cuda.is_initialized():
        free, total = torch.cuda.mem_get_info()
        found |= {
            "rank_allocated": torch.cuda.max_memory_allocated(),
            "rank_reserved": torch.cuda.max_memory_reserved(),
        }
        found["card_after_sync"] = total - free
    return {name: size / 1e9 for name, size in found.items()}


@contextmanager
def _trial_folder(config: Config) -> Iterator[Path]:
    """Yield a temporary folder. In a joined cluster it lies beside `save_path`, where other nodes can see it."""
    if Cluster(config.cluster.backend != "local").address:
        shared = next(folder for folder in config.save_path.parents if folder.is_dir())
        with tempfile.TemporaryDirectory(prefix=".doctor-", dir=shared, ignore_cleanup_errors=True) as name:
            yield Path(name)
    else:
        with scratch_folder() as folder:
            yield folder


def _cut_down(config: Config, folder: Path) -> Config:
    """Return the trial's config: generated questions, a few short trajectories and no warm start.

    The size of a micro-batch stays the recipe's.
    """
    run = folder / "run"
    questions, corpus = generate_questions(folder / WORLD, config.seed)
    if config.protocol.traits.reads_document:  # It needs something to read, and any text will do.
        with_text = [replace(one, metadata={CONTEXT: one.text}) for one in read_questions(questions)]
        write_questions(with_text, questions)
    retriever = RetrieverSettings(None, None, corpus, "bm25", None)
    if config.retriever.url:
        with suppress(UserError):
            check_retriever(config.retriever.url)
            retriever = config.retriever
        if not retriever.url:
            log.warning("The retriever does not answer, so the trial serves generated passages.")

    sampling, protocol = config.rollout.sampling, config.protocol
    if sampling.temperature != 1:  # vLLM's log-probabilities would then leave out what these two cut off.
        sampling = replace(sampling, top_p=1.0, top_k=0)
    engines = (config.sampler.gpus or config.cluster.ranks) // config.sampler.tensor_parallel
    rollout = replace(config.rollout, questions=max(_MIN_QUESTIONS, engines), group_size=_GROUP_SIZE)
    turns = protocol.max_turns if protocol.traits.keeps_history else min(protocol.max_turns, _MAX_TURNS)
    return replace(
        config,
        model=with_inputs_in(replace(config, retriever=retriever), folder / "inputs").model,
        save_path=run,
        steps=len(_STEPS),
        save_minutes=sys.float_info.max,
        validate_every=0,
        logger=[],
        data=replace(config.data, train=[questions], weights=None, validation=[], test=[], bridge_only=False),
        retriever=retriever,
        rollout=replace(rollout, sampling=sampling, save_every=0, refill_rounds=0),
        loss=replace(config.loss, skip_tied_groups=False),
        sft=replace(config.sft, steps=0, data=None),
        distill=DistillSettings(teacher=None, steps=0, learning_rate=None),
        recovery=RecoverySettings(max_restarts=0, wait_minutes=0),
        protocol=replace(protocol, max_turns=turns, max_reply_tokens=min(protocol.max_reply_tokens, _REPLY_TOKENS)),
    )


def _with_load(tiny: Config, recipe: Config, setup: Setup) -> Config:
    """On GPUs, give the trial enough questions to keep the engines busy."""
    if setup.hardware.device != "cuda":
        return tiny
    wanted = _QUESTIONS_A_GPU * (recipe.sampler.gpus or recipe.cluster.ranks)
    questions = max(min(wanted, recipe.rollout.questions, len(setup.questions)), tiny.rollout.questions)
    return replace(tiny, rollout=replace(tiny.rollout, questions=questions))


def _describe_recipe(config: Config) -> str:
    model = config.model if is_hub_name(config.model) else Path(config.model).name
    weights = f"LoRA of rank {config.learner.lora_rank}" if config.learner.lora_rank else "all weights"
    cluster = f"{config.cluster.nodes} node(s) x {config.cluster.ranks_per_node} rank(s)"
    pack = f"{config.learner.micro_batch_tokens} tokens a pass"
    return f"{model}, protocol {config.protocol.name}, {weights}, {pack}, {cluster}"


def _describe_layout(config: Config, setup: Setup) -> str:
    hardware, sampler = setup.hardware, config.sampler
    parts = [f"{hardware.precision} on {hardware.device}", f"sampling with {hardware.engine}"]
    if hardware.device == "cuda":
        parts += [f"on {sampler.gpus} separate GPU(s)" if sampler.gpus else "colocated"]
        parts += [f"tensor parallel {sampler.tensor_parallel}", f"memory share {sampler.gpu_memory_share:g}"]
    if hardware.overlap:
        parts.append("overlapping")
    if hardware.backend == "local":
        parts.append("in one process")
    return ", ".join([*parts, "the given retriever" if config.retriever.url else "generated passages"])
