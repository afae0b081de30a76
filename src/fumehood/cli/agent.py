"""`fumehood agent`: a coding agent on the project in the current folder."""

from __future__ import annotations

import gc
import hashlib
import os
import re
import shlex
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from fumehood import locks
from fumehood.backends.base import MONITORED
from fumehood.backends.watchdog import Watchdog
from fumehood.cli import naming, refusals, showing
from fumehood.cli.execution import limit_line, pass_through, session_flags, workspace_ending
from fumehood.cli.flags import keywords_from, sandbox_flags
from fumehood.cli.networking import Networking
from fumehood.cli.shell import interact
from fumehood.cli.terminal import Output, say
from fumehood.client.background import call
from fumehood.client.handle import Handle
from fumehood.errors import ConfigError, ProtectionWarning, SandboxGone
from fumehood.home import state_folder
from fumehood.options import Options, agents, resolve
from fumehood.rpc.messages import OWN, is_missing
from fumehood.store import check_name
from fumehood.workspace.folder import checked_root

if TYPE_CHECKING:
    from fumehood import Sandbox


@sandbox_flags()
@click.command("agent")
@click.argument("words", nargs=-1, metavar="AGENT [-- ARGS...]")
@session_flags
def command(words: tuple[str, ...], **flags: Any) -> int:
    """Let a coding agent work on a copy of this folder, with its permission prompts off.

    AGENT is claude, codex, gemini, opencode, aider, or one from the config file. It reaches its
    model and the package indexes, and its key stays outside. At the end, you choose what to apply.
    Its sandbox is kept for the next time. For a second one on the same project, give --name.

    \b
      fumehood agent claude
      fumehood agent codex --allow @github -- exec 'fix the failing test'
    """
    if not words:
        raise click.UsageError(f"Name an agent: {', '.join(agents.names(flags['config']))}.")
    gc.set_threshold(200_000)  # A baseline is very many objects, with no garbage among them.
    agent, keywords = agents.find(words[0], flags["config"]), keywords_from(flags)
    label = words[0].strip().lower()
    options = _options_for(agent, label, keywords)
    flags["name"] = name = flags["name"] or _name_for(label, str(options.workspace))
    ending, networking = workspace_ending(options, flags), Networking(options, flags)
    assert ending
    is_attended = os.isatty(0) and os.isatty(1)
    with _in_use(name) as lock, _opened(name, options, keywords, agent) as box:
        with _stopping(box, lock), ending.collecting(box), networking.serving(box):
            with refusals.told(box, has_screen=False):
                _install(box, agent)
            script = f'{agent.prepare}\nexec {agent.command} "$@"'
            argv, env = ["sh", "-c", script, label, *words[1:]], agent.variables()
            env = {key: it for key, it in env.items() if key not in box.options.env}
            with refusals.told(box, has_screen=is_attended):
                if is_attended:
                    result = interact(box, argv, box.options.timeout, env)
                else:
                    result = pass_through(box, argv, env=env)
        if result.limit and result.limit != "max_output":
            say(limit_line(result.limit, box))
        ending.conclude(result, {}, may_ask=True)
    return result.exit_code


def _options_for(agent: agents.Agent, label: str, keywords: Mapping[str, Any]) -> Options:
    """The user's own rules, credentials and labels are added to the agent's."""
    said = resolve(keywords)
    ours = {"profile": "dev", "workspace_mode": "review", **keywords}
    ours["workspace"] = checked_root(keywords.get("workspace", os.getcwd()))
    ours["allow"] = list(dict.fromkeys([*agent.rules(), "@dev", *said.allow]))
    ours["credentials"] = [*agent.credentials(), *said.credentials]
    ours["labels"] = {"agent": label, **said.labels}
    is_here = said.backend in MONITORED or (said.backend == "auto" and sys.platform == "linux")
    if not (is_here or said.image or naming.is_far(said)):
        ours["image"] = agents.IMAGE
    return resolve(ours)


def _name_for(label: str, root: str) -> str:
    folder = re.sub(r"[^A-Za-z0-9_.]+", "-", os.path.basename(root))[:24].strip("-")
    return "-".join(
        filter(None, (label, folder, hashlib.sha256(os.fsencode(root)).hexdigest()[:6]))
    )


@contextmanager
def _in_use(name: str) -> Iterator[int]:
    """A lock that all who use one sandbox share, so that the last of them can tell."""
    (folder := state_folder() / "agents").mkdir(exist_ok=True)
    with locks.opened(folder / check_name(name)) as lock:
        locks.lock(lock, shared=True, wait=True)
        yield lock


@contextmanager
def _stopping(box: Sandbox, lock: int) -> Iterator[None]:
    """Or what the agent has left running would go on using its key, unwatched."""
    watchdog = None if naming.is_far(box.options) else Watchdog(_stop_if_unused, str(box.name))
    try:
        yield
    finally:
        locks.unlock(lock)
        if locks.lock(lock) and box.alive and not box.processes():
            box.stop()
        locks.unlock(lock)
        if watchdog:
            watchdog.dismiss()


def _stop_if_unused(name: str) -> None:
    """After `kill -9`, when the agent itself still runs."""
    with _in_use(name) as lock:
        if locks.lock(lock):
            with naming.opened(name, Options(), start=False) as box:
                box.stop()


def _opened(name: str, options: Options, given: Mapping[str, Any], agent: agents.Agent) -> Sandbox:
    """One that exists keeps what `fumehood update` has changed, and gets today's keys and edits."""
    kept = {*OWN, *naming.PLACE, "workspace", "workspace_mode", *given}
    kept -= {"config", "allow", "credentials"}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* without the credential", ProtectionWarning)
            box = naming.opened(name, options.only(kept), create=False)
    except SandboxGone as error:
        if not is_missing(error):
            raise
        say(f"making the sandbox {name}; it lasts until: fumehood rm {name}")
        return naming.opened(name, options)
    try:
        needed = [*agent.rules(), *given.get("allow", ())]
        allow = list(dict.fromkeys([*box.options.allow, *needed]))
        box.network.update(allow=allow, credentials=options.credentials)
        if box.options.workspace_mode == "review":
            showing.synced(box.sync(), name)
    except BaseException:
        box.close()
        raise
    return box


def _install(box: Sandbox, agent: agents.Agent) -> None:
    def is_there() -> bool:
        return box.exec(f"command -v {shlex.quote(agent.program)}").ok

    if is_there():
        return
    if not agent.install:
        raise ConfigError(f"the sandbox has no {agent.program!r}; give its agent an `install`")
    say(f"installing {agent.program} in the sandbox, once")
    process, output = box.spawn(["sh", "-ec", agent.install], stdin=b"", cwd="/tmp"), Output(2)
    try:
        for piece in process.stream():
            output.write(piece.data)
    finally:
        output.finish()
        if process.running:
            process.kill()
    if not (process.wait().ok and is_there()):
        raise ConfigError(
            f"could not install {agent.program}; do it by hand in `fumehood shell --name"
            f" {box.name}`, or `fumehood rm` that and give an image such as --image {agents.IMAGE}"
        )
    if review := Handle.of(box).held().review:
        call(review.hide_withheld())
