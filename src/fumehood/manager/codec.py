"""Options as versioned JSON: one form for sending, and one for storing, which has no secret.

What is decoded may be hostile. Each value goes through its option's parser, and nothing in it can
make this process read a variable or a file, or import a module.
"""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

from fumehood.errors import ConfigError, FunctionError
from fumehood.options import Options, parsers, python, values
from fumehood.options.changes import check_names
from fumehood.options.network_credentials import Credential
from fumehood.options.rate_limiter import RateLimiter
from fumehood.options.table import OPTIONS, select
from fumehood.options.tokens import Tokens

VERSION = 1

Refer = Callable[[str, Callable[..., Any]], str]
"""Takes an option's name and one of its functions, and gives text that stands for the function."""
Resolve = Callable[[str, str], Callable[..., Any]]
"""Takes an option's name and that text, and gives something to call in the function's place."""

DEFAULTS = Options()
NAMES = select(lambda it: it.sent_to != "nobody")
_LONGEST_ENGINE = 8192
_MOST_HOOKS = 32


def to_wire(options: Options, refer: Refer | None = None) -> dict[str, Any]:
    """Defaults are left out, so that a peer which lacks an option is not troubled by it."""
    said = {
        name: value
        for name in NAMES
        if (value := getattr(options, name)) != getattr(DEFAULTS, name) or name in options.asked
    }
    document = _document(options, _Encoder(refer, secrets=True).encode(said))
    if options.provider_keys:
        document["provider_keys"] = dict(options.provider_keys)
    if options.routing is not None:
        document["routing"] = dict(options.routing)
    return document


def from_wire(document: object, resolve: Resolve | None = None) -> Options:
    return _options(document, _Decoder(resolve, stored=False))


def changes_to_wire(changes: Mapping[str, Any], refer: Refer | None = None) -> dict[str, Any]:
    """The parsed settings of an update."""
    return _Encoder(refer, secrets=True).encode(changes)


def changes_from_wire(document: object, resolve: Resolve | None = None) -> dict[str, Any]:
    if not isinstance(document, dict):
        raise ConfigError("an update is in a form that this fumehood does not know; upgrade it")
    check_names(document)
    return _Decoder(resolve, stored=False).decode(document)


def to_stored(options: Options) -> dict[str, Any]:
    """Defaults are kept, so that a later change to one does not change a stored sandbox."""
    return _document(options, without_secrets({name: getattr(options, name) for name in NAMES}))


def without_secrets(some: Mapping[str, Any]) -> dict[str, Any]:
    """These options as they are stored: null stands for each secret and each function."""
    return _Encoder(None, secrets=False).encode(some)


def from_stored(document: object) -> Options:
    """Whatever needs a secret, or a hook, is left out."""
    return _options(document, _Decoder(None, stored=True))


def _document(options: Options, encoded: dict[str, Any]) -> dict[str, Any]:
    asked = sorted(options.asked.intersection(NAMES))
    found = {"version": VERSION, "options": encoded, "asked": asked, "engine": options.engine}
    if options.python:
        found["python"] = options.python._asdict() | {"prefixes": list(options.python.prefixes)}
    return found


def _options(document: object, decoder: "_Decoder") -> Options:
    found = document if isinstance(document, dict) else {}
    version, encoded, asked, engine = map(found.get, ("version", "options", "asked", "engine"))
    if type(version) is int and version > VERSION:
        raise ConfigError(
            f"the sandbox's options have version {values.quoted(version)}, and this fumehood reads"
            f" version {VERSION}; upgrade fumehood"
        )
    if not (
        version == VERSION
        and isinstance(encoded, dict)
        and isinstance(asked, list)
        and all(name in NAMES for name in asked)
        and (engine is None or (isinstance(engine, str) and len(engine) <= _LONGEST_ENGINE))
    ):
        raise ConfigError(
            "the sandbox's options are in a form that this fumehood does not know; upgrade it"
        )
    keys = found.get("provider_keys", {})
    routing = found.get("routing")
    if not _is_texts(keys):
        raise ConfigError("a provider's key is not text; set its variable again")
    if routing is not None and not _is_texts(routing):
        raise ConfigError("the client's variables for proxies are not text; upgrade fumehood")
    decoded = decoder.decode(encoded)
    return Options(
        **decoded,
        asked=frozenset(asked),
        engine=engine,
        python=python.from_json(found.get("python")),
        provider_keys=keys,
        routing=routing,
    )


def _is_texts(found: object) -> bool:
    return isinstance(found, dict) and all(isinstance(it, str) for it in found.values())


class _Encoder:
    def __init__(self, refer: Refer | None, *, secrets: bool) -> None:
        self._refer = refer
        self._secrets = secrets

    def encode(self, some: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self._value(name, value) for name, value in some.items()}

    def _value(self, name: str, value: Any) -> Any:
        if value is None:
            return None
        if name == "env" and value and not self._secrets:
            from fumehood.audit.scrubbing import looks_secret

            return {key: None if looks_secret(key, text) else text for key, text in value.items()}
        if name == "credentials":
            return [self._credential(credential) for credential in value]
        if name == "tokens":
            secret = value._secret if self._secrets else None
            return {"secret": secret, "audience": value.audience, "lifetime": value.lifetime}
        if name == "hooks":
            return [self._function(name, hook) for hook in value]
        if name == "functions":
            return {key: self._function(name, function) for key, function in value.items()}
        if name == "rate_limiter":
            limit = value._limit if isinstance(value, RateLimiter) else value
            return asdict(limit) if limit.rate else {"max_live": limit.max_live}
        if name in ("mounts", "services"):
            return [asdict(entry) for entry in value]
        if isinstance(value, tuple):
            return list(value)
        return dict(value) if isinstance(value, Mapping) else value

    def _credential(self, credential: Credential) -> dict[str, Any]:
        described: dict[str, Any] = {
            "scope": str(credential._scope),
            "header": credential.header,
            "env": credential.env,
            "plain_http": credential.plain_http,
        }
        if not self._secrets:
            return described  # With some services, the user's name is the key.
        described.update(prefix=credential._prefix, user=credential._user)
        if callable(secret := credential._secret):
            return {**described, "function": self._function("credentials", secret)}
        return {**described, "value": secret}

    def _function(self, name: str, function: Callable[..., Any]) -> str | None:
        if not self._secrets:
            return None
        if self._refer is None:
            raise ConfigError(f"a function in `{name}` cannot be sent to this sandbox; remove it")
        return self._refer(name, function)


class _Decoder:
    def __init__(self, resolve: Resolve | None, *, stored: bool) -> None:
        self._resolve = resolve
        self._stored = stored

    def decode(self, encoded: Mapping[str, Any]) -> dict[str, Any]:
        found = {}
        for name, value in encoded.items():
            if name not in NAMES:
                raise ConfigError(
                    f"this fumehood cannot take the option {values.quoted(name)} from a client or"
                    " a store; remove it, or upgrade fumehood"
                )
            try:
                found[name] = self._value(name, value)
            except ConfigError:
                raise
            except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
                raise ConfigError(
                    f"`{name}` is in a form that this fumehood does not know; upgrade it"
                ) from None
        return found

    def _value(self, name: str, value: Any) -> Any:
        if value is None and getattr(DEFAULTS, name) is None:
            return None
        if self._stored:
            if name in ("credentials", "hooks", "tokens"):
                return getattr(DEFAULTS, name)
            if name == "env":
                value = {key: text for key, text in value.items() if text is not None}
        if name == "credentials":
            return tuple(map(self._credential, values.items(value)))
        if name == "tokens":
            return Tokens(**value)
        if name == "hooks":
            if len(value) > _MOST_HOOKS:
                raise ValueError
            return tuple(self._function(name, hook) for hook in values.items(value))
        if name == "functions":
            return parsers.host_functions(
                {key: self._function(name, it) for key, it in value.items()}
            )
        return OPTIONS[name].parse(value)

    def _credential(self, entry: Any) -> Credential:
        secret: Any = entry.get("value")
        if "function" in entry:
            secret = self._function("credentials", entry["function"])
        keywords = {"env": entry["env"], "plain_http": entry["plain_http"]}
        if entry["user"] is not None:
            return Credential.basic(entry["scope"], entry["user"], secret, **keywords)
        credential = Credential(entry["scope"], entry["header"], secret, **keywords)
        if entry["prefix"]:
            credential._prefix = credential._checked(entry["prefix"]) + " "
        return credential

    def _function(self, name: str, reference: object) -> Callable[..., Any]:
        if self._stored:
            return _absent
        if self._resolve is None or not isinstance(reference, str):
            raise ConfigError(f"a function in `{name}` cannot be used from here; remove it")
        return self._resolve(name, reference)


def _absent(*arguments: object, **keywords: object) -> None:
    """Keeps a host function's name known until its owner attaches."""
    raise FunctionError("the function's owner is not attached")
