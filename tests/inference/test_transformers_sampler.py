import asyncio
from collections import Counter

import pytest
import torch
from support.models import load_model, plain_logprobs, write_model

from memsearcher.agent.interfaces import GREEDY, Request, Sampling
from memsearcher.core.trajectory import Context
from memsearcher.inference import kv_cache, transformers
from memsearcher.inference.local import EngineSettings, open_sampler

PROMPTS = [(5,), (7, 8, 9, 10, 11, 12), (7, 8, 9, 10, 11, 12), tuple(range(40))]


def sample(model, requests, weights=None, precision="float32"):
    async def run():
        sampler = open_sampler(EngineSettings(model, "transformers", "cpu", precision, 512))
        if weights:
            await sampler.load_weights(weights)
        return await asyncio.gather(*map(sampler.sample, requests))

    return asyncio.run(run())


def test_a_batch_decodes_as_generate_does_one_prompt_at_a_time(tiny_model):
    requests = [Request(prompt, 5 + row, frozenset(), GREEDY, 0) for row, prompt in enumerate(PROMPTS)]
    model = load_model(tiny_model)
    for request, completion in zip(requests, sample(tiny_model, requests), strict=True):
        output = model.generate(torch.tensor([request.prompt_ids]), max_new_tokens=request.max_tokens, do_sample=False)
        assert completion.token_ids == output[0, len(request.prompt_ids) :].tolist()


@pytest.mark.parametrize(
    ("family", "changes", "cache", "precision"),
    [
        ("llama", {}, kv_cache.SharedPrefixCache, "float32"),
        ("qwen2", {}, kv_cache.SharedPrefixCache, "bfloat16"),
        ("qwen3", {}, kv_cache.SharedPrefixCache, "float32"),
        (
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
            kv_cache.RowCache,
            "float32",
        ),
        ("mistral", {}, kv_cache.RowCache, "float32"),
        ("mamba", {}, kv_cache.RowCache, "float32"),
        ("mamba2", {"num_heads": 4, "n_groups": 1, "chunk_size": 16}, kv_cache.RowCache, "float32"),
    ],
)
def test_rows_that_fork_and_end_have_the_plain_log_probabilities(
    tmp_path, monkeypatch, family, changes, cache, precision
):
    monkeypatch.setitem(kv_cache._PREFILL_TOKENS, "cpu", 16)  # Some prompts take several passes.
    folder = write_model(tmp_path, family, num_attention_heads=4, num_key_value_heads=2, **changes)
    prompts = [PROMPTS[3], *PROMPTS, (9, 8, 7), (3, 4), *[PROMPTS[1]] * 4]
    requests = [
        Request(prompt, 3 + seed, frozenset(), Sampling(1.0, top_k=2), seed) for seed, prompt in enumerate(prompts)
    ]
    assert kv_cache.choose_cache(load_model(folder)) is cache
    model = load_model(folder)
    for request, completion in zip(requests, sample(folder, requests, precision=precision), strict=True):
        context = Context()
        context.add_input(list(request.prompt_ids))
        context.add_sampled(completion.token_ids, completion.logprobs)
        plain = plain_logprobs(model, context)[0].tolist()
        assert completion.logprobs == pytest.approx(plain, abs=1e-5 if precision == "float32" else 0.05)


def test_a_seeded_sample_does_not_depend_on_its_batch_and_ends_on_a_stop_token(tiny_model):
    stops = frozenset(range(30))
    requests = [Request(prompt, 200, stops, Sampling(1.0), seed) for seed, prompt in enumerate(PROMPTS)]
    together = [completion.token_ids for completion in sample(tiny_model, requests)]
    assert together == [sample(tiny_model, [request])[0].token_ids for request in requests]
    assert together[1] != together[2]
    assert all(tokens[-1] in stops and stops.isdisjoint(tokens[:-1]) for tokens in together)


@pytest.mark.parametrize("sampling", [Sampling(0.2), Sampling(0.5, top_k=3), Sampling(0.3, top_p=0.5)])
def test_samples_follow_the_cut_distribution(tiny_model, sampling):
    drawn = sample(tiny_model, [Request(PROMPTS[1], 1, frozenset(), sampling, seed) for seed in range(3000)])
    logits = load_model(tiny_model)(torch.tensor([PROMPTS[1]])).logits[0, -1].detach()
    shares, tokens = (logits / sampling.temperature).softmax(-1).sort(descending=True)
    kept = sampling.top_k or int((shares.cumsum(0) < sampling.top_p).sum()) + 1
    expected = dict(zip(tokens[:kept].tolist(), (shares[:kept] / shares[:kept].sum()).tolist(), strict=True))
    counts = Counter(completion.token_ids[0] for completion in drawn)
    assert counts.keys() <= expected.keys()
    assert {token: counts[token] / 3000 for token in expected} == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("tied", [True, False])
def test_new_weights_replace_the_old_in_place(tmp_path, tied):
    old, new = (write_model(tmp_path / str(seed), tied=tied, seed=seed) for seed in (0, 1))
    (completion,) = sample(old, [Request(PROMPTS[1], 8, frozenset(), Sampling(1.0), 0)], weights=new)
    context = Context([*PROMPTS[1], *completion.token_ids], [False] * 6 + [True] * 8)
    assert completion.logprobs == pytest.approx(plain_logprobs(load_model(new), context)[0].tolist(), abs=1e-5)


@pytest.mark.parametrize("family, batches", [("llama", [[2, 16]]), ("mistral", [[1, 4]] * 4)])
def test_siblings_count_their_prompt_once_where_the_cache_keeps_it_once(tmp_path, monkeypatch, family, batches):
    monkeypatch.setattr(transformers, "_BATCH_TOKENS", 4 * (40 + 2))
    decode, seen = transformers._decode, []

    def counted(prefill, requests, *others):
        seen.append([len({request.prompt_ids for request in requests}), len(requests)])
        decode(prefill, requests, *others)

    monkeypatch.setattr(transformers, "_decode", counted)
    requests = [Request((seed // 8,) * 40, 2, frozenset(), Sampling(1.0), seed) for seed in range(16)]
    sample(write_model(tmp_path, family), requests)
    assert seen == batches


def test_prefill_gives_the_head_states_that_one_product_can_take(tiny_model):
    model, strides = load_model(tiny_model), []
    model.lm_head.register_forward_pre_hook(lambda _, inputs: strides.append(inputs[0].stride(0)))
    kv_cache.RowCache(model, PROMPTS, None)
    assert strides == [model.config.hidden_size]
