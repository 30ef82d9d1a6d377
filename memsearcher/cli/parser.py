"""The command line's arguments."""

import argparse
from pathlib import Path

from memsearcher import __version__
from memsearcher.cli import commands


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("memsearcher", description="Train and evaluate search agents with memory.")
    parser.add_argument("--version", action="version", version=__version__)
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND")

    for name, run, summary in (
        ("train", commands.train, "run or resume a recipe: warm start, GRPO, merge and evaluation"),
        ("sft", commands.sft, "run a recipe's warm start alone"),
    ):
        command = subcommands.add_parser(name, help=summary, description=summary)
        command.add_argument("overrides", nargs="*", metavar="key=value", help="such as recipe=demo seed=1")
        command.add_argument("--show", action="store_true", help="print the resolved settings and stop")
        command.set_defaults(run=run, extra="train")

    merge = subcommands.add_parser("merge", help="turn sharded checkpoints into Hugging Face models")
    merge.add_argument("folder", type=Path, metavar="RUN", help="the run's save_path")
    merge.add_argument("steps", type=int, nargs="*", metavar="STEP", help="default: every saved step")
    merge.add_argument("--dtype", choices=["bfloat16", "float32"], help="default: the precision of the run")
    merge.add_argument("--config-dir", type=Path, help="take the config and tokenizer from this folder")
    merge.set_defaults(run=commands.merge, extra="local")

    evaluate = subcommands.add_parser("eval", help="answer question files greedily and score the answers")
    evaluate.add_argument("--model", required=True, help="a folder or a Hugging Face name")
    evaluate.add_argument("--retriever", required=True, help="a URL or an index folder")
    evaluate.add_argument("--data", required=True, type=Path, nargs="+", help="question files, or folders of them")
    evaluate.add_argument("--out", required=True, type=Path, help="the folder for the results")
    evaluate.add_argument("--protocol", help="a name or a protocol.json; default: the model's own, or else 'default'")
    evaluate.add_argument("--engine", choices=["auto", "vllm", "transformers"], default="auto")
    evaluate.add_argument("--limit", type=_positive, help="only the first N questions of each file")
    evaluate.add_argument("--max-turns", type=_positive, help="default: the protocol's")
    evaluate.add_argument("--concurrency", type=_positive, help="questions in progress at once")
    evaluate.set_defaults(run=commands.evaluate, extra="local,retriever")

    index = subcommands.add_parser("index", help="build or serve a search index")
    actions = index.add_subparsers(required=True, metavar="ACTION")
    build = actions.add_parser("build", help="index a corpus")
    build.add_argument("corpus", type=Path, metavar="CORPUS", help="JSON Lines or Parquet, with id and contents")
    build.add_argument("--out", required=True, type=Path, help="the new index folder")
    build.add_argument("--encoder", default="bm25", help="bm25 (default), or an E5 model such as intfloat/e5-base-v2")
    build.add_argument("--vectors", type=Path, help="the encoder's ready-made FAISS flat index, to skip the encoding")
    build.set_defaults(run=commands.index_build, extra="local,retriever")
    serve = actions.add_parser("serve", help="serve an index folder over HTTP")
    serve.add_argument("folder", type=Path, metavar="DIR")
    serve.add_argument("--host", default="127.0.0.1", help="default: %(default)s; the server has no authentication")
    serve.add_argument("--port", type=int, default=8000, help="default: %(default)s")
    serve.set_defaults(run=commands.index_serve, extra="local,retriever")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number of 1 or more")
    return int(text)
