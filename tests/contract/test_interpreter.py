"""What holds for cells in every language: state, output, timeouts, crashes and limits."""

import asyncio
import itertools
import threading

import pytest
from on_microvm import stretch
from support import ON_GVISOR

import fumehood
from fumehood import AsyncSandbox, ConfigError, Sandbox, SandboxGone

SET = {"python": "x = 41", "javascript": "let x = 41", "bash": "x=41"}
SHOW = {
    "python": "print(globals().get('x', 'unset'))",
    "javascript": "console.log(globalThis.x ?? 'unset')",
    "bash": "echo ${x:-unset}",
}
SPIN = {
    "python": "print('begun')\nwhile True: pass",
    "javascript": "console.log('begun'); while (true) {}",
    "bash": "echo begun; while :; do :; done",
}
UNSTOPPABLE = {
    "python": "import signal; signal.signal(2, signal.SIG_IGN)\nwhile True: pass",
    "javascript": "await 0; while (true) {}",
    "bash": "trap '' INT; while :; do :; done",
}
CRASH = {
    "python": "import os; os.kill(os.getpid(), 9)",
    "javascript": "process.kill(process.pid, 9)",
    "bash": "kill -9 $$",
}
IN_SHELL = {
    "python": "import subprocess; subprocess.run({!r}, shell=True);",
    "javascript": "void require('child_process').execSync({!r}, {{stdio: 'inherit'}})",
    "bash": "sh -c {!r}",
}
languages = pytest.mark.parametrize("language", list(SET))
mostly_python = pytest.mark.parametrize(
    "language",
    ["python", *(pytest.param(name, marks=pytest.mark.slow) for name in ("javascript", "bash"))],
)
_names = itertools.count()


@pytest.fixture(scope="module")
def box(options):
    with Sandbox(**options, max_output="256k") as box:
        yield box


@pytest.fixture
def run(box, language):
    """Runs cells in a new context, where x is 41."""
    context = f"test-{next(_names)}"

    def run(code, **keywords):
        return box.run(code, language=language, context=context, **keywords)

    assert run(SET[language]).ok
    yield run
    box.reset_context(context)


def is_running(box, pid):
    state = box.exec(["cat", f"/proc/{int(pid)}/stat"]).stdout
    return bool(state) and ") Z" not in state


@languages
def test_each_context_keeps_its_own_state_until_it_is_reset(box, run, language):
    box.run(SET[language], language=language)
    box.reset_context()
    after = box.run(SHOW[language], language=language)
    assert (after.stdout, after.state_lost) == ("unset\n", False)
    kept = run(SHOW[language])
    assert (kept.stdout, kept.stderr, kept.ok, kept.state_lost) == ("41\n", "", True, False)
    assert (kept.displays, kept.error, kept.value) == ([], None, None)


@languages
def test_output_of_children_is_whole_and_stays_with_its_cell(run, language):
    result = run(IN_SHELL[language].format("cat; seq 30000; printf done; printf oops >&2"))
    assert result.stdout == "".join(f"{n}\n" for n in range(1, 30001)) + "done"
    assert result.stderr == "oops"
    assert run(SHOW[language]).stdout == "41\n"
    flood = run(IN_SHELL[language].format("seq 100000"))
    assert (len(flood.stdout), flood.truncated, flood.limit) == (256 << 10, True, "max_output")
    assert run(SHOW[language]).stdout == "41\n"


@languages
def test_a_long_cell_with_odd_characters(run, language):
    text = "é☃!$%" * 40_000
    code = {"python": "print('{}')", "javascript": "console.log('{}')", "bash": "echo '{}'"}
    pieces = []
    run(code[language].format(text), on_output=pieces.append)
    assert "".join(piece.text for piece in pieces) == text + "\n"


@languages
def test_a_timeout_interrupts_and_state_survives(run, language, options):
    result = run(SPIN[language], timeout=0.5 * stretch(options))
    assert (result.status, result.limit, result.exit_code) == ("timeout", "timeout", 124)
    assert (result.stdout, result.state_lost) == ("begun\n", False)
    assert result.error.name == "TimeoutError"
    assert run(SHOW[language]).stdout == "41\n"


@mostly_python
def test_a_cell_that_will_not_stop_is_killed(run, language, options):
    result = run(UNSTOPPABLE[language], timeout=0.3 * stretch(options))
    assert (result.status, result.state_lost) == ("timeout", True)
    assert "state is lost" in result.error.message
    after = run(SHOW[language])
    assert (after.stdout, after.state_lost) == ("unset\n", False)


@languages
def test_a_timeout_kills_what_the_cell_started_and_spares_the_rest(box, run, language, options):
    daemon = "setsid sleep 600 >/dev/null 2>&1 & echo $!"
    earlier = run(IN_SHELL[language].format(daemon)).stdout
    result = run(IN_SHELL[language].format(f"{daemon}; sleep 600"), timeout=stretch(options))
    assert (result.status, result.state_lost) == ("timeout", False)
    assert not is_running(box, result.stdout)
    assert is_running(box, earlier)
    run(CRASH[language])
    assert not is_running(box, earlier)


@mostly_python
def test_a_crash_gives_a_result_and_a_new_interpreter(run, language):
    result = run(CRASH[language])
    assert (result.status, result.exit_code, result.state_lost) == ("signalled", 137, True)
    assert result.error.name == "InterpreterExit"
    assert run(SHOW[language]).stdout == "unset\n"


@pytest.mark.parametrize("language", ["python"])
def test_a_death_between_cells_is_reported_by_the_next(box, run):
    pid = run("import os; os.getpid()").value
    box.exec(f"kill -9 {pid}; while test -e /proc/{pid}; do sleep 0.01; done")
    result = run(SHOW["python"])
    assert (result.stdout, result.ok, result.state_lost) == ("unset\n", True, True)


@pytest.mark.parametrize("language", ["python"])
def test_output_streams_to_the_callers_thread_while_the_cell_runs(box, run):
    threads = set()

    def answer(piece):
        threads.add(threading.current_thread())
        box.exec(["touch", "/tmp/heard"])

    code = (
        "import os, time; print('hello')\nwhile not os.path.exists('/tmp/heard'): time.sleep(.01)"
    )
    assert run(code, on_output=answer).ok
    assert threads == {threading.current_thread()}
    with pytest.raises(ZeroDivisionError):
        run(SPIN["python"], on_output=lambda piece: 1 / 0)
    assert run("x").value == "41"


@pytest.mark.parametrize("language", ["bash"])
def test_a_reset_ends_a_running_cell(box, language):
    result = box.run(
        "echo begun; sleep 600",
        language=language,
        context="stuck",
        on_output=lambda piece: box.reset_context("stuck"),
    )
    assert (result.ok, result.state_lost) == (False, True)


@pytest.mark.backends("native", "docker", "gvisor")
async def test_cancelling_stops_the_cell_and_the_next_tells_of_any_loss(options):
    async def cancel(code):
        begun = asyncio.Event()
        task = asyncio.create_task(box.run(code, on_output=lambda piece: begun.set()))
        await begun.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        return await box.run(SHOW["python"])

    async with AsyncSandbox(**options) as box:
        await box.run(SET["python"])
        kept = await cancel(SPIN["python"])
        assert (kept.stdout, kept.state_lost) == ("41\n", False)
        lost = await cancel("import signal; signal.signal(2, signal.SIG_IGN);" + SPIN["python"])
        assert (lost.stdout, lost.state_lost) == ("unset\n", True)

        waiting = [asyncio.create_task(box.run(SPIN["python"])) for _ in range(3)]
        await box.exec(["true"])
    outcomes = await asyncio.gather(*waiting, return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [SandboxGone] * 3


@pytest.mark.backends("native")
@pytest.mark.parametrize(("most", "overlap"), [(1, False), (2, True)])
async def test_max_processes_counts_cells(options, most, overlap):
    async with AsyncSandbox(**options, max_processes=most) as box:
        waiting = "import os, time\nwhile not os.path.exists('flag'): time.sleep(.01)"
        first, _ = await asyncio.gather(
            box.run(waiting, context="a", timeout=20 if overlap else 0.5),
            box.run("open('flag', 'w')", context="b"),
        )
        assert first.ok == overlap
        cells = [box.run("n = []"), *(box.run(f"n += [{n}]; n") for n in range(20))]
        assert (await asyncio.gather(*cells))[-1].value == str(list(range(20)))


def test_memory_is_named(options, backend):
    with Sandbox(**options, memory="128m") as box:
        assert box.run("x = b'x' * (16 << 20)").ok
        result = box.run("y = [b'x' * (1 << 20) + bytes(n) for n in range(2000)]")
        assert (result.status, result.limit, result.state_lost) == ("out_of_memory", "memory", True)
        if backend not in ON_GVISOR:  # There, the kill may take the whole sandbox.
            assert box.run(SHOW["python"]).stdout == "unset\n"


@pytest.mark.backends("native")
def test_a_full_disk_is_named_and_cells_can_still_make_room(options):
    with Sandbox(**options, disk="1m") as box:
        result = box.run("x = 41; open('/tmp/big', 'wb').write(bytes(9 << 20))")
        assert (result.limit, result.error.name) == ("disk", "OSError")
        assert box.run("rm /tmp/big; echo gone", language="bash").stdout == "gone\n"


@pytest.mark.backends("native")
@pytest.mark.parametrize(
    ("keywords", "says"),
    [
        ({"code": 5}, "text or bytes"),
        ({"code": "", "language": "cobol"}, "unknown language"),
        ({"code": "", "context": 5}, "context must be"),
        ({"code": "", "timeout": -1}, "timeout"),
        ({"code": "", "on_output": "yes"}, "on_output"),
        ({"code": "\0", "language": "bash"}, "NUL"),
        ({"code": "#" * (17 << 20)}, "larger than 16m"),
    ],
)
def test_bad_arguments(box, keywords, says):
    with pytest.raises(fumehood.FumehoodError, match=says) as raised:
        box.run(**keywords)
    assert raised.type is ConfigError
    assert box.run("").ok


def test_each_cell_reports_its_own_cpu_time(box):
    work = "import time; end = time.process_time() + 0.2\nwhile time.process_time() < end: pass"
    box.run("pass")
    busy, idle = box.run(work), box.run("pass")
    assert busy.cpu_time > 0.1 > idle.cpu_time


def test_an_interpreter_starts_beside_files_named_like_the_standard_library(box):
    names = "ast.py signal.py token.py"
    assert box.exec(f"for name in {names}; do echo 1/0 > $name; done").ok
    try:
        assert box.run("def f():\n    return 2\nf()", context="beside").value == "2"
    finally:
        box.exec(f"rm {names}")
    shown = box.run("import inspect; print(inspect.getsource(f), end='')", context="beside")
    assert shown.stdout == "def f():\n    return 2\n"
    box.reset_context("beside")
