"""One rank of the learner. Every rank is given the whole batch and takes its own part, so all calls are collective."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from memsearcher.algorithm.group import Sample
from memsearcher.algorithm.loss import grpo_terms
from memsearcher.algorithm.settings import Denominator, LossSettings
from memsearcher.learner import lora
from memsearcher.learner.memory_profile import profile_memory
from memsearcher.learner.model import as_published, layers_of, load_model, shard, stored_weights
from memsearcher.learner.packing import (
    Pack,
    Update,
    largest_pack,
    pack,
    pack_update,
    repack,
    split_fixed,
    split_updates,
)
from memsearcher.learner.recomputation import Recomputation
from memsearcher.learner.scorers import PackedScorer, Scorer, fixed_logprobs, packing_fault, token_logprobs
from memsearcher.learner.settings import Device, LearnerSettings, Precision
from memsearcher.utils.errors import UserError

Sums = dict[str, Tensor]


class Learner:
    def __init__(
        self,
        model: Path,
        settings: LearnerSettings,
        device: Device,
        precision: Precision,
        with_reference: bool,
        seed: int = 0,
    ) -> None:
        """Uses the default process group, or runs as the only rank if there is none."""
        if not dist.is_initialized():
            dist.init_process_group(
                "nccl" if device == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1
            )
        self.start_model, self.settings, self.device, self.precision = model, settings, torch.device(device), precision
        mesh, dtype = init_device_mesh(device, (dist.get_world_size(),)), getattr(torch, precision)
        faults = [None if dist.get_rank() else packing_fault(model, self.device)]
        dist.broadcast_object_list(faults)
        self.packing_fault = faults[0]  # Why this model takes the plain path, if it does.
        scorer = Scorer if self.packing_fault else PackedScorer

        causal = load_model(model, scorer.attention)
        layers = layers_of(causal.get_decoder())
        self.recomputation = Recomputation(layers, settings.recomputed_layers(len(layers)))
        if settings.lora_rank:
            lora.add_adapters(causal, settings.lora_rank, settings.lora_alpha, seed)
        self.policy = shard(scorer(causal), mesh, dtype)
        self.reference = self.policy if with_reference else None  # With its adapters off, it is the start model.
        if with_reference and not settings.lora_rank:
            self.reference = shard(scorer(load_model(model, scorer.attention).requires_grad_(False)), mesh, dtype)
        self._trained = [parameter for parameter in self.policy.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(
            self._trained, settings.learning_rate, weight_decay=settings.weight_decay, fused=True
        )
        for own in self._trained:  # Now, so that the memory is taken, and every checkpoint has every weight's state.
            moments = {name: torch.zeros_like(own) for name in ("exp_avg", "exp_avg_sq")}
            self.optimizer.state[own] = {"step": torch.zeros((), device=self.device), **moments}
        self.skipped_in_a_row = 0
        self._free_memory()

    def update(self, groups: Sequence[Sequence[Sample]], loss: LossSettings, temperature: float) -> dict[str, float]:
        """Learn from one batch of rollouts, in one or more optimiser steps. Returns the means over those steps."""
        self._set_rate(self.settings.learning_rate)
        split = split_fixed if self.settings.mini_batches == "fixed" else split_updates
        updates = split(groups, self.settings.contexts_per_update, loss.skip_tied_groups)
        steps = [self._packs(update, loss.denominator) for update in updates]
        # During the first optimiser step the policy still is the old policy, so that step needs no extra pass.
        by_learner = loss.old_policy == "learner"
        old = [None, *(self._old_logprobs(packs, temperature) if by_learner else None for packs in steps[1:])]
        reports = [self._grpo_step(packs, own, loss, temperature) for packs, own in zip(steps, old, strict=False)]
        self._free_memory()

        applied = [report for report in reports if report]
        means = {name: fmean(report[name] for report in applied) for name in (applied[0] if applied else ())}
        if applied:  # Only before any update does the gap tell whether the two sides hold the same model.
            means["logprob_gap"] = applied[0]["logprob_gap"]
        return means | {"updates": len(applied), "skipped_updates": len(reports) - len(applied)}

    def sft_step(self, samples: Sequence[Sample], learning_rate: float) -> dict[str, float]:
        """One optimiser step of cross-entropy on the demonstrated tokens."""
        self._set_rate(learning_rate)
        sums: Sums = defaultdict(self._zero)
        for own in self._packs(Update(samples), "tokens"):
            self._backward({"loss": -token_logprobs(self.policy, own, 1.0)[0]}, own, sums)
        return self._step(sums)

    def logprobs(self, samples: Sequence[Sample], temperature: float = 1.0) -> list[list[float]]:
        """What the policy now gives each sample's sampled tokens."""
        packs = [pack([sample], [1.0], self.device) for sample in samples]
        return [logprobs.tolist() for logprobs in fixed_logprobs(self.policy, packs, temperature)]

    def weights(self, dtype: torch.dtype, empty: bool = False) -> Iterator[tuple[str, Tensor]]:
        """The policy as a sampler takes it: whole, as in the start model's files, with any adapters folded in.

        With `empty`, they are meta tensors, and the call is not collective.
        """
        stored = stored_weights(self.policy)
        if empty:
            stored = {name: torch.empty(own.shape, dtype=own.dtype, device="meta") for name, own in stored.items()}
        return as_published(self.policy.causal, lora.plain_weights(stored, self.settings.lora_scaling, dtype))

    def profile_memory(self, context_tokens: int) -> str:
        """Run the largest pack that can come, and change no weight. This settles `activation_checkpointing: auto`."""
        largest = largest_pack(self._pack_tokens, context_tokens, self.device)
        plan = profile_memory(
            self.policy, self.recomputation, largest, self.settings.activation_checkpointing == "auto"
        )
        self.optimizer.zero_grad()
        self._free_memory()
        return plan

    def _old_logprobs(self, packs: list[Pack], temperature: float) -> list[Tensor]:
        """For each pack, of the tokens that have an advantage. The others' ratio is multiplied by 0."""
        samples = [sample for own in packs for sample in own.samples if sample.advantage]
        found = torch.cat(fixed_logprobs(self.policy, repack(samples, self._pack_tokens, self.device), temperature))
        return list(found.split([int(own.advantages.count_nonzero()) for own in packs]))

    def _grpo_step(
        self, packs: list[Pack], old: list[Tensor] | None, loss: LossSettings, temperature: float
    ) -> dict[str, float]:
        reference = None
        if self.reference is not None:
            with lora.adapters_off(self.reference):
                reference = fixed_logprobs(self.reference, packs, temperature)
        sums: Sums = defaultdict(self._zero)
        for index, own in enumerate(packs):
            logprobs, entropy = token_logprobs(self.policy, own, temperature)
            old_logprobs = own.sampler_logprobs if loss.old_policy == "sampler" else logprobs.detach()
            if old:
                old_logprobs = old_logprobs.masked_scatter(own.advantages != 0, old[index])
            reference_logprobs = reference[index] if reference else logprobs.detach()
            terms = grpo_terms(logprobs, old_logprobs, reference_logprobs, entropy, own.advantages, loss)
            terms["logprob_gap"] = (logprobs - own.sampler_logprobs).abs()
            terms["credited"] = (own.advantages != 0).float()
            terms["old_policy_kl"] = terms["old_policy_kl"] * terms["credited"]
            if not reference:
                del terms["kl"]  # Not measured, which is not the same as 0.
            self._backward(terms, own, sums)
        if report := self._step(sums):
            report["old_policy_kl"] /= report.pop("credited") or 1.0
        return report

    @property
    def _pack_tokens(self) -> int:
        """A longer context gets a pack to itself, as every one does on the plain path."""
        return 1 if self.packing_fault else self.settings.micro_batch_tokens

    def _packs(self, update: Update, denominator: Denominator) -> list[Pack]:
        return pack_update(update, denominator, self._pack_tokens, dist.get_rank(), dist.get_world_size(), self.device)

    def _backward(self, terms: dict[str, Tensor], own: Pack, sums: Sums) -> None:
        # The weights already hold the whole step's denominator, so undo FSDP2's averaging over ranks.
        (terms["loss"] @ own.weights * dist.get_world_size()).backward()
        sums["weight"] += own.weights.sum()
        for name, term in terms.items():
            sums[name] += term.detach() @ own.weights

    def _step(self, sums: Sums) -> dict[str, float]:
        """Apply the gradient and report on it. One that is not finite touches nothing, and the report is empty."""
        totals = torch.stack(list(sums.values()))
        dist.all_reduce(totals)
        sharded_norm = torch.nn.utils.clip_grad_norm_(self._trained, self.settings.max_grad_norm)
        norm = sharded_norm.full_tensor()  # type: ignore[attr-defined]
        finite = bool(norm.isfinite() and totals.isfinite().all())
        if finite:
            self.optimizer.step()
        self.optimizer.zero_grad()

        self.skipped_in_a_row = 0 if finite else self.skipped_in_a_row + 1
        if self.skipped_in_a_row >= self.settings.max_skipped_updates:
            raise UserError(
                f"The gradient was not finite in {self.skipped_in_a_row} updates in a row, and none was applied. "
                "Lower the learning rate, or set precision=float32."
            )
        report = dict(zip(sums, totals.tolist(), strict=True))
        weight = report.pop("weight") or 1.0  # Below 1 if groups were skipped. The report is of the tokens trained on.
        return {name: total / weight for name, total in report.items()} | {"grad_norm": norm.item()} if finite else {}

    def _set_rate(self, learning_rate: float) -> None:
        """At every step, because a checkpoint brings back the settings that it was saved with."""
        for group in self.optimizer.param_groups:
            group["lr"], group["weight_decay"] = learning_rate, self.settings.weight_decay

    def _zero(self) -> Tensor:
        return torch.zeros((), dtype=torch.float64, device=self.device)

    def _free_memory(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # A sampler on the same GPU is about to wake up.
