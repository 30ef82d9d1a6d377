"""An agent that adds each new note to its memory, where MemSearcher rewrites it. Is rewriting worth anything?

bash train.sh recipe=demo agent=examples/notes_agent.py:keep_notes
"""

from memsearcher import Episode, Trajectory


async def keep_notes(episode: Episode) -> Trajectory:
    notes = ""
    for _ in range(episode.protocol.max_turns):
        action = await episode.ask(memory=notes)  # A fresh context.
        calls = episode.calls_in(action)
        if not calls:
            return episode.answer(action)

        await episode.call_tools(calls)
        note = episode.memory_in(await episode.show_results())
        if note:
            notes = episode.remember(f"{notes}, {note}" if notes else note)  # Cut to the memory's budget.
    return episode.stop("out_of_turns")
