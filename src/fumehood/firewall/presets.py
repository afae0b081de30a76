"""What `@pip` and the other presets stand for: the hosts that each tool would use.

A variable in the sandbox's `env` comes first, then the host's configuration, then the tool's
default. Configuration is read as data, and never from where sandboxed code may have written.
"""

import configparser
import glob
import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import unquote

from fumehood.errors import ConfigError
from fumehood.options import network_rules
from fumehood.options.network_credentials import Credential

Variables = Mapping[str, str]

APT_FOLDER = "/etc/apt"
# A query is left behind, since it may be a token.
_URL = re.compile(r"(?i)(https?://)(?:([^/\s]*)@)?([^/?#\s\"']+)([^?#\s\"']*)[^\s\"']*")
_CHANNEL = re.compile(r"[\w./-]+")
_READING = ("GET", "HEAD")
# A network may lead a public index's name to its own mirror. A blocklist leads it to loopback.
_PRIVATE = ("a private", "a reserved")
_PYPI = "pypi.org files.pythonhosted.org"
_PYTORCH = "download.pytorch.org download-r2.pytorch.org pypi.nvidia.com"
_GITHUB = """
    github.com api.github.com codeload.github.com raw.githubusercontent.com
    objects.githubusercontent.com release-assets.githubusercontent.com media.githubusercontent.com
"""
# A cache would take half of a small disk, and is lost with the sandbox.
_PIP_VARIABLES = {"PIP_NO_CACHE_DIR": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
# The prefix is for `npm install -g`, whose own is on the read-only root.
_NPM_VARIABLES = {
    "npm_config_prefix": "~/.local",
    "npm_config_update_notifier": "false",
    "npm_config_audit": "false",  # It posts the project's packages, after each install.
}


@dataclass
class Expansion:
    """What a list of rules comes to, once its presets are spelled out."""

    rules: list[str] = field(default_factory=list)
    """With whole hosts in the presets' places, as `deny` takes them."""
    allow: list[network_rules.Rule] = field(default_factory=list)
    """With request rules there, which only download: an index may share a CDN, or take uploads."""
    variables: dict[str, str] = field(default_factory=dict)
    """These point the sandbox's tools where the host's point. They hold no login."""
    files: dict[str, str] = field(default_factory=dict)
    """Likewise, by their paths in its home, for what no variable can say."""
    certificate_files: list[str] = field(default_factory=list)
    """What the host's tools were told to trust."""
    logins: list[Credential] = field(default_factory=list)
    """Those in the URLs, for reading only. Only the sandbox that builds `packages` gets them."""


def expand(
    rules: Iterable[str],
    env: Variables,
    host: Variables | None = None,
    unread: Collection[str] = (),
) -> Expansion:
    """`env` is the sandbox's variables, and `host` the host's, if not this process's.

    No file in the folders `unread` counts.
    """
    expansion, rules = Expansion(), list(rules)
    for rule in network_rules.without_dev(rules):
        if rule in _PRESETS:
            try:
                _PRESETS[rule](_Preset(rule, expansion, env, host, unread))
            except ConfigError:
                # As part of @dev it stays shut: the default may not be the index that is meant.
                if rule in rules:
                    raise
        else:
            expansion.allow.append(network_rules.parse(rule))
            expansion.rules.append(rule)
    return expansion


class _Preset:
    """Reads one tool's settings, and adds what follows from them."""

    def __init__(
        self,
        name: str,
        expansion: Expansion,
        env: Variables,
        host: Variables | None,
        unread: Collection[str],
    ) -> None:
        self.env, self.host = env, os.environ if host is None else host
        self.variables, self.files = expansion.variables, expansion.files
        self.config_home = self.host.get("XDG_CONFIG_HOME") or "~/.config"
        self._name, self._expansion, self._unread = name, expansion, unread

    def variable(self, *names: str) -> str:
        given = (source.get(it) for source in (self.env, self.host) for it in names)
        return next(filter(None, given), "")

    def text(self, path: str) -> str:
        if self._is_users(path := os.path.expanduser(path)):
            with suppress(OSError), open(path, encoding="utf-8-sig", errors="replace") as file:
                return file.read(1 << 20)
        return ""

    def parsed(self, path: str, parse: Callable[[str], Any]) -> Any:
        """None for a file that is missing or empty."""
        try:
            return parse(text) if (text := self.text(path)).strip() else None
        except (
            configparser.Error,
            ValueError,
            SyntaxError,
            TypeError,
            AttributeError,
            LookupError,
            RecursionError,
        ):
            raise ConfigError(f"{self._name} cannot read {path!r}; mend it") from None

    def usual(self, places: str) -> None:
        """Allow the tool's own hosts."""
        for place in places.split():
            rule = network_rules.parse(place)
            self._allow(rule, () if rule.host.startswith("*") else _PRIVATE)

    def mirror(self, urls: str, *variables: str, git: bool = False) -> str:
        """Allow the hosts of `urls`. Returns them without logins, and sets `variables` to that."""
        found = []
        for scheme, login, place, path in _URL.findall(urls):
            scheme = scheme.lower()
            with suppress(ValueError):  # Such a host may be the start of a login.
                # A mirror on a usual port may redirect from one scheme to the other.
                rule = network_rules.parse(scheme + place if place[-1].isdigit() else place)
                if not rule.host.startswith("*"):
                    found.append(scheme + place + path)
                    self._allow(rule, (*_PRIVATE, "a loopback"))
                    self._add_login(str(rule), login, plain_http=scheme == "http://")
                    if git:
                        self.fetching(str(rule), path.rstrip("/"))
        bare = " ".join(found)
        self.variables |= dict.fromkeys(variables if found else (), bare)
        return bare

    def fetching(self, place: str, repository: str) -> None:
        """Git asks for what it fetches with a POST."""
        rule = network_rules.parse(f"POST {place}{repository}/git-upload-pack")
        self._expansion.allow.append(replace(rule, preset=self._name))

    def trust(self, path: object) -> None:
        if isinstance(path, str) and self._is_users(path := os.path.expanduser(path)):
            self._expansion.certificate_files.append(path)

    def _allow(self, it: network_rules.Rule, opens: tuple[str, ...]) -> None:
        self._expansion.rules.append(str(it))
        self._expansion.allow.append(replace(it, methods=_READING, preset=self._name, opens=opens))

    def _add_login(self, host: str, login: str, plain_http: bool) -> None:
        user, _, password = map(unquote, login.partition(":"))
        with suppress(ConfigError):  # There is none, or none that a header can hold.
            self._expansion.logins.append(
                Credential.basic(host, user, password, methods="GET|HEAD", plain_http=plain_http)
            )

    def _is_users(self, path: str) -> bool:
        if not (os.path.isabs(path) and os.path.isfile(path)):
            return False
        return not any(
            f"{spelled(path)}/".startswith(spelled(folder).rstrip("/") + "/")
            for folder in self._unread
            for spelled in (os.path.abspath, os.path.realpath)
        )


def _pip(preset: _Preset) -> None:
    settings = _uv_settings(preset) | _pip_settings(preset)

    def setting(name: str, *others: str) -> str:
        variable = "PIP_" + name.upper().replace("-", "_")
        return preset.variable(variable, *others) or settings.get(name, "")

    index = setting("index-url", "UV_DEFAULT_INDEX", "UV_INDEX_URL")
    extra = setting("extra-index-url", "UV_EXTRA_INDEX_URL", "UV_INDEX")
    bare = preset.mirror(index, "PIP_INDEX_URL", "UV_DEFAULT_INDEX")
    extra = preset.mirror(extra, "PIP_EXTRA_INDEX_URL", "UV_EXTRA_INDEX_URL")
    preset.mirror(setting("find-links"), "PIP_FIND_LINKS")
    if not index or "//pypi.org/" in f"{bare}/ {extra}/":
        preset.usual(_PYPI)
    preset.usual(_PYTORCH)
    preset.variables |= _PIP_VARIABLES
    preset.trust(preset.host.get("PIP_CERT") or settings.get("cert"))


def _pip_settings(preset: _Preset) -> dict[str, str]:
    named = preset.host.get("PIP_CONFIG_FILE", "")
    if named == os.devnull:
        return {}
    parser = configparser.RawConfigParser(strict=False)
    files = ["/etc/xdg/pip/pip.conf", "/etc/pip.conf", "~/.pip/pip.conf"]
    files += ["~/Library/Application Support/pip/pip.conf", f"{preset.config_home}/pip/pip.conf"]
    for path in (*files, f"{sys.prefix}/pip.conf", named):
        preset.parsed(path, parser.read_string)
    sections = filter(parser.has_section, ("global", "install"))
    return {key.replace("_", "-"): it for name in sections for key, it in parser.items(name)}


def _uv_settings(preset: _Preset) -> dict[str, str]:
    def parse(text: str) -> dict[str, str]:
        table = _toml(text)
        table |= table.get("pip", {})
        indexes = [it for it in table.get("index", ()) if not it.get("explicit")]
        first = [it["url"] for it in indexes if it.get("default")] or [table.get("index-url", "")]
        extra = [it["url"] for it in indexes if not it.get("default")]
        extra += table.get("extra-index-url", ())
        return {"index-url": str(first[0]), "extra-index-url": " ".join(extra)}

    own = preset.host.get("UV_CONFIG_FILE") or f"{preset.config_home}/uv/uv.toml"
    return preset.parsed(own, parse) or preset.parsed("/etc/uv/uv.toml", parse) or {}


def _npm(preset: _Preset) -> None:
    own = _npm_variables(preset.host)
    settings: dict[str, str] = {}
    node = shutil.which("node")
    prefix = os.path.dirname(os.path.dirname(os.path.realpath(node))) if node else "/usr/local"
    shared = own.get("globalconfig") or f"{own.get('prefix') or prefix}/etc/npmrc"
    for path in ("/etc/npmrc", shared, own.get("userconfig") or "~/.npmrc"):
        settings |= _assignments(preset.text(path))
    settings |= own
    preset.trust(settings.get("cafile"))
    settings |= _npm_variables(preset.env)
    preset.variables |= _NPM_VARIABLES
    registry = settings.get("registry", "")
    bare = preset.mirror(registry, "npm_config_registry", "YARN_NPM_REGISTRY_SERVER")
    if bare:
        preset.variables["COREPACK_NPM_REGISTRY"] = bare.rstrip("/")
    if not registry or "//registry.npmjs.org/" in f"{bare}/":
        preset.usual("registry.npmjs.org registry.yarnpkg.com repo.yarnpkg.com")
    for key, value in settings.items():
        if re.fullmatch(r"@[\w.-]+:registry", key):
            preset.mirror(value, f"npm_config_{key}")


def _npm_variables(variables: Variables) -> dict[str, str]:
    prefix = "npm_config_"
    return {
        name.lower().removeprefix(prefix): value
        for name, value in variables.items()
        if name.lower().startswith(prefix)
    }


def _apt(preset: _Preset) -> None:
    more = glob.glob(f"{APT_FOLDER}/sources.list.d/*")
    for path in (f"{APT_FOLDER}/sources.list", *sorted(more)):
        text = preset.text(path) if path.endswith((".list", ".sources")) else ""
        for stanza in re.split(r"\n\s*\n", _without_comments(text)):
            if not re.search(r"(?im)^Enabled:\s*no", stanza):
                for line in re.findall(r"(?im)^\s*(?:deb(?:-src)?\s|URIs:).*", stanza):
                    preset.mirror(line)
                    for listing in re.findall(r"mirror\+file:(?://)?(\S+)", line):
                        preset.mirror(_without_comments(preset.text(listing)))
    # An image has sources of its own.
    preset.usual("deb.debian.org security.debian.org")
    preset.usual("archive.ubuntu.com security.ubuntu.com ports.ubuntu.com")


def _cargo(preset: _Preset) -> None:
    def index(url: str) -> str:
        kind = "sparse+" if url.startswith("sparse+") else ""
        return (bare := preset.mirror(url, git=not kind)) and kind + bare

    def parse(text: str) -> tuple[str, dict[str, str], object]:
        table = _toml(text)
        named = {name: str(it.get("index", "")) for name, it in table.get("registries", {}).items()}
        sources, name = table.get("source", {}), "crates-io"
        for _ in sources:  # Each may be replaced in turn.
            name = sources.get(name, {}).get("replace-with", name)
        url = sources.get(name, {}).get("registry") or named.get(name, "")
        return str(url), named, table.get("http", {}).get("cainfo")

    home = preset.host.get("CARGO_HOME") or "~/.cargo"
    found = preset.parsed(f"{home}/config", parse) or preset.parsed(f"{home}/config.toml", parse)
    replacement, named, certificates = found or ("", {}, None)
    registries = {
        f"CARGO_REGISTRIES_{name.upper().replace('-', '_')}_INDEX": it for name, it in named.items()
    }
    for name, url in (registries | {**preset.host, **preset.env}).items():
        if re.fullmatch(r"CARGO_REGISTRIES_\w+_INDEX", name) and (url := index(url)):
            preset.variables[name] = url
    if url := index(replacement):
        preset.files[".cargo/config.toml"] = (
            '[source.crates-io]\nreplace-with = "mirror"\n'
            f"[source.mirror]\nregistry = {json.dumps(url)}\n"
        )
    preset.mirror(preset.variable("RUSTUP_DIST_SERVER"), "RUSTUP_DIST_SERVER")
    # Many mirrors hold only the index, and leave the files where they are.
    preset.usual("index.crates.io static.crates.io crates.io static.rust-lang.org")
    preset.trust(preset.host.get("CARGO_HTTP_CAINFO") or certificates)


def _go(preset: _Preset) -> None:
    usual_file = f"{preset.config_home}/go/env"
    settings = _assignments(preset.text("~/Library/Application Support/go/env"))
    settings |= _assignments(preset.text(preset.host.get("GOENV") or usual_file))
    for name in ("GOPROXY", "GOSUMDB", "GOPRIVATE", "GONOPROXY", "GONOSUMDB"):
        if value := preset.variable(name) or settings.get(name):
            # The separators say when to go on to the next, and `direct` and `off` are no hosts.
            pieces = re.split(r"([,| ])", value)
            if name == "GOPROXY":
                pieces = [f"https://{it}" if "." in it and "://" not in it else it for it in pieces]
            preset.variables[name] = "".join(
                preset.mirror(it) if _URL.search(it) or "@" in it else it for it in pieces
            )
    if "//proxy.golang.org" in preset.variables.get("GOPROXY", "//proxy.golang.org"):
        preset.usual("proxy.golang.org storage.googleapis.com/proxy-golang-org-prod/*")
    sums = preset.variables.get("GOSUMDB", "sum.golang.org")
    if sums == "sum.golang.org":
        preset.usual(sums)
    elif sums != "off" and "://" not in sums:
        preset.mirror("https://" + sums.partition("+")[0])


def _maven(preset: _Preset) -> None:
    def parse(text: str) -> list[tuple[str, str]]:
        from xml.etree import ElementTree

        root = ElementTree.fromstring(text.strip())
        return [
            (it.findtext("{*}mirrorOf", "").strip(), it.findtext("{*}url", "").strip())
            for it in root.iterfind("{*}mirrors/{*}mirror")
            if it.findtext("{*}blocked", "").strip() != "true"
        ]

    from html import escape

    home = preset.host.get("MAVEN_HOME") or preset.host.get("M2_HOME")
    files = (
        "~/.m2/settings.xml",
        f"{home}/conf/settings.xml" if home else "/etc/maven/settings.xml",
    )
    found = [it for path in files for it in preset.parsed(path, parse) or ()]
    if mirrors := "".join(
        f"<mirror><id>mirror-{number}</id><mirrorOf>{escape(of)}</mirrorOf>"
        f"<url>{escape(bare)}</url></mirror>\n"
        for number, (of, url) in enumerate(found)
        if (bare := preset.mirror(url))
    ):
        preset.files[".m2/settings.xml"] = f"<settings><mirrors>\n{mirrors}</mirrors></settings>\n"
    preset.mirror(preset.variable("MVNW_REPOURL"), "MVNW_REPOURL")
    # Gradle reads none of Maven's settings.
    preset.usual("repo.maven.apache.org repo1.maven.org plugins.gradle.org")
    preset.usual("plugins-artifacts.gradle.org services.gradle.org")


def _conda(preset: _Preset) -> None:
    def bare(text: str) -> str:
        url = preset.mirror(re.sub(r"/t/[^/]+", "", text))  # That part is a token.
        return url or (text if _CHANNEL.fullmatch(text) else "")

    blocks: dict[str, str] = {}
    files = ("/etc/conda/.condarc", "/etc/conda/condarc", f"{preset.config_home}/conda/.condarc")
    for path in (*files, "~/.condarc", "~/.mambarc", preset.host.get("CONDARC", "")):
        # As much of YAML as these settings need: a key, and the lines that belong to it.
        text = _without_comments(preset.text(path))
        blocks |= dict(re.findall(r"(?m)^(\w+):(.*(?:\n(?:[ \t-].*)?$)*)", text))
    settings: dict[str, object] = {}
    for key in ("channel_alias", "channels", "default_channels", "custom_channels"):
        block = preset.variable(f"CONDA_{key.upper()}") or blocks.get(key, "")
        words = [it for it in re.findall(r"[^\s,\[\]{}\"']+", block) if it != "-"]
        if key == "custom_channels":
            pairs = zip((it.rstrip(":") for it in words[::2]), words[1::2], strict=False)
            settings[key] = {name: bare(url) for name, url in pairs if _CHANNEL.fullmatch(name)}
        else:
            found = list(filter(None, map(bare, words)))
            settings[key] = "".join(found[:1]) if key == "channel_alias" else found
    if text := "".join(f"{key}: {json.dumps(it)}\n" for key, it in settings.items() if it):
        preset.files[".condarc"] = text
    if not settings["channel_alias"]:
        preset.usual("conda.anaconda.org binstar-cio-packages-prod.s3.amazonaws.com")
    if not settings["default_channels"]:
        preset.usual("repo.anaconda.com")
    preset.trust(blocks.get("ssl_verify", "").strip().strip("\"'"))


def _huggingface(preset: _Preset) -> None:
    if not preset.mirror(preset.variable("HF_ENDPOINT"), "HF_ENDPOINT"):
        preset.usual("huggingface.co")
    preset.usual("*.hf.co cdn-lfs.huggingface.co")  # A mirror may send clients there for files.
    if value := preset.variable("HF_HUB_DISABLE_XET"):  # Few mirrors speak that protocol.
        preset.variables["HF_HUB_DISABLE_XET"] = value


def _github(preset: _Preset) -> None:
    preset.usual(_GITHUB)
    preset.fetching("github.com", "/*/*")
    if re.fullmatch(r"[\w.-]+(:\d+)?", own := preset.variable("GH_HOST")):
        preset.mirror(f"https://{own}/*/*", git=True)
        preset.variables["GH_HOST"] = own


def _toml(text: str) -> dict[str, Any]:
    import tomllib

    return tomllib.loads(text)


def _assignments(text: str) -> dict[str, str]:
    pairs = (line.partition("=") for line in text.splitlines())
    return {key.strip(): value.strip().strip("\"'") for key, _, value in pairs}


def _without_comments(text: str) -> str:
    return re.sub(r"(?m)^[ \t]*#.*\n?|[ \t]#.*", "", text)


_PRESETS = {
    "@pip": _pip,
    "@npm": _npm,
    "@apt": _apt,
    "@cargo": _cargo,
    "@go": _go,
    "@maven": _maven,
    "@conda": _conda,
    "@huggingface": _huggingface,
    "@github": _github,
}
