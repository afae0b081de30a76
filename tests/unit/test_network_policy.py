"""Rules, addresses, paths, masking and presets. Nothing here touches the network."""

import asyncio
import os
import pickle
import posixpath
import ssl
import threading
from ipaddress import IPv6Address, ip_address
from urllib.parse import unquote, urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fumehood import ConfigError, Credential
from fumehood.firewall import connection, dial, paths, presets, tls
from fumehood.firewall.authority import Authority
from fumehood.firewall.masking import Masker, Secrets
from fumehood.firewall.pipes import STEP, TURN, PacedPipe, SocketPipe, Turns
from fumehood.firewall.policy import CappedPolicy, Policy
from fumehood.options import parse_option, resolve
from fumehood.options.network_hosts import canonical_host

names = st.lists(st.sampled_from(["a", "b", "ab"]), min_size=1, max_size=3).map(".".join)
ports = st.sampled_from([80, 443, 5432])
segments = st.sampled_from(["v1", "x", "..", ".", "%2e%2E", "..%2f", "%252e%252e", "..;", "", "\\"])
request_paths = st.lists(segments, max_size=6).map(lambda parts: "/" + "/".join(parts))
rules = st.builds(
    "{}{}{}{}".format,
    st.sampled_from(["", "", "GET ", "POST "]),
    names | names.map("*.{}".format) | st.just("*"),
    st.sampled_from(["", ":443", ":5432", ":*"]),
    st.sampled_from(["", "", "/v1/*", "/x"]),
)


def policy(allow, deny=(), **more):
    return Policy(parse_option("allow", allow), parse_option("deny", deny), **more)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (" API.Example.com. ", ["api.example.com"]),
        ("a.test, b.test c.test", ["a.test", "b.test", "c.test"]),
        ("https://me:pw@A.test/?q=1", ["a.test:443"]),
        ("postgres://me:pw@db.test/name", ["db.test:5432"]),
        ("faß.test", ["xn--fa-hia.test"]),
        ("post|get  a.test/v1/*", ["GET|POST a.test/v1/*"]),
        ("* a.test/v1/*", ["* a.test/v1/*"]),
        ("[FD00::0001]:443, fd00::/8, ::ffff:10.0.0.1", ["[fd00::1]:443", "fd00::/8", "10.0.0.1"]),
        ("[fd00::/8]:5432, 10.0.0.0/8:*, @PIP", ["[fd00::/8]:5432", "10.0.0.0/8:*", "@pip"]),
    ],
)
def test_rules_mean_what_was_meant(written, meant):
    assert list(parse_option("allow", written)) == meant == list(parse_option("allow", meant))


@pytest.mark.parametrize(
    "rule",
    [
        "a.*.test",
        "*a.test",
        "*.",
        "a.test:0",
        "a.test:",
        "10.0.0.1/8",
        "010.0.0.1",
        "@gem",
        "FETCH a.test/x",
        "GET a.test/../x",
        "GET a.test/x?y",
        "https://me:hunter2@a..test",
        "/x",
    ],
)
def test_a_malformed_rule_shows_the_forms(rule):
    with pytest.raises(ConfigError, match="rules look like") as caught:
        resolve({"allow": [rule]})
    assert "hunter2" not in str(caught.value)


@given(rules | st.text("aG.*:/[]@%1 ,|?é\n", max_size=14))
def test_any_text_is_refused_or_has_one_spelling(text):
    try:
        spelled = parse_option("allow", text)
    except ConfigError:
        return
    assert parse_option("allow", spelled) == spelled


def test_wildcards_and_ports():
    rules = policy(["*.svc.test", "db.test:5432"])
    hosts = ["a.svc.test", "a.b.svc.test", "svc.test", "asvc.test", "db.test"]
    assert [host for host in hosts if rules.connection(host, 443).allowed] == hosts[:2]
    assert [host for host in hosts if rules.connection(host, 5432).allowed] == ["db.test"]


@given(st.lists(rules), rules, names, ports, request_paths)
def test_deny_wins_and_never_opens(allow, rule, host, port, path):
    def allows(*lists):
        return policy(*lists).request(host, port, "GET", paths.resolve(path)).allowed

    assert not allows([], allow)
    assert allows(allow) >= allows(allow, [rule])
    assert allows(allow) == allows(allow[::-1])
    assert not (allows([rule]) and allows([*allow, rule], [rule]))


@given(request_paths)
def test_no_reading_of_an_allowed_path_leaves_the_rule(path):
    sent = paths.resolve("/v1" + path)
    if policy(["*", "GET a/v1/*"]).request("a", 443, "GET", sent).allowed:
        lenient = unquote(unquote(sent)).replace("\\", "/").replace(";", "")
        assert urlsplit(sent).path == sent
        assert (posixpath.normpath(lenient).lstrip("/") + "/").startswith("v1/")
    else:
        assert paths.is_ambiguous(sent) or not sent.lstrip("/").startswith("v1/")


@pytest.mark.parametrize(
    ("path", "is_allowed"),
    [("/a.json", True), ("/a;v=1/b.json", True), ("/admin;.json", False), ("/\\x/a.json", False)],
)
def test_a_path_must_match_however_it_is_read(path, is_allowed):
    assert policy("GET a/*.json").request("a", 443, "GET", path).allowed == is_allowed


def test_a_path_is_never_sent_so_that_it_reads_as_a_host():
    assert {paths.resolve(path) for path in ("//v1/admin", "/x/..///v1/admin")} == {"/v1/admin"}


@pytest.mark.parametrize(
    ("block", "metadata", "neighbour"),
    [
        ("100.64.0.0/10", "100.100.100.200", "100.100.100.1"),
        ("169.254.0.0/16", "169.254.169.254", "169.254.1.1"),
        ("fd00::/8", "fd00:ec2::254", "fd00::1"),
        ("64:ff9b::/96", "64:ff9b::a9fe:a9fe", "64:ff9b::102:304"),
    ],
)
def test_a_range_does_not_open_the_metadata_address_in_it(block, metadata, neighbour):
    assert policy(["a", block]).address("a", 80, ip_address(neighbour)).allowed
    assert not policy(["a", block]).address("a", 80, ip_address(metadata)).allowed
    assert policy(["a", metadata]).address("a", 80, ip_address(metadata)).allowed


@pytest.mark.parametrize("star", ["*", "GET *", "*:22"])
@pytest.mark.parametrize("host", ["localhost", "db.test"])
def test_a_star_adds_no_ports_to_a_private_host(star, host):
    address, pins = ip_address("127.0.0.1"), {"db.test": "127.0.0.1"}
    rules = policy([star, f"{host}:5432"], hosts=pins)
    assert [rules.address(host, port, address).allowed for port in (5432, 22)] == [True, False]
    assert policy([star], hosts=pins).address(host, 22, address).allowed == (host in pins)


CLOSED = ["127.0.0.0/8", "10.0.0.0/8", "172.16.0.0/12", "169.254.0.0/16", "100.64.0.0/10"]


@given(st.sampled_from(CLOSED).flatmap(lambda block: st.ip_addresses(network=block)))
def test_private_addresses_stay_closed_in_any_spelling(address):
    wide, number = policy(["*", "a", "0.0.0.0/0", "::/0"]), int(address)
    for text in (str(number), hex(number), f"0{number:o}", f"[::ffff:{address}]"):
        assert canonical_host(text) == str(address)
    wrapped = [IPv6Address(f"{prefix}{address}") for prefix in ("::ffff:", "64:ff9b::", "::")]
    for form in (address, *wrapped, IPv6Address(0x2002 << 112 | number << 80)):
        assert not wide.address("a", 443, form).allowed
    assert wide.address("a", 443, ip_address("1.2.3.4")).allowed
    assert policy(["a", str(address)]).address("a", 443, address).allowed
    assert not policy(["a", f"{address}:1"]).address("a", 443, address).allowed
    pinned = policy(["a", "b"], hosts={"a": str(address)})
    assert [pinned.address(host, 443, address).allowed for host in "ab"] == [True, False]
    assert not policy("a", str(address), hosts=pinned.pins).address("a", 443, address).allowed


@given(st.lists(st.sampled_from([b"sec", b"ret", b"secret", b"\n", b"s", b"x"])), st.booleans())
def test_masking_does_not_depend_on_the_cuts(pieces, pausing):
    masker = Masker([b"secret"])
    passed = b"".join(masker.feed(it) + (masker.pause() if pausing else b"") for it in pieces)
    assert passed + masker.finish() == b"".join(pieces).replace(b"secret", b"******")


@pytest.mark.parametrize(
    ("value", "echoed"),
    [
        ("Api-Key 0123456789", b"0123456789"),
        ("session=0123456789abcdef; a=b", b"0123456789abcdef"),
        ("correct horse", b"correct horse"),
    ],
)
def test_the_key_within_a_value_is_masked(value, echoed):
    secrets = Secrets()
    secrets.remember(value)
    assert Masker(secrets.spellings).finish(b"<%s>" % echoed) == b"<%s>" % (b"*" * len(echoed))


def test_what_is_held_back_says_nothing_of_the_secret():
    assert len(Masker([b"secret"]).feed(b"guess: se")) == len(
        Masker([b"secret"]).feed(b"guess: xy")
    )


@given(st.integers(1, 200))
def test_the_server_name_is_found_across_records(size):
    outgoing = ssl.MemoryBIO()
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(
        ssl.MemoryBIO(), outgoing, False, "a.test"
    )
    with pytest.raises(ssl.SSLWantReadError):
        client.do_handshake()
    hello = outgoing.read()[5:]
    parts = [hello[start : start + size] for start in range(0, len(hello), size)]
    records = b"".join(b"\x16\x03\x01" + len(part).to_bytes(2) + part for part in parts)
    reader = connection.Hello()
    names = [reader.feed(records[start : start + 1]) for start in range(len(records))]
    assert (set(names[:-1]), names[-1], reader.opening) == ({None}, "a.test", records)


def test_http_that_starts_slowly_or_oddly_is_noticed():
    watch = connection.LateOpening()
    pieces = [b"\r\nget /", b"x" * 100_000, b" HTTP/1", b".1\r\n"]
    assert [watch.turns_out_web(piece) for piece in pieces] == [False, False, False, True]
    assert not connection.LateOpening().turns_out_web(b"GET key\r\n")


@pytest.mark.parametrize("ending", [b"1" + b" " * 99, b"0" * 99 + b"1"])
def test_a_padded_version_is_still_http(ending):
    line = b"GET /%s HTTP/1.%s" % (b"x" * 40, ending)
    watch = connection.LateOpening()
    assert connection.protocol_of(line + b"\r\n") == "http"
    assert [watch.turns_out_web(piece) for piece in (line, b"\r\n")] == [False, True]


async def test_busy_connections_leave_the_loop_to_others():
    turns, done, steps = Turns(), [], TURN // STEP

    async def work():
        for _ in range(4 * steps):
            await turns.take()
            done.append(None)

    workers, between = asyncio.gather(*(work() for _ in range(50))), []
    while not workers.done():
        await asyncio.sleep(0)
        between.append(len(done))
        done.clear()
    assert (sum(between), max(between)) == (200 * steps, steps)


async def test_a_paced_pipe_gives_all_its_bytes_a_turn_at_a_time():
    inner, data = SocketPipe(), os.urandom(2 * TURN + 1)
    inner.unread(data)
    inner.eof_received()
    paced = PacedPipe(inner, Turns())
    assert [await paced.read() for _ in range(4)] == [data[:TURN], data[TURN:-1], data[-1:], b""]


async def test_lookups_whose_clients_left_do_not_pile_up(monkeypatch):
    answer = threading.Event()
    monkeypatch.setattr(dial, "lookup", lambda name: answer.wait(30) and ["1.2.3.4"])
    resolver = dial.Resolver()
    for _ in range(100):
        lookup = asyncio.create_task(resolver.resolve("slow.test"))
        await asyncio.sleep(0)
        lookup.cancel()
    waiting = resolver._threads._work_queue.qsize()
    answer.set()
    assert waiting <= 4
    assert await resolver.resolve("a.test") == [ip_address("1.2.3.4")]


def test_a_credential_keeps_its_secret_and_opens_nothing(monkeypatch):
    credential = Credential("A.test", "x-api-key", "hunter2\n")
    assert "hunter2" not in repr(resolve({"credentials": [credential]}))
    with pytest.raises(TypeError):
        pickle.dumps(credential)
    policy("a.test:8443").require_allowed([credential])
    with pytest.raises(ConfigError, match=r"add 'a\.test' to `allow`"):
        policy("b.test").require_allowed([credential])
    for wrong in [("*", "k", "hunter2"), ("a.test", "Host", "hunter2"), ("a", "k", "hunter2\r\nx")]:
        with pytest.raises(ConfigError) as caught:
            Credential(*wrong)
        assert "hunter2" not in str(caught.value)
    monkeypatch.setenv("TOKEN", "hunter2")
    fields = "host=a.test,header=k,from=TOKEN"
    assert parse_option("credentials", fields)[0].host == "a.test"
    with pytest.raises(ConfigError):  # A keyword may not read the host's variables.
        resolve({"credentials": [fields]})


def test_a_request_that_echoes_gets_no_credential():
    rules = policy("a.test", credentials=[Credential("a.test", "x-api-key", "hunter2")])
    given = [rules.credentials_for("a.test", 443, it, "/") for it in ("GET", "TRACE", "trace")]
    assert list(map(len, given)) == [1, 0, 0]


def test_trust_refuses_what_is_no_certificate(tmp_path):
    (tmp_path / "empty.pem").write_text("hello")
    for name in ("empty.pem", "missing.pem", "."):
        with pytest.raises(ConfigError, match="cannot trust"):
            tls.read([str(tmp_path / name)])


@pytest.mark.parametrize(
    ("no_proxy", "is_used"),
    [("", True), ("xa.test", True), (".test", False), ("*", False), ("1.2.0.0/16", False)],
)
def test_no_proxy_is_honoured(no_proxy, is_used):
    variables = {"https_proxy": "proxy.test:3128", "no_proxy": no_proxy}
    proxy = dial.proxy_for(variables, "https", "a.test", 443, [ip_address("1.2.3.4")])
    assert bool(proxy) == is_used


def test_presets_follow_the_tools_configuration(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.upper().startswith(("PIP_", "UV_", "NPM_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    assert {"pypi.org", "download.pytorch.org"} <= set(presets.expand(["@pip"], {}).rules)

    monkeypatch.setattr(presets, "APT_FOLDER", str(tmp_path))
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    (tmp_path / "pip.conf").write_text("[global]\nindex-url = https://me:pw@py.test:8443/simple")
    (tmp_path / ".npmrc").write_text("registry=https://js.test/\n@my:registry=https://my.test/")
    (tmp_path / "sources.list").write_text("deb http://deb.test/d x main\n# deb http://no.test/ x")
    found = presets.expand(["@pip", "@npm", "@apt"], {})
    assert {"py.test:8443", "js.test", "my.test", "deb.test"} <= set(found.rules)
    assert "no.test" not in found.rules
    assert found.variables["PIP_INDEX_URL"] == "https://py.test:8443/simple"
    assert "own.test" in presets.expand(["@pip"], {"PIP_INDEX_URL": "http://own.test/s"}).rules


@pytest.mark.parametrize(
    ("index", "others", "allowed"),
    [
        ("py.test", [], "read"),
        ("py.test", ["py.test"], "read post body"),
        ("py.test", ["*"], "read post body"),
        ("py.test", ["py.test:22"], "read ssh"),
        ("py.test", ["POST py.test/a"], "read post"),
        ("py.test", ["GET py.test/b"], ""),
        ("10.0.0.5", ["*"], "read"),
    ],
)
def test_a_preset_narrows_no_other_rule_and_widens_none(index, others, allowed, monkeypatch):
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    rules = presets.expand(["@pip", *others], {"PIP_INDEX_URL": f"https://{index}/"}).allow
    for it in (Policy(rules), CappedPolicy(rules, [index, f"{index}:22"])):
        verdicts = {
            "read": it.request(index, 443, "GET", "/a"),
            "post": it.request(index, 443, "POST", "/a", sends=True),
            "body": it.request(index, 443, "GET", "/a", sends=True),
            "ssh": it.connection(index, 22),
        }
        expected = {*allowed.split(), *(["ssh"] if (index, others) == ("py.test", ["*"]) else [])}
        assert {name for name, verdict in verdicts.items() if verdict.allowed} == expected
        assert it.checks_requests(index, 443) == ("body" not in allowed)


async def test_there_are_roots_where_python_finds_none(monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "missing.pem"))
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
    monkeypatch.setattr(tls, "_USUAL_BUNDLES", [os.devnull])
    assert ssl.get_default_verify_paths().cafile is None
    assert tls.system_roots().count(b"BEGIN CERTIFICATE") > 50
    assert (await tls.verifying_context(b"")).cert_store_stats()["x509_ca"] > 50
    (tmp_path / "0123abcd.0").write_bytes(own := Authority().certificate)
    assert tls.system_roots() == own
