"""An index folder, opened for searching: the passages, and a way to rank them."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import faiss

from memsearcher.agent.trajectory import Passage
from memsearcher.errors import UserError
from memsearcher.retrieval.bm25 import BM25Ranker
from memsearcher.retrieval.compact import CompactIndex
from memsearcher.retrieval.encoder import Encoder, EncoderSettings
from memsearcher.retrieval.gpu import load_on_gpus
from memsearcher.retrieval.manifest import CompactSettings, Manifest
from memsearcher.retrieval.store import PassageStore
from memsearcher.retrieval.vectors import VECTORS, FlatVectors

Found = list[tuple[Passage, float]]  # With their scores, the best first.

_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class SearchOptions:
    exact: bool = False  # Pass over any compact codes.
    gpus: tuple[int, ...] = ()
    precision: str = "float32"  # Of the query encoder.


class Index:
    """One thread at a time may search it."""

    def __init__(self, folder: Path, options: SearchOptions | None = None) -> None:
        manifest, options = Manifest.load(folder), options or SearchOptions()
        if options.exact or options.gpus:
            manifest = replace(manifest, compact=None)
        self._store = PassageStore(folder)
        self.description = manifest.describe()
        self._ranker: DenseRanker | BM25Ranker
        if manifest.encoder:
            self._ranker = DenseRanker(folder, manifest.encoder, manifest.compact, options)
            self.description |= {"vector_precision": "float16"} if options.gpus else {}
            self.description |= {"query_precision": options.precision} if options.precision != "float32" else {}
        else:
            self._ranker = BM25Ranker(folder)
        if self._ranker.num_rows != len(self._store):
            raise UserError(
                f"{folder} ranks {self._ranker.num_rows} rows but stores {len(self._store)} passages. Build it again."
            )

    def search(self, queries: Sequence[str], top_n: int) -> list[Found]:
        ranked = self._ranker.rank(queries, min(top_n, len(self._store)))
        return [[(self._store[row], score) for row, score in hits if row >= 0] for hits in ranked]


class DenseRanker:
    def __init__(
        self, folder: Path, encoder: EncoderSettings, compact: CompactSettings | None, options: SearchOptions
    ) -> None:
        vectors = FlatVectors(folder / VECTORS)
        self.num_rows = vectors.num_rows
        if options.gpus:
            self._index = load_on_gpus(vectors, options.gpus)
        else:
            self._index = CompactIndex(folder, vectors, compact) if compact else _mapped(vectors)
        self._encoder = Encoder(encoder, options.precision, f"cuda:{options.gpus[0]}" if options.gpus else "cpu")
        if self._encoder.dim != vectors.dim:
            raise UserError(
                f"{folder} has vectors of {vectors.dim} dimensions, but {encoder.model} gives {self._encoder.dim}. "
                "Restore the encoder that it was built with, or build it again."
            )

    def rank(self, queries: Sequence[str], top_n: int) -> list[list[tuple[int, float]]]:
        scores, rows = self._index.search(self._encoder.queries(queries), top_n)
        return [list(zip(r, s, strict=True)) for r, s in zip(rows.tolist(), scores.tolist(), strict=True)]


def _mapped(vectors: FlatVectors) -> Any:
    """Exact search reads every vector for each batch, so they must fit in memory."""
    if vectors.num_bytes > (memory := memory_bytes()):
        raise UserError(
            f"Exact search needs {vectors.num_bytes / 1e9:.1f} GB of memory, and there are {memory / 1e9:.1f} GB. "
            f"Run `memsearcher index compress {vectors.path.parent}` and serve it without --exact, or use --gpus."
        )
    return faiss.read_index(str(vectors.path), faiss.IO_FLAG_MMAP_IFC | faiss.IO_FLAG_READ_ONLY)


def memory_bytes() -> int:
    """The machine's, or its container's."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in _MEMORY_LIMITS:
        with suppress(OSError, ValueError):  # "max" stands for no limit.
            sizes.append(int(Path(file).read_text()))
    return min(sizes)
