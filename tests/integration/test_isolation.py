"""`isolation` gets a boundary that is strong enough, or an error before any code runs."""

import os

import on_microvm
import on_remote
import pytest

import fumehood
from fumehood import BackendUnavailable, ConfigError, FumehoodError
from fumehood.backends.isolation import kernel_of


def hide_runsc(monkeypatch):
    folders = [it for it in os.get_exec_path() if not os.path.exists(f"{it}/runsc")]
    monkeypatch.setenv("PATH", os.pathsep.join(folders))


@pytest.mark.backends("gvisor", "runsc")
@pytest.mark.parametrize(
    ("named", "has_runsc", "picked"),
    [("auto", True, "gvisor"), ("auto", False, "docker"), ("docker", True, "docker")],
)
def test_gvisor_is_picked(named, has_runsc, picked, monkeypatch):
    if not has_runsc:
        hide_runsc(monkeypatch)
    with fumehood.Sandbox(backend=named, isolation="gvisor") as box:
        assert (box.protections.backend, box.protections.isolation) == (picked, "gvisor")


@pytest.mark.slow
@pytest.mark.backends("microvm")
@pytest.mark.parametrize("wanted", ["vm", "gvisor"])
def test_a_machine_is_picked_where_nothing_lighter_is_enough(wanted, monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine")
    hide_runsc(monkeypatch)
    with fumehood.Sandbox(**on_microvm.keywords() | {"backend": "auto"}, isolation=wanted) as box:
        assert (box.protections.backend, box.protections.isolation) == ("microvm", "vm")


@pytest.mark.backends("gvisor", "runsc")
@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"backend": "native", "isolation": "gvisor"}, ConfigError, "gives only process"),
        ({"runtime": "runc", "isolation": "gvisor"}, ConfigError, "'runc' gives only process"),
        ({"runtime": "runsc", "isolation": "vm"}, ConfigError, "'runsc' gives only gvisor"),
        (
            {"backend": "gvisor", "isolation": "vm"},
            ConfigError,
            "only gvisor.*use backend='microvm'",
        ),
        ({"runtime": "kata-unknown", "isolation": "vm"}, FumehoodError, "kata-unknown"),
        ({"backend": "docker", "isolation": "vm"}, BackendUnavailable, "install Kata"),
        ({"isolation": "vm", "kernel": "/missing"}, BackendUnavailable, "no back end gives"),
        ({"backend": "native", "docker": True}, ConfigError, "own kernel"),
        ({"backend": "docker", "runtime": "runsc", "docker": True}, ConfigError, "own kernel"),
    ],
)
def test_a_weaker_boundary_is_refused(keywords, error, words):
    with pytest.raises(error, match=words):
        fumehood.run("print('ran')", **keywords)


@pytest.mark.slow
@pytest.mark.backends("native", "gvisor")
def test_a_named_sandbox_keeps_its_isolation_and_a_weaker_one_is_not_handed_out():
    with fumehood.Sandbox.open("isolation-weak", backend="native") as weak:
        try:
            with pytest.raises(ConfigError, match="isolation='process', not 'gvisor'"):
                fumehood.Sandbox.open("isolation-weak", isolation="gvisor")
        finally:
            weak.destroy()
    with fumehood.Sandbox.open("isolation-strong", isolation="gvisor") as strong:
        try:
            strong.stop()
            with fumehood.Sandbox.open("isolation-strong") as again:
                assert again.protections.isolation == "gvisor"
        finally:
            strong.destroy()


@pytest.mark.slow
@pytest.mark.backends("native")
def test_a_server_with_a_weaker_boundary_refuses():
    assert fumehood.run("print('ran')", **on_remote.keywords()).stdout == "ran\n"
    with pytest.raises(ConfigError, match="gives only process"):
        fumehood.run("print('ran')", **on_remote.keywords(), isolation="gvisor")


def test_kata_is_known_by_its_names():
    names = ("kata", "kata-fc", "io.containerd.kata-qemu.v2", "runc", "katana")
    assert [*map(kernel_of, names)] == ["vm"] * 3 + ["process"] * 2
