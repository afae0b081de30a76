"""Limits that need no sandbox: each takes the size that the manual gives, and refuses one more."""

import asyncio
import contextlib
import json
import struct
from unittest import mock

import h11
import pytest
from fuzz import _tars, image_archive, layers, tls_hello
from fuzz._inputs import lines

from fumehood import ConfigError, Credential, PolicyDenied, Script, Tokens, verify_token
from fumehood.client import commands
from fumehood.firewall import connection, messages, paths
from fumehood.firewall.policy import Policy, Refusal
from fumehood.manager import codec, managed
from fumehood.options import network_rules, parse_option, parsers, resolve
from fumehood.options.network_hosts import canonical_host
from fumehood.rpc import line
from fumehood.rpc.peer import Peer
from fumehood.server import bodies
from fumehood.server.bodies import Refused
from fumehood.supervisor.interpreters import Answer
from fumehood.tools import arguments
from fumehood.wire import frames, listing, tree

K, M, G, T = (1 << shift for shift in (10, 20, 30, 40))
SECRET = "s" * 32


def numbered(count, form="a{}"):
    return [form.format(number) for number in range(count)]


def nested(depth):
    return b'{"a":' * depth + b"0" + b"}" * depth


def host_name(length):
    return (("a" * 49 + ".") * 6)[:length]


OPTIONS = [
    *[("memory", 64 * T, int), ("disk", 1024 * T, int), ("max_file", 1024 * T, int)],
    *[("max_output", 16 * G, int), ("cpus", 4096, int), ("pids", 2_097_152, int)],
    *[("max_processes", 4096, int), ("max_running", 1_048_576, int), ("spares", 64, int)],
    *[("max_connections", 448, int), ("timeout", 3650 * 86400, int)],
    ("preload", 4096, numbered),
    ("preload", 4096, lambda count: " ".join(numbered(count))),
    ("labels", 4096, lambda count: dict.fromkeys(numbered(count), "")),
    ("allow", 4096, lambda count: " ".join(["a.example"] * count)),
    ("allow", 2048, lambda length: "a.example/".ljust(length, "a")),
    ("env", 128 * K - 1, lambda size: {"A": "a" * (size - 2)}),
    ("env", 192 * K, lambda size: {"A": "\u00e9" * 20_000, "B": "a" * (size - 120_018)}),
    ("labels", 1024, lambda length: {"a" * length: ""}),
    ("withhold", 1024, lambda length: "a" * length),
    ("file_roots", 4096, lambda length: "/".ljust(length, "a")),
    ("mounts", 1024, lambda length: "/".ljust(length, "a")),
    ("mounts", 64, lambda count: numbered(count, "/a{}")),
    ("setup", 256, numbered),
    ("setup", 100_000, lambda length: "a" * length),
    ("services", 32, numbered),
    ("packages", 256, numbered),
    ("packages", 1024, lambda length: "a" * length),
    ("hooks", 32, lambda count: [print] * count),
    ("tenant", 256, lambda length: "a" * length),
    ("snapshot", 63, lambda length: "a" * length),
    ("agent_user", 32, lambda length: "a" * length),
    ("url", 2048, lambda length: "https://example.com/".ljust(length, "a")),
    ("api_key", 256, lambda length: "a" * length),
    ("allowed_images", 512, lambda length: "a" * length),
    ("rate_limiter", 10**9, lambda rate: {"rate": rate}),
]


@pytest.mark.parametrize(("name", "most", "value"), OPTIONS, ids=[row[0] for row in OPTIONS])
def test_an_option(name, most, value):
    assert parse_option(name, value(most))
    with pytest.raises(ConfigError, match=f"^{name} "):
        parse_option(name, value(most + 1))


def request(size):
    head = h11.Request(method="GET", target="/".ljust(size - 5, "a"), headers=[("Host", "a")])
    return messages.target_of(head)


def hello(size):
    """In four records, each with a header of five bytes."""
    opening = tls_hello._opening([[21, "\0" * (size - 71)]])
    assert len(opening) == size
    return connection.Hello().feed(opening)


def tree_record(depth=1, name=1, target=1):
    header = tree.HEADER.pack(tree.LINK, depth, 0, name, 0, target)
    return list(tree.records(header + b"a" * (name + target)))


def listed_folders(depth):
    checker = listing.Checker()
    checker.check((listing.FOLDER, 0, 0, 0, 0, b"home", b"/home"))
    for level in range(depth):
        checker.check((listing.FOLDER, level + 1, 0, 0, 0, b"a", b""))


def greeting(length):
    class Transport:
        async def read(self):
            return b"{}".ljust(length - 1) + b"\n"

    return asyncio.run(line.hear_greeting(Transport()))


def attached_call(size):
    asyncio.run(Peer(serving=True).make_room(contextlib.AsyncExitStack(), size, 0))


def config_file(size, tmp_path):
    (path := tmp_path / f"{size}.toml").write_bytes(b"#" * size)
    return resolve({"config": path})


def frame(size):
    return frames.FrameReader().feed(struct.pack("!BBII", frames.DATA, 0, 1, size) + bytes(size))


def sent_hooks(count):
    document = {"version": 1, "options": {"hooks": ["a"] * count}, "asked": []}
    return codec.from_wire(document, lambda *_: print)


OTHERS = {
    "code": (16 * M, lambda size: commands.prepare(Script(bytes(size))), ConfigError),
    "functions": (
        256,
        lambda count: resolve({"functions": dict.fromkeys(numbered(count), print)}),
        ConfigError,
    ),
    "credential": (16 * K, lambda size: Credential("a.example", "a", "a" * size), ConfigError),
    "token secret": (4096, lambda size: Tokens("a" * size, audience="a"), ConfigError),
    "token audience": (256, lambda size: Tokens(SECRET, audience="a" * size), ConfigError),
    "token lifetime": (
        86400,
        lambda seconds: Tokens(SECRET, audience="a", lifetime=seconds),
        ConfigError,
    ),
    "kept with a sandbox": (
        M,
        lambda it: managed.checked_extra({"a": "a" * (it - 9)}),
        ConfigError,
    ),
    "sent hooks": (32, sent_hooks, ConfigError),
    "host name": (253, lambda length: canonical_host(host_name(length)), ValueError),
    "request head": (64 * K, request, Refusal),
    "TLS hello": (64 * K, hello, ValueError),
    "frame": (256 * K, frame, frames.ProtocolError),
    "message depth": (128, lambda it: frames.decode_message(nested(it)), frames.ProtocolError),
    "tree depth": (128, lambda depth: tree_record(depth=depth), frames.ProtocolError),
    "tree name": (1024, lambda length: tree_record(name=length), frames.ProtocolError),
    "tree link": (4095, lambda length: tree_record(target=length), frames.ProtocolError),
    "snapshot depth": (128, listed_folders, frames.ProtocolError),
    "greeting": (4096, greeting, frames.ProtocolError),
    "attached call": (8 * M, attached_call, ConfigError),
    "body depth": (32, lambda depth: bodies.parse_json(nested(depth)), ConfigError),
    "body items": (
        100_000,
        lambda count: bodies.parse_json(json.dumps({"a": [0] * count}).encode()),
        Refused,
    ),
    "body commas": (
        10**6,
        lambda it: bodies.parse_json(b'{"a":"%s"}' % (b"," * (it - 1))),
        Refused,
    ),
    "tool arguments": (32 * M, lambda it: arguments._decoded("{}".ljust(it)), arguments.Refusal),
}


@pytest.mark.parametrize("name", OTHERS)
def test_another_limit(name):
    most, attempt, refusal = OTHERS[name]
    attempt(most)
    with pytest.raises(refusal):
        attempt(most + 1)


def test_the_config_file(tmp_path):
    config_file(M, tmp_path)
    with pytest.raises(ConfigError, match="over 1m"):
        config_file(M + 1, tmp_path)


def test_a_token_that_is_verified():
    for length, says in ((8192, "is damaged"), (8193, "is not a token")):
        with pytest.raises(PolicyDenied, match=says):
            verify_token("a" * length, secret=SECRET, audience="a")


def layer(*rows):
    return layers.check(lines(*rows, ["layer", "none"]))


def path_in_a_layer(path):
    return layer(["pax", "path", path], layers._row("0", "a"))


def links_in_a_row(count):
    links = [layers._row("2", str(number + 1), target=str(number)) for number in range(count)]
    return layer(layers._row("5", "0"), *links, layers._row("0", f"{count}/a"))


def image_with_layers(count):
    seed = image_archive.SEEDS[0]
    for one in (b'"<layer.digest>"', b'"a/layer.tar"'):
        seed = seed.replace(one, b",".join([one] * count))
    return image_archive.check(seed)


def image_with_indexes(count):
    *start, index, top = image_archive.SEEDS[1].split(b"\n")
    again = top.replace(b"index.json", b"@index")
    return image_archive.check(b"\n".join([*start, index, *[again] * (count - 2), top]))


def image_with_manifest(size):
    start, name, manifest = image_archive.SEEDS[0].partition(b"manifest.json ")
    padding = size - len(manifest.replace(b"<config.path>", bytes(len("blobs/sha256/") + 64)))
    return image_archive.check(start + name + manifest + b" " * padding)


def image_with_members(count):
    archive = _tars.member("5", "a") * (count - 4) + image_archive._archive(image_archive.SEEDS[0])
    with mock.patch.object(image_archive, "_archive", return_value=archive):
        return image_archive.check(b"")


IMAGES = {
    "members": (10_000, image_with_members),
    "depth": (200, lambda depth: path_in_a_layer("/".join("a" * depth))),
    "name": (255, lambda length: path_in_a_layer("a" * length)),
    "link": (4095, lambda it: layer(["pax", "linkpath", "a" * it], layers._row("2", "a"))),
    "links in a row": (40, links_in_a_row),
    "extended header": (
        M,
        lambda it: layer(layers._row("g", "a", "a" * it), layers._row("0", "a")),
    ),
    "layers": (256, image_with_layers),
    "indexes": (4, image_with_indexes),
    "manifest": (4 * M, image_with_manifest),
}


@pytest.mark.parametrize("name", IMAGES)
def test_an_image(name):
    most, is_accepted = IMAGES[name]
    assert (is_accepted(most), is_accepted(most + 1)) == (True, False)


@pytest.mark.parametrize(
    ("most", "said"),
    [
        (100, lambda count: b"display text/plain YQ==\n" * count),
        (
            16,
            lambda count: b"display a/0 \n" + "".join(numbered(count - 1, "also b/{} \n")).encode(),
        ),
        (100_000, lambda count: b"\n" * count),
    ],
    ids=["displays", "formats", "lines"],
)
def test_what_a_cell_shows(most, said):
    for count in (most, most + 1):
        answer = Answer(100)
        answer.feed(said(count)[:-1])
        answer.feed(b"\n")
        assert answer.dropped == (count > most)


@pytest.mark.parametrize(
    ("name", "module", "step"),
    [("packages", parsers, "_requirement"), ("allow", network_rules, "split")],
)
def test_a_list_that_is_far_too_long_is_not_read_to_its_end(monkeypatch, name, module, step):
    read, real = [], getattr(module, step)
    monkeypatch.setattr(module, step, lambda text: read.append(text) or real(text))
    with pytest.raises(ConfigError, match="at most"):
        parse_option(name, ["a.b " * 2000] * 4096)
    assert len("".join(read)) < 30_000


def test_a_long_path_is_decoded_no_more_often_for_more_rules(monkeypatch):
    path, decoded, real = "/" + "%41" * 100, [], paths.unquote
    monkeypatch.setattr(paths, "unquote", lambda it, **more: decoded.append(it) or real(it, **more))
    counts = []
    for count in (1, 100):
        decoded.clear()
        rules = numbered(count, "a.example/{}")
        assert not Policy(rules, rules).request("a.example", 443, "GET", path).allowed
        counts.append(decoded.count(path))
    assert counts[0] == counts[1]


def test_a_lookup_judges_only_the_first_ports_of_a_name():
    assert Policy(numbered(66, "a.example:{}")[1:]).ports("a.example") == list(range(1, 65))
    assert len(Policy(numbered(66, "localhost:{}")[1:]).loopback_targets()) == 65
