"""The instructions that change only an image's configuration, and a stage's variables. No I/O."""

import copy
import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any

from fumehood.builds import words
from fumehood.builds.dockerfile import Instruction
from fumehood.builds.words import Refused
from fumehood.images.manifests import expect
from fumehood.images.work import shown

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_NANOSECONDS = {"ns": 1, "us": 1e3, "ms": 1e6, "s": 1e9, "m": 60e9, "h": 3600e9}
_MOST_TEXT = 2 << 20


class Settings:
    """A stage's. Each method with an instruction's name carries that out."""

    def __init__(self, config: Mapping[str, Any], arguments: Mapping[str, str]) -> None:
        """`arguments` are the values for ARG: those given, and those from before any FROM."""
        self._config, self.arguments = copy.deepcopy(dict(config)), arguments
        self._env = dict(it.partition("=")[::2] for it in self._get("Env", list))
        self._env.setdefault("PATH", DEFAULT_PATH)
        self.variables = dict(self._env)
        """What ENV and ARG have set. Of the two, the later one counts."""
        self._has_command, self._room = False, _MOST_TEXT

    @property
    def config(self) -> dict[str, Any]:
        return self._config | {"Env": [f"{name}={value}" for name, value in self._env.items()]}

    @property
    def current_user(self) -> str:
        return str(self._get("User", str))

    @property
    def folder(self) -> str:
        return posixpath.join("/", self._get("WorkingDir", str))

    def take_triggers(self) -> list[str]:
        return [expect(it, str) for it in expect(self._config.pop("OnBuild", None), list)]

    def expand(self, text: str, step: Instruction, *, quotes: bool = True) -> str:
        self._spend(len(expanded := words.expand(text, self.variables, step.escape, quotes=quotes)))
        return expanded

    def listed(self, step: Instruction) -> list[str]:
        return [self.expand(it, step) for it in step.as_list() or step.rest.split()]

    def in_shell(self, text: str) -> list[str]:
        shell = [expect(it, str) for it in self._get("Shell", list)]
        return [*(shell or ["/bin/sh", "-c"]), text]

    def command(self, step: Instruction) -> list[str]:
        return self.in_shell(step.rest) if (argv := step.as_list()) is None else argv

    def arg(self, step: Instruction, given: Mapping[str, str]) -> None:
        for word in words.split(step.rest, step.escape):
            name, has_default, default = word.partition("=")
            if name in given:
                self.variables[name] = given[name]
            elif has_default:
                self.variables[name] = self.expand(default, step)
            elif name in self.arguments:
                self.variables[name] = self.arguments[name]

    def env(self, step: Instruction) -> None:
        for name, value in list(self._pairs(step)):
            self.variables[name] = self._env[name] = value

    def label(self, step: Instruction) -> None:
        self._add("Labels", dict(self._pairs(step)))

    def maintainer(self, step: Instruction) -> None:
        """It sets nothing that a sandbox or an engine acts on."""

    def user(self, step: Instruction) -> None:
        self._config["User"] = self.expand(step.rest, step)

    def workdir(self, step: Instruction) -> None:
        path = posixpath.normpath(posixpath.join(self.folder, self.expand(step.rest, step)))
        self._config["WorkingDir"] = f"/{path.lstrip('/')}"

    def shell(self, step: Instruction) -> None:
        if not step.as_list():
            raise Refused('SHELL takes a JSON list; write SHELL ["/bin/bash", "-c"]')
        self._config["Shell"] = step.as_list()

    def cmd(self, step: Instruction) -> None:
        self._config["Cmd"], self._has_command = self.command(step), True

    def entrypoint(self, step: Instruction) -> None:
        self._config["Entrypoint"] = self.command(step)
        if not self._has_command:
            self._config.pop("Cmd", None)

    def expose(self, step: Instruction) -> None:
        for word in self.expand(step.rest, step).lower().split():
            found = re.fullmatch(r"(\d{1,5})(?:-(\d{1,5}))?(?:/(tcp|udp|sctp))?", word)
            if not found or not int(found[1]) <= int(found[2] or found[1]) < 1 << 16:
                raise Refused(f"{shown(word, 40)!r} is no port; write one such as 80 or 53/udp")
            ports = range(int(found[1]), int(found[2] or found[1]) + 1)
            self._spend(10 * len(ports))
            self._add("ExposedPorts", {f"{port}/{found[3] or 'tcp'}": {} for port in ports})

    def volume(self, step: Instruction) -> None:
        self._add("Volumes", {path: {} for path in self.listed(step)})

    def stopsignal(self, step: Instruction) -> None:
        self._config["StopSignal"] = self.expand(step.rest, step)

    def onbuild(self, step: Instruction) -> None:
        text = "\n".join([step.rest, *(it.source for it in step.heredocs.values())])
        self._config["OnBuild"] = [*self._get("OnBuild", list), text]

    def healthcheck(self, step: Instruction) -> None:
        sort, rest = (*step.rest.split(None, 1), "")[:2]
        if (sort.upper(), bool(rest)) not in (("NONE", False), ("CMD", True)):
            raise Refused("HEALTHCHECK takes NONE, or CMD and a command; write one of those")
        argv = step._replace(rest=rest).as_list()
        test = ["NONE"] if not rest else ["CMD", *argv] if argv else ["CMD-SHELL", rest]
        numbers = {name.title().replace("-", ""): _number(name, it) for name, it in step.flags}
        self._config["Healthcheck"] = {"Test": test, **numbers}

    def _pairs(self, step: Instruction) -> Iterator[tuple[str, str]]:
        parts = words.split(step.rest, step.escape)
        if "=" not in parts[0] and len(parts) > 1:
            parts = [f"{parts[0]}={step.rest[len(parts[0]) :].lstrip()}"]
        for part in parts:
            name, equals, value = part.partition("=")
            if not (name and equals):
                raise Refused(f"{shown(part, 40)!r} is not NAME=VALUE; quote a value with spaces")
            yield self.expand(name, step), self.expand(value, step)

    def _spend(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise Refused("the stage expands past 2m; keep such data in a file")

    def _get(self, name: str, kind: type) -> Any:
        return expect(self._config.get(name), kind)

    def _add(self, name: str, more: dict[str, Any]) -> None:
        self._config[name] = self._get(name, dict)
        self._config[name].update(more)


def _number(flag: str, text: str) -> int:
    """A count, or a time in nanoseconds."""
    if re.fullmatch(r"\d{1,9}", text) and (flag == "retries" or not int(text)):
        return int(text)
    parts = re.findall(r"(\d{1,9}(?:\.\d{1,9})?)(ns|us|ms|s|m|h)", text)
    if flag == "retries" or not parts or "".join(map("".join, parts)) != text:
        raise Refused(f"--{flag}={shown(text, 40)} is not valid; write a count, or a time as 1m30s")
    return round(sum(float(number) * _NANOSECONDS[unit] for number, unit in parts))
