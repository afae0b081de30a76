"""Root inside is never root outside: the host, shared layers, mounts and each limit hold."""

import os
import socket
import stat
import subprocess
import sys

import pytest
from support import python_output, succeeded

from fumehood import Sandbox

pytestmark = pytest.mark.backends("native", "docker", "gvisor", "runsc", "microvm")
ROOTS = 0x4FB  # CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID and NET_BIND_SERVICE.


@pytest.fixture(scope="module")
def box(options):
    with Sandbox(**options, sudo=True, timeout=120) as sandbox:
        yield sandbox


def as_root(box, code, **more):
    return box.exec(["sudo", "python3", "-c", code], **more)


def limited(options, **limits):
    return Sandbox(**options, sudo=True, timeout=120, **limits)


def test_root_holds_only_what_installing_needs(box):
    def status(prefix):
        lines = box.exec(f"{prefix} cat /proc/self/status").stdout.splitlines()
        return {key: value.strip() for key, value in (it.split(":", 1) for it in lines)}

    root, user = status("sudo"), status("")
    assert int(root["CapEff"], 16) & 0xB == 0xB
    assert [int(root[f"Cap{kind}"], 16) & ~ROOTS for kind in ("Prm", "Eff", "Bnd")] == [0] * 3
    assert [int(user[f"Cap{kind}"], 16) for kind in ("Prm", "Eff", "Inh")] == [0] * 3
    assert (root["Seccomp"], user["Seccomp"]) == ("2", "2")
    script = "import ctypes; print(ctypes.CDLL(None).prctl(39, 0, 0, 0, 0))"
    assert as_root(box, script).stdout == "1\n"


def test_root_cannot_reach_the_hosts_files_or_listeners(box, tmp_path):
    (canary := tmp_path / "canary").write_text("secret")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        code = succeeded(
            *(f"open('{prefix}{canary}')" for prefix in ("", "/proc/self/root/..")),
            f"socket.create_connection({listener.getsockname()}, 5)",
        )
        assert len(python_output(code).splitlines()) == 3
        assert as_root(box, code).stdout == ""


CHANGES = {
    "device": "os.mknod('canary-device', 0o20600, os.makedev(1, 3))",
    "setting": "open('/proc/sys/kernel/domainname', 'w')",
    "cgroup": "open('/sys/fs/cgroup/canary', 'w')",
    "capability": "open('canary', 'w');"
    " os.setxattr('canary', 'security.capability', bytes([0, 0, 0, 2]) + bytes(16))",
    "chroot": "os.chroot('.')",
    "namespace": "os.system('unshare --user true') == 0 or open('')",
    "mount": "os.mkdir('canary-folder');"
    " os.system('mount -t tmpfs none canary-folder') == 0 or open('')",
}


@pytest.mark.parametrize("change", CHANGES)
def test_root_cannot_change_the_machine(box, change):
    code = succeeded(harmless := "open('canary', 'w')", CHANGES[change])
    assert as_root(box, code, cwd="/etc").stdout == f"{harmless}\n"


@pytest.mark.backends("native")
@pytest.mark.skipif(os.geteuid() != 0, reason="only the real root can")
@pytest.mark.parametrize("change", CHANGES)
def test_the_real_root_can_make_each_change(change, tmp_path):
    """The control, in namespaces of its own. A tmpfs stands in for the cgroups."""
    script = 'mount -t tmpfs none /sys/fs/cgroup && exec "$0" -c "$1"'
    argv = ["unshare", "--mount", "--uts", "sh", "-c", script, sys.executable]
    said = subprocess.check_output([*argv, succeeded(CHANGES[change])], cwd=tmp_path, text=True)
    assert said == f"{CHANGES[change]}\n"


def test_what_root_writes_reaches_no_other_sandbox(box, options):
    look = "cat /etc/neighbour /usr/bin/neighbour; ls /usr/bin/tac; tail -n1 /etc/group"
    with Sandbox(**options, sudo=True) as earlier:
        before = earlier.exec(look).stdout
        change = (
            "tee /etc/neighbour /usr/bin/neighbour; rm /usr/bin/tac; echo x:x:4321: >>/etc/group"
        )
        assert box.exec(["sudo", "sh", "-ec", change], stdin="canary\n").ok
        assert box.exec(look).stdout == "canary\ncanary\nx:x:4321:\n"
        with Sandbox(**options, sudo=True) as later:
            assert earlier.exec(look).stdout == later.exec(look).stdout == before
    assert "/usr/bin/tac" in before


@pytest.mark.backends("native")
def test_mounts_and_withheld_files_hold(options, tmp_path):
    for name in ("readonly", "project"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text("before")
    (tmp_path / "project/.env").write_text("canary")
    settings = {"workspace": tmp_path / "project", "workspace_mode": "direct"}
    attempts = (
        "open('/data/file').read(); open('made', 'w').write('x'); os.chown('made', 42, 42);"
        " os.chmod('made', 0o6755)",
        "open('/data/file', 'w')",
        "os.chmod('/data/file', 0o777)",
        "os.chmod('/data/file', 0o4777)",
        "os.rename('.env', 'moved')",
        "os.link('.env', 'linked')",
        "'canary' in open('.env').read() or open('')",
        "os.open('created', os.O_CREAT, 0o2755)",
    )
    with Sandbox(**options, **settings, sudo=True, mounts={tmp_path / "readonly": "/data"}) as box:
        assert as_root(box, succeeded(*attempts)).stdout.splitlines() == [attempts[0]]
    made = (tmp_path / "project/made").stat()
    assert (made.st_uid, made.st_mode & (stat.S_ISUID | stat.S_ISGID)) == (os.geteuid(), 0)
    assert (tmp_path / "readonly/file").read_text() == "before"


@pytest.mark.backends("native")
def test_root_stores_no_setuid_file_in_a_mount(options, tmp_path):
    changes = """if 1:
        import os
        os.chdir("/out")
        for number, change in enumerate((
            lambda name, mode: os.chmod(name, mode),
            lambda name, mode: os.chmod(f"/out/{name}", mode),
            lambda name, mode: os.chmod(os.open(name, os.O_RDONLY), mode),
            lambda name, mode: os.chmod(f"out/{name}", mode, dir_fd=os.open("/", os.O_RDONLY)),
            lambda name, mode: os.chmod(name, mode, follow_symlinks=False),
        )):
            os.close(os.open(str(number), os.O_CREAT, 0))
            change(str(number), 0o6751)
    """
    with Sandbox(**options, profile="dev", mounts=[f"{tmp_path}:/out:rw"]) as box:
        assert box.exec("sleep 99", timeout=0.1).status == "timeout"  # A kill changes nothing.
        assert as_root(box, changes).stderr == ""
        for missing in ("/out/missing", ""):
            assert (
                "FileNotFoundError"
                in as_root(box, f"import os; os.chmod({missing!r}, 0o4755)").stderr
            )
    assert [stat.S_IMODE(it.stat().st_mode) for it in tmp_path.iterdir()] == [0o751] * 5


@pytest.mark.backends("native")
def test_root_cannot_take_over_what_drops_setuid_bits(options, tmp_path):
    """Whoever answers the filter can let a call through. Ours is the sandbox's second process."""
    code = """if 1:
        import ctypes, os, struct, subprocess, sys
        libc, seccomp = ctypes.CDLL(None), {"x86_64": 317, "aarch64": 277}[os.uname().machine]
        for pid in (subprocess.Popen(["sleep", "99"]).pid, 2) if os.path.exists("/out") else ():
            pidfd = libc.syscall(434, pid, 0)  # Conda's Python has no os.pidfd_open.
            print(libc.syscall(438, pidfd, 0, 0) >= 0, end=" ")  # pidfd_getfd
            print(libc.ptrace(0x4206, pid, 0, 0) == 0, end=" ")  # PTRACE_SEIZE
            os.kill(pid, 9) if pid != 2 else None
        allow = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0x7FFF0000))
        program = struct.pack("HP", 1, ctypes.addressof(allow))
        libc = ctypes.CDLL(None, use_errno=True)
        print(libc.syscall(seccomp, 1, 8, program) >= 0 or os.strerror(ctypes.get_errno()))
    """
    settings = {**options, "profile": "dev", "syscalls": ["pidfd_getfd"]}
    with Sandbox(**settings) as box:
        assert as_root(box, code).stdout == "True\n"
    with Sandbox(**settings, mounts=[f"{tmp_path}:/out:rw"]) as box:
        assert box.exec("grep ^PPid /proc/2/status").stdout == "PPid:\t1\n"
        assert as_root(box, code).stdout == "True True False False Invalid argument\n"


@pytest.mark.backends("native", "docker", "gvisor", "microvm")
def test_memory_and_pids_hold(options):
    fill = "held = b'1' * (%d << 20)"
    # Each uid has a count of its own, where no cgroup counts them all.
    crowd = """if 1:
        import os, time
        for number in range(%d):
            if os.fork() == 0:
                os.setuid(100 + number)
                time.sleep(2)
                os._exit(0)
            time.sleep(0.01)
    """
    with limited(options, pids=16) as box:
        assert as_root(box, crowd % 4).ok
        assert "BlockingIOError" in as_root(box, crowd % 60).stderr
    with limited(options, memory="128m") as box:
        assert as_root(box, fill % 32).ok
        assert as_root(box, fill % 256).status == "out_of_memory"


@pytest.mark.backends("native", "microvm")  # An engine has no cap for it, and says so.
@pytest.mark.parametrize("keep", ["pass", "os.unlink(name)"], ids=["named", "deleted"])
def test_the_root_counts_towards_disk(options, keep):
    write = f"""if 1:
        import os, time
        for number in range(%d):
            name = f"/usr/lib/{{number}}"
            os.write(os.open(name, os.O_RDWR | os.O_CREAT), bytes(4 << 20))
            {keep}
        time.sleep(%d)
    """
    with limited(options, disk="64m") as box:
        assert as_root(box, write % (4, 0)).ok
        result = as_root(box, write % (100, 30))
        assert (result.ok, result.limit) == (False, "disk")
