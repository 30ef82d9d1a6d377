"""A run's training, validation and test questions, and the order in which it trains on them.

The order follows from the seed, so a checkpoint needs to store only a position in it.
"""

import functools
import hashlib
import json
import logging
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from memsearcher.core.normalization import mentions, words_of
from memsearcher.core.trajectory import Question, bare_title
from memsearcher.datasets.questions import read_questions, require_documents, stream_questions
from memsearcher.datasets.selection import Dataset, open_datasets, question_files
from memsearcher.training.config import Config
from memsearcher.utils.errors import UserError

log = logging.getLogger(__name__)

T = TypeVar("T")

Mixture = Sequence[tuple[float, Sequence[Question]]]  # With `data.weights`, each training file's weight and questions.


class RunData(NamedTuple):
    training: list[Question]
    validation: list[Question]
    test: list[Dataset]
    mixture: Mixture = ()


def read_data(config: Config) -> RunData:
    """Read the training questions, the validation questions and the test datasets."""
    data = config.data
    kept = Counter[bool]()  # How many questions `data.bridge_only` keeps, and how many it leaves out.
    require_files(data.train, "data.train (TRAIN_FILES), or run data/prepare_train_data.py for the paper's")
    require_files(data.test, "data.test (TEST_FILES) to held-out question files, or to []")

    def keep(question: Question) -> bool:
        wanted = not data.bridge_only or may_be_a_bridge(question)
        kept[wanted] += 1
        return wanted

    def read(paths: list[Path], needs_answers: bool) -> list[Question]:
        questions: list[Question] = []
        for file in question_files(paths):
            in_file = list(filter(keep, read_questions(file)))
            if needs_answers:
                _require_answers(in_file, file)
            if config.protocol.traits.reads_document:
                require_documents(in_file, file)
            questions += in_file
        return questions

    reward_needs_answers = not config.functions.reward.is_custom and not config.skips_grpo
    by_entry = [read([path], reward_needs_answers) for path in data.train]
    training = [question for questions in by_entry for question in questions]
    if isinstance(data.validation, int):
        training, validation = _set_aside(training, data.validation)
    else:
        require_files(data.validation, "data.validation to question files, or to a number of training questions")
        validation = read(data.validation, reward_needs_answers)
    test = open_datasets(data.test, data.test_limit, keep=keep)
    if config.protocol.traits.reads_document:
        for dataset in test:
            require_documents(dataset, dataset.file)

    if kept[False]:
        log.info("data.bridge_only leaves out %d of the %d questions.", kept[False], kept.total())
    if not training or (data.validation and not validation) or not all(dataset.count for dataset in test):
        raise UserError(
            "data.train, data.validation or a file of data.test has no bridge question. Set data.bridge_only=false."
        )
    if validation and config.best_metric != "reward" and not any(one.golden_answers for one in validation):
        raise UserError("No validation question has an answer. Add golden_answers, or set best_metric=reward.")
    return RunData(training, validation, test, _mixture(config, by_entry, training))


def _mixture(config: Config, by_entry: list[list[Question]], training: list[Question]) -> Mixture:
    """Pair each weight with its file's questions, less those that were set aside."""
    if not config.data.weights:
        return ()
    kept = set(training)
    mixture = []
    for weight, path, questions in zip(config.data.weights, config.data.train, by_entry, strict=True):
        remaining = [question for question in questions if question in kept]
        if not remaining:
            raise UserError(f"{path} has no question left to train on. Drop it from data.train and data.weights.")
        mixture.append((weight, remaining))
    return mixture


def held_out_texts(config: Config, validation: Sequence[Question]) -> set[str]:
    """Return the `question_key` of every validation and test question. The warm start must not learn those."""
    test = [question for file in question_files(config.data.test) for question in stream_questions(file)]
    return {question_key(question.text) for question in (*validation, *test)}


def question_key(text: str) -> str:
    """Return a form of the question that ignores case, punctuation and spacing."""
    return " ".join(words_of(text))


def may_be_a_bridge(question: Question) -> bool:
    """Return whether it has two supporting articles and does not name both, or its articles are not known."""
    named = [mentions(question.text, bare_title(title)) for title in question.supporting_titles]
    return not named or (len(named) == 2 and not all(named))


def require_files(paths: list[Path], fix: str) -> None:
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist. Set {fix}.")


def _set_aside(questions: list[Question], count: int) -> tuple[list[Question], list[Question]]:
    """Split off `count` validation questions by a hash of their text, so that every seed gets the same ones."""
    keys = [hashlib.sha256(question_key(question.text).encode(errors="replace")).digest() for question in questions]
    by_key = dict(zip(keys, questions, strict=True))
    if count >= len(by_key):
        raise UserError(f"data.validation={count} leaves none of the {len(by_key)} training questions. Lower it.")
    chosen = {key: by_key[key] for key in sorted(by_key)[:count]}
    training = [question for key, question in zip(keys, questions, strict=True) if key not in chosen]
    return training, list(chosen.values())


def _require_answers(questions: list[Question], file: Path) -> None:
    if unanswered := [question for question in questions if not question.golden_answers]:
        raise UserError(
            f"{file} has {len(unanswered)} questions without answers, the first {unanswered[0].text!r:.80}. "
            "Training needs golden_answers for each: add them, or drop those rows."
        )


def batch_from(items: Sequence[T], position: int, size: int, seed: int) -> list[T]:
    """Return `size` items from `position` on, in a sequence of epochs that are each shuffled anew."""
    positions = (divmod(one, len(items)) for one in range(position, position + size))
    return [items[_shuffled(len(items), seed, epoch)[index]] for epoch, index in positions]


def questions_sha256(questions: Sequence[Question]) -> str:
    texts = json.dumps([(question.text, question.golden_answers) for question in questions])
    return hashlib.sha256(texts.encode()).hexdigest()


class Batches:
    """The questions of each GRPO step, counted from 1. `stored` is the progress of the checkpoint after step `done`."""

    def __init__(
        self,
        questions: Sequence[Question],
        size: int,
        seed: int,
        done: int,
        stored: Mapping[str, Any],
        mixture: Mixture = (),
    ) -> None:
        self._mixture = mixture
        self._draws = _weighted_order(mixture, seed)
        self._drawn: list[Question] = []
        self._questions, self._size, self._seed = questions, size, seed
        self._offset = stored.get("data_position", done * size) - done * size  # Not 0 if the size was changed.
        self.sha256 = questions_sha256(questions)

    def at(self, step: int) -> list[Question]:
        position = self._offset + (step - 1) * self._size
        if not self._mixture:
            return batch_from(self._questions, position, self._size, self._seed)
        while len(self._drawn) < position + self._size:
            self._drawn.append(next(self._draws))
        return self._drawn[position : position + self._size]

    def spare(self, count: int, label: str) -> list[Question]:
        """Draw extra questions. They come from outside the order, which so stays the same however many a step needs."""
        rng = random.Random(f"spare/{self._seed}/{label}")
        if not self._mixture:
            return rng.choices(self._questions, k=count)
        weights, files = zip(*self._mixture, strict=True)
        return [rng.choice(questions) for questions in rng.choices(files, weights, k=count)]

    def progress(self, step: int) -> dict[str, Any]:
        return {"data_position": self._offset + step * self._size}


def _weighted_order(mixture: Mixture, seed: int) -> Iterator[Question]:
    """Yield questions without end. Their files are drawn by weight, and a file repeats only once it is used up."""
    rng = random.Random(f"mixture/{seed}")
    weights, files = zip(*mixture, strict=True)
    unused: list[list[Question]] = [[] for _ in files]
    while True:
        (index,) = rng.choices(range(len(files)), weights)
        if not unused[index]:
            unused[index] = rng.sample(files[index], len(files[index]))
        yield unused[index].pop()


@functools.lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"order/{seed}/{epoch}").sample(range(count), count)
