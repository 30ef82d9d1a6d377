"""Exact inner-product search over E5 vectors, in FAISS's flat format. Row i is passage i."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import faiss
import numpy as np

from memsearcher.errors import UserError
from memsearcher.progress import Progress
from memsearcher.retrieval.encoder import Encoder
from memsearcher.retrieval.store import PassageStore

_VECTORS = "vectors.faiss"
_CHUNK_ROWS = 512
_CHECKED_ROWS = 16
_MIN_COSINE = 0.97  # Half precision changes the fourth decimal; unrelated E5 passages score about 0.7 to 0.8.


class DenseRanker:
    def __init__(self, folder: Path, encoder: Encoder) -> None:
        self._encoder = encoder
        self._index = _open(folder / _VECTORS)
        self.num_rows: int = self._index.ntotal

    def rank(self, queries: Sequence[str], top_n: int) -> list[list[tuple[int, float]]]:
        scores, rows = self._index.search(self._encoder.queries(queries), top_n)
        return [list(zip(r, s, strict=True)) for r, s in zip(rows.tolist(), scores.tolist(), strict=True)]


def encode_passages(folder: Path, store: PassageStore, encoder: Encoder) -> None:
    index = faiss.IndexFlatIP(encoder.dim)
    progress = Progress("Encoding passages", len(store))
    for start in range(0, len(store), _CHUNK_ROWS):
        rows = range(start, min(start + _CHUNK_ROWS, len(store)))
        index.add(encoder.passages([store[row].contents for row in rows]))
        progress.advance(len(rows))
    faiss.write_index(index, str(folder / _VECTORS))


def adopt_vectors(folder: Path, store: PassageStore, encoder: Encoder, vectors: Path, corpus: Path) -> None:
    """Use a ready-made flat index, once a sample of its rows proves that it is this encoder's, over this corpus."""
    index, name = _open(vectors), encoder.settings.model
    if index.ntotal != len(store):
        raise UserError(
            f"{vectors} has {index.ntotal} rows, but {corpus} has {len(store)}. Give the corpus it indexes."
        )
    if index.d != encoder.dim:
        raise UserError(f"{vectors} has {index.d} dimensions, but {name} gives {encoder.dim}. Name its own encoder.")
    rows = np.linspace(0, len(store) - 1, _CHECKED_ROWS).astype(int).tolist()
    fresh = encoder.passages([store[row].contents for row in rows])
    for row, vector in zip(rows, fresh, strict=True):
        if vector @ index.reconstruct(row) < _MIN_COSINE:
            raise UserError(
                f"Row {row} of {vectors} is not what {name} gives for that passage of {corpus}. "
                "Give the encoder and the corpus, in its first order, that the vectors were made from."
            )
    shutil.copyfile(vectors, folder / _VECTORS)


def _open(path: Path) -> Any:
    """Mapped, not read: the system keeps as much of it in memory as there is room for."""
    try:
        index = faiss.read_index(str(path), faiss.IO_FLAG_MMAP_IFC | faiss.IO_FLAG_READ_ONLY)
    except RuntimeError as error:
        raise UserError(f"{path} is missing, cut short or not a FAISS index. Fetch or build it again.") from error
    if not isinstance(index, faiss.IndexFlat) or index.metric_type != faiss.METRIC_INNER_PRODUCT:
        raise UserError(f"{path} is a FAISS {type(index).__name__}. Give an IndexFlatIP.")
    return index
