"""The data of `recipe=laptop`: 2WikiMultiHopQA's questions, with their own paragraphs as the corpus."""

import itertools
import logging
from dataclasses import replace
from pathlib import Path

from memsearcher.agent.trajectory import Passage, Question
from memsearcher.datasets.benchmarks import benchmark_file
from memsearcher.datasets.questions import stream_questions, write_questions
from memsearcher.utils.errors import UserError
from memsearcher.utils.files import json_line, write_text

log = logging.getLogger(__name__)

FOLDER = Path("data/2wiki")

_TEST, _TRAIN = 700, 1500  # About half of them are bridge questions.


def ensure_two_wiki(folder: Path) -> None:
    """From FlashRAG's copy of the dev split. No training question shares a supporting paragraph with a test one."""
    if any((folder / name).exists() for name in ("corpus.jsonl", "train.jsonl", "test.jsonl")):
        return
    questions = stream_questions(source := benchmark_file("2wikimultihopqa", folder.parent))
    test = list(itertools.islice(questions, _TEST))
    held_out = {title for question in test for title in question.supporting_titles}
    train = list(itertools.islice((q for q in questions if held_out.isdisjoint(q.supporting_titles)), _TRAIN))
    paragraphs = dict(pair for question in (*test, *train) for pair in _paragraphs(question))
    if not (train and paragraphs):
        raise UserError(f"{source} is not FlashRAG's whole file, with its paragraphs. Move it, or set data.dir.")

    partial = folder.with_name(f".{folder.name}.partial")
    passages = (Passage.of(paragraphs[title], title, row) for row, title in enumerate(sorted(paragraphs)))
    write_text(partial / "corpus.jsonl", "".join(json_line(vars(passage)) for passage in passages))
    for name, rows in (("train", train), ("test", test)):
        write_questions(
            (replace(q, metadata={"type": q.metadata.get("type")}) for q in rows), partial / f"{name}.jsonl"
        )
    folder.mkdir(exist_ok=True)
    for file in partial.iterdir():
        file.replace(folder / file.name)
    partial.rmdir()
    log.info("Wrote %d and %d questions, and %d paragraphs, to %s", len(train), len(test), len(paragraphs), folder)


def _paragraphs(question: Question) -> list[tuple[str, str]]:
    context = question.metadata.get("context") or {}
    return list(zip(context.get("title", ()), map(" ".join, context.get("content", ())), strict=True))
