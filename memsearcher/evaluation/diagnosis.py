"""One cause for each wrong answer, by following its evidence, as strings, from the passages through the memory."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any

from memsearcher.agent.protocol import MAX_GATHERED_SEARCHES
from memsearcher.agent.trajectory import Passage, StopReason
from memsearcher.datasets.questions import bare_title
from memsearcher.evaluation.metrics import mentions, normalize

Row = Mapping[str, Any]  # Of predictions.jsonl.

_OUT_OF_BUDGET = (StopReason.OUT_OF_TURNS, StopReason.OVERFLOW)


class Cause(StrEnum):
    NEVER_RETRIEVED = "never_retrieved"
    NOT_WRITTEN = "not_written"
    FORGOTTEN = "forgotten"
    ANSWERED_WRONGLY = "answered_wrongly"
    BAD_FORMAT = "bad_format"
    OUT_OF_TURNS = "out_of_turns"
    YES_NO = "yes_no"  # No passage need spell such an answer, so there is nothing to follow.


def diagnose(row: Row, protocol: Mapping[str, Any]) -> Cause | None:
    """None if the answer is right, or the question has no golden one."""
    answers = row["golden_answers"]
    if not answers or normalize(row["prediction"]) in map(normalize, answers):
        return None
    if row["stop_reason"] != StopReason.ANSWERED:
        return Cause.OUT_OF_TURNS if row["stop_reason"] in _OUT_OF_BUDGET else Cause.BAD_FORMAT
    if normalize(answers[0]) in ("yes", "no"):
        return Cause.YES_NO

    by_turn = [[Passage(**own) for search in turn["searches"] for own in search["passages"]] for turn in row["turns"]]
    passages = list(dict.fromkeys(passage for own in by_turn for passage in own))
    retrieved = [passage.contents for passage in passages]
    kept = memories(row["turns"], protocol) if protocol["agent"] == "memsearcher" else _shown(by_turn, protocol)
    fate, titles = _follow(answers, retrieved, kept), {own.casefold(): own for own in row.get("supporting_titles", ())}
    supporting = [passage.contents for passage in passages if passage.title.casefold() in titles]
    if not mentions(row["question"], *answers) and _any_mentions([*kept[-1:], *supporting], answers):
        return fate

    # If a supporting article was never found, the failure lies there: perhaps the name that leads to it was lost.
    found = {passage.title.casefold() for passage in passages}
    missing = [bare_title(own) for folded, own in titles.items() if folded not in found]
    leads = [_follow([name], retrieved, kept) for name in missing if not mentions(row["question"], name)]
    lost = (cause for cause in leads if cause in (Cause.NOT_WRITTEN, Cause.FORGOTTEN))
    return next(lost, Cause.NEVER_RETRIEVED) if missing else fate


def memories(turns: Sequence[Row], protocol: Mapping[str, Any]) -> list[str]:
    """The memory after each turn."""
    memory, found = "", []
    for turn in turns:
        if turn["memory"] is not None:
            memory = turn["memory"]
        elif len(turn["replies"]) > 1 and protocol["missing_memory"] == "clear":
            memory = ""
        found.append(memory)
    return found


def _shown(by_turn: list[list[Passage]], protocol: Mapping[str, Any]) -> list[str]:
    """What stands for a baseline's memory: the passages in its prompts."""
    if protocol["agent"] != "iter-retgen":
        gathered = list(dict.fromkeys(passage for own in by_turn for passage in own))
        by_turn = [
            gathered[: MAX_GATHERED_SEARCHES * protocol["default_top_n"]] if protocol["agent"] == "ircot" else gathered
        ]
    return ["\n".join(passage.contents for passage in own) for own in by_turn]


def _follow(names: Sequence[str], retrieved: Sequence[str], kept: Sequence[str]) -> Cause:
    """How far any of these names came."""
    if _any_mentions(kept[-1:], names):
        return Cause.ANSWERED_WRONGLY
    if _any_mentions(kept, names):
        return Cause.FORGOTTEN
    return Cause.NOT_WRITTEN if _any_mentions(retrieved, names) else Cause.NEVER_RETRIEVED


def _any_mentions(texts: Sequence[str], names: Sequence[str]) -> bool:
    return any(mentions(text, *names) for text in texts)
