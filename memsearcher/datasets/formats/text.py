"""Opening text as people save it, and the limits that every format shares."""

import codecs
import gzip
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from memsearcher.errors import UserError

MAX_ROW_CHARS = 4_000_000
MAX_DEPTH = 32

_HEAD_CHARS = 65_536


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """UTF-8, -16 or -32, gzipped or not, with any line ends. A byte that is not UTF-8 becomes a lone surrogate."""
    with path.open("rb") as raw:
        compressed = raw.read(2) == b"\x1f\x8b"
    with gzip.open(path) if compressed else path.open("rb") as file:
        encoding = _encoding(file.read(4))
        file.seek(0)
        yield io.TextIOWrapper(file, encoding, errors="surrogateescape" if encoding == "utf-8-sig" else "strict")


def first_characters(path: Path) -> str:
    with open_text(path) as file:
        return file.read(_HEAD_CHARS)


def numbered_lines(path: Path, file: TextIO) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 2), ""), 1):
        if len(line) > MAX_ROW_CHARS + 1:
            raise too_large(f"{path}, line {number}")
        yield number, line.lstrip("\ufeff")  # Files joined with `cat` have a mark at each seam.


def is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeError:
        return False
    return True


def not_utf8(place: str) -> UserError:
    return UserError(f"{place} is not UTF-8. Save the file as UTF-8.")


def too_large(place: str) -> UserError:
    return UserError(f"{place} starts a row of more than {MAX_ROW_CHARS:,} characters. Shorten it or drop it.")


def _encoding(start: bytes) -> str:
    if start in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "utf-16"
    zeros = [byte == 0 for byte in start[:2]]  # Without a mark, an ASCII first character tells.
    return "utf-16-le" if zeros == [False, True] else "utf-16-be" if zeros == [True, False] else "utf-8-sig"
