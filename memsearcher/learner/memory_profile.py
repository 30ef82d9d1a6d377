"""Trying the largest pack before a run: too little memory shows at once, and what is to spare saves recomputation."""

from typing import Any

import torch
import torch.distributed as dist

from memsearcher.learner.packing import Pack
from memsearcher.learner.recomputation import Recomputation, fewest_recomputed, spare_bytes
from memsearcher.learner.scorers import token_logprobs
from memsearcher.utils.errors import UserError


def profile_memory(policy: Any, recomputation: Recomputation, largest: Pack, choose_layers: bool) -> str:
    """Collective. It leaves gradients behind, and gives what was settled, in words."""
    device = largest.targets.device

    def run() -> None:
        token_logprobs(policy, largest, 1.0)[0].sum().backward()

    def run_again() -> None:
        """As in all but a step's first pass, gradients are there already. Only on a GPU is the peak known."""
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            run()

    def plan() -> str:
        layers = f"{recomputation.count} of {recomputation.num_layers} layers"
        return f"up to {len(largest.tree.token_ids)} tokens a pass, with {layers} recomputed"

    try:
        if choose_layers:
            recomputation.count = recomputation.num_layers
            with recomputation.measuring() as sizes:
                run()
            run_again()
            counts = [0] * dist.get_world_size()
            dist.all_gather_object(counts, fewest_recomputed(sizes, spare_bytes(device, len(counts))))
            recomputation.count = max(counts)  # All ranks wait for the slowest anyway.
        else:
            run()
        run_again()
    except torch.OutOfMemoryError:
        raise UserError(
            f"Memory is too small for {plan()}. Lower learner.micro_batch_tokens or the protocol's budgets, "
            "recompute more layers, add ranks, or set learner.lora_rank. `memsearcher doctor` estimates each."
        ) from None
    return plan()
