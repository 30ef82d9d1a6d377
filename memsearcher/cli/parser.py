"""The command line's arguments."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

from memsearcher import __version__
from memsearcher.agent.protocol import AgentName
from memsearcher.cli import agent_commands, commands, index_commands
from memsearcher.evaluation import CONCURRENCY

_Parser = argparse.ArgumentParser


def build_parser() -> _Parser:
    parser = _Parser("memsearcher", description="Train and evaluate search agents with memory.")
    parser.add_argument("--version", action="version", version=__version__)
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND")
    for add in (_add_training, _add_evaluation, _add_rescoring, _add_asking, _add_data, _add_index):
        add(subcommands)
    return parser


def _add_training(subcommands: Any) -> None:
    for name, run, summary in (
        ("train", commands.train, "run or resume a recipe: warm start, GRPO, merge and evaluation"),
        ("sft", commands.sft, "run a recipe's warm start alone"),
        ("replay", commands.replay, "train on a run's saved rollouts, with no engine and no retriever"),
    ):
        add = _command(subcommands, name, summary, run, extra="train").add_argument
        if name == "replay":
            add("source", type=Path, metavar="RUN", help="the run whose rollouts are read")
        add("overrides", nargs="*", metavar="key=value", help="such as recipe=demo seed=1")
        add("--show", action="store_true", help="print the resolved settings and stop")

    summary = "check a recipe's environment, files, retriever, memory and disk before a long run"
    command = _command(subcommands, "doctor", summary, commands.doctor, extra="train")
    command.add_argument("overrides", nargs="*", metavar="key=value", help="as for train")
    command.add_argument("--json", action="store_true", help="print one JSON object")
    add = command.add_mutually_exclusive_group().add_argument
    add("--gpu-gb", type=_amount(1), help="plan for cards of this size, instead of this machine's")
    add("--run", dest="trial", action="store_true", help="take two tiny real steps, and test the weight sync")

    summary = "turn sharded checkpoints, ours or the authors', into Hugging Face models"
    add = _command(subcommands, "merge", summary, commands.merge, extra="local").add_argument
    add("folder", type=Path, metavar="RUN", help="the run's save_path")
    add("steps", type=int, nargs="*", metavar="STEP", help="default: every saved step")
    add("--dtype", choices=["bfloat16", "float32"], help="default: the precision of the run")
    add("--config-dir", type=Path, help="take the config and tokenizer from this folder")


def _add_evaluation(subcommands: Any) -> None:
    command = _command(subcommands, "eval", "answer questions and score the answers, or resume", commands.evaluate)
    _add_agent_options(command)
    add = command.add_argument
    add("--data", required=True, nargs="+", help="question files, folders of them, or benchmarks' names")
    add("--data-dir", type=Path, default=Path("data"), help="where benchmarks are kept; default: %(default)s")
    add("--out", required=True, type=Path, help="the folder for the results")
    add("--limit", type=_whole(1), help="only the first N questions of each dataset")
    add("--concurrency", type=_whole(1), default=CONCURRENCY, help="questions at once; default: %(default)s")
    _add_sampling_options(add)

    add = command.add_argument_group("scores").add_argument
    add("--judge", metavar="URL", help="an OpenAI-compatible endpoint, for model-labelled verdicts")
    add("--judge-model", help="if that endpoint has several models")
    _add_score_options(add)


def _add_asking(subcommands: Any) -> None:
    _add_agent_options(command := _command(subcommands, "ask", "answer one question, turn by turn", agent_commands.ask))
    command.add_argument("question", metavar="QUESTION")
    command.add_argument("--json", action="store_true", help="print one JSON object")
    _add_sampling_options(command.add_argument)

    summary = "serve the agent with an OpenAI-compatible API and a page"
    _add_agent_options(command := _command(subcommands, "serve", summary, agent_commands.serve))
    add = command.add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=int, default=8080, help="default: %(default)s")
    add("--concurrency", type=_whole(1), default=32, help="questions at once; default: %(default)s")


def _add_agent_options(command: _Parser) -> None:
    add = command.add_argument
    add("--model", required=True, help="a folder, a Hugging Face name, SGLang's URL, or a URL that ends in /v1")
    add("--retriever", help="a URL or an index folder")

    add = command.add_argument_group("what the model meets").add_argument
    add("--agent", choices=get_args(AgentName), help="default: the protocol's, which is usually memsearcher")
    add("--protocol", help="a name or a protocol.json; default: the one that the model was trained on")
    add("--max-turns", type=_whole(1), help="default: the protocol's")

    add = command.add_argument_group("engines and servers").add_argument
    add("--engine", choices=["auto", "vllm", "transformers"], default="auto", help="for a model on this machine")
    add("--tokenizer", help="a folder or a Hugging Face name; default: the model's, as its server names it")
    add("--model-name", help="for a server that has several models")
    add("--timeout", type=_amount(0.001), default=600.0, help="seconds for one request; default: %(default)g")
    add("--retries", type=_whole(0), default=5, help="of one request; default: %(default)s")


def _add_sampling_options(add: Callable[..., Any]) -> None:
    add("--temperature", type=_amount(0), default=0.0, help="default: 0, which is greedy")
    add("--seed", type=_whole(0), default=0)


def _add_rescoring(subcommands: Any) -> None:
    add = _command(subcommands, "score", "score a file of predictions", commands.score).add_argument
    add("file", type=Path, metavar="FILE", help="rows with prediction and golden_answers")
    _add_score_options(add)

    add = _command(subcommands, "compare", "paired differences of two evaluations", commands.compare).add_argument
    add("first", type=Path, metavar="DIR")
    add("second", type=Path, metavar="DIR")
    add("--json", action="store_true", help="print one JSON object")

    add = _command(subcommands, "report", "write a page about runs or evaluations", commands.report).add_argument
    add("folders", type=Path, nargs="+", metavar="DIR", help="several are compared")
    add("--output", type=Path, metavar="FILE.html", help="default: report.html in the first folder")


def _add_score_options(add: Callable[..., Any]) -> None:
    add("--cjk", action="store_true", help="add an F1 over Chinese, Japanese and Korean characters")
    add("--json", action="store_true", help="print one JSON object")


def _add_data(subcommands: Any) -> None:
    actions = _group(subcommands, "data", "convert or download question files")
    add = _command(actions, "convert", "any question file to JSON Lines", commands.data_convert).add_argument
    add("file", type=Path, metavar="FILE")
    add("--output", required=True, type=Path, metavar="OUT.jsonl")

    add = _command(actions, "prepare", "make the paper's training file", commands.data_prepare).add_argument
    add("--data_sources", default="nq,hotpotqa", help="FlashRAG's datasets; default: %(default)s")
    add("--searchr1_parquet", type=Path, nargs="+", metavar="FILE", help="convert these instead of downloading")
    add("--output", type=Path, default=Path("data/nq+hotpotqa_train_converted.parquet"), help="default: %(default)s")
    add("--data-dir", type=Path, default=Path("data"), help="where downloads are kept; default: %(default)s")

    actions = _group(subcommands, "protocol", "import the authors' prompts")
    command = _command(actions, "import-original", "make --protocol original available", commands.import_original)
    command.add_argument("--from", dest="file", type=Path, help="their memsearcher.py; default: download it")


def _add_index(subcommands: Any) -> None:
    actions = _group(subcommands, "index", "download, build, compress or serve a search index")
    add = _command(actions, "download", "fetch wiki-18 and its E5 index", index_commands.download).add_argument
    add("folder", type=Path, nargs="?", default=Path("corpus-large"), metavar="DIR", help="default: %(default)s")
    add("--config", type=Path, help="a retriever_config.yaml to point at the files")

    add = _command(actions, "build", "index a corpus", index_commands.build).add_argument
    add("corpus", type=Path, metavar="CORPUS", help="rows with contents, or title and text; or a folder of documents")
    add("--out", required=True, type=Path, help="the new index folder")
    add("--encoder", default="bm25", help="bm25 (default), or an E5 model such as intfloat/e5-base-v2")
    add("--vectors", type=Path, help="the encoder's ready-made FAISS flat index, to skip the encoding")
    add("--link", action="store_true", help="link to the corpus and the vectors instead of copying them")
    add("--workers", type=_whole(1), help="encode on this many Ray workers")

    summary = "add compact codes to an E5 index and tune their search, to serve it from little memory"
    add = _command(actions, "compress", summary, index_commands.compress).add_argument
    add("folder", type=Path, metavar="DIR")
    add("--questions", type=Path, help="measure the recall on these; default: the first words of some passages")
    add("--probes", type=_whole(1), help="lists scanned for each query (nprobe); default: tuned for a recall of 0.98")
    add("--json", action="store_true", help="print one JSON object")

    add = _command(actions, "serve", "serve an index folder over HTTP", index_commands.serve).add_argument
    add("folder", type=Path, nargs="?", metavar="DIR")
    add("--config", type=Path, help="the authors' retriever_config.yaml, instead of DIR")
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=int, default=8000, help="default: %(default)s")
    add("--exact", action="store_true", help="search the vectors, though the folder has compact codes")
    add("--gpus", type=_whole(0), nargs="+", default=[], metavar="N", help="search exactly, on these cards")
    add("--precision", choices=["float32", "bfloat16", "float16"], default="float32", help="of the query encoder")
    add("--cache-mb", type=_whole(0), default=64, help="for recent results; default: %(default)s")
    add("--num_retriever", type=_whole(1), help="the authors' flag; it is not needed, since requests are batched")


def _command(group: Any, name: str, summary: str, run: Callable[..., None], extra: str = "local,retriever") -> _Parser:
    """`extra` is what to install if one of the command's imports is missing."""
    command: _Parser = group.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    command.set_defaults(run=run, extra=extra)
    return command


def _group(subcommands: Any, name: str, summary: str) -> Any:
    return subcommands.add_parser(name, help=summary).add_subparsers(required=True, metavar="ACTION")


def _whole(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"'{text}' is not a whole number of {least} or more")
        return int(text)

    return whole_number


def _amount(least: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= float(text) < math.inf:
            raise argparse.ArgumentTypeError(f"'{text}' is not a number of {least} or more")
        return float(text)

    return number
