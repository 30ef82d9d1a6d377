"""A real model behind llama.cpp's server, of which only the chat route can be reached."""

import json

import pytest
from support.chat_server import chat_server
from support.commands import results_in

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

QUESTION = "What is the capital of Norway?"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with chat_server(tmp_path_factory.mktemp("llama"), context=1024, key="secret") as running:
        yield running


@pytest.fixture
def url(server, monkeypatch):
    monkeypatch.setenv("MEMSEARCHER_API_KEY", "secret")
    return server[0]


def test_a_native_call_searches_and_the_answer_has_its_source(cli, url, server, index):
    found = json.loads(
        cli("ask", QUESTION, "--model", url, "--retriever", index, "--agent", "react", "--json").ok().out
    )
    assert "Norway" in found["queries"][0] and "Oslo" in found["answer"] and found["sources"] == ["Oslo"]
    assert found["unformatted"] == (found["stop_reason"] != "answered")
    assert any(reply["choices"][0]["finish_reason"] == "tool_calls" for _, reply in server[1])


def test_the_memory_agent_is_evaluated(evaluate, url, tmp_path):
    evaluate(url, "--limit", 1, "--max-turns", 1, "--set", "max_memory_tokens=32", "--set", "max_reply_tokens=64").ok()
    result, (row,) = results_in(tmp_path / "out")
    (turn,) = row["turns"]
    assert (result["failed"], row["stop_reason"], row["prediction"]) == (0, "out_of_turns", "")
    assert "Lisbon" in turn["searches"][0]["passages"][0]["contents"] and "Lisbon" in turn["replies"][1]["text"]
    assert all(reply["prompt_tokens"] > reply["tokens"] > 0 for reply in turn["replies"])


def test_an_overflow_is_a_stop_reason_and_a_wrong_key_is_explained(cli, url, monkeypatch):
    arguments = ["--model", url, "--agent", "direct", "--json"]
    assert json.loads(cli("ask", QUESTION * 200, *arguments).ok().out)["stop_reason"] == "overflow"
    monkeypatch.setenv("MEMSEARCHER_API_KEY", "wrong")
    assert "Check the key in MEMSEARCHER_API_KEY" in cli("ask", QUESTION, *arguments).refusal()
