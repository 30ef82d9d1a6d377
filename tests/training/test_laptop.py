"""The parts of recipe=laptop: its data, its retriever and its teacher. The rows here are model-written."""

import asyncio
from dataclasses import replace

import pytest
from support.commands import read_jsonl, write_jsonl
from support.world import make_chat

from memsearcher.agent.trajectory import Passage, Question
from memsearcher.datasets import two_wiki
from memsearcher.datasets.corpus import read_corpus
from memsearcher.datasets.questions import read_questions
from memsearcher.retrieval.build import build_index
from memsearcher.retrieval.index import Index
from memsearcher.training.checks.preflight import _read_data
from memsearcher.training.config_files import load_config
from memsearcher.training.generated_inputs import generate_inputs
from memsearcher.training.sft.demonstrations import demonstrate
from memsearcher.training.sft.teachers import _dates_and_names, bridge_teacher
from memsearcher.utils.errors import UserError

ARTICLES = {
    "Tagus (river)": "The Tagus ends at Lisbon Port.",
    "Lisbon Port": "It is a harbour of Portugal, with a customs house that was rebuilt after 1 November 1755.",
    "Oslo": "Oslo is a capital.",
}


def flashrag_row(number, text, *titles):
    context = {"title": list(ARTICLES), "content": [text.split(" ", 1) for text in ARTICLES.values()]}
    metadata = {"type": "compositional", "supporting_facts": {"title": titles}, "context": context}
    return {"id": f"dev_{number}", "question": text, "golden_answers": ["Portugal"], "metadata": metadata}


def test_without_a_folder_the_data_is_built_from_the_benchmark_and_only_bridges_are_kept(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(two_wiki, "_TEST", 2)
    rows = [
        flashrag_row(0, "In which country does the Tagus end?", "Tagus (river)", "Lisbon Port"),
        flashrag_row(1, "Is the Tagus older than Lisbon Port?", "Tagus (river)", "Lisbon Port"),
        flashrag_row(2, "Where is the harbour of Oslo?", "Oslo", "Lisbon Port"),
        flashrag_row(3, "Where is the fjord of Oslo?", "Oslo", "Oslofjord"),
    ]
    (tmp_path / "data/2wikimultihopqa").mkdir(parents=True)
    write_jsonl(tmp_path / "data/2wikimultihopqa/test.jsonl", rows)
    generate_inputs(config := load_config(["recipe=laptop"]))
    training, (held_out,) = _read_data(config)
    assert ([q.id for q in training], [q.id for q in held_out]) == (["dev_3"], ["dev_0"])
    assert {passage.title: passage.text for passage in read_corpus(config.retriever.corpus)} == ARTICLES
    assert "context" not in read_jsonl(tmp_path / "data/2wiki/test.jsonl")[0]["metadata"]

    write_jsonl(tmp_path / "other.jsonl", rows[1:2])
    with pytest.raises(UserError, match="no bridge question"):
        _read_data(load_config(["recipe=laptop", "data.test=other.jsonl"]))
    generate_inputs(load_config(["recipe=laptop", "data.dir=mistyped"]))
    assert not (tmp_path / "mistyped").exists()


def test_flashrag_s_own_rows_give_their_supporting_paragraphs(shared):
    for question in read_questions(shared / "data/native/flashrag_2wikimultihopqa_dev.jsonl"):
        assert set(question.supporting_titles) < dict(two_wiki._paragraphs(question)).keys()


def test_a_name_finds_its_own_article_and_the_teacher_never_sees_the_answer(tmp_path, cli):
    articles = ARTICLES | {"Ferry": "Lisbon Port to Lisbon Port."}
    corpus = write_jsonl(tmp_path / "corpus.jsonl", (vars(Passage.of(text, title)) for title, text in articles.items()))
    for encoder in ("bm25", "bm25-titles"):
        build_index(corpus, tmp_path / encoder, encoder)
    write_jsonl(corpus, [*read_jsonl(corpus), vars(Passage.of("A city.", "Bern"))])
    cli("index", "update", tmp_path / "bm25-titles").ok()
    plain, index = (Index(tmp_path / encoder) for encoder in ("bm25", "bm25-titles"))
    assert [own.search(["Lisbon Port"], 1)[0][0][0].title for own in (plain, index)] == ["Ferry", "Lisbon Port"]

    class Searcher:
        async def search(self, query, top_n):
            return [passage for passage, _ in index.search([query], top_n)[0]]

    question = Question("a", "In which country does the tagus end?", (), ("Lisbon Port", "Tagus (river)"))
    chat = make_chat("laptop", max_reply_tokens=200, max_response_tokens=999, max_memory_tokens=99)
    shown = asyncio.run(demonstrate(bridge_teacher, [question] * 9, 9, chat, Searcher(), seed=0))
    assert {one.turns[1].memory for one in shown} == {"Answer: Portugal", "Answer: 1 November 1755"}
    assert f"Old memory: Lisbon Port\n{question.text}<|im_end|>" in chat.decode(shown[0].contexts[1].token_ids)
    assert [turn.searches[0].query for turn in shown[0].turns[:2]] == ["tagus", "Lisbon Port"]
    unlinked = replace(question, supporting_titles=("Tagus (river)", "Oslo"))
    assert not asyncio.run(demonstrate(bridge_teacher, [unlinked], 1, chat, Searcher(), seed=0))


@pytest.mark.parametrize(
    "text, found",
    [
        ("She married Anne Pelson. He left in 1722 for St. Ives.", ["Anne Pelson", "St. Ives"]),
        ("A son of John F. Kent, 2nd Earl of Ely.", ["John F. Kent", "John F. Kent, 2nd Earl of Ely", "Earl of Ely"]),
        ("Born May 4, 1911 in Rome, he died on 9 June 1980 in Rome.", ["May 4, 1911", "Rome", "9 June 1980"]),
    ],
)
def test_the_teacher_chooses_among_whole_names_and_dates(text, found):
    assert _dates_and_names(text) == found
