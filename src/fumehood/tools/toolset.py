"""`create_tools`, and the path of one call: count it, check it, ask for approval, run it."""

import asyncio
import copy
import inspect
import logging
import math
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

from fumehood import AsyncSandbox, ConfigError, RateLimited, Sandbox, SandboxGone
from fumehood.options import OptionKeywords
from fumehood.options.values import quoted, suggestion
from fumehood.tools import catalogue
from fumehood.tools.arguments import Request, checked, read_request
from fumehood.tools.files import check_written
from fumehood.tools.policy import TOOL_NAMES, ToolPolicy, checked_command, languages
from fumehood.tools.reply import Forbidden, Refusal, Reply, ToolResult
from fumehood.tools.sources import (
    Fresh,
    GivenAsync,
    GivenBlocking,
    Source,
    Work,
    pinned,
    recorder_of,
)

if TYPE_CHECKING:
    from fumehood.audit.recorder import Recorder

OWN_FAILURE = "the sandbox could not handle this call. If it happens again, tell the user."

log = logging.getLogger("fumehood.tools")


def create_tools(
    box: Sandbox | AsyncSandbox | None = None,
    policy: ToolPolicy | None = None,
    **options: Unpack[OptionKeywords],
) -> "Toolset":
    """Tools for a model to use `box`, which stays yours to close.

    With no `box` there is only `execute_code`, and each call gets a fresh sandbox with `options`.
    """
    policy = ToolPolicy() if policy is None else policy
    if not isinstance(policy, ToolPolicy):
        raise ConfigError(f"policy must be a ToolPolicy, not {type(policy).__name__}")
    if box is None:
        return Toolset(Fresh(pinned(dict(options)), policy), policy)
    if not isinstance(box, Sandbox | AsyncSandbox):
        raise ConfigError(
            f"box must be a Sandbox, an AsyncSandbox or None, not {type(box).__name__}"
        )
    if options:
        raise ConfigError(
            f"`{next(iter(options))}` cannot change a sandbox that exists; give it to the sandbox,"
            " or to ToolPolicy"
        )
    source = GivenBlocking(box, policy) if isinstance(box, Sandbox) else GivenAsync(box, policy)
    return Toolset(source, policy)


class Tool:
    """One tool. Call it with keywords, a mapping or JSON text."""

    def __init__(self, toolset: "Toolset", name: str) -> None:
        self._toolset = toolset
        self.name = name

    @property
    def description(self) -> str:
        """What it does, with the sandbox's limits and network as they are now."""
        return catalogue.description(self.name, self._toolset.policy, self._toolset._source.facts())

    @property
    def schema(self) -> dict[str, Any]:
        """The JSON Schema of its arguments."""
        return catalogue.schema(self.name, self._toolset.policy)

    def __call__(self, arguments: object = None, /, **keywords: object) -> ToolResult:
        return self._toolset.call(self.name, _merged(arguments, keywords))

    call = __call__

    async def acall(self, arguments: object = None, /, **keywords: object) -> ToolResult:
        return await self._toolset.acall(self.name, _merged(arguments, keywords))

    def to_openai(self, *, responses: bool = False) -> dict[str, Any]:
        """Its definition for Chat Completions, or for the Responses API."""
        function = {"name": self.name, "description": self.description, "parameters": self.schema}
        if responses:
            # Strict mode, the default there, would make every optional argument required.
            return {"type": "function", **function, "strict": False}
        return {"type": "function", "function": function}

    def to_anthropic(self) -> dict[str, Any]:
        return {"name": self.name, "description": self.description, "input_schema": self.schema}

    def __repr__(self) -> str:
        return f"<tool {self.name}>"


class Toolset:
    """Made by `create_tools`. Iterate it for each `Tool`, or index it by name."""

    def __init__(self, source: Source, policy: ToolPolicy) -> None:
        self._source = source
        self._policy = policy
        self._tools = {name: Tool(self, name) for name in _offered(policy, source.facts().lasting)}
        self._schemas = {tool.name: tool.schema for tool in self}
        self._calls = 0
        self._counting = threading.Lock()

    @property
    def policy(self) -> ToolPolicy:
        return self._policy

    @property
    def names(self) -> list[str]:
        return list(self._tools)

    @property
    def calls(self) -> int:
        """How many calls have been made, refused ones included."""
        return self._calls

    @property
    def exhausted(self) -> bool:
        """Whether a call has been refused for passing `max_calls`."""
        return self._policy.max_calls is not None and self._calls > self._policy.max_calls

    def to_openai(self, *, responses: bool = False) -> list[dict[str, Any]]:
        """The `tools` of a request to Chat Completions, or to the Responses API."""
        return [tool.to_openai(responses=responses) for tool in self]

    def to_anthropic(self) -> list[dict[str, Any]]:
        """The `tools` of a request to the Messages API."""
        return [tool.to_anthropic() for tool in self]

    def call(
        self, call: object = None, /, arguments: object = None, **keywords: object
    ) -> ToolResult:
        """Answer a model's tool call, given in its vendor's shape or as a name and arguments.

        Whatever the model sent, and whatever fails, the answer is a result and not an exception.
        """
        if not self._source.can_block():
            raise ConfigError(
                "a blocking call would hang the loop that this AsyncSandbox needs;"
                " use `await tools.acall(...)`, or a Sandbox"
            )
        request = _request(call, arguments, keywords)
        try:
            name, given, work = self._admit(request)
            if approve := self._policy.approve:
                verdict = approve(name, copy.deepcopy(given))
                if inspect.isawaitable(verdict):
                    # In a thread, since this one may be running a loop, as a notebook's does.
                    with ThreadPoolExecutor(1) as thread:
                        verdict = thread.submit(asyncio.run, _settled(verdict)).result()
                _heed(verdict)
            reply = self._source.run(work)
        except Exception as error:
            if recorder := self._record(request, error):
                recorder.settle_blocking()
            reply = self._explain(request, error)
        return self._result(request, reply)

    async def acall(
        self, call: object = None, /, arguments: object = None, **keywords: object
    ) -> ToolResult:
        """`call`, for asyncio."""
        request = _request(call, arguments, keywords)
        try:
            name, given, work = self._admit(request)
            if approve := self._policy.approve:
                # In a thread, since a plain function may be waiting for a person.
                _heed(await _settled(await asyncio.to_thread(approve, name, copy.deepcopy(given))))
            reply = await self._source.arun(work)
        except Exception as error:
            if recorder := self._record(request, error):
                await recorder.settle()
            reply = self._explain(request, error)
        return self._result(request, reply)

    def __iter__(self) -> Iterator[Tool]:
        return iter(self._tools.values())

    def __len__(self) -> int:
        return len(self._tools)

    def __contains__(self, tool: object) -> bool:
        return tool in self.names or tool in self._tools.values()

    def __getitem__(self, key: str | int) -> Tool:
        if isinstance(key, int):
            return list(self)[key]
        if key not in self._tools:
            raise KeyError(f"no tool {key!r} is offered; there are {', '.join(self._tools)}")
        return self._tools[key]

    def __repr__(self) -> str:
        return f"<tools {', '.join(self._tools)}>"

    def _admit(self, request: Request) -> tuple[str, dict[str, Any], Work]:
        policy, name = self._policy, request.name
        with self._counting:
            self._calls += 1
            if self.exhausted:
                raise Forbidden(
                    "max_calls",
                    f"the limit of {policy.max_calls} tool calls is reached. Make no more calls:"
                    " answer with what you have.",
                )
        if name is None or name not in self._tools:
            problem = f"there is no tool {quoted(name)}" if name else "the call names no tool"
            hint = suggestion(str(name), self._tools) if name not in TOOL_NAMES else ""
            text = f"{problem}{hint and f' ({hint})'}. Use: {', '.join(self._tools)}."
            raise Forbidden("tools", text) if name in TOOL_NAMES else Refusal(text)
        given = checked(request.arguments, self._schemas[name])
        if "command" in given:
            given["command"] = checked_command(policy, given["command"])
        for key in given.keys() & {"content", "new_string", "stdin", "input"}:
            check_written(len(given[key].encode()), policy.max_write_bytes, repr(key))
        return name, given, partial(catalogue.FUNCTIONS[name], **given)

    def _record(self, request: Request, error: Exception) -> "Recorder | None":
        """What the policy refuses never reaches the sandbox, which would have recorded it."""
        try:
            if isinstance(error, Forbidden) and (recorder := recorder_of(self._source)):
                tool = request.name if request.name in TOOL_NAMES else None
                recorder.denied("tool", tool, f"refused by the policy's `{error.field}`")
                return recorder
        except Exception as failure:
            log.error("could not record a refusal: %r", failure)
        return None

    def _explain(self, request: Request, error: Exception) -> Reply:
        """An exception's own words may name the host's paths, images and versions: log those."""
        if isinstance(error, Refusal):
            log.info("refused a call of %s: %r", quoted(request.name), error.__cause__ or error)
            text = str(error)
        elif isinstance(error, RateLimited):
            log.info("refused a call of %s: %r", quoted(request.name), error)
            seconds = max(1, math.ceil(min(error.retry_after, 10**9)))
            text = f"rate limited, so nothing was run. Try again in {seconds} s."
        elif isinstance(error, SandboxGone):
            log.warning("a call of %s failed: %r", quoted(request.name), error)
            text = f"the sandbox has ended. {self._source.after_loss}"
        else:
            log.error("a call of %s failed: %r", quoted(request.name), error)
            log.debug("its traceback", exc_info=error)
            text = OWN_FAILURE
        return Reply(f"Error: {text}", is_error=True)

    def _result(self, request: Request, reply: Reply) -> ToolResult:
        result = ToolResult(
            reply.rendered(self._policy.max_output),
            is_error=reply.is_error,
            images=reply.images,
            call_id=request.call_id,
        )
        result._for_responses = request.from_responses
        return result


def _offered(policy: ToolPolicy, lasting: bool) -> list[str]:
    possible = list(TOOL_NAMES) if lasting else ["execute_code"]
    closed = set() if languages(policy) else {"execute_code"}
    if policy.allowed_commands is not None and not policy.allowed_commands:
        closed |= {"exec_command", *(name for name in TOOL_NAMES if "_process" in name)}
    if impossible := [name for name in policy.tools or () if name not in possible]:
        raise ConfigError(f"{impossible[0]} needs a sandbox that lasts; pass one as `box`")
    wanted = possible if policy.tools is None else policy.tools
    offered = [name for name in wanted if name not in closed]
    if wanted and not offered:
        raise ConfigError(
            f"`allowed_commands` leaves {wanted[0]} nothing to run; add a program, such as python3"
        )
    return offered


def _request(call: object, arguments: object, keywords: dict[str, object]) -> Request:
    call = keywords.pop("name", None) if call is None else call
    return read_request(call, _merged(arguments, keywords))


def _merged(arguments: object, keywords: dict[str, object]) -> object:
    if keywords and arguments is not None:
        raise ConfigError("give a tool's arguments as one mapping or as keywords, not as both")
    return keywords or arguments


def _heed(verdict: object) -> None:
    if verdict is not True:
        reason = f": {verdict}" if isinstance(verdict, str) and verdict else "."
        raise Forbidden("approve", f"the call was not approved, and did not run{reason}")


async def _settled(value: object) -> object:
    return await value if inspect.isawaitable(value) else value
