"""Which agent is to answer, and what `memsearcher eval` is to ask it. `cli/parser.py` explains each field."""

from dataclasses import dataclass
from pathlib import Path

from memsearcher.inference.settings import Engine
from memsearcher.utils.http_client import RetryPolicy


@dataclass(frozen=True)
class AgentOptions:
    model: str
    retriever: str | None
    agent: str | None
    protocol: str | None
    max_turns: int | None
    tokenizer: str | None
    model_name: str | None
    engine: Engine
    timeout: float
    retries: int

    @property
    def retry_policy(self) -> RetryPolicy:
        return RetryPolicy(self.timeout, attempts=1 + self.retries)


@dataclass(frozen=True)
class Options(AgentOptions):
    data: list[str]
    data_dir: Path
    out: Path
    limit: int | None
    temperature: float
    seed: int
    concurrency: int
    judge: str | None
    judge_model: str | None
    cjk: bool
