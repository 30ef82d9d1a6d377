# @package _global_
# A pretrained model learns two-hop questions on real Wikipedia text, on a CPU. docs/laptop.md has the results.
defaults:
  - override /protocol: laptop
  - _self_

model: HuggingFaceTB/SmolLM2-135M-Instruct
save_path: checkpoints/laptop-seed${seed}
device: cpu
precision: fastest
steps: 30
save_every: 10
data:
  dir: data/2wiki
  train: ${data.dir}/train.jsonl
  test: ${data.dir}/test.jsonl
  bridge_only: true
retriever:
  corpus: ${data.dir}/corpus.jsonl
  encoder: bm25-titles
sampler: {engine: transformers}
advantage: bridge_credit
rollout:
  questions: 16
  group_size: 1
  branches: 31
  finish_branches: false
  sampling: {temperature: 0.8}
  search_on_last_turn: false
  save_every: 1
loss: {kl_coef: 0, entropy_coef: 0, skip_tied_groups: true, old_policy: sampler}
learner:
  learning_rate: 6.0e-5
  warmup_steps: 3
  decay_steps: ${steps}
  contexts_per_update: 260   # Those of four questions.
  micro_batch_tokens: 2048
  activation_checkpointing: false
sft: {steps: 80, teacher: bridge, demonstrations: 160, batch_size: 2, learning_rate: 1.0e-4}
