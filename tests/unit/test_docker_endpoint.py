"""Which engine is chosen, and what is made of its answers."""

import hashlib
import json

import pytest

from fumehood.backends.docker import endpoint
from fumehood.backends.docker.endpoint import find_endpoint
from fumehood.backends.docker.engine import agree_on_api, one_line, podmans_own, read_report
from fumehood.errors import BackendUnavailable


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    for name in ("HOST", "CONTEXT", "TLS", "TLS_VERIFY", "CERT_PATH"):
        monkeypatch.delenv(f"DOCKER_{name}", raising=False)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    sockets = [str(tmp_path / name) for name in ("docker.sock", "podman.sock")]
    monkeypatch.setattr(endpoint, "well_known_sockets", lambda: sockets)
    return tmp_path


def add_context(config, name, host, *, tls=False):
    digest = hashlib.sha256(name.encode()).hexdigest()
    folder = config / "contexts/meta" / digest
    folder.mkdir(parents=True)
    (folder / "meta.json").write_text(json.dumps({"Endpoints": {"docker": {"Host": host}}}))
    if tls:
        (config / "contexts/tls" / digest / "docker").mkdir(parents=True)


def test_each_source_outranks_the_one_before(config, monkeypatch):
    (config / "podman.sock").touch()
    assert find_endpoint().url == f"unix://{config}/podman.sock"
    (config / "docker.sock").touch()
    assert find_endpoint().url == f"unix://{config}/docker.sock"
    add_context(config, "active", "unix:///active.sock")
    (config / "config.json").write_text('\ufeff{"currentContext": "active"}\r\n')
    assert find_endpoint().url == "unix:///active.sock"
    add_context(config, "named", "unix:///named.sock")
    monkeypatch.setenv("DOCKER_CONTEXT", "named")
    assert find_endpoint().url == "unix:///named.sock"
    monkeypatch.setenv("DOCKER_HOST", "unix:///host.sock")
    assert find_endpoint().url == "unix:///host.sock"


@pytest.mark.parametrize(
    ("host", "verify", "url"),
    [
        ("tcp://engine.example.com", "", "http://engine.example.com:2375"),
        ("tcp://engine.example.com", "1", "https://engine.example.com:2376"),
        (" TCP://[::1]:99/ ", "yes", "https://[::1]:99"),
        ("engine.example.com:99", "", "http://engine.example.com:99"),
        ("unix:///a b.sock", "1", "unix:///a b.sock"),
    ],
)
def test_spellings_of_docker_host(monkeypatch, host, verify, url):
    monkeypatch.setenv("DOCKER_HOST", host)
    monkeypatch.setenv("DOCKER_TLS_VERIFY", verify)
    assert find_endpoint().url == url


def test_a_context_with_certificates_uses_tls(config, monkeypatch):
    add_context(config, "far", "tcp://engine.example.com:2376", tls=True)
    monkeypatch.setenv("DOCKER_CONTEXT", "far")
    found = find_endpoint()
    assert found.url == "https://engine.example.com:2376"
    assert found.tls_context().check_hostname
    (found.certificates / "ca.pem").write_text("not a certificate")
    with pytest.raises(BackendUnavailable, match="cannot load the Docker certificates"):
        found.tls_context()


@pytest.mark.parametrize(
    "host", ["ftp://x", "tcp://", "tcp://x:port", "unix://", "/a.sock", "a\nb"]
)
def test_a_malformed_address_shows_the_accepted_forms(monkeypatch, host):
    monkeypatch.setenv("DOCKER_HOST", host)
    with pytest.raises(BackendUnavailable, match=r"^[^\n]*write it as unix://"):
        find_endpoint()


def test_a_broken_context_does_not_fall_back_to_another_engine(config):
    (config / "docker.sock").touch()
    (config / "config.json").write_text('{"currentContext": "gone"}')
    with pytest.raises(BackendUnavailable, match=r"'gone'.*docker context use"):
        find_endpoint()
    (config / "config.json").write_text("{")
    with pytest.raises(BackendUnavailable, match=r"config\.json.*repair"):
        find_endpoint()


def test_no_engine_names_the_remedy():
    with pytest.raises(BackendUnavailable, match="set DOCKER_HOST"):
        find_endpoint()


@pytest.mark.parametrize(
    ("newest", "oldest", "agreed"),
    [("1.41", "1.12", "1.41"), ("1.52", "1.44", "1.47"), ("1.100", "1.60", "1.60")],
)
def test_api_version(newest, oldest, agreed):
    assert agree_on_api({"ApiVersion": newest, "MinAPIVersion": oldest}) == agreed


def test_an_old_engine_is_refused():
    with pytest.raises(BackendUnavailable, match="too old"):
        agree_on_api({"ApiVersion": "1.39"})


ROOTLESS = {"SecurityOptions": ["name=rootless"], "CgroupVersion": "2", "CgroupDriver": "systemd"}


@pytest.mark.parametrize(
    ("info", "limits"),
    [
        ({}, {"memory", "pids"}),
        ({"CgroupDriver": "none"}, set()),
        (ROOTLESS | {"CgroupVersion": "1"}, set()),
        (ROOTLESS | {"CgroupDriver": "cgroupfs"}, set()),
        (ROOTLESS, {"memory", "pids"}),
    ],
)
def test_limits_count_only_where_there_are_cgroups(info, limits):
    claims = {"MemoryLimit": True, "PidsLimit": True, "CpuCfsQuota": False}
    assert read_report("", "1.41", {}, claims | info).limits == limits


def test_a_runtime_is_known_by_its_program_and_never_by_its_name():
    runtimes = {"safe": {"path": "/opt/runsc"}, "runsc": {"path": "/opt/runsc/runc"}, "runc": {}}
    report = read_report("", "1.41", {}, {"Runtimes": runtimes})
    assert (report.gvisor_runtimes, report.runc_runtimes) == (("safe",), ("runsc",))


@pytest.mark.parametrize(
    ("controllers", "limits"),
    [(["cpu", "io", "memory", "pids"], {"memory", "swap", "cpus", "pids"}), (["pids"], {"pids"})],
)
def test_podman_on_cgroup_v2_has_its_controllers_and_one_runtime(controllers, limits):
    runtime = {"name": "crun", "path": "/usr/bin/crun"}
    host = {"cgroupVersion": "v2", "cgroupControllers": controllers, "ociRuntime": runtime}
    said = {"MemoryLimit": True, "PidsLimit": True, "Runtimes": {"runsc": {"path": "/bin/runsc"}}}
    report = read_report("", "1.41", {}, said | podmans_own({"host": host}))
    assert (report.limits, report.runtimes, report.gvisor_runtimes) == (limits, ("crun",), ())


def test_an_engines_text_becomes_one_plain_line():
    assert one_line("\x1b[91ma\r\nb\x07\x1b]0;c") == "a b ]0;c"
    assert len(one_line("x" * 10_000)) < 500
