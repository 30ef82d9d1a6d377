"""What the page is told of one training run, and of one evaluation."""

import itertools
import math
import random
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from memsearcher.agent.events import as_event, event_fields
from memsearcher.agent.trajectory import Reply, Search, Turn
from memsearcher.datasets.trajectories import read_turn
from memsearcher.evaluation.diagnosis import Cause, Row, diagnose, memories
from memsearcher.evaluation.folder import PREDICTIONS, SUMMARY
from memsearcher.evaluation.row_log import read_log
from memsearcher.utils.files import read_record
from memsearcher.utils.run_layout import METRICS, VALIDATION, rollout_files

_GROUPS = 5  # Steps from which a group is shown.


def describe_run(run: Path) -> dict[str, Any]:
    files = list(rollout_files(run).items())
    chosen = dict(files[round(place * (len(files) - 1) / (_GROUPS - 1))] for place in range(_GROUPS) if files)
    groups = [group | {"step": step} for step, file in chosen.items() if (group := _telling_group(file))]
    return {"metrics": _columns(run / METRICS), "validation": _columns(run / VALIDATION), "groups": groups}


def describe_evaluation(out: Path, max_trajectories: int) -> dict[str, Any]:
    """Only the sampled lines are parsed. Folders with the same questions get the same sample."""
    summary = read_record(out / SUMMARY)
    settings, results, trajectories = summary["settings"], summary["datasets"], []
    protocol, room = settings["protocol"], max_trajectories
    lengths: dict[int, list[int]] = defaultdict(list)
    for place, name in enumerate(sorted(results, key=lambda name: results[name]["n"])):  # Small ones leave their room.
        result, file = results[name], out / name / PREDICTIONS
        if "diagnosis" not in result:  # An earlier release wrote this summary.
            causes = Counter(diagnose(row, protocol) for row in read_log(file))
            result["diagnosis"] = {cause: causes[cause] for cause in Cause}
        lines = result["n"] - result["failed"]
        chosen = set(random.Random(0).sample(range(lines), min(lines, room // (len(results) - place))))
        room -= len(chosen)
        for row in read_log(file, only=chosen):
            outcome = diagnose(row, protocol) or ("right" if row["golden_answers"] else "not scored")
            shown = {key: row[key] for key in ("id", "row", "question", "golden_answers", "prediction")}
            trajectories.append(
                shown | {"dataset": name, "outcome": outcome, "events": _events(row["turns"], protocol)}
            )
            for number, turn in enumerate(row["turns"]):
                lengths[number] += [own["prompt_tokens"] + own["tokens"] for own in turn["replies"][-1:]]
    return {
        "about": f"{settings['model']}, as the {settings['agent']} agent with the protocol '{protocol['name']}'",
        "results": [*results.items(), *[("mean", summary["mean"])] * (len(results) > 1)],
        "answered": summary["mean"]["n"] - summary["mean"]["failed"],
        "context_by_turn": [fmean(own) if any(own) else None for own in lengths.values()],
        "trajectories": trajectories,
    }


def _columns(path: Path) -> dict[str, list[float | None]]:
    lines = list(read_log(path))
    columns = {name: [line.get(name) for line in lines] for name in {name for line in lines for name in line}}
    return {
        name: [own if own is None or math.isfinite(own) else None for own in column] for name, column in columns.items()
    }


def _telling_group(file: Path) -> dict[str, Any]:
    """The first that is not tied, or else the last."""
    rows: list[dict[str, Any]] = []
    for _, group in itertools.groupby(read_log(file), key=lambda row: row["group"]):
        rows = sorted(group, key=lambda row: -row["advantage"])
        if rows[0]["advantage"]:
            break
    trajectories = [
        {key: row[key] for key in ("advantage", "reward", "stop_reason")}
        | {"prediction": row["answer"], "events": _events(row["turns"], {"missing_memory": "keep"})}
        for row in rows
    ]
    return (
        {key: rows[0][key] for key in ("question", "golden_answers")} | {"trajectories": trajectories} if rows else {}
    )


def _events(turns: Sequence[Row], protocol: Mapping[str, Any]) -> list[dict[str, Any]]:
    shown = []
    for number, (turn, (before, after)) in enumerate(
        zip(turns, itertools.pairwise(["", *memories(turns, protocol)]), strict=True), 1
    ):
        parts = [*_in_order(read_turn(turn)), *[after] * (turn["memory"] is not None or after != before)]
        shown += [event_fields(event, before) for own in parts if (event := as_event(number, own))]
    return shown


def _in_order(turn: Turn) -> list[Reply | Search]:
    """A baseline's own search, which no call asked for, comes before the reply."""
    first = int(any(search.call or search.error for search in turn.searches))
    return [*turn.replies[:first], *turn.searches, *turn.replies[first:]]
