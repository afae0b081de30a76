"""The flags about the network that are not options, and what is said of it after a run.

Every run passes through here, so each part loads only once it is needed.
"""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import click

from fumehood.cli.terminal import say
from fumehood.client.endpoints import ELSEWHERE

if TYPE_CHECKING:
    from fumehood import Result, Sandbox
    from fumehood.cli.publishing import Publication
    from fumehood.cli.rules import Asker, Learner
    from fumehood.client.handle import Handle
    from fumehood.options import Options

input_turn, output_turn = threading.Lock(), threading.Lock()
"""Held to pass the code's input or output. A question takes both."""

publish_flag = click.option(
    "-p",
    "--publish",
    multiple=True,
    metavar="[[ADDRESS:]HOST_PORT:]PORT",
    help="Lead a port of this machine, by default a free one on loopback, to PORT inside.",
)
learn_flag = click.option(
    "--learn",
    is_flag=True,
    help="Open the public internet to code that you trust, and print the rules that it needed.",
)
ask_flag = click.option(
    "--ask",
    is_flag=True,
    help="Ask at the terminal about each host that no rule covers. Lifts the default --timeout.",
)


class Networking:
    """Make it before the sandbox, so that a wrong flag costs none."""

    def __init__(self, options: Options, flags: Mapping[str, Any]) -> None:
        self._publications: list[Publication] = []
        self._learner: Learner | None = None
        self._asker: Asker | None = None
        if flags.get("ask") and flags.get("learn"):
            raise click.UsageError("Give --ask or --learn, not both.")
        if deciding := next((name for name in ("ask", "learn") if flags.get(name)), None):
            _check_own(f"--{deciding}", options)
        if flags.get("publish"):
            from fumehood.cli import publishing

            self._publications = publishing.parse(flags["publish"])
        if flags.get("learn"):
            from fumehood.cli.rules import Learner

            self._learner = Learner(options)
        if flags.get("ask"):
            from fumehood.cli.rules import Asker

            self._asker = Asker([output_turn, input_turn])

    @contextlib.contextmanager
    def serving(self, box: Sandbox) -> Iterator[None]:
        """Put the flags into effect for the block, in which the code runs."""
        from fumehood.client.handle import Handle

        self._handle = handle = Handle.of(box)

        with contextlib.ExitStack() as stack:
            if self._learner:
                from fumehood.cli.rules import Learner, watching

                say("--learn lets this code reach the whole public internet")
                if box.name:  # It has rules of its own.
                    self._learner = Learner(box.options)
                stack.enter_context(watching(handle, self._learner.note, self._learner.allow))
            if self._asker:
                from fumehood.cli.rules import watching

                stack.callback(self._asker.close)
                self._asker.is_wanted = lambda: _is_busy(handle)
                if (proxy := handle.proxy) and "timeout" not in proxy.mine.asked:
                    # The user needs time to think. Only now, so that it is not stored.
                    asked = proxy.mine.asked | {"timeout"}
                    proxy.mine = dataclasses.replace(proxy.mine, timeout=None, asked=asked)
                    proxy.options = dataclasses.replace(proxy.options, timeout=None)
                stack.enter_context(watching(handle, allow=self._asker.allow))
            if self._publications:
                from fumehood.cli import publishing

                stack.enter_context(publishing.meanwhile(box, self._publications))
            yield

    def conclude(self, box: Sandbox, result: Result, report: dict[str, Any]) -> None:
        """Say what happened. A sandbox of this process has ended, so its log is whole and still."""
        declined = self._asker.declined if self._asker else ()
        if self._handle.proxy:
            if result.network:
                from fumehood.cli import rules

                rules.report_attempts(result.network, box.options, box.name, declined)
        elif (log := self._handle.started().network.log).mark():
            from fumehood.cli import rules

            failed = not result.ok or bool(self._learner)
            rules.report_refusals(log.entries(), box.options, failed=failed, declined=declined)
        if self._asker:
            self._asker.report(box.name)
        if self._learner:
            report["learned"] = self._learner.report()


def _check_own(flag: str, options: Options) -> None:
    """A server must not put questions to the user."""
    if options.backend in ELSEWHERE:
        raise click.UsageError(
            f"{flag} does not work with --backend {options.backend}; find the rules in a sandbox on"
            " this machine, and give them with --allow."
        )


def _is_busy(handle: Handle) -> bool:
    # The list is empty until `spawn` has returned, and the code may have connected by then.
    return handle.alive and (not handle.spawned or any(it.running for it in handle.spawned))
