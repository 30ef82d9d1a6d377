"""`index build`: from a corpus to an index folder. An interrupted build goes on where it stopped."""

import logging
import shutil
from pathlib import Path

import numpy as np

from memsearcher.datasets.corpus import read_corpus
from memsearcher.errors import UserError
from memsearcher.files import new_folder, require_space, stamp
from memsearcher.retrieval.bm25 import index_words
from memsearcher.retrieval.encoder import Encoder, EncoderSettings
from memsearcher.retrieval.encoding import encode_passages
from memsearcher.retrieval.manifest import Manifest
from memsearcher.retrieval.store import OFFSETS, PassageStore, copy_passages, link, link_passages
from memsearcher.retrieval.vectors import VECTORS, FlatVectors

log = logging.getLogger(__name__)

BM25 = "bm25"

_CHECKED_ROWS = 16
_MIN_COSINE = 0.97  # Half precision changes the fourth decimal; unrelated E5 passages score about 0.7 to 0.8.


def build_index(
    corpus: Path,
    out: Path,
    encoder: str = BM25,
    vectors: Path | None = None,
    linked: bool = False,
    workers: int | None = None,
) -> None:
    """`encoder` is "bm25" or an E5 model. `vectors` is that model's ready-made FAISS flat index over `corpus`."""
    if vectors and encoder == BM25:
        raise UserError(f"Name the encoder that made {vectors}, such as intfloat/e5-base-v2.")
    settings = None if encoder == BM25 else EncoderSettings.of(encoder)
    ready = FlatVectors(vectors) if vectors else None
    inputs = {"corpus": stamp(corpus), "encoder": settings, "vectors": vectors and stamp(vectors), "linked": linked}
    with new_folder(out, inputs) as folder:
        store = fill_store(folder, corpus, linked)
        if not settings:
            index_words(folder, store)
        elif not ready:
            encode_passages(folder, store, settings, workers)
        else:
            check_row_count(ready, store, corpus)
            _check_encoder(ready, store, corpus, Encoder(settings))
            if linked:
                link(folder / VECTORS, ready.path)
            else:
                require_space(folder, ready.num_bytes)
                shutil.copyfile(ready.path, folder / VECTORS)
        Manifest(len(store), store.sha256(), settings).save(folder)
    log.info("Indexed %d passages with %s in %s", len(store), encoder, out)


def fill_store(folder: Path, corpus: Path, linked: bool) -> PassageStore:
    """A corpus that cannot be linked is copied, by the reader that takes any format and explains any fault."""
    if not (folder / OFFSETS).exists() and not (linked and corpus.is_file() and link_passages(folder, corpus)):
        log.info("Copying the passages of %s", corpus)
        copy_passages(folder, read_corpus(corpus))
    return PassageStore(folder)


def check_row_count(vectors: FlatVectors, store: PassageStore, corpus: Path) -> None:
    if vectors.num_rows != len(store):
        raise UserError(
            f"{vectors.path} has {vectors.num_rows} rows, but {corpus} has {len(store)}. Give the corpus it indexes."
        )


def _check_encoder(vectors: FlatVectors, store: PassageStore, corpus: Path, encoder: Encoder) -> None:
    """A sample of the rows must be what this encoder gives for this corpus."""
    path, name = vectors.path, encoder.settings.model
    if vectors.dim != encoder.dim:
        raise UserError(f"{path} has {vectors.dim} dimensions, but {name} gives {encoder.dim}. Name its own encoder.")
    rows = np.linspace(0, len(store) - 1, _CHECKED_ROWS).astype(int).tolist()
    fresh = encoder.passages([store[row].contents for row in rows])
    for row, vector, stored in zip(rows, fresh, vectors.take(rows), strict=True):
        if vector @ stored < _MIN_COSINE:
            raise UserError(
                f"Row {row} of {path} is not what {name} gives for that passage of {corpus}. "
                "Give the encoder and the corpus, in its first order, that the vectors were made from."
            )
