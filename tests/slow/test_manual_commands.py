"""Every plain `bash` and `python` block of the manual, as written and in its order, in a copy of the checkout."""

import re
import sys
from contextlib import ExitStack

import pytest
from support.commands import ROOT, run, running_server
from support.manual import PAGES, blocks, commands

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]


def test_the_commands_that_need_no_gpu_and_no_large_download(tmp_path):
    run("git", "clone", "--quiet", ROOT, clone := tmp_path / "clone").ok()
    for page in PAGES:
        with ExitStack() as servers:  # Each runs until its page ends.
            for kind, code in blocks(page):
                if kind == "python":
                    print(code, run(sys.executable, "-c", code, cwd=clone).ok().out)
                for line in commands(code) if kind == "bash" else ():
                    command = ["bash", "-c", f'cd "$0" && {line}', clone]
                    if port := re.search(r" serve .*--port (\d+)", line):
                        url = f"http://127.0.0.1:{port[1]}/openapi.json"
                        servers.enter_context(running_server(command, url, tmp_path / f"{port[1]}.log"))
                    else:
                        print(line, run(*command).ok().out, sep="\n")
    assert (clone / "checkpoints/demo-seed0/report.html").is_file()
