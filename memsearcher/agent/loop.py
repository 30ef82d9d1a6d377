"""The one agent loop, for training, demonstrations and evaluation: think, search or answer, rewrite the memory."""

import random
from dataclasses import dataclass, replace

from memsearcher.agent.chat import Chat
from memsearcher.agent.interfaces import GREEDY, Request, Sampler, Sampling, Searcher
from memsearcher.agent.parsing import BadCall, blocks, parse_answer, parse_call, parse_memory
from memsearcher.agent.trajectory import Reply, Search, StopReason, Trajectory, Turn


@dataclass(frozen=True)
class Agent:
    chat: Chat
    sampler: Sampler
    searcher: Searcher

    async def run(self, question: str, sampling: Sampling = GREEDY, seed: str = "") -> Trajectory:
        """One attempt at a question. Any number may run at once; none waits for another's turn."""
        protocol, rng = self.chat.protocol, random.Random(seed)
        turns: list[Turn] = []
        memory = ""
        for _ in range(protocol.max_turns):
            turns.append(turn := Turn())
            question = self._fit(turn, "question", question, protocol.max_question_tokens)
            prompt = self.chat.prompt(question, memory)
            limit = min(len(prompt) + protocol.max_response_tokens, self.chat.max_context_tokens)

            action = await self._reply(turn, prompt, limit, sampling, rng, protocol.prefill)
            if action is None:
                return Trajectory(turns, StopReason.OVERFLOW)
            if not action.ended:
                return Trajectory(turns, StopReason.REPLY_CUT)
            calls = blocks(action.text, "tool_call")
            if not calls:
                answer = parse_answer(action.text)
                return Trajectory(turns, StopReason.NO_ANSWER if answer is None else StopReason.ANSWERED, answer)

            for call in calls:
                turn.searches.append(await self._search(turn, call))
            results = self.chat.results(turn.searches, last_id=turn.context.token_ids[-1])

            update = await self._reply(turn, results, limit, sampling, rng)
            if update is None:
                return Trajectory(turns, StopReason.OVERFLOW)
            written = parse_memory(update.text) if update.ended else None
            if written is not None:
                memory = turn.memory = self._fit(turn, "memory", written, protocol.max_memory_tokens)
                turn.memory_tokens = self.chat.count(memory)
            elif protocol.missing_memory == "stop":
                return Trajectory(turns, StopReason.NO_MEMORY if update.ended else StopReason.REPLY_CUT)
            elif protocol.missing_memory == "clear":
                memory = ""
        return Trajectory(turns, StopReason.OUT_OF_TURNS)

    async def _reply(
        self, turn: Turn, given: list[int], limit: int, sampling: Sampling, rng: random.Random, prefill: str = ""
    ) -> Reply | None:
        """Add `given` to the turn's context and sample a reply. None if that does not fit in `limit` tokens."""
        context = turn.context
        room = limit - len(context.token_ids) - len(given)
        if room <= 0:
            return None
        context.add_given(given)
        max_tokens = min(room, self.chat.protocol.max_reply_tokens)
        request = Request(tuple(context.token_ids), max_tokens, self.chat.stop_ids, sampling, rng.getrandbits(31))
        completion = await self.sampler.sample(request)
        context.add_sampled(completion.token_ids, completion.logprobs)

        ended = not self.chat.stop_ids.isdisjoint(completion.token_ids[-1:])
        reply = Reply(prefill + self.chat.decode(completion.token_ids[:-1] if ended else completion.token_ids), ended)
        turn.replies.append(reply)
        return reply if ended or len(context.token_ids) < limit else None

    async def _search(self, turn: Turn, call: str) -> Search:
        """A bad call is the policy's mistake and gets a short error. A failing retriever is ours, and raises."""
        protocol = self.chat.protocol
        if len(turn.searches) >= protocol.max_calls:
            return Search(None, [], f"too many calls in one turn (the limit is {protocol.max_calls})")
        try:
            query, top_n = parse_call(call, protocol)
        except BadCall as mistake:
            return Search(None, [], str(mistake))
        found = await self.searcher.search(query, top_n)
        budget = protocol.max_passage_tokens
        return Search(query, [replace(p, contents=self._fit(turn, "passage", p.contents, budget)) for p in found])

    def _fit(self, turn: Turn, kind: str, text: str, max_tokens: int) -> str:
        kept = self.chat.cut(text, max_tokens)
        if kept != text:
            turn.cuts.append(kind)
        return kept
