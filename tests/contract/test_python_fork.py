"""Python runs in a fork of the guest. It must behave as `python script.py` does there."""

import re
import sys
import textwrap

import pytest

import fumehood
from fumehood import Script

PROGRAMS = {
    "main": """
        import sys
        print(__name__, sorted(globals()), sys.modules["__main__"].__file__ == __file__)
    """,
    "traceback": """
        def f():
            raise ValueError("x")
        try:
            f()
        except Exception as error:
            raise KeyError(1) from error
    """,
    "syntax error": "print(1)\nif x y:\n    pass",
    "exit with text": "import sys; sys.exit('bye')",
    "exit with a number": "raise SystemExit(258)",
    "exit builtin": "exit()",
    "interrupt": "import os, signal, time\nsignal.raise_signal(signal.SIGINT)",
    "hook": "import sys; sys.excepthook = lambda *a: print('hook', a[0]); 1/0",
    "threads then atexit": """
        import atexit, threading, time
        atexit.register(print, "last")
        threading.Thread(target=lambda: (time.sleep(0.1), print("thread"))).start()
        threading.Thread(target=time.sleep, args=(100,), daemon=True).start()
    """,
    "executor left open": """
        import concurrent.futures, time
        concurrent.futures.ThreadPoolExecutor().submit(lambda: (time.sleep(0.1), print("job")))
    """,
    "finaliser": """
        import os
        WORD = "gone"
        class A:
            def __del__(self):
                print(WORD, os.sep)
        a = A()
    """,
    "finalisers see later globals": """
        class A:
            def __call__(self):
                pass
            def __del__(self):
                print(LATER)
        a = A()
        LATER = "later"
    """,
    "finaliser of globals that a library holds": """
        import signal
        class A:
            def __del__(self, say=print):
                say("gone")
        signal.signal(signal.SIGUSR1, lambda *_: None)
        a = A()
    """,
    "no newline": """
        import sys
        print("a", end="", flush=True); sys.stderr.write("b"); sys.stdout.buffer.write(b"c")
    """,
    "C output": "import ctypes; ctypes.CDLL(None).printf(b'from C')",
    "closed stdout": "import sys; print('a'); sys.stdout.close()",
    "pools": """
        import multiprocessing
        def square(n):
            return n * n
        if __name__ == "__main__":
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(2) as pool:
                    print(pool.map(square, range(4)))
    """,
    "source": "import inspect\ndef f():\n    pass\nprint(inspect.getsource(f))",
    "recursion": """
        def depth(n=0):
            try:
                return depth(n + 1)
            except RecursionError:
                return n
        print(depth() > 990)
    """,
    "descriptors": "import os; print(os.open('/dev/null', 0))",
    "signals": """
        import signal
        print([signal.getsignal(n) for n in (2, 13, 15, 17)], signal.set_wakeup_fd(-1))
    """,
    "streams": "import sys; print(sys.stdin.name, sys.stdout.encoding, sys.stdout.isatty(), 'é')",
    "warning": "import warnings; warnings.warn('careful')",
}


@pytest.fixture(scope="module")
def box(options):
    with fumehood.Sandbox(**options) as sandbox:
        yield sandbox


def seen(result):
    return result.stdout, re.sub(r"[\w/.]*/main.py", "main.py", result.stderr), result.exit_code


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_fork_matches_a_new_interpreter(box, name):
    code = textwrap.dedent(PROGRAMS[name])
    real = box.exec(["python3", "/workspace/main.py"], files={"main.py": code})
    assert seen(box.exec(Script(code))) == seen(real)


@pytest.mark.parametrize("daemon", [False, True])
def test_unclosed_files_are_written(box, daemon):
    code = f"""if 1:
        import threading, time
        if {daemon}:
            threading.Thread(target=lambda: time.sleep(99), daemon=True).start()
        import gzip, zipfile, kept
        plain = open("plain", "w"); plain.write("1")
        packed = gzip.open("packed", "wt"); packed.write("2")
        cycle = [open("cycle", "w")]; cycle.append(cycle); cycle[0].write("3")
        class Daemon:
            archive = zipfile.ZipFile("archive.zip", "w")
        Daemon.archive.writestr("a", "5")
    """
    assert box.exec(Script(code), files={"kept.py": "f = open('kept', 'w'); f.write('4')"}).ok
    unzip = "import zipfile; print(zipfile.ZipFile('archive.zip').read('a').decode())"
    result = box.exec(f'cat plain; zcat < packed; cat cycle kept; python3 -c "{unzip}"')
    assert result.stdout == "12345\n"


def test_a_variable_that_python_reads_at_start_takes_effect(box):
    code = Script("import sys; print(hash('a'), sys.flags.optimize)")
    env = {"PYTHONHASHSEED": "1", "PYTHONOPTIMIZE": "1"}
    expected = box.exec(["python3", "-c", code.code], env=env).stdout
    assert box.exec(code, env=env).stdout == expected
    assert expected.endswith(" 1\n")


def test_preloaded_modules_are_there_with_fresh_random_numbers(rich_options):
    code = """if 1:
        import sys
        assert "numpy.random" in sys.modules
        import numpy, random
        print(random.random(), numpy.random.rand())
    """
    options = {**rich_options, "preload": ["numpy.random", "random"]}
    with fumehood.Sandbox(**options) as box:
        results = [box.exec(Script(code)) for _ in range(2)]
    results.append(fumehood.run(code, **options))
    assert len({number for result in results for number in result.stdout.split()}) == 6


@pytest.mark.backends("native")
@pytest.mark.parametrize("share", [pytest.param(1, marks=pytest.mark.slow), 12])
def test_each_standard_module_can_be_the_first_import(options, share):
    """The default tier tries a twelfth of them, and those that an import hook is apt to load."""
    names = sorted(sys.stdlib_module_names - {"antigravity", "this"})[::share]
    failures = {}
    with fumehood.Sandbox(**options) as box:
        for name in {*names, "pathlib", "zipfile", "email", "inspect", "subprocess", "tempfile"}:
            code = f"import {name}"
            results = box.exec(Script(code)), box.run(code)
            box.reset_context()
            if not all(it.ok for it in results) and box.exec([sys.executable, "-c", code]).ok:
                failures[name] = results
        assert box.run("import json").ok and not box.run("import no_such_module").ok
    assert failures == {}


def test_thread_pools_follow_the_cpu_share(rich_options):
    code = """if 1:
        import numpy, os
        ones = numpy.ones((300, 300))
        print((ones @ ones)[0, 0], len(os.listdir("/proc/self/task")))
    """
    assert fumehood.run(code, **rich_options, pids=4).stdout == "300.0 1\n"
