"""Puts the steps of an E2B template as commands, for a sandbox with sudo."""

import posixpath
import re
import shlex
from typing import Any, NamedTuple

from fumehood.errors import ConfigError
from fumehood.options.values import quoted
from fumehood.server import bodies
from fumehood.server.e2b.access import as_user

_MOST_STEPS = 1000
_LONGEST_SCRIPT = 64 << 10
_WORDS = {"RUN": (1, 2), "COPY": (2, 3, 4), "WORKDIR": (1,), "USER": (1,), "ENV": range(2, 2000, 2)}

_FOLDERS = """\
set -e
owner=$1
[[ $owner = *:* ]] || owner=$owner:$(id -g -- "$owner" || echo "$owner")
folder() { [ -d "$1" ] || { folder "$(dirname "$1")"; mkdir "$1"; chown -- "$owner" "$1"; }; }
"""
_WORKDIR = _FOLDERS + 'folder "$2"'
_USER = 'id -- "$1" >/dev/null 2>&1 || useradd -m -s /bin/bash -- "$1" || adduser -D -- "$1"'
_COPY = (
    _FOLDERS
    + """\
source=$2 target=$3 mode=$4
cd "$(mktemp -d -p /)"
trap 'rm -rf "$PWD"' EXIT
tar -x $5 -f -
cat >/dev/null
chown -hR -- "$owner" .
[ -z "$mode" ] || chmod -R -- "$mode" .
shopt -s dotglob globstar nullglob
IFS=
# A folder that is there keeps its owner, and may be a link, as /bin is.
merge() {
    local entry
    for entry in "$1"/*; do
        if [ -d "$entry" ] && [ ! -L "$entry" ] && [ -d "$2/${entry##*/}" ]; then
            merge "$entry" "$2/${entry##*/}"
        else
            cp -a "$entry" "$2/"
        fi
    done
}
[ -e "$source" ] && found=("./$source") || found=(./$source)
for it in "${found[@]}"; do
    if [ -d "$it" ] && [ ! -L "$it" ]; then
        folder "$target"
        merge "$it" "$target"
    else
        [[ $target = */ || ${#found[@]} != 1 ]] && folder "$target" || folder "$(dirname "$target")"
        cp -a "$it" "$target"
    fi
done
"""
)


class Step(NamedTuple):
    """`argv` is empty if there is nothing to run."""

    title: str
    argv: list[str]
    upload: str | None = None
    """The hash of its input, which is an archive. Its last argument is then tar's flag for that."""


class Recipe:
    """The steps, and the user and folder that they leave."""

    def __init__(self, steps: list[Any], user: str, folder: str) -> None:
        if len(steps) > _MOST_STEPS:
            raise ConfigError(f"a template may have {_MOST_STEPS} steps; join some")
        self.user, self.folder, self._exports = user, folder, ""
        self.steps = [self._step(it) for it in steps]

    def command(self, script: str, user: str = "") -> list[str]:
        if len((script := self._exports + script).encode(errors="replace")) > _LONGEST_SCRIPT:
            raise ConfigError("a step and its variables must be under 64k; copy a script instead")
        return as_user(user or self.user, self.folder, ["/bin/bash", "-lc", script])

    def service(self, start: str, ready: str) -> dict[str, str]:
        check = {"check": shlex.join(self.command(ready))} if ready else {}
        return {"command": shlex.join(self.command(start or "true")), **check}

    def _step(self, given: object) -> Step:
        if not isinstance(given, dict):
            raise ConfigError("each step must be an object; use E2B's SDK")
        types: dict[str, Any] = {"type": str, "args": list, "filesHash": str}
        step = bodies.check_fields(given, "type", **types, force=bool, forceUpload=bool)
        kind, words = step["type"].upper(), step.get("args", [])
        if len(words) not in _WORDS.get(kind, ()) or not all(isinstance(it, str) for it in words):
            raise ConfigError(f"the step {quoted(kind)} is unknown or malformed; use E2B's SDK")
        title = f"{kind} {' '.join(words[::2] if kind == 'ENV' else words)}".strip()[:200]
        if kind == "RUN":
            return Step(title, self.command(*words))
        if kind == "COPY":
            source, target, owner, mode = [*words, "", ""][:4]
            target = posixpath.join(self.folder, target)
            argv = _as_root(_COPY, owner or self.user, source, target, mode)
            return Step(title, argv, step.get("filesHash", ""))
        if kind == "WORKDIR":
            self.folder = posixpath.normpath(posixpath.join(self.folder, words[0]))
            return Step(title, _as_root(_WORKDIR, self.user, self.folder))
        if kind == "USER":
            if not (found := re.fullmatch(r"([^\s:]+)(:[^\s:]+)?", words[0])):
                raise ConfigError(f"{quoted(words[0])} is no user; give USER or USER:GROUP")
            self.user, name = found[0], found[1]
            return Step(title, [] if name.isdigit() else _as_root(_USER, name))
        self._exports += "".join(map(_export, words[::2], words[1::2]))
        return Step(title, [])


def _as_root(script: str, *words: str) -> list[str]:
    return as_user("root", "/", ["/bin/bash", "-c", script, "step", *words])


def _export(name: str, value: str) -> str:
    """Variables in the value are expanded, as E2B does, and all else stays text."""
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise ConfigError(f"{quoted(name)} is no name for a variable; use letters, digits and _")
    escaped = re.sub(r'["`\\]|\$(?![A-Za-z_]|\{\w+(:?[-+][^{}]*)?\})', r"\\\g<0>", value)
    return f'export {name}="{escaped}"\n'
