"""What a key may ask for, and what the firewall lets out under its ceiling. Nothing is dialled."""

import dataclasses
import json
from ipaddress import ip_address

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fumehood import ConfigError, Credential, PolicyDenied
from fumehood.attempts import AttemptLog
from fumehood.firewall.gate import Gate
from fumehood.firewall.policy import CappedPolicy
from fumehood.firewall.policy import Policy as Firewall
from fumehood.manager import codec
from fumehood.options import Options, parse_option, python, remote, resolve
from fumehood.options.table import OPTIONS
from fumehood.server import policy
from fumehood.server.keys import Key, KeyStore

RULES = parse_option(
    "allow",
    """*, *:22, *.example.com, a.example.com, a.example.com:22, b.a.example.com:*, example.org,
    localhost:80, 10.0.0.0/8, 10.1.0.0/16:22, 10.1.2.3, 0.0.0.0/0, 127.0.0.1:80, 169.254.169.254,
    169.254.0.0/16, 8.8.8.8, fc00::/7, GET a.example.com/v1/*, POST *.example.com/v2""",
)
HOSTS = "a.example.com b.a.example.com example.org localhost 10.1.2.3 8.8.8.8 169.254.169.254"
ADDRESSES = "8.8.8.8 10.1.2.3 127.0.0.1 169.254.169.254 fc00::1"
some_rules = st.lists(st.sampled_from(RULES), max_size=4)
attempts = st.tuples(
    st.sampled_from(HOSTS.split()),
    st.sampled_from([22, 80, 443]),
    st.sampled_from(ADDRESSES.split()).map(ip_address),
    st.sampled_from(["GET", "POST"]),
    st.sampled_from(["/", "/v1/x", "/v2"]),
)
REACHING = {
    "hibernate": True,
    "sudo": True,
    "toolchains": True,
    "mounts": ["/srv/data:/data"],
    "hosts": {"db.example.com": "10.0.0.5"},
    "trust": ["/srv/ca.pem"],
    "image": "/srv/image.tar",
    "runtime": "runc",
    "backend": "docker",
    "capabilities": ["CHOWN"],
    "syscalls": ["ptrace"],
    "user": "root",
    "agent_user": "agent",
    "readonly_root": False,
    "docker": True,
    "packages": ["pandas"],
    "preload": ["json"],
}


def policy_of(server=None, **key):
    return policy.Policy(Key(name="k", id="k", **key), resolve(server or {}))


def lets_out(firewall, host, port, address, method, path):
    return (
        firewall.connection(host, port).allowed
        and firewall.address(host, port, address).allowed
        and firewall.request(host, port, method, path).allowed
    )


@settings(max_examples=500, deadline=None, derandomize=True, database=None)
@given(some_rules, some_rules, attempts)
def test_only_what_both_allow_is_let_out(ceiling, allow, attempt):
    capped = CappedPolicy(ceiling, allow)
    both = lets_out(Firewall(ceiling), *attempt) and lets_out(Firewall(allow), *attempt)
    host, port = attempt[:2]
    if capped.checks_requests(host, port) == Firewall(allow).checks_requests(host, port):
        assert lets_out(capped, *attempt) == both
    assert both or not lets_out(capped, *attempt)
    if not Firewall(ceiling).connection(host, port).allowed:
        assert capped.connection(host, port).rule is None, "an `ask` could approve it"


def test_a_ceiling_keeps_private_addresses_closed():
    def reaches(*ceiling):
        capped = CappedPolicy(ceiling, ["a.example.com", "10.1.2.3"])
        return capped.address("a.example.com", 443, ip_address("10.1.2.3")).allowed

    assert (reaches("*"), reaches("*", "10.1.2.3")) == (False, True)


def test_a_proxy_gets_by_name_only_what_the_ceiling_names():
    assert not CappedPolicy(["*"], ["db.example.com"]).names("db.example.com", asked=True)
    assert CappedPolicy(["*.example.com"], ["db.example.com"]).names("db.example.com")


async def test_a_preset_cannot_be_pointed_at_a_private_address():
    options = resolve({"allow": ["@pip"], "env": {"PIP_INDEX_URL": "http://10.1.2.3/simple"}})
    for ceiling, expected in ((None, True), (("*",), False)):
        gate = Gate(AttemptLog())
        await gate.apply(dataclasses.replace(options, ceiling=ceiling))
        assert lets_out(gate.policy, "10.1.2.3", 80, ip_address("10.1.2.3"), "GET", "/") == expected


@pytest.mark.parametrize(
    ("ceiling", "within", "beyond"),
    [
        ("", "", "*, example.com, @pip"),
        ("*", "*, a.com:22, 8.8.8.0/24, @pip", "localhost, 10.0.0.0/8, 169.254.169.254, [::1]:80"),
        ("*.a.com", "b.a.com, *.b.a.com:443, GET b.a.com/x", "a.com, ba.com, b.a.com:22, *"),
        ("10.0.0.0/8:22", "10.1.2.3:22, 10.1.0.0/16:22", "10.1.2.3, 11.0.0.1:22, fc00::1"),
        ("0.0.0.0/0", "8.8.8.8", "10.1.2.3, 127.0.0.1"),
    ],
)
def test_a_rule_beyond_the_ceiling_is_refused_by_name(ceiling, within, beyond):
    ceiling = parse_option("allow", ceiling)
    assert all(policy.fits(rule, ceiling) for rule in parse_option("allow", within))
    for rule in parse_option("allow", beyond):
        with pytest.raises(PolicyDenied, match="beyond this key"):
            policy_of(allow=ceiling).vet({"allow": [rule]})


@pytest.mark.parametrize("name", policy.GRANTED)
def test_what_reaches_the_host_needs_a_grant(name):
    asked = {name: REACHING[name]}
    others = tuple(it for it in policy.GRANTED if it != name)
    with pytest.raises(PolicyDenied, match=f"no grant for that `{name}`"):
        policy_of(allow=("*",), grants=others).vet(asked)
    options = policy_of(grants=(name,)).vet(asked)
    assert getattr(options, name) == parse_option(name, REACHING[name])
    with pytest.raises(PolicyDenied):
        policy_of(former_grants=(name,)).enforce(options)
    policy_of(former_grants=(name,), grants=(name,)).enforce(options)


def test_the_dev_profile_needs_the_grants_of_what_it_sets():
    with pytest.raises(PolicyDenied, match="no grant for that `sudo`"):
        policy_of(grants=("syscalls",)).vet({"profile": "dev"})
    options = policy_of(grants=("sudo", "syscalls")).vet({"profile": "dev", "toolchains": False})
    assert (options.sudo, options.readonly_root, options.pids) == (True, False, 2048)


@pytest.mark.parametrize(
    ("grant", "good", "bad"),
    [
        ("mounts=/srv/data", "/srv/data:/d", ["/srv/data:/d:rw", "/srv/data/x", "/srv/data/.."]),
        ("Mount=/srv/data:rw", "/srv/data:/d", ["/srv/data2:/d"]),
        ("image=python:*", "python:3.12", ["python:5000/x", "node:22", "/srv/python:3.tar"]),
        ("hosts=db.test=10.0.0.5", "db.test=10.0.0.5", ["db.test=10.0.0.6", "x.test=10.0.0.5"]),
        ("capabilities=cap_chown,kill", "KILL", ["KILL,SYS_ADMIN"]),
    ],
)
def test_a_grant_holds_only_its_value(grant, good, bad):
    held = policy.parse(grant)
    name, vet = held[0].partition("=")[0], policy_of(grants=tuple(held)).vet
    vet({name: good})
    for value in bad:
        with pytest.raises(PolicyDenied):
            vet({name: value})


def test_only_an_image_that_the_operator_named_may_be_the_hosts():
    def granted(image, *held):
        one = policy_of({"image": "ours:1"}, grants=held)
        return one.enforce(one.vet({"image": image})).granted_images

    assert granted("other:1", "image") == ()
    assert granted("other:1", "image=other:*") == ("docker.io/library/other:1",)
    assert granted("ours:1") == ("docker.io/library/ours:1",)


def test_an_option_that_is_not_listed_is_closed():
    listed = set(policy.SETTABLE)
    closed = {*OPTIONS, *vars(Options()), "config"} - listed
    assert {"workspace", "audit", "unsafe_mounts", "owner", "ceiling", "storage"} <= closed
    for name in closed:
        with pytest.raises(PolicyDenied, match="the server's to set"):
            policy_of(grants=policy.GRANTED).vet({name: "x"})
    for name, value in {"storage": "ab", "workspace": "/", "granted_images": ("x",)}.items():
        with pytest.raises(PolicyDenied, match=name):
            policy_of().vet_options(Options(**{name: value}))
    routed = Options(routing={"https_proxy": "http://proxy.example.com"})
    with pytest.raises(PolicyDenied, match="routing"):
        policy_of().vet_options(routed)
    assert policy_of().enforce(routed).routing is None
    assert policy_of().vet_options(Options(owner="other", backend="remote")).owner == "k"


def test_a_client_cannot_name_or_inherit_the_servers_own(monkeypatch, tmp_path):
    (tmp_path / "canary_hook.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nf = print")
    monkeypatch.syspath_prepend(tmp_path)
    vet = policy_of(allow=("*",)).vet
    monkeypatch.setenv("FUMEHOOD_ENV", "LATE=1")
    monkeypatch.setenv("CANARY", "c" * 64)
    assert vet({}).env == {}
    for asked in (
        {"hooks": "canary_hook:f"},
        {"hooks": ["canary_hook:f"]},
        {"env": ["CANARY"]},
        {"credentials": "host=example.com,header=x,from=CANARY"},
        {"credentials": [{"host": "example.com", "header": "x", "from": "CANARY"}]},
        {"tokens": "audience=x,from=CANARY"},
    ):
        with pytest.raises((PolicyDenied, ConfigError)):
            vet(asked)
    assert not (tmp_path / "ran").exists()


def test_the_servers_credentials_need_a_grant():
    server = {"credentials": [Credential("example.com", "x-key", "canary")]}
    for held, count in (((), 0), (("credentials",), 1)):
        one = policy_of(server, allow=("*",), grants=held)
        assert len(one.enforce(one.vet({"allow": ["example.com"]})).credentials) == count
        assert one.enforce(one.vet({})).credentials == ()


def test_the_servers_credentials_go_with_the_grant():
    defaults = resolve({"credentials": [Credential("example.com", "x-key", "canary")]})
    granted, plain = (
        policy.Policy(Key(name="k", allow=("*",), grants=held), defaults)
        for held in (("credentials",), ())
    )
    options = granted.vet({})
    kept = dataclasses.replace(options, **granted.vet_update({"allow": ["*"]}, options))
    assert len(granted.enforce(kept).credentials) == 1
    assert plain.enforce(kept).credentials == ()


def test_a_stored_sandbox_is_held_to_a_server_that_has_been_tightened():
    tighter = policy_of({"isolation": "gvisor", "allowed_images": ["registry.example.com"]})
    options = tighter.enforce(policy_of().vet({}))
    assert (options.isolation, options.allowed_images) == ("gvisor", ("registry.example.com",))


def test_a_client_cannot_choose_the_servers_python():
    sent = codec.from_wire(codec.to_wire(Options(python=python.ours())))
    assert sent.python == python.ours()
    assert policy_of({}).vet_options(sent).python is None


def test_a_disk_that_the_client_worked_out_is_kept_within_the_limits():
    def disk(size, server=None, **key):
        return policy_of(server, **key).vet_options(Options(disk=size)).disk >> 20

    assert (disk(8 << 20), disk(10 << 30)) == (8, 10 << 10)
    assert disk(10 << 30, limits={"disk": 1 << 30}) == disk(10 << 30, {"disk": "1g"}) == 1024
    assert disk(Options().disk, {"memory": "4g"}) == 2048


def test_requests_can_only_tighten():
    server = {"memory": "512m", "deny": ["a.com"], "allow": ["b.com"], "isolation": "gvisor"}
    one = policy_of(server, limits={"cpus": 0.5, "lifetime": 60}, deny=("c.com",))
    options = one.vet({"deny": [], "isolation": "process"})
    assert (options.memory, options.cpus, options.lifetime) == (512 << 20, 0.5, 60)
    assert (options.allow, options.deny, options.isolation) == ((), ("a.com", "c.com"), "gvisor")
    assert one.vet({"memory": "128MiB", "profile": "strict"}).memory == 128 << 20
    assert one.vet_update({"deny": []}, options) == {"deny": ("a.com", "c.com")}
    for asked in ({"memory": "1g"}, {"cpus": 1}, {"lifetime": None}, {"resources": "large"}):
        with pytest.raises(PolicyDenied, match="at most"):
            one.vet(asked)
    with pytest.raises(PolicyDenied, match="strict"):
        policy_of({"profile": "strict"}).vet({"profile": "default"})


def test_keys_are_stored_hashed_and_versioned(tmp_path):
    store, path = KeyStore(tmp_path), tmp_path / "keys.json"
    secret = store.create(Key(name="Team"))
    assert secret[4:] not in path.read_text() and path.stat().st_mode & 0o077 == 0
    with pytest.raises(ConfigError, match="--replace"):
        store.create(Key(name="team"))
    (before,) = store.read()
    store.create(Key(name="team"), replacing=True)
    (after,) = store.read()
    assert after.id == before.id and after.sha256 != before.sha256
    for text, cause in (
        (json.dumps({"version": 2}), "upgrade"),
        ("{", "damaged"),
        ("[]", "damaged"),
    ):
        path.write_text(text)
        with pytest.raises(ConfigError, match=cause):
            store.revoke("team")
        assert path.read_text() == text


def test_a_store_of_version_one_is_read(tmp_path):
    (tmp_path / "keys.json").write_text("""{"version": 1, "keys": [{"name": "a", "id": "0f",
        "sha256": "ab", "created": 1.5, "revoked": false, "destroy": false, "allow": ["*"],
        "deny": [], "limits": {"cpus": 2}, "grants": ["docker"], "former_grants": [],
        "max_running": 1, "max_sandboxes": 2, "max_snapshots": 3, "rate": 4.0, "burst": 5}]}""")
    (key,) = KeyStore(tmp_path).read()
    assert (key.allow, key.grants, key.limits, key.burst) == (("*",), ("docker",), {"cpus": 2}, 5)


def test_a_url_has_one_spelling_and_no_login():
    assert remote.url(" HTTPS://Example.com:443/ ") == "https://example.com"
    assert remote.url("http://[::1]:7766") == "http://[::1]:7766"
    for bad in (
        "example.com",
        "ftp://example.com",
        "http://a:hunter2@example.com",
        "http://a:x",
        5,
    ):
        with pytest.raises(ConfigError) as refusal:
            parse_option("url", bad)
        assert "hunter2" not in str(refusal.value)
