"""This machine's memory, cores, loopback interface and temporary folders."""

import ctypes
import fcntl
import os
import platform
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from memsearcher.utils.errors import UserError

# The environment variables that keep torch's collectives on this machine.
GLOO_INTERFACE, NCCL_INTERFACE = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
ON_LOOPBACK = {GLOO_INTERFACE: LOOPBACK, NCCL_INTERFACE: LOOPBACK}

_PREFIX, _IN_USE = "memsearcher-", "in-use"
_MAX_ROOT_CHARS = 20  # Ray puts its sockets inside, and a socket's whole path may have 107 bytes.
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# For each of mallopt's M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_MAX: the value that keeps memory, and glibc's default.
_MALLOC_OPTIONS = {-1: (-1, 2**17), -2: (2**27, 2**17), -4: (0, 2**16)}


def memory_bytes() -> int:
    """Return the machine's main memory, or its container's limit if that is lower."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in _MEMORY_LIMITS:
        with suppress(OSError, ValueError):  # "max" stands for no limit.
            sizes.append(int(Path(file).read_text()))
    return min(sizes)


def available_bytes() -> int:
    """Return `memory_bytes` less what the whole machine is using, or 0 if the system does not report that."""
    with suppress(OSError):
        kilobytes = dict(re.findall(r"(\w+): +(\d+)", Path("/proc/meminfo").read_text()))
        return max(memory_bytes() - 1024 * (int(kilobytes["MemTotal"]) - int(kilobytes["MemAvailable"])), 0)
    return 0


@contextmanager
def reusing_freed_memory() -> Iterator[Callable[[], None]]:
    """Within the block, make glibc keep freed memory for the next allocation.

    Otherwise each large tensor goes back to the system, and the next one has to be paged in and zeroed anew.
    The heap then fragments, so this yields a function that gives it back if half of the machine's memory is in use.
    """
    if platform.libc_ver()[0] != "glibc":
        yield lambda: None
        return
    libc = ctypes.CDLL(None)

    def release_if_short() -> None:
        if 2 * available_bytes() < memory_bytes():
            libc.malloc_trim(0)

    for option, (value, _) in _MALLOC_OPTIONS.items():
        libc.mallopt(option, value)
    try:
        yield release_if_short
    finally:
        for option, (_, default) in _MALLOC_OPTIONS.items():
            libc.mallopt(option, default)
        libc.malloc_trim(0)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a temporary folder, and delete those that killed processes have left.

    Each process locks a marker in its folder for as long as it lives, so a free lock marks an abandoned folder.
    """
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


def share_of_cores(processes: int) -> int:
    """Return the number of cores that each of so many processes may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(cores // processes, 1)


def require_memory(job: str, needed: int, way_out: str) -> None:
    """Refuse a job that needs more bytes of memory than the machine has."""
    memory = memory_bytes()
    if needed > memory:
        raise UserError(f"{job} needs {needed / 1e9:.1f} GB of memory, and there are {memory / 1e9:.1f} GB. {way_out}")
