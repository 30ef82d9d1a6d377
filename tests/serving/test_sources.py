"""Which passages an answer rests on. The passages are model-written."""

import pytest

from memsearcher import Event, Passage
from memsearcher.serving.sources import find_sources

QUESTION = "Where does the river of Kessel rise?"
KESSEL = Passage.of("Kessel is a market town. It lies on the Vane.", "Kessel")
VANE = Passage.of("The Vane is a river. It rises on Mount Orr.", "Vane")
FAIR = Passage.of("The fair of Kessel is held in May. There is no other like it.", "Kessel Fair")
BRIDGE = Passage.of("A bridge on the Vane, built in 1802.", "Vane")
SKIING = Passage.of("People ski on Mount Orr.", "Skiing")
LUTE = Passage.of("It is the lute that was played there.", "Lute")


def sources(question, answer, *searches, thought=""):
    """Each search is a query, what it found, and the memory after it, if any."""
    events = []
    for turn, (query, passages, memory) in enumerate(searches, 1):
        events += [Event(turn, "search", query, tuple(passages)), *[Event(turn, "memory", memory)] * bool(memory)]
    return list(find_sources(question, answer, [*events, Event(len(searches) + 1, "thought", f"{thought} {answer}")]))


@pytest.mark.parametrize(
    "memories",
    [
        ("Kessel lies on the Vane.", "Kessel lies on the Vane. The Vane rises on Mount Orr."),
        ("Vane", "Mount Orr"),
        (None, None),
    ],
)
def test_each_hop_gives_its_passage_and_no_other(memories):
    first = ("Kessel river", [FAIR, SKIING, KESSEL, LUTE], memories[0])
    second = ("where the vane rises", [BRIDGE, SKIING, VANE], memories[1])
    assert sources(QUESTION, "Mount Orr", first, second) == [KESSEL, VANE]


def test_searches_that_led_nowhere_give_none():
    searches = [
        ("town music", [LUTE, FAIR], "It is not there. The fair was no help."),
        ("Kessel river", [KESSEL], "It lies on the Vane."),
        ("Vane source", [VANE], "It lies on the Vane, which is from Mount Orr."),
        ("Mount Orr", [SKIING], "It lies on the Vane, which is from Mount Orr."),
    ]
    assert sources(QUESTION, "Mount Orr", *searches) == [KESSEL, VANE]


def test_one_search_may_bring_both_hops():
    assert sources(QUESTION, "Mount Orr", (QUESTION, [FAIR, VANE, SKIING, KESSEL], None)) == [KESSEL, VANE]


def test_among_passages_with_the_same_words_their_order_decides():
    def fact(year, relation, town, other):
        return Passage.of(f"In {year} the {relation} of {town} was {other}.", town)

    first, second = fact(1210, "rival", "Babel", "Kalin"), fact(1210, "ally", "Kalin", "Dofin")
    others = [fact(1210, "rival", "Kalin", "Babel"), fact(1210, "ally", "Dofin", "Kalin")]
    others += [fact(1203, "rival", "Babel", "Dofin")]
    searches = [
        ("rival of Babel in 1210", [*others, first], "Kalin"),
        ("ally of Kalin in 1210", [*others, second], "Kalin, Dofin"),
    ]
    assert sources("In 1210, what was the ally of the rival of Babel?", "Dofin", *searches) == [first, second]


def test_a_comparison_rests_on_both_sides():
    ann, bo = Passage.of("Ann was born in 1950.", "Ann"), Passage.of("Bo was born in 1960.", "Bo")
    searches = [("Ann born", [LUTE, ann], None), ("Bo born", [FAIR, bo], None)]
    assert sources("Who is older, Ann or Bo?", "Ann", *searches, thought="1950 is before 1960.") == [ann, bo]


def test_hops_are_followed_in_a_script_without_spaces():
    town, river, other = Passage.of("石城位于青河边。"), Passage.of("青河发源于白山。"), Passage.of("石城有集市。")
    searches = [("石城 河", [other, town], "青河"), ("青河 发源", [other, river], "白山")]
    assert sources("石城的河发源于哪里", "白山", *searches) == [town, river]


@pytest.mark.parametrize("answer", ["Mount Ida", "no"])
def test_an_answer_that_no_passage_gives_has_none(answer):
    assert sources(QUESTION, answer, ("Kessel", [KESSEL, FAIR], "Kessel lies on the Vane.")) == []


def test_each_part_of_a_list_has_its_source():
    question = "When is Kessel's fair? When was the bridge built?"
    searches = [("Kessel fair", [KESSEL, FAIR], "May"), ("bridge", [BRIDGE, LUTE], "May; 1802")]
    assert sources(question, "May; 1802", *searches) == [FAIR, BRIDGE]
    assert sources(question, "May; 1066", *searches) == []
