"""Ray: starting a private instance or joining `RAY_ADDRESS`, and checking that it has what the run asks for."""

import logging
import os
import secrets
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from unittest.mock import patch

import ray
from ray._private import ray_constants
from ray.exceptions import RayActorError, RayTaskError

from memsearcher.errors import ServiceError, UserError
from memsearcher.learning.settings import Device, Precision
from memsearcher.samplers.local import Engine, choose_engine
from memsearcher.training.config import Config

log = logging.getLogger(__name__)

_QUIET = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@dataclass(frozen=True)
class Hardware:
    """The config's `auto` values, settled."""

    device: Device
    precision: Precision
    engine: Engine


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


def choose_hardware(config: Config, gpus_by_node: list[int]) -> Hardware:
    """Refuse at once what Ray would wait for for ever."""
    cluster, sampler = config.cluster, config.sampler
    if config.device == "cuda" and not any(gpus_by_node):
        raise UserError(
            f"This recipe needs {cluster.ranks + sampler.gpus} GPUs, and none was found. Without one, "
            "run recipe=demo, or give a tiny model with device=cpu cluster.ranks_per_node=1."
        )
    device: Device = "cuda" if config.device != "cpu" and any(gpus_by_node) else "cpu"
    if cluster.nodes > len(gpus_by_node):
        raise UserError(
            f"cluster.nodes (WORLD_SIZE) is {cluster.nodes}, but Ray has {len(gpus_by_node)}. "
            "Set RAY_ADDRESS to a cluster of that size, or lower it."
        )
    engine = choose_engine(sampler.engine)
    if sampler.tensor_parallel > 1 and (device, engine) != ("cuda", "vllm"):
        raise UserError("Tensor parallelism needs GPUs and vLLM. Set sampler.tensor_parallel=1.")
    if device == "cuda":
        _check_gpus(config, gpus_by_node)
    elif sampler.gpus:
        raise UserError(f"sampler.gpus is {sampler.gpus}, but the run is on the CPU. Set sampler.gpus=0.")
    if (device, sampler.engine, engine) == ("cuda", "auto", "transformers"):
        log.warning("vLLM is not installed, so rollouts will be slow. Run `pip install -r requirements-gpu.txt`.")
    automatic: Precision = "bfloat16" if device == "cuda" else "float32"
    return Hardware(device, automatic if config.precision == "auto" else config.precision, engine)


def _check_gpus(config: Config, gpus_by_node: list[int]) -> None:
    cluster, sampler = config.cluster, config.sampler
    if (sampler.gpus or cluster.ranks_per_node) % sampler.tensor_parallel:
        key = "sampler.gpus" if sampler.gpus else "cluster.ranks_per_node"
        raise UserError(f"sampler.tensor_parallel={sampler.tensor_parallel} must divide {key}. Change one of them.")
    spare = sorted(gpus_by_node, reverse=True)
    spare[: cluster.nodes] = [gpus - cluster.ranks_per_node for gpus in spare[: cluster.nodes]]
    if min(spare) < 0 or sum(gpus - gpus % sampler.tensor_parallel for gpus in spare) < sampler.gpus:
        raise UserError(
            f"The run asks for {cluster.ranks_per_node} GPUs on each of {cluster.nodes} nodes and {sampler.gpus} more "
            f"for sampling, but the nodes have {gpus_by_node}. Lower cluster.ranks_per_node (N_GPUS_PER_NODE), "
            "cluster.nodes (WORLD_SIZE) or sampler.gpus."
        )


def thread_limit(config: Config, hardware: Hardware, processes: int) -> dict[str, str]:
    """Ray would give each actor one thread. Sampling and learning take turns, so each side may use every core."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = config.cluster.threads or (max(cores // processes, 1) if hardware.device == "cpu" else 1)
    return {"OMP_NUM_THREADS": str(threads)}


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
