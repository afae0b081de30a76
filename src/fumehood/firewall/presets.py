"""`@pip`, `@npm` and `@apt`: the hosts that those tools would use, by their own account.

A variable in the sandbox's `env` comes first, then the host's configuration, then the tool's
default. Nothing in the working folder is read: sandboxed code may have written there.
"""

import configparser
import functools
import glob
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.machinery import PathFinder
from urllib.parse import unquote

from fumehood.errors import ConfigError
from fumehood.options import network_rules
from fumehood.options.network_credentials import Credential

Variables = Mapping[str, str]

APT_FOLDER = "/etc/apt"
_URL = re.compile(r"(https?://)(?:([^/\s]*)@)?([^/\s\"']+)([^\s\"']*)")
# A cache would take half of a small disk, and is lost with the sandbox.
_PIP_VARIABLES = {"PIP_NO_CACHE_DIR": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
# The prefix is for `npm install -g`, whose own is on the read-only root.
_NPM_VARIABLES = {
    "npm_config_prefix": "~/.local",
    "npm_config_update_notifier": "false",
    "npm_config_audit": "false",  # It posts the project's packages, after each install.
}
_READING = ("GET", "HEAD")


@dataclass
class Expansion:
    """What a list of rules comes to, once its presets are spelled out."""

    rules: list[str] = field(default_factory=list)
    """With whole hosts in the presets' places, as `deny` takes them."""
    allow: list[network_rules.Rule] = field(default_factory=list)
    """With request rules there, which only download: an index may share a CDN, or take uploads."""
    variables: dict[str, str] = field(default_factory=dict)
    """These point the sandbox's tools where the host's point. They hold no login."""
    certificate_files: list[str] = field(default_factory=list)
    """What the host's tools were told to trust."""
    logins: list[Credential] = field(default_factory=list)
    """Those in the URLs, for reading only. Only the sandbox that builds `packages` gets them."""

    def add(self, urls: str, variables: Iterable[str] = ()) -> None:
        found = _URL.findall(urls)
        for scheme, login, place, _ in found:
            with suppress(ValueError):
                # A mirror on a usual port may redirect from one scheme to the other.
                rule = network_rules.parse(scheme + place if place[-1].isdigit() else place)
                if not rule.host.startswith("*"):
                    self.rules.append(str(rule))
                    self._add_login(str(rule), login, plain_http=scheme == "http://")
        if found:
            bare = " ".join(scheme + place + path for scheme, _, place, path in found)
            self.variables |= dict.fromkeys(variables, bare)

    def _add_login(self, host: str, login: str, plain_http: bool) -> None:
        user, _, password = map(unquote, login.partition(":"))
        with suppress(ConfigError):  # There is none, or none that a header can hold.
            self.logins.append(
                Credential.basic(host, user, password, methods="GET|HEAD", plain_http=plain_http)
            )

    def trust(self, path: str | None) -> None:
        if path and os.path.isfile(path):
            self.certificate_files.append(path)


def expand(rules: Iterable[str], env: Variables, host: Variables | None = None) -> Expansion:
    """`env` is the sandbox's variables, and `host` the host's, if not this process's."""
    expansion = Expansion()
    for rule in rules:
        if rule in _PRESETS:
            add_to, remedy = _PRESETS[rule]
            before = len(expansion.rules)
            add_to(expansion, env, os.environ if host is None else host)
            if len(expansion.rules) == before:
                raise ConfigError(f"{rule} found no host here; {remedy}, or list hosts in `allow`")
            hosts = map(network_rules.parse, expansion.rules[before:])
            expansion.allow += [replace(it, methods=_READING, preset=rule) for it in hosts]
        else:
            expansion.allow.append(network_rules.parse(rule))
            expansion.rules.append(rule)
    return expansion


def _pip(expansion: Expansion, env: Variables, host: Variables) -> None:
    settings = _pip_settings(host)

    def setting(name: str, *others: str) -> str:
        names = ("PIP_" + name.upper().replace("-", "_"), *others)
        given = (source.get(it) for source in (env, host) for it in names)
        return next(filter(None, given), settings.get(name, ""))

    index = setting("index-url", "UV_DEFAULT_INDEX", "UV_INDEX_URL")
    extra = setting("extra-index-url", "UV_EXTRA_INDEX_URL", "UV_INDEX")
    expansion.add(index, ["PIP_INDEX_URL", "UV_DEFAULT_INDEX"])
    expansion.add(extra, ["PIP_EXTRA_INDEX_URL", "UV_EXTRA_INDEX_URL"])
    expansion.add(setting("find-links"), ["PIP_FIND_LINKS"])
    # The default index keeps its files on a second host.
    default = _pip_default_hosts()
    if not index or (default and f"//{default[0]}/" in f"{index}/ {extra}/"):
        expansion.rules += default
    expansion.variables |= _PIP_VARIABLES
    expansion.trust(host.get("PIP_CERT") or settings.get("cert"))


def _pip_settings(host: Variables) -> dict[str, str]:
    named = host.get("PIP_CONFIG_FILE", "")
    if named == os.devnull:
        return {}
    user_folder = host.get("XDG_CONFIG_HOME") or "~/.config"
    files = ["/etc/xdg/pip/pip.conf", "/etc/pip.conf", "~/.pip/pip.conf"]
    files += ["~/Library/Application Support/pip/pip.conf", f"{user_folder}/pip/pip.conf"]
    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
    for path in map(os.path.expanduser, [*files, f"{sys.prefix}/pip.conf", named]):
        parser = configparser.RawConfigParser(strict=False)
        try:
            parser.read_string(_text(path))
        except configparser.Error:
            raise ConfigError(f"@pip cannot read {path!r}; mend it, as pip would ask") from None
        for section in filter(parser.has_section, sections):
            sections[section] |= {key.replace("_", "-"): it for key, it in parser.items(section)}
    return sections["global"] | sections["install"]


@functools.cache
def _pip_default_hosts() -> list[str]:
    """The index and its file host, as pip has them: an installed one, or Python's own copy."""
    installed = importlib.util.find_spec("pip")
    copies = list(installed.submodule_search_locations or ()) if installed else []
    bundled = os.path.join(sysconfig.get_path("stdlib"), "ensurepip", "_bundled")
    for folder in (bundled, sysconfig.get_config_var("WHEEL_PKG_DIR") or bundled):
        wheels = glob.glob(os.path.join(glob.escape(folder), "pip-*.whl"))
        copies += [os.path.join(wheel, "pip") for wheel in wheels]
    # No command of pip's tells the file host. This module has both, and needs no other of pip's.
    places = [os.path.join(copy, "_internal", "models") for copy in copies]
    spec = PathFinder.find_spec("index", places)
    if spec and spec.loader:
        with suppress(ImportError, AttributeError):
            spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
            return [module.PyPI.netloc, module.PyPI.file_storage_domain]
    return []


def _npm(expansion: Expansion, env: Variables, host: Variables) -> None:
    settings = {}
    user_file = _npm_variables(host).get("userconfig") or os.path.expanduser("~/.npmrc")
    for line in _text(user_file).splitlines():
        key, _, value = line.partition("=")
        settings[key.strip()] = value.strip().strip("\"'")
    settings |= _npm_variables(host)
    expansion.trust(settings.get("cafile"))
    settings |= _npm_variables(env)
    expansion.variables |= _NPM_VARIABLES
    expansion.add(settings.get("registry") or _npm_default(), ["npm_config_registry"])
    for key, value in settings.items():
        if re.fullmatch(r"@[\w.-]+:registry", key):
            expansion.add(value, [f"npm_config_{key}"])


def _npm_variables(variables: Mapping[str, str]) -> dict[str, str]:
    prefix = "npm_config_"
    return {
        name.lower().removeprefix(prefix): value
        for name, value in variables.items()
        if name.lower().startswith(prefix)
    }


@functools.cache
def _npm_default() -> str:
    if npm := shutil.which("npm"):
        command = [npm, "config", "get", "registry", "--global", "--no-update-notifier"]
        with suppress(OSError, subprocess.SubprocessError):
            return subprocess.check_output(
                command,
                cwd=os.path.abspath(os.sep),
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                text=True,
                timeout=30,
            )
    return ""


def _apt(expansion: Expansion, env: Variables, host: Variables) -> None:
    more = glob.glob(f"{APT_FOLDER}/sources.list.d/*")
    for path in (f"{APT_FOLDER}/sources.list", *sorted(more)):
        if not path.endswith((".list", ".sources")):
            continue
        for stanza in re.split(r"\n\s*\n", re.sub(r"(?m)^\s*#.*\n?|[ \t]#.*", "", _text(path))):
            if not re.search(r"(?im)^Enabled:\s*no", stanza):
                for line in re.findall(r"(?im)^\s*(?:deb(?:-src)?\s|URIs:).*", stanza):
                    expansion.add(line)
                    for listing in re.findall(r"mirror\+file:(?://)?(\S+)", line):
                        expansion.add(re.sub("#.*", "", _text(listing)))


def _text(path: str) -> str:
    if os.path.isabs(path):
        with suppress(OSError), open(path, encoding="utf-8-sig", errors="replace") as file:
            return file.read(1 << 20)
    return ""


_PRESETS = {
    "@pip": (_pip, "install pip, set PIP_INDEX_URL"),
    "@npm": (_npm, "install npm, set npm_config_registry"),
    "@apt": (_apt, "use a machine that has apt's sources"),
}
