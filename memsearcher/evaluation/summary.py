"""`summary.json` and `metric_score.txt`, computed from the rows on disk."""

import importlib.metadata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from memsearcher import __version__
from memsearcher.datasets.benchmarks import BENCHMARKS
from memsearcher.evaluation import folder as layout
from memsearcher.evaluation.diagnosis import Cause, diagnose
from memsearcher.evaluation.metrics import CJK_F1, EM_SUM, METRICS, score_row
from memsearcher.evaluation.row_log import read_log
from memsearcher.evaluation.statistics import Tally, interval, mean
from memsearcher.original import reported
from memsearcher.utils.files import read_record, write_record, write_text

JUDGED = "judge"
COSTS = ("turns", "searches", "prompt_tokens", "generated_tokens", "peak_context", "bad_calls", "cuts")

Tallies = dict[str, Tally]


def summarise(out: Path, servers: Mapping[str, str], cjk: bool = False) -> dict[str, Any]:
    """Of every dataset in the folder. `servers` are this run's URLs, which are recorded and may change."""
    settings, judged = read_record(out / layout.SETTINGS), (out / layout.JUDGE).is_file()
    metrics = [*METRICS, *[CJK_F1] * cjk, *[JUDGED] * judged]
    order = {name: place for place, name in enumerate(BENCHMARKS)}
    datasets: dict[str, dict[str, Any]] = {}
    all_tallies = []
    for folder in sorted(layout.dataset_folders(out), key=lambda folder: order.get(folder.name, len(order))):
        stored = read_record(folder / layout.DATASET)
        tallies, stop_reasons, causes = _tally(folder, settings["protocol"], cjk)
        counts = {"n": stored["n"], "failed": stored["n"] - stop_reasons.total(), "scored": tallies["em"].total()}
        if judged:
            counts["unjudged"] = counts["scored"] - tallies[JUDGED].total()
        result = counts | _statistics([tallies], metrics) | {"stop_reasons": dict(stop_reasons), "file": stored["file"]}
        result["diagnosis"] = {cause.value: causes[cause] for cause in Cause}
        if counts["scored"] and not counts["failed"]:
            names = [*metrics, *[EM_SUM] * (EM_SUM in result)]
            lines = (f"{name}: {result[name]}\n" for name in names if name != JUDGED or not counts["unjudged"])
            write_text(folder / layout.SCORES, "".join(lines))
        datasets[folder.name] = result
        all_tallies.append(tallies)

    summary = {"settings": settings, "servers": servers, "versions": _versions(), "datasets": datasets}
    totals = {name: sum(result[name] for result in datasets.values()) for name in counts}
    summary["mean"] = totals | _statistics(all_tallies, metrics)
    if judged:
        summary["judge"] = read_record(out / layout.JUDGE) | {"verdicts": "model-labelled"}
    if figures := _reported_em(settings, datasets):
        summary["reported_em"] = figures
    write_record(out / layout.SUMMARY, summary)
    return summary


def _tally(folder: Path, protocol: Mapping[str, Any], cjk: bool) -> tuple[Tallies, Counter[str], Counter[Cause | None]]:
    tallies: Tallies = defaultdict(Counter)
    stop_reasons, causes = Counter[str](), Counter[Cause | None]()
    published = folder.name in BENCHMARKS
    for row in read_log(folder / layout.PREDICTIONS):
        stop_reasons[row["stop_reason"]] += 1
        causes[diagnose(row, protocol, published=published)] += 1
        scores = score_row(row, cjk, published) if row["golden_answers"] else {}
        for name, value in (scores | _costs(row["turns"])).items():
            tallies[name][value] += 1
    tallies[JUDGED].update(float(row["correct"]) for row in read_log(folder / layout.VERDICTS))
    return tallies, stop_reasons, causes


def _costs(turns: list[dict[str, Any]]) -> dict[str, float]:
    costs: dict[str, float] = {"turns": len(turns)}
    costs["searches"] = sum(search["query"] is not None for turn in turns for search in turn["searches"])
    costs["bad_calls"] = sum(search["error"] is not None for turn in turns for search in turn["searches"])
    costs["cuts"] = sum(len(turn.get("cuts", ())) for turn in turns)
    replies = [reply for turn in turns for reply in turn["replies"]]
    if any(reply["prompt_tokens"] for reply in replies):  # A server need not tell its counts.
        costs["prompt_tokens"] = sum(reply["prompt_tokens"] for reply in replies)
        costs["generated_tokens"] = sum(reply["tokens"] for reply in replies)
        costs["peak_context"] = max(reply["prompt_tokens"] + reply["tokens"] for reply in replies)
    return costs


def _statistics(datasets: Sequence[Tallies], metrics: list[str]) -> dict[str, Any]:
    means = {name: mean([tallies[name] for tallies in datasets]) for name in (*metrics, *COSTS)}
    if all(tallies[EM_SUM] for tallies in datasets):
        means[EM_SUM] = mean([tallies[EM_SUM] for tallies in datasets])
    return means | {"intervals": {name: interval([tallies[name] for tallies in datasets]) for name in metrics}}


def _reported_em(settings: Mapping[str, Any], datasets: Mapping[str, Mapping[str, Any]]) -> dict[str, float]:
    """The paper's figures for a model of this size, but only beside a run of its whole evaluation."""
    protocol, index = settings["protocol"], settings["retriever"] or {}
    as_in_the_paper = (
        {name: result["scored"] for name, result in datasets.items()}
        == {name: benchmark.rows for name, benchmark in BENCHMARKS.items()}
        and (index.get("kind"), index.get("num_passages")) == ("flat", reported.WIKI_18_PASSAGES)
        and index["encoder"]["model"].rstrip("/").endswith(reported.ENCODER)
        and settings["temperature"] == 0
        and (settings.get("window") or reported.WINDOW) >= reported.WINDOW
        and all(protocol[name] == value for name, value in reported.PROTOCOL.items())
    )
    return reported.reported_em(settings["model"]) if as_in_the_paper else {}


def _versions() -> dict[str, str]:
    """Of this environment, and not a server's."""
    versions = {"memsearcher": __version__}
    for package in ("torch", "transformers", "vllm"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions
