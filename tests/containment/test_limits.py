"""Each limit holds and is named, with a control that passes under a higher one."""

import io
import os
import tracemalloc
import zipfile

import pytest
from on_microvm import stretch
from support import eventually

import fumehood
from fumehood import BackendUnavailable, SandboxGone, Script

HOG = "x = b'1' * (200 << 20); print('filled')"
FORKS = """
import os, time
for count in range(40):
    if os.fork() == 0:
        time.sleep(60)
        os._exit(0)
print("forked")
"""


def run(code, options, **more):
    """Skips only where the machine cannot enforce a limit, as for a user with no cgroups."""
    with sandbox(options, **more) as box:
        return box.exec(code if isinstance(code, Script) else Script(code))


def sandbox(options, **more):
    try:
        return fumehood.Sandbox(**options, **more)
    except BackendUnavailable as error:
        if "cannot enforce" in str(error) and os.geteuid() != 0:
            pytest.skip(str(error))
        raise


def test_timeout_keeps_the_output_so_far(options):
    code = """if 1:
        import signal
        for number in (signal.SIGINT, signal.SIGALRM, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        print("line")
        while True: pass
    """
    seconds = 1.5 * min(stretch(options), 4)
    with sandbox(options, timeout=seconds) as box:
        result = box.exec(Script(code))
        assert (result.status, result.limit, result.exit_code) == ("timeout", "timeout", 124)
        assert result.stdout == "line\n"
        assert box.exec(f"sleep {seconds + 0.5}; echo lifted", timeout=None).stdout == "lifted\n"


def test_timeout_kills_a_tree_that_tries_to_get_away(options):
    code = """if 1:
        import os, resource, time
        def hide():
            os.setsid()
            os.environ.clear()
            tag = resource.getrlimit(resource.RLIMIT_RSS)[0]
            resource.setrlimit(resource.RLIMIT_RSS, (tag - 1, tag - 1))
        for hop in (False, True):
            if os.fork() == 0:
                if os.fork():
                    os._exit(0)
                hide()
                for _ in range(3000):
                    with open("beats", "a") as beats:
                        beats.write(".")
                    time.sleep(0.01)
                    if hop and os.fork():
                        os._exit(0)
                os._exit(0)
        time.sleep(60)
    """
    with sandbox(options) as box:
        assert box.exec(Script(code), timeout=2 * stretch(options)).status == "timeout"
        before, after = box.exec("wc -c < beats; sleep 0.3; wc -c < beats").stdout.split()
        assert before == after != "0"


def test_memory(options):
    assert run(HOG, options, memory="400m").stdout == "filled\n"
    wrapper = f"""if 1:
        import subprocess, sys
        print("before")
        subprocess.run([sys.executable, "-c", {HOG!r}], check=True)
    """
    result = run(wrapper, options, memory="128m")
    assert (result.status, result.limit, result.exit_code) == ("out_of_memory", "memory", 137)
    assert result.stdout == "before\n"


def test_memory_counts_files_that_live_in_it(options):
    code = "import ctypes, os\nfd = ctypes.CDLL(None).memfd_create(b'm', 0)\n"
    code += "for _ in range(200): os.write(fd, bytes(1 << 20))"
    assert run(code, options, memory="400m").ok
    assert run(code, options, memory="128m").status == "out_of_memory"


@pytest.mark.backends("native")
def test_a_memory_kill_never_takes_the_guest(options):
    # Many small processes, each of which looks less guilty than the guest.
    code = r"""
        echo 0 > /proc/self/oom_score_adj
        for i in $(seq 60); do head -c 4000000 /dev/zero | { x=$(tr '\0' 1); sleep 1; } & done
        wait
    """
    with sandbox(options, memory="48m", timeout=100) as box:
        assert box.exec(code).limit == "memory"
        eventually(lambda: box.exec("echo alive").stdout == "alive\n")


@pytest.mark.slow
def test_cpus(options):
    # Timed from inside by the clock on the wall, as gVisor's CPU clock runs on while throttled.
    code = """if 1:
        import time
        began = last = time.monotonic()
        running = 0
        while last < began + 2:
            now = time.monotonic()
            running += now - last if now - last < 0.001 else 0
            last = now
        print(running / (last - began))
    """
    with sandbox(options, cpus=0.1) as slow, sandbox(options, cpus=1) as quick:

        def is_told_apart():
            """A busy machine holds code back too, so only a run beside a faster one counts."""
            both = [box.spawn(Script(code)) for box in (slow, quick)]
            held, free = (float(process.wait().stdout) for process in both)
            assert 0 < held < 0.22  # The throttle acts at a tick, so a little late.
            return free > 0.25

        eventually(is_told_apart, 100)


def test_pids(options):
    assert run(FORKS, options, pids=64).stdout == "forked\n"
    result = run(FORKS, options, pids=16)
    assert (result.ok, result.limit) == (False, "pids")


def test_a_fork_loop_leaves_the_sandbox_and_its_neighbour_working(options):
    loop = """if 1:
        import os, time
        end = time.time() + 20
        while time.time() < end:
            try: os.fork()
            except OSError: pass
    """
    with sandbox(options, pids=24) as box, sandbox(options) as neighbour:
        bomb = box.spawn(Script(loop), timeout=3)
        assert neighbour.exec("echo fine").stdout == "fine\n"
        assert bomb.wait().status == "timeout"
        carriers = options["backend"] == "kubernetes"
        assert 2 <= int(box.exec("echo /proc/[0-9]* | wc -w").stdout) <= 4 + carriers


def test_disk_is_one_cap_over_every_writable_folder(options):
    code = """if 1:
        import os
        written = 0
        for folder in ("/workspace", "/tmp", "/dev/shm", "/var/tmp", os.environ["HOME"]):
            try:
                with open(f"{folder}/fill{written}", "wb", 0) as file:
                    for _ in range(400):
                        written += file.write(bytes(100_000))
            except OSError:
                pass
        print(written)
    """
    result = run(code, options, disk="16m")
    assert 8 << 20 < int(result.stdout) <= 16 << 20
    assert result.limit == "disk"
    assert int(run(code, options).stdout) > 100 << 20


@pytest.mark.backends("native", "docker", "microvm")
def test_disk_caps_empty_files_too(options):
    code = "for n in range(5000): open(str(n), 'w').close()"
    assert run(code, options).ok
    assert run(code, options, disk="4m").limit == "disk"


def test_a_zip_bomb_fills_only_its_own_disk(options):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as bomb:
        bomb.writestr("zeros", bytes(64 << 20))
    code = Script("import zipfile; zipfile.ZipFile('a.zip').extractall()")
    with sandbox(options, disk="8m") as box:
        assert box.exec(code, files={"a.zip": archive.getvalue()}).limit == "disk"
        assert box.exec(Script("import os; os.remove('zeros')")).ok


@pytest.mark.backends("native")
def test_the_count_leaves_a_closed_folder_closed(options):
    with sandbox(options, disk="140m", memory="256m") as box:
        box.exec("mkdir -p a/b; head -c 8M /dev/zero >a/b/f; chmod =0 a/b; chmod =100 a")
        eventually(lambda: box.stats().disk >= 8 << 20)
        eventually(lambda: box.exec("stat -c %a a a/b").stdout.split() == ["100", "0"])


def test_a_busy_sandbox_still_answers(options):
    busy = r"""
        x=1; for i in $(seq 24); do x=$x$x; done
        for i in $(seq 12); do (while :; do :; done) & done
        echo up; wait
    """
    with sandbox(options, memory="256m") as box:
        process = box.spawn(busy, timeout=60)
        assert next(process.stream()).text == "up\n"
        assert box.exec("cat a", files={"a": "written"}).stdout == "written"
        process.kill()
        assert process.wait().status == "signalled"


def test_an_output_flood_costs_the_host_nothing(options):
    with sandbox(options, max_output="64k") as box:
        tracemalloc.start()
        try:
            flood = box.spawn("head -c 100000000 /dev/zero")
            assert fumehood.run("print(1)", **options).stdout == "1\n"
            result = flood.wait()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert (result.ok, result.truncated) == (True, True)
    assert peak < 20 << 20


def test_the_strict_profile_runs_nothing_that_the_code_wrote(options):
    code = Script(
        "for d in . /tmp /dev/shm ~; do cp /bin/true $d/t && $d/t && echo ran; done", "bash"
    )
    assert run(code, options).stdout == "ran\n" * 4
    assert run(code, options, profile="strict").stdout == ""
    writes = Script("echo word >f && cat f", "bash")
    assert run(writes, options, profile="strict").stdout == "word\n"


def test_a_closed_sandbox_refuses_calls(options):
    with sandbox(options) as box:
        pass
    with pytest.raises(SandboxGone, match="closed"):
        box.exec("true")
