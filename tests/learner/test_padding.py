"""Padded batches, for the models that cannot be packed. test_any_model.py has each family's gradient."""

import random

import pytest
import torch
from support.learning import LOSS, learner_gradient, make_learner, make_sample, plain_gradient, relative_error
from support.models import write_family, write_model

from memsearcher.learner import probes
from memsearcher.learner.packing import MiniBatch, largest_padded_batch, pack_mini_batch

CPU = torch.device("cpu")


def watch_shapes(learner):
    shapes = []
    learner.policy.causal.get_input_embeddings().register_forward_pre_hook(lambda _, ids: shapes.append(ids[0].shape))
    return shapes


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma3_text"])
def test_several_updates_in_padded_batches_equal_those_of_one_context_a_pass(tmp_path, monkeypatch, family):
    model = write_family(tmp_path, family)
    groups = [[make_sample(60 + n, n - 2.0, seed) for n in range(5)] for seed in range(2)]
    padded = make_learner(model, model, contexts_per_update=5)
    monkeypatch.setattr("memsearcher.learner.learner.padding_problem", lambda *_: "this is the plain one")
    plain = make_learner(model, model, contexts_per_update=5)
    shapes = watch_shapes(padded), watch_shapes(plain)
    reports = [learner.update(groups, LOSS, 1.0) for learner in (padded, plain)]
    assert reports[0] == pytest.approx(reports[1], rel=1e-3, abs=1e-5) and reports[0]["updates"] == 2
    assert max(rows for rows, _ in shapes[0]) > 2 and {rows for rows, _ in shapes[1]} == {1}


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_padded_batch_keeps_to_its_tokens_and_is_mostly_text(ranks):
    rng = random.Random(0)
    samples = [make_sample(rng.randint(1, 40), 1.0, seed) for seed in range(200)]
    batch = MiniBatch(samples)
    by_rank = [pack_mini_batch(batch, "tokens", 500, rank, ranks, CPU, padded=True) for rank in range(ranks)]
    packs = [pack for own in by_rank for pack in own if pack.samples]
    assert sorted(id(sample) for pack in packs for sample in pack.samples) == sorted(map(id, samples))
    assert len(set(map(len, by_rank))) == 1 and len(packs) < 60
    for pack in packs:
        lengths = [length for length, _ in pack.tree.shapes]
        assert len(lengths) * max(lengths) <= 500 and min(lengths) >= 0.75 * max(lengths)
        assert len(pack.targets) <= 500 / 4


@pytest.mark.parametrize(("context", "shapes"), [(900, [800] * 5), (3000, [2000] * 2), (6000, [6000])])
def test_the_memory_is_tried_on_a_full_batch(context, shapes):
    largest = largest_padded_batch(4000, context, CPU)
    assert [length for length, _ in largest.tree.shapes] == shapes and largest.predictions.shape[1] >= 1000


def test_positions_that_are_scaled_by_the_length_get_no_padding(tmp_path):
    """Some contexts are shorter than 80 tokens, and a longer neighbour would change their positions."""
    factors = {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16, "original_max_position_embeddings": 80}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 4.0, **factors}
    model = write_model(tmp_path, "mistral", rope_parameters=rope, sliding_window=64)
    learner, groups = make_learner(model, model), [[make_sample(sampled, 1.0) for sampled in (45, 60, 70)]]
    lengths = [len(sample.context.token_ids) for sample in groups[0]]
    assert min(lengths) < 80 < 81 < max(lengths) and 81 not in lengths  # The learner drops a context's last token.
    assert "sliding_window" in learner.packing_problem and "scaled by the length" in learner.padding_problem
    assert relative_error(learner_gradient(learner, groups), plain_gradient(model, model, groups)) < 1e-4


def test_a_model_whose_rows_affect_each_other_gets_no_padding(tmp_path, monkeypatch):
    model, load = write_family(tmp_path, "granite"), probes.load_model
    assert probes.padding_problem(model, CPU) is None

    def leaky(*arguments):
        causal = load(*arguments)
        causal.get_input_embeddings().register_forward_hook(lambda _, __, states: states + states.mean(dim=0))
        return causal

    monkeypatch.setattr(probes, "load_model", leaky)
    assert "differ by" in probes.padding_problem(model, CPU)
