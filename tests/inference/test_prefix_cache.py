"""Requests that continue finished ones, in the transformers sampler."""

import asyncio
import random

import pytest
import torch
from support.models import load_model, plain_logprobs, write_model
from support.world import FixedSearcher, make_chat

from memsearcher.agent.interfaces import Request, Sampling
from memsearcher.agent.runner import Agent
from memsearcher.core.trajectory import Context
from memsearcher.inference import kv_cache, prefix_cache
from memsearcher.inference.local import EngineSettings, open_sampler
from memsearcher.training.config_files import load_config
from memsearcher.training.workers.sampling import Job, sample_groups


def counting_sampler(folder, precision="float32"):
    """A sampler, and a list with the number of tokens in each of its model's passes."""
    sampler, passes = open_sampler(EngineSettings(folder, "transformers", "cpu", precision, 512)), []
    sampler.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0].numel()))
    return sampler, passes


def contexts_from(sampler, prompts, tokens=4):
    async def run():
        requests = [
            Request(tuple(own), tokens, frozenset(), Sampling(1.0), seed, may_call=True)
            for seed, own in enumerate(prompts)
        ]
        return await asyncio.gather(*map(sampler.sample, requests))

    contexts = []
    for prompt, completion in zip(prompts, asyncio.run(run()), strict=True):
        contexts.append(Context(list(prompt), [False] * len(prompt)))
        contexts[-1].add_sampled(completion.token_ids, completion.logprobs)
    return contexts


def assert_plain(model, contexts, tolerance=2e-5):
    for context in contexts:
        assert context.logprobs == pytest.approx(plain_logprobs(model, context)[0].tolist(), abs=tolerance)


@pytest.mark.parametrize(
    ("family", "precision", "room"),
    [("llama", "float32", 2**30), ("qwen3", "float32", 50_000), ("qwen2", "bfloat16", 2**30)],
)
def test_prompts_that_go_on_from_anywhere_have_the_plain_log_probabilities(
    tmp_path, monkeypatch, family, precision, room
):
    monkeypatch.setitem(kv_cache._PREFILL_TOKENS, "cpu", 24)
    monkeypatch.setattr(prefix_cache, "MAX_BYTES", room)
    folder = write_model(tmp_path, family, num_attention_heads=4, num_key_value_heads=2)
    sampler, model, rng = counting_sampler(folder, precision)[0], load_model(folder), random.Random(0)
    known = [[7]]
    for _ in range(5):
        starts = [own[: rng.choice([len(own), rng.randint(1, len(own))])] for own in rng.choices(known, k=8)]
        prompts = [start + rng.choices(range(300), k=rng.choice([0, 1, 30])) for start in starts]
        contexts = contexts_from(sampler, prompts, rng.choice([1, 5]))
        assert_plain(model, contexts, 2e-5 if precision == "float32" else 0.06)
        known += [context.token_ids for context in contexts]
        assert sampler._finished._bytes <= room


def test_each_distinct_token_is_computed_once(tiny_model):
    sampler, passes = counting_sampler(tiny_model)
    system = list(range(30))
    first = contexts_from(sampler, [[*system, 100, 101], [*system, 200]])
    assert passes == [30 + 2 + 1, 2, 2, 2]
    passes.clear()
    contexts_from(sampler, [[*context.token_ids, 5, 6, 7] for context in first], tokens=1)
    assert passes == [2 * (1 + 3)]  # A reply's last token had not been through the model.


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 2e-5), ("bfloat16", 0.06)])
def test_new_weights_meet_neither_the_old_keys_nor_the_old_packed_weights(tmp_path, precision, tolerance):
    old, new = (write_model(tmp_path / str(seed), seed=seed) for seed in (0, 1))
    sampler = counting_sampler(old, precision)[0]
    (context,) = contexts_from(sampler, [range(30)])
    sampler.set_weights(load_model(new).state_dict())
    assert_plain(load_model(new), contexts_from(sampler, [context.token_ids]), tolerance)


def test_a_rollout_neither_uses_nor_leaves_cached_keys(tiny_model):
    """So a resumed run, which skips a validation, has the same last bits."""
    sampler, passes = counting_sampler(tiny_model)
    config = load_config(["recipe=demo", "rollout.group_size=2"])
    agent = Agent(make_chat(system="Search.", max_reply_tokens=2, max_turns=1), sampler, FixedSearcher())
    prompt = agent.chat.encode(agent.chat.prompt("Who?", ""))
    contexts_from(sampler, [prompt], tokens=1)
    asyncio.run(sample_groups(agent, [Job("Who?", "0", "0/0")], config.rollout, in_lockstep=True))
    contexts_from(sampler, [prompt], tokens=1)
    assert [tokens for tokens in passes if tokens > 2] == [len(prompt)] * 3


def test_the_oldest_sequences_make_room(monkeypatch):
    monkeypatch.setattr(prefix_cache, "MAX_BYTES", 2 * 3 * 4)
    cache = prefix_cache.PrefixCache()
    for first in (2, 1, 3):
        cache.add((first, 0, 0), torch.full((1, 1, 1, 3, 1), float(first)))
    assert [cache.find((first, 0, 9)).flatten().tolist() for first in (1, 2, 3)] == [[1, 1], [], [3, 3]]


def test_keys_that_depend_on_the_context_s_length_are_not_shared(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    assert kv_cache.choose_cache(load_model(write_model(tmp_path, "llama", rope_parameters=rope))) is kv_cache.RowCache
