"""The one reader of corpora: wiki-18's `id` and `contents`, or rows with a `title` and a `text`."""

from collections.abc import Iterator
from pathlib import Path

from memsearcher.agent.trajectory import Passage
from memsearcher.datasets.formats.cells import as_text
from memsearcher.datasets.rows import read_rows
from memsearcher.errors import UserError


def read_corpus(path: Path) -> Iterator[Passage]:
    """Stream the passages in file order. A bad row is an error: skipping it would shift rows against an index."""
    number = -1
    for number, (place, row) in enumerate(read_rows(path, ("contents", "text"))):
        contents = as_text(row.get("contents"))
        if contents is None and (text := as_text(row.get("text"))) is not None:
            contents = f'"{as_text(row.get("title")) or ""}"\n{text}'
        if contents is None:
            advice = "This is a question file; give the corpus." if "question" in row else "Add it."
            raise UserError(f"{place} has no text under 'contents' or 'text' (its keys: {', '.join(row)}). {advice}")
        passage_id = as_text(row.get("id", row.get("_id"))) or str(number)
        yield Passage(_encodable(passage_id), _encodable(contents))
    if number < 0:
        raise UserError(f"{path} holds no passages. Give a file with an id and contents on each row.")


def _encodable(text: str) -> str:
    """Text that was cut inside an emoji keeps half a surrogate pair, which tokenizers refuse."""
    return text.encode(errors="replace").decode()
