"""`RateLimiter`: a token bucket and a cap on live sandboxes, for each tenant. It does no I/O.

A bucket is kept as one number, the time at which it will be full again. A full one needs no entry.
"""

import math
import os
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from fumehood.errors import RateLimited
from fumehood.options import values
from fumehood.options.table import parse_option

MOST_TENANTS = 50_000
_LIVE_RETRY_SECONDS = 1.0  # No one knows when a sandbox will end.
_EXAMPLE = "rate=10/m,burst=5,max_live=2"


@dataclass(frozen=True)
class Limit:
    """The numbers, and the decision. As an option's value, it is counted across processes."""

    rate: float | None
    burst: int
    max_live: int | None

    @classmethod
    def checked(cls, rate: object = None, burst: object = None, max_live: object = None) -> Self:
        per_second = _field("rate", _rate, rate)
        most = _field("max_live", values.count(1, 10**9), max_live)
        at_once = _field("burst", values.count(1, 10**9), burst)
        if per_second is None and (most is None or at_once is not None):
            raise ValueError("needs a rate, or max_live alone")
        return cls(per_second, at_once or math.ceil(per_second or 1), most)

    def charge(self, tenant: str | None, debt: float, live: int) -> float:
        """Take a token, or raise. `debt`, like the result, is seconds until the bucket is full."""
        who = "the default tenant" if tenant is None else f"the tenant {values.quoted(tenant)}"
        wait = debt - (self.burst - 1) / self.rate if self.rate else 0.0
        if self.max_live is not None and live >= self.max_live:
            raise RateLimited(
                f"{who} is at its limit of live sandboxes ({self.max_live}); close one, or raise"
                " `max_live`",
                max(wait, _LIVE_RETRY_SECONDS),
            )
        if self.rate is None:
            return 0.0
        if wait > 1e-6:  # Less is rounding.
            wait = math.ceil(wait * 1000) / 1000
            raise RateLimited(
                f"{who} is over its rate of {self.rate:.3g} sandboxes a second; try again in"
                f" {wait:g} s",
                wait,
            )
        return debt + 1 / self.rate


class Permit:
    """One of a tenant's `max_live` places. Use `with`, or `release()`."""

    def __init__(self, release: Callable[[], None]) -> None:
        self._releases = [release]

    def release(self) -> None:
        """Give the place back. A second call is harmless."""
        with suppress(IndexError):
            self._releases.pop()()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


class RateLimiter:
    """Lets each tenant start `rate` sandboxes a second, `burst` at once, and keep `max_live`.

    `rate` may also be text such as "10/m". Threads and event loops may share one limiter.
    """

    def __init__(
        self, rate: float | str | None = None, burst: int | None = None, max_live: int | None = None
    ) -> None:
        with values.called("a RateLimiter"):
            self._limit = Limit.checked(rate, burst, max_live)
        self._born = time.monotonic()
        self._full_at: dict[str | None, float] = {}
        self._begin_in_this_process()

    def acquire(self, tenant: str | int | None = None) -> Permit:
        """Take a token and a place, as starting a sandbox does, or raise `RateLimited`."""
        name = None if tenant is None else parse_option("tenant", tenant)
        if self._pid != os.getpid():
            self._begin_in_this_process()
        lock, live = self._lock, self._live
        with lock:
            now = time.monotonic() - self._born
            debt = max(self._full_at.get(name, 0.0) - now, 0.0)
            if debt := self._limit.charge(name, debt, live[name]):
                self._full_at[name] = now + debt
                if len(self._full_at) > MOST_TENANTS:
                    self._forget_the_fullest(now)
            live[name] += 1

        def release() -> None:
            with lock:
                live[name] -= 1
                if not live[name]:
                    del live[name]

        return Permit(release)

    def __repr__(self) -> str:
        return repr(self._limit).replace("Limit", "RateLimiter", 1)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def _begin_in_this_process(self) -> None:
        """A fork would never see its parent's sandboxes end."""
        self._lock = threading.Lock()
        self._live: Counter[str | None] = Counter()
        self._pid = os.getpid()

    def _forget_the_fullest(self, now: float) -> None:
        """Those who have used the most are kept, so a crowd of new names frees no heavy user."""
        full_at = self._full_at
        kept = sorted(full_at, key=full_at.__getitem__)[-MOST_TENANTS * 3 // 4 :]
        self._full_at = {name: full_at[name] for name in kept if full_at[name] > now}


def parse_limiter(value: object) -> RateLimiter | Limit:
    if isinstance(value, RateLimiter | Limit):
        return value
    fields = values.pairs(value) if isinstance(value, str) and "=" in value else value
    if isinstance(fields, Mapping):
        named = {str(name).lower().replace("-", "_"): it for name, it in fields.items()}
        if set(named) <= {"rate", "burst", "max_live"}:
            return Limit.checked(**named)
    raise ValueError(
        f"must be a fumehood.RateLimiter or look like {_EXAMPLE}, not {values.quoted(value)}"
    )


def _field(name: str, parse: Callable[[object], Any], value: object) -> Any:
    try:
        return None if value is None else parse(value)
    except ValueError as error:
        raise ValueError(f"has a wrong {name}: it {error}") from None


def _rate(value: object) -> float:
    amount, seconds = value, 1.0
    try:
        if isinstance(value, str) and "/" in value:
            amount, _, period = (part.strip() for part in value.partition("/"))
            seconds = values.duration(period if re.match(r"[\d.]", period) else f"1{period}") or 0
        in_range = values.number(1e-9, 1e9)
        return in_range(in_range(amount) / seconds)
    except (ValueError, ZeroDivisionError):
        raise ValueError(
            f"must be from 1e-9 to 1e9 a second, such as 5 or 10/m, not {values.quoted(value)}"
        ) from None
