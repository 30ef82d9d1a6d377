"""How a multi-objective question keeps the golden answers of each of its parts."""

import re
from collections.abc import Mapping
from typing import Any

from memsearcher.utils.errors import UserError

OBJECTIVE_ANSWERS = "objective_answers"  # A list of golden answers for each part.

_SEMICOLON = re.compile("[;\uff1b]")


def objective_answers(fields: Mapping[str, Any], place: str = "A row") -> list[list[str]]:
    """From a question's metadata, or from a row that has them itself or in its metadata. Empty for other questions."""
    holder = fields if OBJECTIVE_ANSWERS in fields else fields.get("metadata")
    if (parts := holder.get(OBJECTIVE_ANSWERS) if isinstance(holder, Mapping) else None) in (None, ""):
        return []
    if not isinstance(parts, list) or not all(
        isinstance(part, list) and part and all(isinstance(gold, str) for gold in part) for part in parts
    ):
        raise UserError(
            f"{place} has {parts!r:.60} under '{OBJECTIVE_ANSWERS}'. Give a list of texts for each part, in JSON."
        )
    return parts


def split_answer(prediction: str) -> list[str]:
    return _SEMICOLON.split(prediction)


def without_semicolons(gold: str) -> str:
    """No part of a prediction can hold one. Normalisation drops a comma as it does a semicolon."""
    return _SEMICOLON.sub(",", gold)
