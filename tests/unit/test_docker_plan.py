"""The settings of a container, and what is claimed once the engine has answered."""

import dataclasses
import os
import re
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from fumehood.backends import owner
from fumehood.backends.docker import mounts
from fumehood.backends.docker.container import MACHINE_LABEL, OWNER_LABEL, is_orphan, machine_id
from fumehood.backends.docker.engine import EngineReport
from fumehood.backends.docker.images import Image, User, our_image
from fumehood.backends.docker.plan import Plan
from fumehood.backends.docker.promises import protections_of
from fumehood.backends.docker.sight import Sight
from fumehood.errors import BackendUnavailable, ConfigError
from fumehood.options import Options
from fumehood.options.mounts import Bind

MIB = 1 << 20
ALL_LIMITS = frozenset({"memory", "swap", "cpus", "pids"})
ENGINE = EngineReport(
    endpoint="unix:///docker.sock",
    product="Docker",
    version="28.0.0",
    api_version="1.47",
    architecture="x86_64",
    runtimes=("kata", "runc", "runsc"),
    gvisor_runtimes=("runsc",),
    runc_runtimes=("runc",),
    default_runtime="runc",
    runc_version="1.3.3",
    rootless=False,
    seccomp=True,
    limits=ALL_LIMITS,
)


def plan_for(engine=None, **options):
    report = dataclasses.replace(ENGINE, **engine or {})
    return Plan(Options(**options), report, Image("image", "sha256:1"), User())


def as_created(plan, **changes):
    settings = plan.settings({})
    return {"Config": settings, "HostConfig": settings["HostConfig"] | changes}


@pytest.mark.parametrize("disk", [64 * 1024, 100_000, 32 * MIB, 512 * MIB])
def test_scratch_folders_together_stay_within_disk(disk):
    tmpfs = plan_for(disk=disk).settings({})["HostConfig"]["Tmpfs"]
    sizes = [int(re.search(r"size=(\d+)", flags)[1]) for flags in tmpfs.values()]
    assert min(sizes) > 0
    assert 0.9 * disk <= sum(sizes) <= disk


def test_a_container_is_asked_for_with_no_privilege_and_every_limit():
    settings = plan_for(memory=256 * MIB, disk=MIB, cpus=0.5, pids=20).settings({})
    host = settings["HostConfig"]
    assert (host["NetworkMode"], host["CapDrop"], host["CapAdd"]) == ("none", ["ALL"], [])
    assert (settings["User"], host["ReadonlyRootfs"], host["Mounts"]) == ("1000:1000", True, [])
    assert (host["Memory"], host["MemorySwap"], host["PidsLimit"]) == (256 * MIB, 256 * MIB, 21)
    assert host["CpuQuota"] / host["CpuPeriod"] == 0.5


def test_the_users_variables_are_not_given_to_the_engine():
    assert "canary" not in repr(plan_for(env={"KEY": "canary"}).settings({}))


def test_the_users_labels_cannot_replace_ours():
    settings = plan_for(labels={OWNER_LABEL: "x", "team": "a"}).settings({OWNER_LABEL: "ours"})
    assert settings["Labels"] == {OWNER_LABEL: "ours", "team": "a"}


@pytest.mark.parametrize(
    "change",
    [
        {"NetworkMode": "bridge"},
        {"Privileged": True},
        {"CapDrop": None},
        {"CapAdd": ["CAP_SYS_ADMIN"]},
        {"CapDrop": ["NET_RAW"]},
        {"Devices": [{"PathOnHost": "/dev/sda"}]},
        {"PidMode": "host"},
        {"PidMode": "container:other"},
        {"SecurityOpt": ["no-new-privileges"]},
        {"SecurityOpt": ["no-new-privileges", "seccomp=unconfined"]},
        {"ReadonlyRootfs": False},
        {"Tmpfs": {}},
        {"LogConfig": {"Type": "json-file"}},
        {"Runtime": "other"},
    ],
    ids=str,
)
def test_hardening_that_the_engine_changed_is_an_error(change):
    plan = plan_for()
    assert plan.check(as_created(plan), []) == ALL_LIMITS
    with pytest.raises(BackendUnavailable, match="changed the sandbox's settings"):
        plan.check(as_created(plan, **change), [])


def test_a_second_seccomp_profile_is_an_error_and_a_label_is_not():
    ours = as_created(plan := plan_for())["HostConfig"]["SecurityOpt"]
    assert plan.check(as_created(plan, SecurityOpt=[*ours, "label=level:s0"]), []) == ALL_LIMITS
    with pytest.raises(BackendUnavailable, match=r"settings \(seccomp\)"):
        plan.check(as_created(plan, SecurityOpt=[*ours, "seccomp=unconfined"]), [])


def test_a_limit_that_the_engine_dropped_or_warned_of_is_not_claimed():
    plan = plan_for()
    warning = "Your kernel does not support PIDs limit capabilities. PIDs limit discarded."
    claims = protections_of(plan, plan.check(as_created(plan, Memory=0), [warning]))
    assert {name for name in claims if not claims[name].enforced} == {"memory", "pids"}


@pytest.mark.parametrize(
    ("change", "lost"),
    [
        ({}, set()),
        ({"memory.max": "max"}, {"memory"}),
        ({"memory.max": str(2048 * MIB)}, {"memory"}),
        ({"memory.swap.max": "max"}, {"swap"}),
        ({"cpu.max": "max 100000"}, {"cpus"}),
        ({"pids.max": "2048"}, {"pids"}),
    ],
)
def test_on_cgroup_v2_a_limit_is_claimed_only_if_the_kernel_shows_it(change, lost):
    memory = {"memory.max": str(1024 * MIB), "memory.swap.max": "0"}
    seen = Sight("", False, "", memory | {"cpu.max": "50000 100000", "pids.max": "21"} | change)
    assert plan_for(cpus=0.5, pids=20).confirm(ALL_LIMITS, seen) == ALL_LIMITS - lost


def test_a_rootless_engine_without_cgroups_gets_stand_ins():
    plan = plan_for({"rootless": True, "limits": frozenset()})
    limits = plan.check(as_created(plan), [])
    for name in ("memory", "cpus", "pids"):
        assert not protections_of(plan, limits)[name].enforced
        assert "Delegate" in protections_of(plan, limits)[name].remedy
    setup = plan.guest_setup(limits)
    assert (setup["watch_memory"], setup["max_tasks"]) == (1024 * MIB, 256)
    assert "read_cgroup" not in setup


@pytest.mark.parametrize(
    "engine",
    [
        {"default_runtime": "runsc"},
        {"default_runtime": "kata"},
        {"seccomp": False},
        {"product": "Podman"},
    ],
    ids=str,
)
def test_the_guest_loads_the_filter_where_the_engine_would_not(engine):
    assert "seccomp" not in plan_for().guest_setup(ALL_LIMITS)
    x86 = plan_for(engine).guest_setup(ALL_LIMITS)["seccomp"]
    arm = plan_for(engine | {"architecture": "aarch64"}).guest_setup(ALL_LIMITS)["seccomp"]
    assert x86 != arm


@pytest.mark.parametrize(
    ("options", "enforced", "words"),
    [
        ({}, True, "7/16 for /tmp"),
        ({"disk": 4096 * MIB}, False, "only root on the engine"),
        ({"disk": 4096 * MIB, "profile": "strict"}, False, "can be run"),
        ({"readonly_root": False}, False, "writable root"),
    ],
)
def test_what_is_claimed_of_the_disk(options, enforced, words):
    claim = protections_of(plan_for(**options), ALL_LIMITS)["disk"]
    assert claim.enforced == enforced
    assert words in claim.by


def bind(owner=None, writable=False):
    return Bind("/source", "/data", writable, True, (1, 2), owner)


def test_a_mount_that_the_engine_made_writable_is_an_error():
    plan = plan_for(binds=(bind(),))
    mount = {"Type": "bind", "Destination": "/data", "RW": False}
    assert plan.check(as_created(plan) | {"Mounts": [mount]}, []) == ALL_LIMITS
    with pytest.raises(BackendUnavailable, match=r"settings \(mounts\)"):
        plan.check(as_created(plan) | {"Mounts": [mount | {"RW": True}]}, [])


def test_the_code_runs_as_the_owner_of_what_it_may_write():
    mine, theirs = bind((5, 6), writable=True), bind((7, 8))
    assert mounts.user_for([bind()], ENGINE) == User()
    assert mounts.user_for([theirs, mine], ENGINE) == User(5, 6)
    assert mounts.user_for([mine], dataclasses.replace(ENGINE, rootless=True)) == User(0, 0)
    with pytest.raises(ConfigError, match="different owners"):
        mounts.user_for([mine, bind((7, 8), writable=True)], ENGINE)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere Desktop maps every user")
@pytest.mark.parametrize(
    ("release", "user"), [("6.8.0-generic", User(0, 0)), ("6.6.87-microsoft-WSL2", User(5, 6))]
)
def test_docker_desktop_shows_our_files_as_roots_but_not_under_wsl(monkeypatch, release, user):
    monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(release=release))
    desktop = dataclasses.replace(ENGINE, desktop=True)
    assert mounts.user_for([bind((5, 6), writable=True)], desktop) == user


@pytest.mark.parametrize(("selinux", "binds"), [(True, 1), (True, 0), (False, 1)])
def test_selinux_confines_all_but_a_container_with_mounts(selinux, binds):
    host = plan_for({"selinux": selinux}, binds=(bind(),) * binds).settings({})["HostConfig"]
    assert ("label=disable" in host["SecurityOpt"]) == bool(selinux and binds)


def test_a_root_that_only_owns_a_mount_gets_no_capabilities():
    plan = dataclasses.replace(plan_for(readonly_root=False), user=User(0, 0))
    assert plan.settings({})["HostConfig"]["CapAdd"] == []


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a local engine has its own name")
@pytest.mark.parametrize(
    ("change", "says"), [({"host": "elsewhere"}, "another machine"), ({"remapped": True}, "remaps")]
)
def test_mounts_need_an_engine_with_our_files_and_users(change, says):
    local = dataclasses.replace(ENGINE, host=socket.gethostname())
    mounts.check_engine([bind(writable=True)], local)
    with pytest.raises(ConfigError, match=says):
        mounts.check_engine([bind(writable=True)], dataclasses.replace(local, **change))


def test_our_image_is_named_for_its_base(monkeypatch):
    default = our_image()
    monkeypatch.setenv("FUMEHOOD_BASE_IMAGE", "example.com/debian")
    assert our_image() != default


def test_only_containers_that_are_certainly_abandoned_are_orphans():
    with subprocess.Popen([sys.executable, "-c", ""]) as process:
        dead = owner.owner_id(process.pid)

    def listed(who, machine, state="running", age=0, name="/fumehood-1"):
        labels = {OWNER_LABEL: who, MACHINE_LABEL: machine}
        return {"Names": [name], "Labels": labels, "State": state, "Created": time.time() - age}

    assert is_orphan(listed(dead, machine_id()))
    assert is_orphan(listed(dead, "other", "created", age=1e6))
    assert not is_orphan(listed(owner.owner_id(), machine_id(), "created", age=1e6))
    assert not is_orphan(listed(dead, machine_id(), name="/someone-elses"))
    assert not is_orphan(listed(dead, "other", age=1e6))
    assert not is_orphan(listed(dead, "other", "created"))


def test_importing_the_back_end_loads_no_http_client():
    code = "import sys, fumehood.backends.docker; print({'aiohttp', 'aiodocker'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("variables", "user", "more", "lost"),
    [
        ({"PYTHONPATH": "/app"}, User(), {}, set()),
        ({"PYTHONPATH": "/app:."}, User(), {}, {"syscalls", "pids", "disk"}),
        ({"PATH": "/workspace/.venv/bin:/bin"}, User(), {}, {"syscalls", "pids", "disk"}),
        ({}, User(), {"readonly_root": False}, {"disk"}),
        ({}, User(0, 0), {"readonly_root": False}, {"syscalls", "pids", "disk"}),
    ],
)
def test_what_rests_on_a_guest_that_earlier_code_can_change_is_not_claimed(
    variables, user, more, lost
):
    options = Options(runtime="runsc", storage="ab", **more)
    plan = Plan(options, ENGINE, Image("image", "sha256:1", variables=variables), user)
    assert {
        name
        for name, it in protections_of(plan, ALL_LIMITS, guarded=True).items()
        if not it.enforced
    } == lost


@pytest.mark.parametrize(("variable", "holds"), [("PYTHONPATH", False), ("PATH", True)])
def test_in_a_first_start_only_the_guests_later_imports_count(variable, holds):
    image = Image("image", "sha256:1", variables={variable: "/workspace"})
    plan = Plan(Options(runtime="runsc"), ENGINE, image, User())
    assert protections_of(plan, ALL_LIMITS)["syscalls"].enforced == holds
