"""`memsearcher eval` for a model that runs on this machine."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from memsearcher.agent.loop import Agent
from memsearcher.agent.protocol import PROTOCOL_FILE
from memsearcher.datasets.questions import read_datasets
from memsearcher.errors import UserError
from memsearcher.evaluation.runner import SUMMARY, describe_settings, evaluate, stored_results
from memsearcher.hub import model_folder
from memsearcher.retrieval.client import SearchClient, check_retriever
from memsearcher.retrieval.embedded import embedded_retriever
from memsearcher.retrieval.manifest import Manifest
from memsearcher.samplers.local import Engine, EngineSettings, choose_engine, load_chat, open_sampler
from memsearcher.settings import load_protocol

log = logging.getLogger(__name__)


def evaluate_model(
    *,
    model: str,
    retriever: str,
    data: Sequence[Path],
    out: Path,
    protocol_name: str | None,
    engine: Engine,
    limit: int | None,
    max_turns: int | None,
    concurrency: int,
) -> dict[str, dict[str, Any]]:
    datasets = read_datasets(data, limit)
    is_url = "://" in retriever
    if is_url:
        check_retriever(retriever)
    else:
        Manifest.load(Path(retriever))
    if "://" in model:
        raise UserError("--model takes a folder or a Hugging Face name. Model servers are not supported.")
    engine, folder = choose_engine(engine), model_folder(model)
    protocol = load_protocol(protocol_name or (str(folder) if (folder / PROTOCOL_FILE).is_file() else "default"))
    protocol = replace(protocol, max_turns=max_turns or protocol.max_turns)
    chat = load_chat(folder, protocol)
    settings = describe_settings(
        model=str(folder),
        engine=engine,
        protocol=protocol,
        retriever=retriever if is_url else str(Path(retriever).resolve()),
        data=data,
        limit=limit,
    )
    if (out / SUMMARY).exists() and stored_results(out, settings) is None:
        raise UserError(f"{out} holds results made with other settings. Choose another --out, or delete it.")
    log.info("Evaluating %s with the protocol '%s', sampled by %s", model, protocol.name, engine)

    async def run(url: str) -> dict[str, dict[str, Any]]:
        import torch

        device, precision = ("cuda", "bfloat16") if torch.cuda.is_available() else ("cpu", "float32")
        engine_settings = EngineSettings(folder, engine, device, precision, chat.max_context_tokens)
        with closing(open_sampler(engine_settings)) as sampler:
            async with SearchClient(url) as client:
                return await evaluate(Agent(chat, sampler, client).run, datasets, out, settings, concurrency)

    with ExitStack() as stack:
        return asyncio.run(run(retriever if is_url else stack.enter_context(embedded_retriever(Path(retriever)))))
