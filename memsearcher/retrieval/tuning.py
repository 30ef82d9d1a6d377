"""Choosing how many lists a compact search scans (FAISS's nprobe), and how many candidates it scores exactly."""

import logging
from bisect import bisect_left
from pathlib import Path

import numpy as np

from memsearcher.retrieval.compact import Codes, Rows, recall
from memsearcher.retrieval.manifest import CompactSettings
from memsearcher.retrieval.vectors import FlatVectors, Matrix

log = logging.getLogger(__name__)

TARGET, TOP_N = 0.98, 5

_AIM = 0.988  # Other queries' recall differs by chance, with a deviation of about 0.003.
_CODES_LOSS = 0.001  # A candidate costs less than a list, so the codes get little of what may be lost.
_CANDIDATES = (100, 150, 200, 300, 400, 600, 800)
_QUERIES = 1000


def tune(folder: Path, vectors: FlatVectors, texts: Matrix | None, probes: int | None) -> CompactSettings:
    """The least work that reaches the aim for stored vectors as queries, and also for the encoded `texts`.

    Stored vectors alone would not do for E5, whose queries lie apart from its passages and are much harder to serve.
    Given `probes`, only the candidates are chosen.
    """
    codes, trials = Codes(folder, vectors), [_stored_queries(vectors)]
    if texts is not None:
        trials.append((texts, vectors.search(texts, TOP_N)[1]))

    def recalls(probes: int) -> list[float]:
        """For each number of candidates. Exact scoring keeps every true result among them, so it is left out."""
        scans = [(codes.scan(queries, probes, _CANDIDATES[-1]), exact) for queries, exact in trials]
        by_candidates = [min(recall(found[:, :count], exact) for found, exact in scans) for count in _CANDIDATES]
        log.info("Tuning: %d of %d lists give a recall of %.3f", probes, codes.num_lists, by_candidates[-1])
        return by_candidates

    if not probes:
        steps = np.unique(np.geomspace(1, codes.num_lists, 127).round().astype(int)).tolist()
        probes = steps[bisect_left(steps[:-1], _AIM + _CODES_LOSS, key=lambda count: recalls(count)[-1])]
    reached = recalls(probes := min(probes, codes.num_lists))
    return CompactSettings(codes.factory, probes, _CANDIDATES[bisect_left(reached, reached[-1] - _CODES_LOSS)])


def _stored_queries(vectors: FlatVectors) -> tuple[Matrix, Rows]:
    """Some of the vectors, and the exact results of each without its own row, which any search would find."""
    rows = np.random.default_rng(1).choice(vectors.num_rows, min(_QUERIES, vectors.num_rows), replace=False)
    found = vectors.search(queries := vectors.take(rows.tolist()), TOP_N + 1)[1]
    return queries, np.take_along_axis(found, np.argsort(found == rows[:, None], kind="stable"), 1)[:, :TOP_N]
