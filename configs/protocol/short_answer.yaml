# Search once and read, for a model that cannot keep the agent's format. It is likeliest to follow what it is told last.
defaults: [default, _self_]

name: short_answer
agent: rag
system: Answer from the text.
user: |-
  {passages}

  Question: {question}
  Give only the short answer. Begin your reply with \boxed{ and end it with }.
prefill: ""
passage_separator: "\n"
default_top_n: 2
max_reply_tokens: 64
