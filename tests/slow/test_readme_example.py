"""The README's `ask` example, with the real model that it names."""

import shlex

import pytest
from support.commands import ROOT
from support.manual import README, blocks, commands

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


def test_the_answer_is_right_and_has_its_source(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    (code,) = (code for kind, code in blocks(README) if kind == "bash" and "memsearcher ask" in code)
    shown = [cli(*shlex.split(line, comments=True)[1:]).ok().out for line in commands(code)][-1]
    print(shown)
    answer, _, sources = shown.partition("\nAnswer")[2].partition("\nSources:\n")
    assert "vLLM" in answer and "vLLM" in sources
