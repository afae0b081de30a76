"""What the providers' back ends decide without a provider: lines, variables, refusals, claims."""

import asyncio
import json
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from fumehood import BackendUnavailable, ConfigError, PolicyDenied
from fumehood.backends import registry
from fumehood.backends.providers import carrier, plan, settings
from fumehood.backends.providers.backend import DaytonaBackend, E2BBackend
from fumehood.backends.providers.carrier import FROM_GUEST, TO_GUEST, Gap, Ledger
from fumehood.backends.providers.daytona import DaytonaMachine, recipe
from fumehood.backends.providers.e2b import E2BMachine
from fumehood.backends.providers.machine import Report
from fumehood.backends.providers.settings import Settings
from fumehood.manager import codec
from fumehood.options import resolve

BACKENDS = {"e2b": E2BBackend(), "daytona": DaytonaBackend()}
NOWHERE = "http://127.0.0.1:9"


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    """No test here may get as far as a call."""
    monkeypatch.setattr("fumehood.backends.providers.machine.Api", None)
    monkeypatch.setattr(settings, "_lent", {})
    for provider, names in settings._NAMES.items():
        for name in names:
            monkeypatch.delenv(f"{provider.upper()}_{name}", raising=False)
        monkeypatch.setenv(f"{provider.upper()}_API_URL", f"{NOWHERE}/{provider}")
        monkeypatch.setenv(f"{provider.upper()}_API_KEY", f"key-of-{provider}")


@pytest.mark.parametrize(
    ("shown", "flushes"),
    [
        ({"state": "paused", "pauseMode": "filesystem"}, False),
        ({"state": "paused", "pauseMode": "full"}, True),
        ({"state": "paused"}, True),
        ({"state": "running", "pauseMode": "filesystem"}, True),
    ],
)
async def test_a_restart_at_e2b_first_flushes_what_may_be_only_in_memory(
    monkeypatch, shown, flushes
):
    async def call(method, path, body=None, **_):
        if method == "POST":
            calls.append((path.rpartition("/")[2], body.get("memory")))
        return SimpleNamespace(status=200, body=shown)

    api = SimpleNamespace(call=call, field=lambda body, name, _: body[name])
    monkeypatch.setattr("fumehood.backends.providers.machine.Api", lambda *_: api)
    monkeypatch.setattr(E2BMachine, "_adopt", lambda *_: None)
    machine, calls = E2BMachine(Settings.find("e2b")), []
    await machine.restart()
    assert calls == [("connect", None), ("pause", False)] * flushes + [("connect", None)]


def test_the_large_preset_fits_a_usual_daytona_account_and_a_given_disk_is_asked_for():
    assert recipe(resolve({"resources": "large"}))["disk"] == 10
    assert recipe(resolve({"resources": "large", "disk": "30g"}))["disk"] == 30


def test_a_key_gets_no_image_by_daytonas_own_logins():
    options = replace(resolve({"image": "registry.example.com/private:1"}), owner="key")
    with pytest.raises(PolicyDenied, match="--grant image=NAME"):
        DaytonaMachine.check(Settings.find("daytona"), options)
    granted = replace(options, granted_images=(options.image,))
    DaytonaMachine.check(Settings.find("daytona"), granted)


@pytest.mark.parametrize("seed", range(20))
def test_lines_that_are_lost_repeated_damaged_and_echoed_still_give_each_byte_once(seed):
    chance = random.Random(seed)
    ends = [Ledger(TO_GUEST, FROM_GUEST), Ledger(FROM_GUEST, TO_GUEST)]
    sent, heard = [chance.randbytes(600_000) for _ in ends], [bytearray(), bytearray()]
    for end, data in zip(ends, sent, strict=True):
        end.unconfirmed += data
    for _ in range(400):
        side = chance.randrange(2)
        text = ends[side].take()
        at = chance.randrange(len(text))
        harms = [b"", text * 2, text[:at], text[at:], text[:at] + b"A" + text[at + 1 :]]
        text = chance.choice([text, text.replace(b"\n", b"\r\n"), b"sudo: noise\n" + text, *harms])
        try:
            ends[1 - side].hear(text[:at], heard[side])
            ends[1 - side].hear(text[at:], heard[side])
            ends[side].hear(text, heard[1 - side])
        except Gap:
            for end in ends:
                end.rewind()
        if chance.random() < 0.3:
            for end in ends:
                end.rewind()
    assert heard == sent
    assert not any(end.unconfirmed for end in ends)


@pytest.mark.parametrize(
    "text",
    [
        carrier.line(FROM_GUEST, 1, 0, b"after a gap"),
        carrier.line(FROM_GUEST, -1, 0, b"before the start"),
        carrier.line(FROM_GUEST, 0, 1, b"confirms what was never sent"),
        b"x" * (carrier.LONGEST_LINE + 1),
    ],
    ids=range(4),
)
def test_an_impossible_line_ends_the_connection(text):
    with pytest.raises(Gap):
        Ledger(TO_GUEST, FROM_GUEST).hear(text, bytearray())


@pytest.mark.parametrize(
    ("name", "variable", "value", "keywords"),
    [
        ("e2b", "E2B_API_KEY", " ", {}),
        ("e2b", "E2B_API_KEY", "two secret words", {}),
        ("e2b", "E2B_TEMPLATE_SMALL", "", {}),
        ("e2b", "E2B_TEMPLATE_LARGE", "", {"resources": "large"}),
        ("e2b", "E2B_API_URL", "https://me:secret@example.com", {}),
        ("daytona", "DAYTONA_API_KEY", "", {}),
        ("daytona", "DAYTONA_API_URL", "ftp://example.com", {}),
        ("daytona", "DAYTONA_AUTO_ARCHIVE_MINUTES", "a day", {}),
        ("daytona", "DAYTONA_SNAPSHOT", "two\nlines", {}),
    ],
)
def test_a_missing_or_bad_variable_is_named(monkeypatch, name, variable, value, keywords):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ConfigError, match=variable) as caught:
        asyncio.run(registry.create_on(name, resolve(keywords)))
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize(
    "keywords",
    [
        {"user": "root"},
        {"capabilities": ["CHOWN"]},
        {"runtime": "runsc"},
        {"readonly_root": False},
        {"image": "sha256:" + "0" * 64},
        {"allowed_images": ["registry.example.com"]},
        {"labels": {"fumehood-id": "mine"}},
    ],
    ids=min,
)
def test_an_option_that_cannot_hold_is_refused_by_name(name, keywords):
    with pytest.raises(ConfigError, match=f"the {name} back end cannot honour '{min(keywords)}'"):
        asyncio.run(registry.create_on(name, resolve(keywords)))


def test_gc_asks_no_provider_unless_it_is_the_chosen_back_end():
    assert [asyncio.run(it.collect_garbage()) for it in BACKENDS.values()] == [[], []]


def test_sandbox_traffic_follows_an_api_of_the_users_own():
    assert Settings.find("e2b").values["SANDBOX_URL"] == f"{NOWHERE}/e2b"


def test_a_key_is_sent_but_not_stored_and_goes_only_to_its_own_address(monkeypatch):
    stored = Settings.find("e2b").to_json()
    options = replace(resolve({}), engine=stored, provider_keys=settings.own_keys())
    assert "key-of" not in json.dumps(codec.to_stored(options)) + repr(options)
    monkeypatch.setenv("E2B_API_URL", f"{NOWHERE}/other")
    with pytest.raises(ConfigError, match="set E2B_API_KEY"):
        Settings.find("e2b", stored)
    settings.lend({f"{NOWHERE}/e2b": "a-later-key"})
    assert Settings.find("e2b", stored).key == "a-later-key"
    settings.lend(codec.from_wire(codec.to_wire(options)).provider_keys)
    settings.lend({f"{NOWHERE}/e2b": "another-account"})
    assert Settings.find("e2b", stored).key == "key-of-e2b"


def gaps(kind, keywords=None, memory=1 << 30, cpus=1, **found):
    facts = dict.fromkeys(("root", "namespaces", "readonly", "unplugged", "filtered"), True)
    machine = SimpleNamespace(**{it: getattr(kind, it) for it in dir(kind) if it[0] != "_"})
    claims = plan.Plan(resolve(keywords or {}), "id").protections(
        machine, Report(memory, cpus, True, True, "base"), plan.Facts(**{**facts, **found})
    )
    return {name for name, it in claims.items() if not it.enforced}


def test_the_claims_follow_what_the_machine_is():
    powers = {"privileges", "syscalls", "pids"}
    assert gaps(E2BMachine) == gaps(DaytonaMachine) == set()
    assert gaps(DaytonaMachine, {"memory": "512m"}) == {"memory"}  # A poll is no limit.
    assert gaps(DaytonaMachine, {"resources": "small"}) == {"disk"}  # It is not a tmpfs.
    assert gaps(DaytonaMachine, {"resources": "small", "memory": "256m"}) == {"memory", "disk"}
    assert (
        gaps(E2BMachine, {"memory": "512m"}) == gaps(DaytonaMachine, memory=2 << 30) == {"memory"}
    )
    assert gaps(E2BMachine, cpus=2) == gaps(E2BMachine, {"cpus": 0.5}) == {"cpus"}
    assert gaps(E2BMachine, namespaces=False) == {"disk"}
    assert gaps(E2BMachine, namespaces=False, root=False, filtered=False) == {*powers, "disk"}
    assert gaps(DaytonaMachine, namespaces=False) == {*powers, "disk"}


@pytest.mark.parametrize(("is_shut", "is_private"), [(False, True), (True, False)])
def test_a_machine_that_is_open_either_way_is_refused(is_shut, is_private):
    with pytest.raises(BackendUnavailable, match="no code was run"):
        plan.Plan(resolve({}), "id").check_machine("e2b", Report(1, 1, is_shut, is_private, ""))
