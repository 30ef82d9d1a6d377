"""A trajectory in progress: the verbs that every strategy is written in."""

import random
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from memsearcher.agent.branching import Calls
from memsearcher.agent.chat import Chat
from memsearcher.agent.events import Event, as_event
from memsearcher.agent.interfaces import ChatReply, Completion, ContextOverflow, Request, Sampler, Sampling, Searcher
from memsearcher.agent.parsing import SEARCH_TOOL
from memsearcher.agent.tools import Tool, search_arguments
from memsearcher.agent.trajectory import Context, Passage, Reply, Search, StopReason, Trajectory, Turn
from memsearcher.utils.errors import BadCall, UserError
from memsearcher.utils.text import encodable

T = TypeVar("T")
Observer = Callable[[Event], None]

_MAX_ERROR_CHARS = 300


class OutOfTurns(Exception):
    """A strategy began more turns than the protocol allows."""


class Episode:
    """docs/extending.md describes the methods."""

    def __init__(
        self,
        chat: Chat,
        sampler: Sampler,
        searcher: Searcher,
        tools: Mapping[str, Tool],
        question: str,
        question_id: str | None,
        sampling: Sampling,
        seed: str,
        search_on_last_turn: bool,
        observer: Observer | None,
        calls: Calls,
    ) -> None:
        self.protocol, self.question, self.search_on_last_turn = chat.protocol, question, search_on_last_turn
        self._chat, self._sampler, self._searcher, self._tools = chat, sampler, searcher, tools
        self._question_id, self._sampling, self._rng, self._observer = (
            question_id,
            sampling,
            random.Random(seed),
            observer,
        )
        self._calls = calls
        self._turns: list[Turn] = []
        self._unshown: list[Search] = []
        self._text = ""  # The current context, for servers that take text.
        self._messages: tuple[str, ...] = ()  # The same for chat servers: the user's and the model's texts in turn.
        self._memory = ""  # The one in the current context's prompt.
        self._limit = 0  # Of the current context, in tokens.
        self._is_sampling = False
        self.fault: UserError | None = None  # Of an engine, a retriever or a tool.

    def begin_turn(self, with_history: bool = False) -> None:
        """With history, the new turn takes over the last one's context, which is then trained on once, whole."""
        self._calls.turn_begins()
        if len(self._turns) == self.protocol.max_turns:
            raise OutOfTurns
        turn = Turn()
        if with_history and self._turns:
            turn.context, self._turns[-1].context = self._turns[-1].context, Context()
        self._turns.append(turn)
        self.question = self._fit("question", self.question, self.protocol.max_question_tokens)

    async def ask(self, memory: str = "", passages: Sequence[Passage] = (), template: str | None = None) -> Reply:
        """Open a fresh context with the prompt, and sample a reply. `template` replaces the protocol's user text."""
        self._refuse_overlap()
        for slot, value in (("{memory}", memory), ("{passages}", passages)):
            if value and slot not in (template or self.protocol.user):
                raise ValueError(f"the prompt has no {slot}. Give ask() a template that has one")
        if self._turn.replies or self._turn.context.token_ids:
            self.begin_turn()
        message = self._chat.user_message(self.question, memory, passages, template)
        self._text, self._messages, self._memory = self._chat.opening(message), (message,), memory
        token_ids = self._chat.encode(self._text)
        self._limit = min(len(token_ids) + self.protocol.response_budget, self._chat.max_context_tokens)
        return await self._sample(token_ids, is_action=True)

    async def show_results(self, prefilled: bool = False) -> Reply:
        """Add what the last calls found to the context, and sample a reply: a memory, or if `prefilled` an action."""
        self._refuse_overlap()
        if not self._text:
            raise ValueError("show_results() needs a context. Call ask() first")
        self._calls.passages_arrived(sum(len(turn.replies) for turn in self._turns))
        self._messages += (message := self._chat.results_message(self._unshown, self.question, self._memory),)
        text = self._chat.results(message, prefilled)
        self._text += text
        token_ids = self._chat.encode(text)
        if token_ids[:1] == self._turn.context.token_ids[-1:]:  # The model wrote the end of its turn itself.
            token_ids = token_ids[1:]
        return await self._sample(token_ids, is_action=prefilled)

    async def call_tools(self, calls: list[str]) -> None:
        """A bad call is the policy's mistake and gets a short error. A failing retriever or tool is not, and raises."""
        for number, call in enumerate(calls):
            try:
                if number >= self.protocol.max_calls:
                    raise BadCall(f"too many calls in one turn (the limit is {self.protocol.max_calls})")
                await self._call(*self._chat.rules.parse_call(call), call)
            except BadCall as mistake:
                self._record(Search(None, [], f"{mistake!s:.{_MAX_ERROR_CHARS}}" or "the call was refused", call))

    async def search(self, query: str, top_n: int | None = None, call: str = "") -> list[Passage]:
        if not query.strip():  # A strategy may search for what the policy wrote, and that is no fault of a server.
            self._record(Search(None, [], "query must be some text", call))
            return []
        query = encodable(query[: self.protocol.max_query_chars])
        asked = query, top_n or self.protocol.default_top_n
        passages = self._fitted(await self._watched(asked, lambda: self._searcher.search(*asked)))
        self._record(Search(query, passages, call=call))
        return passages

    def remember(self, text: str) -> str:
        turn = self._turn
        turn.memory = self._fit("memory", text, self.protocol.max_memory_tokens)
        turn.memory_tokens = self._chat.count(turn.memory)
        self._tell(turn.memory)
        return turn.memory

    def forget(self) -> str:
        """Tell whoever watches that the memory is gone. The turn still counts as one that wrote none."""
        self._tell("")
        return ""

    def calls_in(self, reply: Reply) -> list[str]:
        return self._chat.rules.calls(reply.text) if self._accepts(reply) else []

    def memory_in(self, reply: Reply) -> str | None:
        return self._chat.rules.memory(reply.text) if self._accepts(reply) else None

    def answer_in(self, reply: Reply) -> str | None:
        return self._chat.rules.answer(reply.text) if self._accepts(reply) else None

    def answer(self, reply: Reply) -> Trajectory:
        """End the trajectory with the box in this reply, if it has one."""
        if (answer := self.answer_in(reply)) is not None:
            return Trajectory(self._turns, StopReason.ANSWERED, answer)
        return self.stop(StopReason.NO_ANSWER if reply.ended else StopReason.REPLY_CUT)

    def stop(self, reason: StopReason | str) -> Trajectory:
        return Trajectory(self._turns or [Turn()], StopReason(reason))

    @property
    def _turn(self) -> Turn:
        if not self._turns:
            self.begin_turn()
        return self._turns[-1]

    async def _call(self, name: Any, arguments: dict[str, Any], call: str) -> None:
        if name == SEARCH_TOOL:
            await self.search(*search_arguments(arguments, self.protocol), call)
        elif not isinstance(name, str) or name not in self._tools:
            names = ", ".join([SEARCH_TOOL, *self._tools])
            raise BadCall(f"the tools are {names}" if self._tools else f"the only tool is {names}")
        elif isinstance(
            found := await self._watched(call, lambda: self._tools[name].call(arguments, self._question_id)), str
        ):
            output = self._fit("passage", found, self.protocol.max_passage_tokens)
            self._record(Search(None, [], call=call, tool=name, output=output))
        else:
            self._record(Search(None, self._fitted(found), call=call, tool=name))

    def _refuse_overlap(self) -> None:
        if self._is_sampling:
            raise ValueError("an episode samples one reply at a time. Await each before the next")

    async def _watched(self, key: object, work: Callable[[], Awaitable[T]]) -> T:
        try:
            return await self._calls.call(key, work)
        except UserError as fault:
            self.fault = fault
            raise

    async def _sample(self, given: list[int], is_action: bool) -> Reply:
        chat, turn = self._chat, self._turn
        prefill = self.protocol.prefill if is_action else ""
        max_tokens = self.protocol.max_reply_tokens if is_action else chat.memory_reply_tokens
        context, self._unshown = turn.context, []
        room = self._limit - len(context.token_ids) - len(given)
        if room <= 0:
            raise ContextOverflow
        context.add_given(given)
        prompt, max_tokens = tuple(context.token_ids), min(room, max_tokens)
        seed, text = self._rng.getrandbits(31), chat.for_server(self._text)
        as_chat = chat.messages(self._messages), prefill, is_action
        request = Request(prompt, max_tokens, chat.stop_ids, self._sampling, seed, text, chat.stop_text, *as_chat)
        self._is_sampling = True
        try:
            sampled = await self._watched(prompt, lambda: self._sampler.sample(request))
        finally:
            self._is_sampling = False
        if isinstance(sampled, Completion):
            token_ids = sampled.token_ids
            context.add_sampled(token_ids, sampled.logprobs)
            stop = next((token for token in token_ids[-1:] if token in chat.stop_ids), None)
            text, ended = chat.decode(token_ids if stop is None else token_ids[:-1]), stop not in (None, chat.cut_id)
            sampled = Reply(text, ended, len(prompt), len(token_ids), other_stop=stop not in (None, chat.end_id))
        else:
            context.add_given(chat.encode_reply(sampled.text))  # Only to keep count: text is never trained on.
        self._text += sampled.text
        reply = sampled if isinstance(sampled, ChatReply) else replace(sampled, text=prefill + sampled.text)
        turn.replies.append(reply)
        self._messages += (reply.text,)
        self._tell(reply)
        if not reply.ended and reply.context_tokens >= (self._limit if prompt else chat.window):
            raise ContextOverflow
        return reply

    def _accepts(self, reply: Reply) -> bool:
        return reply.ended or self.protocol.cut_reply == "read"

    def _record(self, search: Search) -> None:
        self._turn.searches.append(search)
        self._unshown.append(search)
        self._tell(search)

    def _tell(self, part: Reply | Search | str) -> None:
        if self._observer and (event := as_event(len(self._turns), part)):
            self._observer(event)

    def _fitted(self, passages: Sequence[Passage]) -> list[Passage]:
        budget = self.protocol.max_passage_tokens
        return [replace(passage, contents=self._fit("passage", passage.contents, budget)) for passage in passages]

    def _fit(self, kind: str, text: str, max_tokens: int) -> str:
        kept = self._chat.cut(text, max_tokens)
        if kept != text:
            self._turn.cuts.append(kind)
        return kept
