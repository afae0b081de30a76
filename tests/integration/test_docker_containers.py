"""What code finds inside a container, beyond what every back end promises."""

import json
import uuid

import pytest
from docker_engine import Mark, docker

import fumehood
from fumehood.backends.docker.images import our_image

pytestmark = pytest.mark.backends("docker", "runsc")

MIB = 1 << 20
# The size of each mount that takes a new file, even after a chmod.
WRITABLE = """
import contextlib, json, os
found = {}
for line in open("/proc/mounts"):
    path = line.split()[1]
    with contextlib.suppress(OSError):
        os.chmod(path, os.stat(path).st_mode | 0o200)
    with contextlib.suppress(OSError):
        open(path + "/probe" if os.path.isdir(path) else path, "a").close()
        if os.path.isdir(path) or os.path.isfile(path):
            found[path] = os.statvfs(path).f_blocks * os.statvfs(path).f_frsize
print(json.dumps(found))
"""
SHARES = {"/workspace": 8 * MIB, "/tmp": 7 * MIB, "/dev/shm": MIB}


def python(box, code):
    result = box.exec(["python3", "-c", code])
    assert result.ok, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def mark():
    return Mark()


@pytest.fixture(scope="module")
def box(options, mark):
    with fumehood.Sandbox(**options, disk="16m", labels=mark.labels, env={"K": "canary"}) as box:
        yield box


def test_the_engine_holds_a_hardened_container(box, mark, backend):
    container = mark.inspect()
    host = container["HostConfig"]
    added = ["SETGID", "SETUID", "SETPCAP"] * (backend == "runsc")  # For its guest to step down.
    assert (host["NetworkMode"], host["CapDrop"], host["CapAdd"] or []) == ("none", ["ALL"], added)
    assert (host["Privileged"], host["ReadonlyRootfs"], host["AutoRemove"]) == (False, True, True)
    assert host["Memory"] == host["MemorySwap"] == 1024 * MIB
    assert "no-new-privileges" in host["SecurityOpt"]
    assert container["LogPath"] == ""
    assert "canary" not in json.dumps(container)
    assert box.protections.isolation == ("gvisor" if backend == "runsc" else "process")
    assert all(protection.enforced for protection in box.protections.values())


def test_only_the_capped_folders_are_writable(box):
    assert json.loads(python(box, WRITABLE)) == SHARES


def test_root_gets_no_more_room_unless_protections_says_so(options):
    with fumehood.Sandbox(**options, disk="16m", user="root") as box:
        assert box.exec("id -u").stdout == "0\n"
        found = json.loads(python(box, WRITABLE))
        if "what root writes to /dev" in box.protections["disk"].by:
            del found["/dev"]
    assert found == SHARES


@pytest.mark.backends("docker")
def test_empty_files_are_capped(box):
    result = box.exec("mkdir /dev/shm/many && cd /dev/shm/many && touch $(seq 1000)")
    made = int(box.exec("ls /dev/shm/many | wc -l; rm -r /dev/shm/many").stdout)
    assert "No space left" in result.stderr
    assert 200 < made < 256


def test_names_resolve_on_loopback_where_low_ports_are_free(box):
    assert box.exec("grep -E '^(nameserver|search)' /etc/resolv.conf").stdout == (
        "nameserver 127.0.0.1\n"
    )
    code = """
import socket
socket.socket(type=socket.SOCK_DGRAM).bind(("localhost", 54))
socket.create_server((socket.gethostname(), 443))
print("bound")
"""
    assert python(box, code) == "bound\n"


def test_our_image_has_the_languages_and_no_package_manager(box):
    found = box.exec("for c in python node bash apt-get dpkg pip npm; do command -v $c; done")
    assert [path.rpartition("/")[2] for path in found.stdout.split()] == ["python", "node", "bash"]
    assert box.exec("echo $PATH").stdout.endswith(":/tmp/.home/.local/bin\n")


@pytest.mark.parametrize(("user", "ids"), [(None, "1000 1000"), ("nobody:daemon", "65534 1")])
def test_stored_folders_belong_to_the_user(options, user, ids):
    with fumehood.Sandbox(**options, memory="256m", disk="1g", user=user) as box:
        result = box.exec("touch /workspace/a /tmp/a ~/a /dev/shm/a && echo $(id -u) $(id -g)")
        assert result.stdout == f"{ids}\n", result.stderr
        assert "watched from the host" in box.protections["disk"].by


@pytest.mark.parametrize("folder", ["/workspace", "/tmp"])
def test_each_stored_folder_counts_against_disk(options, folder):
    with fumehood.Sandbox(**options, memory="128m", disk="70m") as box:
        fill = "for i in $(seq %d); do head -c 10M /dev/zero >%s/$i; done; sleep %d"
        assert box.exec(fill % (3, folder, 0)).ok
        assert box.exec(fill % (10, folder, 10)).limit == "disk"


def test_a_capability_reaches_root_only_when_granted(options):
    code = "import os; open('a', 'w'); os.chown('a', 5, 5)"
    assert "PermissionError" in fumehood.run(code, **options, user="root").stderr
    assert fumehood.run(code, **options, user="root", capabilities=["CHOWN"]).ok


@pytest.mark.filterwarnings("ignore::fumehood.errors.ProtectionWarning")
def test_a_writable_root_is_reported_as_uncapped(options):
    with fumehood.Sandbox(**options, user="root", readonly_root=False) as box:
        assert box.exec("touch /usr/bin/new").ok
        assert not box.protections["disk"].enforced


@pytest.mark.backends("runsc")
@pytest.mark.slow
def test_gvisor_has_room_for_every_process_that_pids_allows(options):
    code = """
import subprocess
children = []
try:
    while len(children) < 200:
        children.append(subprocess.Popen(["sleep", "60"]))
except BlockingIOError:
    print(len(children))
"""
    assert fumehood.run(code, **options, pids=100, timeout=90).stdout == "99\n"


def test_an_images_own_settings_have_no_effect(options, box):
    name = f"fumehood-test-odd:{uuid.uuid4().hex}"
    changes = ['ENTRYPOINT ["false"]', "HEALTHCHECK CMD true", "VOLUME /var/tmp /tmp/", "USER 0"]
    source = docker("create", our_image(), "true").strip()
    docker("commit", *(f"--change={change}" for change in changes), source, name)
    docker("rm", source)
    mark = Mark()
    try:
        with fumehood.Sandbox(**options, image=name, disk="16m", labels=mark.labels) as odd:
            assert json.loads(python(odd, WRITABLE)) == SHARES
            assert odd.exec("id -u").stdout == "1000\n"
            assert not mark.inspect()["State"].get("Health")
            assert odd.protections.fingerprint != box.protections.fingerprint
    finally:
        docker("rmi", "--force", name)
