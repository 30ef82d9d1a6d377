# For small models on a CPU, which learn the format from a warm start and not from instructions.
defaults: [default, _self_]

name: brief
system: Search Wikipedia, keep what matters in memory, and answer in \boxed{}.
memory_instruction: Rewrite your memory.
missing_memory: stop
default_top_n: 2
max_top_n: 2
max_calls: 1
max_query_chars: 400
max_turns: 3
max_question_tokens: 96
max_passage_tokens: 160
max_memory_tokens: 128
max_reply_tokens: 128
max_response_tokens: 640
