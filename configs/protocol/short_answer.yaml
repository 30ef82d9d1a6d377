# Search once and read, for a model that cannot keep the agent's format. Small models follow examples, not instructions.
defaults: [default, _self_]

name: short_answer
agent: rag
system: |-
  Answer from the text, in as few words as will do.

  Text: Varn Bridge: It was designed by Ida Holm in 1931.
  Question: Who designed the Varn Bridge?
  Answer: \boxed{Ida Holm}

  Text: Backups: Copies are kept for 30 days.
  Question: For how many days are backups kept?
  Answer: \boxed{30}
user: |-
  Text: {passages}
  Question: {question}
  Answer:
prefill: ""
passage_separator: "\n"
default_top_n: 2
max_reply_tokens: 64
