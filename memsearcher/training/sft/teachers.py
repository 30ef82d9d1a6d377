"""The warm start's teachers for real questions."""

import random
import re
from dataclasses import dataclass

import regex

from memsearcher.agent.parsing import format_call
from memsearcher.agent.scripted import ANSWER_NOTE, Script, answer, remember, search
from memsearcher.agent.trajectory import Passage, Question, bare_title
from memsearcher.evaluation.metrics import mentions, normalize, words_of

_MAX_NOTE_WORDS = 30
_WORD = r"(?:\p{Lu}\.|St\.|\p{Lu}[\w'-]*)"
_NAME = rf"{_WORD}(?: (?:(?:of|de|von|van|the) )?{_WORD})*"
_DATE = r"(?:\d\d? )?\p{Lu}\p{Ll}+ (?:\d\d?, ?)?\d{4}"
_DATE_OR_NAME = regex.compile(  # The group looks ahead to a name's sequel, as in "John, 2nd Earl of Kent".
    rf"{_DATE}|(?<!^|[.!?] |\w){_NAME}(?=(, (?:\d+\w\w )?{_NAME})?)"
)


def evidence_teacher(question: Question, rng: random.Random) -> Script:
    """Searches for the question, then for each supporting article that it has seen named, noting a sentence of each.

    It gives up unless its notes come to hold the answer, so that it never teaches answering without evidence.
    """
    notes: list[_Note] = []
    wanted, query = list(question.supporting_titles), question.text
    while True:
        passages = yield search(query)
        found = _take_notes(passages, question, wanted)
        if not found:
            return
        notes += found
        wanted = [title for title in wanted if title not in (note.title for note in found)]
        memory = " ".join(f"{note.title}: {note.text}" for note in notes)
        yield remember(memory)
        named = [title for title in wanted if _holds(f"{question.text} {memory}", bare_title(title))]
        if not named:
            break
        query = bare_title(named[0])
    for gold in question.golden_answers:
        yes_or_no = normalize(gold) in ("yes", "no")
        if (question.supporting_titles and not wanted) if yes_or_no else _holds(memory, gold):
            yield answer(gold)
            return


def bridge_teacher(question: Question, rng: random.Random) -> Script:
    """For questions that lead from one article to another, in few tokens. It never sees the golden answer.

    It notes the name that links the two. Of the second article it notes a random name or date, and answers with that.
    """
    if len(question.supporting_titles) != 2:
        return
    first, second = sorted(question.supporting_titles, key=lambda title: not mentions(question.text, bare_title(title)))
    link, named = bare_title(second), re.search(rf"{re.escape(bare_title(first))}( \(.*\))?", question.text, re.I)
    passages = yield format_call(named[0] if named else question.text)
    if not any(passage.title == first and link in passage.text for passage in passages):
        return
    yield remember(link)
    passages = yield format_call(link)
    text = " ".join(passage.text for passage in passages if passage.title == second)
    if facts := [fact for fact in _dates_and_names(text) if not {*words_of(fact)} <= {*words_of(link)}]:
        yield remember(ANSWER_NOTE + (fact := rng.choice(facts)))
        yield answer(fact, thinking=False)


def _dates_and_names(text: str) -> list[str]:
    """Each once, and a name both with and without its sequel."""
    found = _DATE_OR_NAME.finditer(text)
    return [*dict.fromkeys(match[0] + sequel for match in found for sequel in ("", match[1] or ""))]


@dataclass(frozen=True)
class _Note:
    title: str
    text: str
    rank: int  # 0 if it holds an answer, 1 if it names another supporting article, 2 otherwise.


def _take_notes(passages: list[Passage], question: Question, wanted: list[str]) -> list[_Note]:
    """The best sentence of each wanted article. Without supporting titles, the first sentence to hold an answer."""
    notes = [_best_note(passage, question) for passage in passages]
    if not question.supporting_titles:
        return [note for note in notes if note.rank == 0][:1]
    best: dict[str, _Note] = {}
    for note in sorted(notes, key=lambda note: note.rank):
        if note.title in wanted:
            best.setdefault(note.title, note)
    return list(best.values())


def _best_note(passage: Passage, question: Question) -> _Note:
    sentences = [sentence.split() for sentence in re.split(r"(?<=[a-z0-9)\"]{2}[.!?])\s+", passage.text)]
    excerpts = [
        " ".join(words[start : start + _MAX_NOTE_WORDS])
        for words in sentences
        for start in range(max(len(words) - _MAX_NOTE_WORDS, 0) + 1)
    ]
    links = [bare_title(title) for title in question.supporting_titles if title != passage.title]
    for rank, phrases in enumerate((question.golden_answers, links)):
        for excerpt in excerpts:
            if any(_holds(excerpt, phrase) for phrase in phrases):
                return _Note(passage.title, excerpt, rank)
    return _Note(passage.title, excerpts[0], 2)


def _holds(text: str, phrase: str) -> bool:
    return bool(words := normalize(phrase)) and f" {words} " in f" {normalize(text)} "
