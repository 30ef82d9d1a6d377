"""Multi-context GRPO. Ray, sharding, weight transfer and recovery from faults are behind the verbs."""

from collections.abc import Callable

from memsearcher.agent.trajectory import Trajectory
from memsearcher.datasets.questions import Question
from memsearcher.learning.advantages import group_advantages
from memsearcher.learning.packing import Sample
from memsearcher.scoring.reward import reward
from memsearcher.training.batches import Batches
from memsearcher.training.config import Config
from memsearcher.training.crew import Crew
from memsearcher.training.group import Attempt, Group, describe
from memsearcher.training.keeper import Keeper
from memsearcher.training.recorder import Recorder
from memsearcher.training.rollouts import Batch
from memsearcher.training.stopping import uninterrupted


def run_grpo(
    config: Config,
    steps: range,
    batches: Batches,
    crew: Crew,
    keeper: Keeper,
    recorder: Recorder,
    validate: Callable[[int], None],
) -> None:
    def scored(batch: Batch) -> list[Group]:
        return [score(*own, config) for own in zip(batch.questions, crew.collect(batch), strict=True)]

    ahead = None
    for step in steps:
        with recorder.phase("rollout"):
            batch = ahead or crew.begin(batches.at(step), f"{step}")
            groups = drawn = scored(batch)
            for label in (f"{step}/refill{number}" for number in range(config.rollout.refill_rounds)):
                untied = [group for group in groups if not group.tied]
                groups = untied + scored(crew.begin(batches.spare(len(groups) - len(untied), label), label))
        ahead = crew.begin(batches.at(step + 1), f"{step + 1}") if crew.overlaps and step < steps[-1] else None

        with uninterrupted():
            with recorder.phase("learn"):
                report = crew.learn(step, [every_context(group, config) for group in groups])
            recorder.record(step, groups, describe(drawn) | report | {"staleness": step - 1 - batch.weights_step})
            with recorder.phase("save"):
                keeper.finish(step)

        if ahead:  # Weights never change under a running attempt.
            with recorder.phase("rollout"):
                crew.collect(ahead)
        with recorder.phase("sync"):
            crew.sync()
        validate(step)


def score(question: Question, trajectories: list[Trajectory], config: Config) -> Group:
    """One reward for each trajectory, standardised within the group."""
    rewards = [reward(trajectory, question.golden_answers, config.reward) for trajectory in trajectories]
    advantages = group_advantages([own.value for own in rewards])
    return Group(question, [Attempt(*parts) for parts in zip(trajectories, rewards, advantages, strict=True)])


def every_context(group: Group, config: Config) -> list[Sample]:
    """Each context is trained on alone, with its trajectory's advantage. That is how a memory gets its credit."""
    samples = []
    for attempt in group.attempts:
        contexts = attempt.trajectory.contexts
        for context in contexts:
            credited = config.advantage_contexts == "all" or context is contexts[-1]
            samples.append(Sample(context, attempt.advantage if credited else 0.0))
    return samples
