format_version: 1
model: /stored/run/start
save_path: /stored/run
seed: 0
steps: 1
save_every: 3
device: cpu
precision: auto
demo: false
logger:
- console
project_name: memsearcher
experiment_name: run
data:
  dir: data
  train:
  - /stored/run/quiz.jsonl
  test:
  - /stored/run/quiz.jsonl
  test_limit: 20
retriever:
  url: null
  index: null
  corpus: /stored/run/corpus.jsonl
  encoder: bm25
  vectors: null
cluster:
  nodes: 1
  ranks_per_node: 1
  threads: null
sampler:
  engine: transformers
  tensor_parallel: 1
  gpus: 0
  gpu_memory_share: 0.6
  cpu_cache_gib: 2.0
rollout:
  questions: 1
  group_size: 2
  sampling:
    temperature: 1.0
    top_p: 1.0
    top_k: 0
  save_every: 1
reward: monotone
advantage_contexts: all
loss:
  clip: 0.2
  dual_clip: 3.0
  kl_coef: 0.001
  kl_clamp: 10.0
  entropy_coef: 0.001
  denominator: tokens
learner:
  learning_rate: 1.0e-05
  weight_decay: 0.01
  max_grad_norm: 1.0
  contexts_per_update: 640
  micro_batch_tokens: 1024
  activation_checkpointing: false
  max_skipped_updates: 3
sft:
  steps: 0
  teacher: evidence
  demonstrations: 150
  batch_size: 3
  learning_rate: 0.0003
protocol:
  name: brief
  agent: memsearcher
  rules: standard
  system: Search Wikipedia, keep what matters in memory, and answer in \boxed{}.
  user: 'Question: {question}

    Memory: {memory}'
  prefill: <think>
  passage: '{title}: {text}'
  passage_separator: '


    '
  tool_response: '<tool_response>

    {results}

    </tool_response>

    '
  memory_instruction: Rewrite your memory.
  missing_memory: stop
  cut_reply: stop
  default_top_n: 2
  max_top_n: 2
  max_calls: 1
  max_query_chars: 400
  max_turns: 3
  max_question_tokens: 96
  max_passage_tokens: 160
  max_memory_tokens: 128
  max_reply_tokens: 4
  max_response_tokens: 640
