"""The one way out for a sandbox's events: scrubbed, then to the log, then to the hooks.

It chooses how many there are, so they are rationed, or it could fill the host's disk with them.
"""

import hashlib
import json
import os
import time
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

from fumehood.attempts import Entry
from fumehood.audit import events, hooks
from fumehood.audit.log import Log
from fumehood.audit.scrubbing import Scrubber
from fumehood.errors import ConfigError, PolicyDenied
from fumehood.options import Options
from fumehood.options.table import select
from fumehood.protections import Protections

if TYPE_CHECKING:
    from fumehood.workspace.changes import ChangeSet


MOST_CONTENT = 64 << 10
_MOST_TEXT = 4096
# Our own words and digests. All other text is scrubbed.
_OURS = frozenset(
    "kind language code_sha256 sha256 policy status limit action change backend isolation".split()  # noqa: SIM905
) | {"snapshot"}

CONNECTIONS = (10_000, 100)
CALLS = (10_000, 100)
DENIALS = (1000, 10)
"""How many are recorded at once, and then each second."""

_CONFINING = select(lambda it: it.confines)


class Recorder:
    """Any thread may use it."""

    def __init__(self, options: Options, *, traced: bool = False) -> None:
        self.sandbox: str | None = None
        self.scrubber = Scrubber()
        self.secrets_in_use: Callable[[], Collection[bytes]] = tuple
        """Those that credentials' functions have given."""
        self._learned: Collection[bytes] = ()
        self._log = Log.at(options.audit) if options.audit else None
        self.hooks = options.hooks
        if traced:
            from fumehood.audit import spans

            self.hooks += (spans.hook,)
        _refuse_a_log_within_reach(options)
        self.learn(options)
        self._tenant = options.tenant and self.scrubber.scrub(options.tenant, _MOST_TEXT)

    def learn(self, options: Options) -> None:
        self.scrubber.learn_environment(options.env)
        for credential in options.credentials:
            if isinstance(credential._secret, str):
                self.scrubber.learn(credential._secret)
                self.scrubber.learn(credential._header_value(credential._secret))

    def check(self) -> None:
        """Raise `AuditError` if the log is known to take no records."""
        if self._log:
            self._log.require()

    def emit(self, kind: type[events.Event], /, *, required: bool = False, **fields: Any) -> None:
        """Only an event that is `required` can raise: `AuditError`, if it is not in the log."""
        for name, value in fields.items():
            if name in _OURS:
                continue
            if isinstance(value, str):
                most = MOST_CONTENT if name in events.CONTENT else _MOST_TEXT
                fields[name] = self._scrub(value, most)
            elif isinstance(value, tuple):
                fields[name] = tuple(self._scrub(item, 256) for item in value)
        # A frozen dataclass's own __init__ is slow enough to show beside a trivial cell.
        event = object.__new__(kind)
        event.__dict__.update(time=time.time(), sandbox=self.sandbox, tenant=self._tenant, **fields)
        if self._log:
            (self._log.require if required else self._log.add)(event)
        if self.hooks:
            hooks.deliver(self.hooks, event)

    def denied(self, kind: str, target: str | None, reason: object) -> None:
        retry_after = getattr(reason, "retry_after", None)
        self.emit(
            events.Denied, kind=kind, target=target, reason=str(reason), retry_after=retry_after
        )

    async def settle(self) -> None:
        """Let quick hooks catch up, before a call returns to the user."""
        if self.hooks:
            await hooks.settle(self.hooks)

    def apply(self, changes: "ChangeSet") -> str | None:
        """`workspace.apply.apply`, recorded. It blocks, as that does."""
        from fumehood.workspace.apply import apply

        self.check()
        try:
            journal = apply(changes)
        except PolicyDenied as error:
            self.denied("apply", changes.root, error)
            self.settle_blocking()
            raise
        if journal:
            self._changed_on_host("apply", changes)
        return journal

    def undo(self, journal: str) -> "ChangeSet":
        from fumehood.workspace.apply import undo

        self.check()
        back = undo(journal)
        self._changed_on_host("undo", back)
        return back

    def branched(self, ref: str, commit: str) -> None:
        self.emit(events.FileChanged, action="fetch_commits", path=ref, change=commit)
        self.settle_blocking()

    def _changed_on_host(self, action: str, changes: "ChangeSet") -> None:
        for edit in changes.edits:
            path = os.path.join(changes.root, edit.path)
            self.emit(events.FileChanged, action=action, path=path, change=edit.change.kind)
        self.settle_blocking()

    def settle_blocking(self) -> None:
        if self.hooks:
            hooks.settle_blocking(self.hooks)

    def _scrub(self, text: str, most: int) -> str:
        if (in_use := self.secrets_in_use()) is not self._learned:
            for secret in set(in_use).difference(self._learned):
                self.scrubber.learn(secret.decode(errors="replace"))
            self._learned = in_use
        return self.scrubber.scrub(text, most)


def _refuse_a_log_within_reach(options: Options) -> None:
    writable = [str(mount.source) for mount in options.mounts if mount.writable]
    if options.workspace and options.workspace_mode == "direct":
        writable.append(options.workspace)
    if not options.audit or not writable:
        return
    # Each folder on the way counts: the code could put a link in its place.
    steps = [options.audit, os.path.realpath(options.audit)]
    for step in steps:
        if (above := os.path.dirname(step)) not in steps:
            steps.append(above)
    for source in writable:
        for step in steps:
            if os.path.realpath(step) == os.path.realpath(source):
                raise ConfigError(
                    f"the audit log {options.audit!r} is in {source!r}, where the sandbox could"
                    " rewrite it; keep it outside"
                )


class _Ration:
    def __init__(self, what: str, burst: int, rate: int) -> None:
        self.what = what
        self.dropped = 0
        self._burst, self._rate = burst, rate
        self._left, self._when = float(burst), time.monotonic()

    def take(self) -> bool:
        now = time.monotonic()
        self._left = min(self._left + (now - self._when) * self._rate, self._burst)
        self._when = now
        if self._left < 1:
            self.dropped += 1
            return False
        self._left -= 1
        return True


class Traffic:
    """The rations of one sandbox."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        # Apart, so that a flood of denials cannot hide a connection that went through.
        self._rations = {
            True: _Ration("connections", *CONNECTIONS),
            False: _Ration("network denials", *DENIALS),
        }
        self._calls = _Ration("calls of host functions", *CALLS)

    def watch(self, entry: Entry) -> None:
        if not entry.port and entry.allowed:
            return
        if not self._rations[entry.allowed].take():
            return
        if entry.allowed:
            self._recorder.emit(
                events.Connection,
                host=entry.host,
                port=entry.port,
                reason=entry.reason,
                method=entry.method,
                path=entry.path,
            )
        else:
            target = events.network_target(entry.host, entry.port, entry.method, entry.path)
            self._recorder.emit(
                events.Denied, kind="network", target=target, reason=entry.reason, rule=entry.rule
            )

    def function_called(self, name: str) -> None:
        if self._calls.take():
            self._recorder.emit(events.FunctionCalled, name=name)

    def flush(self) -> None:
        """Say how many were left out. Called as a run or the sandbox ends."""
        for ration in (*self._rations.values(), self._calls):
            if count := ration.dropped:
                ration.dropped = 0
                reason = f"too many {ration.what}"
                self._recorder.emit(events.EventsDropped, count=count, reason=reason)


def fingerprint(options: Options, protections: Protections) -> str:
    policy = {name: getattr(options, name) for name in _CONFINING}
    policy |= {
        "hosts": dict(options.hosts),
        "mounts": sorted((str(it.source), str(it.target), it.writable) for it in options.mounts),
        "credentials": [(str(it._scope), it.header, it.plain_http) for it in options.credentials],
        "tokens": options.tokens and (options.tokens.audience, options.tokens.lifetime),
        "functions": sorted(options.functions),
        "boundary": (protections.backend, protections.isolation, protections.fingerprint),
        "gaps": sorted(name for name, item in protections.items() if not item.enforced),
    }
    return hashlib.sha256(json.dumps(policy, sort_keys=True).encode()).hexdigest()[:32]
