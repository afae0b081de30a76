"""The parts of E2B's API that do no I/O."""

import json

import pytest

from fumehood.backends import connect
from fumehood.errors import ConfigError
from fumehood.server.bodies import Refused
from fumehood.server.e2b import network, templates


def test_frames_survive_any_cut():
    stream = connect.frame({"a": "é"}) + connect.end_frame(connect.ConnectError("not_found", "x"))
    for size in range(1, len(stream) + 1):
        deframer = connect.Deframer(100)
        pieces = (stream[at : at + size] for at in range(0, len(stream), size))
        assert [
            (flag, json.loads(it)) for piece in pieces for flag, it in deframer.feed(piece)
        ] == [
            (connect.MESSAGE, {"a": "é"}),
            (connect.END, {"error": {"code": "not_found", "message": "x"}}),
        ]
        deframer.finish()


@pytest.mark.parametrize("stream", [b"\1\0\0\0\0", b"\0\0\0\0\x65", b"\0\0\0\0\2{"])
def test_a_compressed_large_or_cut_frame_is_refused(stream):
    deframer = connect.Deframer(100)
    with pytest.raises(connect.ConnectError):
        deframer.feed(stream)
        deframer.finish()


@pytest.mark.parametrize(
    ("asked", "ceiling", "allow", "deny"),
    [
        ({}, (), [], []),
        ({}, ("*",), ["*"], []),
        ({"allow_internet_access": False}, ("*",), [], []),
        ({"allowOut": ["0.0.0.0/0"], "denyOut": ["0.0.0.0/0"]}, ("a.test",), ["a.test"], []),
        ({"allowOut": ["8.8.8.8"], "denyOut": ["0.0.0.0/0"]}, ("*",), ["8.8.8.8:*"], []),
        ({"allowOut": ["*.A.test"], "denyOut": ["0.0.0.0/0"]}, ("*",), ["*.a.test"], []),
        ({"allowOut": ["*.a.test"], "denyOut": ["0.0.0.0/0"]}, ("b.a.test",), ["b.a.test"], []),
        (
            {"allowOut": ["8.8.8.0/25"], "denyOut": ["8.8.8.0/24"]},
            ("*",),
            ["*", "8.8.8.0/25:*"],
            ["8.8.8.128/25"],
        ),
    ],
)
def test_e2bs_network_settings_become_rules(asked, ceiling, allow, deny):
    assert network.translate(asked, ceiling) == {"allow": allow, "deny": deny, "credentials": []}


def test_ranges_cannot_be_cut_into_parts_without_end():
    asked = {"allowOut": ["2001:db8::1"], "denyOut": [f"2001:db8::/{n}" for n in range(32, 64)]}
    with pytest.raises(ConfigError, match="too many parts"):
        network.translate(asked, ("*",))


def test_a_header_becomes_a_credential_and_is_not_kept():
    asked = {"rules": {"a.test": [{"transform": {"headers": {"X-Key": "canary"}}}]}}
    (credential,) = network.translate(asked, ("*",))["credentials"]
    assert (credential._scope.host, credential.header.lower()) == ("a.test", "x-key")
    assert network.to_keep(asked) == {}
    with pytest.raises(Refused, match="egressProxy"):
        network.translate({"egressProxy": {"address": "a.test:1080"}}, ("*",))


def test_templates_are_read_from_the_config(tmp_path):
    config = tmp_path / "config.toml"
    config.write_text('[templates.Big]\nresources = "large"\nMemory = "2GiB"\nimage = "debian"')
    big = templates.read(config)["big"]
    assert (big["memory"], big["cpus"]) == (2 << 30, 4)
    assert templates.granted_images(config) == ("docker.io/library/debian:latest",)
    for number, text in enumerate(
        ('[templates.a]\nmounts = "/"', '[templates."a.b"]', "[templates]\na = 1")
    ):
        (config := tmp_path / f"{number}.toml").write_text(text)
        with pytest.raises(ConfigError, match=r"\[templates\.a"):
            templates.read(config)
