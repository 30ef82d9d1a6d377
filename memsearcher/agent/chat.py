"""A protocol's texts as token ids, framed by the tokenizer's own chat template.

Questions, passages and memories are not trusted: one may spell `<|im_end|>`. A break is marked inside each such
spelling, and the two sides are encoded apart, so it stays text. All other text is encoded as the template would.
"""

import re
from collections.abc import Iterable
from typing import Any

from memsearcher.agent.protocol import Protocol, fill
from memsearcher.agent.trajectory import Search
from memsearcher.errors import UserError

_BREAK, _SLOT = "\ufdd0", "\ufdd1"  # Unicode keeps these noncharacters for a program's internal use.
_SEAM_TOKENS = 16  # Texts can take a few more tokens when joined than they do apart.


class Chat:
    def __init__(self, tokenizer: Any, protocol: Protocol, stop_ids: Iterable[int] = ()) -> None:
        """`tokenizer` is a Hugging Face one. `stop_ids` are any that the model has beyond its end-of-turn token."""
        self.protocol = protocol
        self._tokenizer = tokenizer
        added = tokenizer.get_added_vocab()
        self._added_start = _start_of(added)  # Qwen's <tool_response> and the like are added, but not special.
        self._special_start = _start_of(str(t) for t in tokenizer.added_tokens_decoder.values() if t.special)

        self._prompt_start, self._prompt_end = self._frame(["user"])
        if not self._prompt_end.rstrip().endswith(protocol.prefill):  # Some templates open the thought themselves.
            self._prompt_end += protocol.prefill
        *_, self._results_start, self._results_end = self._frame(["user", "assistant", "user"])

        after_reply = self.encode(self._results_start)[0]
        self.end_id: int = after_reply if after_reply in added.values() else tokenizer.eos_token_id
        self.stop_ids = frozenset({self.end_id, tokenizer.eos_token_id, *stop_ids} - {None})
        budgets = protocol.max_question_tokens + protocol.max_memory_tokens + protocol.max_response_tokens
        self.max_context_tokens = len(self.prompt("", "")) + budgets + _SEAM_TOKENS

    def prompt(self, question: str, memory: str) -> list[int]:
        """The start of a turn, up to and including the prefill."""
        message = fill(self.protocol.user, question=self._as_text(question), memory=self._as_text(memory))
        return self.encode(self._prompt_start + message + self._prompt_end)

    def results(self, searches: list[Search], last_id: int) -> list[int]:
        """What follows a reply that ended with `last_id`: the passages, and the request for a new memory."""
        responses = [fill(self.protocol.tool_response, results=self._as_text(self._show(s))) for s in searches]
        message = "".join(responses) + self.protocol.memory_instruction
        token_ids = self.encode(self._results_start + message + self._results_end)
        return token_ids[1:] if token_ids[0] == last_id else token_ids

    def encode_reply(self, text: str) -> list[int]:
        """A demonstrated reply. It may use tags that are tokens, but text that it quotes cannot end the turn."""
        return self.encode(self._special_start.sub(rf"\g<0>{_BREAK}", text.encode(errors="replace").decode()))

    def count(self, text: str) -> int:
        return len(self.encode(self._as_text(text)))

    def cut(self, text: str, max_tokens: int) -> str:
        """`text`, or as much of its start as fits in `max_tokens`."""
        token_ids = self.encode(self._as_text(text))
        return text if len(token_ids) <= max_tokens else self.decode(token_ids[:max_tokens]).rstrip("\ufffd")

    def encode(self, text: str) -> list[int]:
        parts = (self._tokenizer.encode(part, add_special_tokens=False, verbose=False) for part in text.split(_BREAK))
        return [token for part in parts for token in part]

    def decode(self, token_ids: list[int]) -> str:
        """An id beyond the tokenizer, which a padded output head can sample, has no text."""
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def _as_text(self, text: str) -> str:
        encodable = text.encode(errors="replace").decode()  # JSON can carry half a surrogate pair.
        return self._added_start.sub(rf"\g<0>{_BREAK}", encodable)

    def _show(self, search: Search) -> str:
        if search.error:
            return f"Error: {search.error}."
        return self.protocol.passage_separator.join(
            fill(self.protocol.passage, title=p.title, text=p.text, contents=p.contents) for p in search.passages
        )

    def _frame(self, roles: list[str]) -> list[str]:
        """What the template writes before, between and after messages of these roles."""
        messages = [{"role": "system", "content": self.protocol.system}] if self.protocol.system else []
        messages += [{"role": role, "content": _SLOT} for role in roles]
        parts: list[str] = self._tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        ).split(_SLOT)
        if len(parts) != len(roles) + 1:
            raise UserError("The model's chat template drops or repeats messages. Use a model with a plain one.")
        return parts


def _start_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of each spelling of a token, even where spellings overlap."""
    spellings = [re.escape(token) for token in tokens if len(token.strip()) > 1]
    return re.compile(f"(?={'|'.join(spellings) or '(?!)'}).", re.DOTALL)
