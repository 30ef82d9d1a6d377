"""Running the project's commands as a user would."""

import json
import os
import random
import re
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
MEMSEARCHER = [sys.executable, "-m", "memsearcher"]


@dataclass
class Result:
    status: int
    out: str
    err: str

    def ok(self):
        assert self.status == 0, self.out[-2000:] + self.err[-6000:]
        return self

    def refusal(self):
        """The one message of a command that was refused."""
        assert self.status != 0, self.out
        assert "Traceback" not in self.err and self.err.count("error: ") == 1, self.err
        return self.err.partition("error: ")[2]


def environment(**variables):
    """The scripts take the Python on PATH, so this one comes first."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)} | {k: str(v) for k, v in variables.items()}


def run(*command, cwd=None, **variables):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment(**variables), capture_output=True, text=True
    )
    return Result(done.returncode, done.stdout, done.stderr)


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def free_port():
    """Above Ray's workers' ports and below the kernel's own choices, so that it stays free while a server loads."""
    for port in random.SystemRandom().sample(range(20_000, 32_768), 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    pytest.fail("no port is free")


@contextmanager
def running_server(command, health_url, log, seconds=300, **variables):
    """Start a server, wait until it is healthy, and stop it with all its children afterwards."""
    with log.open("w") as file:
        process = subprocess.Popen(
            list(map(str, command)), env=environment(**variables), stdout=file, stderr=file, start_new_session=True
        )
    try:
        deadline = time.monotonic() + seconds
        while not _answers(health_url):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-6000:]
            time.sleep(0.3)
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, 9)
        process.wait()


def _answers(url):
    try:
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60).status == 200
    except OSError:
        return False


def traced(trace):
    """A prefix under which a command's connections and listening sockets, its children's too, go into `trace`."""
    calls = "trace=connect,bind,sendto"
    return (
        ["strace", "-f", "--seccomp-bpf", "-qq", "-s", "0", "-e", calls, "-o", trace] if shutil.which("strace") else []
    )


def addresses_in(trace):
    if not trace.exists():
        pytest.skip("strace is not installed")
    found = re.findall(r'inet_addr\("(.+?)"\)|inet_pton\(AF_INET6, "(.+?)"', trace.read_text())
    return {(four or six).removeprefix("::ffff:") for four, six in found}


def results_in(out, name="quiz"):
    """An evaluation folder's summary of one dataset, and its predictions."""
    summary = json.loads((out / "summary.json").read_text())
    return summary["datasets"][name], read_jsonl(out / name / "predictions.jsonl")
