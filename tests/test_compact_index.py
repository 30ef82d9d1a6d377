"""Compact codes and GPU shards, against exact search."""

import json
import shutil

import faiss
import numpy as np
import pytest
from support.model_server import ModelServer
from support.retrieval import write_encoder, write_nonsense

from memsearcher.errors import UserError
from memsearcher.retrieval import compact, gpu, vectors
from memsearcher.retrieval.build import build_index
from memsearcher.retrieval.index import Index, SearchOptions
from memsearcher.retrieval.vectors import FlatVectors


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    root = tmp_path_factory.mktemp("dense")
    build_index(write_nonsense(root / "c.jsonl", 2000), root / "index", str(write_encoder(root / "encoder")))
    return root / "index"


@pytest.fixture
def folder(built, tmp_path, monkeypatch):
    monkeypatch.setattr(vectors, "CHUNK_ROWS", 300)
    return shutil.copytree(built, tmp_path / "index")


def test_compact_search_gives_the_exact_passages_and_scores(folder, cli):
    told = json.loads(cli("index", "compress", folder, "--json").ok().out)
    assert told["recall_at_5"] > 0.99 and told["queries"] == 1000
    indexes = Index(folder), Index(folder, SearchOptions(exact=True))
    assert [index.description["kind"] for index in indexes] == ["compact", "flat"]
    for found, exact in zip(*(index.search(["abcd", "where is it"], 5) for index in indexes), strict=True):
        assert list(dict(found)) == list(dict(exact)) and dict(found) == pytest.approx(dict(exact), abs=1e-5)


def test_the_printed_recall_is_that_of_the_served_index(folder, cli, tmp_path):
    queries = [f"query {number} {'xyz' * (number % 5)}".strip() for number in range(50)]
    (tmp_path / "q.csv").write_text("\n".join(["question", *queries]))
    told = cli("index", "compress", folder, "--probes", 1, "--questions", tmp_path / "q.csv", "--json").ok().out
    found, exact = (Index(folder, SearchOptions(exact=own)).search(queries, 5) for own in (False, True))
    shared = sum(len(dict(a).keys() & dict(b).keys()) for a, b in zip(found, exact, strict=True))
    assert json.loads(told)["recall_at_5"] == pytest.approx(shared / 250) and shared < 245
    (few,) = Index(folder).search(["abcd"], 1000)  # One list holds fewer, and nothing pads the rest.
    assert 0 < len(few) == len(dict(few)) < 1000


def test_an_interrupted_compression_changes_nothing_and_resumes(folder, built, tmp_path, cli, monkeypatch):
    def read(self, start, stop):
        if start == stop_at:
            raise KeyboardInterrupt
        starts.append(start)
        return plain_read(self, start, stop)

    plain_read, starts, stop_at = FlatVectors.read, [], 900
    monkeypatch.setattr(FlatVectors, "read", read)
    monkeypatch.setattr(compact, "_SAVE_SECONDS", 0)
    assert cli("index", "compress", folder).status == 130
    assert Index(folder).description["kind"] == "flat" and not (folder / compact.CODES).exists()
    starts, stop_at = [], None
    cli("index", "compress", folder).ok()
    assert starts[0] == 900
    cli("index", "compress", whole := shutil.copytree(built, tmp_path / "whole")).ok()
    assert (folder / compact.CODES).read_bytes() == (whole / compact.CODES).read_bytes()


def test_results_record_the_index_and_are_not_mixed(folder, cli, evaluate, tmp_path):
    with ModelServer(lambda _: r"\boxed{Oslo}").running() as server:
        cli("index", "compress", folder).ok()
        evaluate(server.url, "--retriever", folder).ok()
        cli("index", "compress", folder, "--probes", 2).ok()
        assert "retriever.compact.probes was 51, not 2" in evaluate(server.url, "--retriever", folder).refusal()
    assert json.loads((tmp_path / "out/summary.json").read_text())["settings"]["retriever"]["kind"] == "compact"


def test_an_index_larger_than_memory_is_refused_with_the_way_out(folder, cli, monkeypatch):
    monkeypatch.setattr("memsearcher.retrieval.checks.memory_bytes", lambda: 100_000)
    assert f"index compress {folder}" in cli("index", "serve", folder, "--port", 0).refusal()
    cli("index", "compress", folder).ok()
    assert len(Index(folder).search(["abcd"], 3)[0]) == 3


def test_what_cannot_be_compressed_or_read_is_named(folder, index, cli):
    assert "BM25" in cli("index", "compress", index).refusal()
    cli("index", "compress", folder).ok()
    for name, told in ((compact.CODES, "missing or damaged"), (vectors.VECTORS, "its header promises")):
        (folder / name).write_bytes((folder / name).read_bytes()[:5000])
        assert told in cli("index", "serve", folder, "--port", 0).refusal()


def test_the_rule_at_wikipedia_s_size():
    assert vars(compact.choose_settings(21_015_324, 768)) == {
        "factory": "RR768,IVF9168,PQ256x4fs",
        "probes": 384,
        "candidates": 200,
    }


def test_shards_give_the_whole_index_s_results(folder, monkeypatch):
    """With CPU pieces in place of the GPUs'. This does not show that they run."""
    monkeypatch.setattr(gpu, "_PIECE_ROWS", 300)
    stored, cards = FlatVectors(folder / vectors.VECTORS), []
    sharded = gpu.shard(stored, [4, 5, 7], lambda card: cards.append(card) or faiss.IndexFlatIP(stored.dim))
    queries = np.random.default_rng(0).standard_normal((20, stored.dim), dtype=np.float32)
    expected = np.argsort(-(queries @ stored.read(0, 2000).T))[:, :5]
    assert cards == [4, 4, 4, 5, 5, 5, 7, 7, 7]
    assert (sharded.search(queries, 5)[1] == expected).all() and (stored.search(queries, 5)[1] == expected).all()


def test_gpus_that_are_absent_or_too_small_are_refused(folder, cli):
    assert "faiss-gpu" in cli("index", "serve", folder, "--port", 0, "--gpus", 99).refusal()
    stored = FlatVectors(folder / vectors.VECTORS)
    stored.num_bytes = 64_559_075_373
    gpu.check_room(stored, {0: 24e9, 1: 24e9})
    with pytest.raises(UserError, match=r"37\.3 GB on each of 1 GPUs"):
        gpu.check_room(stored, {0: 24e9})
