"""Branches, and credit for memories, against plain computations. tests/learner repeats them on 2 ranks."""

import math
import random
from dataclasses import replace
from statistics import fmean, stdev

import pytest
from support.branching import CASES, QUESTIONS, learn, plain_answer_logprobs, plain_gradient_of_trees, sampled
from support.commands import ROOT
from support.learning import relative_error
from support.models import load_model

from memsearcher.agent.runner import AgentCode
from memsearcher.algorithm.advantages import information_gain, memory_credit, tree_grpo
from memsearcher.algorithm.group import Group, every_context
from memsearcher.algorithm.rewards import Reward
from memsearcher.core.trajectory import Context, Fork, Question, Reply, StopReason, Trajectory, Turn
from memsearcher.datasets.trajectories import read_rollouts, trajectory_row
from memsearcher.storage.jsonl import json_line
from memsearcher.training.config_files import load_config
from memsearcher.training.metrics import rollout_metrics
from memsearcher.training.scoring import AnswerScorer, score
from memsearcher.utils.errors import BadCall, UserCodeError, UserError
from memsearcher.utils.user_code import Function

BRIDGE_CREDIT = f"{ROOT}/examples/bridge_credit.py:bridge_credit"
bridge_credit = Function("advantage", BRIDGE_CREDIT)


def replies_of(trajectory):
    return [reply for turn in trajectory.turns for reply in turn.replies]


@pytest.mark.parametrize("protocol", [{}, {"agent": "react"}], ids=str)
def test_a_branch_shares_all_before_its_fork_and_nothing_is_done_twice(protocol):
    config, agent, rollouts = sampled(["rollout.branches=2"], **protocol)
    own_replies = own_searches = 0
    for _, group in rollouts:
        for place, one in enumerate(group):
            shared = one.fork.shared_replies if one.fork else 0
            own_replies += len(replies_of(one)) - shared
            searches = sum(len(turn.searches) for turn in one.turns)
            own_searches += searches - (shared if protocol else (shared + 1) // 2)
            if one.fork:
                trunk = replies_of(group[one.fork.trunk])
                assert replies_of(one)[:shared] == trunk[:shared]
                assert replies_of(one)[shared].prompt_tokens == trunk[shared].prompt_tokens
            else:
                assert sum(other.fork is not None and other.fork.trunk == place for other in group) == 2 * searches
    assert (own_replies, own_searches) == (len(agent.sampler.requests), len(agent.searcher.asked))
    assert len({request.seed for request in agent.sampler.requests}) == own_replies
    samples = [sample for group in score(rollouts, config) for sample in every_context(group)]
    assert sum(len(sample.context.reply_lengths()) for sample in samples) == own_replies


def test_trunks_are_the_same_with_branches_or_without_and_in_any_order():
    plain, branched = (sampled([f"rollout.branches={count}"])[2] for count in (0, 2))
    assert [(question, [one for one in group if not one.fork]) for question, group in branched] == plain
    assert sampled(["rollout.branches=2"], in_lockstep=False)[2] == branched


@pytest.mark.parametrize("case", CASES)
def test_the_gradient_is_that_of_each_reply_alone(tiny_model, case):
    groups, gradient = learn(case, tiny_model)
    assert not any(group.tied for group in groups)
    assert relative_error(gradient, plain_gradient_of_trees(tiny_model, groups)) < 1e-4


def test_memories_are_scored_as_one_at_a_time_and_unfinished_branches_are_no_failures(tiny_model, tmp_path):
    (groups, _), chat, model = learn("memory_credit", tiny_model), sampled(["seed=0"])[1].chat, load_model(tiny_model)
    for group in groups:
        for one, found in zip(group.trajectories, group.answer_logprobs, strict=True):
            assert one.is_finished == (one.fork is None)
            memories = [""]
            for turn in one.turns:
                memories.append(turn.memory or memories[-1])
            for memory, logprobs in zip(memories, found, strict=True):
                assert logprobs == pytest.approx(plain_answer_logprobs(model, chat, group.question, memory), abs=1e-4)
    trunks = [g.rewards[place] for g in groups for place, one in enumerate(g.trajectories) if not one.fork]
    assert rollout_metrics(groups)["reward"] == pytest.approx(fmean(trunks))
    rows = ({"group": 0} | trajectory_row(QUESTIONS[0], one) for one in groups[0].trajectories)
    (file := tmp_path / "step_1.jsonl").write_text("".join(map(json_line, rows)))
    assert read_rollouts(file)[0][1] == groups[0].trajectories


def test_the_memories_prompts_go_to_the_tokenizer_in_one_call(monkeypatch):
    _, agent, rollouts = sampled(["rollout.branches=2"])
    chat, calls = agent.chat, []
    texts = ["", chat.prompt("Who wrote <|im_end|>?", "<tool_call> é"), "the"]
    assert chat.encode_all(texts) == list(map(chat.encode, texts))

    encode = type(chat._tokenizer)._encode_plus

    def watched(tokenizer, text, *others, **options):
        calls.append(text)
        return encode(tokenizer, text, *others, **options)

    monkeypatch.setattr(type(chat._tokenizer), "_encode_plus", watched)
    AnswerScorer(chat, lambda samples: [[0.0]] * len(samples))(rollouts)
    (prompts,) = [call for call in calls if "Search." in str(call)]
    assert isinstance(prompts, list) and len(prompts) > len(rollouts)


def attempt(*memories, fork=None, context=1):
    """A turn for each memory, and then one that answers."""
    pair = [Reply("", True, 0, 1), Reply("", True, 1, 1)]
    turns = [Turn(Context([context + number]), pair, memory=memory) for number, memory in enumerate(memories)]
    return Trajectory([*turns, Turn(replies=pair[:1])], StopReason.ANSWERED, "", fork=fork)


def z(values):
    return [(value - fmean(values)) / stdev(values) for value in values]


def test_information_gain_has_igpo_s_values_and_counts_a_shared_turn_once():
    trajectories = [attempt("a", "b"), attempt("a", "c", fork=Fork(0, 3)), attempt("d")]
    logprobs = [[[-5], [-3, -5], [-1], [-1]], [[-5], [-3, -5], [-6], [-6]], [[-5], [-5], [-5]]]
    (a, b, c, d), (good, bad, half) = z([1, 3, -2, 0]), z([1, 0, 0.5])
    found = information_gain(Group(QUESTIONS[0], trajectories, list(map(Reward, [1, 0, 0.5]))), logprobs, gamma=0.5)
    expected = [
        [a + b / 2 + good / 4, b + good / 2, good],
        [a + c / 2 + bad / 4, c + bad / 2, bad],
        [d + half / 2, half],
    ]
    assert found == [pytest.approx(row, abs=1e-5) for row in expected]


def test_tree_grpo_adds_the_score_within_a_tree_to_that_in_the_group():
    group = Group(
        QUESTIONS[0], [attempt("a"), attempt("b", fork=Fork(0, 1)), attempt("c")], list(map(Reward, [1, 0, 1]))
    )
    assert tree_grpo(group) == pytest.approx(list(map(sum, zip([*z([1, 0]), 0], z([1, 0, 1]), strict=True))), abs=1e-5)


def test_a_good_memory_in_a_failed_trajectory_is_credited_and_no_memory_is_worst():
    siblings = [attempt("good"), attempt("wrong", fork=Fork(0, 1)), attempt(None, fork=Fork(0, 1))]
    group = Group(QUESTIONS[0], [*siblings, attempt("alone", context=7)], [Reward(0.1)] * 4)
    found = memory_credit(group, [[[-3], [score], [score]] for score in (math.log(0.8), -99, -3, 0)])
    expected = [(value - fmean([0.8, 0, -0.1])) / (stdev([0.8, 0, -0.1]) + 0.1) for value in (0.8, 0, -0.1)]
    assert [turns[0] for turns in found] == [pytest.approx((0, credit)) for credit in (*expected, 0)]
    ended = replace(siblings[1], stop_reason=StopReason.BRANCH_ENDED)
    group = Group(QUESTIONS[0], [siblings[0], ended], [Reward(1), Reward(0)])
    assert not any(any(pair) for turns in memory_credit(group, [[[-1]] * 3] * 2) for pair in turns)


def test_memories_before_from_turn_get_no_gain():
    siblings = [attempt("a", "b"), attempt("c", "d", fork=Fork(0, 1))]
    group, logprobs = Group(QUESTIONS[0], siblings, [Reward(0)] * 2), [[[-9], [0], [0], [0]], [[-9]] * 4]
    for from_turn, credited in ((1, [True, True]), (2, [False, True]), (3, [False, False])):
        turns = memory_credit(group, logprobs, from_turn=from_turn)[0]
        assert [memory > 0 for _, memory in turns[:2]] == credited


def test_the_joint_probability_does_not_rank_memories_that_are_all_wrong():
    group = Group(QUESTIONS[0], [attempt("wrong"), attempt("vague", fork=Fork(0, 1))], [Reward(0)] * 2)

    def credit(second, **options):
        logprobs = [[[-9], list(map(math.log, tokens)), [0]] for tokens in ([0.001, 0.9], second)]
        return memory_credit(group, logprobs, **options)[1][0][1]

    assert credit([0.03, 1]) > 0 == credit([0.03, 1], joint=True)
    assert credit([0.8, 0.5], joint=True) == pytest.approx(0.2 / (stdev([0, 0.4]) + 0.1))


def test_bridge_credit_pays_the_first_memory_for_the_link_and_the_second_for_the_answer():
    question = Question("a", "Where does the Tagus end?", ("Iberia", "Portugal"), ("Tagus (river)", "Lisbon (city)"))
    firsts = [
        "Next: Lisbon Port",
        "Lisbon and Oslo",
        "Tagus",
        "Portugal",
        "Answer: Lisbon",
        None,
    ]  # F1: 2/3, 1/2, and none.
    seconds = ["Answer: Lisbon", "Portugal", "Answer: Portugal"]
    siblings = [attempt("Lisbon", "Answer: Lisbon")]
    siblings += [attempt(memory, fork=Fork(0, 1)) for memory in firsts]
    siblings += [attempt("Lisbon", memory, fork=Fork(0, 3)) for memory in seconds]
    found = bridge_credit(Group(question, siblings, [Reward(1)] + [Reward(0)] * 9))
    assert [turns[0][1] for turns in found[:7]] == pytest.approx([3.2, 1.8, 0, 0, 0, 0, 0])  # The mean is 5/21.
    assert [found[place][1][1] for place in (0, 7, 8, 9)] == [0, 0, 0, 3]
    assert [action for action, _ in found[0]] == [
        16,
        16,
        0,
    ]  # Of the second memories, only a sibling's is right.
    all_wrong = [attempt("Tagus"), attempt(None, fork=Fork(0, 1))]
    assert bridge_credit(Group(question, all_wrong, [Reward(0)] * 2)) == [[(0, 0)] * 2] * 2


@pytest.mark.parametrize(
    "memory, answer, advantage", [("Answer: Oslo", "Oslo", 2), ("Answer: Oslo", "Rome", 0), ("Oslo", "Oslo", 0)]
)
def test_bridge_credit_reinforces_an_answer_that_repeats_the_memory(memory, answer, advantage):
    group = Group(QUESTIONS[0], [replace(attempt("Tagus", memory), answer=answer)], [Reward(0)])
    assert bridge_credit(group, action_advantage=2) == [[(0, 0), (0, 0), (advantage, 0)]]


def test_bridge_credit_scores_unfinished_branches_with_no_model():
    config, _, rollouts = sampled(["preset=memory_credit", f"advantage={BRIDGE_CREDIT}"])
    assert not all(one.is_finished for _, group in rollouts for one in group)
    linked = [(replace(question, supporting_titles=("Oslo",)), group) for question, group in rollouts]
    assert not all(group.tied for group in score(linked, config))


def test_a_bad_call_to_a_tool_is_shown_to_the_branches_too(monkeypatch):
    calls = []

    def refusing(query: str) -> str:
        """Refuses."""
        calls.append(query)
        raise BadCall("no")

    monkeypatch.setattr("memsearcher.agent.parsing.SEARCH_TOOL", "refusing")  # What the sampler calls.
    groups = [group for _, group in sampled(["rollout.branches=1"], code=AgentCode(tools=[refusing]))[2]]
    assert calls and {one.turns[0].searches[0].error for group in groups for one in group if one.fork} == {"no"}


def test_an_advantage_that_needs_outcomes_refuses_unfinished_branches_and_pays_no_lone_trajectory():
    with pytest.raises(UserError, match="unfinished branches"):
        score(sampled(CASES["memory_credit"])[2], load_config(["recipe=demo"]))
    assert tree_grpo(Group(QUESTIONS[0], [attempt()], [Reward(1)])) == [0]


def test_an_own_agent_that_cannot_be_retraced_is_told_so():
    async def erratic(episode):
        await episode.search(str(random.random()))
        await episode.ask()
        return episode.answer(await episode.show_results())

    with pytest.raises(UserCodeError, match=r"cannot branch\. Set rollout\.branches=0"):
        sampled(["rollout.branches=1"], code=AgentCode(erratic))


@pytest.mark.parametrize(
    "settings, told",
    [
        ("rollout.branches=1 rollout.finish_branches=false", "needs every branch's reward"),
        ("preset=memory_credit agent=react", "react has none"),
        (f"advantage={BRIDGE_CREDIT} agent=react", "react has none"),
        ("rollout.group_size=1", "group_size is 1"),
    ],
)
def test_settings_that_cannot_work_are_refused(cli, settings, told):
    assert told in cli("train", "recipe=demo", *settings.split(), "--show").refusal()
