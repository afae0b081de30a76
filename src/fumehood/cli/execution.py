"""What `run` and `exec` share: send files, pass the streams through, and report the end.

The code wrote the error that is read here, so no hint repeats a word of it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import itertools
import os
import select
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import click

from fumehood.backends.head_start import give_head_start
from fumehood.cli.flags import keywords_from, name_flag
from fumehood.cli.networking import Networking, input_turn, output_turn, publish_flag
from fumehood.cli.terminal import Output, is_foreground, say, write_all
from fumehood.errors import ConfigError, FumehoodError
from fumehood.options import Options, resolve
from fumehood.options.table import OPTIONS
from fumehood.options.values import format_size

if TYPE_CHECKING:
    from fumehood import Display, Piece, Process, Result, Sandbox, Script
    from fumehood.cli.review import Ending


_CHUNK = 256 << 10
_KILL_SECONDS = 10.0

_MOST_NAMED = 5

file_flag = click.option(
    "-f",
    "--file",
    "files",
    multiple=True,
    metavar="PATH[:NAME]",
    help="Copy a file into the working folder, as NAME if given.",
)
_apply_flag = click.option(
    "--apply", is_flag=True, help="Write the workspace's changes back, except the risky ones."
)
_patch_flag = click.option("--patch", metavar="FILE", help="Write the workspace's changes here.")
_copy_out_flag = click.option(
    "--copy-out",
    multiple=True,
    metavar="FOLDER",
    help="Take the changes in a folder that a tool remakes, such as node_modules, too.",
)

_EXTENSIONS = {
    "image/png": "png",
    "image/jpeg": "jpg",
    "image/gif": "gif",
    "image/webp": "webp",
    "image/svg+xml": "svg",
}

_TAIL = 1024
_NOT_FOUND = 127
_NO_FILE = ("FileNotFoundError: ", "can't open file", "ENOENT: no such file")


def session_flags(callback: Callable[..., Any]) -> Callable[..., Any]:
    """Those of `run`, `exec` and `shell`."""
    for flag in reversed((name_flag, _apply_flag, _patch_flag, _copy_out_flag, publish_flag)):
        callback = flag(callback)
    return callback


def prepare(flags: Mapping[str, Any]) -> Options:
    """Resolve the options. Call it before importing the core, which then loads at no cost."""
    options = resolve(keywords_from(flags))
    if flags["name"] is not None:
        return options
    # This process makes one sandbox, so a spare would never be used.
    options = dataclasses.replace(options, spares=0)
    if flags.get("ask") and "timeout" not in options.asked:
        options = dataclasses.replace(options, timeout=None)  # The user needs time to think.
    give_head_start(options)
    return options


def execute(
    command: Script | list[str],
    options: Options,
    flags: Mapping[str, Any],
    *,
    files: Iterable[str],
    as_json: bool,
    images: str | None = None,
) -> int:
    """Run `command` in a sandbox, and return the exit code for the user's shell.

    With `images`, a script runs as a cell, and the images that it shows are saved in that folder.
    """
    contents = read_files(files, options.max_file)
    ending = workspace_ending(options, flags)
    report: dict[str, Any] = {}
    if images is not None:
        assert not isinstance(command, list)
        if flags["ask"]:
            raise click.UsageError("--ask does not work with --save-images; use --allow.")
        check_cell(command, images)
    networking = Networking(options, flags)
    with sandbox_for(options, flags["name"]) as box:
        with ending.collecting(box) if ending else contextlib.nullcontext():
            send_files(box, contents)
            with networking.serving(box):
                if images is None or isinstance(command, list):
                    result = pass_through(box, command, quiet=as_json)
                else:
                    result, report["images"] = run_cell(box, command, images, quiet=as_json)
        if not box.name:
            box.close()
        networking.conclude(box, result, report)
        # Output that was passed through is whole, whatever the result kept of it.
        if result.limit and (as_json or result.limit != "max_output"):
            say(limit_line(result.limit, box))
        elif not as_json:
            is_bare = not (contents or box.name)
            if hint := hint_for(command, result, options, bare=is_bare, shows=bool(images)):
                say(hint)
        try:
            if ending:
                ending.conclude(result, report, may_ask=not as_json)
        finally:
            if as_json:
                _print_json(result, report)
    return result.exit_code


@contextlib.contextmanager
def sandbox_for(options: Options, name: str | None) -> Iterator[Sandbox]:
    """A running sandbox. Afterwards a fresh one is removed, and a named one left as it is."""
    from fumehood import Sandbox
    from fumehood.client.handle import Handle

    if name is None:
        # Not `with box`: after an error, the changes are kept and reported by `Ending`.
        with contextlib.closing(Handle(options).as_a(Sandbox)) as box:
            yield box.start()
    else:
        from fumehood.cli.naming import opened

        with opened(name, options) as box:
            yield box


@contextlib.contextmanager
def owning(process: Process) -> Iterator[Process]:
    """Kill it if we are cut short: in a named sandbox, it would run on."""
    try:
        yield process
    except BaseException:
        import asyncio

        from fumehood.client.background import call

        with contextlib.suppress(FumehoodError, OSError):
            call(asyncio.wait_for(process._async.kill(), _KILL_SECONDS))
        raise


def pass_through(
    box: Sandbox,
    command: Script | list[str],
    *,
    env: Mapping[str, str] | None = None,
    quiet: bool = False,
) -> Result:
    with owning(box.spawn(command, env=env, timeout=box.options.timeout)) as process:
        threading.Thread(target=feed_input, args=(process,), daemon=True).start()
        if not quiet:
            _pass_output(process)
        return process.wait()


def workspace_ending(options: Options, flags: Mapping[str, Any]) -> Ending | None:
    """A named sandbox's stored workspace is reviewed only if a flag asks for that."""
    is_review = options.workspace and options.workspace_mode == "review"
    writes = flags["apply"] or flags["patch"] is not None or flags["copy_out"]
    if writes and not is_review and flags["name"] is None:
        raise click.UsageError(
            "--apply, --patch and --copy-out need --workspace, in the mode review."
        )
    if not (options.workspace or writes):
        return None
    from fumehood.cli.review import Ending

    return Ending(apply=flags["apply"], patch=flags["patch"], copy_out=flags["copy_out"])


def send_files(box: Sandbox, contents: dict[str, bytes]) -> None:
    from fumehood.client.background import call
    from fumehood.client.commands import prepare_files
    from fumehood.client.handle import Handle

    try:
        call(Handle.of(box).send_files(prepare_files(contents, box.options.max_file)))
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EFBIG)
        remedy = "raise the limit with --disk" if is_full else "rename it: --file PATH:NAME"
        raise ConfigError(
            f"cannot write {error.filename!r} in the sandbox: {error.strerror}; {remedy}"
        ) from error


def read_limited(source: str | int, most: int, remedy: str) -> bytes:
    """All of a file or descriptor, unless that is over `most` bytes."""
    name = repr(source) if isinstance(source, str) else "standard input"
    data = bytearray()
    try:
        with open(source, "rb", closefd=isinstance(source, str)) as file:
            too_large = os.fstat(file.fileno()).st_size > most
            while not too_large and (chunk := file.read(_CHUNK)):
                data += chunk
                too_large = len(data) > most
    except IsADirectoryError:
        raise ConfigError(f"{name} is a folder; name a file in it, or use --workspace") from None
    except OSError as error:
        raise ConfigError(f"cannot read {name}: {error.strerror}; check the path") from None
    if too_large:
        raise ConfigError(f"{name} is over {format_size(most)}; {remedy}")
    return bytes(data)


def read_files(entries: Iterable[str], max_file: int) -> dict[str, bytes]:
    contents: dict[str, bytes] = {}
    for entry in dict.fromkeys(entries):
        path, _, name = entry.rpartition(":")
        if not (path and name) or os.path.exists(entry):
            path, name = entry, name_inside(entry)
        if name in contents:
            raise ConfigError(f"two files would be called {name!r}; rename one: --file PATH:NAME")
        contents[name] = read_limited(path, max_file, "raise the limit with --max-file")
    return contents


def name_inside(path: str) -> str:
    name = os.path.normpath(path).replace(os.sep, "/")
    return os.path.basename(path) if os.path.isabs(path) or name.startswith("../") else name


def feed_input(process: Process) -> None:
    from asyncio import CancelledError

    # The code may end, or stop reading, at any time. The main thread reports what matters.
    with contextlib.suppress(FumehoodError, OSError, CancelledError):
        try:
            while data := _read_input(process):
                process.write(data)
        finally:
            process.close_stdin()


def _read_input(process: Process) -> bytes:
    # Reading the terminal from a background job would stop the whole process, deadline and all.
    with contextlib.suppress(OSError, AttributeError):
        # What is typed after the code's end is for us, or for the shell.
        while is_foreground() and process.running:
            if select.select([0], [], [], 0.05)[0]:
                with input_turn:  # A question may have taken the line meanwhile.
                    if is_foreground() and process.running and select.select([0], [], [], 0)[0]:
                        return os.read(0, _CHUNK)
        return b""
    while True:
        try:
            return os.read(0, _CHUNK)
        except BlockingIOError:
            select.select([0], [], [])


def _pass_output(process: Process) -> None:
    outputs = {"stdout": Output(1), "stderr": Output(2)}
    try:
        for piece in process.stream():
            with output_turn:
                outputs[piece.stream].write(piece.data)
    finally:
        for output in outputs.values():
            output.finish()


def _print_json(result: Result, more: Mapping[str, object]) -> None:
    import base64
    import json

    report: dict[str, object] = {"ok": result.ok, **more}
    for field in dataclasses.fields(result):
        value = getattr(result, field.name)
        if not field.name.endswith("_bytes"):
            report[field.name] = value
            continue
        stream = field.name.removesuffix("_bytes")
        report[stream] = text = value.decode(errors="replace")
        if text.encode() != value:
            report[f"{stream}_base64"] = base64.b64encode(value).decode()
    write_all(1, json.dumps(report, default=dataclasses.asdict).encode() + b"\n")


def limit_line(limit: str, box: Sandbox) -> str:
    if limit == "host_disk":
        return "the code was stopped, since the host's disk is nearly full; make room there"
    value, flag = getattr(box.options, limit), OPTIONS[limit].flag
    if limit == "timeout":
        return f"timed out after {value:g}s; raise the limit with {flag}, or use {flag} none"
    remedy = f"raise it with {flag}"
    if box.name:
        remedy = f"raise it with: fumehood update {box.name} {flag} {OPTIONS[limit].metavar}"
    if limit == "lifetime":
        span = f" of {value:g}s" if value else ""
        remedy = "its files are kept, and the next use starts it again" if box.name else remedy
        return f"the sandbox's lifetime{span} was over; {remedy}"
    shown = format_size(value) if OPTIONS[limit].is_size else value
    return f"the code hit the {limit} limit of {shown}; {remedy}"


def say_withheld(box: Sandbox) -> None:
    if paths := [item.path for item in box.withheld]:
        more = f" and {len(paths) - _MOST_NAMED} more" * (len(paths) > _MOST_NAMED)
        say(f"withheld {', '.join(paths[:_MOST_NAMED])}{more}; --withhold '!PATH' lets one in")


def check_cell(script: Script, folder: str) -> None:
    """Refuse now what would otherwise fail once the code has run."""
    if script.args:
        raise ConfigError(
            "--save-images runs the code as a cell, which takes no arguments; use --env"
        )
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise ConfigError(
            f"cannot make the folder {folder!r}: {error.strerror}; give --save-images another"
        ) from None
    if not os.access(folder, os.W_OK | os.X_OK):
        raise ConfigError(f"cannot write in {folder!r}; give --save-images another folder")


def run_cell(box: Sandbox, script: Script, folder: str, *, quiet: bool) -> tuple[Result, list[str]]:
    """The result, without its displays, and the paths of the images."""
    outputs = {"stdout": Output(1), "stderr": Output(2)}

    def show(piece: Piece) -> None:
        outputs[piece.stream].write(piece.data)

    try:
        result = box.run(script.code, language=script.language, on_output=None if quiet else show)
        if result.error and not quiet:
            outputs["stderr"].write((result.error.traceback or f"{result.error}\n").encode())
    finally:
        for output in outputs.values():
            output.finish()
    paths = []
    for display in result.displays:
        if display.mime in _EXTENSIONS:
            paths.append(_save(display, folder))
            if not quiet:
                say(f"saved {paths[-1]}")
    return dataclasses.replace(result, displays=[]), paths


def _save(display: Display, folder: str) -> str:
    """Under a name of our own that is not taken: nothing is overwritten, and no link followed."""
    data = display.data.encode() if isinstance(display.data, str) else display.data
    numbers = itertools.count(1)
    while True:
        path = os.path.join(folder, f"image-{next(numbers)}.{_EXTENSIONS[display.mime]}")
        try:
            with open(path, "xb") as file:
                file.write(data)
        except FileExistsError:
            continue
        except OSError as error:
            raise ConfigError(
                f"cannot write {path!r}: {error.strerror}; give --save-images another folder"
            ) from None
        return path


def hint_for(
    command: Script | list[str], result: Result, options: Options, *, bare: bool, shows: bool
) -> str | None:
    """`bare`: the sandbox is fresh and was sent no file. `shows`: its charts were saved."""
    bare = bare and not (options.workspace or options.mounts or options.snapshot)
    if result.ok:
        if not shows and _shows_a_chart(command):
            return "a sandbox has no screen; to keep the charts, add --save-images FOLDER"
        return None
    said = result.error.traceback if result.error else result.stderr[-_TAIL:]
    if isinstance(command, list) and result.exit_code == _NOT_FOUND and " " in command[0]:
        return "exec uses no shell; give each word apart, or use: fumehood exec -- sh -c 'COMMAND'"
    if "ModuleNotFoundError: " in said and bare:
        return "to install a module, add --package NAME; for one of your own, add --workspace ."
    if bare and any(words in said for words in _NO_FILE):
        return "the sandbox has none of your files; add --file PATH, or --workspace . for all"
    return None


def _shows_a_chart(command: Script | list[str]) -> bool:
    if isinstance(command, list):
        return False
    code = command.code if isinstance(command.code, str) else command.code.decode("latin-1")
    return "matplotlib" in code and "plt.show()" in code
