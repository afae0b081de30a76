"""Calls to a provider: each has a deadline, is tried again with care, and fails in one line."""

import asyncio
import json
import random
import re
import time
import urllib.request
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar
from urllib.parse import urlsplit

import aiohttp

from fumehood.backends.providers.settings import Settings
from fumehood.backends.text import one_line
from fumehood.errors import BackendUnavailable, FumehoodError, RateLimited

CALL_SECONDS = 60.0
ATTEMPT_SECONDS = 20.0
FIRST_WAIT_SECONDS = 0.2
BROKEN = (aiohttp.ClientError, OSError)
"""What a connection can raise, a timeout included."""

_ATTEMPTS = 6
_LARGEST_ANSWER = 8 << 20
_PASSING = (408, 429, 500, 502, 503, 504)
_QUOTA = re.compile(r"quota|limit (\w+ )?(exceeded|reached)|exceeds|credits|billing", re.I)
_T = TypeVar("_T")


class Refused(BackendUnavailable):
    """The provider answered with an error."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Answer:
    """A provider's response, read whole."""

    status: int
    body: Any
    headers: Mapping[str, str] = field(default_factory=dict)


class Api:
    """One session with a provider. No error of its own shows a key."""

    def __init__(self, settings: Settings, login: Mapping[str, str]) -> None:
        self.settings = settings
        self.secrets = [settings.key]
        """What no message may hold, even if the provider quotes it."""
        self.was_unsure = False
        """Whether any attempt may have taken effect without our being told."""
        self._login = login
        self._session = aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(), cookie_jar=aiohttp.DummyCookieJar()
        )

    async def close(self) -> None:
        await self._session.close()

    async def call(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        query: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        allow: tuple[int, ...] = (),
        seconds: float | None = None,
        recover: Callable[[], Awaitable[Answer | None]] | None = None,
    ) -> Answer:
        """`path` may be a whole URL, and `headers` replace the login.

        `seconds` is for an attempt at a slow call. For one that must not happen twice, `recover`
        is asked before each further attempt whether an earlier one took effect.
        """
        url = self.settings.url + path if path.startswith("/") else path
        tried = False

        async def attempt() -> Answer:
            nonlocal tried
            if tried and recover and (answer := await recover()):
                return answer
            tried = True
            request = self._request(method, url, headers, json=body, params=query)
            async with request as response:
                answer = Answer(response.status, await _body_of(response), response.headers)
            if answer.status // 100 != 2 and answer.status not in allow:
                raise _Failed(answer)
            return answer

        return await self._persist(attempt, url, seconds or ATTEMPT_SECONDS)

    async def stream(
        self, url: str, data: bytes, headers: Mapping[str, str]
    ) -> aiohttp.ClientResponse:
        """An answer that is still to be read."""

        async def attempt() -> aiohttp.ClientResponse:
            response = await self._request("POST", url, headers, data=data)
            if response.status == 200:
                return response
            async with response:
                raise _Failed(Answer(response.status, await _body_of(response), response.headers))

        return await self._persist(attempt, url, ATTEMPT_SECONDS)

    async def socket(self, url: str) -> aiohttp.ClientWebSocketResponse:
        async def attempt() -> aiohttp.ClientWebSocketResponse:
            try:
                return await self._session.ws_connect(url, headers=self._login, proxy=_proxy(url))
            except aiohttp.WSServerHandshakeError as error:
                raise _Failed(Answer(error.status, None, error.headers or {})) from None

        return await self._persist(attempt, url, ATTEMPT_SECONDS)

    def quote(self, words: object) -> str:
        text = str(words)
        for secret in self.secrets:
            text = text.replace(secret, "[redacted]")
        return one_line(text, 300)

    def field(self, body: object, name: str, kind: type[_T]) -> _T:
        found = body.get(name) if isinstance(body, dict) else None
        if kind is float and type(found) is int:
            found = float(found)
        if not isinstance(found, kind):
            raise self.strange(f"an answer has no {name}")
        return found

    def word(self, body: object, name: str) -> str:
        """A field that goes into a path, a host's name or a header."""
        if not re.fullmatch(r"\w[\w.:=+-]{0,1023}", found := self.field(body, name, str), re.ASCII):
            raise self.strange(f"an answer's {name} is malformed")
        return found

    def strange(self, how: str) -> BackendUnavailable:
        settings = self.settings
        return BackendUnavailable(
            f"{settings.url} does not answer as {settings.provider}'s API does ({how}); check"
            f" {settings.variable('API_URL')}"
        )

    def _request(
        self, method: str, url: str, headers: Mapping[str, str] | None, **more: Any
    ) -> "aiohttp.client._RequestContextManager":
        # A redirect would take the key along.
        headers = self._login if headers is None else headers
        return self._session.request(
            method, url, headers=headers, proxy=_proxy(url), allow_redirects=False, **more
        )

    async def _persist(self, attempt: Callable[[], Awaitable[_T]], url: str, seconds: float) -> _T:
        deadline = time.monotonic() + max(CALL_SECONDS, seconds)
        for number in range(_ATTEMPTS):
            wait = FIRST_WAIT_SECONDS * 2**number * random.uniform(0.8, 1.2)
            try:
                async with asyncio.timeout(min(seconds, deadline - time.monotonic())):
                    return await attempt()
            except _Failed as failed:
                answer = failed.answer
                wait = max(wait, _retry_after(answer.headers))
                error = self._refusal(answer, wait)
                self.was_unsure |= answer.status >= 500 or answer.status == 408
                if answer.status not in _PASSING or answer.headers.get("Should-Retry") == "false":
                    break
            except BROKEN as broken:
                error = self._unreachable(url, broken)
                self.was_unsure |= not isinstance(broken, aiohttp.ClientConnectorError)
                if isinstance(broken, aiohttp.ClientSSLError):
                    break
            if number + 1 == _ATTEMPTS or time.monotonic() + wait >= deadline:
                break
            await asyncio.sleep(wait)
        raise error

    def _unreachable(self, url: str, error: Exception) -> FumehoodError:
        # Not the whole of any other error, whose text may hold a proxy's login.
        cause = error.strerror if isinstance(error, OSError) else None
        cause = "no answer in time" if isinstance(error, TimeoutError) else cause
        return BackendUnavailable(
            f"cannot reach {self.settings.provider} at {urlsplit(url).netloc}"
            f" ({self.quote(cause or type(error).__name__)}); check the network, and"
            f" {self.settings.variable('API_URL')}"
        )

    def _refusal(self, answer: Answer, wait: float) -> FumehoodError:
        name, status, key = self.settings.provider, answer.status, self.settings.variable("API_KEY")
        message = answer.body.get("message") if isinstance(answer.body, dict) else None
        said = f"{status}: {self.quote(message)}" if message else str(status)
        if status in (402, 429) or (status in (400, 403) and _QUOTA.search(said)):
            return RateLimited(
                f"{name} is at a limit of this account ({said}); wait, end some sandboxes, ask"
                " for less, or raise the quota",
                wait,
            )
        if status == 401:
            text = f"{name} does not know this key ({said}); set {key} to a current one"
        elif status == 403:
            text = f"{name} does not permit this ({said}); give the key in {key} that permission"
        elif status >= 500:
            text = f"{name} is failing ({said}); try again later"
        else:
            text = f"{name} refused a call ({said}); check the {name.upper()}_ variables"
        return Refused(text, status)


class _Failed(Exception):
    def __init__(self, answer: Answer) -> None:
        self.answer = answer


async def _body_of(response: aiohttp.ClientResponse) -> Any:
    """None unless it is JSON of a sane size."""
    data = bytearray()
    async for piece in response.content.iter_any():
        data += piece
        if len(data) > _LARGEST_ANSWER:
            return None
    with suppress(ValueError, RecursionError):
        return json.loads(data)
    return None


def _retry_after(headers: Mapping[str, str]) -> float:
    text = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", text):
        return float(text)
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(text).timestamp() - time.time()
    return 0.0


def _proxy(url: str) -> str | None:
    """aiohttp's `trust_env` would also send what is in ~/.netrc."""
    parts = urlsplit(url)
    if parts.hostname in ("localhost", "127.0.0.1", "::1"):
        return None
    proxy = urllib.request.getproxies().get(parts.scheme)
    return None if not proxy or urllib.request.proxy_bypass(parts.netloc) else proxy
