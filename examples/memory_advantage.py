"""An advantage that gives each memory credit of its own, on top of its trajectory's.

bash train.sh recipe=demo advantage=examples/memory_advantage.py:memory_advantage
"""

from statistics import mean, stdev

from word_recall import recall_gains

from memsearcher import Group


def memory_advantage(group: Group, weight: float = 0.5) -> list[list[tuple[float, float]]]:
    """For each turn of each trajectory, the advantage of its action and that of its memory."""
    centre, spread = mean(group.rewards), stdev(group.rewards) + 1e-6
    gains = [recall_gains(trajectory, group.question) for trajectory in group.trajectories]

    def usual_gain(turn: int) -> float:
        return mean(by_turn[turn] for by_turn in gains if turn < len(by_turn))

    advantages = []
    for reward, by_turn in zip(group.rewards, gains, strict=True):
        outcome = (reward - centre) / spread
        advantages.append([(outcome, outcome + weight * (gain - usual_gain(n))) for n, gain in enumerate(by_turn)])
    return advantages
