"""What each command does and prints. Imports wait until a command runs, so that each needs only its own extras."""

import json
import logging
import re
import sys
from argparse import Namespace
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import fields
from pathlib import Path
from typing import Any

from memsearcher.cli.tables import comparison_table, evaluation_table, fields_text, printable
from memsearcher.utils.errors import UserError

log = logging.getLogger(__name__)


def train(arguments: Namespace) -> None:
    if config := _config(arguments):
        from memsearcher.training.run import train

        summary = train(config)
        for stage in ("before", "after"):
            if summary[stage]:
                print(f"\nHeld-out questions, {stage} GRPO\n{evaluation_table(summary[stage])}")
        print(f"\nThe trained model is in {summary['model']}")
        _report_on(config.save_path)


def sft(arguments: Namespace) -> None:
    if config := _config(arguments):
        from memsearcher.training.run import train_warm_start

        print(f"The warm-started model is in {(model := train_warm_start(config))}")
        _report_on(model.parent)


def replay(arguments: Namespace) -> None:
    if config := _config(arguments):
        from memsearcher.training.replay import replay

        print(f"The trained model is in {replay(arguments.source, config)}")
        _report_on(config.save_path)


def doctor(arguments: Namespace) -> None:
    from memsearcher.training.checks.doctor import examine
    from memsearcher.training.config import load_config

    config = load_config(arguments.overrides)
    if arguments.trial:
        return _trial(config, arguments.json)
    with redirect_stdout(sys.stderr):  # Ray repeats there what its workers print.
        findings, figures = examine(config, arguments.gpu_gb)
    if arguments.json:
        print(json.dumps({f"{name}_ok": ok for name, (ok, _) in findings.items()} | figures))
    else:
        for name, (ok, text) in findings.items():
            print(printable(f"{'ok' if ok else 'PROBLEM':8}{name:12}{text}"))
    if problems := [name for name, (ok, _) in findings.items() if not ok]:
        raise UserError(f"The run would fail on: {', '.join(problems)}.")


def merge(arguments: Namespace) -> None:
    from memsearcher.agent.protocol import PROTOCOL_FILE
    from memsearcher.agent.protocol_files import load_protocol
    from memsearcher.learner.checkpoints import saved_steps, step_folder
    from memsearcher.learner.export import merge
    from memsearcher.training.model_card import write_card

    saved = saved_steps(arguments.folder)
    if not saved:
        raise UserError(f"{arguments.folder} has no global_step_N/actor. Give the run's save_path.")
    if missing := sorted(set(arguments.steps) - set(saved)):
        raise UserError(f"{arguments.folder} has no step {missing[0]}. Choose from: {' '.join(map(str, saved))}.")
    for step in arguments.steps or saved:
        merge(folder := step_folder(arguments.folder, step), arguments.dtype, arguments.config_dir)
        if not (folder / PROTOCOL_FILE).exists():  # Only the authors' checkpoints come without one.
            load_protocol("original").save(folder)
        write_card(folder)


def evaluate(arguments: Namespace) -> None:
    from memsearcher.evaluation.options import Options
    from memsearcher.evaluation.run import evaluate

    summary, fault = evaluate(Options(**{field.name: getattr(arguments, field.name) for field in fields(Options)}))
    if arguments.json:
        results = summary["datasets"] | {"mean": summary["mean"]}
        _print_flat({name: _with_bounds(result) for name, result in results.items()})
    else:
        print(evaluation_table(summary))
    _report_on(arguments.out)
    if fault:
        total = summary["mean"]
        lost = f"{total['failed']} of {total['n']} questions failed"
        lost += f", and {total['unjudged']} have no verdict" if total.get("unjudged") else ""
        raise UserError(f"{lost}. The rest are saved in {arguments.out}, and a new run retries only these. {fault}")


def score(arguments: Namespace) -> None:
    from memsearcher.evaluation.rescoring import score_file

    print(fields_text(score_file(arguments.file, arguments.cjk), arguments.json))


def compare(arguments: Namespace) -> None:
    from memsearcher.evaluation.rescoring import compare

    results = compare(arguments.first, arguments.second)
    if arguments.json:
        _print_flat(results)
    else:
        print(comparison_table(results))


def report(arguments: Namespace) -> None:
    from memsearcher.evaluation.report.write import write_report

    print(printable(f"The report is in {write_report(arguments.folders, arguments.output)}"))


def data_convert(arguments: Namespace) -> None:
    from memsearcher.datasets.convert import write_jsonl

    log.info("Wrote %d questions to %s", write_jsonl(arguments.file, arguments.output), arguments.output)


def data_prepare(arguments: Namespace) -> None:
    from memsearcher.datasets.benchmarks import training_file
    from memsearcher.datasets.convert import write_training_parquet

    names = arguments.data_sources.replace(",", " ").split()
    if not names or not all(re.fullmatch(r"[\w+-]+", name) for name in names):
        raise UserError("--data_sources takes names of FlashRAG's datasets, such as nq,hotpotqa.")
    files = {file: file.stem for file in arguments.searchr1_parquet or ()}
    files = files or {training_file(name, arguments.data_dir): name for name in names}
    log.info("Wrote %d questions to %s", write_training_parquet(files, arguments.output), arguments.output)


def import_original(arguments: Namespace) -> None:
    from memsearcher.original.prompts import import_prompts

    import_prompts(arguments.file)


def _trial(config: Any, as_json: bool) -> None:
    from memsearcher.training.trial.steps import run_trial

    with redirect_stdout(sys.stderr):  # Ray repeats there what its workers print.
        report = run_trial(config)
    print(json.dumps(report.fields()) if as_json else printable(report.text()))
    if report.fault:
        raise UserError("The trial failed. Its report has the cause, and can be pasted into a bug report.")


def _config(arguments: Namespace) -> Any:
    """The checked config, or None if it was only to be shown."""
    from memsearcher.training.config import config_yaml, load_config

    config = load_config(arguments.overrides)
    if arguments.show:
        print(config_yaml(config), end="")
    return None if arguments.show else config


def _report_on(folder: Path) -> None:
    """The results are saved by now, so a report that cannot be written does not fail the command."""
    try:
        from memsearcher.evaluation.report.write import write_report

        log.info("The report is in %s", write_report([folder]))
    except (UserError, OSError, ModuleNotFoundError) as error:
        log.warning("No report was written (%s). `memsearcher report` tries again.", error)


def _print_flat(values: Mapping[str, Any]) -> None:
    """Nested results as one flat JSON object, with dotted keys."""
    from memsearcher.utils.settings import flatten

    print(json.dumps(dict(flatten(values))))


def _with_bounds(result: Mapping[str, Any]) -> dict[str, Any]:
    flat = {name: value for name, value in result.items() if name != "intervals"}
    for metric, bounds in result["intervals"].items():
        flat[f"{metric}_low"], flat[f"{metric}_high"] = bounds or (None, None)
    return flat
