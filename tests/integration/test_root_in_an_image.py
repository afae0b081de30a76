"""With an image, `user="root"` and a writable root, the code finds what `docker run` gives it."""

import subprocess
import tarfile
from io import BytesIO

import pytest
from docker_engine import docker
from registries import Made

from fumehood import Sandbox, Script

pytestmark = [
    pytest.mark.backends("native", "docker", "gvisor", "runsc", "microvm"),
    pytest.mark.filterwarnings("ignore::fumehood.ProtectionWarning"),
]
FILES = {
    "etc/passwd": "root:x:0:0::/root:/bin/sh\nweb:x:33:33::/:/bin/sh\n",
    "etc/group": "root:x:0:\nweb:x:33:\n",
    "etc/pam.d/su": "".join(
        f"{it} sufficient pam_permit.so\n" for it in ("auth", "account", "session")
    ),
    "root/note": "home\n",
    "tmp/left": "left\n",
    "workspace/app/code": "code\n",
}
PROGRAMS = ("/usr/bin/dash", "/usr/bin/cat", "/usr/bin/id", "/usr/bin/rm", "/usr/bin/su")
LOOK = "echo $PWD $HOME; cat ~/note /tmp/left /workspace/app/code"


@pytest.fixture(scope="module")
def root(options, backend, tmp_path_factory):
    """The options for an image that has the host's `su`."""
    permit = subprocess.getoutput("ls /usr/lib/*/security/pam_permit.so")
    needed = subprocess.getoutput(f"ldd {' '.join(PROGRAMS)} {permit}").split()
    if "No" in needed:
        pytest.skip("this system is not like Debian")
    libraries = {it for it in needed if it.startswith("/") and not it.endswith(":")}
    with tarfile.open(fileobj=(layer := BytesIO()), mode="w", dereference=True) as tar:
        for path in (*PROGRAMS, *libraries):
            tar.add(path)
        tar.add(permit, permit.removeprefix("/usr"))
        tar.add("/bin/sh")
        for name, text in FILES.items():
            (info := tarfile.TarInfo(name)).size = len(text)
            tar.addfile(info, BytesIO(text.encode()))
    made = Made(layer.getvalue(), WorkingDir="/workspace/app")
    image = made.archive(tmp_path_factory.mktemp("image") / "image.tar")
    yield {**options, "image": image, "user": "root", "readonly_root": False, "timeout": 120}
    if backend in ("docker", "runsc"):
        docker("rmi", "-f", f"fumehood-image:{made.id}")


def test_it_has_the_images_home_files_and_users(root):
    with Sandbox(**root) as box:
        result = box.exec(LOOK)
        assert result.stdout == "/workspace/app /root\nhome\nleft\ncode\n", result
        if "not real" not in box.protections["privileges"].by:
            result = box.exec("su web -c 'id -u'")
            assert result.stdout == "33\n", result


@pytest.mark.backends("native", "docker")
def test_a_small_disk_caps_the_workspace(root):
    write = """if 1:
        import time
        for number in range(%d):
            with open(f"/workspace/{number}", "wb") as file:
                file.write(bytes(4 << 20))
        time.sleep(%d)
    """
    with Sandbox(**root, sudo=True, disk="32m") as box:
        assert box.exec(Script(write % (2, 0))).ok
        assert box.exec(Script(write % (20, 60))).limit == "disk"


@pytest.mark.slow
def test_the_images_files_join_no_workspace_and_no_snapshot(root, tmp_path):
    (tmp_path / "mine").touch()
    with Sandbox(**root, workspace=tmp_path) as box:
        assert box.exec("echo /workspace/*; cat /tmp/left").stdout == "/workspace/mine\nleft\n"
    with Sandbox(**root) as box:
        assert box.exec("rm /workspace/app/code").ok
        with box.fork() as fork:
            assert fork.exec("echo /workspace/app/*").stdout == "/workspace/app/*\n"
