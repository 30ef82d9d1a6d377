"""One rank of the learner. Every rank gets the whole batch and takes its own part, so all ranks make every call."""

import itertools
import math
from collections import ChainMap, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from memsearcher.algorithm.group import Sample
from memsearcher.algorithm.loss import Tokens, token_losses
from memsearcher.algorithm.settings import Denominator, LossSettings
from memsearcher.learner import lora
from memsearcher.learner.activation_checkpointing import Recomputation, profile_memory
from memsearcher.learner.compilation import compile_layers
from memsearcher.learner.model import as_published, layers_of, load_model, shard, stored_weights
from memsearcher.learner.objective import apply_objective, load_objective
from memsearcher.learner.packing import (
    MicroBatch,
    MiniBatch,
    largest_micro_batch,
    largest_padded_batch,
    pack_mini_batch,
    repack,
    split_even,
    split_fixed,
    without_zero_advantages,
)
from memsearcher.learner.probes import packing_problem, padding_problem
from memsearcher.learner.scorers import PackedScorer, PaddedScorer, Scorer, fixed_logprobs, token_logprobs
from memsearcher.learner.settings import Device, LearnerSettings, Precision
from memsearcher.utils.errors import UserCodeError, UserError
from memsearcher.utils.user_code import Function

Sums = dict[str, Tensor]  # By name, each term's weighted sum over a mini-batch's tokens.
OldLogprobs = list[tuple[Tensor, Tensor]]  # For each micro-batch: a mask of the tokens that have one, and the values.


class Learner:
    def __init__(
        self,
        model: Path,
        settings: LearnerSettings,
        device: Device,
        precision: Precision,
        with_reference: bool,
        seed: int = 0,
        teacher: Path | None = None,
    ) -> None:
        """Load and shard the model in the default process group, or as the only rank if there is none.

        A `teacher` takes the reference model's place.
        """
        if not dist.is_initialized():
            dist.init_process_group(
                "nccl" if device == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1
            )
        self.start_model = model
        self.settings = settings
        self.device = torch.device(device)
        self.precision = precision
        mesh = init_device_mesh(device, (dist.get_world_size(),))
        dtype = getattr(torch, precision)

        from_first_rank: list[str | None] = [None, None]
        if dist.get_rank() == 0:
            models = [model, teacher] if teacher else [model]  # Both score the same micro-batches.
            for index, problem in enumerate((packing_problem, padding_problem)):
                from_first_rank[index] = next(filter(None, (problem(one, self.device) for one in models)), None)
                if not from_first_rank[index]:
                    break
        dist.broadcast_object_list(from_first_rank)
        self.packing_problem, self.padding_problem = from_first_rank  # Why the model cannot take each faster path.
        scorer = Scorer if self.padding_problem else PaddedScorer if self.packing_problem else PackedScorer

        def load(folder: Path) -> Scorer:
            causal = load_model(folder, scorer.attention)
            if settings.compile:
                compile_layers(causal, self.device)
            return scorer(causal, settings.compile)

        policy = load(model)
        layers = layers_of(policy.causal.get_decoder())
        self.recomputation = Recomputation(layers, settings.recomputed_layers(len(layers)))
        if settings.lora_rank:
            lora.add_adapters(policy.causal, settings.lora_rank, settings.lora_alpha, seed)
        self.policy = shard(policy, mesh, dtype)
        self.reference = self.policy if with_reference else None  # With its adapters off, it is the start model.
        if teacher or (with_reference and not settings.lora_rank):
            self.reference = shard(load(teacher or model).requires_grad_(False), mesh, dtype)
        self._trained = [parameter for parameter in self.policy.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(
            self._trained, settings.learning_rate, weight_decay=settings.weight_decay, fused=True
        )
        for weight in self._trained:  # Now, so that the memory is taken, and every checkpoint has every weight's state.
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            self.optimizer.state[weight] = {"step": torch.zeros((), device=self.device), **moments}
        self.skipped_in_a_row = 0
        self.weights_changed = False  # By the latest `update`, even if it failed.
        self._free_memory()

    def update(
        self,
        groups: Sequence[Sequence[Sample]],
        loss: LossSettings,
        temperature: float,
        objective: Function | None = None,
        step: int = 1,
    ) -> dict[str, float]:
        """Learn from one batch of rollouts, in one or more optimiser steps, and return their mean metrics."""
        objective = objective or load_objective(loss)
        self.weights_changed = False
        self._set_rate(self.settings.learning_rate_at(step))

        split = split_fixed if self.settings.mini_batches == "fixed" else split_even
        mini_batches = split(groups, self.settings.contexts_per_update, loss.skip_tied_groups)
        if loss.skip_tied_groups and not (loss.kl_coef or loss.entropy_coef or objective.is_custom):
            mini_batches = [without_zero_advantages(mini_batch) for mini_batch in mini_batches]
        packed = [self._micro_batches(one, loss.denominator, loss.constant_tokens) for one in mini_batches]

        # During the first optimiser step the policy still is the old policy, so that step needs no extra pass.
        old_logprobs: list[OldLogprobs | None] = [None] * len(packed)
        if loss.old_policy == "learner":
            for index in range(1, len(packed)):
                old_logprobs[index] = self._old_logprobs(packed[index], temperature, objective.is_custom)

        reports = [
            self._grpo_step(micro_batches, old, objective, loss, temperature)
            for micro_batches, old in zip(packed, old_logprobs, strict=True)
        ]
        self._free_memory()

        applied = [report for report in reports if report]
        names = dict.fromkeys(name for report in applied for name in report)
        means = {name: fmean(report.get(name, 0.0) for report in applied) for name in names}
        if applied:  # Only before any update does the gap tell whether the two sides hold the same model.
            means["logprob_gap"] = applied[0]["logprob_gap"]
        return means | {"updates": len(applied), "skipped_updates": len(reports) - len(applied)}

    def sft_step(self, samples: Sequence[Sample], learning_rate: float) -> dict[str, float]:
        """Take one optimiser step of cross-entropy on the demonstrated tokens."""
        self._set_rate(learning_rate)
        sums: Sums = defaultdict(self._zero)
        for micro_batch in self._micro_batches(MiniBatch(samples), "tokens"):
            self._backward({"loss": -token_logprobs(self.policy, micro_batch, 1.0)[0]}, micro_batch, sums)
        return self._step(sums)

    def logprobs(self, samples: Sequence[Sample], temperature: float = 1.0) -> list[list[float]]:
        """Return the current policy's log-probabilities of each sample's sampled tokens."""
        micro_batches = self._micro_batches(MiniBatch(samples), "tokens")
        index_of = {id(sample): index for index, sample in enumerate(samples)}
        on_this_rank = {}
        for micro_batch, logprobs in zip(
            micro_batches, fixed_logprobs(self.policy, micro_batches, temperature), strict=True
        ):
            sizes = [len(sample.context.logprobs) for sample in micro_batch.samples]
            for sample, part in zip(micro_batch.samples, logprobs.split(sizes), strict=True):
                on_this_rank[index_of[id(sample)]] = part.tolist()
        by_rank: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(by_rank, on_this_rank)
        self._free_memory()
        found = ChainMap(*by_rank)
        return [found.get(index_of[id(sample)], []) for sample in samples]

    def weights(self, dtype: torch.dtype, empty: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Yield the policy's whole weights, named as in the start model's files, with any adapters folded in.

        With `empty`, they are meta tensors, and the other ranks need not make the call.
        """
        stored = stored_weights(self.policy)
        if empty:
            stored = {
                name: torch.empty(weight.shape, dtype=weight.dtype, device="meta") for name, weight in stored.items()
            }
        return as_published(self.policy.causal, lora.plain_weights(stored, self.settings.lora_scaling, dtype))

    def profile_memory(self, context_tokens: int) -> str:
        """Run the largest micro-batch without changing a weight, and settle `activation_checkpointing: auto`."""
        build = largest_padded_batch if self._is_padded else largest_micro_batch
        largest = build(self._micro_batch_tokens, context_tokens, self.device)
        plan = profile_memory(
            self.policy, self.recomputation, largest, self.settings.activation_checkpointing == "auto"
        )
        self.optimizer.zero_grad()
        self._free_memory()
        return plan

    def _old_logprobs(self, micro_batches: list[MicroBatch], temperature: float, of_all: bool) -> OldLogprobs:
        """Compute the old policy's log-probabilities. A built-in objective needs none where the advantage is 0."""
        samples, masks = [], []
        for micro_batch in micro_batches:
            chosen = [of_all or sample.has_advantage for sample in micro_batch.samples]
            samples += list(itertools.compress(micro_batch.samples, chosen))
            masks.append(micro_batch.tokens_of(chosen))
        repacked = repack(samples, self._micro_batch_tokens, self.device, self._is_padded)
        logprobs = torch.cat(fixed_logprobs(self.policy, repacked, temperature))
        return list(zip(masks, logprobs.split([int(mask.sum()) for mask in masks]), strict=True))

    def _reference_logprobs(self, micro_batches: list[MicroBatch], temperature: float) -> list[Tensor] | None:
        if self.reference is None:
            return None
        with lora.adapters_off(self.reference):
            return fixed_logprobs(self.reference, micro_batches, temperature)

    def _grpo_step(
        self,
        micro_batches: list[MicroBatch],
        old: OldLogprobs | None,
        objective: Function,
        loss: LossSettings,
        temperature: float,
    ) -> dict[str, float]:
        """Take one optimiser step on a mini-batch, and return its metrics."""
        reference = self._reference_logprobs(micro_batches, temperature)
        sums: Sums = defaultdict(self._zero)
        code_error = None
        for index, micro_batch in enumerate(micro_batches):
            logprobs, entropy = token_logprobs(self.policy, micro_batch, temperature)
            old_logprobs = micro_batch.sampler_logprobs if loss.old_policy == "sampler" else logprobs.detach()
            if old:
                mask, values = old[index]
                old_logprobs = old_logprobs.masked_scatter(mask, values)
            reference_logprobs = reference[index] if reference else logprobs.detach()
            tokens = Tokens(
                logprobs, old_logprobs, reference_logprobs, entropy, micro_batch.advantages, micro_batch.replies
            )
            try:
                policy_loss, terms = apply_objective(objective, tokens, micro_batch)
            except UserCodeError as error:  # Every pass is a collective, so this rank goes on until all can stop.
                policy_loss, terms = logprobs * 0, {}
                code_error = code_error or error
            terms |= token_losses(policy_loss, tokens, loss, objective.declares("truncates_ratio", False))
            terms["logprob_gap"] = (logprobs - micro_batch.sampler_logprobs).abs()
            terms["has_advantage"] = (micro_batch.advantages != 0).float()
            terms["old_policy_kl"] = terms["old_policy_kl"] * terms["has_advantage"]
            if not reference:
                del terms["kl"]  # Not measured, which is not the same as 0.
            self._backward(terms, micro_batch, sums)
        report = self._step(sums, code_error)
        if report:
            report["old_policy_kl"] /= report.pop("has_advantage") or 1.0
        return report

    @property
    def _micro_batch_tokens(self) -> int:
        """A micro-batch's token limit. A longer context gets one to itself, as all do on the plain path."""
        return 1 if self.padding_problem else self.settings.micro_batch_tokens

    @property
    def _is_padded(self) -> bool:
        return self.packing_problem is not None

    def _micro_batches(self, mini_batch: MiniBatch, denominator: Denominator, constant: int = 1) -> list[MicroBatch]:
        rank, num_ranks = dist.get_rank(), dist.get_world_size()
        return pack_mini_batch(
            mini_batch, denominator, self._micro_batch_tokens, rank, num_ranks, self.device, constant, self._is_padded
        )

    def _backward(self, terms: dict[str, Tensor], micro_batch: MicroBatch, sums: Sums) -> None:
        # The weights already hold the whole step's denominator, so undo FSDP2's averaging over ranks.
        (terms["loss"] @ micro_batch.weights * dist.get_world_size()).backward()
        sums["weight"] += micro_batch.weights.sum()
        for name, term in terms.items():
            sums[name] += term.detach() @ micro_batch.weights

    def _step(self, sums: Sums, code_error: UserCodeError | None = None) -> dict[str, float]:
        """Apply the gradient, and return the mean of each term. A non-finite gradient is dropped, and gives {}."""
        local_totals = dict(zip(sums, torch.stack(list(sums.values())).tolist(), strict=True))
        by_rank: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(by_rank, (local_totals, code_error))
        for _, error in by_rank:
            if error:
                self.optimizer.zero_grad()
                raise error
        names = dict.fromkeys(name for totals, _ in by_rank for name in totals)
        report = {name: sum(totals.get(name, 0.0) for totals, _ in by_rank) for name in names}
        sharded_norm = torch.nn.utils.clip_grad_norm_(self._trained, self.settings.max_grad_norm)
        norm = sharded_norm.full_tensor()  # type: ignore[attr-defined]
        finite = bool(norm.isfinite()) and all(map(math.isfinite, report.values()))
        if finite:
            self.optimizer.step()
            self.weights_changed = True
        self.optimizer.zero_grad()

        self.skipped_in_a_row = 0 if finite else self.skipped_in_a_row + 1
        if self.skipped_in_a_row >= self.settings.max_skipped_updates:
            raise UserError(
                f"The gradient was not finite in {self.skipped_in_a_row} updates in a row, and none was applied. "
                "Lower the learning rate, or set precision=float32."
            )
        if not finite:
            return {}
        weight = report.pop("weight") or 1.0  # Below 1 if groups were skipped. The report is of the tokens trained on.
        return {name: total / weight for name, total in report.items()} | {"grad_norm": norm.item()}

    def _set_rate(self, learning_rate: float) -> None:
        """Set the learning rate and the weight decay. Loading a checkpoint brings back its old ones."""
        for group in self.optimizer.param_groups:
            group["lr"], group["weight_decay"] = learning_rate, self.settings.weight_decay

    def _zero(self) -> Tensor:
        return torch.zeros((), dtype=torch.float64, device=self.device)

    def _free_memory(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # A sampler on the same GPU is about to wake up.
