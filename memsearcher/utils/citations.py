"""Where a passage stands in a folder of documents. Its id carries that, so any store or retriever keeps it."""

import re
from dataclasses import dataclass
from typing import Self

_ID = re.compile(r"(.+\.[A-Za-z]+)#(?:page=([0-9]{1,9})&n=)?[0-9]+", re.DOTALL)


@dataclass(frozen=True)
class Citation:
    file: str  # Relative to the folder.
    page: int | None = None  # A PDF's page or a slide, by its position from 1.

    @classmethod
    def of(cls, passage_id: str) -> Self | None:
        """None for an id of another shape, such as a corpus file's."""
        found = _ID.fullmatch(passage_id)
        return cls(found[1], int(found[2]) if found[2] else None) if found else None

    def passage_id(self, number: int) -> str:
        """`#page=2` is also how a link opens a PDF at that page."""
        return f"{self.file}#{number}" if self.page is None else f"{self.file}#page={self.page}&n={number}"

    def __str__(self) -> str:
        unit = "slide" if self.file.lower().endswith(".pptx") else "page"
        return self.file if self.page is None else f"{self.file}, {unit} {self.page}"
