"""A `disk` with no hard cap holds against a hostile writer, on a file system of the test's own."""

# ruff: noqa: F811 - fixtures are imported

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from other_user import NOBODY, as_nobody, installed, needs_root  # noqa: F401
from support import descendants, eventually, python_output

import fumehood
from fumehood import Script

MIB = 1 << 20
PROMISED = 256 * MIB
STORED = {"disk": "140m", "memory": "256m"}

# Each round takes 4 MiB in a new file, and `keep` says what becomes of it.
WRITER = """
import ctypes, os, socket, sys, threading, time
libc = ctypes.CDLL(None)
libc.mmap.argtypes = [ctypes.c_long] * 6
here, there = socket.socketpair()
def write():
    for n in range(int(sys.argv[1])):
        os.makedirs(f"d{{n}}", exist_ok=True)
        fd = os.open(name := f"d{{n}}/f", os.O_RDWR | os.O_CREAT)
        os.write(fd, bytes(4 << 20))
        {keep}
    time.sleep(float(sys.argv[2]))
write()
"""
WAYS = {
    "plain": "os.close(fd)",
    "deleted but open": "os.unlink(name)",
    "deleted but mapped": "libc.mmap(0, 4096, 1, 1, fd, 0); os.close(fd); os.unlink(name)",
    "deleted and in a socket": "socket.send_fds(here, [b'x'], [fd]); os.close(fd); os.unlink(name)",
    "closed to others": "libc.prctl(4, 0); os.unlink(name)",
    "in a closed folder": "os.close(fd); os.chmod(f'd{n}', 0)",
    "far down": "os.close(fd); [(os.mkdir('x' * 250), os.chdir('x' * 250)) for _ in range(20)]",
}
FAST = {
    "fallocate": "for n in range(10): os.posix_fallocate(os.open(f'f{n}', 66), 0, 130 << 20)",
    "long writes": """if 1:
        zeros = mmap.mmap(-1, 139 << 20, mmap.MAP_PRIVATE, mmap.PROT_READ)
        for n in range(8):
            threading.Thread(target=os.write, args=(os.open(f'f{n}', 66), zeros)).start()
    """,
}
ON_A_SMALL_DISK = """
import json, os, sys, threading, time, warnings, fumehood
from dataclasses import replace
from fumehood.client.handle import Handle
from fumehood.options import resolve
warnings.simplefilter("ignore")
def free():
    space = os.statvfs(os.environ["FUMEHOOD_HOME"])
    return space.f_bavail * space.f_frsize
def follow():
    global least
    while True:
        least = min(least, free())
        time.sleep(0.001)
before = least = free()
threading.Thread(target=follow, daemon=True).start()
options, scripts = json.loads(sys.argv[1])
# Not `asked`, since an ordinary user here has no cgroup for `memory`.
options = replace(resolve({"backend": "native", "timeout": 100, **options}), asked=frozenset())
with Handle(options).as_a(fumehood.Sandbox) as box:
    box.start()
    limits = []
    for code, *args in scripts:
        limits.append(box.exec(fumehood.Script(code, args=args)).limit)
    print(json.dumps([limits, before - least, least, box.protections["disk"].enforced]))
"""


@pytest.fixture
def on_small_disk(tmp_path, as_nobody):
    """Runs scripts in one sandbox whose state folder is a new ext4.

    Returns each one's limit, the most that was taken, and the least that was free.
    """

    def run(options, *scripts, user="root", size="1G"):
        image, home = tmp_path / "disk.img", as_nobody["cwd"] / "small"
        home.mkdir()
        owner = NOBODY if user == "nobody" else 0
        mkfs = f"mke2fs -qF -t ext4 -m 0 -O ^has_journal -E root_owner={owner}:{owner}".split()
        subprocess.run([*mkfs, image, size], check=True, capture_output=True)
        mount = 'mount -o loop "$1" "$2" && shift 2 && exec "$@"'
        become = ["setpriv", f"--reuid={owner}", f"--regid={owner}", "--clear-groups"]
        program = [as_nobody["python"] if owner else sys.executable, "-c", ON_A_SMALL_DISK]
        words = [image, home, *become, *program, json.dumps([options, scripts])]
        try:
            done = subprocess.run(
                ["unshare", "--mount", "sh", "-c", mount, "sh", *words],
                env={**as_nobody["env"], "PATH": os.environ["PATH"], "FUMEHOOD_HOME": str(home)},
                cwd="/",
                capture_output=True,
                text=True,
            )
        finally:
            image.unlink()
        assert done.returncode == 0, done.stderr
        *found, is_enforced = json.loads(done.stdout)
        print(found)
        assert is_enforced
        return found

    return run


def room_made(box):
    return box.exec("chmod -R u+rwx .; rm -rf ./*").ok


@pytest.mark.backends("native", "docker", "gvisor", "runsc")
@pytest.mark.parametrize("way", [way for way in WAYS if "socket" not in way])
def test_a_disk_larger_than_memory_is_guarded(options, way):
    code = WRITER.format(keep=WAYS[way])
    with fumehood.Sandbox(**options, **STORED) as box:
        if not box.protections["disk"].enforced:
            pytest.skip(box.protections["disk"].by)
        result = box.exec(Script(code, args=["20", "0"]))
        assert (result.ok, result.limit) == (True, None), result
        assert room_made(box)
        result = box.exec(Script(code, args=["80", "100"]), timeout=100)
        assert (result.ok, result.limit) == (False, "disk")
        assert room_made(box)


@needs_root
@pytest.mark.backends("native")
@pytest.mark.parametrize("user", ["root", "nobody"])
@pytest.mark.parametrize("way", FAST)
def test_a_fast_writer_is_stopped_near_the_cap(on_small_disk, way, user):
    code = f"import mmap, os, threading\n{FAST[way]}"
    limits, taken, _ = on_small_disk(STORED, [code], user=user)
    assert limits == ["disk"]
    assert 140 * MIB < taken < 140 * MIB + PROMISED


@needs_root
@pytest.mark.backends("native")
@pytest.mark.parametrize(
    ("user", "way"),
    [("root", "deleted and in a socket")]
    + [("nobody", way) for way in WAYS if way not in ("plain", "far down")],
)
def test_what_the_guard_cannot_look_into_still_counts(on_small_disk, user, way):
    code = WRITER.format(keep=WAYS[way])
    clean = ["import os; os.system('chmod -R u+rwx .; rm -rf ./*')"]
    scripts = [code, "20", "0"], clean, [code, "200", "100"]
    limits, taken, _ = on_small_disk(STORED, *scripts, user=user)
    assert limits == [None, None, "disk"]
    assert taken < 140 * MIB + PROMISED


@needs_root
@pytest.mark.backends("native")
def test_no_sandbox_takes_the_hosts_reserve(on_small_disk):
    code = WRITER.format(keep=WAYS["plain"] + "; time.sleep(0.015)")
    clean = ["import os; assert os.system('rm -r d*') == 0"]
    scripts = [code, "20", "0"], [code, "200", "100"], clean, [code, "10", "0"]
    limits, _, least = on_small_disk({"disk": "10g"}, *scripts, size="512M")
    assert limits == [None, "host_disk", None, None]
    assert 0 < least < 64 * MIB


@needs_root
@pytest.mark.backends("docker")
def test_volumes_that_the_user_cannot_watch_are_not_claimed(as_nobody, testbed):
    testbed("ENGINE_NETNS")  # Only the private engine is lent to another user.
    engine = as_nobody["env"]["DOCKER_HOST"] = os.environ["DOCKER_HOST"]
    as_nobody["extra_groups"] = [os.stat(engine.removeprefix("unix://")).st_gid]
    code = """
        import warnings, fumehood
        with warnings.catch_warnings(record=True) as warned:
            box = fumehood.Sandbox(backend="docker", disk="140m", memory="256m")
        print(box.protections["disk"].enforced, "cannot enforce `disk`" in str(warned[0].message))
        print(box.exec("head -c 8M /dev/zero >a; truncate -s 141M b").limit, box.stats().disk >> 20)
        writer = "for n in 1 2 3 4; do head -c 50M /dev/zero >$n; done; sleep 600"
        print(box.exec(writer, timeout=90).limit, box.exec("rm ?; sleep 2").limit)
        box.close()
    """
    assert python_output(code, **as_nobody) == "False True\ndisk 8\ndisk None\n"


@pytest.mark.backends("native", "docker", "gvisor")
def test_empty_files_count(options):
    code = "import sys\nfor n in range(int(sys.argv[1])): open(str(n), 'w').close()"
    with fumehood.Sandbox(**options, disk="33m", memory="64m") as box:
        assert box.exec(Script(code, args=["4000"])).limit is None
        assert box.exec(Script(code, args=["9000"])).limit == "disk"


@pytest.mark.backends("native", "docker", "gvisor", "runsc")
def test_nothing_takes_space_faster_than_writing_or_out_of_sight(options):
    code = """if 1:
        import ctypes, errno, os, struct
        libc = ctypes.CDLL(None, use_errno=True)
        fd, size = os.open("f", os.O_RDWR | os.O_CREAT), ctypes.c_long(1 << 20)
        def show(result):
            print(result < 0 and ctypes.get_errno() == errno.EOPNOTSUPP)
        show(libc.fallocate(fd, 0, ctypes.c_long(0), size))
        show(libc.ioctl(fd, 0x40305828, struct.pack("hhqq24x", 0, 0, 0, 1 << 20)))
        show(libc.syscall(444, None, 0, 1))
        print(libc.posix_fallocate(fd, ctypes.c_long(0), size), os.fstat(fd).st_size)
    """
    assert fumehood.run(code, **options, **STORED).stdout == "True\nTrue\nTrue\n0 1048576\n"
    opened = ["fallocate", "ioctl", "landlock_create_ruleset"]
    with pytest.raises(fumehood.BackendUnavailable, match="out of `syscalls`"):
        fumehood.run(code, **options, **STORED, syscalls=opened)
    assert fumehood.run(code, **options).stdout.startswith("False\n")


@pytest.mark.backends("native", "docker", "gvisor")
def test_commands_that_each_write_a_little_more_end_the_sandbox(options):
    with fumehood.Sandbox(**options, disk="33m", memory="64m") as box:
        for number in range(600):  # One that is killed at once gets only a little further.
            if box.alive:
                result = box.exec(f"head -c 30M /dev/zero >{number}")
                assert result.limit == ("disk" if number else None)
        assert not box.alive


@pytest.mark.backends("native", "docker", "gvisor")
def test_the_limit_that_was_hit_is_named(options):
    with fumehood.Sandbox(**options, **STORED) as box:
        result = box.exec("truncate -s 141M a")
        assert (result.exit_code, result.limit) == (153, "disk")
        result = box.exec("head -c 100M /dev/zero >/dev/shm/a")
        assert (result.status, result.exit_code, result.limit) == ("exited", 1, "memory")


@pytest.mark.backends("native", "docker", "gvisor")
def test_a_count_does_not_wake_a_paused_sandbox(options, tmp_path):
    beat = "head -c 139M /dev/zero >a; while :; do echo >>/out/beats; sleep 0.01; done"
    tmp_path.chmod(0o777)
    with fumehood.Sandbox(**options, **STORED, mounts=[f"{tmp_path}:/out:rw"]) as box:
        box.spawn(beat, timeout=100)
        eventually((tmp_path / "beats").exists)
        box.pause()
        before = (tmp_path / "beats").stat().st_size
        for _ in range(20):  # Each forces a count, as it could be the sandbox's.
            (tmp_path / "noise").write_bytes(bytes(40 * MIB))
        assert (tmp_path / "beats").stat().st_size == before
        box.resume()
        eventually(lambda: (tmp_path / "beats").stat().st_size > before)


@pytest.mark.backends("native", "docker")
def test_a_sandbox_ends_with_its_guard(options):
    with fumehood.Sandbox(**options, **STORED) as box:
        assert box.exec("touch guarded /tmp/guarded").ok
        (guard,) = filter(_has_the_folder_open, descendants(os.getpid()))
        os.kill(guard, signal.SIGKILL)
        eventually(lambda: not box.alive)
        with pytest.raises(fumehood.SandboxGone, match="guard of its `disk` was lost"):
            box.exec("true")


def _has_the_folder_open(pid):
    with contextlib.suppress(OSError):
        links = list(Path(f"/proc/{pid}/fd").iterdir())
        return any((it / name).exists() for it in links for name in ("guarded", "tmp/guarded"))
