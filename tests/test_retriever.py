import asyncio
import gzip
import json
import shutil
import urllib.error
import urllib.request

import aiohttp
import faiss
import numpy as np
import pytest
import torch
from aiohttp import web
from support.commands import free_port, write_jsonl
from support.models import make_tokenizer
from support.servers import scripted_server
from support.world import PASSAGES, QUESTIONS, write_corpus
from transformers import BertConfig, BertModel

from memsearcher.errors import ServiceError
from memsearcher.retrieval.client import SearchClient
from memsearcher.retrieval.embedded import embedded_retriever
from memsearcher.retrieval.encoder import Encoder, EncoderSettings
from memsearcher.retrieval.index import Index
from memsearcher.service import Patience


def post(url, body):
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    try:
        return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))
    except urllib.error.HTTPError as error:
        return error.code


def search(url, query="Oslo", attempts=6):
    async def run():
        async with SearchClient(url, Patience(attempts=attempts, first_wait=0.001)) as client:
            return await client.search(query, 1)

    return asyncio.run(run())


def write_encoder(folder, seed=0, width=32):
    torch.manual_seed(seed)
    tokenizer = make_tokenizer()
    tokenizer.pad_token = "<|endoftext|>"
    tokenizer.save_pretrained(folder)
    shape = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32, "initializer_range": 0.5}
    BertModel(BertConfig(vocab_size=len(tokenizer), hidden_size=width, **shape)).save_pretrained(folder)
    return folder


def test_routes_give_the_authors_shapes(retriever_url):
    oslo, tagus = vars(PASSAGES[2]), vars(PASSAGES[1])
    assert post(f"{retriever_url}/search", {"query": "Norway"}) == [oslo]
    assert post(f"{retriever_url}/search", {"query": "Tagus river", "top_n": "1"}) == [tagus]
    passages, scores = post(f"{retriever_url}/search", {"query": "Tagus river", "top_n": 10**9, "return_score": True})
    assert passages == [tagus, vars(PASSAGES[0])] and scores[0] > scores[1] > 0
    assert post(f"{retriever_url}/batch_search", {"query": ["Norway", "Spain", "the"]}) == [[oslo], [tagus], []]
    lists, scores = post(f"{retriever_url}/batch_search", {"query": ["Norway", "Spain"], "return_score": True})
    assert lists == [[oslo], [tagus]] and list(map(len, scores)) == [1, 1]


@pytest.mark.parametrize(
    ("body", "status"),
    [({"query": " "}, 400), ({"query": 3}, 422), ({"query": "x", "top_n": 0}, 422), ({"top_n": float("nan")}, 422)],
)
def test_bad_requests_are_refused(retriever_url, body, status):
    assert post(f"{retriever_url}/search", body) == status


def test_many_queries_at_once_give_the_serial_results(retriever_url):
    async def run():
        async with SearchClient(retriever_url + "/search") as client, aiohttp.ClientSession() as session:
            found = asyncio.gather(*(client.search(q, 1) for q in ["Portugal", "Spain", "Norway", "Zürich"] * 64))
            async with session.get(f"{retriever_url}/health") as health:
                assert (await health.json())["status"] == "healthy"
            return await found

    assert asyncio.run(run()) == [[passage] for passage in PASSAGES] * 64


@pytest.mark.parametrize("fault", [{"status": 500}, {"text": ""}, {"text": "<html>"}, {"text": '{"error": 1}'}])
def test_faults_are_retried_and_then_named(fault):
    async def handler(request):
        seen.append(request.path)
        return web.json_response([vars(PASSAGES[2])]) if len(seen) == 3 else web.Response(**fault)

    seen = []
    with scripted_server(handler) as url:
        assert search(url) == [PASSAGES[2]]
        with pytest.raises(ServiceError, match=f"{url}.*status {fault.get('status', 200)}"):
            search(url)


def test_proxy_variables_are_ignored(retriever_url, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")
    assert search(retriever_url) == [PASSAGES[2]]


def test_an_embedded_retriever_stops_with_its_block(index):
    with embedded_retriever(index) as url:
        assert search(url) == [PASSAGES[2]]
    with pytest.raises(ServiceError):
        search(url, attempts=1)


def test_dense_search_is_prefixed_mean_pooled_and_normalised(tmp_path, cli):
    folder = write_encoder(tmp_path / "encoder")
    cli("index", "build", write_corpus(tmp_path / "c.jsonl"), "--out", tmp_path / "index", "--encoder", folder).ok()
    model, tokenizer = BertModel.from_pretrained(folder), make_tokenizer()

    def embed(text):
        mean = model(torch.tensor([tokenizer.encode(text)])).last_hidden_state[0].mean(0).detach()
        return mean / mean.norm()

    expected = {passage: float(embed("query: Oslo") @ embed(f"passage: {passage.contents}")) for passage in PASSAGES}
    (hits,) = Index(tmp_path / "index").search(["Oslo"], 100)
    assert dict(hits) == pytest.approx(expected, abs=1e-5)
    assert [passage for passage, _ in hits] == sorted(expected, key=expected.get, reverse=True)


@pytest.mark.parametrize(
    ("rows", "encoder", "told"),
    [(4, {}, None), (3, {}, "has 3 rows, but"), (4, {"width": 16}, "32 dimensions, but"), (4, {"seed": 1}, "Row 0 of")],
)
def test_ready_made_vectors_must_be_this_encoder_s_over_this_corpus(tmp_path, cli, rows, encoder, told):
    flat = faiss.IndexFlatIP(32)
    maker = Encoder(EncoderSettings(str(write_encoder(tmp_path / "maker"))))
    flat.add(maker.passages([passage.contents for passage in PASSAGES[:rows]]))
    faiss.write_index(flat, str(tmp_path / "flat.index"))
    options = ["--encoder", write_encoder(tmp_path / "given", **encoder), "--vectors", tmp_path / "flat.index"]
    result = cli("index", "build", write_corpus(tmp_path / "c.jsonl"), "--out", tmp_path / "index", *options)
    assert (told in result.refusal()) if told else result.ok()
    assert (tmp_path / "index").exists() is (told is None)


def test_the_real_encoder_reproduces_the_ready_made_e5_index(shared):
    with (shared / "data/corpus.jsonl").open() as file:
        texts = [json.loads(next(file))["contents"] for _ in range(8)]
    stored = faiss.read_index(str(shared / "data/e5_Flat.index")).reconstruct_n(0, 8)
    np.testing.assert_allclose(Encoder(EncoderSettings("intfloat/e5-small-v2")).passages(texts), stored, atol=1e-4)


def test_a_corpus_may_be_compressed_and_have_titles_apart(tmp_path, cli):
    rows = ({"_id": int(p.id), "Title": p.title, "Text": p.text} for p in PASSAGES)
    (tmp_path / "corpus").write_bytes(gzip.compress(write_jsonl(tmp_path / "plain", rows).read_bytes()))
    cli("index", "build", tmp_path / "corpus", "--out", tmp_path / "index").ok()
    assert Index(tmp_path / "index").search(["Zürich"], 1)[0][0][0] == PASSAGES[3]


def test_a_bad_corpus_is_refused_and_leaves_nothing(tmp_path, cli):
    corpus = write_corpus(tmp_path / "corpus.jsonl")
    corpus.write_text(corpus.read_text() + '{"id": "4", "contents": "cut\n')
    assert "line 5" in cli("index", "build", corpus, "--out", tmp_path / "out").refusal()
    assert "question file" in cli("index", "build", write_jsonl(corpus, QUESTIONS), "--out", tmp_path / "out").refusal()
    assert list(tmp_path.iterdir()) == [corpus]


def test_an_index_is_neither_overwritten_nor_served_once_changed(tmp_path, index, cli):
    copy = shutil.copytree(index, tmp_path / "index")
    assert "already exists" in cli("index", "build", index.parent / "corpus.jsonl", "--out", copy).refusal()
    write_jsonl(copy / "passages.jsonl", map(vars, PASSAGES[1:]))
    assert "has changed" in cli("index", "serve", copy, "--port", free_port()).refusal()
