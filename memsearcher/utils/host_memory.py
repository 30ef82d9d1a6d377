"""The main memory of this machine, or of its container."""

import os
import re
from contextlib import suppress
from pathlib import Path

_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_bytes() -> int:
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in _LIMITS:
        with suppress(OSError, ValueError):  # "max" stands for no limit.
            sizes.append(int(Path(file).read_text()))
    return min(sizes)


def available_bytes() -> int:
    """What is left of it if all that the machine uses counts against it. 0 where the system does not tell."""
    with suppress(OSError):
        kilobytes = dict(re.findall(r"(\w+): +(\d+)", Path("/proc/meminfo").read_text()))
        return max(memory_bytes() - 1024 * (int(kilobytes["MemTotal"]) - int(kilobytes["MemAvailable"])), 0)
    return 0
