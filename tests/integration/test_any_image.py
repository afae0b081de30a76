"""Images that cannot run the guest themselves, and package managers in a writable root."""

import asyncio
import uuid

import pytest
from docker_engine import docker

import fumehood
from fumehood.backends.docker import fallback
from fumehood.backends.docker.images import our_image

pytestmark = pytest.mark.backends("docker", "runsc")

SCRIPT = """
import ctypes, multiprocessing, sqlite3, ssl, zlib
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        print(pool.map(abs, [-1, -2]))
"""
PACKAGE = r"""
set -e
mkdir -p p/DEBIAN p/usr/bin
printf 'Package: hello\nVersion: 1\nArchitecture: all\n' >p/DEBIAN/control
printf 'Maintainer: a\nDescription: b\n' >>p/DEBIAN/control
printf '#!/bin/sh\nset -e\ninstall -d -o daemon -m 700 /var/lib/hello\n' >p/DEBIAN/postinst
echo 'touch /var/lib/hello/a' >>p/DEBIAN/postinst
printf '#!/bin/sh\necho hello\n' >p/usr/bin/hello
chmod 755 p/DEBIAN/postinst p/usr/bin/hello
dpkg-deb --build p hello.deb
apt-get install -y ./hello.deb
"""


@pytest.fixture(scope="module")
def busybox(options, testbed):
    with fumehood.Sandbox(**options, image=testbed("BUSYBOX_IMAGE")) as box:
        yield box


@pytest.fixture
def image_from():
    """Builds an image from ours, with one command run in it."""
    name = f"fumehood-test-changed:{uuid.uuid4().hex}"

    def build(command):
        container = uuid.uuid4().hex
        docker(
            "run", "--network=none", "-u0", "--name", container, our_image(), "sh", "-c", command
        )
        docker("commit", "--change=ENV PYTHONHOME=/usr", container, name)
        docker("rm", container)
        return name

    yield build
    docker("rmi", "--force", name)


def test_an_image_with_only_busybox_runs_commands_and_file_calls(busybox):
    busybox.files.write("a", "text")
    assert busybox.exec("cat a; readlink /bin/cat").stdout == "textbusybox\n"
    assert "LD_" not in busybox.exec(["env"]).stdout


def test_python_scripts_run_on_the_lent_python(busybox):
    result = busybox.exec(fumehood.Script(SCRIPT))
    assert (result.stdout, result.stderr) == ("[1, 2]\n", "")
    assert busybox.exec("python3 -c 'print(6 * 7)'").stdout == "42\n"


@pytest.mark.filterwarnings("ignore::fumehood.errors.ProtectionWarning")
def test_even_root_cannot_change_the_lent_python(options, testbed):
    keywords = {"image": testbed("BUSYBOX_IMAGE"), "user": "root", "readonly_root": False}
    code = "touch /bin/new && echo made; touch /.fumehood/lib/new"
    result = fumehood.run(code, language="bash", **options, **keywords)
    assert result.stdout == "made\n"
    assert "Read-only" in result.stderr


@pytest.mark.backends("docker")
def test_an_image_with_a_fit_python_keeps_it(options, testbed):
    code = "import os, sys; print(sys.executable, os.path.exists('/.fumehood'))"
    result = fumehood.run(code, **options, image=testbed("BASE_IMAGE"))
    assert result.stdout == "/usr/bin/python3 False\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [
        "rm /usr/bin/python3*",
        "rm -r /usr/lib/python3*/ctypes",
        "echo 'import sys; sys.version_info = (3, 6)' >$(echo /etc/python3.*)/sitecustomize.py",
        "rm -r /usr/lib/python3*/encodings",
    ],
)
def test_an_image_whose_python_is_missing_or_unfit_is_lent_ours(
    options, busybox, image_from, damage
):
    with fumehood.Sandbox(**options, image=image_from(damage)) as box:
        assert box.exec(fumehood.Script("console.log(42)", "javascript")).stdout == "42\n"
        assert box.exec(fumehood.Script("import ctypes; print(ctypes.__file__)")).stdout.startswith(
            "/.fumehood/"
        )


@pytest.mark.slow
@pytest.mark.backends("docker")
async def test_a_missing_volume_is_filled_by_two_at_once(options, testbed, monkeypatch):
    name = f"fumehood-test-{uuid.uuid4().hex}"
    monkeypatch.setattr(fallback, "volume_name", lambda: name)
    keywords = {**options, "image": testbed("BUSYBOX_IMAGE")}
    boxes = await asyncio.gather(*(fumehood.AsyncSandbox(**keywords).start() for _ in range(2)))
    for box in boxes:
        assert (await box.exec("ls /.fumehood")).stdout == "bin\nlib\n"
        await box.close()
    docker("volume", "rm", name)


@pytest.mark.filterwarnings("ignore::fumehood.errors.ProtectionWarning")
def test_root_installs_a_package_in_the_containers_own_layer(options, testbed):
    keywords = {**options, "image": testbed("BASE_IMAGE"), "user": "root"}
    with fumehood.Sandbox(**keywords, readonly_root=False) as box:
        result = box.exec(PACKAGE, timeout=100)
        assert result.ok, result.stdout + result.stderr
        assert box.exec("hello").stdout == "hello\n"
        assert (
            "CHOWN, DAC_OVERRIDE, FOWNER, KILL, SETGID, SETUID" in box.protections["privileges"].by
        )
        as_other = "import os, time; os.setuid(1); time.sleep(60)"
        assert box.exec(fumehood.Script(as_other), timeout=0.5).status == "timeout"
        assert box.exec("true").ok
    with fumehood.Sandbox(**keywords) as box:
        assert not box.exec("hello").ok
        assert "no capabilities" in box.protections["privileges"].by
