"""Keyword search with bm25s, for use without a model."""

import re
from collections.abc import Sequence
from pathlib import Path

import bm25s
import numpy as np
from bm25s.stopwords import STOPWORDS_EN

from memsearcher.retrieval.store import PassageStore
from memsearcher.utils.errors import UserError

_FOLDER = "bm25"
_STOP_WORDS = frozenset(STOPWORDS_EN)


class BM25Ranker:
    def __init__(self, folder: Path) -> None:
        self._index = bm25s.BM25.load(folder / _FOLDER, show_progress=False)
        self.num_rows: int = self._index.scores["num_docs"]

    def rank(self, queries: Sequence[str], top_n: int) -> list[list[tuple[int, float]]]:
        """Only passages that share a word with the query. Ties go to the earlier row."""
        return [self._rank(query, top_n) for query in queries]

    def _rank(self, query: str, top_n: int) -> list[tuple[int, float]]:
        words = _words(query)
        if not words:
            return []
        scores = self._index.get_scores(words)
        rows = np.flatnonzero(scores)
        if len(rows) > top_n:
            rows = rows[scores[rows] >= np.partition(scores[rows], -top_n)[-top_n]]
        rows = rows[np.argsort(-scores[rows], kind="stable")[:top_n]]
        return list(zip(rows.tolist(), scores[rows].tolist(), strict=True))


def index_words(folder: Path, store: PassageStore) -> None:
    documents = [_words(passage.contents) for passage in store]
    if not any(documents):
        raise UserError("No passage of the corpus holds a word to search for. Check its 'contents'.")
    index = bm25s.BM25()
    index.index(documents, show_progress=False)
    index.save(folder / _FOLDER, show_progress=False)


def _words(text: str) -> list[str]:
    """Part of the index format: indexes built earlier are searched with these same rules."""
    return [word for word in re.findall(r"\w+", text.lower()) if word not in _STOP_WORDS]
