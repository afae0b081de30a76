"""What QEMU and its machine are asked for. No machine starts."""

from dataclasses import replace

import pytest

from fumehood import ConfigError
from fumehood.backends.microvm import hardware, plan
from fumehood.backends.microvm.backend import MicroVMBackend
from fumehood.options import resolve

SHAPE = hardware.Shape("kvm", memory=512 << 20, cpus=1, disk=1 << 30)


def options(**given):
    return resolve({"backend": "microvm", **given})


def test_qemu_is_asked_for_no_way_out():
    descriptors = {"monitor": 3, "control": 4, "stream": 5, "incoming": 6}
    argv = hardware.command(SHAPE, None, descriptors, [7, 8])

    def given(flag):
        return [argv[place + 1] for place, word in enumerate(argv) if word == flag]

    assert "-nodefaults" in argv and given("-nic") == ["none"]
    assert {it.partition(",")[0] for it in given("-device")} == {
        *("virtio-blk-device", "virtio-serial-device", "virtserialport"),
    }
    assert ["read-only=on" in it for it in given("-blockdev")] == [True, False]
    assert [it.startswith("on,") and "spawn=deny" in it for it in given("-sandbox")] == [True]


def test_qemu_sees_only_the_devices_that_it_needs():
    def devices(shape):
        return {path for path in hardware.shown(shape, None) if path.startswith("/dev")}

    assert devices(replace(SHAPE, accelerator="emulation")) == {"/dev/null", "/dev/urandom"}
    assert devices(SHAPE) == {"/dev/null", "/dev/urandom", "/dev/kvm"}


def test_a_machine_shares_no_folder(tmp_path):
    MicroVMBackend().check(options(workspace=tmp_path))
    for given in ({"mounts": [tmp_path]}, {"workspace": tmp_path, "workspace_mode": "direct"}):
        with pytest.raises(ConfigError, match="shares no folder"):
            MicroVMBackend().check(options(**given))


def test_a_machines_code_gets_only_the_capabilities_that_it_is_given():
    assert plan.terms(options())["capabilities"] == 0
    assert plan.terms(options(user="root"))["capabilities"] == 0
    assert plan.terms(options(user="root", capabilities=["KILL"]))["capabilities"] == 1 << 5
