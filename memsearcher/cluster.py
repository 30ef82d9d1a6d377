"""Ray: starting a private instance or joining `RAY_ADDRESS`."""

import logging
import os
import secrets
import signal
import site
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self
from unittest.mock import patch

import ray
from ray._private import ray_constants

from memsearcher.errors import UserError
from memsearcher.scratch import scratch_folder

_QUIET = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


class Cluster:
    """A given cluster is joined on entry. An embedded one waits for `start`, so bad settings are refused sooner."""

    def __init__(self) -> None:
        address = os.environ.get("RAY_ADDRESS")
        self.address = address if address and address != "local" else None
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        if self.address:
            try:
                ray.init(self.address, logging_level=logging.WARNING, runtime_env={"env_vars": _QUIET})
            except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
                raise UserError(
                    f"Cannot join the Ray cluster at RAY_ADDRESS={self.address} ({error}). "
                    "Start it, or unset RAY_ADDRESS to run on this machine alone."
                ) from error
        return self

    def __exit__(self, *_: object) -> None:
        ray.shutdown()
        self._cleanup.close()

    def start(self) -> None:
        if not self.address:
            self._cleanup.enter_context(_embedded_ray())

    def require_free_gpus(self, count: int) -> None:
        if self.address and (free := ray.available_resources().get("GPU", 0)) < count:
            raise UserError(
                f"The run needs {count} GPUs, and other jobs have left {free:g} free. Wait, or ask for fewer."
            )

    def gpus_by_node(self) -> list[int]:
        if self.address:
            return [int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]]
        import torch

        return [torch.cuda.device_count()]


def share_of_cores(processes: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(cores // processes, 1)


@contextmanager
def _embedded_ray() -> Iterator[None]:
    """Ray on loopback alone.

    Even with usage statistics off, Ray asks the cloud metadata addresses which provider it runs on, unless
    ~/ray_bootstrap_config.yaml exists. So its daemons get a home folder that has one, and our actors get the real one.
    """
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    for_actors = _QUIET | {"HOME": str(Path.home()), "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    # Ray would keep its token in the home folder, and a process remembers the first one that it reads.
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    with scratch_folder() as home:
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        for_daemons = {
            "HOME": str(home),
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_USAGE_STATS_ENABLED": "0",
            ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        }
        # This process read that last variable when it imported Ray.
        on_one_machine = patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False)
        with patch.dict(os.environ, for_daemons), on_one_machine, _children_deaf_to_sigterm():
            ray.init(
                "local",
                num_cpus=0,  # Our actors reserve none, and Ray starts an idle process for each.
                include_dashboard=False,
                logging_level=logging.WARNING,
                runtime_env={"env_vars": for_actors},
                _temp_dir=str(home),
            )
        yield


@contextmanager
def _children_deaf_to_sigterm() -> Iterator[None]:
    """A scheduler signals every process of a job. The workers must outlive that, to save. They end with the driver."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
