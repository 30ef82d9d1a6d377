"""The evaluation folder: one writer at a time, and never two experiments mixed in it.

settings.json           what the answers depend on, written before the first
summary.json
NAME/dataset.json       which questions
NAME/predictions.jsonl, failed.jsonl, verdicts.jsonl, metric_score.txt
"""

import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from memsearcher.datasets.selection import Dataset
from memsearcher.utils.errors import UserError
from memsearcher.utils.files import locked, read_record, write_record
from memsearcher.utils.hub import NO_WEIGHTS
from memsearcher.utils.settings import flatten

log = logging.getLogger(__name__)

SETTINGS, SUMMARY, JUDGE = "settings.json", "summary.json", "judge.json"
DATASET, PREDICTIONS, FAILED = "dataset.json", "predictions.jsonl", "failed.jsonl"
VERDICTS, SCORES = "verdicts.jsonl", "metric_score.txt"

_OTHER_FOLDER = "choose another --out (SAVE_NOTE in eval.sh)"

Settings = Mapping[str, Any]


class OtherSettings(UserError):
    """The folder holds results that the new ones must not be mixed with."""


@contextmanager
def claim_folder(out: Path, settings: Settings, datasets: Sequence[Dataset]) -> Iterator[None]:
    """Datasets may be added to a folder. Anything else may change only while it holds no answer."""
    with locked(out, f"Another evaluation is writing to {out}. Wait for it, or {_OTHER_FOLDER}."):
        theirs = [out / SUMMARY, *(out / dataset.name / name for dataset in datasets for name in (PREDICTIONS, SCORES))]
        if not (out / SETTINGS).is_file() and any(path.exists() for path in theirs):
            raise UserError(f"{out} holds files that an evaluation would overwrite. Move them, or {_OTHER_FOLDER}.")
        if any(map(has_rows, out.glob(f"*/{PREDICTIONS}"))):
            check_unchanged(out / SETTINGS, settings, _of_the_same_model if (out / SUMMARY).exists() else _mended)
        for dataset in datasets:
            folder = out / dataset.name
            hashes = (dataset.sha256, dataset.numbered_sha256)
            if has_rows(folder / PREDICTIONS) and read_record(folder / DATASET)["sha256"] not in hashes:
                raise OtherSettings(
                    f"{folder} holds answers to other questions than those in {dataset.file}. "
                    f"Delete that folder, or {_OTHER_FOLDER}."
                )
        (out / SUMMARY).unlink(missing_ok=True)
        write_record(out / SETTINGS, settings)
        for dataset in datasets:
            fields = {"file": dataset.file, "n": dataset.count, "sha256": dataset.sha256}
            write_record(out / dataset.name / DATASET, fields)
        yield


def check_unchanged(
    path: Path, settings: Settings, may_differ: Callable[[Settings, Settings], set[str]], fix: str = _OTHER_FOLDER
) -> None:
    if not path.is_file():
        return
    before, now = dict(flatten(read_record(path))), dict(flatten(json.loads(json.dumps(settings))))
    free = may_differ(before, now)
    if changed := [key for key in before | now if before.get(key) != now.get(key) and key not in free]:
        told = "; ".join(f"{key} was {before.get(key)!r:.60}, not {now.get(key)!r:.60}" for key in changed[:3])
        raise OtherSettings(
            f"{path.parent} holds results made with other settings: {told}. Use those to resume, or {fix}."
        )


def _of_the_same_model(before: Settings, now: Settings) -> set[str]:
    """The keys that may differ: what the first release did not record, and the names of weights that have moved."""
    free = {"model_files", "parent"} - before.keys()
    if "parent" in free and "parent" in now:  # Nor did it know an adapter's window.
        free.add("window")
    if before.get("weights", NO_WEIGHTS) == now.get("weights") != NO_WEIGHTS:
        for key in ("model", "tokenizer", "served_as"):
            if all(Path(str(settings.get(key))).name == Path(settings["model"]).name for settings in (before, now)):
                free.add(key)
    return free


def _mended(before: Settings, now: Settings) -> set[str]:
    """A bug in the user's code may have stopped an evaluation, which goes on once it is fixed."""
    hashes = (key for key in now if key.startswith(("code.", "retriever.function.")) and key.endswith(".sha256"))
    if edited := {key for key in hashes if before.get(key, now[key]) != now[key]}:
        log.warning("Your code has changed since the first of these answers: %s.", ", ".join(sorted(edited)))
    return _of_the_same_model(before, now) | edited


def dataset_folders(out: Path) -> list[Path]:
    return sorted(file.parent for file in out.glob(f"*/{DATASET}"))


def has_rows(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0
