"""The sandbox as the tools use it, running code there, and how a `Result` is told to a model."""

import asyncio
import itertools
from typing import TYPE_CHECKING

from fumehood import AsyncSandbox, Display, Result
from fumehood.options import Options
from fumehood.options.values import format_size
from fumehood.supervisor.outcome import without_host_note
from fumehood.tools.policy import ToolPolicy
from fumehood.tools.reply import IMAGE_TYPES, MAX_IMAGE, Reply, image_fault, lines, unstyled

if TYPE_CHECKING:
    from fumehood import AsyncPort
    from fumehood.tools.processes import Followed


# Shared, so that an id from a sandbox that has been replaced names nothing in the next.
process_ids = itertools.count(1)

_MOST_IMAGES = 8
_MOST_REFUSALS = 5
_LONGEST_REASON = 200


class ToolContext:
    """What each tool is given, beside its arguments."""

    def __init__(self, box: AsyncSandbox, policy: ToolPolicy) -> None:
        self.box = box
        self.policy = policy
        self.turn = asyncio.Lock()
        self.processes: dict[int, Followed] = {}
        self.ports: dict[int, AsyncPort] = {}

    def timeout(self, asked: float | None = None) -> float | None:
        return timeout_for(self.box.options, self.policy, asked)


def longest_timeout(options: Options, policy: ToolPolicy) -> float | None:
    return policy.max_timeout or options.timeout


def timeout_for(options: Options, policy: ToolPolicy, asked: float | None = None) -> float | None:
    """What was asked for, or else the sandbox's own, but no more than the longest."""
    wanted = options.timeout if asked is None else asked
    limits = [limit for limit in (wanted, longest_timeout(options, policy)) if limit is not None]
    return min(limits, default=None)


async def execute_code(
    context: ToolContext, code: str, language: str, timeout: float | None = None
) -> Reply:
    seconds = context.timeout(timeout)
    # With `files`, a cell starts in the workspace, as the model is told, whatever the image says.
    result = await context.box.run(code, language=language, timeout=seconds, files={})
    return told(result, context.box.options, context.policy, seconds)


async def exec_command(
    context: ToolContext,
    command: str | list[str],
    cwd: str | None = None,
    stdin: str | None = None,
    timeout: float | None = None,
) -> Reply:
    seconds = context.timeout(timeout)
    result = await context.box.exec(command, cwd=cwd or ".", stdin=stdin, timeout=seconds)
    return told(result, context.box.options, context.policy, seconds)


def cleaned(output: str) -> str:
    return unstyled(without_host_note(output))


def trouble(result: Result, options: Options) -> list[str]:
    """The limit that was hit, other than time and output, and the connections refused."""
    notes = []
    if result.limit == "memory" or result.status == "out_of_memory":
        notes.append(f"Hit the memory limit of {size(options.memory)}. Hold less data at once.")
    elif result.limit == "pids":
        notes.append(f"Hit the limit of {options.pids} processes and threads. Start fewer.")
    elif result.limit == "disk":
        notes.append(f"Hit the disk limit of {size(options.disk)}. Remove files, or write less.")
    elif result.limit == "host_disk":
        notes.append("Stopped, since the host's disk is nearly full. Remove files.")
    refused = {
        attempt.reason if attempt.host in attempt.reason else f"{attempt.host}: {attempt.reason}": 0
        for attempt in result.network
        if not attempt.allowed
    }
    for reason in list(refused)[:_MOST_REFUSALS]:
        notes.append(f"Network access denied: {reason[:_LONGEST_REASON]}.")
    if len(refused) > _MOST_REFUSALS:
        notes.append(f"{len(refused) - _MOST_REFUSALS} more were denied.")
    if refused:
        notes.append("Only the user can change the network rules.")
    return notes


def size(count: int) -> str:
    short = format_size(count)
    return f"{count:,} bytes" if short.isdigit() else f"{short[:-1]} {short[-1].upper()}iB"


def told(result: Result, options: Options, policy: ToolPolicy, seconds: float | None) -> Reply:
    reply = Reply(is_error=not result.ok)
    shown = [_show(display, result, reply) for display in result.displays]
    stderr = cleaned(result.stderr)
    error = result.error and (result.error.traceback or str(result.error))
    parts = [result.stdout, *shown, result.value, stderr and f"[stderr]\n{stderr}", error]
    reply.text = unstyled(lines(part or "" for part in parts))
    if reply.images:
        reply.notes.append(f"Images shown: {len(reply.images)}.")
    if result.truncated:
        reply.notes.append(
            f"Output past the limit of {size(options.max_output)} was dropped, so its true end is"
            " missing. Print less, or write it to a file."
        )
    if result.limit == "lifetime":
        reply.notes.append("Stopped: the sandbox's lifetime was over. No timeout can extend it.")
    elif result.status == "timeout":
        longest = longest_timeout(options, policy)
        if longest is None or longest > (seconds or 0):
            advice = "Ask for a longer timeout" + (f", up to {longest:g} s." if longest else ".")
        else:
            advice = "That is the longest allowed: do less in one call."
        reply.notes.append(f"Timed out: stopped at the timeout of {seconds or 0:g} s. {advice}")
    elif result.exit_code and not result.error:
        reply.notes.append(f"Exit code {result.exit_code}.")
    reply.notes += trouble(result, options)
    if result.state_lost:
        reply.notes.append("The interpreter ended, and earlier variables and imports are gone.")
    return reply


def _show(display: Display, result: Result, reply: Reply) -> str:
    """Add a picture to `reply`, or return the display as text."""
    for mime in IMAGE_TYPES:
        if isinstance(data := display.formats.get(mime), bytes):
            if len(data) > MAX_IMAGE or len(reply.images) == _MOST_IMAGES:
                return (
                    f"[An image was left out: the limit is {_MOST_IMAGES}, of {size(MAX_IMAGE)}.]"
                )
            if fault := image_fault(mime, data):
                return f"[An image was left out: {fault}.]"
            reply.images.append(Display(mime, data, {mime: data}))
            return ""
    text = display.formats.get("text/plain", display.data)
    if not isinstance(text, str):
        return f"[A display of type {display.mime} cannot be shown.]"
    return "" if text == result.value else text
