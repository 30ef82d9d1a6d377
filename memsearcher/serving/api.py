"""The public Python API. docs/asking.md describes it."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, ExitStack
from typing import Any, Self, TypeVar, get_args

from memsearcher.agent.episode import Happening
from memsearcher.agent.interfaces import Sampling
from memsearcher.agent.loop import Agent
from memsearcher.agent.protocol import AgentName
from memsearcher.errors import UserError
from memsearcher.evaluation.assembly import describe_retriever, start_agent
from memsearcher.evaluation.options import AgentOptions
from memsearcher.evaluation.policy import open_policy
from memsearcher.samplers.local import Engine
from memsearcher.serving.results import Answer, Event, as_event

T = TypeVar("T")

Place = str | os.PathLike[str]
Watcher = Callable[[Event], object]

_NOT_OPEN = "The agent is not open. Ask inside its `with` or `async with` block."


class AsyncMemSearcher:
    """Use it with `async with`. The arguments are the flags of `memsearcher ask`. Questions may be asked at once."""

    def __init__(
        self,
        model: Place,
        retriever: Place | None = None,
        *,
        agent: str | None = None,
        protocol: Place | None = None,
        max_turns: int | None = None,
        tokenizer: Place | None = None,
        model_name: str | None = None,
        engine: Engine = "auto",
        timeout: float = 600.0,
        retries: int = 5,
    ) -> None:
        for value, choices in ((agent or "memsearcher", get_args(AgentName)), (engine, get_args(Engine))):
            if value not in choices:
                raise ValueError(f"{value!r} is not one of: {', '.join(choices)}")
        index, prompts, files = (os.fspath(own) if own else None for own in (retriever, protocol, tokenizer))
        self._options = AgentOptions(
            os.fspath(model), index, agent, prompts, max_turns, files, model_name, engine, timeout, retries
        )
        self._agent: Agent | None = None

    async def __aenter__(self) -> Self:
        await asyncio.to_thread(describe_retriever, self._options)
        async with AsyncExitStack() as stack:
            self._agent = await start_agent(await open_policy(self._options, stack), self._options, stack)
            self._closing = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._agent = None
        await self._closing.aclose()

    async def ask(
        self, question: str, *, on_event: Watcher | None = None, temperature: float = 0.0, seed: int = 0
    ) -> Answer:
        """`on_event` is called as each thought, search and memory happens. Cancelling this ends the work."""
        if self._agent is None:
            raise UserError(_NOT_OPEN)
        if not question.strip():
            raise UserError("The question is blank. Write one.")
        events: list[Event] = []

        def watch(turn: int, happening: Happening) -> None:
            if event := as_event(turn, happening):
                events.append(event)
                if on_event:
                    on_event(event)

        return Answer.of(await self._agent.run(question.strip(), Sampling(temperature), str(seed), watch), events)


class MemSearcher:
    """The same, with `with`. Its work runs in a thread, so it also serves in a notebook, and from several threads."""

    def __init__(self, model: Place, retriever: Place | None = None, **options: Any) -> None:
        self._agent = AsyncMemSearcher(model, retriever, **options)
        self._loop: asyncio.AbstractEventLoop | None = None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._loop = loop = asyncio.new_event_loop()
            (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
            stack.callback(loop.close)
            stack.callback(thread.join)
            stack.callback(loop.call_soon_threadsafe, loop.stop)
            self._wait_for(self._agent.__aenter__())
            stack.callback(lambda: self._wait_for(self._agent.__aexit__()))
            self._closing = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.close()

    def ask(self, question: str, *, on_event: Watcher | None = None, temperature: float = 0.0, seed: int = 0) -> Answer:
        return self._wait_for(self._agent.ask(question, on_event=on_event, temperature=temperature, seed=seed))

    def _wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        if self._loop is None or self._loop.is_closed():
            work.close()
            raise UserError(_NOT_OPEN)
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C.
