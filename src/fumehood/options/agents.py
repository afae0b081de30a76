"""Coding agents, as data. A table `[agents.NAME]` of the config file adds one, or changes one."""

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any
from urllib.parse import urlsplit

from fumehood.errors import ConfigError
from fumehood.options import values
from fumehood.options.layers import read_table
from fumehood.options.network_credentials import Credential, from_fields
from fumehood.options.network_hosts import authority
from fumehood.options.table import OPTIONS

_ANTHROPIC = {"url": "https://api.anthropic.com", "url_from": "ANTHROPIC_BASE_URL"}
_BEARER = {"header": "Authorization", "prefix": "Bearer"}
_CLAUDE = {**_ANTHROPIC, "from": "ANTHROPIC_API_KEY", "header": "x-api-key"}
_OPENAI = {"url": "https://api.openai.com", "url_from": "OPENAI_BASE_URL", **_BEARER}
_OPENAI |= {"from": "OPENAI_API_KEY"}
_GEMINI = {"url": "https://generativelanguage.googleapis.com", "url_from": "GOOGLE_GEMINI_BASE_URL"}
_GEMINI |= {"from": "GEMINI_API_KEY", "header": "x-goog-api-key"}
_OPENROUTER = {"url": "https://openrouter.ai", "from": "OPENROUTER_API_KEY", **_BEARER}
IMAGE = "node:lts"
"""For a back end that needs one. Our default image has no git, and no package manager."""

_NEED = """
need() {
    command -v "$1" >/dev/null && return
    sudo apt-get update -qq
    sudo apt-get install -qq --no-install-recommends "$1" >/dev/null
}
need git
"""
_NPM = (
    "need npm\nnpm install -g --prefix ~/.local --no-fund --loglevel=error --allow-scripts={0} {0}"
)
_AIDER = """
python3 -c 'import ensurepip' 2>/dev/null || need python3-venv
python3 -m venv ~/.local/aider
~/.local/aider/bin/pip install --quiet --no-compile aider-chat
mkdir -p ~/.local/bin
ln -sf ../aider/bin/aider ~/.local/bin/
"""

BUILT_IN: Mapping[str, Mapping[str, Any]] = {
    "claude": {
        "command": "claude --dangerously-skip-permissions",
        "install": _NEED + _NPM.format("@anthropic-ai/claude-code"),
        # With a key, there is nothing left for its first questions to ask.
        "prepare": """
            key=$ANTHROPIC_API_KEY$ANTHROPIC_AUTH_TOKEN$CLAUDE_CODE_OAUTH_TOKEN
            [ -e ~/.claude.json ] || [ -z "$key" ] || python3 -c 'if 1:
                import json, os
                end_of_key = os.getenv("ANTHROPIC_API_KEY", "")[-20:]
                print(json.dumps({
                    "hasCompletedOnboarding": True,
                    "bypassPermissionsModeAccepted": True,
                    "customApiKeyResponses": {"approved": [end_of_key]},
                    "projects": {os.getcwd(): {"hasTrustDialogAccepted": True}},
                }))' >~/.claude.json
        """,
        "apis": [
            _CLAUDE,
            {**_ANTHROPIC, "from": "ANTHROPIC_AUTH_TOKEN", **_BEARER},
            {**_ANTHROPIC, "from": "CLAUDE_CODE_OAUTH_TOKEN", **_BEARER},
        ],
        "login": ["claude.ai", "platform.claude.com", "console.anthropic.com"],
        "env": {
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL": "1",
        },
    },
    "codex": {
        "command": "codex --dangerously-bypass-approvals-and-sandbox"
        " -c check_for_update_on_startup=false -c analytics.enabled=false"
        ' ${OPENAI_BASE_URL:+-c "openai_base_url=$OPENAI_BASE_URL"}',
        "install": _NEED + _NPM.format("@openai/codex"),
        "prepare": """
            mkdir -p ~/.codex
            [ -e ~/.codex/config.toml ] || python3 -c 'if 1:
                import json, os
                folder = json.dumps(os.getcwd(), ensure_ascii=False)
                print(f"[projects.{folder}]\\ntrust_level = \\"trusted\\"")' >~/.codex/config.toml
            [ -e ~/.codex/auth.json ] || [ -z "$OPENAI_API_KEY" ] ||
                echo "$OPENAI_API_KEY" | codex login --with-api-key >/dev/null 2>&1
        """,
        "apis": [_OPENAI],
        "login": ["auth.openai.com", "chatgpt.com"],
    },
    "gemini": {
        "command": "gemini --yolo",
        "install": _NEED + _NPM.format("@google/gemini-cli"),
        "prepare": """
            [ -e ~/.gemini/settings.json ] || [ -z "$GEMINI_API_KEY" ] || { mkdir -p ~/.gemini
                echo '{"security": {"auth": {"selectedType": "gemini-api-key"}},
                       "privacy": {"usageStatisticsEnabled": false}}' >~/.gemini/settings.json; }
        """,
        "apis": [_GEMINI],
        "login": [f"{it}.googleapis.com" for it in ("oauth2", "cloudcode-pa", "www")],
        "env": {"NO_BROWSER": "true", "GEMINI_CLI_TRUST_WORKSPACE": "true"},
    },
    "opencode": {
        "command": "opencode",
        "install": _NEED + _NPM.format("opencode-ai"),
        "apis": [_CLAUDE, _OPENAI, _GEMINI, _OPENROUTER],
        "allow": ["GET models.dev/*"],  # Its list of models.
        "login": ["opencode.ai"],
        "env": {"OPENCODE_PERMISSION": '{"*": "allow"}', "OPENCODE_DISABLE_AUTOUPDATE": "1"},
    },
    "aider": {
        "command": "aider --yes-always --no-check-update --no-analytics --no-gitignore"
        " --chat-history-file ~/.aider.chat.md --input-history-file ~/.aider.input",
        "install": _NEED + _AIDER,
        "apis": [_CLAUDE, _OPENAI, _GEMINI, _OPENROUTER],
        "env": {"LITELLM_LOCAL_MODEL_COST_MAP": "True"},
    },
}

_API_FIELDS = ("url", "url_from", "from", "header", "prefix")


@dataclass(frozen=True)
class Agent:
    """`command`, `install` and `prepare` are for the sandbox's shell."""

    command: str
    install: str = ""
    """Run if the sandbox lacks the command's program."""
    prepare: str = ""
    """Run before each start."""
    apis: tuple[Mapping[str, str], ...] = ()
    """The `url` of each model's API, or the variable `url_from` if set; and its key's fields."""
    login: tuple[str, ...] = ()
    """Rules that are needed only if there is no key."""
    allow: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)

    @property
    def program(self) -> str:
        return shlex.split(self.command)[0]

    def rules(self) -> list[str]:
        """With a key, only the APIs that there is a key for."""
        apis = self._with_keys()
        found = (*self.allow, *map(_place, apis or self.apis), *(() if apis else self.login))
        return list(dict.fromkeys(found))

    def credentials(self) -> list[Credential]:
        found: dict[tuple[str, str], Credential] = {}
        for api in self._with_keys():
            entry: dict[str, object] = {it: api[it] for it in _API_FIELDS[2:] if it in api}
            entry |= {"host": _place(api), "env": api["from"]}
            try:
                credential = from_fields(entry | {"plain_http": _url(api).startswith("http:")})
            except ValueError as error:
                raise ConfigError(f"the key in {api['from']} {error}") from None
            found.setdefault((credential.host, credential.header.lower()), credential)
        return list(found.values())

    def variables(self) -> dict[str, str]:
        named = {api.get("url_from", ""): _url(api) for api in self.apis}
        return {**self.env, **{name: url for name, url in named.items() if os.environ.get(name)}}

    def _with_keys(self) -> list[Mapping[str, str]]:
        return [api for api in self.apis if os.environ.get(api.get("from", ""), "").strip()]


def names(config: object) -> list[str]:
    return list(_tables(config))


def find(name: str, config: object) -> Agent:
    tables = _tables(config)
    if (name := name.strip().lower()) not in tables:
        remedy = values.suggestion(name, tables) or (
            f"use {', '.join(tables)}, or describe it in [agents.NAME] of the config file"
        )
        raise ConfigError(f"there is no agent called {values.quoted(name)}; {remedy}")
    found, known = {}, [it.name for it in fields(Agent)]
    where = f"[agents.{name}] of the config file"
    for key, value in tables[name].items():
        if key not in known:
            raise ConfigError(f"{where} cannot set {values.quoted(key)}; use {', '.join(known)}")
        try:
            found[key] = _parsed(key, value)
        except ValueError as error:
            raise ConfigError(f"{key} in {where} {error}") from None
    if "command" not in found:
        raise ConfigError(f'{where} needs a command, as in command = "my-agent --yes"')
    return Agent(**found)


def _tables(config: object) -> dict[str, dict[str, Any]]:
    found = {name: dict(table) for name, table in BUILT_IN.items()}
    for name, table in read_table(config, "agents").items():
        if not (
            isinstance(table, Mapping) and re.fullmatch(r"[A-Za-z0-9][\w-]{0,23}", name, re.ASCII)
        ):
            raise ConfigError(
                f"agents.{values.quoted(name)} in the config file must be a table, with a name of"
                " up to 24 letters, digits and dashes"
            )
        own = {key.strip().lower().replace("-", "_"): value for key, value in table.items()}
        found[name.lower()] = found.get(name.lower(), {}) | own
    return found


def _parsed(key: str, value: Any) -> Any:
    if key in ("login", "allow", "env"):
        return OPTIONS["env" if key == "env" else "allow"].parser(value)
    if key == "apis":
        apis = [value] if isinstance(value, Mapping) else value
        if not (isinstance(apis, list) and all(map(_is_api, apis))):
            raise ValueError(
                'must list tables such as { url = "https://api.example.com", from = "MY_KEY",'
                ' header = "Authorization", prefix = "Bearer" }'
            )
        return tuple(apis)
    if isinstance(value, list) and all(isinstance(it, str) for it in value):
        value = shlex.join(value) if key == "command" else "\n".join(value)
    if not isinstance(value, str) or "\0" in value:
        raise ValueError("must be text, or a list of it")
    value = value.strip()
    try:
        if key == "command" and not shlex.split(value):
            raise ValueError
    except ValueError:
        raise ValueError("must name a program, with every quote closed") from None
    return value


def _is_api(api: object) -> bool:
    return (
        isinstance(api, Mapping)
        and all(key in _API_FIELDS and isinstance(it, str) for key, it in api.items())
        and "url" in api
        and ("from" in api) == ("header" in api)
    )


def _url(api: Mapping[str, str]) -> str:
    return os.environ.get(api.get("url_from", ""), "").strip() or api["url"]


def _place(api: Mapping[str, str]) -> str:
    """As a rule. The URL goes into the sandbox, so it must hold no secret."""
    try:
        parts = urlsplit(_url(api))
        if parts.hostname and parts.scheme in ("http", "https") and "@" not in parts.netloc:
            return authority(parts.hostname, parts.port)
    except ValueError:
        pass
    source = api["url_from"] if _url(api) != api["url"] else "an agent's url"
    raise ConfigError(
        f"{source} must be a URL with no login in it, such as https://api.example.com"
    )
