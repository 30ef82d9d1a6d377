"""Search from little memory: scan compact codes for candidates, then score those exactly from the vectors on disk.

A code has 4 bits for each 3 dimensions, after a random rotation that evens out their variance. The codes are scanned
by FAISS's SIMD fast scan, which is quick enough to probe many lists. That matters, because the lists lose more results
than the codes do.
"""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import faiss
import numpy as np
from numpy.typing import NDArray

from memsearcher.errors import UserError
from memsearcher.files import replacing
from memsearcher.progress import Progress
from memsearcher.retrieval.manifest import CompactSettings
from memsearcher.retrieval.vectors import FlatVectors, Hits, Matrix

CODES = "compact.faiss"
PROBES, CANDIDATES = 384, 200

_UNFINISHED = ".compact.unfinished"
_SAVE_SECONDS = 300.0
_TRAINING_ROWS_PER_LIST = 39  # The fewest that FAISS's k-means asks for.
_CODE_VALUES = 16


def choose_settings(num_rows: int, dim: int, probes: int | None = None) -> CompactSettings:
    """One rule for every size."""
    lists = max(min(round(2 * math.sqrt(num_rows)), num_rows // _TRAINING_ROWS_PER_LIST), 1)
    parts = 2 * math.ceil(dim / 6)
    return CompactSettings(f"RR{3 * parts},IVF{lists},PQ{parts}x4fs", min(probes or PROBES, lists), CANDIDATES)


def write_codes(folder: Path, vectors: FlatVectors, settings: CompactSettings) -> None:
    """Saves its work every few minutes, and goes on from there. `CODES` appears only once it is whole."""
    unfinished = folder / _UNFINISHED
    if not unfinished.exists():
        _save(_trained(vectors, settings), unfinished)
    index, saved = _read(unfinished), time.monotonic()
    progress = Progress("Compressing", vectors.num_rows, done=index.ntotal)
    for _, chunk in vectors.chunks(index.ntotal):
        index.add(chunk)
        progress.advance(len(chunk))
        if time.monotonic() - saved >= _SAVE_SECONDS or index.ntotal == vectors.num_rows:
            _save(index, unfinished)
            saved = time.monotonic()
    unfinished.replace(folder / CODES)


class CompactIndex:
    def __init__(self, folder: Path, vectors: FlatVectors, settings: CompactSettings) -> None:
        self._vectors, self._candidates, self._codes = vectors, settings.candidates, _read(folder / CODES)
        if (self._codes.ntotal, self._codes.d) != (vectors.num_rows, vectors.dim):
            raise UserError(f"{folder / CODES} is another index's. Delete it, and run `memsearcher index compress`.")
        faiss.extract_index_ivf(self._codes).nprobe = settings.probes
        self._threads = ThreadPoolExecutor(faiss.omp_get_max_threads())

    def search(self, queries: Matrix, top_n: int) -> Hits:
        """The codes rank by distance, which for unit vectors is the order of the inner product."""
        found = self._codes.search(queries, max(self._candidates, 4 * top_n))[1]
        self._vectors.prefetch(found[found >= 0].tolist())
        scores = np.stack(list(self._threads.map(self._score, queries, found)))
        best = np.lexsort((found, -scores))[:, :top_n]
        return np.take_along_axis(scores, best, 1), np.take_along_axis(found, best, 1)

    def _score(self, query: Matrix, rows: NDArray[np.int64]) -> Matrix:
        """Not by BLAS, whose own threads would compete with FAISS's."""
        scores = np.einsum("ij,j->i", self._vectors.take(rows.clip(0).tolist()), query)
        return np.where(rows >= 0, scores, -np.inf)


def recall(found: Hits, exact: Hits) -> float:
    """The share of the exact results that were found."""
    return float((exact[1][:, :, None] == found[1][:, None, :]).any(axis=2).mean())


def _trained(vectors: FlatVectors, settings: CompactSettings) -> Any:
    if vectors.num_rows < _CODE_VALUES:
        raise UserError(f"{vectors.num_rows} passages are too few to compress. Serve the index as it is.")
    index: Any = faiss.index_factory(vectors.dim, settings.factory)
    lists: Any = faiss.downcast_index(index.index)
    lists.cp.min_points_per_centroid = lists.pq.cp.min_points_per_centroid = 1  # A tiny index would get a warning.
    count = min(_TRAINING_ROWS_PER_LIST * lists.nlist + _CODE_VALUES, vectors.num_rows)
    sample = sorted(np.random.default_rng(0).choice(vectors.num_rows, count, replace=False).tolist())
    vectors.prefetch(sample)
    index.train(vectors.take(sample))
    return index


def _save(index: Any, path: Path) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        faiss.write_index(index, faiss.PyCallbackIOWriter(file.write))  # type: ignore[attr-defined]


def _read(path: Path) -> Any:
    try:
        return faiss.read_index(str(path))
    except RuntimeError as error:
        raise UserError(f"{path} is missing or damaged. Delete it, and run `memsearcher index compress`.") from error
