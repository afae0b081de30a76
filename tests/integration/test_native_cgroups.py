"""Native limits hold where `protections` says so, and their cgroups and scopes go away.

scripts/test-in-vm runs these on cgroup v2, in settings where it is known what must be enforced.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import cgroups_of, descendants, eventually, is_running, python_output, python_process

import fumehood
from fumehood import Script

pytestmark = [
    pytest.mark.backends("native"),
    pytest.mark.filterwarnings("ignore::fumehood.ProtectionWarning"),
]
SETTING = os.environ.get("FUMEHOOD_TEST_SETTING")
LIMITS = ("memory", "pids", "cpus")


def only_in(*settings):
    return pytest.mark.skipif(
        SETTING not in settings, reason=f"needs scripts/test-in-vm {' or '.join(settings)}"
    )


@pytest.fixture(scope="module")
def claims():
    with fumehood.Sandbox(backend="native") as box:
        return box.protections


@pytest.fixture
def limited(claims):
    def sandbox(**limits):
        for name in limits:
            if not claims[name].enforced:
                pytest.skip(claims[name].by)
        return fumehood.Sandbox(backend="native", timeout=90, **limits)

    return sandbox


@only_in("no-systemd", "root", "session")
def test_every_limit_is_on_a_cgroup(claims):
    found = {name: (claims[name].enforced, claims[name].by) for name in LIMITS}
    assert found == dict.fromkeys(LIMITS, (True, "cgroup v2"))


@only_in("session")
def test_the_users_manager_is_found_without_a_logins_variables():
    # As under cron, `sudo -u` or a system service, once the user has `loginctl enable-linger`.
    code = "import fumehood; print(fumehood.Sandbox(backend='native').protections['memory'].by)"
    assert python_output(code, env={"FUMEHOOD_HOME": os.environ["FUMEHOOD_HOME"]}) == "cgroup v2\n"


@only_in("no-manager")
def test_with_no_manager_a_default_is_warned_of_and_a_chosen_limit_refused(claims):
    assert [name for name in LIMITS if not claims[name].enforced] == ["memory"]
    warning, refusal = python_output("""
        import warnings, fumehood
        with warnings.catch_warnings(record=True) as warned:
            fumehood.run("pass", backend="native")
        print(*[warning.message for warning in warned], sep="\\n")
        try:
            fumehood.run("pass", backend="native", memory="64m")
        except fumehood.BackendUnavailable as error:
            print(error)
    """).splitlines()
    assert "cannot enforce `memory` here" in warning
    assert "enable-linger" in refusal


def test_a_memory_kill_is_named_and_spares_the_guest(limited):
    fill = "x = b'1' * (%d << 20)"
    # Each of these is smaller than the guest, and gives up the mark that draws the kill.
    crowd = """
        echo 0 > /proc/self/oom_score_adj
        mkfifo unread; exec 3<>unread
        for i in $(seq 16); do dd bs=4M count=2 if=/dev/zero >&3 & done
        wait -n; kill $(jobs -p)
    """
    with limited(memory="32m") as box:
        assert box.exec(Script(fill % 8)).ok
        result = box.exec(Script(fill % 64))
        assert (result.status, result.limit, result.exit_code) == ("out_of_memory", "memory", 137)
        assert box.exec(crowd).limit == "memory"
        eventually(lambda: box.exec("echo alive").stdout == "alive\n")


def test_pids_stops_at_the_number_given(limited):
    code = """if 1:
        import os, sys
        hold, release = os.pipe()
        for count in range(1, int(sys.argv[1]) + 1):
            print(count, flush=True)
            if count < int(sys.argv[1]) and os.fork() == 0:
                os.close(release)
                os._exit(len(os.read(hold, 1)))
        os.close(release)
        for _ in range(count - 1):
            os.wait()
    """
    with limited(pids=6) as box:
        assert box.exec(Script(code, args=["6"])).ok
        result = box.exec(Script(code, args=["12"]))
        assert (result.stdout.split()[-1], result.limit) == ("6", "pids")


@pytest.mark.slow
def test_cpus_throttles(limited):
    code = Script("""if 1:
        import time
        began, used = time.monotonic(), time.process_time()
        while time.monotonic() < began + 2:
            pass
        print((time.process_time() - used) / (time.monotonic() - began))
    """)
    with limited(cpus=0.2) as box:
        assert float(box.exec(code).stdout) < 0.3
    with limited(cpus=1) as box:
        eventually(lambda: float(box.exec(code).stdout) > 0.3, 60)


@pytest.mark.slow
def test_the_doctor_finds_the_gaps_that_there_are(claims):
    command = [sys.executable, "-m", "fumehood", "doctor", "--json", "--backend=native"]
    ran = subprocess.run(command, capture_output=True, text=True)
    checks = json.loads(ran.stdout)["backends"][0]["protections"]
    gaps = {name for name, check in checks.items() if check["state"] == "gap"}
    assert set(checks) == set(claims), ran.stdout
    # It tries half a core, which affinity cannot give.
    unheld = {name for name, it in claims.items() if not it.enforced or "affinity" in it.by}
    assert gaps == unheld, ran.stdout
    assert ran.returncode == bool(gaps)


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_no_cgroup_or_scope_outlives_the_owner(claims, ending):
    owner = python_process("""
        import fumehood
        box = fumehood.Sandbox(backend="native")
        box.exec("setsid sleep 300 &")
        input("up\\n")
    """)
    try:
        assert owner.stdout.readline() == "up\n"
        family, made = descendants(owner.pid), cgroups_of(owner.pid)
        assert made or not claims["memory"].enforced
        scopes = {path.parent for path in map(Path, made) if path.parent.match("run-*.scope")}
        assert not SETTING or len(scopes) == (SETTING in ("root", "session"))
        assert all(map(is_known_to_systemd, scopes))
        if ending == "kill":
            owner.kill()
    finally:
        owner.communicate("\n")
    eventually(lambda: not any(map(is_running, family)) and not cgroups_of(owner.pid))
    eventually(lambda: not any(each.exists() or is_known_to_systemd(each) for each in scopes))


def is_known_to_systemd(scope):
    manager = "--system" if os.geteuid() == 0 else "--user"
    command = ["systemctl", manager, "list-units", "--all", "--full", "--type=scope"]
    return scope.name in subprocess.check_output(command, text=True)
