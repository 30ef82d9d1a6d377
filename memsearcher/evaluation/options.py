"""What `memsearcher eval` is asked to do. `cli/parser.py` explains each field."""

from dataclasses import dataclass
from pathlib import Path

from memsearcher.samplers.local import Engine
from memsearcher.service import Patience


@dataclass(frozen=True)
class Options:
    model: str
    retriever: str | None
    data: list[str]
    data_dir: Path
    out: Path
    agent: str | None
    protocol: str | None
    tokenizer: str | None
    model_name: str | None
    engine: Engine
    limit: int | None
    max_turns: int | None
    temperature: float
    seed: int
    concurrency: int
    timeout: float
    retries: int
    judge: str | None
    judge_model: str | None
    cjk: bool

    @property
    def patience(self) -> Patience:
        return Patience(self.timeout, attempts=1 + self.retries)
