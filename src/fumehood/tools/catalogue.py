"""Each tool's function, arguments and description, for one sandbox and policy."""

from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

from fumehood.options import Options
from fumehood.tools import files, processes, running
from fumehood.tools.policy import TOOL_NAMES, ToolPolicy, languages
from fumehood.tools.reply import Reply
from fumehood.tools.running import longest_timeout, size, timeout_for

_MOST_NAMED = 30

Schema = dict[str, Any]

FUNCTIONS: dict[str, Callable[..., Coroutine[Any, Any, Reply]]] = {
    name: (vars(running) | vars(files) | vars(processes))[name] for name in TOOL_NAMES
}


@dataclass(frozen=True)
class Facts:
    """What is true of the sandbox just now."""

    options: Options
    unenforced: frozenset[str] = frozenset()
    lasting: bool = True
    """Whether one call sees what the last one left."""


def schema(name: str, policy: ToolPolicy) -> Schema:
    """Only what every vendor's API takes: one plain type for each argument."""
    path = _of("string", "A path, absolute or relative to /workspace.")
    folder = {**path, "default": "."}
    command = _of("string", "The command line.")
    cwd = _of("string", "The folder to run in. The default is /workspace.")
    timeout = _of("number", "Seconds before it is stopped.", exclusiveMinimum=0)
    process = {"process_id": _of("integer", "The id that start_process gave.", minimum=1)}
    port = {"port": _of("integer", "The port inside the sandbox.", minimum=1, maximum=65535)}
    wait = _of("number", "Seconds to wait, unless it ends sooner.", minimum=0, default=0.5)
    match name:
        case "execute_code":
            known = languages(policy)
            language = _of("string", "The code's language.", enum=known, default=known[0])
            code = _of("string", "The source code to run.")
            return _object({"code": code}, language=language, timeout=timeout)
        case "exec_command":
            stdin = _of("string", "Text for its standard input.")
            return _object({"command": command}, cwd=cwd, stdin=stdin, timeout=timeout)
        case "read_file":
            offset = _of("integer", "The first line to read, from 1.", minimum=1, default=1)
            limit = _of("integer", "How many lines to read.", minimum=1)
            return _object({"path": path}, offset=offset, limit=limit)
        case "write_file":
            return _object({"path": path, "content": _of("string", "The whole of the file.")})
        case "edit_file":
            old = _of("string", "The exact text to replace.")
            new = _of("string", "The text to put in its place.")
            return _object(
                {"path": path, "old_string": old, "new_string": new},
                replace_all=_switch("Replace every occurrence."),
            )
        case "list_files":
            return _object({}, path=folder, pattern=_of("string", "A glob, such as **/*.py."))
        case "search_files":
            return _object(
                {"pattern": _of("string", "A Python regular expression.")},
                path=folder,
                glob=_of("string", "Search only files that match, such as *.py.", default="*"),
                literal=_switch("Take the pattern as plain text."),
                ignore_case=_switch("Ignore letter case."),
            )
        case "start_process":
            return _object({"command": command}, cwd=cwd, wait=wait)
        case "read_process":
            return _object(process, wait=wait)
        case "write_process":
            text = _of("string", "The text to send. End a line with a line break.")
            close = _switch("Then close its input.")
            return _object({**process, "input": text}, close=close, wait=wait)
        case "stop_process":
            return _object(process)
        case "expose_port" | "close_port":
            return _object(port)
    return _object({})


def description(name: str, policy: ToolPolicy, facts: Facts) -> str:
    options = facts.options
    roots = f"Paths must be in {', '.join(('/workspace', *options.file_roots))}."
    written = f"At most {size(min(policy.max_write_bytes, options.max_file))} in one call."
    sandbox = f"{_limits(facts)} {_network(options)}"
    bounded = f"{_time(options, policy)} {sandbox} Output is cut to {policy.max_output} characters."
    match name:
        case "execute_code":
            state = (
                "Variables, imports and files last between calls."
                if facts.lasting
                else "Each call gets a fresh sandbox: no variable or file is kept."
            )
            return (
                f"Run code ({', '.join(languages(policy))}) in an isolated Linux sandbox, in"
                " /workspace. Returns what it prints, the value of its last expression and any"
                f" matplotlib charts. {state} {bounded}"
            )
        case "exec_command":
            return f"Run a command in the sandbox, to its end. {_commands(policy)} {bounded}"
        case "read_file":
            return (
                f"Read a text file, or view an image, in the sandbox. One call gives at most"
                f" {policy.max_read_lines} lines, {size(policy.max_read_bytes)} and"
                f" {policy.max_output} characters, and says where to continue. {roots}"
            )
        case "write_file":
            return f"Make or replace a text file in the sandbox, and its folders. {written} {roots}"
        case "edit_file":
            return (
                "Replace exact text in a file in the sandbox. It must occur once, unless"
                f" replace_all is set. {written} {roots}"
            )
        case "list_files":
            return f"List a folder of the sandbox, or the paths below it that match a glob. {roots}"
        case "search_files":
            return f"Find matching lines in the sandbox's text files, as path:line:text. {roots}"
        case "start_process":
            return (
                "Start a server or a long job in the background. Returns its id and first output."
                f" Up to {options.max_processes} run at once. {_commands(policy)} {sandbox}"
            )
        case "read_process":
            return "Get a background process's new output, and whether it has ended."
        case "write_process":
            return f"Send input to a background process, and get its new output. {written}"
        case "stop_process":
            return "Stop a background process and all that it started."
        case "list_processes":
            return "List the background processes and the exposed ports."
        case "expose_port":
            return (
                "Give the user a URL, on their own machine only, for a server in the sandbox. Code"
                f" in the sandbox uses localhost instead. Up to {processes.MOST_PORTS} ports."
            )
    return "Close a port that expose_port opened."


def _of(kind: str, description: str, **more: object) -> Schema:
    return {"type": kind, "description": description, **more}


def _switch(description: str) -> Schema:
    return _of("boolean", description, default=False)


def _object(required: dict[str, Schema], **optional: Schema) -> Schema:
    return {
        "type": "object",
        "properties": {**required, **optional},
        "required": list(required),
        "additionalProperties": False,
    }


def _time(options: Options, policy: ToolPolicy) -> str:
    usual, longest = timeout_for(options, policy), longest_timeout(options, policy)
    if usual is None:
        return "There is no timeout unless you give one."
    more = ", which is the longest" if usual == longest else f", or up to {longest:g} s if you ask"
    return f"The timeout is {usual:g} s{more}."


def _limits(facts: Facts) -> str:
    options = facts.options
    limits = {
        "memory": f"{size(options.memory)} of memory",
        "cpus": f"{options.cpus:g} CPU",
        "disk": f"{size(options.disk)} of disk",
        "pids": f"{options.pids} processes",
    }
    held = [text for name, text in limits.items() if name not in facts.unenforced]
    text = f"Limits: {', '.join(held)}." if held else ""
    if options.workspace:
        text += {
            "review": " /workspace is a copy of the user's folder; they review your changes.",
            "direct": " /workspace is the user's own folder: changes to it are real.",
            "readonly": " /workspace is the user's folder, and is read-only.",
        }[options.workspace_mode]
    return text


def _network(options: Options) -> str:
    if not options.allow:
        return "There is no network access, so packages cannot be downloaded."
    meanings = {
        "*": "the public internet",
        **{f"@{n}": f"{n} packages" for n in ("pip", "npm", "apt")},
    }
    text = f"Network access is limited to: {_some([meanings.get(r, r) for r in options.allow])}."
    if options.deny:
        text += f" Denied: {_some(options.deny)}."
    if hosts := sorted({credential.host for credential in options.credentials}):
        text += f" Credentials are added for you on requests to {_some(hosts)}."
    return text


def _commands(policy: ToolPolicy) -> str:
    if policy.allowed_commands is None:
        return "It runs in a new shell each time."
    return (
        "There is no shell, so no pipes, redirection, variables or wildcards. It must begin with"
        f" one of: {_some(policy.allowed_commands)}."
    )


def _some(names: Sequence[str]) -> str:
    rest = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + rest
