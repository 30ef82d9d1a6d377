# The authors' prompts and rules as they evaluate, quirks included, for their checkpoints and for reproductions.
# The three texts are theirs, so they are not here: `memsearcher protocol import-original` fetches them.
defaults: [default, _self_]

name: original
rules: original
system: (imported)
user: (imported)
memory_instruction: (imported)

passage: '{contents}\n\n'   # Four characters, not two line breaks.
passage_separator: ""
tool_response: "<tool_response>{call}\n{results}\n</tool_response>\n{memory_instruction}"
missing_memory: clear
cut_reply: read
default_top_n: 10           # Though the prompt says 5.
max_turns: 20
max_reply_tokens: 512

# They set no other limit than the server's 32,768 positions, which these cannot reach first.
max_top_n: 1000
max_calls: 512
max_query_chars: 32768
max_question_tokens: 32768
max_passage_tokens: 32768
max_memory_tokens: 32768
max_response_tokens: 32768
