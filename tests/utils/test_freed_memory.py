"""glibc's allocator, in a process of its own."""

import platform
import sys

import pytest
from support.commands import run

SCRIPT = """
import psutil
from memsearcher.utils import machine

def kept_mb():
    return (psutil.Process().memory_info().rss - start) // 10**6

def use_200_mb():
    b"x" * int("200000000")

start = psutil.Process().memory_info().rss
with machine.reusing_freed_memory() as release_if_short:
    for available in (machine.memory_bytes(), 0):
        machine.available_bytes = lambda: available
        use_200_mb()
        release_if_short()
        print(kept_mb())
    use_200_mb()
print(kept_mb())
use_200_mb()
print(kept_mb())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Another allocator is left as it is")
def test_freed_memory_is_kept_only_within_the_block_and_while_there_is_plenty():
    plenty, *others = map(int, run(sys.executable, "-c", SCRIPT).ok().out.split())
    assert plenty >= 190 and max(others) < 20
