# Every training setting. A recipe changes some of them, and `key=value` on the command line changes any.
defaults:             # The files that are applied on top of this one, in this order.
  - protocol: default
  - agent: null       # react keeps its history, and reader reads documents. A paper recipe then needs protocol=default.
  - recipe: paper_3b
  - preset: null      # fast: see docs/performance.md. memory_credit: see docs/method.md.

model: ???            # A Hugging Face name or folder: any causal language model with a chat template.
save_path: ???        # The run folder. The same command resumes from its last checkpoint.
seed: 0
steps: null           # GRPO steps; null is one epoch. 0 ends the run after distillation.
save_every: 20        # Steps between checkpoints. The last step is always saved, and so is the one before a stop.
save_minutes: 30      # A checkpoint is also written when the last is this old.
keep_last: null       # Keep only so many checkpoints, and the best. null keeps those of save_every, and the last two.
validate_every: null  # Steps between validations on data.validation, which the last step also gets. null is save_every; 0 is never.
best_metric: em       # Or f1, or reward. The step that validates best by it becomes the run's model.
allow_changes: false  # Resume even with settings or questions that change the experiment.
device: auto          # cuda, cpu, or auto for cuda where there is a GPU.
precision: auto       # Of the arithmetic; auto is bfloat16 on GPUs that have it, and else float32. Weights are float32.
                      # fastest is bfloat16 also on a CPU that has instructions for it.
demo: false           # Generate the demo world and an untrained tiny model in save_path/world.

logger: [console, tensorboard]   # And wandb. metrics.jsonl is always written.
project_name: memsearcher        # Events go to save_path/tensorboard/project_name/experiment_name.
experiment_name: run

data:
  dir: data           # Only a prefix for the paths that recipes give.
  train: ???          # Question files, or folders of them.
  weights: null       # For each entry of train, how often its questions are drawn, as in [3,1]. null goes by size.
  validation: []      # Questions that choose the best step: files, or a number to set aside from data.train.
  test: []            # Held-out questions, answered greedily before and after GRPO, and never in between.
  test_limit: null    # The first N of each test file.
  bridge_only: false  # Leave out the questions that do not lead from one supporting article to a second.
  drop_last: false    # With steps=null, leave out a last partial batch. Otherwise the next epoch fills it.
  download:           # FlashRAG's questions with their own paragraphs, for a recipe that has no Wikipedia index.
    benchmarks: []    # hotpotqa, 2wikimultihopqa or both.
    dir: null         # If the run reads from this folder, it first builds train.jsonl, test.jsonl and corpus.jsonl there.
    train: 2000       # Questions from each benchmark's train split,
    test: 500         # and from its dev split.

retriever:            # The first of function, url, index and corpus that is set is used.
  function: null      # FILE.py:name of your own search function. See docs/extending.md.
  url: null           # A running search server.
  index: null         # An index folder, opened for the length of the run.
  corpus: null        # A corpus, first indexed into save_path/index with the next two settings.
  encoder: bm25       # Or bm25-titles, or an embedding model.
  vectors: null       # That encoder's ready-made FAISS flat index over the corpus.

cluster:
  backend: auto       # local runs all in this process, and ray in actors. auto is local for one rank with the
                      # transformers sampler, unless RAY_ADDRESS is set.
  nodes: 1            # More than 1 needs RAY_ADDRESS.
  ranks_per_node: 1   # Learner ranks; on cuda, a GPU each.
  threads: null       # For each CPU rank or sampler; null shares out the cores.

sampler:
  engine: auto            # vllm, transformers, or auto: vllm on GPUs, and on a CPU where it is installed.
  tensor_parallel: 1      # GPUs to each vLLM engine.
  gpus: 0                 # GPUs for sampling alone. With 0, engines are colocated with the learner, and sleep while it learns.
  gpu_memory_share: 0.6   # Of each GPU, for vLLM.
  cpu_cache_gib: 2        # vLLM's KV cache on a CPU.

rollout:
  questions: 256      # In each step.
  group_size: 5       # Trajectories for each question.
  branches: 0         # Further memories that each trajectory writes from each search's passages. See docs/method.md.
  finish_branches: true   # With false, a branch ends once it has written its memory. Only credit for the memory can score that.
  sampling: {temperature: 1.0, top_p: 1.0, top_k: 0}   # top_k 0 is off.
  save_every: 1       # Steps between files in save_path/rollout; 0 saves none.
  refill_rounds: 0    # Dynamic sampling: replace tied groups with other questions' groups, up to this many times.
  overlap: false      # One-step off-policy: sample the next step while this one is learnt.
  search_on_last_turn: true   # With false, a call on the last turn ends the trajectory: no search, and no memory.

# reward, advantage, loss.objective, agent and tools also take FILE.py:name or package.module:name: docs/extending.md.
reward: monotone          # Or paper: docs/method.md has both rules. Or judge, with reward_args.url: see docs/training.md.
reward_args: {}
advantage: null           # grpo, dr_grpo, tree_grpo, information_gain or memory_credit. null: the objective's.
advantage_args: {}
tools: []
advantage_contexts: all   # Or last: an ablation in which earlier contexts get an advantage of 0.

loss:
  objective: ppo      # Or clip_higher, dr_grpo, gspo or cispo.
  objective_args: {}
  clip: 0.2           # This and the next go to an objective that takes them.
  dual_clip: 3.0
  kl_coef: 0.001      # With 0, no reference model is loaded.
  kl_clamp: 10.0
  entropy_coef: 0.001
  denominator: null   # One for a whole optimiser step: tokens, contexts or constant. null goes with the objective.
  constant_tokens: 1024     # With a constant denominator, each context counts as so many tokens.
  skip_tied_groups: false   # They have no advantage, only the KL and entropy terms. They still count in the denominator.
  old_policy: learner # Or sampler: take its log-probabilities, and save a pass.
  importance_cap: 2.0 # With old_policy=sampler, a token's ratio weighs at most this much.

learner:
  learning_rate: 1.0e-6       # AdamW's. It is constant, unless one of the next two is set.
  warmup_steps: 0             # The rate rises linearly over so many steps.
  decay_steps: 0              # It falls linearly to 1/N of its value at step N, and stays there.
  weight_decay: 0.01
  max_grad_norm: 1.0
  contexts_per_update: 640    # A step is cut into optimiser steps of about this size.
  mini_batches: even          # Near-equal ones of whole groups. Or fixed: full ones and a remainder, as the authors do.
  micro_batch_tokens: 16384   # In one pass of one rank. It changes memory and speed, never the gradient.
  activation_checkpointing: auto   # Layers to recompute: as few as the memory allows, true, false or a number.
  compile: false              # Fuse the layers' elementwise work with torch.compile. See docs/performance.md.
  max_skipped_updates: 3      # Stop after this many non-finite gradients in a row.
  lora_rank: 0                # Above 0, GRPO trains adapters of this rank on every linear layer, and nothing else.
  lora_alpha: 32              # An adapter's output is scaled by lora_alpha / lora_rank.

sft:                      # The warm start, before GRPO.
  steps: 0                # 0 starts GRPO from the model as it is.
  teacher: evidence       # It follows each training question's supporting titles to its answer. Or demo.
  data: null              # In place of a teacher: a file of your own demonstrations. See docs/training.md.
  trajectories: null      # In place of a teacher: the right answers in one or several evaluation or rollout folders.
  demonstrations: 1000    # At most this many, a training question each.
  batch_size: 16          # Demonstrations in a step.
  learning_rate: 1.0e-5   # The peak: it rises for a twentieth of the steps, then falls to 0.

distill:                  # On-policy distillation, after the warm start and before GRPO. See docs/training.md.
  teacher: null           # A model with the same tokenizer.
  steps: 0
  learning_rate: null     # Constant. null is learner.learning_rate.

recovery:
  max_restarts: 3     # Faults mended in one phase, and restarts of the learner from one checkpoint.
  wait_minutes: 20    # For a retriever that is down, or a disk that is full.

timeouts: {start: 30, rollout: 120, learn: 240, sync: 30, save: 60, evaluate: 480}   # Minutes, for one phase.
