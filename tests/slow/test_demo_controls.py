"""The whole demo learns, and not by a shortcut. `scripts/bench/demo.py` does the same on five seeds."""

import json
import sys

import pytest
from support.commands import ROOT, run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def em(tmp_path_factory):
    out = tmp_path_factory.mktemp("controls")
    result = json.loads(
        run(sys.executable, ROOT / "scripts/bench/demo.py", "--out", out, "--seeds", 0, "--json").ok().out
    )
    assert result["last_seed0_em_before"] == result["all_seed0_em_before"]
    return {key.removeprefix("all_seed0_em_"): value for key, value in result.items()}


def test_grpo_teaches_what_the_warm_start_did_not(em):
    assert em["after"] >= max(0.9, em["before"] + 0.3)


@pytest.mark.parametrize("order", ["reversed", "shuffled"])
def test_the_order_of_the_passages_does_not_matter(em, order):
    assert abs(em[order] - em["after"]) < 0.05


@pytest.mark.parametrize("control", ["memory_blanked", "last_seed0_em_after"])
def test_most_of_the_gain_needs_the_memory_and_its_credit(em, control):
    assert em[control] - em["before"] < (em["after"] - em["before"]) / 2
