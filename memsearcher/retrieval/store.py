"""Passages on disk, found by row number without loading the corpus."""

import hashlib
import json
import mmap
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from memsearcher.agent.trajectory import Passage
from memsearcher.errors import UserError
from memsearcher.files import json_line

_PASSAGES, _OFFSETS = "passages.jsonl", "offsets.npy"


class PassageStore:
    def __init__(self, folder: Path) -> None:
        self._offsets = np.load(folder / _OFFSETS, mmap_mode="r")
        if (folder / _PASSAGES).stat().st_size != self._offsets[-1]:
            raise UserError(f"{folder / _PASSAGES} has changed since it was indexed. Build the index again.")
        with (folder / _PASSAGES).open("rb") as file:
            self._bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    @classmethod
    def write(cls, folder: Path, passages: Iterable[Passage]) -> "PassageStore":
        offsets = array("q", [0])
        with (folder / _PASSAGES).open("wb") as file:
            for passage in passages:
                offsets.append(offsets[-1] + file.write(json_line(vars(passage)).encode()))
        np.save(folder / _OFFSETS, np.asarray(offsets))
        return cls(folder)

    def sha256(self) -> str:
        return hashlib.sha256(self._bytes).hexdigest()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, row: int) -> Passage:
        return Passage(**json.loads(self._bytes[self._offsets[row] : self._offsets[row + 1]]))

    def __iter__(self) -> Iterator[Passage]:
        return (self[row] for row in range(len(self)))
