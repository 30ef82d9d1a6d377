"""Opening text as people save it, and the limits that every format shares."""

import codecs
import gzip
import io
import logging
import re
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from memsearcher.utils.errors import UserError

log = logging.getLogger(__name__)

MAX_ROW_CHARS = 4_000_000
MAX_DEPTH = 32

DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile, tarfile.TarError, UnicodeError)

_HEAD_CHARS = 65_536


def is_gzip(path: Path) -> bool:
    with path.open("rb") as raw:
        return raw.read(2) == b"\x1f\x8b"


def is_tar(start: bytes) -> bool:
    return start[257:265] in (tarfile.POSIX_MAGIC, tarfile.GNU_MAGIC)


def tar_files(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    """Without folders, and without the ._ files that macOS adds."""
    return (member for member in archive if member.isfile() and not Path(member.name).name.startswith("._"))


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """The file's content, out of any gzip and any tar of one file, whatever its name says."""
    with gzip.open(path) if is_gzip(path) else path.open("rb") as file:
        start = file.read(tarfile.BLOCKSIZE)
        file.seek(0)
        if not is_tar(start):
            yield file
            return
        members = tar_files(archive := tarfile.TarFile(fileobj=file))
        not_one = UserError(f"{path} is a tar archive that does not hold just one file. Unpack it first.")
        if not (member := next(members, None)) or not (content := archive.extractfile(member)):
            raise not_one
        yield content
        if content.tell() == member.size and next(members, None):  # Looking sooner would unpack it all twice.
            raise not_one


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """UTF-8, -16 or -32, with any line ends. A byte that is not UTF-8 becomes a lone surrogate."""
    with open_bytes(path) as file:
        encoding = _encoding(file.read(4))
        file.seek(0)
        text = io.TextIOWrapper(file, encoding, errors="surrogateescape" if encoding == "utf-8-sig" else "strict")
        yield text  # Named, so that it is not collected, and the file closed, before `open_bytes` is done.


def first_characters(path: Path) -> str:
    with open_text(path) as file:
        return file.read(_HEAD_CHARS)


def numbered_lines(path: Path, file: TextIO) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 2), ""), 1):
        if len(line) > MAX_ROW_CHARS + 1:
            raise too_large(f"{path}, line {number}")
        yield number, line.lstrip("\ufeff")  # Files joined with `cat` have a mark at each seam.


def decoded(path: Path, lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Excel's plain "CSV" is Windows-1252 in the West. Other scripts' encodings give runs of high bytes instead."""
    warned = False
    for number, line in lines:
        if not is_unicode(line):
            raw = line.encode(errors="surrogateescape")
            if re.search(rb"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]", raw):
                raise not_utf8(f"{path}, line {number}")
            if not warned:
                log.warning("%s, line %d is not UTF-8, so it is read as Windows-1252. Check its accents.", path, number)
            line, warned = raw.decode("cp1252"), True
        yield number, line


def is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeError:
        return False
    return True


def not_utf8(place: str) -> UserError:
    return UserError(f"{place} is not UTF-8. Save the file as UTF-8.")


def damaged(path: Path, error: Exception) -> UserError:
    return UserError(f"{path} is damaged or cut short ({error}). Download or write it again.")


def too_large(place: str) -> UserError:
    return UserError(f"{place} starts a row of more than {MAX_ROW_CHARS:,} characters. Shorten it or drop it.")


def _encoding(start: bytes) -> str:
    if start in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "utf-16"
    zeros = [byte == 0 for byte in start[:2]]  # Without a mark, an ASCII first character tells.
    return "utf-16-le" if zeros == [False, True] else "utf-16-be" if zeros == [True, False] else "utf-8-sig"
