"""`data` and `protocol`."""

import logging
import re
from argparse import ArgumentParser, Namespace
from dataclasses import fields
from pathlib import Path
from typing import Any

from memsearcher.cli.arguments import add_command, add_group, whole
from memsearcher.datasets.columns import ReadOptions
from memsearcher.utils.errors import UserError

log = logging.getLogger(__name__)


def add_commands(subcommands: Any) -> None:
    actions = add_group(subcommands, "data", "convert, combine or download question files")
    command = add_command(actions, "convert", "any question file to JSON Lines", data_convert)
    command.add_argument("file", type=Path, metavar="FILE")
    command.add_argument("--output", required=True, type=Path, metavar="OUT.jsonl")
    add_read_options(command, "question", "answer")

    command = add_command(actions, "combine", "ask several questions as one, for a long horizon", data_combine)
    command.add_argument("file", type=Path, metavar="FILE")
    command.add_argument("--objectives", required=True, type=whole(1), metavar="N", help="questions in each")
    command.add_argument("--output", required=True, type=Path, metavar="OUT.jsonl")
    add_read_options(command, "question", "answer")

    add = add_command(actions, "prepare", "make the paper's training file", data_prepare).add_argument
    add("--data_sources", default="nq,hotpotqa", help="FlashRAG's datasets; default: %(default)s")
    add("--searchr1_parquet", type=Path, nargs="+", metavar="FILE", help="convert these instead of downloading")
    add("--output", type=Path, default=Path("data/nq+hotpotqa_train_converted.parquet"), help="default: %(default)s")
    add("--data-dir", type=Path, default=Path("data"), help="where downloads are kept; default: %(default)s")

    actions = add_group(subcommands, "protocol", "import the authors' prompts")
    command = add_command(actions, "import-original", "make --protocol original available", import_original)
    command.add_argument("--from", dest="file", type=Path, help="their memsearcher.py; default: download it")


def add_read_options(command: ArgumentParser, *columns: str) -> None:
    add = command.add_argument_group("for a file whose encoding or columns are not recognised").add_argument
    add("--encoding", help="such as cp1252, cp1251 or gb18030; default: Unicode, or else a guess")
    for column in (*columns, "id"):
        action, more = ("append", "; may be repeated") if column == "answer" else ("store", "")
        add(f"--{column}-column", action=action, metavar="NAME", help=f"the column that holds the {column}{more}")


def read_options(arguments: Namespace) -> ReadOptions:
    return ReadOptions(**{field.name: getattr(arguments, field.name, None) for field in fields(ReadOptions)})


def data_convert(arguments: Namespace) -> None:
    from memsearcher.datasets.convert import write_jsonl

    count = write_jsonl(arguments.file, arguments.output, read_options(arguments))
    log.info("Wrote %d questions to %s", count, arguments.output)


def data_combine(arguments: Namespace) -> None:
    from memsearcher.datasets.combine import write_combined

    count = write_combined(arguments.file, arguments.objectives, arguments.output, read_options(arguments))
    log.info("Wrote %d questions to %s", count, arguments.output)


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
