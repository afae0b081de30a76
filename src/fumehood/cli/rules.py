"""The firewall at the terminal: what it refused, and `--learn` and `--ask`, which find rules.

The code shares that terminal. It can print a question of its own, and connect just as the user
types "y". So a yes is a number that the code cannot know, and while a question is open the code's
output waits and its input is cut off.
"""

import asyncio
import contextlib
import os
import secrets
import select
import shlex
import threading
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence

from fumehood.attempts import Entry
from fumehood.cli.terminal import printable, say, write_all
from fumehood.client.background import call
from fumehood.client.handle import Handle
from fumehood.errors import ConfigError, FumehoodError
from fumehood.firewall import presets
from fumehood.firewall.policy import WEB_PORTS, Policy
from fumehood.ops.sandbox import Answer, Measure, WatchNetwork
from fumehood.options import Options, network_hosts, network_rules
from fumehood.options.network_hosts import address_of, authority
from fumehood.result import Attempt
from fumehood.tasks import Tasks

_MOST_LINES = 5
_LONGEST = 300
_LIMITS = {"max_upload": "--max-upload", "max_connections": "--max-connections"}

_MOST_KEPT = 1000

_MOST_QUESTIONS = 200
_POLL_SECONDS = 0.05
# The code may have hidden the text or the cursor, or moved up among its own lines.
_CLEAN_LINE = "\x1b[0m\x1b[?25h\r\n\x1b[J"


def report_refusals(
    entries: Iterable[Entry],
    options: Options,
    *,
    failed: bool,
    declined: Collection[str] = (),
    name: str | None = None,
) -> None:
    """A name that was only looked up is no refusal, but may explain a run that `failed`."""
    deny = [rule for rule in options.deny if not rule.startswith("@")]
    refused = {
        entry.rule or entry.reason: entry
        for entry in entries
        if not entry.allowed and (failed or not entry.stand_in) and entry.rule not in declined
    }
    for entry in list(refused.values())[:_MOST_LINES]:
        say(_refusal(entry, deny, options.env, _adding(name)))
    if len(refused) > _MOST_LINES:
        say(f"and {len(refused) - _MOST_LINES} more were refused; --json lists them")


def report_attempts(
    attempts: Iterable[Attempt], options: Options, name: str | None, declined: Collection[str] = ()
) -> None:
    """For a sandbox whose log another process has."""
    entries = [Entry(it.host, it.port, False, it.reason) for it in attempts if not it.allowed]
    for entry in entries:
        if entry.reason == f"no rule allows {authority(entry.host, entry.port or None)}":
            entry.rule = Policy([]).connection(entry.host, entry.port or 443).rule
    report_refusals(entries, options, failed=True, declined=declined, name=name)


@contextlib.contextmanager
def watching(
    handle: Handle,
    note: Callable[[Entry], object] = lambda entry: None,
    allow: Callable[[Entry], Awaitable[bool]] | None = None,
) -> Iterator[None]:
    """For the block, `note` is shown the firewall's log, and `allow` answers its questions."""
    if not handle.proxy:
        network = handle.started().network
        network.log.watchers.append(note)
        call(network.set_ask(allow))
        yield
        return
    way, tasks = handle.proxy, Tasks()
    entries = way.stream(WatchNetwork(asks=bool(allow)))

    async def answer(question: Entry) -> None:
        way.tell(Answer(question.rule or "", bool(allow and await allow(question))))

    async def follow() -> None:
        with contextlib.suppress(FumehoodError, OSError):
            async for batch in entries:
                for entry in batch:
                    tasks.start(answer(entry)) if entry.asking else note(entry)

    async def begin() -> None:
        await anext(entries)
        tasks.start(follow())

    async def end() -> None:
        with contextlib.suppress(FumehoodError):  # What was sent before the answer is then here.
            await way.perform(Measure())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await entries.aclose()

    call(begin())
    try:
        yield
    finally:
        call(end())


def _adding(name: str | None) -> str:
    return f"run: fumehood update {name} --add" if name else "add"


def flags_for(rules: Iterable[str]) -> str:
    return " ".join(f"--allow {shlex.quote(rule)}" for rule in rules)


def is_plain(rule: str) -> bool:
    """Whether `rule` is short enough to read, and `--allow` would take it for just what it says."""
    if len(rule) > _LONGEST or not rule.isascii() or "*" in rule or rule.startswith(("@", "-")):
        return False
    try:
        return network_rules.split(rule) == [rule] and network_rules.spell(rule) == rule
    except ValueError:
        return False


def closed_kind(rule: str) -> str | None:
    """Such as "a private", if `rule` names addresses that are closed until named."""
    parsed = network_rules.parse(rule)
    if parsed.host == "localhost":
        return "a loopback"
    closed = network_hosts.closed_block(parsed.range.network_address) if parsed.range else None
    return closed[1] if closed else None


def _preset_for(host: str, env: Mapping[str, str]) -> str | None:
    """An index's host alone is too little: its files may be on another, and pip needs a prefix."""
    for preset in network_rules.DEV:
        with contextlib.suppress(ConfigError):
            if any(it.host == host and not it.path for it in presets.expand([preset], env).allow):
                return preset
    return None


def _refusal(entry: Entry, deny: list[str], env: Mapping[str, str], add: str) -> str:
    reason = entry.reason[:_LONGEST] + "..." * (len(entry.reason) > _LONGEST)
    rule = entry.rule
    if entry.stand_in and is_plain(entry.host):
        return f"{reason}: {flags_for([entry.host + ':PORT'])}"
    if not rule or not is_plain(rule):
        flags = [flag for name, flag in _LIMITS.items() if f"the {name} limit" in entry.reason]
        return f"refused: {reason}" + "".join(f"; raise it with {flag}" for flag in flags)
    # A sandbox with no `allow` has no firewall, so nothing has looked at `deny` yet.
    verdict = Policy(["*"], deny).connection(entry.host, entry.port or 443)
    if not verdict.allowed:
        return f"refused: {verdict.reason}"
    what = authority(entry.host, entry.port) if entry.port else entry.host
    if kind := closed_kind(rule):
        return f"refused {what}, {kind} address; if you mean to open it, {add} {flags_for([rule])}"
    if " " not in rule and (preset := _preset_for(entry.host, env)):
        return f"refused {what}, a package index; to install from it, {add} {flags_for([preset])}"
    ports = "" if entry.port else " (with :PORT, unless it is 80 or 443)"
    return (
        f"refused {rule if ' ' in rule else what}; to permit it, {add} {flags_for([rule])}{ports}"
    )


class Learner:
    """`allow` decides for the firewall, and `note` watches its log."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._presets = [rule for rule in options.allow if rule.startswith("@")]
        self._given = [rule for rule in options.allow if rule not in self._presets]
        self._by_presets = Policy(presets.expand(self._presets, options.env).allow)
        self._by_name = Policy(rule for rule in self._given if rule != network_rules.ANY)
        self._request_rules = {
            rule: Policy([rule])
            for rule in self._given
            if network_rules.parse(rule).is_request_rule
        }
        self._places: set[tuple[str, int]] = set()
        self._requests: set[str] = set()
        self._is_whole = True

    async def allow(self, entry: Entry) -> bool:
        if entry.rule and " " in entry.rule:  # A request's, with its method.
            if is_plain(entry.rule) and self._has_room():
                self._requests.add(entry.rule)
            else:
                self._is_whole = False
        return True

    def note(self, entry: Entry) -> None:
        if not entry.allowed or not entry.port:
            return
        host, port = entry.host, entry.port
        own = {rule: it for rule, it in self._request_rules.items() if it.names(host)}
        for rule, policy in own.items():
            if policy.request(host, port, entry.method or "", entry.path or "").allowed:
                self._requests.add(rule)
        if own or (host, port) in self._places:
            return
        if is_plain(authority(host, port)) and self._has_room():
            self._places.add((host, port))
        else:
            self._is_whole = False

    def rules(self) -> list[str]:
        """A preset that was given stays, since it sets variables too."""
        places = {
            it
            for it in self._places
            # A preset only downloads, so a rule for one of its hosts may have been needed too.
            if self._by_name.connection(*it).allowed or not self._by_presets.connection(*it).allowed
        }
        found = set(self._requests)
        for host, port in places:
            both = port in WEB_PORTS and all((host, web) in places for web in WEB_PORTS)
            found.add(host if both else authority(host, port))
        # The log does not say where a name led, so a rule that may have opened the way stays.
        unpinned = [it for it in self._places if it[0] not in self._options.hosts]
        if self._requests or any(not address_of(host) for host, _ in unpinned):
            found.update(rule for rule in self._given if closed_kind(rule))
        # A credential is refused without a rule for its host, even if the job did not use it.
        for credential in self._options.credentials:
            if not Policy(found).names(credential._scope.host):
                found.update(it for it in self._given if Policy([it]).names(credential._scope.host))
        return [*self._presets, *sorted(found)]

    def report(self) -> list[str]:
        rules = self.rules()
        say(f"this run needs: {flags_for(rules)}" if rules else "this run needs no --allow")
        if not self._is_whole:
            say("some of what it reached is left out: too many rules, or ones too odd to show")
        return rules

    def _has_room(self) -> bool:
        return len(self._places) + len(self._requests) < _MOST_KEPT


class Asker:
    """Puts the firewall's questions to the user."""

    def __init__(self, turns: Sequence[threading.Lock]) -> None:
        """`turns` are held by whoever passes the code's input or output."""
        self.is_wanted: Callable[[], bool] = lambda: True
        """Whether an answer can still matter."""
        self.approved: list[str] = []
        self.declined: set[str] = set()
        self._turns = turns
        self._terminal = _open_terminal()
        self._answers: dict[str, asyncio.Task[bool]] = {}
        self._queue = asyncio.Lock()
        self._in_use = threading.Lock()
        self._stopped = False

    async def allow(self, entry: Entry) -> bool:
        rule = entry.rule
        # A yes would not open a private address.
        if not rule or not is_plain(rule) or closed_kind(rule):
            return False
        if rule not in self._answers:
            if len(self._answers) >= _MOST_QUESTIONS:
                return False
            self._answers[rule] = asyncio.create_task(self._ask_in_turn(rule))
        # Other connections may wait for the same answer.
        return await asyncio.shield(self._answers[rule])

    def close(self) -> None:
        self._stopped = True
        with self._in_use:
            os.close(self._terminal)

    def report(self, name: str | None) -> None:
        if self.approved:
            say(f"to allow the same without questions, {_adding(name)} {flags_for(self.approved)}")

    async def _ask_in_turn(self, rule: str) -> bool:
        async with self._queue:
            return await asyncio.to_thread(self._ask, rule)

    def _ask(self, rule: str) -> bool:
        import termios

        with (
            self._in_use,
            contextlib.suppress(OSError, EOFError, termios.error),
            self._terminal_to_ourselves(),
        ):
            termios.tcflush(self._terminal, termios.TCIFLUSH)
            try:
                return self._converse(rule)
            except EOFError:
                self._write("\r\n")
                raise
            finally:
                # Half an answer must reach neither the code nor the user's shell.
                termios.tcflush(self._terminal, termios.TCIFLUSH)
        return False

    def _converse(self, rule: str) -> bool:
        number = str(100 + secrets.randbelow(900))
        self._write(f"{_CLEAN_LINE}fumehood: the code wants to reach {printable(rule)}\r\n")
        while True:
            self._write(f"fumehood: type {number} to allow it, n to refuse, q to refuse all: ")
            answer = self._read_line().strip().lower()
            if answer == number:
                self.approved.append(rule)
                return True
            if answer in ("n", "no", "q", "quit"):
                self._stopped |= answer.startswith("q")
                self.declined.add(rule)
                return False

    @contextlib.contextmanager
    def _terminal_to_ourselves(self) -> Iterator[None]:
        with contextlib.ExitStack() as held:
            for turn in self._turns:
                while not turn.acquire(timeout=_POLL_SECONDS):
                    self._check_wanted()
                held.callback(turn.release)
            self._check_wanted()
            yield

    def _check_wanted(self) -> None:
        # Reading the terminal from a background job would stop the whole process.
        if self._stopped or not self.is_wanted() or os.tcgetpgrp(self._terminal) != os.getpgrp():
            raise EOFError

    def _read_line(self) -> str:
        line = b""
        while not line.endswith((b"\n", b"\r")):
            self._check_wanted()
            if select.select([self._terminal], [], [], _POLL_SECONDS)[0]:
                with contextlib.suppress(BlockingIOError):
                    if not (data := os.read(self._terminal, 4096)):
                        raise EOFError
                    line = line[-4096:] + data
        return line.decode(errors="replace")

    def _write(self, text: str) -> None:
        write_all(self._terminal, text.encode())


def _open_terminal() -> int:
    with contextlib.suppress(OSError, AttributeError):
        terminal = os.open("/dev/tty", os.O_RDWR | os.O_NONBLOCK)
        if os.tcgetpgrp(terminal) == os.getpgrp():
            return terminal
        os.close(terminal)
    raise ConfigError(
        "--ask needs a terminal, with this command in its foreground; name the hosts with --allow,"
        " or find those of a trusted job with --learn"
    )
