"""Running a strategy on a question, for training, demonstrations, evaluation and serving alike."""

from dataclasses import dataclass

from memsearcher.agent.chat import Chat
from memsearcher.agent.episode import Episode, Observer
from memsearcher.agent.interfaces import GREEDY, ContextOverflow, Sampler, Sampling, Searcher
from memsearcher.agent.strategies import STRATEGIES
from memsearcher.agent.trajectory import StopReason, Trajectory


@dataclass(frozen=True)
class Agent:
    chat: Chat
    sampler: Sampler
    searcher: Searcher
    search_on_last_turn: bool = True  # As the authors do, though no turn is left to read the memory that it leads to.

    async def run(
        self, question: str, sampling: Sampling = GREEDY, seed: str = "", observer: Observer | None = None
    ) -> Trajectory:
        """One trajectory. Any number may run at once; none waits for another's turn."""
        episode = Episode(
            self.chat, self.sampler, self.searcher, question, sampling, seed, self.search_on_last_turn, observer
        )
        try:
            return await STRATEGIES[self.chat.protocol.agent](episode)
        except ContextOverflow:
            return episode.stop(StopReason.OVERFLOW)
