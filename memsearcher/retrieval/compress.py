"""`index compress`: add compact codes to an index folder, and measure what they lose."""

import logging
import random
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from memsearcher.datasets.questions import read_questions
from memsearcher.errors import UserError
from memsearcher.files import locked, require_space
from memsearcher.retrieval.compact import CODES, CompactIndex, choose_settings, recall, write_codes
from memsearcher.retrieval.encoder import Encoder
from memsearcher.retrieval.manifest import Manifest
from memsearcher.retrieval.store import OFFSETS, PassageStore
from memsearcher.retrieval.vectors import VECTORS, FlatVectors
from memsearcher.text import encodable

log = logging.getLogger(__name__)

_QUERIES, _QUERY_WORDS, _TOP_N = 1000, 12, 5


def compress_index(folder: Path, questions: Path | None = None, probes: int | None = None) -> dict[str, Any]:
    """Codes that the folder has already are kept, so a second run only measures, or changes `probes`."""
    manifest = Manifest.load(folder)
    if not manifest.encoder:
        raise UserError(f"{folder} is a BM25 index, which has no vectors to compress. Build one with --encoder.")
    vectors = FlatVectors(folder / VECTORS)
    stored = manifest.compact
    settings = choose_settings(vectors.num_rows, vectors.dim, probes or (stored.probes if stored else None))
    with locked(folder, f"Another process is writing to {folder}. Wait for it."):
        queries = Encoder(manifest.encoder).queries(_queries(folder, questions))
        if not (folder / CODES).exists():
            require_space(folder, vectors.num_bytes // 10)  # The codes twice, while a save replaces the last.
            log.info("Compressing %d vectors as %s", vectors.num_rows, settings.factory)
            write_codes(folder, vectors, settings)
        found = CompactIndex(folder, vectors, settings).search(queries, _TOP_N)
        measured = recall(found, vectors.search(queries, _TOP_N))
        replace(manifest, compact=settings).save(folder)
    return asdict(settings) | {
        "bytes_per_passage": round(bytes_in_memory(folder) / vectors.num_rows, 1),
        "queries": len(queries),
        "recall_at_5": round(measured, 4),
    }


def bytes_in_memory(folder: Path) -> int:
    """All that a search scans or looks up: codes, ids, centroids, the rotation, and the passages' offsets."""
    return sum((folder / name).stat().st_size for name in (CODES, OFFSETS))


def _queries(folder: Path, questions: Path | None) -> list[str]:
    rng = random.Random(0)
    if questions:
        texts = [encodable(question.text) for question in read_questions(questions)]
        return rng.sample(texts, min(_QUERIES, len(texts)))
    store = PassageStore(folder)
    rows = rng.sample(range(len(store)), min(_QUERIES, len(store)))
    return [" ".join(store[row].text.split()[:_QUERY_WORDS]) for row in rows]
