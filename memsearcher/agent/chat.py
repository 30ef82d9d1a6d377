"""Turning a protocol's texts into prompts and token ids, with the tokenizer's chat template.

Questions, passages and memories are not trusted: one may spell `<|im_end|>`. A break is marked inside each such
spelling, and the two sides are encoded apart, so it stays text. All other text is encoded as the template would.

A model behind a server may have no tokenizer here. Its prompts are then ChatML, and nothing is counted or cut.
A chat server is sent the same messages with no template.
"""

import functools
import itertools
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from memsearcher.agent.interfaces import Message
from memsearcher.agent.protocol import fill
from memsearcher.agent.rules import BREAK, ZERO_WIDTH_SPACE, Rules
from memsearcher.core.text import encodable
from memsearcher.core.trajectory import Passage, Search
from memsearcher.utils.errors import UserError

CHARS_PER_TOKEN = 3  # An estimate, for a served model whose tokenizer is not at hand.

_SLOT = "\ufdd1"  # Unicode reserves it for internal use.
_EMPTY_THOUGHT = re.compile(r"(<think>\s*)?</think>\s*$")
_FOOTNOTE_MARK = re.compile(r"(?<!\w)\[(\d{1,3})\]")
_SEAM_TOKENS = 16  # Texts can take a few more tokens when joined than they do apart.


class Chat:
    """One model's chat format under one protocol."""

    def __init__(self, tokenizer: Any, rules: Rules, stop_ids: Iterable[int] = (), window: int | None = None) -> None:
        """`tokenizer` is a Hugging Face one, or None. `stop_ids` and the context `window` are the model's."""
        self.rules = rules
        self.protocol = rules.protocol
        self.window = window or sys.maxsize
        self._tokenizer = tokenizer

        tool_descriptions = (self.protocol.tools or {}).values()
        system = "\n\n".join(filter(None, [self.protocol.system, *tool_descriptions]))
        self._system = (Message("system", system),) if system else ()
        self._preamble = ""  # The system text, if the template drops system messages. It then opens the user's.
        if system and _SLOT not in self._render([Message("system", _SLOT), Message("user", "?")]):
            self._system = ()
            self._preamble = f"{system}\n\n"
        self._prompt_start, self._prompt_end = self._frame(["user"])
        *_, self._results_start, self._results_end = self._frame(["user", "assistant", "user"])

        self.end_id: int | None = None  # The token that ends a turn.
        self.cut_id: int | None = None  # A stop that leaves its reply unfinished.
        self.stop_ids: frozenset[int] = frozenset()
        self.stop_text = rules.stop_text
        self._added_start = self._special_start = _start_of(rules.control_starts)
        self._automatic_start: str | None = None  # What a server's tokenizer puts before any text.
        if tokenizer is not None:
            self._read_control_tokens(stop_ids)

        self.fixed_tokens = len(self.encode(self.prompt("", "")))
        tag_tokens = len(self.encode(f"<memory></memory>{self.stop_text}")) or _SEAM_TOKENS
        self.memory_reply_tokens = rules.memory_reply_tokens(tag_tokens)
        budgets = self.protocol.prompt_budget + self.protocol.response_budget
        self.max_context_tokens = min(self.fixed_tokens + budgets + _SEAM_TOKENS, self.window)

    def _read_control_tokens(self, model_stop_ids: Iterable[int]) -> None:
        """Find the tokenizer's stop tokens, and the tokens that untrusted text must not be able to spell."""
        tokenizer = self._tokenizer
        added = tokenizer.get_added_vocab()
        self._added_start = _start_of(added)  # Qwen's <tool_response> and the like are added, but not special.
        self._special_start = _start_of(str(t) for t in tokenizer.added_tokens_decoder.values() if t.special)
        after_reply = self.encode(self._results_start)[0]
        end_id = after_reply if after_reply in added.values() else tokenizer.eos_token_id
        self.end_id = end_id
        self.cut_id = added.get(self.rules.cut_token)
        stop_ids = (end_id, tokenizer.eos_token_id, self.cut_id, *model_stop_ids)
        self.stop_ids = frozenset(token for token in stop_ids if token is not None)
        self.stop_text = self.decode([end_id])
        self._automatic_start = self.decode(tokenizer.encode("")[:1])

    def with_system(self, system: str) -> "Chat":
        rules = type(self.rules)(replace(self.protocol, system=system))
        return Chat(self._tokenizer, rules, self.stop_ids, self.window)

    def user_message(
        self,
        question: str,
        memory: str,
        passages: Sequence[Passage] = (),
        template: str | None = None,
        seen: Sequence[Passage] = (),
    ) -> str:
        """Return the first message of a turn. A passage's number is its place among those `seen` in the episode."""
        slots = {"question": question, "memory": memory, "passages": self._list(passages, seen)}
        return fill(template or self.protocol.user, **{name: self._escape(text) for name, text in slots.items()})

    def prompt(self, question: str, memory: str) -> str:
        return self.opening(self.user_message(question, memory))

    def opening(self, message: str) -> str:
        """Return the start of a context: the template around the user's `message`, and the prefill."""
        return self._prompt_start + self._preamble + message + self._prefilled(self._prompt_end)

    def results_message(
        self, searches: Sequence[Search], question: str = "", memory: str = "", seen: Sequence[Passage] = ()
    ) -> str:
        """Return the message that shows the passages and asks for a new memory."""
        template = self.protocol.tool_response
        instruction = fill(
            self.protocol.memory_instruction, question=self._escape(question), memory=self._escape(memory)
        )
        message = "".join(
            fill(
                template,
                call=self._escape(search.call),
                results=self._escape(self.rules.show(search, self._list(search.passages, seen))),
                memory_instruction=instruction,
            )
            for search in searches
        )
        return message + ("" if "{memory_instruction}" in template else instruction)

    def results(self, message: str, prefilled: bool) -> str:
        """Return the text between two replies: the template around the results `message`."""
        return self._results_start + message + (self._prefilled(self._results_end) if prefilled else self._results_end)

    def encode(self, text: str) -> list[int]:
        if self._tokenizer is None:
            return []
        return [token for part in text.split(BREAK) for token in _encoded(self._tokenizer, part)]

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        """Encode many texts in one call, which the tokenizer spreads over the cores."""
        parts = [text.split(BREAK) for text in texts]
        flat = list(itertools.chain.from_iterable(parts))
        if not flat:
            return []
        found = self._tokenizer(flat, add_special_tokens=False, return_attention_mask=False, verbose=False)
        encoded = iter(found["input_ids"])
        return [list(itertools.chain.from_iterable(itertools.islice(encoded, len(own)))) for own in parts]

    def for_server(self, text: str) -> str:
        return self.rules.for_server(text, self._automatic_start)

    def messages(self, texts: Sequence[str]) -> tuple[Message, ...]:
        """Return the context as messages for a chat server. `texts` are the user's and the model's, alternating."""
        roles = itertools.cycle(("user", "assistant"))
        texts = [self._preamble + texts[0], *texts[1:]]
        return self._system + tuple(
            Message(next(roles), encodable(text).replace(BREAK, ZERO_WIDTH_SPACE)) for text in texts
        )

    def encode_reply(self, text: str) -> list[int]:
        """Encode a reply that came as text. Its tags may be tokens, but text that it quotes cannot end the turn."""
        return self.encode(self._special_start.sub(rf"\g<0>{BREAK}", encodable(text)))

    def count(self, text: str) -> int:
        return len(self.encode(self._escape(text)))

    def cut(self, text: str, max_tokens: int) -> str:
        """Return as much of the start of `text` as fits in `max_tokens`."""
        token_ids = self.encode(self._escape(text))
        return text if len(token_ids) <= max_tokens else self.decode(token_ids[:max_tokens]).rstrip("\ufffd")

    def decode(self, token_ids: list[int]) -> str:
        """Decode token ids. An id beyond the vocabulary, which a padded output head can sample, has no text."""
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def _escape(self, text: str) -> str:
        """Mark a break inside each spelling of an added token, so that it is encoded as ordinary text."""
        return self._added_start.sub(rf"\g<0>{BREAK}", encodable(text))

    def _prefilled(self, header: str) -> str:
        """Add the prefill to a reply's header. A template may have opened a thought there, or closed an empty one."""
        if self.protocol.prefill.startswith("<think>"):
            header = _EMPTY_THOUGHT.sub("", header)
        return header if header.rstrip().endswith(self.protocol.prefill) else header + self.protocol.prefill

    def _list(self, passages: Sequence[Passage], seen: Sequence[Passage]) -> str:
        template = self.protocol.passage
        numbers = {passage: number for number, passage in enumerate(dict.fromkeys([*seen, *passages]), 1)}
        shown = []
        for passage in passages:
            # A model would copy a footnote's mark, and it would pass for a citation.
            text = _FOOTNOTE_MARK.sub(r"[note \1]", passage.text) if "{number}" in template else passage.text
            slots = {"title": passage.title, "contents": passage.contents, "number": str(numbers[passage])}
            shown.append(
                fill(template, text=text, source=" ".join(str(passage.citation or passage.id).split()), **slots)
            )
        return self.protocol.passage_separator.join(shown)

    def _frame(self, roles: list[str]) -> list[str]:
        """Return what the template writes before, between and after messages with these roles."""
        text = self._render([*self._system, *(Message(role, _SLOT) for role in roles)])
        if text.count(_SLOT) != len(roles):
            raise UserError("The model's chat template drops or repeats messages. Use a model with a plain one.")
        return text.split(_SLOT)

    def _render(self, messages: list[Message]) -> str:
        return self.rules.render(self._tokenizer, [message._asdict() for message in messages])


@functools.lru_cache(maxsize=256)
def _encoded(tokenizer: Any, text: str) -> list[int]:
    """Encode text, with a cache, because a group's trajectories meet the same questions and passages."""
    token_ids: list[int] = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    return token_ids


def _start_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern for the first character of each spelling of a token, even where spellings overlap."""
    spellings = [re.escape(token) for token in tokens if len(token.strip()) > 1]
    return re.compile(f"(?={'|'.join(spellings) or '(?!)'}).", re.DOTALL)
