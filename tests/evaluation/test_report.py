"""The report of evaluations, in a real browser. test_training_run.py opens that of a run."""

import json
import shutil

import pytest
from playwright.sync_api import expect
from support.browser import HOSTILE, opened
from support.commands import read_jsonl, write_jsonl
from support.model_server import ModelServer

from memsearcher.agent.parsing import format_call
from memsearcher.retrieval.build import build_index


def forgetful(prompt):
    if "<tool_response>" in prompt:
        return "<memory>kept new</memory>" if "kept Oslo" in prompt else f"<memory>kept Oslo {HOSTILE}</memory>"
    return "</think>\\boxed{Bergen}" if "kept new" in prompt else f"{HOSTILE}</think>{format_call('Norway')}"


@pytest.fixture
def out(evaluate, tmp_path):
    corpus = write_jsonl(tmp_path / "corpus.jsonl", [{"title": HOSTILE, "text": f"Norway has fjords. {HOSTILE}"}])
    build_index(corpus, tmp_path / "index")
    rows = [{"question": HOSTILE, "answer": "Oslo"}, {"question": "Which city is rainy?", "answer": "Bergen"}]
    data, out = write_jsonl(tmp_path / "<a href=x>\x1b[2J.jsonl", rows), tmp_path / "<img src=x>"
    with ModelServer(forgetful).running() as server:
        result = evaluate(server.url, "--data", data, "--retriever", tmp_path / "index", "--out", out).ok()
    assert "\x1b" not in result.out + result.err
    return out


@pytest.mark.parametrize("width", [1200, 375])
def test_an_evaluation_writes_a_page_on_which_a_forgotten_answer_is_found(out, width):
    with opened((out / "report.html").as_uri(), width) as page:
        expect(page.locator("main[data-ready] table")).to_contain_text("50.0 [0.0, 100.0]")
        expect(page.locator(".chart .legend")).to_have_text("written, then forgotten")
        expect(page.locator(".chart .ytick").first).to_contain_text("<a href=x>")
        for wanted, count in (("FJORDS", 2), ("rainy", 1), ("absent", 0), ("", 2)):
            page.get_by_label("Search").fill(wanted)
            expect(page.locator(".trajectory")).to_have_count(count)
        page.get_by_label("outcome").select_option("forgotten")
        page.locator(".trajectory > summary").click()
        assert HOSTILE in page.locator(".trajectory > summary").text_content()
        expect(page.locator(".search").first).to_contain_text("Norway has fjords")
        second = page.locator(".memory").nth(1)
        assert [second.locator(tag).text_content().strip() for tag in ("del", "ins")] == [f"Oslo {HOSTILE}", "new"]


def test_folders_are_compared_and_a_sample_is_called_one(out, tmp_path, cli, monkeypatch):
    other = shutil.copytree(out, tmp_path / "other")
    rows = read_jsonl(file := next(other.glob("*/predictions.jsonl")))
    write_jsonl(file, [row | {"prediction": row["golden_answers"][0]} for row in rows])
    monkeypatch.setattr("memsearcher.evaluation.report.write.MAX_TRAJECTORIES", 2)
    cli("report", out, other, "--output", tmp_path / "both.html").ok()
    with opened((tmp_path / "both.html").as_uri()) as page:
        expect(page.locator("main[data-ready] table").nth(1)).to_contain_text("50.0 [0.0, 100.0]")
        expect(page.get_by_text("a random sample: 2 of 4")).to_be_visible()
        expect(page.locator(".chart .legend").nth(1)).to_have_text("<img src=x>other")


def test_what_is_no_result_is_refused(out, tmp_path, cli):
    assert "holds no results" in cli("report", tmp_path).refusal()
    assert "ends in .html" in cli("report", out, "--output", out / "summary.json").refusal()
    (out / "summary.json").write_text(json.dumps({"format_version": 1}))
    assert "not as they were saved" in cli("report", out).refusal()
    (out / "summary.json").unlink()
    assert "has not ended" in cli("report", out).refusal()
