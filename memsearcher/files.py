"""Writing results so that an interruption leaves nothing that looks complete, and reading them back."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from memsearcher.errors import UserError

FORMAT_VERSION = 1


def json_line(row: Mapping[str, Any]) -> str:
    """ASCII escapes keep a row on one line for readers that also split at U+2028 and the like."""
    return json.dumps(row) + "\n"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch file that replaces `path` if the block ends well."""
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is a folder or a device. Give the name of a file to write.")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_record(path: Path, fields: Mapping[str, Any]) -> None:
    """Store one JSON object with its `format_version`."""
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **fields}, indent=2, default=str) + "\n")


def read_record(path: Path) -> dict[str, Any]:
    """The fields that `write_record` stored."""
    try:
        fields = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Restore it from a copy, or make it again.") from error
    version = fields.pop("format_version", None) if isinstance(fields, dict) else None
    if version is None:
        raise UserError(f"{path} has no format_version, so MemSearcher did not write it. Check the path.")
    if version != FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}; this release reads {FORMAT_VERSION}. Upgrade it.")
    return dict(fields)


@contextmanager
def locked(folder: Path, refusal: str) -> Iterator[None]:
    """Make `folder` and hold it. The system drops the lock when the process ends, however it ends."""
    from filelock import FileLock, Timeout

    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock", timeout=0).acquire()
    except Timeout:
        raise UserError(refusal) from None
    with lock:
        yield


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A scratch folder that becomes `path` if the block ends well."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} already exists. Choose another folder, or delete it first.")
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{path.name}.partial-", dir=path.parent))
    try:
        inner = scratch / "folder"  # Unlike mkdtemp's own folder, this one has the user's usual permissions.
        inner.mkdir()
        yield inner
        inner.replace(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
