# For the demo's tiny model.
defaults: [default, _self_]

name: demo
system: ""
user: "{question}\nMemory: {memory}"
passage: "{text}"
passage_separator: "\n"
memory_instruction: Rewrite your memory.
missing_memory: stop
default_top_n: 3
max_top_n: 3
max_calls: 1
max_query_chars: 100
max_turns: 3   # None to spare, so a fact that is forgotten cannot be looked up again.
max_question_tokens: 32
max_passage_tokens: 32
max_memory_tokens: 16
max_reply_tokens: 20
max_response_tokens: 96
