"""Multi-context GRPO. Ray, sharding and weight transfer are behind the verbs."""

from collections.abc import Sequence

from memsearcher.agent.trajectory import Trajectory
from memsearcher.datasets.questions import Question
from memsearcher.learning.advantages import group_advantages
from memsearcher.learning.checkpoints import step_folder
from memsearcher.learning.packing import Sample
from memsearcher.scoring.reward import reward
from memsearcher.training.batches import batch_at
from memsearcher.training.config import Config
from memsearcher.training.group import Attempt, Group
from memsearcher.training.learners import Learners
from memsearcher.training.recorder import Recorder
from memsearcher.training.rollouts import Rollouts
from memsearcher.training.weight_sync import WeightSync


def run_grpo(
    config: Config,
    steps: range,
    questions: Sequence[Question],
    rollouts: Rollouts,
    learners: Learners,
    sync: WeightSync,
    recorder: Recorder,
) -> None:
    for step in steps:
        batch = batch_at(questions, config.rollout.questions, step, config.seed)
        with recorder.phase("rollout"):
            attempts = rollouts.roll_out(batch, step)
            groups = [score(question, own, config) for question, own in zip(batch, attempts, strict=True)]
        with recorder.phase("learn"):
            sync.release()
            report = learners.update([every_context(group, config) for group in groups])
        with recorder.phase("sync"):
            sync.send()
        recorder.record(step, groups, report)
        if step % config.save_every == 0 or step == steps[-1]:
            with recorder.phase("save"):
                learners.save(step_folder(config.save_path, step))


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
