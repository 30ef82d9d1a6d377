"""Inputs that a run makes for itself. This is the one module that knows the demo."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from memsearcher.agent.scripted import Teacher
from memsearcher.datasets import two_wiki
from memsearcher.demo.model import write_demo
from memsearcher.demo.teacher import demo_teacher
from memsearcher.demo.world import write_world
from memsearcher.training.config import Config
from memsearcher.utils.run_layout import WORLD


def teacher_of_the_demo(config: Config) -> Teacher:
    return partial(demo_teacher, with_history=config.protocol.agent == "react")


def generate_inputs(config: Config) -> None:
    """The model, the questions and the corpus, if the recipe asks for them."""
    if config.demo:
        write_demo(config.save_path / WORLD, config.protocol, config.seed, config.demo_world)
    if (two_wiki.FOLDER / "corpus.jsonl").resolve() == config.retriever.corpus:
        two_wiki.ensure_two_wiki(two_wiki.FOLDER.resolve())


def generate_questions(folder: Path, seed: int) -> tuple[Path, Path]:
    """Questions and their corpus, to try any model on."""
    write_world(folder, seed)
    return folder / "held_out.jsonl", folder / "corpus.jsonl"


def generated_apart(config: Config, scratch: Path) -> Config:
    """`config` with its generated inputs in `scratch`, so that `save_path` is not touched."""
    generate_inputs(replace(config, save_path=scratch))

    def moved(path: Path) -> Path:
        whole = path.expanduser().resolve()
        is_generated = config.demo and whole.is_relative_to(config.save_path / WORLD)
        return scratch / whole.relative_to(config.save_path) if is_generated else path

    data = replace(config.data, train=list(map(moved, config.data.train)), test=list(map(moved, config.data.test)))
    retriever = replace(config.retriever, corpus=config.retriever.corpus and moved(config.retriever.corpus))
    model = Path(config.model)
    return replace(
        config, model=config.model if moved(model) is model else str(moved(model)), data=data, retriever=retriever
    )
