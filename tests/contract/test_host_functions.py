import asyncio
import functools
import itertools
import json
import threading
import time

import pytest
from support import eventually, python_output

import fumehood
from fumehood import Script

native = pytest.mark.backends("native")
SECRET = "s3cret-canary"


def search(query, limit=2, token=SECRET):
    return [f"{query}{number}" for number in range(limit)]


async def echo(value):
    await asyncio.sleep(0)
    return value


def fail(kind):
    if kind == "told":
        raise fumehood.FunctionError("no such city")
    raise {"exit": SystemExit, "os": OSError}[kind](f"{SECRET} in {__file__}")


async def fail_later(kind):
    fail(kind)


def make(kind):
    deep = functools.reduce(lambda inner, _: [inner], range(64), [])
    return {"large": "x" * (8 << 20), "deep": deep, "set": {SECRET}, "nan": float("nan")}[kind]


FUNCTIONS = {
    **{function.__name__: function for function in (search, echo, fail, fail_later, make)},
    "fixed": functools.partial(lambda **given: given, root="/safe"),
}
ATTEMPT = """
def attempt(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except RuntimeError as error:
        return str(error)
"""


@pytest.fixture(scope="module")
def box(options):
    with fumehood.Sandbox(**options, functions=FUNCTIONS) as sandbox:
        sandbox.run(ATTEMPT)
        yield sandbox


def printed(result):
    assert result.ok, (result.stderr, result.error)
    return result.stdout.strip()


def value(box, expression):
    return json.loads(printed(box.run(f"import json; print(json.dumps({expression}))")))


def test_python_calls_them_from_scripts_cells_and_children(box):
    code = "print(search('a', limit=1), echo({'é': [None, 1.5]}))"
    expected = "['a0'] {'é': [None, 1.5]}"
    assert printed(box.exec(Script(code))) == expected
    assert printed(box.run(code)) == expected
    assert printed(box.exec(["python3", "-c", f"from host_functions import *; {code}"])) == expected
    assert printed(box.exec(Script(code), env={"PYTHONPATH": "/workspace"})) == expected


def test_javascript_calls_them_from_scripts_cells_and_children(box):
    code = "console.log(...await search('a', {limit: 1}), (await echo({b: 'é'})).b)"
    imported = f"import {{search}} from 'host_functions'; {code}"
    assert printed(box.exec(Script(imported, "javascript"))) == "a0 é"
    assert printed(box.run(imported, language="javascript")) == "a0 é"
    child = "require('host_functions').search({query: 'b'}).then(echo).then(console.log)"
    assert printed(box.exec(["node", "-e", child])) == "[ 'b0', 'b1' ]"


@native
def test_many_calls_at_once_all_get_their_own_answers(box):
    code = "(await Promise.all([...Array(300).keys()].map((n) => echo(n)))).every((n, i) => n == i)"
    assert box.run(code, language="javascript").value == "true"
    code = """if __name__ == "__main__":
        import multiprocessing
        with multiprocessing.get_context("spawn").Pool(2) as pool:
            print(pool.map(echo, range(3)))"""
    assert printed(box.exec(Script(code))) == "[0, 1, 2]"


@native
def test_a_sitecustomize_of_the_codes_own_still_runs(box):
    box.files.write("site/sitecustomize.py", "print('own')")
    result = box.exec("python3 -c 'print(echo(1))'", env={"PYTHONPATH": "/workspace/site"})
    assert printed(result).split() == ["own", "1"]


@native
def test_errors_bring_no_text_of_the_hosts_unless_it_is_meant(box):
    for name in ("fail", "fail_later"):
        assert value(box, f"[attempt({name}, it) for it in ('told', 'os', 'exit')]") == [
            "no such city",
            f"{name} failed on the host (OSError)",
            f"{name} failed on the host (SystemExit)",
        ]
    assert value(box, "attempt(search)") == (
        "search(query, limit=..., token=...): missing a required argument: 'query'"
    )
    error = box.run("await fail('told')", language="javascript").error
    assert (error.name, error.message) == ("FunctionError", "no such city")


@native
def test_what_a_partial_fixes_stays_fixed(box):
    assert value(box, "fixed(path='a')") == {"root": "/safe", "path": "a"}
    assert "unexpected keyword argument 'root'" in value(box, "attempt(fixed, root='/')")


@native
def test_the_host_checks_names_size_and_depth_itself(box):
    box.run("import host_functions; send = lambda line: host_functions._exchange(line).decode()")

    def reply(name, argument):
        line = f"""b'{{"name":"{name}","args":[' + {argument} + b']}}\\n'"""
        return json.loads(value(box, f"send({line})"))

    assert "result" in reply("echo", "b'[' * 64 + b']' * 64")
    assert reply("echo", "b'\"' + b'[' * 1000000 + b'\"'") == {"result": "[" * 1000000}
    assert "no such function" in reply("eval", "b'1'")["error"]
    assert "nested over 64" in reply("echo", "b'[' * 65 + b']' * 65")["error"]
    assert "nested over 64" in reply("echo", "b'[' * 500000")["error"]
    assert "over 1048576 bytes" in reply("echo", "b' ' * (1 << 20)")["error"]
    for wrong in ("NaN", "1e999", "{", "\\xff"):
        assert "not valid JSON" in reply("echo", f"b'{wrong}'")["error"]
    errors = value(box, "[attempt(make, it) for it in ('large', 'deep', 'set', 'nan')]")
    for error, words in zip(errors, ("bytes", "deep", "not JSON", "not JSON"), strict=True):
        assert words in error and SECRET not in error


@native
def test_blocked_calls_are_capped_even_once_abandoned_and_stall_nothing_else(options, box):
    entered, release = [], threading.Event()

    def hold():
        entered.append(release.is_set())
        release.wait(60)

    async def ping():
        pass

    flood = Script("await Promise.all([...Array(40)].map(() => hold()))", "javascript")
    with fumehood.Sandbox(**options, functions=[hold, ping]) as busy:
        first = busy.spawn(flood)
        eventually(lambda: len(entered) == 16)
        assert value(box, "search('a', 1)") == ["a0"]
        first.kill()
        # Two later calls have been answered, so this one has surely reached the host.
        late = "const call = hold(); await ping(); await ping(); console.log(); await call"
        second = busy.spawn(Script(late, "javascript"))
        next(second.stream())
        release.set()
        assert second.wait().ok
    assert entered == [False] * 16 + [True]


@native
def test_an_async_function_that_blocks_does_not_stall_sandboxes(options, box):
    entered, release = threading.Event(), threading.Event()

    async def hold():
        entered.set()
        return release.wait(60)

    with fumehood.Sandbox(**options, functions=[hold]) as busy:
        process = busy.spawn(Script("print(hold())"))
        assert entered.wait(30)
        assert value(box, "search('a', 1)") == ["a0"]
        release.set()
        assert printed(process.wait()) == "True"


@pytest.mark.parametrize("ending", ["caller", "sandbox"])
@native
def test_a_call_ends_with_its_caller_or_its_sandbox(options, ending):
    entered, cancelled = threading.Event(), threading.Event()

    async def hold():
        entered.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    with fumehood.Sandbox(**options, functions=[hold]) as box:
        process = box.spawn(Script("hold()"))
        assert entered.wait(30) and not cancelled.is_set()
        process.kill() if ending == "caller" else box.close()
        assert cancelled.wait(30)


@native
def test_a_function_that_never_returns_keeps_neither_run_nor_process():
    assert (
        python_output("""
        import threading, warnings, fumehood
        warnings.simplefilter("ignore")
        entered = threading.Event()
        def hold():
            entered.set()
            threading.Event().wait()
        box = fumehood.Sandbox(functions=[hold], backend="native")
        process = box.spawn(fumehood.Script("hold()"))
        print(entered.wait(30), box.exec(fumehood.Script("hold()"), timeout=0.2).status)
    """)
        == "True timeout\n"
    )


@native
def test_run_arun_and_pools_take_them(options):
    async def main():
        loop = asyncio.get_running_loop()

        async def at_home():
            return asyncio.get_running_loop() is loop

        return await fumehood.arun("print(at_home())", functions=[at_home], **options)

    assert printed(asyncio.run(main())) == "True"
    later = {"later": lambda it: echo(it)}
    assert printed(fumehood.run("print(later(1))", functions=later, **options)) == "1"
    with fumehood.Pool(1, functions=FUNCTIONS, **options) as pool:
        assert [printed(pool.run("print(echo(2))")) for _ in range(2)] == ["2", "2"]


@native
def test_without_functions_nothing_is_loaded_or_offered():
    assert python_output("""
        import sys, warnings, fumehood
        warnings.simplefilter("ignore")
        print(fumehood.run("import host_functions", backend="native").stderr.split()[-1])
        print([name for name in sys.modules if name.endswith(".functions")])
    """).split() == ["'host_functions'", "[]"]


@pytest.mark.parametrize(
    "functions",
    ["search", {"a b": echo}, {"open": echo}, {"class": echo}, {"a": 1}, [lambda: 1], [echo, echo]],
)
def test_wrong_functions_are_refused(functions):
    with pytest.raises(fumehood.ConfigError, match=r"^functions"):
        fumehood.AsyncSandbox(functions=functions)


@native
def test_a_flood_of_large_calls_leaves_the_loop_to_others(options, monkeypatch):
    from fumehood.supervisor import functions

    spans = []

    def costly(line, names, decode=functions._decode):
        began = time.monotonic()
        time.sleep(0.02)
        spans.append((began, time.monotonic()))
        return decode(line, names)

    monkeypatch.setattr(functions, "_decode", costly)
    code = """
from concurrent.futures import ThreadPoolExecutor
from host_functions import echo
print(sum(map(len, ThreadPoolExecutor(4).map(echo, ["x" * 20_000] * 4))))
"""
    assert fumehood.run(code, functions=[echo], **options).stdout == "80000\n"
    assert all(later[0] - first[1] > 0.07 for first, later in itertools.pairwise(spans))
