"""Record what verl's functions give on some tensors: python make_verl_vectors.py verl-X-py3-none-any.whl

The functions are taken out of the wheel, so verl need not be installed.
"""

import ast
import json
import sys
import zipfile
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import torch

LENGTHS, CONSTANT = [1, 4, 9, 6, 3, 7], 16
CASES = {  # Their function, its way to aggregate, and its two clips.
    "ppo": ("vanilla", "token-mean", 0.2, 0.2),
    "clip_higher": ("vanilla", "token-mean", 0.2, 0.28),
    "dr_grpo": ("vanilla", "seq-mean-token-sum-norm", 0.2, 0.2),
    "gspo": ("gspo", "seq-mean-token-mean", 3e-4, 4e-4),
    "cispo": ("cispo", "token-mean", 1.0, 0.2),
}


class ActorConfig(SimpleNamespace):
    def get(self, name, default):
        return default


def functions_of(wheel, path, **known):
    names = {"torch": torch, "defaultdict": defaultdict, "ActorConfig": ActorConfig, "AlgoConfig": int, **known}
    for node in ast.parse(zipfile.ZipFile(wheel).read(path)).body:
        if isinstance(node, ast.FunctionDef) and node.name.startswith(("masked_", "agg_", "compute_")):
            node.decorator_list = []
            exec(f"from __future__ import annotations\n{ast.unparse(node)}", names)
    return SimpleNamespace(**names)


def main(wheel):
    verl = functions_of(
        wheel, "verl/trainer/ppo/core_algos.py", verl_F=functions_of(wheel, "verl/utils/torch_functional.py")
    )
    torch.manual_seed(0)
    mask = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
    rewards, old = torch.tensor([1.0, 0.1, 0.0, 0.9, 0.1, 0.7]), -3 * torch.rand(mask.shape) - 2
    new = old + torch.randn(mask.shape) * torch.tensor([1e-4, 1e-4, 1.0, 0.3, 0.3, 0.4])[:, None]
    new[3, 0] = old[3, 0] + 0.22  # Between the usual clip and the higher one.
    stored = {"source": wheel.name, "lengths": LENGTHS, "constant": CONSTANT, "rewards": rewards.tolist()}
    stored |= {"old_logprobs": old[mask].tolist(), "logprobs": new[mask].tolist()}
    for name, (function, aggregation, low, high) in CASES.items():
        advantages, _ = verl.compute_grpo_outcome_advantage(
            rewards[:, None].clone(), mask.float(), [0] * len(LENGTHS), norm_adv_by_std_in_grpo=name != "dr_grpo"
        )
        clips = {"clip_ratio": low, "clip_ratio_low": low, "clip_ratio_high": high}
        config, logprobs = ActorConfig(**clips, global_batch_info={"loss_scale_factor": CONSTANT}), new.clone()
        compute = getattr(verl, f"compute_policy_loss_{function}")
        loss, _ = compute(old, logprobs.requires_grad_(), advantages, mask.float(), aggregation, config)
        loss.backward()
        stored[name] = {"loss": loss.item(), "gradient": logprobs.grad[mask].tolist()}
    Path(__file__).with_name("verl_vectors.json").write_text(json.dumps(stored) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
