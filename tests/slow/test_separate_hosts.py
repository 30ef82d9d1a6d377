"""Two Ray nodes in network namespaces of their own, on hosts whose names resolve to loopback, as Debian's do."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack

import pytest
from support.commands import MEMSEARCHER, environment, read_jsonl, run

pytestmark = pytest.mark.slow

HEAD, OTHER = "10.77.0.1", "10.77.0.2"
INTERFACES = {HEAD: "left0", OTHER: "right0"}  # They differ, so no one setting would serve both.


def on(address):
    host = ["ip", "netns", "exec", f"memsearcher-{os.getpid()}-{address}", "unshare", "--uts"]
    return [*host, "sh", "-c", 'hostname 127.0.1.1 && exec "$@"', "sh"]


@pytest.fixture(scope="module")
def network():
    spaces = {address: on(address)[3] for address in INTERFACES}
    with ExitStack() as stack:
        for space in spaces.values():
            if not shutil.which("ip") or run("ip", "netns", "add", space).status:
                pytest.skip("Making network namespaces needs root and iproute2")
            stack.callback(run, "ip", "netns", "delete", space)
        left, right = ([name, "netns", spaces[address]] for address, name in INTERFACES.items())
        run("ip", "link", "add", *left, "type", "veth", "peer", "name", *right).ok()
        for address, name in INTERFACES.items():
            run("ip", "-n", spaces[address], "address", "add", f"{address}/24", "dev", name).ok()
            for link in ("lo", name):
                run("ip", "-n", spaces[address], "link", "set", link, "up").ok()
        yield


@pytest.fixture(scope="module")
def on_the_cluster(network, index, tmp_path_factory):
    """Runs a command of ours on the head node, for the demo on both nodes."""
    (home := tmp_path_factory.mktemp("home")).joinpath("ray_bootstrap_config.yaml").write_text("{}\n")
    ray = {"HOME": home, "RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "a" * 64}
    settings = ["recipe=demo", "cluster.nodes=2", f"retriever.url=http://{HEAD}:8000", "sft.steps=0", "data.test=[]"]
    settings += ["steps=1", "rollout.questions=4", "recovery.max_restarts=0", "timeouts.start=5"]

    with ExitStack() as stack:

        def start(address, command, ready):
            file = stack.enter_context((log := home / f"{time.monotonic()}.log").open("w"))
            variables = environment(**ray, PYTHONUNBUFFERED=1)
            whole = list(map(str, [*on(address), *command]))
            process = subprocess.Popen(whole, env=variables, stdout=file, stderr=file, start_new_session=True)
            stack.callback(process.wait)
            stack.callback(os.killpg, process.pid, signal.SIGKILL)
            while ready not in log.read_text():
                assert process.poll() is None, log.read_text()
                time.sleep(0.2)

        temporary = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True))
        node = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--num-cpus=0"]
        node += ["--object-store-memory=200000000"]
        head = ["--head", "--port=6379", "--include-dashboard=false", f"--temp-dir={temporary}"]
        start(HEAD, [*node, *head, f"--node-ip-address={HEAD}"], "Ray runtime started")
        start(OTHER, [*node, f"--address={HEAD}:6379", f"--node-ip-address={OTHER}"], "Ray runtime started")
        start(HEAD, [*MEMSEARCHER, "index", "serve", index, "--host", HEAD], ":8000")
        yield lambda command, *more, **variables: run(
            *on(HEAD), *MEMSEARCHER, command, *settings, *more, RAY_ADDRESS=f"{HEAD}:6379", **ray, **variables
        )


def test_the_ranks_find_each_other_with_no_interface_named(on_the_cluster, tmp_path):
    on_the_cluster("train", f"save_path={tmp_path}").ok()
    assert len(list(tmp_path.glob("global_step_1/actor/*.distcp"))) == 2
    assert read_jsonl(tmp_path / "metrics.jsonl")[0]["logprob_gap"] < 1e-4


@pytest.mark.parametrize(
    ("name", "told"), [("left0", f"On the node {OTHER}: GLOO_SOCKET_IFNAME names left0"), ("lo", "cannot reach")]
)
def test_a_bad_interface_is_named(on_the_cluster, tmp_path, name, told):
    assert told in on_the_cluster("train", f"save_path={tmp_path}", GLOO_SOCKET_IFNAME=name).refusal()


def test_the_trial_spans_both_nodes(on_the_cluster, tmp_path):
    found = json.loads(on_the_cluster("doctor", f"save_path={tmp_path / 'run'}", "--run", "--json").ok().out)
    assert all(f"over {name}" in found["machines"] for name in INTERFACES.values()) and not list(tmp_path.iterdir())
