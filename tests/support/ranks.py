"""One of several learner ranks, without Ray: python -m support.ranks RANK RANKS FOLDER."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

from memsearcher.learning.checkpoints import load_checkpoint, save_checkpoint
from memsearcher.settings import load_protocol
from support.learning import LOSS, learner_gradient, make_learner, make_sample, uneven_groups, weights_of


def batches():
    return {"uneven": uneven_groups(), "fewer_contexts_than_ranks": [[make_sample(7, 1.0)]]}


def main(rank, ranks, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
    results = {}
    for tokens in (64, 4096):
        learner = make_learner(folder / "model", folder / "reference", micro_batch_tokens=tokens)
        results |= {(name, tokens): learner_gradient(learner, groups) for name, groups in batches().items()}

    learner = make_learner(folder / "model")
    load_checkpoint(folder / "one_rank", learner.policy, learner.optimizer)
    learner.update(uneven_groups(), LOSS, 1.0)
    protocol = load_protocol("default")
    save_checkpoint(folder / "two_ranks", learner.policy, learner.optimizer, folder / "model", protocol, "float32")
    results["weights"] = weights_of(learner)
    if rank == 0:
        torch.save(results, folder / "results.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
