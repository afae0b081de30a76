"""What the sandbox's git gets of the user's own config: all that decides answers and bytes.

Logins, URLs, signing and programs of the host's stay out. Filters and drivers run only inside.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from fumehood.workspace import gitfiles
from fumehood.workspace.folder import is_within, read_start
from fumehood.workspace.host_git import GitFailed, git
from fumehood.workspace.withheld import without_logins

_CARRIED = re.compile(
    r"""user\.(name|email)
    |core\.(autocrlf|eol|safecrlf|checkroundtripencoding|whitespace|quotepath|abbrev|commentchar)
    |(i18n|status|log|grep|apply|rebase|rerere|blame)\.\w+
    |filter\..+\.(clean|smudge|process|required)
    |merge\.(conflictstyle|ff|renames|renormalize|log|.+\.(driver|name|recursive))
    |diff\.(algorithm|renames|noprefix|mnemonicprefix|context|submodule|ignoresubmodules)
    |diff\..+\.(xfuncname|binary|textconv|wordregex)
    |init\.defaultbranch|pull\.(rebase|ff)|push\.(default|autosetupremote)|commit\.cleanup
    |branch\.(autosetupmerge|autosetuprebase|sort)|tag\.sort|submodule\.recurse|alias\.[\w-]+""",
    re.VERBOSE,
)
_HARMLESS = ("user.", "core.")
_FILES = {"core.excludesfile": "ignore", "core.attributesfile": "attributes"}
_VARIABLES = "HOME XDG_CONFIG_HOME GIT_CONFIG_GLOBAL GIT_CONFIG_SYSTEM GIT_CONFIG_NOSYSTEM"
_MOST_BYTES = 1 << 20

# Without a name, git refuses to commit.
_DEFAULTS = {"user.name": "fumehood sandbox", "user.email": "sandbox@fumehood.invalid"}


def of(root: str, git_dir: str | None) -> dict[str, bytes]:
    """The files of ~/.config/git in the sandbox, by name."""
    folder = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    paths = {name: f"{folder}/git/{name}" for name in _FILES.values()}
    carried: list[tuple[str, str | None]] = [*_DEFAULTS.items()]
    common = os.path.realpath(gitfiles.common_folder(git_dir)) if git_dir else root
    for scope, origin, key, value in _listed(git_dir):
        # Code may have made the repository, and had it include a file of the host's.
        is_users = scope in ("system", "global")
        is_own = is_within(os.path.realpath(origin), common)
        if not (is_users or is_own or key.startswith(_HARMLESS)):
            continue
        if _CARRIED.fullmatch(key) and not (key.startswith("alias.") and "!" in (value or "")):
            carried.append((key, value))
        elif key in _FILES and is_users and _is_outside(origin, root):
            paths[_FILES[key]] = value or os.devnull
    found = {"config": without_logins(as_config(carried))}
    for name, path in paths.items():
        path = os.path.join(root, os.path.expanduser(path))
        is_safe = _is_outside(path, root)
        found[name] = read_start(os.path.realpath(path), _MOST_BYTES) + b"\n" if is_safe else b""
    return found


def as_config(settings: Iterable[tuple[str, str | None]]) -> bytes:
    text = ""
    for key, value in settings:
        section, _, rest = key.partition(".")
        subsection, _, name = rest.rpartition(".")
        text += f"[{section} {_quoted(subsection)}]" if subsection else f"[{section}]"
        text += f"\n\t{name}\n" if value is None else f"\n\t{name} = {_quoted(value)}\n"
    return os.fsencode(text)


def parsed(config: bytes) -> list[tuple[str, str]]:
    """The settings in a hostile config file, and none that it includes."""
    listed = git(None, "config", "--file=-", "--no-includes", "--list", "-z", stdin=config)
    rows = (row.partition("\n") for row in os.fsdecode(listed).split("\0")[:-1])
    return [(key, value) for key, _, value in rows]


def _listed(git_dir: str | None) -> Iterator[tuple[str, str, str, str | None]]:
    variables = {name: os.environ[name] for name in _VARIABLES.split() if name in os.environ}
    with suppress(GitFailed):
        words = ("config", "--list", "-z", "--show-scope", "--show-origin")
        fields = os.fsdecode(git(git_dir, *words, config=variables)).split("\0")
        for scope, origin, row in zip(fields[::3], fields[1::3], fields[2::3], strict=False):
            key, has_value, value = row.partition("\n")
            yield scope, origin.removeprefix("file:"), key, value if has_value else None


def _is_outside(path: str, root: str) -> bool:
    """A repository of dotfiles may be the workspace, and nothing there may choose a host path."""
    return os.path.isabs(path) and not any(True for _ in gitfiles.reached(root, path))


def _quoted(text: str) -> str:
    return '"' + re.sub(r'["\\]', r"\\\g<0>", text).replace("\n", r"\n") + '"'
