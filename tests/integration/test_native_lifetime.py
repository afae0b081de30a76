"""However a native sandbox or its owner ends, nothing is left on the host."""

import os
import signal
import subprocess
import sys

import pytest
from support import cgroups_of, descendants, eventually, is_running, python_output, python_process

import fumehood

pytestmark = pytest.mark.backends("native")

TESTS = os.path.dirname(os.path.dirname(__file__))
BUSY_OWNER = """
    import fumehood, warnings
    warnings.simplefilter("ignore")
    box = fumehood.Sandbox(backend="native", disk="2g")
    box.exec("mkdir -p a/b; chmod 0 a; setsid sleep 300 &")
    try:
        print("up", flush=True)
        fumehood.run("import time; time.sleep(300)", backend="native", timeout=None)
    except KeyboardInterrupt:
        print("interrupted", box.exec("echo usable").stdout, flush=True)
"""


@pytest.fixture
def owner(tmp_path):
    process = python_process(BUSY_OWNER, env={**os.environ, "FUMEHOOD_HOME": str(tmp_path)})
    assert process.stdout.readline() == "up\n"
    # The monitor, the zygote, two guests, the sleep and the run.
    eventually(lambda: len(descendants(process.pid)) >= 6)
    process.family = descendants(process.pid)
    process.stored = lambda: list(tmp_path.glob("state/scratch-v1/*"))
    assert process.stored()
    assert cgroups_of(process.pid) or os.geteuid() != 0
    yield process
    process.kill()
    process.communicate()


def nothing_left(owner):
    return not (any(map(is_running, owner.family)) or cgroups_of(owner.pid) or owner.stored())


def test_ctrl_c_ends_the_run_and_an_exit_leaves_nothing(owner):
    owner.send_signal(signal.SIGINT)
    assert owner.communicate() == ("interrupted usable\n\n", "")
    assert nothing_left(owner)


def test_a_killed_owner_leaves_nothing_even_if_its_sandboxes_are_stopped(owner):
    for pid in owner.family[2:]:
        os.kill(pid, signal.SIGSTOP)
    owner.kill()
    eventually(lambda: nothing_left(owner))


def test_gc_removes_what_a_killed_monitor_left(owner, tmp_path):
    os.kill(owner.pid, signal.SIGSTOP)
    os.kill(owner.family[0], signal.SIGKILL)
    eventually(lambda: not any(map(is_running, owner.family)))
    gc = [sys.executable, "-m", "fumehood", "gc"]
    environment = {**os.environ, "FUMEHOOD_HOME": str(tmp_path)}
    subprocess.run(gc, env=environment, check=True, capture_output=True)
    assert owner.stored(), "its owner is still alive"
    owner.kill()
    owner.wait()
    subprocess.run(gc, env=environment, check=True, capture_output=True)
    assert nothing_left(owner)


@pytest.mark.parametrize("victim", [0, 1], ids=["monitor", "zygote"])
def test_a_killed_helper_is_replaced(victim):
    owner = python_process("""
        import fumehood, warnings
        warnings.simplefilter("ignore")
        process = fumehood.Sandbox(backend="native").spawn("sleep 300")
        print(flush=True)
        try:
            process.wait()
        except fumehood.SandboxGone:
            input()
            print(fumehood.run("print('again')", backend="native").stdout)
    """)
    owner.stdout.readline()
    family = descendants(owner.pid)
    os.kill(family[victim], signal.SIGKILL)
    eventually(lambda: not any(map(is_running, family[1:])))
    assert owner.communicate("\n") == ("again\n\n", "")
    subprocess.run([sys.executable, "-m", "fumehood", "gc"], capture_output=True)


@pytest.mark.skipif(os.geteuid() != 0, reason="without cgroups, the folders are left to gc")
def test_an_owner_that_lives_on_removes_what_its_killed_monitor_left(tmp_path):
    python_output(
        """
        import glob, os, fumehood
        from support import cgroups_of, descendants, eventually
        box = fumehood.Sandbox(backend="native", disk="2g")
        monitor = descendants(os.getpid())[0]
        stored = glob.glob(os.environ["FUMEHOOD_HOME"] + "/state/scratch-v1/*")
        left = [*cgroups_of(os.getpid()), *stored, f"/proc/{monitor}"]
        assert stored and all(map(os.path.exists, left))
        os.kill(monitor, 9)
        os.waitid(os.P_PID, monitor, os.WEXITED | os.WNOWAIT)
        with fumehood.Sandbox(backend="native", disk="2g") as later:
            later.exec("echo kept > note")
            eventually(lambda: not any(map(os.path.exists, left)))
            assert later.exec("cat note").stdout == "kept\\n"
        """,
        env={**os.environ, "FUMEHOOD_HOME": str(tmp_path), "PYTHONPATH": TESTS},
    )


def test_runs_cancellations_and_failed_starts_leak_nothing():
    python_output(
        """
        import asyncio, gc, os, warnings, fumehood
        from fumehood.backends.native import backend
        from support import cgroups_of, descendants, eventually
        warnings.simplefilter("ignore", fumehood.ProtectionWarning)
        options = {"backend": "native", "spares": 0}
        def held():
            me = os.getpid()
            tables = [len(os.listdir(f"/proc/{pid}/fd")) for pid in (me, *descendants(me)[:1])]
            return tables, len(descendants(me)), len(cgroups_of(me))

        async def main():
            async with fumehood.AsyncSandbox(**options):
                pass
            before = held()
            for step in range(60):
                task = asyncio.create_task(fumehood.arun("import time; time.sleep(9)", **options))
                await asyncio.sleep(step / 4000)
                task.cancel()
                await asyncio.wait([task])
                assert task.cancelled()
            await fumehood.AsyncSandbox(**options).start()  # Dropped without a close.

            # Each of these makes the kernel refuse one step: cgroup, storage, mount, uid, seccomp.
            honest = backend.request_for
            faults = [("limits", "pids", -9), ("sandbox", "scratch_bytes", -1)]
            faults += [("sandbox", "uid", -1), ("sandbox", "seccomp", bytes(8))]
            faults += [(None, "storage", "/proc")]
            for part, key, value in faults[os.geteuid() != 0:]:
                def broken(*arguments):
                    request = honest(*arguments)
                    (request[part] if part else request)[key] = value
                    return request
                backend.request_for = broken
                try:
                    await fumehood.arun("print('unconfined')", **options)
                except fumehood.BackendUnavailable as error:
                    assert "cannot start" in str(error), error
                else:
                    raise AssertionError(key)
            await asyncio.to_thread(eventually, lambda: held() == before)
        asyncio.run(main())
        """,
        env={**os.environ, "PYTHONPATH": TESTS},
    )


def test_a_fork_of_the_owner_gets_its_own_sandboxes_and_spares_the_parents():
    output = python_output("""
        import os, sys, warnings, fumehood
        warnings.simplefilter("ignore")
        box = fumehood.Sandbox(backend="native")
        fumehood.run("pass", backend="native")
        if os.fork() == 0:
            try:
                box.exec("true")
            except fumehood.SandboxGone:
                print(fumehood.run("print('child')", backend="native").stdout, end="")
            box.close()
            sys.exit()
        os.wait()
        print(box.exec("echo parent").stdout, end="")
    """)
    assert output == "child\nparent\n"


async def test_blocking_calls_work_from_threads_and_under_a_running_loop():
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(8) as threads:
        results = threads.map(lambda n: fumehood.run(f"print({n})", backend="native"), range(40))
        assert [int(result.stdout) for result in results] == list(range(40))
    assert fumehood.run("print(1)", backend="native").stdout == "1\n"


def test_the_zygote_is_replaced_regularly(monkeypatch):
    from fumehood.backends.native import monitor_client

    def secret():
        return fumehood.run("print(hash('a'))", backend="native").stdout

    monkeypatch.setattr(monitor_client, "_MAX_FORKS", 0)
    with fumehood.Sandbox(backend="native") as older:
        assert secret() != secret()
        monkeypatch.undo()
        assert secret() == secret()
        assert older.exec("true").ok


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_thousands_of_harmless_runs_all_succeed():
    with fumehood.Pool(size=4, backend="native") as pool:
        results = pool.map(f"import json, threading; print({n})" for n in range(2500))
    assert [result.stdout for result in results] == [f"{n}\n" for n in range(2500)]


LOOK_AROUND = """
import os, signal, sys
print(sorted(os.listdir("/proc/self/fd")), [name for name in os.listdir("/proc") if name.isdigit()])
print(sorted(os.environ.items()), sys.getrecursionlimit(), signal.getsignal(signal.SIGINT))
print([(folder, files) for top in ("/tmp", "/workspace", "/home/sandbox/.fumehood", "/dev/shm")
       for folder, _, files in os.walk(top)], sorted(globals()), sys.stdin.read())
"""


def test_a_spare_that_has_rehearsed_is_like_any_new_sandbox():
    told = "\nsys.exit(sys.modules['_fumehood.guest.state'].setup['spare'])"
    printed = python_output(f"""
        import fumehood, time, warnings
        warnings.simplefilter("ignore")
        results = []
        for _ in range(6):  # The zygote warms itself on the way.
            results.append(fumehood.run({LOOK_AROUND + told!r}, backend="native", stdin="given"))
            time.sleep(0.1)
        cold = results[0]
        print("given" in cold.stdout, cold.exit_code, results[-1].exit_code)
        print({{(it.stdout == cold.stdout, it.stderr, it.limit) for it in results}})
    """)
    assert printed == "True 0 1\n{(True, '', None)}\n"


@pytest.mark.parametrize("pids", [1, 16])
def test_the_quick_exit_of_a_run_hits_no_limit(pids):
    result = fumehood.run("raise SystemExit(3)", backend="native", pids=pids)
    assert (result.exit_code, result.limit) == (3, None)
    assert result.peak_memory > 1 << 20


def test_a_run_that_ends_with_all_of_its_tasks_hits_no_limit():
    code = "import _thread, time\nfor _ in range(%d): _thread.start_new_thread(time.sleep, (60,))"
    assert fumehood.run(code % 15, backend="native", pids=16).limit is None
    assert fumehood.run(code % 16, backend="native", pids=16).limit == "pids"


def test_the_first_command_is_not_blamed_for_a_search_that_ran_out_of_memory():
    with fumehood.Sandbox(backend="native", memory="32m") as box:
        box.files.write("line", "a" * 1_000_000)
        with pytest.raises(OSError, match="memory"):
            box.files.grep("^((a)|b)*c")
        result = box.exec("exit 3")
    assert (result.status, result.exit_code, result.limit) == ("exited", 3, None)
