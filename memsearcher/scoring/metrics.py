"""The benchmarks' answer metrics, with SQuAD's normalisation and HotpotQA's rule for yes and no."""

import re
import string
from collections import Counter
from collections.abc import Sequence

METRICS = ("em", "f1", "acc", "precision", "recall")

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ALL_OR_NOTHING = {"yes", "no", "noanswer"}


def normalize(text: str) -> str:
    """Lower case, without ASCII punctuation, articles or extra white space."""
    return " ".join(re.sub(r"\b(?:a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split())


def score_answer(prediction: str, golden_answers: Sequence[str]) -> dict[str, float]:
    """Each of `METRICS` at its best over the golden answers."""
    predicted = normalize(prediction)
    scores = [_compare(predicted, normalize(gold)) for gold in golden_answers]
    return {name: max((score[name] for score in scores), default=0.0) for name in METRICS}


def _compare(predicted: str, gold: str) -> dict[str, float]:
    predicted_words, gold_words = predicted.split(), gold.split()
    shared = (Counter(predicted_words) & Counter(gold_words)).total()
    precision = recall = f1 = 0.0
    if shared and (predicted == gold or _ALL_OR_NOTHING.isdisjoint((predicted, gold))):
        precision, recall = shared / len(predicted_words), shared / len(gold_words)
        f1 = 2 * shared / (len(predicted_words) + len(gold_words))
    return {
        "em": float(predicted == gold),
        "f1": f1,
        "acc": float(gold in predicted),
        "precision": precision,
        "recall": recall,
    }
