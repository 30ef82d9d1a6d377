"""One rank of the learner. Every rank is given the whole batch and takes its own part, so all calls are collective."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import torch
import torch.distributed as dist
from torch import Tensor

from memsearcher.errors import UserError
from memsearcher.learning.loss import grpo_terms
from memsearcher.learning.model import entropy, fixed_logprobs, load_sharded, token_logprobs
from memsearcher.learning.packing import Pack, Sample, pack, pack_update, split_updates
from memsearcher.learning.settings import Denominator, Device, LearnerSettings, LossSettings, Precision


class Learner:
    def __init__(
        self, model: Path, settings: LearnerSettings, device: Device, precision: Precision, with_reference: bool
    ) -> None:
        """Uses the default process group, or runs as the only rank if there is none."""
        if not dist.is_initialized():
            dist.init_process_group(
                "nccl" if device == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1
            )
        self.settings = settings
        self.device = torch.device(device)
        dtype = getattr(torch, precision)
        self.policy = load_sharded(model, self.device, torch.float32, dtype).train()
        if settings.activation_checkpointing:
            self.policy.gradient_checkpointing_enable({"use_reentrant": False})
        self.reference = load_sharded(model, self.device, dtype, dtype) if with_reference else None
        self.optimizer = torch.optim.AdamW(
            self.policy.parameters(), settings.learning_rate, weight_decay=settings.weight_decay, fused=True
        )
        self._skipped_in_a_row = 0

    def update(self, groups: Sequence[Sequence[Sample]], loss: LossSettings, temperature: float) -> dict[str, float]:
        """Learn from one batch of rollouts, in one or more optimiser steps. Returns the means over those steps."""
        updates = [self._packs(s, loss.denominator) for s in split_updates(groups, self.settings.contexts_per_update)]
        # During the first optimiser step the policy still is the old policy, so that step needs no extra pass.
        old = [None, *(fixed_logprobs(self.policy, packs, temperature) for packs in updates[1:])]
        reports = [self._grpo_step(packs, own, loss, temperature) for packs, own in zip(updates, old, strict=True)]
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # A sampler on the same GPU is about to wake up.

        applied = [report for report in reports if report]
        means = {name: fmean(report[name] for report in applied) for name in (applied[0] if applied else ())}
        return means | {"updates": len(applied), "skipped_updates": len(reports) - len(applied)}

    def imitate(self, samples: Sequence[Sample], learning_rate: float) -> dict[str, float]:
        """One optimiser step of cross-entropy on the demonstrated tokens."""
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        sums: dict[str, float] = defaultdict(float)
        for own in self._packs(samples, "tokens"):
            self._backward({"loss": -token_logprobs(self.policy, own, 1.0)[0]}, own, sums)
        return self._step(sums)

    def logprobs(self, samples: Sequence[Sample], temperature: float = 1.0) -> list[list[float]]:
        """What the policy now gives each sample's sampled tokens."""
        packs = [pack([sample], [1.0], self.device) for sample in samples]
        return [logprobs.tolist() for logprobs in fixed_logprobs(self.policy, packs, temperature)]

    def _grpo_step(
        self, packs: list[Pack], old: list[Tensor] | None, loss: LossSettings, temperature: float
    ) -> dict[str, float]:
        reference = fixed_logprobs(self.reference, packs, temperature) if self.reference is not None else None
        sums: dict[str, float] = defaultdict(float)
        for index, own in enumerate(packs):
            logprobs, distributions = token_logprobs(self.policy, own, temperature)
            old_logprobs = old[index] if old else logprobs.detach()
            reference_logprobs = reference[index] if reference else logprobs.detach()
            terms = grpo_terms(logprobs, old_logprobs, reference_logprobs, entropy(distributions), own.advantages, loss)
            del distributions
            terms["logprob_gap"] = (old_logprobs - own.sampler_logprobs).abs()
            if not reference:
                del terms["kl"]  # Not measured, which is not the same as 0.
            self._backward(terms, own, sums)
        return self._step(sums)

    def _packs(self, samples: Sequence[Sample], denominator: Denominator) -> list[Pack]:
        max_tokens = self.settings.micro_batch_tokens
        return pack_update(samples, denominator, max_tokens, dist.get_rank(), dist.get_world_size(), self.device)

    def _backward(self, terms: dict[str, Tensor], own: Pack, sums: dict[str, float]) -> None:
        # The weights already hold the whole step's denominator, so undo FSDP2's averaging over ranks.
        (terms["loss"] @ own.weights * dist.get_world_size()).backward()
        for name, term in terms.items():
            sums[name] += (term.detach() @ own.weights).item()

    def _step(self, sums: dict[str, float]) -> dict[str, float]:
        """Apply the gradient and report on it. One that is not finite touches nothing, and the report is empty."""
        totals = torch.tensor(list(sums.values()), device=self.device)
        dist.all_reduce(totals)
        sharded_norm = torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self.settings.max_grad_norm)
        norm = sharded_norm.full_tensor()  # type: ignore[attr-defined]
        finite = bool(norm.isfinite() and totals.isfinite().all())
        if finite:
            self.optimizer.step()
        self.optimizer.zero_grad()

        self._skipped_in_a_row = 0 if finite else self._skipped_in_a_row + 1
        if self._skipped_in_a_row >= self.settings.max_skipped_updates:
            raise UserError(
                f"The gradient was not finite in {self._skipped_in_a_row} updates in a row, and none was applied. "
                "Lower the learning rate, or set precision=float32."
            )
        return dict(zip(sums, totals.tolist(), strict=True), grad_norm=norm.item()) if finite else {}
