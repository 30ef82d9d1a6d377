"""PDF, HTML, docx and pptx as headings, paragraphs and tables. This runs in the process that conversion.py watches.

xberg reads PDF too, but it mixes the lines of two columns and keeps running headers, so LiteParse does that.
A UserError here is the rest of a sentence that begins with the file's name.
"""

import asyncio
import io
import itertools
import re
import sys
import zipfile
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import chardet
from markdown_it import MarkdownIt
from markdown_it.token import Token

from memsearcher.datasets.formats.conversion import MAX_PAGES, MAX_TEXT_CHARS, MAX_UNPACKED_BYTES, Block, Page
from memsearcher.utils.errors import UserError

_LOCKED = "is locked with a password. Save a copy without one."
_OFFICE = "application/vnd.openxmlformats-officedocument"
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"  # Word and PowerPoint also wrap a locked file in their old format.
_AROUND_THE_TEXT = (
    *("nav", "iframe", "svg", "button", "select", "body > header", "body > footer", "a.headerlink"),
    *(f"[role={role}]" for role in ("navigation", "banner", "contentinfo", "search")),
)
_MARKDOWN = MarkdownIt("js-default").disable("reference")  # With tables, and with `<b>` as text.


def convert(file: Path, encoding: str | None) -> list[Page]:
    data = file.read_bytes()
    match file.suffix.lower():
        case ".pdf":
            texts = _pdf(data)
        case ".pptx":
            slides = _office(data, "presentationml.presentation").pages or []
            texts = {slide.page_number: f"{slide.content}\n\n{_escaped(slide.speaker_notes or '')}" for slide in slides}
        case ".docx":
            texts = {None: _docx(data)}
        case _:
            texts = {None: _html(data, encoding)}
    if sum(map(len, texts.values())) > MAX_TEXT_CHARS:
        raise UserError(f"holds more than {MAX_TEXT_CHARS:,} characters. Split it.")
    return [Page(number, list(_blocks(text))) for number, text in texts.items()]


def _pdf(data: bytes) -> dict[int | None, str]:
    """Without the blank pages, so that one with no text is a picture."""
    from liteparse import LiteParse

    if (start := data.find(b"%PDF-", 0, 1024)) < 0:
        raise UserError("is not a PDF. Give it the suffix of its kind, or download it again.")
    data = data[start:]  # LiteParse would hand what begins otherwise to other programs.
    options: dict[str, Any] = {"ocr_enabled": False, "quiet": True, "image_mode": "off", "extract_links": False}
    if LiteParse(max_pages=1, **options).parse(data).total_pages > MAX_PAGES:
        raise UserError(f"has more than {MAX_PAGES:,} pages. Split it.")
    parser = LiteParse(max_pages=MAX_PAGES, output_format="markdown", extract_content_bounds=True, **options)
    return {page.page_num: page.markdown for page in parser.parse(data).pages if page.content_bounds or page.text}


def _docx(data: bytes) -> str:
    """With no pages: they depend on the program and the fonts that show it."""
    text, *notes = re.split(r"(?m)^\[\^\d+\]:\s*", _office(data, "wordprocessingml.document").content)
    return "\n\n".join([re.sub(r"\[\^\d+\]", "", text), *["###### Footnotes"] * bool(notes), *notes])


def _office(data: bytes, kind: str) -> Any:
    if data.startswith(_OLD_OFFICE):
        raise UserError("is locked with a password, or is in Office's old format. Save a copy that is neither.")
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise UserError(f"unpacks to more than {MAX_UNPACKED_BYTES:,} bytes. Split it.")
    return _extract(data, f"{_OFFICE}.{kind}")


def _html(data: bytes, encoding: str | None) -> str:
    found = encoding or chardet.detect(data, max_bytes=len(data) + 1, prefer_superset=True)["encoding"]
    try:
        text = data.decode(found or "utf-8")
    except UnicodeError:
        raise UserError(f"is not {found or 'text'}. Give the right --encoding.") from None
    return str(_extract(text.lstrip("\ufeff").encode() or b" ", "text/html").content)


def _extract(data: bytes, mime_type: str) -> Any:
    import xberg

    html = xberg.ConversionOptions(
        exclude_selectors=list(_AROUND_THE_TEXT),
        preprocessing=xberg.PreprocessingOptions(remove_forms=False),  # Some sites wrap each whole page in one.
        extract_metadata=False,
        skip_images=True,
        escape_asterisks=True,
        escape_underscores=True,
        escape_misc=True,
    )
    config = xberg.ExtractionConfig(
        output_format="markdown",
        pages=xberg.PageConfig(extract_pages=True),
        html_options=html,
        security_limits=xberg.SecurityLimits(max_compression_ratio=2000, max_table_cells=1_000_000),
        max_archive_depth=0,
        disable_ocr=True,
        enable_quality_processing=False,
        use_cache=False,
    )
    source = xberg.ExtractInput(kind="bytes", bytes=data, mime_type=mime_type)
    return asyncio.run(xberg.extract(source, config)).results[0]


def _escaped(text: str) -> str:
    return re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", text)


def _blocks(markdown: str) -> Iterator[Block]:
    rows: list[list[str]] = []
    marker = ""
    for before, token in itertools.pairwise([Token("", "", 0), *_MARKDOWN.parse(markdown)]):
        text = _plain(token) if token.type == "inline" else token.content.strip()
        if token.type == "list_item_open":
            marker = f"{token.info}{token.markup} " * bool(token.info)  # A number may be a year, or a clause's name.
        elif token.type == "tr_open":
            rows.append([])
        elif before.type in ("th_open", "td_open"):
            rows[-1].append(text)
        elif token.type == "table_close":
            yield Block("table", "\n".join(" | ".join(row).rstrip("| ") for row in rows if any(row)))
            rows = []
        elif text and before.type == "heading_open":
            yield Block("heading", text, int(before.tag[1]))
        elif text or (marker and token.type == "list_item_close"):
            yield Block("paragraph", marker + text)
            marker = ""


def _plain(inline: Token) -> str:
    """Without emphasis, pictures and the addresses of links."""
    parts = [" " if part.tag == "br" else part.content for part in inline.children or () if part.type != "image"]
    return " ".join("".join(parts).replace("\u00ad", "").split())


def _serve(connection: Connection) -> None:
    while True:
        file, encoding = connection.recv()
        try:
            connection.send(convert(file, encoding))
        except UserError as refusal:
            connection.send(str(refusal))
        except Exception as error:  # The libraries' errors share no base class.
            damaged = f"is damaged or cut short ({error!s:.150}). Download or save it again."
            connection.send(_LOCKED if "password" in str(error).lower() else damaged)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
