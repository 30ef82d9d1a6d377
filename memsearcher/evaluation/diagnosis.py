"""One cause for each wrong answer, by following its evidence, as strings, from the passages through the memory."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any

from memsearcher.agent.trajectory import Passage, StopReason
from memsearcher.datasets.questions import bare_title
from memsearcher.scoring.metrics import mentions, normalize

Row = Mapping[str, Any]  # Of predictions.jsonl.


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
        return Cause.OUT_OF_TURNS if row["stop_reason"] == StopReason.OUT_OF_TURNS else Cause.BAD_FORMAT
    if normalize(answers[0]) in ("yes", "no"):
        return Cause.YES_NO

    passages = [Passage(**own) for turn in row["turns"] for search in turn["searches"] for own in search["passages"]]
    retrieved = [passage.contents for passage in passages]
    # A baseline has no memory to lose things from: what it retrieved, it had.
    kept = memories(row["turns"], protocol) if protocol["agent"] == "memsearcher" else ["\n".join(retrieved)]
    fate = _follow(answers, retrieved, kept)
    if fate is Cause.ANSWERED_WRONGLY and not _any_mentions([row["question"]], answers):
        return fate

    # If a supporting article was never found, the failure lies there: perhaps the name that leads to it was lost.
    found = {passage.title.casefold() for passage in passages}
    missing = [bare_title(own) for own in row.get("supporting_titles", ()) if own.casefold() not in found]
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


def _follow(names: Sequence[str], retrieved: Sequence[str], kept: Sequence[str]) -> Cause:
    """How far any of these names came."""
    if _any_mentions(kept[-1:], names):
        return Cause.ANSWERED_WRONGLY
    if _any_mentions(kept, names):
        return Cause.FORGOTTEN
    return Cause.NOT_WRITTEN if _any_mentions(retrieved, names) else Cause.NEVER_RETRIEVED


def _any_mentions(texts: Sequence[str], names: Sequence[str]) -> bool:
    return any(mentions(text, name) for text in texts for name in names)
