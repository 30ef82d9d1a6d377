"""The one reader of corpora: rows with `contents` or with `title` and `text`, or a folder of documents."""

import logging
from collections.abc import Iterator
from pathlib import Path

from memsearcher.agent.trajectory import Passage
from memsearcher.datasets.documents import read_documents
from memsearcher.datasets.formats.cells import as_text
from memsearcher.datasets.rows import read_rows
from memsearcher.utils.errors import UserError
from memsearcher.utils.text import encodable

log = logging.getLogger(__name__)

_COLUMNS = ("contents", "text")


def read_corpus(path: Path) -> Iterator[Passage]:
    """Stream the passages in file order. A bad row is an error: skipping it would shift rows against an index."""
    number, blank = -1, 0
    for number, (place, row) in enumerate(read_documents(path) if path.is_dir() else read_rows(path, _COLUMNS)):
        contents = as_text(row.get("contents"))
        if contents is None and (text := as_text(row.get("text"))) is not None:
            contents = f'"{" ".join((as_text(row.get("title")) or "").split())}"\n{text}'
        if contents is None:
            advice = "This is a question file; give the corpus." if "question" in row else "Add it."
            raise UserError(f"{place} has no text under 'contents' or 'text' (its keys: {', '.join(row)}). {advice}")
        passage_id = as_text(row.get("id", row.get("_id"))) or str(number)
        yield (passage := Passage(encodable(passage_id), encodable(contents)))
        if not passage.text.strip() and (blank := blank + 1) == 1:
            log.warning("%s has no text. It is kept, as any others are, so that the rows do not shift.", place)
    if number < 0:
        raise UserError(f"{path} holds no passages. Give a file with an id and contents on each row.")
