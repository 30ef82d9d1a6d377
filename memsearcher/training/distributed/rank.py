"""The Ray actor that learns: a `Learner` in its process group."""

import socket
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray
import torch.distributed as dist

from memsearcher.learner.checkpoints import load_checkpoint, save_checkpoint
from memsearcher.learner.learner import Learner
from memsearcher.training.config import Config
from memsearcher.training.hardware import Hardware


@dataclass(frozen=True)
class Location:
    node_id: str
    address: str
    gpu_ids: list[str]
    free_port: int


class Rank:
    def locate(self) -> Location:
        address = ray.util.get_node_ip_address()
        with socket.create_server((address, 0)) as probe:
            port = probe.getsockname()[1]
        return Location(ray.get_runtime_context().get_node_id(), address, list(map(str, ray.get_gpu_ids())), port)

    def start(self, rank: int, meeting: Path | Location, model: Path, config: Config, hardware: Hardware) -> None:
        store: Any
        if isinstance(meeting, Path):
            store = dist.FileStore(str(meeting), config.cluster.ranks)
        else:  # With a socket of ours, because torch's own would listen on every interface.
            place = (meeting.address, meeting.free_port)
            listener = None if rank else socket.create_server(place).detach()
            store = dist.TCPStore(*place, config.cluster.ranks, rank == 0, master_listen_fd=listener)
        backend = "cpu:gloo,cuda:nccl" if hardware.device == "cuda" else "gloo"
        timeout = timedelta(minutes=max(vars(config.timeouts).values()))  # The driver's limits, which name the phase.
        dist.init_process_group(backend, store=store, rank=rank, world_size=config.cluster.ranks, timeout=timeout)
        with_reference = config.loss.kl_coef > 0
        self.learner = Learner(model, config.learner, hardware.device, hardware.precision, with_reference, config.seed)
        self.sender: Any = None  # vLLM's side of a weight transfer, once `weight_sync` has set one up.

    def call(self, method: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        return method(self.learner, *arguments)

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self, *arguments)

    def save(self, folder: Path, *contents: Any) -> None:
        save_checkpoint(folder, self.learner, *contents)

    def load(self, folder: Path) -> None:
        load_checkpoint(folder, self.learner)
