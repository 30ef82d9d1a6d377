"""A folder of text and Markdown files, cut into passages of about wiki-18's size."""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

from memsearcher.datasets.formats.text import DAMAGE, damaged, decoded, numbered_lines, open_text
from memsearcher.utils.errors import UserError
from memsearcher.utils.files import visible_files

PASSAGE_CHARS = 640  # About 100 English words, which fit the encoder's 180 tokens.

_MARKDOWN = (".md", ".markdown")
_SUFFIXES = (*_MARKDOWN, ".txt", ".rst")
_CJK = re.compile("[\u2e80-\u9fff\uac00-\ud7af]")
_CJK_PASSAGE_CHARS = 170  # Each such character is a token.


def read_documents(folder: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """`(place, row)`. A passage never spans a heading, and its title names the document and the section."""
    files = [file for file in visible_files(folder) if file.suffix.lower() in _SUFFIXES]
    if not files:
        raise UserError(f"{folder} holds no {', '.join(_SUFFIXES)} files. Give a corpus file or another folder.")
    for file in files:
        try:
            passages = [(title, text) for title, section in _sections(file) for text in _cut(section)]
        except DAMAGE as error:
            raise damaged(file, error) from error
        for number, (title, text) in enumerate(passages):
            yield str(file), {"id": f"{file.relative_to(folder).as_posix()}#{number}", "title": title, "text": text}


def _sections(file: Path) -> Iterator[tuple[str, str]]:
    with open_text(file) as opened:
        text = "".join(line for _, line in decoded(file, numbered_lines(file, opened)))
    document = title = file.stem
    if file.suffix.lower() not in _MARKDOWN:
        yield title, text
        return
    lines: list[str] = []
    fence, first = "", True
    for line in re.sub(r"\A---\n[\w-]+:.*?\n---\n", "", text, flags=re.DOTALL).split("\n"):  # Without front matter.
        if mark := re.match(r"\s*(`{3,}+(?!.*`)|~~~+)", line):
            fence = mark[1] if not fence else "" if mark[1].startswith(fence) else fence
        if fence or not (heading := re.match(r"(#{1,6})\s+(\S.*)", line)):
            lines.append(line)
            continue
        yield title, "\n".join(lines)
        name = heading[2].strip()
        if first and heading[1] == "#":
            document = name
        lines, first, title = [], False, name if name == document else f"{document}: {name}"
    yield title, "\n".join(lines)


def _cut(text: str) -> Iterator[str]:
    """Whole sentences where they fit, and otherwise whole words."""
    width = _CJK_PASSAGE_CHARS if 4 * len(_CJK.findall(text)) > len(text) else PASSAGE_CHARS
    passage = ""
    for sentence in re.split(r"(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f])|\n\s*\n", text):
        for piece in textwrap.wrap(" ".join(sentence.split()), width, break_on_hyphens=False):
            if passage and len(passage) + 1 + len(piece) > width:
                yield passage
                passage = ""
            passage = f"{passage} {piece}".lstrip()
    if passage:
        yield passage
