import os
from pathlib import Path

import pytest

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1", DO_NOT_TRACK="1")
os.environ.pop("RAY_ADDRESS", None)  # Tests never join a real cluster.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"With CI set, no test may be skipped. {report.longrepr[-1]}"
    return report


@pytest.fixture(scope="session")
def shared():
    """Reference values and real data that are not part of the project. See docs/testing.md."""
    if not os.environ.get("MEMSEARCHER_SHARED"):
        pytest.skip("MEMSEARCHER_SHARED does not name the folder of reference material")
    return Path(os.environ["MEMSEARCHER_SHARED"])


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from support.models import write_model

    return write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def index(tmp_path_factory):
    from support.world import write_corpus

    from memsearcher.retrieval.index import build_index

    folder = tmp_path_factory.mktemp("retriever")
    build_index(write_corpus(folder / "corpus.jsonl"), folder / "index")
    return folder / "index"


@pytest.fixture(scope="session")
def retriever_url(index):
    from memsearcher.retrieval.embedded import embedded_retriever

    with embedded_retriever(index) as url:
        yield url


@pytest.fixture
def cli(capsys):
    """Run the command line in this process."""
    from support.commands import Result

    from memsearcher.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        status = main(list(map(str, arguments)))
        return Result(status, *capsys.readouterr())

    return run
