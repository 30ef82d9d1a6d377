"""One rank of the learner. Every rank is given the whole batch and takes its own part, so all calls are collective."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

import torch
import torch.distributed as dist
from torch import Tensor

from memsearcher.agent.trajectory import Context
from memsearcher.errors import UserError
from memsearcher.learning import lora
from memsearcher.learning.head import CHUNK
from memsearcher.learning.loss import grpo_terms
from memsearcher.learning.model import Scorer, fixed_logprobs, load_model, shard, token_logprobs
from memsearcher.learning.packing import Pack, Sample, Update, pack, pack_update, split_updates
from memsearcher.learning.settings import Denominator, Device, LearnerSettings, LossSettings, Precision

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
        causal, dtype = load_model(model).train(), getattr(torch, precision)
        if settings.activation_checkpointing:
            causal.gradient_checkpointing_enable({"use_reentrant": False})
        if settings.lora_rank:
            lora.add_adapters(causal, settings.lora_rank, settings.lora_alpha, seed)
        self.policy = shard(Scorer(causal), self.device, dtype)
        self.reference = self.policy if with_reference else None  # With its adapters off, it is the start model.
        if with_reference and not settings.lora_rank:
            self.reference = shard(Scorer(load_model(model).requires_grad_(False)), self.device, dtype)
        self._trained = [parameter for parameter in self.policy.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(
            self._trained, settings.learning_rate, weight_decay=settings.weight_decay, fused=True
        )
        self.skipped_in_a_row = 0

    def update(self, groups: Sequence[Sequence[Sample]], loss: LossSettings, temperature: float) -> dict[str, float]:
        """Learn from one batch of rollouts, in one or more optimiser steps. Returns the means over those steps."""
        self._set_rate(self.settings.learning_rate)
        updates = split_updates(groups, self.settings.contexts_per_update, loss.skip_tied_groups)
        steps = [self._packs(update, loss.denominator) for update in updates]
        old: list[list[Tensor] | None]
        if loss.old_policy == "sampler":
            old = [[own.sampler_logprobs for own in packs] for packs in steps]
        else:  # During the first optimiser step the policy still is the old policy, so that step needs no extra pass.
            old = [None, *(fixed_logprobs(self.policy, packs, temperature) for packs in steps[1:])]
        reports = [self._grpo_step(packs, own, loss, temperature) for packs, own in zip(steps, old, strict=False)]
        self._free_memory()

        applied = [report for report in reports if report]
        means = {name: fmean(report[name] for report in applied) for name in (applied[0] if applied else ())}
        if applied:  # Only before any update does the gap tell whether the two sides hold the same model.
            means["logprob_gap"] = applied[0]["logprob_gap"]
        return means | {"updates": len(applied), "skipped_updates": len(reports) - len(applied)}

    def imitate(self, samples: Sequence[Sample], learning_rate: float) -> dict[str, float]:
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

    def weights(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """The policy as a sampler takes it: whole, under Hugging Face's names, with any adapters folded in."""
        return lora.plain_weights(dict(self.policy.named_parameters()), self.settings.lora_scaling, dtype)

    def rehearse(self, context_tokens: int) -> None:
        """Run the largest pack that can come, and change nothing. Too little memory then shows now, not in a day."""
        total = max(self.settings.micro_batch_tokens, context_tokens)
        lengths = [min(context_tokens, total - start) for start in range(0, total, context_tokens)]
        contexts = [Context() for _ in lengths]
        for row, (context, length) in enumerate(zip(contexts, lengths, strict=True)):
            sampled = min(length, CHUNK)
            context.add_given([row % 2] * (length + 1 - sampled))
            context.add_sampled([row % 2] * sampled, [0.0] * sampled)
        largest = pack(list(map(Sample, contexts)), [0.0] * len(contexts), self.device)
        try:
            moments = [] if self.optimizer.state else [torch.zeros_like(own) for own in 2 * self._trained]
            for _ in range(1 + (self.device.type == "cuda")):  # The second pass meets the first one's gradients.
                token_logprobs(self.policy, largest, 1.0)[0].sum().backward()
        except torch.OutOfMemoryError:
            raise UserError(
                f"A pass over {total} tokens does not fit in memory. Lower learner.micro_batch_tokens or the "
                "protocol's budgets, add ranks, or set learner.lora_rank. `memsearcher doctor` estimates each."
            ) from None
        del moments
        self.optimizer.zero_grad()
        self._free_memory()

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
            old_logprobs = old[index] if old else logprobs.detach()
            reference_logprobs = reference[index] if reference else logprobs.detach()
            terms = grpo_terms(logprobs, old_logprobs, reference_logprobs, entropy, own.advantages, loss)
            terms["logprob_gap"] = (logprobs - own.sampler_logprobs).abs()
            if not reference:
                del terms["kl"]  # Not measured, which is not the same as 0.
            self._backward(terms, own, sums)
        return self._step(sums)

    def _packs(self, update: Update, denominator: Denominator) -> list[Pack]:
        max_tokens = self.settings.micro_batch_tokens
        return pack_update(update, denominator, max_tokens, dist.get_rank(), dist.get_world_size(), self.device)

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
