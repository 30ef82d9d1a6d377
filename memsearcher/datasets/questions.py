"""The one reader of question files: FlashRAG's JSON Lines, and the authors' and Search-R1's Parquet."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from memsearcher.datasets.rows import Row, as_text, read_rows
from memsearcher.errors import UserError

_SUFFIXES = (".jsonl", ".jsonl.gz", ".parquet")
_SPLITS = ("test", "dev")


@dataclass(frozen=True)
class Question:
    id: str
    text: str
    golden_answers: tuple[str, ...]
    supporting_titles: tuple[str, ...] = ()


def read_questions(path: Path) -> list[Question]:
    questions = [_question(row, place, str(number)) for number, (place, row) in enumerate(read_rows(path))]
    if not questions:
        raise UserError(f"{path} holds no questions. Give a file with a question and its golden_answers on each row.")
    return questions


def question_files(paths: Iterable[Path]) -> list[Path]:
    """Each file as it is. A folder stands for its question files, and for `NAME/test` or else `NAME/dev` below it."""
    files = []
    for path in paths:
        if not path.is_dir():
            files.append(path)
            continue
        found = [file for file in path.iterdir() if file.name.endswith(_SUFFIXES) and not file.name.startswith(".")]
        for folder in filter(Path.is_dir, path.iterdir()):
            splits = (folder / f"{split}{suffix}" for split in _SPLITS for suffix in _SUFFIXES)
            found += [file for file in splits if file.is_file()][:1]
        if not found:
            raise UserError(f"{path} holds no question files ({', '.join(_SUFFIXES)}). Name a file or another folder.")
        files += sorted(found)
    return files


def read_datasets(paths: Iterable[Path], limit: int | None = None) -> dict[str, list[Question]]:
    """The first `limit` questions of each file, under its stem, or its folder's name if the stem is a split's."""
    files: dict[str, Path] = {}
    for file in question_files(paths):
        stem = Path(file.name.removesuffix(".gz")).stem
        name = file.absolute().parent.name if stem in _SPLITS else stem
        if name in files:
            raise UserError(f"{files[name]} and {file} would both be reported as '{name}'. Rename or drop one.")
        files[name] = file
    return {name: read_questions(file)[:limit] for name, file in files.items()}


def _question(row: Row, place: str, default_id: str) -> Question:
    text = (as_text(row.get("question")) or "").strip()
    if not text:
        raise UserError(f"{place} has no text under 'question' (its keys: {', '.join(row)}). Add it or drop the row.")
    truth = _field(row.get("reward_model"), "ground_truth")
    candidates = [row.get("golden_answers"), row.get("answers"), row.get("answer"), _field(truth, "target"), truth]
    answers = next((candidate for candidate in candidates if candidate is not None), None)
    titles = _field(row.get("metadata"), "supporting_titles")
    return Question(
        as_text(row.get("id")) or default_id,
        text,
        _texts(answers, f"{place}: each answer"),
        _texts(titles, f"{place}: each supporting title"),
    )


def _field(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None


def _texts(value: Any, subject: str) -> tuple[str, ...]:
    """A list, one value or nothing, as texts."""
    texts = []
    for item in [] if value is None else value if isinstance(value, list) else [value]:
        if (text := as_text(item)) is None:
            raise UserError(f"{subject} must be text or a number, not {item!r:.60}. Put it in quotes.")
        texts.append(text)
    return tuple(texts)
