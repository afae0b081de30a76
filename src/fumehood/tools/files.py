"""The tools for files."""

import errno
import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fumehood import ConfigError, Display, FileEntry, PolicyDenied
from fumehood.options.values import quoted
from fumehood.supervisor.interpreters import SIGNATURES
from fumehood.tools.reply import (
    IMAGE_TYPES,
    MAX_IMAGE,
    Forbidden,
    Refusal,
    Reply,
    image_fault,
    printable,
)
from fumehood.tools.running import ToolContext, size

_CHUNK = 1 << 20
_MAX_EDITED = 16 << 20
_MOST_ENTRIES = 1000
_MOST_MATCHES = 200
_ROOM_FOR_NOTES = 150


async def read_file(
    context: ToolContext, path: str, offset: int, limit: int | None = None
) -> Reply:
    policy, files = context.policy, context.box.files
    step = min(_CHUNK, context.box.options.max_file)
    async with _explained(context, path):
        data = await files.read(path, size=min(step, 64 << 10))
        if not data:
            return Reply(notes=["The file is empty."])
        for mime in IMAGE_TYPES:
            if re.match(SIGNATURES[mime], data):
                return await _picture(context, path, mime)
        if b"\0" in data[:8192]:
            raise Refusal(f"{quoted(path)} is binary, or not UTF-8. Examine it with code.")
        position, line = len(data), 1
        while (breaks := data.count(b"\n")) < offset - line:
            line += breaks
            if position >= context.box.options.max_file:
                raise OSError(errno.EFBIG, "")
            if not (more := await files.read(path, offset=position, size=step)):
                raise _past_the_end(offset, line - data.endswith(b"\n"))
            data, position = more, position + len(more)
        data = data.split(b"\n", offset - line)[-1]
        # A character takes up to four bytes, and one byte more shows whether the file goes on.
        most = min(policy.max_read_bytes, 4 * policy.max_output)
        while len(data) <= most and (
            more := await files.read(path, offset=position, size=min(step, most + 1 - len(data)))
        ):
            data, position = data + more, position + len(more)
    if not data:
        raise _past_the_end(offset, offset - 1)
    count = min(limit or policy.max_read_lines, policy.max_read_lines)
    room = max(policy.max_output - _ROOM_FOR_NOTES, policy.max_output // 10)
    return _page(data, offset, most_lines=count, most_bytes=most, room=room)


async def write_file(context: ToolContext, path: str, content: str) -> Reply:
    async with context.turn, _explained(context, path):
        await context.box.files.write(path, data := content.encode())
    return Reply(f"Wrote {len(data):,} bytes to {path}.")


async def edit_file(
    context: ToolContext, path: str, old_string: str, new_string: str, replace_all: bool
) -> Reply:
    if not old_string:
        raise Refusal("'old_string' is empty. Give the text to replace, or write the whole file.")
    # As bytes, so that the rest of the file stays exactly as it was.
    old, new = old_string.encode(), new_string.encode()
    # Models send several edits of one file at once, and none may undo another.
    async with context.turn, _explained(context, path):
        data = await context.box.files.read(path, size=_MAX_EDITED + 1)
        if len(data) > _MAX_EDITED:
            raise Refusal(f"{quoted(path)} is over {size(_MAX_EDITED)}. Change it with code.")
        if b"\r" not in old + new and 0 < data.count(b"\r\n") == data.count(b"\n"):
            old, new = old.replace(b"\n", b"\r\n"), new.replace(b"\n", b"\r\n")
        if not (count := data.count(old)):
            raise Refusal(
                f"'old_string' was not found in {quoted(path)}. Read the file, and copy the text"
                " exactly, with its white space."
            )
        if count > 1 and not replace_all:
            raise Refusal(
                f"'old_string' occurs {count} times in {quoted(path)}. Include more of the text"
                " around it, or set replace_all."
            )
        check_written(count * len(new), context.policy.max_write_bytes, "the new text")
        await context.box.files.write(path, data.replace(old, new))
    return Reply(f"Replaced {count} {'occurrence' if count == 1 else 'occurrences'} in {path}.")


async def list_files(context: ToolContext, path: str, pattern: str | None = None) -> Reply:
    files, path = context.box.files, path or "."
    async with _explained(context, os.path.join(path, pattern) if pattern else path):
        if pattern:
            seconds = context.timeout()
            paths = await files.glob(pattern, path, limit=_MOST_ENTRIES, timeout=seconds)
            rows, more = list(paths), paths.truncated
        else:
            entries = await files.list(path, limit=_MOST_ENTRIES)
            rows, more = [_entry(entry) for entry in entries], entries.truncated
    return _listed(rows, more, "No files.")


async def search_files(
    context: ToolContext, pattern: str, path: str, glob: str, literal: bool, ignore_case: bool
) -> Reply:
    most = min(_MOST_MATCHES, context.policy.max_read_lines)
    async with _explained(context, path):
        matches = await context.box.files.grep(
            pattern,
            path or ".",
            glob=glob or "*",
            literal=literal,
            ignore_case=ignore_case,
            limit=most,
            timeout=context.timeout(),
        )
    rows, room = [], context.policy.max_read_bytes
    for match in matches:
        text = match.text.encode(errors="replace")
        if room > 0:
            rows.append(f"{match.path}:{match.line}:{text[:room].decode(errors='ignore')}")
        room -= len(text)
    return _listed(rows, matches.truncated or room < 0, "No matches.")


def check_written(count: int, most: int, called: str) -> None:
    if count > most:
        raise Forbidden(
            "max_write_bytes",
            f"{called} is {count:,} bytes, over the limit of {most:,}. Send less.",
        )


@asynccontextmanager
async def _explained(context: ToolContext, path: str) -> AsyncIterator[None]:
    """Put what the model can mend in words of our own, which hold no path but the one it gave."""
    options, name = context.box.options, quoted(path)
    if path.partition("/")[0] == "~":  # It would make a folder that is perilous to remove.
        raise Refusal(f"{name}: file tools do not expand '~'. Give a path in /workspace.")
    try:
        yield
    except PolicyDenied as error:
        if "`file_roots`" not in str(error):
            raise
        roots = ", ".join(("/workspace", *options.file_roots))
        raise Refusal(f"{name} leads outside {roots}, where file tools are not allowed.") from error
    except ConfigError as error:
        if not path:
            raise Refusal("'path' is empty. Give the path of a file.") from error
        if not str(error).startswith("bad pattern"):
            raise
        problem = str(error).rpartition(";")[0]
        raise Refusal(f"{problem}. Correct the regular expression, or set literal.") from error
    except TimeoutError as error:
        raise Refusal("the search hit the timeout. Simplify or narrow it.") from error
    except OSError as error:
        if error.errno in (None, errno.EIO):
            raise
        problem = {
            errno.EFBIG: f"Over the limit of {size(options.max_file)} for one file",
            errno.ENOSPC: f"The disk limit of {size(options.disk)} is reached. Remove files",
            errno.ENXIO: "Not a regular file or a folder",
        }.get(error.errno) or os.strerror(error.errno)
        raise Refusal(f"{name}: {problem}.") from error


async def _picture(context: ToolContext, path: str, mime: str) -> Reply:
    most = min(context.policy.max_read_bytes, MAX_IMAGE)
    data = await context.box.files.read(path, size=most + 1)
    if len(data) > most:
        raise Refusal(f"the image is over the limit of {size(most)}. Make a smaller copy.")
    if fault := image_fault(mime, data):
        raise Refusal(f"the image cannot be shown: {fault}.")
    return Reply(
        notes=[f"An image of {len(data):,} bytes."], images=[Display(mime, data, {mime: data})]
    )


def _page(data: bytes, first: int, *, most_lines: int, most_bytes: int, room: int) -> Reply:
    """Whole lines, so that the model can go on from where they stop and miss nothing."""
    shown: list[str] = []
    used = 0
    for found in re.finditer(rb"[^\n]*\n|[^\n]+", data):
        text = printable(found[0].decode(errors="replace"))
        if len(shown) == most_lines or found.end() > most_bytes or len(text) > room:
            break
        shown.append(text)
        used, room = found.end(), room - len(text)
    if not shown:
        start = printable(data[:most_bytes].decode(errors="replace"))[:room]
        return Reply(start, [f"Line {first} was cut: too long. The next is offset={first + 1}."])
    last = first + len(shown) - 1
    notes = [f"Lines {first}-{last}; the rest was cut. Continue with offset={last + 1}."]
    return Reply("".join(shown), notes if used < len(data) else [])


def _past_the_end(offset: int, count: int) -> Refusal:
    return Refusal(f"offset {offset} is past the end: the file has {count} lines.")


def _entry(entry: FileEntry) -> str:
    if entry.kind == "link":
        return f"{entry.name} -> {entry.target}"
    return f"{entry.name}/" if entry.is_dir else f"{entry.name} ({entry.size:,} bytes)"


def _listed(rows: list[str], more: bool, nothing: str) -> Reply:
    if not rows:
        return Reply(notes=[nothing])
    text = "\n".join(row.replace("\n", "\\n") for row in rows)
    return Reply(text, [f"Stopped after {len(rows)}. Narrow the path or pattern."] if more else [])
