"""Where engines and runtimes differ. scripts/test-engines runs this on each of its engines too."""

import os
import uuid
from dataclasses import replace
from pathlib import Path

import pytest
from docker_engine import Mark, docker

import fumehood
from fumehood import AsyncSandbox, BackendUnavailable
from fumehood.backends import registry
from fumehood.backends.docker import engine, roots
from fumehood.backends.docker.plan import Plan
from fumehood.client.handle import Handle
from fumehood.options import resolve
from fumehood.supervisor.core import Supervisor

pytestmark = [
    pytest.mark.backends("docker"),
    pytest.mark.filterwarnings("ignore::fumehood.ProtectionWarning"),
]

OTHER = os.environ.get("FUMEHOOD_TEST_ENGINE", "")
on_podman = pytest.mark.skipif("podman" not in OTHER, reason="run scripts/test-engines podman")
on_ours = pytest.mark.skipif(bool(OTHER), reason="only scripts/engines has these runtimes")
AS_ROOT = {"user": "root", "readonly_root": False}
LIMITS = ("memory", "cpus", "pids")


@on_ours
@pytest.mark.parametrize(
    ("runtime", "isolation", "loader"),
    [
        ("by-type", "gvisor", "guest"),
        ("wrapper", "process", "engine"),
        ("runsc-in-name", "process", "engine"),
    ],
)
def test_a_runtime_is_known_by_its_kernel(options, runtime, isolation, loader):
    with fumehood.Sandbox(**options, runtime=runtime) as box:
        assert (box.exec("uname -r").stdout.strip() == os.uname().release) == (loader == "engine")
        assert box.protections.isolation == isolation
        assert box.protections["syscalls"].by.endswith(f"loaded by the {loader}")


@on_ours
@pytest.mark.slow
async def test_isolation_finds_a_gvisor_by_type_which_cannot_keep_a_root(options, monkeypatch):
    read = engine.read_report
    hidden = {"runtimes": ("a.missing.one", "by-type", "runc"), "gvisor_runtimes": ()}
    monkeypatch.setattr(engine, "read_report", lambda *given: replace(read(*given), **hidden))
    monkeypatch.setattr(engine, "_reports", {})
    async with AsyncSandbox(**options, **AS_ROOT, isolation="gvisor") as box:
        with pytest.raises(BackendUnavailable, match="--overlay2=none"):
            await box.snapshot()


def test_a_limit_is_claimed_only_if_the_container_has_it(options, monkeypatch):
    with fumehood.Sandbox(**options) as box:
        has_cgroups = "rootless" not in OTHER
        assert [box.protections[name].enforced for name in LIMITS] == [has_cgroups] * 3
    # An engine that applies no limit, and says that it has.
    settings, dropped = Plan.settings, {"Memory": 0, "MemorySwap": 0, "CpuQuota": 0, "PidsLimit": 0}

    def unlimited(plan, labels):
        found = settings(plan, labels)
        return found | {"HostConfig": found["HostConfig"] | dropped}

    monkeypatch.setattr(Plan, "settings", unlimited)
    monkeypatch.setattr(Plan, "check", lambda *_: frozenset(LIMITS))
    with fumehood.Sandbox(**options) as box:
        assert not any(box.protections[name].enforced for name in LIMITS)
    with pytest.raises(BackendUnavailable, match="cannot enforce `pids`"):
        fumehood.Sandbox(**options, pids=16)


@on_podman
def test_podman_hands_over_no_secret_of_the_hosts(options, testbed):
    look = "cat /run/secrets/* /opt/more/*; true"
    plain = docker(
        "run", "--rm", "--network=none", "--pids-limit=9", testbed("OUR_IMAGE"), "sh", "-c", look
    )
    assert "a-canary-key" in plain
    for more in ({}, AS_ROOT):
        assert "canary" not in fumehood.run(look, language="bash", **options, **more).stdout
    listed = Path(testbed("MOUNTS_CONF"))
    before = listed.read_text()
    try:
        listed.write_text(before.replace("/run/secrets", "/opt/more"))
        with pytest.raises(BackendUnavailable, match=r"mounted /opt/more .*mounts\.conf"):
            fumehood.Sandbox(**options)
    finally:
        listed.write_text(before)


@pytest.mark.slow
@pytest.mark.parametrize("held_by", ["snapshot", "storage"])
async def test_a_copy_outlives_its_source_and_then_leaves_no_image(options, monkeypatch, held_by):
    monkeypatch.setattr(roots, "_UNNAMED_AGE", "0s")
    backend, name, mark = registry.get("docker"), uuid.uuid4().hex, Mark()
    first = resolve({**options, **AS_ROOT})
    second = replace(first, capture=name, labels=mark.labels)
    named = replace(first, capture=name, storage=name)
    source = await Supervisor.start(first)
    try:
        await Handle.around(source).as_a(AsyncSandbox).exec("head -c 8M /dev/zero >/opt/zeros")
        assert 8 << 20 <= (await source.guest.boundary.capture(name)).size < 9 << 20
    finally:
        await source.close()
    copy = await Supervisor.start(second)
    try:
        image = mark.inspect()["Image"]
        if held_by == "storage":  # Whose tag is then the last name of the image that the copy uses.
            await (await Supervisor.start(replace(named, readonly_root=True))).close()
        await backend.remove_capture(second)
        await backend.remove_storage(named)
        assert name not in docker("images")
        assert (await Handle.around(copy).as_a(AsyncSandbox).exec("test -s /opt/zeros")).ok
    finally:
        await copy.close()
    await backend.collect_garbage()
    assert image not in docker("images", "--all", "--quiet", "--no-trunc")
