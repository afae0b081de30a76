"""Options as JSON: all of them travel, no secret is stored, and what arrives is not trusted."""

import json
from dataclasses import fields, replace

import pytest

from fumehood import ConfigError, Credential, RateLimiter
from fumehood.manager import codec
from fumehood.options import Options, resolve
from fumehood.options.services import Service
from fumehood.options.tokens import Tokens

SECRET = "canary-" + "s" * 32
PLAIN = {
    "backend": "docker",
    "profile": "strict",
    "image": "python:3.12-slim",
    "timeout": None,
    "cpus": 1.5,
    "file_roots": ["/tmp"],
    "env": {"COLOUR": "a,b=c"},
    "preload": ["json"],
    "packages": ["pandas>=2,<3", "npm:lodash"],
    "labels": {"team": "é"},
    "mounts": ["/srv/data:/data:rw"],
    "workspace": "/srv/project",
    "withhold": ["a,b", "!c"],
    "allow": ["GET api.example.com/v1/*", "@pip"],
    "hosts": {"db.internal": "10.0.0.5"},
    "max_upload": 0,
    "readonly_root": False,
    "user": "1000:1000",
    "tenant": "acme",
    "rate_limiter": "rate=10/m,burst=2",
    "setup": ["echo one, two"],
    "services": [Service("serve", name="web", port=80, timeout=None)],
    "snapshot_expiry": "none",
    "idle_timeout": "5m",
}


def with_secrets():
    return resolve(
        {
            "credentials": [
                Credential("api.example.com:8443", "x-key", SECRET, methods="GET", path="/v1/*"),
                Credential.basic("git.example.com", SECRET, SECRET, env="GIT_LOGIN"),
            ],
            "tokens": Tokens(SECRET, audience="api.example.com"),
            "env": {"API_KEY": SECRET, "DB": f"postgres://me:{SECRET}@db/x", "COLOUR": "red"},
            "api_key": SECRET,
        }
    )


def through_json(document):
    return json.loads(json.dumps(document))


@pytest.mark.parametrize("keywords", [{}, PLAIN], ids=["defaults", "many"])
def test_options_come_back_as_they_were(keywords):
    options = resolve(keywords)
    assert codec.from_wire(through_json(codec.to_wire(options))) == options
    assert codec.from_stored(through_json(codec.to_stored(options))) == options


def test_secrets_are_sent():
    sent = with_secrets()
    got = codec.from_wire(through_json(codec.to_wire(sent)))
    for one, other in zip(sent.credentials, got.credentials, strict=True):
        assert all(getattr(one, slot) == getattr(other, slot) for slot in Credential.__slots__)
    assert (got.tokens._secret, got.env, got.api_key) == (SECRET, sent.env, None)


def test_no_secret_is_stored():
    stored = codec.to_stored(with_secrets())
    assert SECRET not in json.dumps(stored)
    got = codec.from_stored(stored)
    assert (got.credentials, got.tokens, got.env) == ((), None, {"COLOUR": "red"})


def test_functions_travel_only_by_reference():
    options = resolve(
        {
            "functions": {"ask": print},
            "hooks": [repr],
            "credentials": [Credential("example.com", "x-key", input)],
            "rate_limiter": RateLimiter(max_live=2),
        }
    )
    with pytest.raises(ConfigError, match="cannot be sent"):
        codec.to_wire(options)
    document = through_json(codec.to_wire(options, lambda kind, function: function.__name__))
    with pytest.raises(ConfigError, match="cannot be used from here"):
        codec.from_wire(document)
    got = codec.from_wire(document, lambda kind, name: {"print": abs, "repr": len}.get(name, max))
    assert (got.functions, got.hooks, got.credentials[0]._secret) == ({"ask": abs}, (len,), max)
    assert got.rate_limiter.max_live == 2


@pytest.mark.parametrize(
    "said",
    [
        {"credentials": "host=example.com,header=x-key,from=CANARY"},
        {"credentials": [{"host": "example.com", "header": "x-key", "from": "CANARY"}]},
        {"tokens": {"audience": "example.com", "from": "CANARY"}},
        {"hooks": ["os:getcwd"]},
        *({name: "x"} for name in ("storage", "owner", "binds", "api_key", "asked", "nonsense")),
    ],
    ids=str,
)
def test_what_is_received_cannot_name_anything_of_the_receivers(said, monkeypatch):
    monkeypatch.setenv("CANARY", SECRET)
    with pytest.raises(ConfigError):
        codec.from_wire({"version": 1, "options": said, "asked": []})


@pytest.mark.parametrize("name", codec.NAMES)
def test_a_value_of_any_shape_is_parsed_or_refused(name):
    for value in (None, True, -1, 1e400, "\0", [], [None], [[{}]], {}, {"a": {"b": 1}}):
        try:
            options = codec.from_wire({"version": 1, "options": {name: value}, "asked": []})
        except ConfigError as error:
            assert "\n" not in str(error)
        else:
            assert codec.from_wire(codec.to_wire(options)) == options


def test_a_newer_version_is_refused():
    with pytest.raises(ConfigError, match=r"version 2.*upgrade"):
        codec.from_stored({**codec.to_stored(Options()), "version": 2})


def test_internal_fields_stay_at_home():
    internal = {field.name for field in fields(Options)} - {*codec.NAMES, "asked", "engine"}
    internal -= {"python"}  # The holder needs it, and a server ignores it.
    options = replace(Options(), **dict.fromkeys(internal - {"provider_keys", "routing"}, "canary"))
    assert "canary" not in json.dumps([codec.to_wire(options), codec.to_stored(options)])
    for name in ("provider_keys", "routing"):
        held = replace(options, **{name: {"name": "canary"}})
        assert "canary" in json.dumps(codec.to_wire(held))  # The daemon needs it.
        assert "canary" not in json.dumps(codec.to_stored(held))
