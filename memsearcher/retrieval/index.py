"""An index folder: the passages, a way to rank them, and the manifest that ties the two together."""

import logging
from collections.abc import Sequence
from pathlib import Path

from memsearcher.agent.trajectory import Passage
from memsearcher.datasets.corpus import read_corpus
from memsearcher.errors import UserError
from memsearcher.files import new_folder
from memsearcher.retrieval.bm25 import BM25Ranker, index_words
from memsearcher.retrieval.dense import DenseRanker, adopt_vectors, encode_passages
from memsearcher.retrieval.encoder import Encoder, EncoderSettings
from memsearcher.retrieval.manifest import Manifest
from memsearcher.retrieval.store import PassageStore

log = logging.getLogger(__name__)

BM25 = "bm25"


class Index:
    def __init__(self, folder: Path) -> None:
        self.manifest = Manifest.load(folder)
        encoder = self.manifest.encoder
        self._store = PassageStore(folder)
        self._ranker = DenseRanker(folder, Encoder(encoder)) if encoder else BM25Ranker(folder)
        if self._ranker.num_rows != len(self._store):
            raise UserError(
                f"{folder} ranks {self._ranker.num_rows} rows but stores {len(self._store)} passages. Build it again."
            )

    def search(self, queries: Sequence[str], top_n: int) -> list[list[tuple[Passage, float]]]:
        """For each query, up to `top_n` passages with their scores, the best first."""
        ranked = self._ranker.rank(queries, min(top_n, len(self._store)))
        return [[(self._store[row], score) for row, score in hits] for hits in ranked]


def build_index(corpus: Path, out: Path, encoder: str = BM25, vectors: Path | None = None) -> None:
    """`encoder` is "bm25" or an E5 model. `vectors` is that model's ready-made FAISS flat index over `corpus`."""
    if vectors and encoder == BM25:
        raise UserError(f"Name the encoder that made {vectors}, such as intfloat/e5-base-v2.")
    with new_folder(out) as folder:
        store = PassageStore.write(folder, read_corpus(corpus))
        settings = None
        if encoder == BM25:
            index_words(folder, store)
        else:
            settings = EncoderSettings(str(Path(encoder).resolve()) if Path(encoder).is_dir() else encoder)
            if vectors:
                adopt_vectors(folder, store, Encoder(settings), vectors, corpus)
            else:
                encode_passages(folder, store, Encoder(settings))
        Manifest(len(store), store.sha256(), settings).save(folder)
    log.info("Indexed %d passages with %s in %s", len(store), encoder, out)
