"""Signs in the metrics that a run is collapsing, each with what to try."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

WINDOW = 3  # Steps, so that one odd batch raises no alarm.

Lines = Sequence[Mapping[str, Any]]


def warnings(first: Lines, last: Lines) -> dict[str, str]:
    """From the run's first and latest lines of metrics, by kind."""

    def mean(lines: Lines, name: str) -> float:
        return fmean([line[name] for line in lines if line.get(name) is not None] or [float("nan")])

    found = {}
    entropy, failures = ((mean(first, name), mean(last, name)) for name in ("entropy", "format_failures"))
    if entropy[1] < entropy[0] / 5 and mean(last, "reward") <= mean(first, "reward"):
        found["entropy"] = (
            "Entropy has fallen from {:.3g} to {:.3g}, and the reward has not risen. ".format(*entropy)
            + "Try a lower learner.learning_rate, or a higher loss.entropy_coef or loss.kl_coef."
        )
    if failures[1] > max(0.5, failures[0] + 0.25):
        found["format"] = (
            "Format failures have risen from {:.0%} to {:.0%}. ".format(*failures)
            + "Read rollout/, then go back to an earlier checkpoint with a lower learner.learning_rate."
        )
    elif failures[1] > 0.95:
        found["format"] = (
            "Nearly every trajectory fails the format, so little can be learnt. Try a warm start (sft.steps)."
        )
    if (gap := mean(last, "logprob_gap")) > 0.1 * (1 + 2 * max(line.get("staleness", 0) for line in last)):
        found["gap"] = (
            f"The sampler's and the learner's log-probabilities differ by {gap:.2g}. Try precision=float32, "
            "rollout.overlap=false, or top_p=1 and top_k=0. If it stays, the sampler has other weights: report it."
        )
    return found
