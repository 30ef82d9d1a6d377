"""The paper's seven benchmarks and its training sets, downloaded from FlashRAG's collection."""

import logging
from dataclasses import dataclass
from pathlib import Path

from memsearcher.datasets.questions import stream_questions
from memsearcher.utils.errors import UserError
from memsearcher.utils.hub import first_line

log = logging.getLogger(__name__)

REPOSITORY = "RUC-NLPIR/FlashRAG_datasets"


@dataclass(frozen=True)
class Benchmark:
    split: str  # dev where no test split is public.
    rows: int


BENCHMARKS = {
    "nq": Benchmark("test", 3_610),
    "triviaqa": Benchmark("test", 11_313),
    "popqa": Benchmark("test", 14_267),
    "hotpotqa": Benchmark("dev", 7_405),
    "2wikimultihopqa": Benchmark("dev", 12_576),
    "musique": Benchmark("dev", 2_417),
    "bamboogle": Benchmark("test", 125),
}


def benchmark_file(name: str, data_dir: Path) -> Path:
    """`data_dir/NAME/test.jsonl`, whichever split that holds, as the authors lay it out."""
    path = data_dir / name / "test.jsonl"
    return path if path.is_file() else _download(name, BENCHMARKS[name].split, path)


def training_file(name: str, data_dir: Path) -> Path:
    path = data_dir / name / "train.jsonl"
    return path if path.is_file() else _download(name, "train", path)


def _download(name: str, split: str, path: Path) -> Path:
    """`path` appears only once the file is whole and readable."""
    from filelock import FileLock
    from huggingface_hub import hf_hub_download

    scratch = path.parent.parent / ".downloads"
    scratch.mkdir(parents=True, exist_ok=True)
    with FileLock(scratch / f"{name}-{split}.lock"):
        if path.is_file():  # Another process fetched it meanwhile.
            return path
        log.info("Downloading the %s split of %s from %s", split, name, REPOSITORY)
        advice = f"Check the name and the network, or put the file at {path} yourself."
        try:
            fetched = Path(hf_hub_download(REPOSITORY, f"{name}/{split}.jsonl", repo_type="dataset", local_dir=scratch))
        except Exception as error:  # The hub's errors share no base class, and all mean the same to the user.
            raise UserError(f"Cannot download {name}/{split}.jsonl ({first_line(error)}). {advice}") from error
        try:
            count = sum(1 for _ in stream_questions(fetched))
        except UserError as error:
            fetched.unlink()
            raise UserError(f"What came as {name}/{split}.jsonl is not a question file. {advice}") from error
        path.parent.mkdir(exist_ok=True)
        fetched.replace(path)
    log.info("Saved %d questions in %s", count, path)
    return path
