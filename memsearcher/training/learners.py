"""The FSDP2 ranks as Ray actors, and the driver's handle on all of them."""

import socket
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import ray
import torch.distributed as dist
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from memsearcher.cluster import gather
from memsearcher.errors import UserError
from memsearcher.learning.checkpoints import load_checkpoint, save_checkpoint
from memsearcher.learning.packing import Sample
from memsearcher.training.config import Config
from memsearcher.training.hardware import Hardware, thread_limit
from memsearcher.training.prepare import Setup

_PLACEMENT_SECONDS = 60


@dataclass(frozen=True)
class Location:
    node_id: str
    address: str
    gpu_ids: list[str]
    free_port: int


class Rank:
    """The actor: a `Learner` in its process group."""

    def locate(self) -> Location:
        address = ray.util.get_node_ip_address()
        with socket.create_server((address, 0)) as probe:
            port = probe.getsockname()[1]
        return Location(ray.get_runtime_context().get_node_id(), address, list(map(str, ray.get_gpu_ids())), port)

    def start(self, rank: int, meeting: str, model: Path, config: Config, hardware: Hardware, reference: bool) -> None:
        from memsearcher.learning.learner import Learner

        backend = "cpu:gloo,cuda:nccl" if hardware.device == "cuda" else "gloo"
        dist.init_process_group(backend, init_method=meeting, rank=rank, world_size=config.cluster.ranks)
        self.learner = Learner(model, config.learner, hardware.device, hardware.precision, reference)
        self.sender: Any = None  # vLLM's side of a weight transfer, once `weight_sync` has set one up.
        self._model, self._protocol, self._precision = model, config.protocol, hardware.precision

    def call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        return getattr(self.learner, method)(*arguments)

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self, *arguments)

    def save(self, folder: Path) -> None:
        learner = self.learner
        save_checkpoint(folder, learner.policy, learner.optimizer, self._model, self._protocol, self._precision)

    def load(self, folder: Path) -> None:
        load_checkpoint(folder, self.learner.policy, self.learner.optimizer)


class Learners:
    def __init__(self, config: Config, setup: Setup, model: Path, with_reference: bool) -> None:
        config, hardware = replace(config, protocol=setup.chat.protocol), setup.hardware
        self._config = config
        cluster, gpus = config.cluster, int(hardware.device == "cuda")
        # A bundle cannot be empty, so on a CPU it holds a token amount of memory.
        bundle: dict[str, float] = {"GPU": cluster.ranks_per_node} if gpus else {"memory": 1}
        self._placement = placement_group([bundle] * cluster.nodes, strategy="STRICT_SPREAD")
        if not self._placement.wait(_PLACEMENT_SECONDS):
            raise UserError("Other jobs hold the Ray cluster's GPUs. Wait for them, or lower cluster.ranks_per_node.")
        environment = {"env_vars": thread_limit(config, hardware, cluster.ranks_per_node)}
        self._ranks: list[Any] = [
            ray.remote(Rank)
            .options(
                num_cpus=0,
                num_gpus=gpus,
                runtime_env=environment,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._placement, rank // cluster.ranks_per_node),
            )
            .remote()
            for rank in range(cluster.ranks)
        ]
        first = self.locate()[0]
        # torch's TCP store listens on every interface, so the ranks of one node meet in a file instead.
        self._scratch = tempfile.TemporaryDirectory(prefix="memsearcher-ranks-")
        local = cluster.nodes == 1 and first.node_id == ray.get_runtime_context().get_node_id()
        meeting = f"file://{self._scratch.name}/store" if local else f"tcp://{first.address}:{first.free_port}"
        arguments = (meeting, model, config, hardware, with_reference)
        gather([actor.start.remote(rank, *arguments) for rank, actor in enumerate(self._ranks)])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for actor in self._ranks:
            ray.kill(actor)
        remove_placement_group(self._placement)
        self._scratch.cleanup()

    def update(self, groups: Sequence[Sequence[Sample]]) -> dict[str, float]:
        return dict(self.call("update", groups, self._config.loss, self._config.rollout.sampling.temperature))

    def imitate(self, samples: Sequence[Sample], learning_rate: float) -> dict[str, float]:
        return dict(self.call("imitate", samples, learning_rate))

    def save(self, folder: Path) -> None:
        gather([actor.save.remote(folder) for actor in self._ranks])

    def load(self, folder: Path) -> None:
        gather([actor.load.remote(folder) for actor in self._ranks])

    def locate(self) -> list[Location]:
        return gather([actor.locate.remote() for actor in self._ranks])

    def call(self, method: str, *arguments: Any) -> Any:
        """A method of `Learner`, on every rank. They all give the same result."""
        shared = ray.put(arguments)
        return gather([actor.call.remote(method, shared) for actor in self._ranks])[0]

    def apply(self, function: Callable[..., None], *arguments: Any) -> None:
        """Run `function(rank, *arguments)` in every actor."""
        gather([actor.apply.remote(function, *arguments) for actor in self._ranks])
