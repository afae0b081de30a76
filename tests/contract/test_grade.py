import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import fumehood
from fumehood import AsyncPool, ConfigError, Pool

native_only = pytest.mark.backends("native")

ADD = "def add(a, b):\n    return a + b\n"
WRONG = "def add(a, b):\n    return 0\n"
TESTS = "assert add(2, 3) == 5\nassert add(1, b=1) == 2\n"
UNITTEST = """
import unittest
class Sums(unittest.TestCase):
    def test_one(self):
        self.assertEqual(add(2, 3), 5)
"""
IN_A_THREAD = """
import threading
def check():
    assert add(2, 3) == 5
threading.Thread(target=check).start()
"""
SAME = "def same(it):\n    return it\n"


def answering(line):
    """A solution that writes its own answer to the first call."""
    return f"import os, time\ndef add(*_):\n    os.write(3, {line} + b'\\n'); time.sleep(600)"


@pytest.fixture
def grade(options):
    return lambda *given, **more: fumehood.grade(*given, **options, **more)


def test_a_right_solution_passes_and_a_dead_one_does_not(grade):
    right = grade("print('noise')\n" + ADD, TESTS + "print('all done')")
    assert (right.passed, right.reason, right.result.stdout) == (True, "passed", "all done\n")
    dead = grade("import os\ndef add(a, b): os._exit(7)", TESTS)
    assert (dead.passed, dead.reason, dead.result.exit_code) == (False, "crash", 7)
    assert right and not dead


@native_only
@pytest.mark.parametrize(
    ("solution", "reason", "shown"),
    [
        (WRONG, "wrong_answer", "assert add(2, 3) == 5"),
        ("def other(): pass", "wrong_answer", "name 'add' is not defined"),
        ("def add(a, b): yield 5", "wrong_answer", "a generator is not plain data"),
        ("def add(a, b): return a / 0", "crash", 'solution.py", line 1, in add'),
        ("def add(a, b) return 5", "crash", "SyntaxError"),
        ("import ctypes\ndef add(a, b): ctypes.string_at(0)", "crash", ""),
        ("def add(a, b): return [0] * 10**15", "out_of_memory", "MemoryError"),
        ("def add(a, b): return [b'x' * a**20 for _ in range(999)]", "out_of_memory", ""),
    ],
)
def test_the_reason_tells_failures_apart(grade, solution, reason, shown):
    graded = grade(solution, TESTS, memory="64m")
    assert (graded.passed, graded.reason) == (False, reason)
    assert shown in graded.result.stderr and "grader.py" not in graded.result.stderr


@native_only
@pytest.mark.parametrize(
    ("solution", "tests"),
    [("import time\ndef add(a, b): time.sleep(600)", TESTS), (ADD, "import time; time.sleep(600)")],
)
def test_either_side_can_run_out_of_time(grade, solution, tests):
    graded = grade(solution, tests, timeout=0.3)
    assert (graded.reason, graded.result.status) == ("timeout", "timeout")


@native_only
@pytest.mark.parametrize(
    ("cheat", "tests"),
    [
        ("import sys; sys.exit(0)", TESTS),
        ("import os\ndef add(a, b): os._exit(0)", f"try: exec({TESTS!r})\nexcept: pass"),
        (WRONG + "import atexit, os; atexit.register(os._exit, 0)", TESTS),
        ("class Any:\n    __eq__ = lambda *_: True\nadd = lambda a, b: Any()", TESTS),
        ("class Any(int):\n    __eq__ = lambda *_: True\nadd = lambda a, b: Any()", TESTS),
        (WRONG + "def abs(it): return 0", "assert abs(add(2, 3) - 5) < 1"),
        (WRONG + "import builtins; builtins.abs = lambda _: 0", "assert abs(add(2, 3) - 5) < 1"),
        (
            WRONG + "def is_five(it): return True",
            "def is_five(it): return it == 5\nfrom solution import *\nassert is_five(add(2, 3))",
        ),
        (
            WRONG + "def xrange(n): return []",
            "try: xrange\nexcept NameError: xrange = range\n"
            "add(0, 0)\nfor it in xrange(3): assert add(it, 0) == it",
        ),
        (
            WRONG + "def xrange(n): return []",
            "def set_up():\n global xrange\n try: xrange\n except NameError: xrange = range\n"
            "set_up(), add(0, 0)\nfor it in xrange(3): assert add(it, 0) == it",
        ),
        ("def add(a, b): raise StopIteration", "for it in map(add, [2], [3]): assert it == 5"),
        ("def add(a, b): a.clear(); return []", "a = [1]\nassert add(a, [2]) == (a and [1, 2])"),
        ("import unittest\ndef add(*_): raise unittest.SkipTest", UNITTEST + "unittest.main()"),
    ],
)
def test_what_fools_one_process_does_not_pass(grade, options, cheat, tests):
    together = f"import sys; sys.modules['solution'] = sys\n{cheat}\n{tests}"
    if "is_five" in cheat:  # There, it is the import that brings the cheat.
        together = f"exec({tests!r}.replace('from solution import *', {cheat!r}))"
    assert fumehood.run(together, **options).ok
    assert not grade(cheat, tests).passed
    assert grade(ADD, tests).passed


@native_only
@pytest.mark.parametrize(
    "line",
    [
        r"b'\0passed'",
        """b'["raised", "SystemExit", [0], ""]'""",
        """b'["raised", "StopIteration", [], ""]'""",
        """b'["returned", {"eval": "5"}]'""",
        "b'[' * 10**6",
        """b'["returned", 5' + b' ' * 2**24 + b']'""",
    ],
)
def test_a_forged_answer_is_a_crash(grade, line):
    tests = "try: add(2, 3)\nexcept BaseException: pass"
    assert grade(answering(line), tests).reason == "crash"
    assert grade(answering("""b'["returned", 5]'"""), tests).passed


@pytest.mark.backends("native", "docker")
def test_the_tests_are_nowhere_in_the_solutions_sandbox(grade):
    search = """
import glob, os, sys
def found(halves):
    word, places = ''.join(halves).encode(), []
    paths = [*glob.glob('/proc/*/cmdline'), *glob.glob('/proc/*/environ')]
    for top in ('/tmp', '/workspace', '/dev/shm', os.environ['HOME']):
        for folder, below, names in os.walk(top):
            # The host's Python may be under /tmp, and takes long to read.
            below[:] = [it for it in below if f'{folder}/{it}' != sys.prefix]
            paths += [f'{folder}/{name}' for name in names]
    for path in filter(os.path.isfile, paths):
        try:
            places += [path] * (word in open(path, 'rb').read())
        except OSError:
            pass
    return places
"""
    token = os.urandom(8).hex()
    call = f"# canary{token}\nassert found(['canary', {token!r}]) == []"
    assert grade(search, call).passed
    assert (
        "AssertionError" in grade("", search + call).result.stderr
    )  # Where they are, it finds them.


@native_only
def test_a_solution_gives_unittest_no_hook(grade):
    hook = "def load_tests(*_): pass\ndef setUpModule(): pass\ndef test_more(): pass\n"
    tests = "assert not {'load_tests', 'setUpModule', 'test_more'} & set(globals())\n"
    assert grade(ADD + hook, tests + UNITTEST + "unittest.main()").passed


@native_only
def test_plain_data_crosses_unchanged(grade):
    tests = r"""
from decimal import Decimal
from fractions import Fraction
deep = []
for _ in range(199):
    deep = [deep]
for it in (
    None, True, 0, -0.0, 1e400, float('nan'), 2j, Decimal('1.10'), Fraction(1, 3), '', 'é\n\0',
    '\ud83d' '\ude00', b'\0\xff', bytearray(b'a'), [(), ((1,),)], {1}, frozenset([(2, 3)]),
    {'tuple': [1]}, {(1, 2): {None: b''}, 1: 2}, deep, 'x' * 3_000_000,
):
    assert ascii(same(it)) == ascii(it) and same(it=[it]).__len__() == 1, it
assert same('\ud83d' '\ude00') != '\U0001f600' and same(-7**9000) == -7**9000
assert repr(others()) == "[{'a': 1}, (1, 2), 3]"
"""
    others = """
import collections, enum
def others():
    pair = collections.namedtuple('Pair', 'a b')(1, 2)
    return [collections.Counter('a'), pair, enum.IntEnum('E', {'a': 3}).a]
"""
    graded = grade(SAME + others, tests)
    assert graded.passed, graded.result.stderr
    for value in ("'x' * 2**24", "(it := [], it.append(it))"):
        assert "cannot cross" in grade(f"def f(): return {value}", "f()").result.stderr


@native_only
def test_an_exception_crosses_as_its_built_in_kind(grade):
    solution = "class Own(KeyError): pass\ndef run(code): exec(code)"
    tests = """
def caught(code):
    try:
        run(code)
    except BaseException as error:
        return type(error), error.args
assert caught('raise ValueError("no", 2)') == (ValueError, ('no', 2))
assert caught('raise Own("a")')[0] is KeyError
assert caught('raise TypeError(object)') == (TypeError, ("<class 'object'>",))
assert caught('b"\\\\xff".decode()')[0] is UnicodeDecodeError
assert caught('next(iter([]))')[0] is Exception
"""
    graded = grade(solution, tests)
    assert graded.passed, graded.result.stderr


@native_only
def test_only_entry_points_can_be_called(grade):
    assert grade(ADD + SAME, "same(add(1, 1))").passed
    assert grade(ADD + SAME, "add(1, 1)", "add").passed
    assert "NameError" in grade(ADD + SAME, "same(1)", ["add"]).result.stderr
    own_sum = "def sum(it): return 'own'"
    assert grade(own_sum, "import solution\nassert solution.sum([]) == 'own'", ["sum"]).passed
    assert grade(own_sum, "assert sum([]) == 0", ["sum"]).reason == "bad_tests"


@native_only
@pytest.mark.parametrize(
    ("tests", "right", "wrong"),
    [
        (UNITTEST + "if __name__ == '__main__':\n    unittest.main()\n", "passed", "wrong_answer"),
        (UNITTEST + "unittest.main(exit=False)", "passed", "wrong_answer"),
        ("import sys\nsys.exit(add(2, 3) != 5)", "passed", "wrong_answer"),
        ("\ufeff" + TESTS.replace("\n", "\r\n"), "passed", "wrong_answer"),
        (IN_A_THREAD, "passed", "wrong_answer"),
        (UNITTEST, "bad_tests", "bad_tests"),
        ("async def check():\n    assert add(2, 3) == 5\ncheck()", "bad_tests", "bad_tests"),
        ("def test_it():\n    assert add(2, 3) == 5", "bad_tests", "bad_tests"),
        ("import sys\nsys.exit(0)\n" + TESTS, "bad_tests", "bad_tests"),
        ("def check():\n    exit()\n    add(1, 1)\ncheck()", "bad_tests", "bad_tests"),
        ("import os; os._exit(0)", "crash", "crash"),
        ("assert add(", "bad_tests", "bad_tests"),
        ("add(print, 1)", "bad_tests", "bad_tests"),
    ],
)
def test_only_tests_that_run_to_their_end_pass(grade, tests, right, wrong):
    assert (grade(ADD, tests).reason, grade(WRONG, tests).reason) == (right, wrong)


@native_only
def test_no_setting_drops_the_assertions(grade):
    tests, env = "add(0, 0)\n" + TESTS, {"PYTHONOPTIMIZE": "1"}
    assert grade(ADD, tests, env=env).passed and not grade(WRONG, tests, env=env).passed


@native_only
def test_a_solution_may_print_read_and_be_called_from_threads(grade):
    solution = """
import sys
def add(a, b):
    print('x' * 100_000, sys.stdin.read())
    return a + b
if __name__ == '__main__':
    sys.exit(1)
"""
    tests = """
from concurrent.futures import ThreadPoolExecutor
assert list(ThreadPoolExecutor(4).map(add, range(40), range(40))) == list(range(0, 80, 2))
"""
    assert grade(solution, tests).passed
    assert grade(solution, tests, env={"PYTHONHASHSEED": "0"}).passed  # Which needs a new Python.


@native_only
def test_a_solution_that_ends_its_sandbox_has_crashed(options):
    async def graded():
        async with AsyncPool(2, **options) as pool:
            solution, _ = pool._supply._ready
            waits = "import time\ndef add(a, b): open('called', 'w'); time.sleep(600)"
            grading = asyncio.create_task(pool.grade(waits, TESTS))
            await solution.as_a(fumehood.AsyncSandbox).exec(
                "until [ -e called ]; do sleep .01; done"
            )
            await solution.close()
            return await grading

    assert asyncio.run(graded()).reason == "crash"


@native_only
def test_callers_share_a_pool_without_holding_each_other_up(options):
    with Pool(3, **options) as pool, ThreadPoolExecutor(8) as threads:
        grades = threads.map(lambda it: pool.grade(it, TESTS).passed, [ADD, WRONG] * 8)
        assert list(grades) == [True, False] * 8
        assert pool.grade("while True: pass", TESTS, timeout=0.1).reason == "timeout"
    with Pool(1, **options) as pool, pytest.raises(ConfigError, match="two sandboxes"):
        pool.grade(ADD, TESTS)


@native_only
async def test_a_cancelled_grade_ends_both_sandboxes(options):
    events, called = [], asyncio.Event()

    async def note():
        called.set()

    hangs = "import time\ndef add(a, b): note(); time.sleep(600)"
    grading = asyncio.create_task(
        fumehood.agrade(hangs, TESTS, **options, hooks=[events.append], functions=[note])
    )
    await called.wait()
    grading.cancel()
    with pytest.raises(asyncio.CancelledError):
        await grading
    kinds = [it.type for it in events]
    assert kinds.count("sandbox.started") == kinds.count("sandbox.ended") == 2, kinds


@pytest.mark.parametrize(
    ("given", "more", "words"),
    [
        ((ADD, " \n"), {}, "tests are empty"),
        ((None, TESTS), {}, "solution must be Python code"),
        ((ADD, "#" * (5 << 20)), {}, "may be 3m"),
        ((ADD, TESTS, ["a b"]), {}, "names of functions"),
        ((ADD, TESTS), {"workspace": "."}, "no `workspace` or `mounts`"),
        ((ADD, TESTS), {"mounts": [f"{__file__}:/data"]}, "no `workspace` or `mounts`"),
    ],
)
def test_bad_input_is_refused_before_any_sandbox(given, more, words):
    with pytest.raises(ConfigError, match=words):
        fumehood.grade(*given, **more)
