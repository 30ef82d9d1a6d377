import asyncio
import random
from collections import Counter

from support.world import PASSAGES, FixedSearcher, make_chat

from memsearcher.agent.trajectory import Passage, Question
from memsearcher.datasets.corpus import read_corpus
from memsearcher.datasets.questions import read_questions
from memsearcher.demo import first_world as demo_world
from memsearcher.demo.teacher import demo_teacher
from memsearcher.training.batches import batch_from
from memsearcher.training.sft.demonstrations import demonstrate
from memsearcher.training.sft.teachers import evidence_teacher


def test_the_first_demo_s_held_out_questions_rest_on_facts_that_training_never_asks_for(tmp_path):
    demo_world.write_world(tmp_path, seed=0)
    facts = [demo_world._match(demo_world.FACT, passage.text) for passage in read_corpus(tmp_path / "corpus.jsonl")]
    facts = {(fact["year"], fact["relation"], fact["town"]): fact["other"] for fact in facts}
    used = {"train": set(), "held_out": set()}
    for split, keys in used.items():
        for question in read_questions(tmp_path / f"{split}.jsonl"):
            year, town, relations = demo_world.read_question(question.text)
            for relation in relations:
                keys.add((year, relation, town))
                town = facts[year, relation, town]
            assert question.golden_answers == (town,)
    assert used["held_out"] and used["train"].isdisjoint(used["held_out"])


def test_the_first_demo_s_teacher_is_ignorant_but_not_wrong_on_purpose():
    towns = ["Babel", "Dodor", "Fefin"]
    passages = [
        Passage("0", "T\n" + demo_world.FACT.format(year=1200, relation="ally", town="T", other=t)) for t in towns
    ]
    question = Question("q", demo_world.ONE_HOP.format(year=1200, first="ally", town="T"), ("Babel",))
    answers = Counter()
    for seed in range(900):
        script = demo_teacher(question, random.Random(seed))
        next(script), script.send(passages)
        answers[next(script).rpartition("{")[2][:-1]] += 1
    assert answers.keys() == set(towns) and all(250 < count < 350 for count in answers.values())


def test_the_evidence_teacher_follows_the_articles_and_drops_what_it_cannot_support():
    class ByTitle(FixedSearcher):
        async def search(self, query, top_n):
            return [passage for passage in PASSAGES if passage.title in query]

    questions = [
        Question("0", "Where does the river of Lisbon rise?", ("Spain",), ("Lisbon", "Tagus")),
        Question("1", "Who founded Oslo?", ("Harald",), ("Oslo",)),
    ]
    (trajectory,) = asyncio.run(demonstrate(evidence_teacher, questions, 5, make_chat(), ByTitle(), seed=0))
    assert [search.query for turn in trajectory.turns for search in turn.searches] == [questions[0].text, "Tagus"]
    assert trajectory.turns[1].memory == "Lisbon: It lies on the Tagus. Tagus: Its source is in Spain."
    assert trajectory.answer == "Spain"


def test_each_epoch_holds_every_question_once_in_a_new_order():
    seen = [item for step in range(1, 11) for item in batch_from(range(20), (step - 1) * 4, 4, seed=0)]
    assert sorted(seen[:20]) == sorted(seen[20:]) == list(range(20)) and seen[:20] != seen[20:]
