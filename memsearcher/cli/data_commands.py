"""`data` and `protocol`."""

import logging
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

from memsearcher.cli.arguments import add_command, add_group
from memsearcher.utils.errors import UserError

log = logging.getLogger(__name__)


def add_commands(subcommands: Any) -> None:
    actions = add_group(subcommands, "data", "convert or download question files")
    add = add_command(actions, "convert", "any question file to JSON Lines", data_convert).add_argument
    add("file", type=Path, metavar="FILE")
    add("--output", required=True, type=Path, metavar="OUT.jsonl")

    add = add_command(actions, "prepare", "make the paper's training file", data_prepare).add_argument
    add("--data_sources", default="nq,hotpotqa", help="FlashRAG's datasets; default: %(default)s")
    add("--searchr1_parquet", type=Path, nargs="+", metavar="FILE", help="convert these instead of downloading")
    add("--output", type=Path, default=Path("data/nq+hotpotqa_train_converted.parquet"), help="default: %(default)s")
    add("--data-dir", type=Path, default=Path("data"), help="where downloads are kept; default: %(default)s")

    actions = add_group(subcommands, "protocol", "import the authors' prompts")
    command = add_command(actions, "import-original", "make --protocol original available", import_original)
    command.add_argument("--from", dest="file", type=Path, help="their memsearcher.py; default: download it")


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
