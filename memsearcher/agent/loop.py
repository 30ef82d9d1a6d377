"""The one agent loop, for training, demonstrations and evaluation: think, search or answer, rewrite the memory."""

from dataclasses import dataclass

from memsearcher.agent.baselines import BASELINES
from memsearcher.agent.chat import Chat
from memsearcher.agent.episode import Episode, Observer
from memsearcher.agent.interfaces import GREEDY, ContextOverflow, Sampler, Sampling, Searcher
from memsearcher.agent.parsing import blocks, parse_memory
from memsearcher.agent.trajectory import StopReason, Trajectory


async def memsearcher(episode: Episode) -> Trajectory:
    """Each turn is a fresh context. Only the memory reaches the next one."""
    protocol, memory = episode.protocol, ""
    for turn in range(1, protocol.max_turns + 1):
        episode.begin_turn()
        action = await episode.ask(memory=memory)
        calls = blocks(action.text, "tool_call") if episode.accepts(action) else []
        if not calls:
            return episode.answer(action)
        if turn == protocol.max_turns and not episode.search_on_last_turn:
            break

        await episode.call_tools(calls)
        update = await episode.show_results()
        written = parse_memory(update.text) if episode.accepts(update) else None
        if written or (written == "" and not protocol.is_original_training):  # To the authors, an empty one is none.
            memory = episode.remember(written)
        elif protocol.missing_memory == "stop":
            return episode.stop(StopReason.NO_MEMORY if update.ended else StopReason.REPLY_CUT)
        elif protocol.missing_memory == "clear":
            memory = ""
    return episode.stop(StopReason.OUT_OF_TURNS)


_STRATEGIES = {"memsearcher": memsearcher, **BASELINES}


@dataclass(frozen=True)
class Agent:
    chat: Chat
    sampler: Sampler
    searcher: Searcher
    search_on_last_turn: bool = True  # As the authors do, though no turn is left to read the memory that it leads to.

    async def run(
        self, question: str, sampling: Sampling = GREEDY, seed: str = "", observer: Observer = lambda *_: None
    ) -> Trajectory:
        """One attempt at a question. Any number may run at once; none waits for another's turn."""
        episode = Episode(
            self.chat, self.sampler, self.searcher, question, sampling, seed, self.search_on_last_turn, observer
        )
        try:
            return await _STRATEGIES[self.chat.protocol.agent](episode)
        except ContextOverflow:
            return episode.stop(StopReason.OVERFLOW)
