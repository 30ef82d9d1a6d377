"""Opening text as people save it, and the limits that every format shares."""

import io
import itertools
import logging
import re
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import chardet
from xopen import xopen

from memsearcher.utils.errors import UserError
from memsearcher.utils.text import encodable

log = logging.getLogger(__name__)

MAX_ROW_CHARS = 4_000_000
MAX_DEPTH = 32
TOO_LARGE = f"starts a row of more than {MAX_ROW_CHARS:,} characters. Shorten it or drop it."
TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep. Flatten it or drop it."

_UNICODE = ("utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")


def tar_files(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    """Without folders, and without the ._ files that macOS adds."""
    return (member for member in archive if member.isfile() and not Path(member.name).name.startswith("._"))


@contextmanager
def open_file(path: Path) -> Iterator[IO[bytes]]:
    """Whatever a library raises while it reads the file becomes a refusal: their errors share no base class."""
    try:
        # Without its name, or xopen would trust the suffix, and pyarrow would need a name in UTF-8.
        with path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as file:
            yield file
    except MemoryError:
        raise UserError(f"{path}, at some place, {TOO_LARGE}") from None
    except Exception as error:
        if isinstance(error, UserError) or getattr(error, "errno", None):
            raise
        raise UserError(f"{path} is damaged or cut short ({error!r:.150}). Download or write it again.") from error


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The file's content, out of any compression and any tar of one file."""
    with open_file(path) as raw, xopen(raw, "rb", threads=0) as file:
        if not tarfile.is_tarfile(file):
            yield file
            return
        members = tar_files(archive := tarfile.TarFile(fileobj=file))
        not_one = UserError(f"{path} is a tar archive that does not hold just one file. Unpack it first.")
        if not (member := next(members, None)) or not (content := archive.extractfile(member)):
            raise not_one
        yield content
        if content.tell() == member.size and next(members, None):  # Looking sooner would unpack it all twice.
            raise not_one


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """With any line ends. A line that is longer than a row may be comes in pieces."""
    guess, has_utf8 = encoding, False
    for number, line in enumerate(_lines(path, encoding), 1):
        if not line.isascii():
            has_utf8 |= (decoded := encodable(line) == line)
            if not decoded and not encoding and (guess := guess or _guess_encoding(path, number)):
                line = line.encode(errors="surrogateescape").decode(guess, errors="surrogateescape")
            # Western lines may be mixed with UTF-8. Others can pass for it by chance.
            if (not decoded and encodable(line) != line) or (has_utf8 and guess not in (encoding, "Windows-1252")):
                raise UserError(f"{path}, line {number} is not {guess or 'UTF-8'}. Give the right --encoding.")
        yield line.lstrip("\ufeff") or " "  # Files joined with `cat` have a mark at each seam.


def _lines(path: Path, encoding: str | None) -> Iterator[str]:
    with open_bytes(path) as file:
        found = (chardet.detect(file.read(4096), include_encodings=_UNICODE, no_match_encoding="utf-8"))["encoding"]
        file.seek(0)
        text = io.TextIOWrapper(file, encoding or found or "utf-8", errors="surrogateescape")
        yield from iter(lambda: text.readline(MAX_ROW_CHARS + 2), "")


def _guess_encoding(path: Path, number: int) -> str | None:
    """From the first line and the cells that are not UTF-8, since the English beside a short one would outweigh it."""
    lines = itertools.islice(_lines(path, None), number + 10_000)
    sample = next(lines)[:1000] if number > 1 else ""
    for cell in (cell for line in lines if not line.isascii() for cell in re.split(r'[\t\n,;"]', line)):
        if encodable(cell) != cell and len(sample := f"{sample}{cell} ") > 50_000:
            break
    raw, era = sample.encode(errors="surrogateescape"), chardet.EncodingEra.MODERN_WEB
    found = chardet.detect(raw, encoding_era=era, prefer_superset=True, exclude_encodings=_UNICODE[1:])["encoding"]
    if found:
        log.warning("%s, line %d is not UTF-8. %s is a guess: check the text, or give --encoding.", path, number, found)
    return found


def within_limits(place: str, row: object) -> tuple[str, object]:
    size, level = 0, [row]
    for _ in range(MAX_DEPTH + 1):
        if (size := size + sum(len(item) for item in level if isinstance(item, str | bytes | list))) > MAX_ROW_CHARS:
            raise UserError(f"{place} {TOO_LARGE}")
        if not (nested := [item for item in level if isinstance(item, dict | list | tuple)]):
            return place, row
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
    raise UserError(f"{place} {TOO_DEEP}")
