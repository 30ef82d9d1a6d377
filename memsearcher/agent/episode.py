"""A trajectory in progress: the verbs that every strategy is written in."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace

from memsearcher.agent.chat import Chat
from memsearcher.agent.events import Event, as_event
from memsearcher.agent.interfaces import Completion, ContextOverflow, Request, Sampler, Sampling, Searcher
from memsearcher.agent.parsing import BadCall
from memsearcher.agent.trajectory import Context, Passage, Reply, Search, StopReason, Trajectory, Turn

Observer = Callable[[Event], None]


class Episode:
    def __init__(
        self,
        chat: Chat,
        sampler: Sampler,
        searcher: Searcher,
        question: str,
        sampling: Sampling,
        seed: str,
        search_on_last_turn: bool,
        observer: Observer | None,
    ) -> None:
        self.protocol, self.question, self.search_on_last_turn = chat.protocol, question, search_on_last_turn
        self._chat, self._sampler, self._searcher = chat, sampler, searcher
        self._sampling, self._rng, self._observer = sampling, random.Random(seed), observer
        self._turns: list[Turn] = []
        self._searches: list[Search] = []  # Made, and not yet shown.
        self._text = ""  # The current context, for servers that take text.
        self._limit = 0  # Of the current context, in tokens.

    def begin_turn(self, with_history: bool = False) -> None:
        """With history, the new turn takes over the last one's context, which is then trained on once, whole."""
        turn = Turn()
        if with_history:
            turn.context, self._turns[-1].context = self._turns[-1].context, Context()
        self._turns.append(turn)
        self.question = self._fit("question", self.question, self.protocol.max_question_tokens)

    async def ask(self, memory: str = "", passages: Sequence[Passage] = ()) -> Reply:
        """Open the turn's context with the prompt, and sample a reply."""
        self._text = self._chat.prompt(self.question, memory, passages)
        token_ids = self._chat.encode(self._text)
        self._limit = min(len(token_ids) + self.protocol.response_budget, self._chat.max_context_tokens)
        return await self._sample(token_ids, self.protocol.prefill)

    async def show_results(self, prefilled: bool = False) -> Reply:
        """Add what the last calls found to the context, and sample a reply."""
        text = self._chat.results(self._searches, prefilled)
        self._text += text
        token_ids = self._chat.encode(text)
        if token_ids[:1] == self._turns[-1].context.token_ids[-1:]:  # The model wrote the end of its turn itself.
            token_ids = token_ids[1:]
        return await self._sample(token_ids, self.protocol.prefill if prefilled else "")

    async def call_tools(self, calls: list[str]) -> None:
        """A bad call is the policy's mistake and gets a short error. A failing retriever is ours, and raises."""
        protocol, searches = self.protocol, self._turns[-1].searches
        for call in calls:
            try:
                if len(searches) >= protocol.max_calls:
                    raise BadCall(f"too many calls in one turn (the limit is {protocol.max_calls})")
                await self.search(*self._chat.rules.parse_call(call), call=call)
            except BadCall as mistake:
                self._record(Search(None, [], str(mistake), call))
        self._searches = searches

    async def search(self, query: str, top_n: int, call: str = "") -> list[Passage]:
        budget, found = self.protocol.max_passage_tokens, await self._searcher.search(query, top_n)
        passages = [replace(passage, contents=self._fit("passage", passage.contents, budget)) for passage in found]
        self._record(Search(query, passages, call=call))
        return passages

    def remember(self, text: str) -> str:
        turn = self._turns[-1]
        turn.memory = self._fit("memory", text, self.protocol.max_memory_tokens)
        turn.memory_tokens = self._chat.count(turn.memory)
        self._tell(turn.memory)
        return turn.memory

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

    def stop(self, reason: StopReason) -> Trajectory:
        return Trajectory(self._turns, reason)

    async def _sample(self, given: list[int], prefill: str) -> Reply:
        chat, turn = self._chat, self._turns[-1]
        context = turn.context
        room = self._limit - len(context.token_ids) - len(given)
        if room <= 0:
            raise ContextOverflow
        context.add_given(given)
        prompt, max_tokens = tuple(context.token_ids), min(room, self.protocol.max_reply_tokens)
        seed, text = self._rng.getrandbits(31), chat.for_server(self._text)
        sampled = await self._sampler.sample(
            Request(prompt, max_tokens, chat.stop_ids, self._sampling, seed, text, chat.stop_text)
        )
        if isinstance(sampled, Completion):
            token_ids = sampled.token_ids
            context.add_sampled(token_ids, sampled.logprobs)
            stop = next((token for token in token_ids[-1:] if token in chat.stop_ids), None)
            text, ended = chat.decode(token_ids if stop is None else token_ids[:-1]), stop not in (None, chat.cut_id)
            sampled = Reply(text, ended, len(prompt), len(token_ids), other_stop=stop not in (None, chat.end_id))
        else:
            context.add_given(chat.encode_reply(sampled.text))  # Only to keep count: text is never trained on.
        self._text += sampled.text
        turn.replies.append(reply := replace(sampled, text=prefill + sampled.text))
        self._tell(reply)
        if not reply.ended and reply.context_tokens >= (self._limit if prompt else chat.window):
            raise ContextOverflow
        return reply

    def _accepts(self, reply: Reply) -> bool:
        return reply.ended or self.protocol.cut_reply == "read"

    def _record(self, search: Search) -> None:
        self._turns[-1].searches.append(search)
        self._tell(search)

    def _tell(self, part: Reply | Search | str) -> None:
        if self._observer and (event := as_event(len(self._turns), part)):
            self._observer(event)

    def _fit(self, kind: str, text: str, max_tokens: int) -> str:
        kept = self._chat.cut(text, max_tokens)
        if kept != text:
            self._turns[-1].cuts.append(kind)
        return kept
