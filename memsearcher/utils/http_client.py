"""JSON over HTTP with retries, for retrievers, model servers and judges alike."""

import asyncio
import email.utils
import json
import os
import random
import re
import time
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

import aiohttp
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, stop_after_attempt

from memsearcher.utils.errors import ServiceError, UserError

T = TypeVar("T")

_MAX_BACK_OFF, _MAX_RETRY_AFTER = 30.0, 300.0


@dataclass(frozen=True)
class RetryPolicy:
    timeout: float = 600.0  # Of one request. A busy engine queues it, so this is long.
    attempts: int = 6
    first_wait: float = 0.5  # Each later wait is twice the last.


class Transient(Exception):
    """A failure that another attempt may not meet."""

    def __init__(self, cause: str, status: int | None = None, retry_after: float = 0.0) -> None:
        super().__init__(cause)
        self.status, self.retry_after = status, retry_after


class Refusal(ServiceError):
    """The server answered, and asking again would not help."""

    def __init__(self, message: str, status: int, reason: str) -> None:
        super().__init__(message)
        self.status, self.reason = status, reason

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.status, self.reason)


class Service:
    """`role` and `advice` go into error messages. Only https goes through a proxy: http is for one's own cluster."""

    def __init__(
        self,
        url: str,
        role: str,
        advice: str,
        retry_policy: RetryPolicy,
        key: str | None = None,
        connections: int = 4096,
    ) -> None:
        self.url = checked_url(url, role)
        self._role, self._advice, self._retry_policy, self._key = role, advice, retry_policy, key
        parts = urlsplit(self.url)
        direct = parts.scheme == "http" or urllib.request.proxy_bypass(parts.netloc)
        self._proxy = None if direct else urllib.request.getproxies().get("https")
        self._slots = asyncio.Semaphore(connections)  # Waiting for a slot does not count toward the time-out.
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=retry_policy.timeout, sock_connect=min(retry_policy.timeout, 30)),
            headers={"Authorization": f"Bearer {key}"} if key else None,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def post(self, path: str, body: Any, read: Callable[[Any], T]) -> T:
        """`read` takes the parsed reply. If it finds another shape than it expects, the request is sent again."""
        return await self._retry("POST", path, body, read, self._retry_policy.attempts)

    async def describe(self, path: str) -> dict[str, Any]:
        """The object at a route that the server need not have. Raises if it is down or busy, or wants a key."""
        try:
            return await self._retry("GET", path, None, dict, min(self._retry_policy.attempts, 3))
        except Refusal as refusal:
            if refusal.status in (401, 403):
                raise
        except ServiceError as error:
            if getattr(error.__cause__, "status", None) not in (200, 500):  # As plain servers meet a strange GET.
                raise
        return {}

    async def _retry(self, method: str, path: str, body: Any, read: Callable[[Any], T], attempts: int) -> T:
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(Transient), stop=stop_after_attempt(attempts), wait=self._wait, reraise=True
        )
        try:
            return await retrying(self._once, method, path, body, read)
        except Transient as error:
            cause = self._without_secrets(str(error))[:400]
            raise ServiceError(f"The {self._role} at {self.url} did not answer ({cause}). {self._advice}") from error

    def _advice_on(self, status: int) -> str:
        return self._advice

    def _wait(self, state: RetryCallState) -> float:
        back_off = min(self._retry_policy.first_wait * 2.0 ** min(state.attempt_number - 1, 20), _MAX_BACK_OFF)
        error = state.outcome and state.outcome.exception()
        asked = error.retry_after if isinstance(error, Transient) else 0.0
        return max(back_off, asked) * random.uniform(1, 1.25)  # So that those refused together do not return together.

    async def _once(self, method: str, path: str, body: Any, read: Callable[[Any], T]) -> T:
        try:
            async with (
                self._slots,
                self._session.request(
                    method, self.url + path, json=body, proxy=self._proxy, allow_redirects=False
                ) as response,
            ):
                status, content = response.status, await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Transient(str(error) or f"no reply in {self._retry_policy.timeout:g} s") from error
        if status in (408, 429) or (status >= 500 and status != 501):
            cause = f"status {status}" + (f": {reason!r}" if (reason := self._reason(content)) else "")
            raise Transient(cause, status, _seconds(response.headers.get("Retry-After", "")))
        if status != 200:
            reason = self._reason(content)
            message = f"The {self._role} refused {self.url}{path} with status {status}: {reason!r}."
            raise Refusal(f"{message} {self._advice_on(status)}", status, reason)
        try:
            return read(json.loads(content))
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
            raise Transient(f"status 200, but not a {self._role}'s reply", status) from None

    def _reason(self, content: bytes) -> str:
        """Servers put their message in several places."""
        found: Any = content.decode(errors="replace")
        with suppress(ValueError, RecursionError):
            found = json.loads(found)
        for name in ("error", "detail", "message"):
            found = found.get(name, found) if isinstance(found, dict) else found
        return self._without_secrets(str(found))[:400]

    def _without_secrets(self, text: str) -> str:
        """A server may quote the key, and aiohttp quotes a proxy's URL with its login."""
        return re.sub(r"://[^/\s]*@", "://", text.replace(self._key, "[key]") if self._key else text)


def status_and_reason(error: ServiceError) -> tuple[int | None, str]:
    """What the server last answered, whether it refused or the retries ran out."""
    if isinstance(error, Refusal):
        return error.status, error.reason
    return getattr(error.__cause__, "status", None), str(error.__cause__)


def api_key(*variables: str) -> str | None:
    """The first of these environment variables that is set."""
    for variable in variables:
        if key := os.environ.get(variable, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise UserError(f"{variable} holds characters that no key has. Set it again.")
            return key
    return None


def checked_url(url: str, role: str) -> str:
    try:
        parts = urlsplit(url.strip())
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise UserError(f"'{url}' is not a {role}'s URL. Write it like http://127.0.0.1:8000.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise UserError(f"The {role}'s URL holds a login or a query, which results would record. Leave it out.")
    return url.strip().rstrip("/")


def _seconds(retry_after: str) -> float:
    """The header holds either seconds or a date."""
    seconds = 0.0
    with suppress(ValueError, OverflowError):
        date = email.utils.parsedate_tz(retry_after)
        seconds = email.utils.mktime_tz(date) - time.time() if date else float(retry_after)
    return min(seconds, _MAX_RETRY_AFTER) if seconds > 0 else 0.0
