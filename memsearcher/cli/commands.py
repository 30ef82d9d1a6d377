"""What each command does and prints. Imports wait until a command runs, so that each needs only its own extras."""

import logging
import socket
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from memsearcher.errors import UserError

log = logging.getLogger(__name__)


def train(arguments: Namespace) -> None:
    if config := _config(arguments):
        from memsearcher.training.run import train

        summary = train(config)
        for stage in ("before", "after"):
            if summary[stage]:
                print(f"\nHeld-out questions, {stage} GRPO\n{_table(summary[stage])}")
        print(f"\nThe trained model is in {summary['model']}")


def sft(arguments: Namespace) -> None:
    if config := _config(arguments):
        from memsearcher.training.run import train_warm_start

        print(f"The warm-started model is in {train_warm_start(config)}")


def merge(arguments: Namespace) -> None:
    from memsearcher.learning.checkpoints import saved_steps, step_folder
    from memsearcher.learning.export import merge

    saved = saved_steps(arguments.folder)
    if not saved:
        raise UserError(f"{arguments.folder} has no global_step_N/actor. Give the run's save_path.")
    if missing := sorted(set(arguments.steps) - set(saved)):
        raise UserError(f"{arguments.folder} has no step {missing[0]}. Choose from: {' '.join(map(str, saved))}.")
    for step in arguments.steps or saved:
        merge(step_folder(arguments.folder, step), arguments.dtype, arguments.config_dir)


def evaluate(arguments: Namespace) -> None:
    from memsearcher.evaluation.local import evaluate_model
    from memsearcher.evaluation.runner import CONCURRENCY

    results = evaluate_model(
        model=arguments.model,
        retriever=arguments.retriever,
        data=arguments.data,
        out=arguments.out,
        protocol_name=arguments.protocol,
        engine=arguments.engine,
        limit=arguments.limit,
        max_turns=arguments.max_turns,
        concurrency=arguments.concurrency or CONCURRENCY,
    )
    print(_table(results))


def index_build(arguments: Namespace) -> None:
    from memsearcher.retrieval.index import build_index

    build_index(arguments.corpus, arguments.out, arguments.encoder, arguments.vectors)


def index_serve(arguments: Namespace) -> None:
    from memsearcher.retrieval.index import Index
    from memsearcher.retrieval.server import serve

    try:  # Before the index loads, which can take long.
        listener = socket.create_server((arguments.host, arguments.port), backlog=2048)
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on {arguments.host}:{arguments.port} ({error}). Try another --port.") from error
    with listener:
        index = Index(arguments.folder)
        log.info("Serving %d passages at http://%s:%d", index.manifest.num_passages, *listener.getsockname())
        serve(index, listener)


def _config(arguments: Namespace) -> Any:
    """The checked config, or None if it was only to be shown."""
    from memsearcher.training.config import config_yaml, load_config

    config = load_config(arguments.overrides)
    if arguments.show:
        print(config_yaml(config), end="")
    return None if arguments.show else config


def _table(results: Mapping[str, Mapping[str, Any]]) -> str:
    width = max(len("dataset"), *map(len, results))
    lines = [f"{'dataset':<{width}}  {'n':>6}  {'EM':>5}  {'F1':>5}"]
    for name, result in results.items():
        scores = ("    -" if result[metric] is None else f"{result[metric]:.3f}" for metric in ("em", "f1"))
        lines.append(f"{name:<{width}}  {result['n']:>6}  {'  '.join(scores)}")
    return "\n".join(lines)
