"""The public Python API. docs/asking.md describes it."""

import asyncio
import functools
import math
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AsyncExitStack
from typing import Any, Self, get_args

from memsearcher.agent.events import Event
from memsearcher.agent.interfaces import Sampling
from memsearcher.agent.protocol import AgentName
from memsearcher.agent.runner import Agent
from memsearcher.evaluation.assembly import describe_retriever, start_agent
from memsearcher.evaluation.options import AgentOptions
from memsearcher.evaluation.policy import open_policy
from memsearcher.inference.settings import Engine
from memsearcher.serving.results import Answer
from memsearcher.utils.errors import UserError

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
                raise UserError(f"There is no {value!r}. Choose one of: {', '.join(choices)}.")
        if (max_turns is not None and max_turns < 1) or not timeout > 0 or retries < 0:
            raise UserError("max_turns must be 1 or more, timeout above 0, and retries 0 or more.")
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
        if not 0 <= temperature < math.inf:
            raise UserError("The temperature must be 0 or more.")
        events: list[Event] = []

        def watch(event: Event) -> None:
            events.append(event)
            if on_event:
                on_event(event)

        return Answer.of(await self._agent.run(question.strip(), Sampling(temperature), str(seed), watch), events)


class MemSearcher:
    """The same, with `with`. Its work runs in a thread, so it also serves in a notebook, and from several threads."""

    @functools.wraps(AsyncMemSearcher.__init__, assigned=())  # type: ignore[misc]  # For help().
    def __init__(self, model: Place, retriever: Place | None = None, **options: Any) -> None:
        self._agent = AsyncMemSearcher(model, retriever, **options)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._asking: set[Future[Answer]] = set()

    def __enter__(self) -> Self:
        opened: Future[asyncio.AbstractEventLoop] = Future()
        self._left: Future[None] = Future()
        self._thread = threading.Thread(target=asyncio.run, args=[self._stay_open(opened)], daemon=True)
        self._thread.start()
        try:
            self._loop = opened.result()
        except BaseException:  # After Ctrl-C a load goes on in its thread, which then closes the agent.
            self._left.set_result(None)
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._loop = None
        for future in self._asking.copy():
            future.cancel()
        self._left.set_result(None)
        self._thread.join()

    def ask(self, question: str, *, on_event: Watcher | None = None, temperature: float = 0.0, seed: int = 0) -> Answer:
        if (loop := self._loop) is None:
            raise UserError(_NOT_OPEN)
        if threading.current_thread() is self._thread:
            raise UserError("An on_event function cannot wait for another answer. Ask after it has returned.")
        work = self._agent.ask(question, on_event=on_event, temperature=temperature, seed=seed)
        self._asking.add(future := asyncio.run_coroutine_threadsafe(work, loop))
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C.
            self._asking.discard(future)

    async def _stay_open(self, opened: Future[asyncio.AbstractEventLoop]) -> None:
        try:
            async with self._agent:
                opened.set_result(asyncio.get_running_loop())
                await asyncio.wrap_future(self._left)
        except Exception as error:
            if opened.done():
                raise
            opened.set_exception(error)
