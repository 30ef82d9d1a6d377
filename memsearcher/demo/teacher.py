"""The teacher of the demo's warm start."""

import random

from memsearcher.agent.scripted import Script, answer, remember, search
from memsearcher.agent.trajectory import Question
from memsearcher.demo import world

QUERY = "{relation} of {town} in {year}"
SEPARATOR = ", "


def demo_teacher(question: Question, rng: random.Random) -> Script:
    """Knows the format and what to search for, but not which passage matters, so it notes a random one's town.

    It never sees the golden answer. Choosing what to remember is left for GRPO to teach.
    """
    if not (parsed := world.read_question(question.text)):
        return
    year, town, relations = parsed
    trail = []
    for relation in relations:
        passages = yield search(QUERY.format(relation=relation, town=town, year=year))
        if not passages or not (fact := world.read_fact(rng.choice(passages).text)):
            return
        trail.append(town := fact["other"])
        yield remember(SEPARATOR.join(trail))
    yield answer(town)
