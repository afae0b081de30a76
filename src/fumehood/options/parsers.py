"""The parsers of the options that need no module of their own. It loads only when one is set."""

import builtins
import keyword
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from fumehood.errors import ConfigError
from fumehood.options import values
from fumehood.options.model import KIB
from fumehood.options.values import quoted

# In the kernel's order.
CAPABILITIES = """
    CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP LINUX_IMMUTABLE
    NET_BIND_SERVICE NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_MODULE SYS_RAWIO
    SYS_CHROOT SYS_PTRACE SYS_PACCT SYS_ADMIN SYS_BOOT SYS_NICE SYS_RESOURCE SYS_TIME
    SYS_TTY_CONFIG MKNOD LEASE AUDIT_WRITE AUDIT_CONTROL SETFCAP MAC_OVERRIDE MAC_ADMIN SYSLOG
    WAKE_ALARM BLOCK_SUSPEND AUDIT_READ PERFMON BPF CHECKPOINT_RESTORE
"""

NPM = "npm:"
MAX_PACKAGES = 256

_LONGEST_REQUIREMENT = 1024
_PIP = r"[A-Za-z0-9][\w.-]*\s*(\[[\w.,\s-]*\])?\s*([<>=!~(;@].*)?|(git\+)?https?://\S+"
_NPM = r"npm:(@\w[\w.-]*/)?\w[\w.-]*(@.+)?"
# A comma or a space before a name. Not those in `a[b,c]` or `a>=1, <2`.
_BETWEEN = r"(?:\s*,\s*(?=\w)|(?<=[\w\]*])\s+(?=[A-Za-z]))(?![^\[]*\])"

_MOST_FUNCTIONS = 256
# JavaScript's own words, and globals that the interpreters cannot do without.
_TAKEN = """
    arguments case catch clearInterval clearTimeout console const debugger default delete display
    do enum export exports extends false function globalThis instanceof let module new null process
    queueMicrotask require setImmediate setInterval setTimeout static switch then this throw true
    typeof undefined var void
"""

_MOST_HOOKS = 32
_LONGEST_TENANT = 256

SNAPSHOT_ID = re.compile(r"snap-[0-9a-f]{24}")

_snapshot_word = values.word(
    r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}",
    "up to 63 letters, digits, dots, dashes and underscores, starting with a letter or digit",
)

EFFECTS = {name.lower(): name for name in ("NoSchedule", "PreferNoSchedule", "NoExecute")}

object_name = values.word(
    r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", "the name of a Kubernetes object", lower=True
)
namespace = values.word(
    r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", "up to 63 letters, digits and hyphens", lower=True
)


def environment(value: object) -> dict[str, str]:
    import json

    found = values.pairs(value)
    # The kernel refuses to start a program past 128 KiB in one variable. All of them go in each
    # command's request, which is one frame of 256 KiB.
    sizes = [len(f"{name}={text}".encode()) for name, text in found.items()]
    if len(json.dumps(found)) > 192 * KIB or max(sizes, default=0) >= 128 * KIB:
        raise ValueError(
            "must be under 128k a variable, and 192k in all as JSON; send large data as a file"
        )
    return found


def _module(value: object) -> str:
    if not isinstance(value, str) or not all(part.isidentifier() for part in value.split(".")):
        raise ValueError(
            f"must list modules as they are imported, such as sklearn, not {values.quoted(value)}"
        )
    return value


def _capability(value: object) -> str:
    name = str(value).upper().removeprefix("CAP_")
    if name not in CAPABILITIES.split():
        remedy = values.suggestion(name, CAPABILITIES.split()) or "name each one, such as CHOWN"
        raise ValueError(f"must list Linux capabilities, not {values.quoted(value)}; {remedy}")
    return name


def user(value: object) -> str:
    parse = values.word(r"\w[\w.-]*(:\w[\w.-]*)?", "a name or a number, with :GROUP if wanted")
    return parse(str(value) if type(value) is int else value)


modules = values.names(_module)
capabilities = values.names(_capability)


def parse_packages(value: object) -> tuple[str, ...]:
    found: list[str] = []
    for item in [value] if isinstance(value, str) else values.items(value):
        if not isinstance(item, str) or len(item) > _LONGEST_REQUIREMENT * 8:
            raise ValueError(f"must list requirements as text, not {values.quoted(item)}")
        for line in filter(None, map(str.strip, item.lstrip("\ufeff").splitlines())):
            is_whole = ";" in line or "://" in line  # Markers and URLs have words of their own.
            found += map(_requirement, [line] if is_whole else re.split(_BETWEEN, line))
        if len(found) > MAX_PACKAGES:  # At once, since a long item is costly to split.
            raise ValueError(f"must have at most {MAX_PACKAGES} entries; build an image for more")
    return tuple(dict.fromkeys(found))


def _requirement(text: str) -> str:
    if text.lower().startswith(NPM):
        text = NPM + text[len(NPM) :].strip()
    if re.search(r"://(?!git@)[^/\s]*@", text):
        raise ValueError("cannot have a login in a URL; give it in `credentials`")
    is_plain = text.isprintable() and len(text) <= _LONGEST_REQUIREMENT
    if not is_plain or not re.fullmatch(f"{_PIP}|{_NPM}", text, re.ASCII):
        raise ValueError(
            "must list requirements such as pandas, 'numpy>=2' or npm:lodash, "
            f"not {values.quoted(text)}"
        )
    return text


def host_functions(value: object) -> dict[str, Callable[..., Any]]:
    """A mapping of names to functions, or a list of functions that have names."""
    if isinstance(value, list | tuple) and all(map(callable, value)):
        named = {getattr(function, "__name__", ""): function for function in value}
        value = named if len(named) == len(value) else value
    if not isinstance(value, Mapping):
        raise ConfigError("functions must map names to functions, as in {'search': search}")
    if len(value) > _MOST_FUNCTIONS:
        raise ConfigError(f"functions has {len(value)} entries; give at most {_MOST_FUNCTIONS}")
    for name, function in value.items():
        if not isinstance(name, str) or not re.fullmatch(r"[a-z][A-Za-z0-9_]{0,63}", name):
            raise ConfigError(
                f"functions cannot have the name {quoted(name)}; start with a lower-case letter,"
                " and use up to 64 letters, digits and underscores"
            )
        if keyword.iskeyword(name) or hasattr(builtins, name) or name in _TAKEN.split():
            raise ConfigError(
                f"functions cannot have the name {name!r}, which Python or JavaScript needs;"
                f" choose another, such as 'host_{name}'"
            )
        if not callable(function):
            raise ConfigError(
                f"functions[{name!r}] must be a function, not {type(function).__name__}"
            )
    return dict(value)


def audit(value: object) -> str:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path.strip() or not path.isprintable():
        raise ValueError(
            f"must be the path of a file, such as audit.jsonl, not {values.quoted(value)}"
        )
    return os.path.abspath(os.path.expanduser(path))


def tenant(value: object) -> str:
    # Accounts are often numbered, or named by a UUID.
    is_id = type(value) is int or type(value).__name__ == "UUID"
    name = str(value) if is_id else value
    if not isinstance(name, str) or not 0 < len(name) <= _LONGEST_TENANT or not name.isprintable():
        raise ValueError(
            f"must be a name of 1 to {_LONGEST_TENANT} printable characters, not"
            f" {values.quoted(value)}"
        )
    return name


def hooks(value: object) -> tuple[Callable[..., object], ...]:
    if isinstance(value, str):
        value = value.replace(",", " ").split()
    found = [value] if callable(value) else values.items(value)
    if len(found) > _MOST_HOOKS:
        raise ValueError(f"must have at most {_MOST_HOOKS} entries")
    return tuple(map(_hook, found))


def hook_functions(value: object) -> tuple[Callable[..., object], ...]:
    """For a keyword, which may come from far away, and so may not name a module to import."""
    found: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
    if len(found) > _MOST_HOOKS or not all(map(callable, found)):
        raise ConfigError(
            f"hooks must be a list of up to {_MOST_HOOKS} functions that each take an event, such"
            " as [events.append]"
        )
    return tuple(found)


def _hook(value: object) -> Callable[..., object]:
    found = value
    if isinstance(value, str) and ":" in value:
        import pkgutil

        try:
            found = pkgutil.resolve_name(value)
        except Exception as error:
            raise ValueError(
                f"cannot load {values.quoted(value)} ({values.quoted(error)}); install its module,"
                " or set PYTHONPATH"
            ) from None
    if not callable(found):
        raise ValueError(f"must name functions as MODULE:FUNCTION, not {values.quoted(value)}")
    return found


def snapshot_reference(value: object) -> str:
    """A name or an id, from either or from a `Snapshot`."""
    return _snapshot_word(getattr(value, "id", value))


def snapshot_name(value: object) -> str:
    if SNAPSHOT_ID.fullmatch(found := _snapshot_word(value)):
        raise ValueError(f"must not look like an id, as {values.quoted(value)} does")
    return found


def _toleration(value: object) -> str:
    """As `kubectl taint` spells the taint: KEY, then =VALUE and :EFFECT if wanted."""
    text = value.strip() if isinstance(value, str) else ""
    found = re.fullmatch(r"([\w./-]{1,317}(?:=[\w.-]{0,63})?)(?::(\w+))?", text, re.ASCII)
    if not found or (found[2] and found[2].lower() not in EFFECTS):
        raise ValueError(
            f"must list taints such as pool=sandboxes:NoSchedule, not {values.quoted(value)}"
        )
    return f"{found[1]}:{EFFECTS[found[2].lower()]}" if found[2] else found[1]


tolerations = values.names(_toleration)
pull_secrets = values.names(object_name)
