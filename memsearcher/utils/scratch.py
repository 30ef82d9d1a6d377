"""Temporary folders that the next start clears away if their process was killed."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX, _IN_USE = "memsearcher-", "in-use"
_MAX_ROOT_CHARS = 20  # Ray puts its sockets inside, and a socket's whole path may have 107 bytes.


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """The system holds the folder's lock for as long as this process lives, so a free lock marks a dead run's."""
    wanted = filter(None, (os.environ.get("RAY_TMPDIR"), tempfile.gettempdir()))
    root = next((folder for folder in wanted if len(os.fsencode(folder)) <= _MAX_ROOT_CHARS), "/tmp")
    Path(root).mkdir(parents=True, exist_ok=True)
    for marker in Path(root).glob(f"{_PREFIX}*/{_IN_USE}"):
        with suppress(OSError), marker.open("r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if marker.parent.lstat().st_uid == os.getuid():
                shutil.rmtree(marker.parent)
    with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=root, ignore_cleanup_errors=True) as name:
        unmarked = Path(name, f".{_IN_USE}")
        with unmarked.open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            unmarked.rename(Path(name, _IN_USE))
            yield Path(name)
