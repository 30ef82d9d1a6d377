"""What `ask` and `serve` do and print."""

import asyncio
import json
import signal
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from memsearcher.agent.trajectory import Passage
from memsearcher.cli.tables import printable
from memsearcher.utils.errors import UserError

_UNTRAINED = "A model that was not trained for this may not keep the format: try a larger one"
_WHY_NO_ANSWER = {
    "no_answer": f"its last reply, above, has none in \\boxed{{}}. {_UNTRAINED}",
    "reply_cut": f"its reply reached the token limit. {_UNTRAINED}",
    "no_memory": f"it wrote no memory after a search. {_UNTRAINED}",
    "overflow": "its context grew too long",
    "out_of_turns": "it was still searching on its last turn. Raise --max-turns to let it go on",
}


def ask(arguments: Namespace) -> None:
    from memsearcher.serving.api import MemSearcher

    if not arguments.question.strip():
        raise UserError("The question is blank. Write one.")
    show = None if arguments.json else lambda event: print(printable(str(event)), flush=True)
    with MemSearcher(**_agent_options(arguments)) as agent:
        answer = agent.ask(arguments.question, on_event=show, temperature=arguments.temperature, seed=arguments.seed)
    if arguments.json:
        texts = {kind: [event.text for event in answer.events if event.kind == kind] for kind in ("search", "memory")}
        result: dict[str, Any] = {
            "question": arguments.question,
            "answer": answer.text,
            "stop_reason": answer.stop_reason,
        }
        result |= {"queries": texts["search"], "memories": texts["memory"]}
        result |= {"sources": [own.title for own in answer.sources], "source_ids": [own.id for own in answer.sources]}
        print(json.dumps(result))
    elif answer.text is None:
        why = _WHY_NO_ANSWER[answer.stop_reason]
        simpler = ", or --agent rag" if _UNTRAINED in why and arguments.agent not in ("rag", "direct") else ""
        print(f"\nThe agent gave no answer: {why}{simpler}.")
        if read := dict.fromkeys(passage for event in answer.events for passage in event.passages):
            print(_listed("It read:", read))
    else:
        print(printable(f"\nAnswer: {answer.text}"))
        print(_listed("Sources:", answer.sources) if answer.sources else "No sources.")


def serve(arguments: Namespace) -> None:
    from memsearcher.serving.api import AsyncMemSearcher
    from memsearcher.serving.server import serve
    from memsearcher.utils.http_server import listen

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the engine is closed too.
    with listen(arguments.host, arguments.port) as listener:
        asyncio.run(serve(AsyncMemSearcher(**_agent_options(arguments)), listener, arguments.concurrency))


def _listed(heading: str, passages: Iterable[Passage]) -> str:
    lines = [f"  [{own.id}] {own.title}: {' '.join(own.text.split()):.100}" for own in passages]
    return printable("\n".join([heading, *lines]))


def _agent_options(arguments: Namespace) -> dict[str, Any]:
    from memsearcher.evaluation.options import AgentOptions

    return {field.name: getattr(arguments, field.name) for field in fields(AgentOptions)}
