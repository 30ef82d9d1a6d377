"""Preparing everything that a run needs. The quick checks come first, and no weights load before they pass."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from memsearcher.retrieval.build.run_index import ensure_index
from memsearcher.retrieval.manifest import MANIFEST
from memsearcher.retrieval.searchers import IndexSearcher, Retriever, describe
from memsearcher.retrieval.server.embedded import embedded_retriever
from memsearcher.storage.permissions import create_like
from memsearcher.storage.run_layout import DISTILLED, EVALUATION, INDEX, ROLLOUTS
from memsearcher.training.config import Config
from memsearcher.training.generated_inputs import generate_inputs
from memsearcher.training.preflight import ENVIRONMENT_CHECKS, INPUT_CHECKS, Plan, describe_nodes, start_model
from memsearcher.training.run_folder import claim_folder
from memsearcher.training.setup import Hardware, Setup
from memsearcher.training.stopping import interruptible
from memsearcher.utils.cluster import Cluster

log = logging.getLogger(__name__)


@contextmanager
def prepare(config: Config, samples: bool = True) -> Iterator[Setup]:
    """Check the run, claim its folder, fetch its model and open its retriever. Ray runs for the length of the block."""
    with ExitStack() as stack:
        cluster = stack.enter_context(Cluster(config.cluster.backend != "local"))
        plan = Plan(config, cluster, inputs=config, samples=samples)
        for check in ENVIRONMENT_CHECKS.values():
            check(plan)
        stack.enter_context(claim_folder(config))
        generate_inputs(config)
        for check in INPUT_CHECKS.values():
            check(plan)

        hardware, chat = plan.hardware, plan.chat
        model = start_model(config.model)
        if chat.max_context_tokens == chat.window:
            log.warning("The model takes %d tokens, fewer than the protocol allows. More is an overflow.", chat.window)
        retriever = _open_retriever(config, hardware, stack)
        if hardware.backend == "ray":
            cluster.start()
        stack.enter_context(interruptible())  # After Ray, which sets a handler of its own.
        log.info(
            "%d training questions; %d rank(s) on %s in %s, %s; sampling with %s; searching %s; writing to %s",
            len(plan.data.training),
            config.cluster.ranks,
            hardware.device,
            hardware.precision,
            "in this process" if hardware.backend == "local" else "on Ray",
            hardware.engine if samples else "nothing",
            getattr(retriever, "name", retriever),
            config.save_path,
        )
        yield Setup(
            hardware=hardware,
            model=model,
            chat=chat,
            questions=plan.data.training,
            mixture=plan.data.mixture,
            validation=plan.data.validation,
            held_out=plan.data.test,
            retriever=retriever,
            index=describe(retriever),
            machines=describe_nodes(plan.nodes),
        )


def _open_retriever(config: Config, hardware: Hardware, stack: ExitStack) -> Retriever:
    """Return the user's function or server, or else open the run's index. Ray's workers reach that over loopback."""
    if external := config.functions.retriever or config.retriever.url:
        return external
    folder = _index_folder(config)
    distills_first = config.distill.steps and not config.skips_grpo
    for name in (ROLLOUTS, EVALUATION, *([DISTILLED] if distills_first else [])):  # They quote its passages.
        create_like(config.save_path / name, folder / MANIFEST)
    return IndexSearcher(folder) if hardware.backend == "local" else stack.enter_context(embedded_retriever(folder))


def _index_folder(config: Config) -> Path:
    settings = config.retriever
    folder = settings.index or config.save_path / INDEX
    if settings.corpus and not settings.index:  # The checks have refused a new corpus under old checkpoints.
        ensure_index(settings.corpus, folder, settings.encoder, settings.vectors)
    return folder
