import dataclasses
import json
import subprocess
import sys

import pytest

import fumehood
from fumehood.backends.docker.engine import EngineReport
from fumehood.cli.doctor import probes
from fumehood.cli.doctor.examine import advice_for, judge, runc_is_fixed
from fumehood.protections import Protection
from fumehood.result import Result

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="the probes run on Linux")


def doctor(*words):
    command = [sys.executable, "-m", "fumehood", "doctor", *words]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def canaries():
    with probes.canaries() as made:
        yield made


def test_every_protection_that_is_claimed_is_seen_to_hold(options):
    with fumehood.Sandbox(**options) as box:
        claims = box.protections
    ran = doctor("--json", *(f"--{name}={value}" for name, value in options.items()))
    report = json.loads(ran.stdout)
    checks = report["backends"][0]["protections"]
    gaps = {name for name, check in checks.items() if check["state"] == "gap"}
    assert set(checks) == set(claims)
    assert gaps == {name for name in claims if not claims[name].enforced}, checks
    assert all(checks[name]["remedy"] for name in gaps)
    assert ran.returncode == (0 if report["ok"] else 1)


@linux_only
@pytest.mark.parametrize("name", sorted(set(probes.PROBES) - {"timeout", "cpus"}))
def test_a_probe_finds_the_gap_where_there_is_no_sandbox(name, canaries, tmp_path):
    def unconfined(code, timeout):
        ran = subprocess.run([sys.executable, "-c", code], capture_output=True, cwd=tmp_path)
        return Result(stdout_bytes=ran.stdout, stderr_bytes=ran.stderr, exit_code=ran.returncode)

    assert probes.PROBES[name](unconfined, canaries)[0] == "gap"


@pytest.mark.backends("native")
def test_the_timeout_probe_finds_a_child_that_survives(options, canaries):
    with fumehood.Sandbox(**options) as box:

        def without_the_kill(code, timeout):
            if "setsid" not in code:
                return box.exec(fumehood.Script(code))
            piece = next(iter(box.spawn(fumehood.Script(code)).stream()))
            return Result(status="timeout", stdout_bytes=piece.data)

        assert probes.timeout(without_the_kill, canaries)[1].startswith("a detached child")


def test_the_cpu_probe_finds_a_whole_core(canaries):
    finding = probes.cpus(lambda *_: Result(stdout_bytes=b"0.98\ndone\n"), canaries)
    assert finding[0] == "gap"


@pytest.mark.parametrize("name", sorted(set(probes.PROBES) - {"timeout"}))
def test_a_probe_that_crashes_is_no_pass(name, canaries):
    with pytest.raises(probes.ProbeFailed, match="boom"):
        probes.PROBES[name](lambda *_: Result(exit_code=1, stderr_bytes=b"boom"), canaries)


def test_it_takes_both_the_claim_and_the_probe():
    assert judge(("holds", ""), Protection(True, "a cgroup")).state == "holds"
    assert judge(("gap", ""), Protection(True, "a cgroup")).state == "gap"
    unclaimed = judge(("holds", ""), Protection(False, "no cgroup", "delegate one"))
    assert (unclaimed.state, unclaimed.remedy) == ("gap", "delegate one")


def test_no_working_back_end_is_a_failure_with_the_remedy(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    ran = doctor("--backend=docker")
    assert ran.returncode == 1
    assert "DOCKER_HOST" in ran.stdout and "No back end works" in ran.stdout


@pytest.mark.backends("docker")
@pytest.mark.parametrize("words", [[], ["--image", "127.0.0.1:9/absent:1"]], ids=["ours", "given"])
def test_it_builds_and_pulls_nothing_and_says_what_it_would_need(words, monkeypatch, tmp_path):
    # With another base, the default image has another name. A fetch would reach only loopback.
    monkeypatch.setenv("FUMEHOOD_BASE_IMAGE", "127.0.0.1:9/absent:1")
    monkeypatch.setenv("FUMEHOOD_HOME", str(tmp_path))
    for backend in ("docker", "native") if words else ("docker",):
        ran = doctor("--json", "--backend", backend, *words)
        errors = [report["error"] for report in json.loads(ran.stdout)["backends"]]
        assert errors and all("would first have to" in it and "absent:1" in it for it in errors)
    assert [path for path in tmp_path.rglob("*") if not path.is_dir()] == []


def test_runc_versions():
    fixed = ["1.2.8", "1.2.10", "1.3.3-0ubuntu1", "1.4.0-rc.3", "1.4.0", "1.5.0-rc.1", "2.0.0"]
    unfixed = ["1.0.0-rc93", "1.1.15+ds1", "1.2.7", "1.3.2", "1.4.0-rc.2", "1.4.0~rc1", "?"]
    assert [version for version in fixed + unfixed if runc_is_fixed(version)] == fixed


def test_advice_about_an_engine():
    blank = dict.fromkeys(field.name for field in dataclasses.fields(EngineReport))
    sound = EngineReport(**{**blank, "runc_version": "1.3.3", "limits": frozenset()})
    old = dataclasses.replace(sound, runc_version="1.1.5")
    assert advice_for(sound, "runc") == advice_for(old, "runsc") == []
    assert "upgrade to 1.2.8" in advice_for(old, "runc")[0]
    assert "Delegate=" in advice_for(dataclasses.replace(sound, rootless=True), "runc")[0]
