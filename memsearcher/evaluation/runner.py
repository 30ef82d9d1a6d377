"""Answer every question of some datasets, and write the evaluation folder."""

import asyncio
import importlib.metadata
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

from memsearcher import __version__
from memsearcher.agent.protocol import Protocol
from memsearcher.agent.trajectory import Trajectory
from memsearcher.datasets.questions import Question
from memsearcher.files import FORMAT_VERSION, json_line, read_record, write_record, write_text
from memsearcher.progress import Progress
from memsearcher.scoring.metrics import METRICS, score_answer

SUMMARY = "summary.json"
CONCURRENCY = 256

Answerer = Callable[[str], Awaitable[Trajectory]]


def describe_settings(
    *, model: str, engine: str, protocol: Protocol, retriever: str, data: Sequence[Path], limit: int | None
) -> dict[str, Any]:
    """What a result depends on, as `summary.json` records it."""
    return {
        "model": model,
        "engine": engine,
        "temperature": 0.0,
        "protocol": asdict(protocol),
        "retriever": retriever,
        "data": [str(path.resolve()) for path in data],
        "limit": limit,
    }


def stored_results(out: Path, settings: Mapping[str, Any]) -> dict[str, dict[str, Any]] | None:
    """The results in `out`, if it holds a finished evaluation with these settings."""
    summary = read_record(out / SUMMARY) if (out / SUMMARY).is_file() else {}
    return summary["datasets"] if summary.get("settings") == settings else None


async def evaluate(
    answer: Answerer,
    datasets: Mapping[str, Sequence[Question]],
    out: Path,
    settings: Mapping[str, Any],
    concurrency: int = CONCURRENCY,
) -> dict[str, dict[str, Any]]:
    """A fault of the engine or the retriever stops it, with no `summary.json`: it is never scored as a wrong answer."""
    (out / SUMMARY).unlink(missing_ok=True)
    progress = Progress("Evaluation", sum(map(len, datasets.values())))
    results = {}
    for name, questions in datasets.items():
        results[name] = await _evaluate_dataset(answer, questions, out / name, concurrency, progress)
    write_record(out / SUMMARY, {"settings": settings, "versions": _versions(), "datasets": results})
    return results


async def _evaluate_dataset(
    answer: Answerer, questions: Sequence[Question], folder: Path, concurrency: int, progress: Progress
) -> dict[str, Any]:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "metric_score.txt").unlink(missing_ok=True)
    remaining = iter(questions)
    scores: list[dict[str, float]] = []
    stop_reasons: Counter[str] = Counter()

    with (folder / "predictions.jsonl").open("w", buffering=1) as file:

        async def work() -> None:
            for question in remaining:
                trajectory = await answer(question.text)
                file.write(json_line(_row(question, trajectory)))
                stop_reasons[trajectory.stop_reason.value] += 1
                if question.golden_answers:
                    scores.append(score_answer(trajectory.answer or "", question.golden_answers))
                progress.advance()

        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(min(concurrency, len(questions))):
                    workers.create_task(work())
        except ExceptionGroup as faults:
            raise faults.exceptions[0] from None

    means = {metric: fmean(score[metric] for score in scores) if scores else None for metric in METRICS}
    write_text(folder / "metric_score.txt", "".join(f"{name}: {value}\n" for name, value in means.items() if scores))
    return {"n": len(questions), "failed": 0, "scored": len(scores), **means, "stop_reasons": dict(stop_reasons)}


def _row(question: Question, trajectory: Trajectory) -> dict[str, Any]:
    turns = [
        {
            "replies": [reply.text for reply in turn.replies],
            "searches": [asdict(search) for search in turn.searches],
            "memory": turn.memory,
            "context_tokens": len(turn.context.token_ids),
            "cuts": turn.cuts,
        }
        for turn in trajectory.turns
    ]
    return {
        "id": question.id,
        "question": question.text,
        "golden_answers": question.golden_answers,
        "prediction": trajectory.answer or "",
        "stop_reason": trajectory.stop_reason,
        "turns": turns,
        "format_version": FORMAT_VERSION,
    }


def _versions() -> dict[str, str]:
    versions = {"memsearcher": __version__}
    for package in ("torch", "transformers", "vllm"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions
