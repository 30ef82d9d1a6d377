"""Ray: starting a private instance or joining `RAY_ADDRESS`, and getting its actors' results and errors."""

import logging
import os
import secrets
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self
from unittest.mock import patch

import ray
from ray._private import ray_constants
from ray.exceptions import RayActorError, RayTaskError

from memsearcher.errors import ServiceError, UserError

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

    def gpus_by_node(self) -> list[int]:
        if self.address:
            return [int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]]
        import torch

        return [torch.cuda.device_count()]


@contextmanager
def actor_errors() -> Iterator[None]:
    """Let an actor's `UserError` out as it was raised, without Ray's traceback in its message."""
    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, UserError):
            raise error.cause from None
        raise
    except RayActorError as error:
        raise ServiceError(f"A worker process died. Run the same command to resume. Ray says: {error}") from error


def gather(calls: list[Any]) -> list[Any]:
    with actor_errors():
        return list(ray.get(calls))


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
    with tempfile.TemporaryDirectory(prefix="memsearcher-ray-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        for_daemons = {
            "HOME": home,
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_USAGE_STATS_ENABLED": "0",
            ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        }
        # This process read that last variable when it imported Ray.
        with patch.dict(os.environ, for_daemons), patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
            ray.init(
                "local",
                num_cpus=0,  # Our actors reserve none, and Ray starts an idle process for each.
                include_dashboard=False,
                logging_level=logging.WARNING,
                runtime_env={"env_vars": for_actors},
            )
        yield
