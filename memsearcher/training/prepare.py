"""Everything that a run needs before it trains. The quick checks come first, and no weights load before they pass."""

import importlib.util
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from memsearcher.agent.chat import Chat
from memsearcher.cluster import Cluster
from memsearcher.datasets.questions import Question, read_questions
from memsearcher.datasets.selection import Dataset, open_datasets, question_files
from memsearcher.errors import UserError
from memsearcher.hub import model_folder
from memsearcher.original.prompts import with_imported_texts
from memsearcher.retrieval.client import check_retriever
from memsearcher.retrieval.embedded import embedded_retriever
from memsearcher.retrieval.manifest import Manifest
from memsearcher.samplers.tokenizer import load_chat
from memsearcher.training.config import Config
from memsearcher.training.folder import claim_folder
from memsearcher.training.hardware import Hardware, choose_hardware
from memsearcher.training.layout import INDEX, WORLD
from memsearcher.training.stopping import interruptible

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup:
    hardware: Hardware
    model: Path
    chat: Chat  # Its protocol is the config's, with any imported texts filled in.
    questions: list[Question]
    held_out: list[Dataset]
    retriever_url: str
    index: dict[str, Any]  # As the retriever describes it.


@contextmanager
def prepare(config: Config) -> Iterator[Setup]:
    """Ray and any embedded retriever run for the length of the block."""
    with ExitStack() as stack:
        cluster = stack.enter_context(Cluster())
        gpus_by_node = cluster.gpus_by_node()
        hardware = choose_hardware(config, gpus_by_node)
        if hardware.device == "cuda":
            cluster.require_free_gpus(config.cluster.ranks + config.sampler.gpus)
        check_packages(config)
        stack.enter_context(claim_folder(config))
        if config.demo:
            from memsearcher.training.demo import write_demo

            write_demo(config.save_path / WORLD, config.protocol, config.seed)

        questions, held_out = read_data(config)
        check_retriever_settings(config, num_nodes=len(gpus_by_node))
        protocol = with_imported_texts(config.protocol)
        model = model_folder(config.model)
        chat = load_chat(model, protocol)
        if chat.max_context_tokens == chat.window:
            log.warning("The model takes %d tokens, fewer than the protocol allows. More is an overflow.", chat.window)

        url = config.retriever.url or stack.enter_context(embedded_retriever(_index_folder(config)))
        cluster.start()
        stack.enter_context(interruptible())  # After Ray, which sets a handler of its own.
        log.info(
            "%d training questions; %d rank(s) on %s in %s; sampling with %s; searching %s; writing to %s",
            *(len(questions), config.cluster.ranks, hardware.device, hardware.precision, hardware.engine),
            *(url, config.save_path),
        )
        yield Setup(hardware, model, chat, questions, held_out, url, check_retriever(url))


def check_packages(config: Config) -> None:
    for package, needed in (("peft", config.learner.lora_rank), ("wandb", "wandb" in config.logger)):
        if needed and not importlib.util.find_spec(package):
            raise UserError(f"These settings need {package}. Run `pip install {package}`.")


def read_data(config: Config) -> tuple[list[Question], list[Dataset]]:
    _must_exist(config.data.train, "data.train (TRAIN_FILES), or run data/prepare_train_data.py for the paper's")
    _must_exist(config.data.test, "data.test (TEST_FILES) to held-out question files, or to []")
    questions = []
    for file in question_files(config.data.train):
        questions += (own := read_questions(file))
        if unanswered := [question for question in own if not question.golden_answers]:
            raise UserError(
                f"{file} has {len(unanswered)} questions without answers, the first {unanswered[0].text!r:.80}. "
                "Training needs golden_answers for each: add them, or drop those rows."
            )
    held_out = open_datasets(config.data.test, config.data.test_limit)
    if config.validate_every and not any(question.golden_answers for dataset in held_out for question in dataset):
        raise UserError("No question in data.test has an answer. Add golden_answers, or set validate_every=0.")
    return questions, held_out


def check_retriever_settings(config: Config, num_nodes: int) -> None:
    settings = config.retriever
    if settings.url:
        check_retriever(settings.url)
    elif num_nodes > 1:
        raise UserError("Other nodes cannot reach an embedded retriever. Set retriever.url (SEARCH_URL).")
    elif settings.index:
        Manifest.load(settings.index)
    elif settings.corpus:
        _must_exist([settings.corpus], "retriever.corpus to your passages")
        _must_exist([settings.vectors] if settings.vectors else [], "retriever.vectors=null to encode the corpus")
    else:
        raise UserError("No retriever is set. Set retriever.url (SEARCH_URL), retriever.index or retriever.corpus.")


def _index_folder(config: Config) -> Path:
    settings = config.retriever
    folder = settings.index or config.save_path / INDEX
    if settings.corpus and not folder.exists():
        from memsearcher.retrieval.build import build_index

        build_index(settings.corpus, folder, settings.encoder, settings.vectors)
    return folder


def _must_exist(paths: list[Path], fix: str) -> None:
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist. Set {fix}.")
