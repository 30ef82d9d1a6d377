"""A folder of text and Markdown files, cut into passages of about wiki-18's size."""

import logging
import re
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path

from memsearcher.agent.trajectory import Passage
from memsearcher.datasets.formats.text import read_lines
from memsearcher.utils.errors import UserError
from memsearcher.utils.files import visible_files
from memsearcher.utils.text import encodable

log = logging.getLogger(__name__)

PASSAGE_CHARS = 640  # About 100 English words, which fit the encoder's 180 tokens.

_MARKDOWN = (".md", ".markdown")
_SUFFIXES = (*_MARKDOWN, ".txt", ".rst")
# Settings have keys in lower case. Prose between two rules is text.
_FRONT_MATTER = re.compile(
    r"\A---\n[a-z_][\w-]*:.*\n(?:(?:[\w-]+:|[ \t#]|- ).*\n|\n(?=[a-z_][\w-]*:|[\s#]|---))*?---\n"
)
_CJK = re.compile("[\u2e80-\u9fff\uac00-\ud7af]")
_CJK_PASSAGE_CHARS = 170  # Each such character is a token.


def read_documents(folder: Path, encoding: str | None = None, files: Iterable[Path] | None = None) -> Iterator[Passage]:
    """The passages of `files`, or of the whole folder. A file that cannot be read is reported and skipped."""
    for file in document_files(folder) if files is None else files:
        try:
            yield from read_document(folder, file, encoding)
        except UserError as error:
            log.warning("Skipped: %s", error)


def document_files(folder: Path) -> list[Path]:
    """The files that will be tried, in order. Those of other kinds are reported."""
    files = []
    for file in visible_files(folder):
        if file.suffix.lower() in _SUFFIXES:
            files.append(file)
        else:
            log.warning("Skipped: %s is of an unknown kind.", file)
    if not files:
        raise UserError(f"{folder} holds no {', '.join(_SUFFIXES)} files. Give a corpus file or another folder.")
    return files


def read_document(folder: Path, file: Path, encoding: str | None = None) -> list[Passage]:
    """A passage never spans a heading, and its title names the document and the section."""
    text = "".join(read_lines(file, encoding))
    sections = _sections(file.stem, text) if file.suffix.lower() in _MARKDOWN else [(file.stem, text)]
    name = file.relative_to(folder).as_posix()
    return [
        Passage(encodable(f"{name}#{number}"), encodable(f'"{" ".join(title.split())}"\n{text}'))
        for number, (title, text) in enumerate((title, text) for title, section in sections for text in _cut(section))
    ]


def _sections(document: str, text: str) -> list[tuple[str, str]]:
    """A heading with nothing below it is its section's text, unless it names the document in later titles."""
    sections: list[tuple[str, str, list[str]]] = [(document, "", [])]
    fence = ""
    for line in _FRONT_MATTER.sub("", text).split("\n"):
        if mark := re.match(r"\s*(`{3,}+(?!.*`)|~~~+)", line):
            fence = mark[1] if not fence else "" if mark[1].startswith(fence) else fence
        if fence or not (heading := re.match(r"(#{1,6})\s+(\S.*)", line)):
            sections[-1][2].append(line)
            continue
        name = heading[2].strip()
        if len(sections) == 1 and heading[1] == "#":
            document = name
        sections.append((name if name == document else f"{document}: {name}", name, []))
    return [
        (title, "\n".join(lines).strip() or name * (name != document or len(sections) == 2))
        for title, name, lines in sections
    ]


def _cut(text: str) -> list[str]:
    """Whole sentences where they fit, and otherwise whole words."""
    width = _CJK_PASSAGE_CHARS if 4 * len(_CJK.findall(text)) > len(text) else PASSAGE_CHARS
    passages: list[str] = []
    for sentence in re.split(r"(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f])|\n\s*\n", text):
        for piece in textwrap.wrap(" ".join(sentence.split()), width, break_on_hyphens=False):
            if passages and len(passages[-1]) + 1 + len(piece) <= width:
                passages[-1] += f" {piece}"
            else:
                passages.append(piece)
    return passages
