"""The one reader of question files: from a row of any format, under any benchmark's field names, to a question."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from memsearcher.agent.trajectory import Question
from memsearcher.datasets.formats.cells import as_list, as_text, column_name
from memsearcher.datasets.rows import Row, read_rows
from memsearcher.utils.errors import UserError

MAX_QUESTION_CHARS = 100_000

_QUESTION_FIELDS = ("question", "questions", "question_text", "query")
_ID_FIELDS = ("id", "_id", "questionid", "question_id", "qid")
_ANSWER_FIELD = re.compile(r"((golden|gold|possible|correct|expected|reference)_?)?answers?|ground_?truths?")
_FURTHER_ANSWER_FIELD = re.compile(rf"({_ANSWER_FIELD.pattern})_?\d+|answer_aliases|aliases")


def bare_title(title: str) -> str:
    """How other articles would name this one: Lilu, for Lilu (mythology)."""
    return re.sub(r"\s*\(.*\)$", "", title)


def stream_questions(path: Path) -> Iterator[Question]:
    """Only a question's text is required. Without an id, it gets its number in the file, from 0."""
    number = -1
    for number, (place, row) in enumerate(read_rows(path, _QUESTION_FIELDS)):
        question_id = next((text for name in _ID_FIELDS if (text := _text(row.get(name)))), str(number))
        text, answers = _question_text(row, place), read_answers(row, place)
        answers = answers if "".join(answers).strip() else ()
        yield Question(
            question_id, text, answers, _supporting_titles(row), _text(row.get("data_source")), _metadata(row)
        )
    if number < 0:
        raise UserError(f"{path} holds no questions. Give a file with a question and its golden_answers on each row.")


def read_questions(path: Path) -> list[Question]:
    return list(stream_questions(path))


def read_answers(row: Row, place: str) -> tuple[str, ...]:
    """A row's golden answers. Two fields that both claim to be the answers must not contradict."""
    fields = {name: value for name, value in row.items() if _ANSWER_FIELD.fullmatch(name)}
    if "golden_answers" in fields:
        fields = {"golden_answers": fields["golden_answers"]}
    truth = _field(row.get("reward_model"), "ground_truth")
    given = {name: _answers(value, place) for name, value in (fields or {"reward_model": truth}).items()}
    given = {name: answers for name, answers in given.items() if answers}
    if len(given) > 1 and not set.intersection(*map(set, given.values())):
        raise UserError(
            f"{place} has different answers under {' and '.join(given)}. Name the right one golden_answers."
        )
    further = [_answers(value, place) for name, value in row.items() if _FURTHER_ANSWER_FIELD.fullmatch(name)]
    first, *others = [*given.values(), *further] or [[]]
    return (*first, *dict.fromkeys(answer for answers in others for answer in answers if answer not in first))


def has_answer_field(row: Row) -> bool:
    return any(_ANSWER_FIELD.fullmatch(name) or _FURTHER_ANSWER_FIELD.fullmatch(name) for name in row)


def _question_text(row: Row, place: str) -> str:
    name = next((name for name in _QUESTION_FIELDS if name in row), "question")
    text = _text(row.get(name))
    if not text:
        fields = ", ".join(map(repr, row))
        raise UserError(f"{place} has no text under '{name}' (its fields: {fields:.300}). Add it or drop the row.")
    if _text(row.get(f"{name}_2")) not in ("", text):
        raise UserError(f"{place} has two columns named '{name}'. Drop or rename one.")
    if len(text) > MAX_QUESTION_CHARS:
        raise UserError(f"{place} has a question of more than {MAX_QUESTION_CHARS:,} characters. Shorten it.")
    return text


def _answers(value: Any, place: str) -> list[str]:
    """An object is TriviaQA's, Search-R1's or SQuAD's."""
    if isinstance(value, dict):
        parts = [part for name in ("value", "aliases", "target", "text") if (part := _field(value, name)) is not None]
        if parts:
            return list(dict.fromkeys(answer for part in parts for answer in _answers(part, place)))
    answers = []
    for item in as_list(value):
        text = as_text(_field(item, "text") if isinstance(item, dict) else item)
        if text is None and item is not None:
            raise UserError(f"{place}: each answer must be text or a number, not {item!r:.60}. Put it in quotes.")
        if text is not None:
            answers.append(text)
    return answers if isinstance(value, list) else [text.strip() for text in answers if text.strip()]


def _supporting_titles(row: Row) -> tuple[str, ...]:
    """Ours, HotpotQA's and 2Wiki's, FlashRAG's copy of those, or MuSiQue's. They are a help, so never an error."""
    metadata = row.get("metadata")
    facts = row.get("supporting_facts") or _field(metadata, "supporting_facts")
    titles = [
        *as_list(_field(metadata, "supporting_titles")),
        *as_list(_field(facts, "title")),
        *(fact[0] for fact in as_list(facts) if isinstance(fact, list) and fact),
        *(_field(own, "title") for own in as_list(row.get("paragraphs")) if _field(own, "is_supporting")),
    ]
    return tuple(dict.fromkeys(title for title in titles if isinstance(title, str)))


def _metadata(row: Row) -> dict[str, Any]:
    """For a user's own reward."""
    others = {name: value for name, value in row.items() if name not in ("id", "question", "golden_answers")}
    inner = others.pop("metadata") if isinstance(others.get("metadata"), dict) else {}
    return others | inner


def _text(value: Any) -> str:
    return (as_text(value) or "").strip()


def _field(value: Any, name: str) -> Any:
    return next((own for key, own in value.items() if column_name(key) == name), None) if type(value) is dict else None
