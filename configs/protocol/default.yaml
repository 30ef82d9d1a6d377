# What the model sees. The budgets are the paper's; the texts are our own.
name: default
agent: memsearcher   # The strategy. configs/agent/ has each baseline's prompts.
rules: standard      # Or original: fixed ChatML, and the authors' handling of calls.

# {default_top_n} and {max_top_n} stand for those fields.
system: |-
  You answer questions with the help of a Wikipedia search tool. You work in turns, and you forget everything between
  turns except a short memory that you write yourself. Each turn shows you the question and that memory.

  Begin every turn by reasoning between <think> and </think>. Then do one of two things.

  If a fact is still missing, search for it:
  <tool_call>{"name": "wikipedia_search", "arguments": {"query": "what to look up", "top_n": {default_top_n}}}</tool_call>
  Ask for one fact at a time. "top_n" is the number of passages, from 1 to {max_top_n}; leave it out to get {default_top_n}.

  If you know enough, give the answer alone, in as few words as will do, like this: \boxed{Lisbon}

# The first message of each turn.
user: |-
  Question: {question}
  Memory: {memory}

# The start of the model's first reply, written for it.
prefill: <think>

# After a search, one message holds a tool_response for each call, then the memory_instruction.
# A passage may use {title}, {text}, and {contents} for both as the corpus has them.
# A tool_response may also use {call}, and {memory_instruction} to repeat it after each call instead.
# The memory_instruction may repeat {question} and {memory}, which then count toward max_response_tokens.
passage: "{title}: {text}"
passage_separator: "\n\n"
tool_response: "<tool_response>\n{results}\n</tool_response>\n"
memory_instruction: >-
  These passages will be gone next turn. Write your new memory between <memory> and </memory>. It replaces the old one,
  so keep every fact, old or new, that helps with the question, and leave out the rest.

# If the reply holds no memory block: stop the trajectory, keep the old memory, or clear it.
missing_memory: keep
# If a reply reaches max_reply_tokens: stop (an action ends the trajectory, a memory is missing), or read what there is.
cut_reply: stop

# A call beyond these limits gets a short error in place of passages.
default_top_n: 5
max_top_n: 10
max_calls: 3        # In one turn.
max_query_chars: 1000

max_turns: 5

# A longer question, passage or memory is cut, and counted in the metrics.
max_question_tokens: 695
max_passage_tokens: 400
max_memory_tokens: 1024

max_reply_tokens: 512       # Of each generation. One that writes a memory may also reach max_memory_tokens.
max_response_tokens: 6024   # Of all that follows a turn's prompt. Beyond it, the trajectory ends as an overflow.
