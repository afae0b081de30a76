"""What each language's cells can do."""

import functools
import io
import zipfile

import pytest
from PIL import Image

from fumehood import Sandbox


@pytest.fixture(scope="module")
def box(rich_options):
    with Sandbox(**rich_options, timeout=90) as box:
        yield box


@pytest.mark.parametrize(
    ("code", "value", "stdout"),
    [
        ("x = 41\nx + 1", "42", ""),
        ("'a'", "'a'", ""),
        ("1;", None, ""),
        ("\ufeffif 1:\r\n    print('done', end='')\r\n", None, "done"),
        ("import asyncio\nawait asyncio.sleep(0, 7)", "7", ""),
        ("import asyncio\nasyncio.run(asyncio.sleep(0, 8))", "8", ""),
        ("for n in 1, 2:\n    !echo it\\'s \\\n  so\n3", "3", "it's so\nit's so\n"),
        ("\n    if 1:\n        n = 'a'\n    !echo {n} $n '$n' {{n}}\n    n", "'a'", "a a $n {n}\n"),
        ("n = 'a'\n!n=b; echo {n} $n $unknown_to_python", None, "{n} b\n"),
        ("%matplotlib inline\n'''\n!kept'''", "'\\n!kept'", ""),
        ("import ctypes; ctypes.CDLL(None).printf(b'from C');", None, "from C"),
        ("import os; os.write(1, b'= 0\\n\\xff'); 1", "1", "= 0\n\ufffd"),
        (
            "def f(a: int): pass\nf.__annotations__, __name__",
            "({'a': <class 'int'>}, '__main__')",
            "",
        ),
        (
            "from multiprocessing import Pool\ndef f(n): return n * n\n"
            "with Pool(2) as pool: squares = pool.map(f, range(4))\nsquares",
            "[0, 1, 4, 9]",
            "",
        ),
        ("import os\nif os.fork(): os.wait()\n5", "5", ""),
        ("open('just_made.py', 'w').write('n = 6'); import just_made; just_made.n", "6", ""),
        ("import sys; sys.exit()", None, ""),
    ],
)
def test_python(box, code, value, stdout):
    result = box.run(code)
    assert (result.error, result.value, result.stdout, result.stderr) == (None, value, stdout, "")


def test_python_errors_show_the_cells_lines_and_none_of_ours(box):
    box.run("def divide(n):\n    return 1 / n")
    for call in ("divide(0)", "import asyncio; await asyncio.sleep(0); divide(0)"):
        result = box.run(f"print('before')\n{call}")
        assert (result.ok, result.exit_code, result.stdout) == (False, 1, "before\n")
        assert str(result.error) == "ZeroDivisionError: division by zero"
        trace = result.error.traceback
        assert call in trace and "return 1 / n" in trace
        assert trace.count("File ") == trace.count('File "<cell ') == 2
    syntax = box.run("print('never')\n1 +* 2")
    assert (syntax.error.name, syntax.stdout) == ("SyntaxError", "")
    assert "1 +* 2" in syntax.error.traceback and syntax.error.traceback.count("File ") == 1
    assert box.run("exit()").ok
    assert box.run("input()").error.name == "EOFError"
    assert box.run("def r(): r()\nr()").error.name == "RecursionError"
    assert box.run("raise SystemExit(3)").exit_code == 3
    assert box.run("!exit 4").exit_code == 4
    assert box.run("import asyncio; await asyncio.sleep(600)", timeout=0.3).status == "timeout"
    assert box.run("await asyncio.sleep(0); divide(1)").value == "1.0"


@pytest.mark.backends("native")
def test_ipython_loads_only_for_a_cell_that_needs_it(box):
    run = functools.partial(box.run, context="ipython")
    assert run("1 +* 2").error.name == "SyntaxError"
    assert run("import sys, json; _ = 'mine'\n!true\n'IPython' in sys.modules").value == "False"
    timed = run("%time 1 + 1")
    assert (timed.value, timed.stderr) == ("2", "") and "Wall time" in timed.stdout
    assert run("%%writefile /tmp/a.txt\n!kept").ok and run("cd /tmp").stdout == "/tmp\n"
    assert run("lines = !cat a.txt\nlines, _").value == "(['!kept'], 'mine')"
    assert "Serialize" in run("json.dumps?").stdout
    failed = run("\n%time 1 / 0").error
    assert failed.name == "ZeroDivisionError" and "line 2" in failed.traceback
    assert "IPython" not in failed.traceback
    assert run("%reset -f").ok and run("exit()").ok


@pytest.mark.backends("native")
def test_ipythons_displays_arrive(box):
    cell = "from IPython.display import *\ndisplay(HTML('<b>x</b>'))\nMarkdown('*y*')"
    shown = [(it.mime, it.data) for it in box.run(cell, context="displays").displays]
    assert shown == [("text/html", "<b>x</b>"), ("text/markdown", "*y*")]


def test_without_ipython_a_magic_names_the_remedy(box):
    box.run("import sys; sys.modules['IPython'] = None", context="bare")
    assert "needs IPython" in box.run("%time 1", context="bare").error.message


def test_output_between_cells_comes_with_the_next(box):
    wait = "until [ -e /tmp/go ]; do sleep .01; done; seq 100000; echo bad >&2; touch /tmp/said"
    box.run(f"import subprocess; subprocess.Popen({wait!r}, shell=True);", context="late")
    box.exec("touch /tmp/go; until [ -e /tmp/said ]; do sleep .01; done")
    result = box.run("print('own')", context="late")
    assert result.stdout.endswith("\n99999\n100000\nown\n") and result.stderr == "bad\n"
    assert len(result.stdout) < 200_000 and not box.run("", context="late").stdout


def test_each_chart_comes_once_with_its_own_cell(box):
    first = box.run("import matplotlib.pyplot as plt\nplt.plot([1, 2, 3])")
    second = box.run("figure, axes = plt.subplots(); axes.bar([1], [2]); figure")
    # On a busy machine, matplotlib says that it is building its font cache.
    assert second.stderr == "" and (first.stderr == "" or "font cache" in first.stderr)
    (a,), (b,) = first.displays, second.displays
    assert a.mime == b.mime == "image/png" and a.data != b.data
    assert Image.open(io.BytesIO(a.data)).width > 300
    assert box.run("print('text')").displays == []
    assert len(box.run("for n in 1, 2:\n    plt.plot([0, n]); plt.show()").displays) == 2
    assert box.run("plt.plot([1]); 1 / 0").error and box.run("1").displays == []


def test_rich_objects(box):
    result = box.run("""
import pandas, PIL.Image
class Note:
    def _repr_markdown_(self): return "# Hi"
    def _repr_json_(self): return {"a": 1}
PIL.Image.new("RGB", (3, 2)).show()
display(Note(), 5, Note)
pandas.DataFrame({"price": [7]})
""")
    image, note, five, _, table = result.displays
    assert Image.open(io.BytesIO(image.data)).size == (3, 2)
    assert (note.mime, note.data) == ("text/markdown", "# Hi")
    assert note.formats["application/json"] == '{"a": 1}'
    assert (five.mime, five.data) == ("text/plain", "5")
    assert table.mime == "text/html" and "<td>7</td>" in table.data
    assert "price" in result.value


@pytest.mark.backends("native")
def test_displays_and_values_are_bounded(box):
    many = box.run("for n in range(150): display(n)\n'end'")
    assert (len(many.displays), many.truncated, many.value) == (100, True, "'end'")
    assert "dropped" in many.stderr
    big = box.run("for size in 20, 20, 40, 1: display({'text/csv': 'x' * (size << 20)}, raw=True)")
    assert [len(display.data) >> 20 for display in big.displays] == [20, 1]
    false = box.run("display({'image/png': b'<script>', 'not/a type!': ''}, raw=True)")
    assert (false.displays, false.truncated) == ([], True)
    long = box.run("'x' * (3 << 20)")
    assert (len(long.value), long.limit) == (1 << 20, "max_output")


def test_a_package_installed_meanwhile_can_be_imported(box):
    wheel = io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("newcomer.py", "answer = 42")
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: newcomer\nVersion: 1\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }.items():
            archive.writestr(f"newcomer-1.dist-info/{name}", text)
    assert box.run("import newcomer").error.name == "ModuleNotFoundError"
    result = box.run(
        "import site, subprocess\n"
        "subprocess.run(['pip', 'install', '--no-index', '--target', site.getusersitepackages(),"
        " 'newcomer-1-py3-none-any.whl'], check=True)\n"
        "import newcomer; newcomer.answer",
        files={"newcomer-1-py3-none-any.whl": wheel.getvalue()},
    )
    assert result.value == "42", result


@pytest.mark.backends("native", "docker", "gvisor")
def test_preload_and_variables_that_python_reads_at_start(options):
    code = "import sys; 'wave' in sys.modules, sys.flags.optimize"
    with Sandbox(**options, preload=["wave"]) as box:
        assert box.run(code).value == "(True, 0)"
    with Sandbox(**options, env={"PYTHONOPTIMIZE": "1"}) as box:
        assert box.run(code).value == "(False, 1)"
        assert box.run("1 / 0").error.traceback.count("File ") == 1


def test_javascript(box):
    for code, value in [
        ("const a = 1; let b = 2; class C { n = 3 }; function f() { return a }", None),
        ("let a = 10\nconst b = 20\nclass C { n = 30 }\nf() + b + new C().n", "60"),
        ("let b; b", None),
        ("const {x, y: [z = 2], ...rest} = await Promise.resolve({x: 1, y: [], w: 3})", None),
        ("[x, z, rest] // comment", "[ 1, 2, { w: 3 } ]"),
        ("for (var i = 0; i < 3; i++) { var {length} = 'ab' }", None),
        ("i + length", "5"),
        ("const crypto = require('crypto'); typeof crypto.createHash", "'function'"),
        ("import path, {join as j} from 'node:path'\nj('a', path.sep)", "'a/'"),
        ("(await import('node:os')).EOL", "'\\n'"),
        ("new Promise(done => setTimeout(done, 10, 'late'))", "'late'"),
        ("let t = 0; for await (const n of [1, 2]) t += await n; t", "3"),
        ("function g() { return 1 }; function h() { return g() }", None),
        ("function g() { return 2 }; h()", "2"),
        ("await new Promise(done => require('child_process').exec('echo', done)); 4", "4"),
        ("process.exit(0); 1", None),
    ]:
        result = box.run(code, language="js")
        assert (result.error, result.value, result.stderr) == (None, value, ""), code
    (shown,) = box.run("display('<b>x</b>', 'text/html')", language="js").displays
    assert (shown.mime, shown.data) == ("text/html", "<b>x</b>")


def test_javascript_errors(box):
    def run(code, **keywords):
        return box.run(code, language="javascript", **keywords)

    run("function broken() {\n  return null.field\n}")
    error = run("await 1\nbroken()").error
    assert error.name == "TypeError"
    assert "return null.field" in error.traceback and "broken()" in error.traceback
    assert "fumehood" not in error.traceback and "node:" not in error.traceback
    syntax = run("1\nlet = = 2").error
    assert syntax.name == "SyntaxError" and "let = = 2" in syntax.traceback
    assert run("throw 'plain'").error.message == "plain"
    assert run("Promise.reject(new RangeError('r')); 1").error.name == "RangeError"
    assert run("process.exit(3)").exit_code == 3
    ticking = "let ticks = 0; setInterval(() => ticks++, 1)\n"
    ticking += "while (true) await require('fs').promises.stat('.'), ticks++"
    assert run(ticking, timeout=0.3).status == "timeout"
    still = "const seen = ticks; await new Promise(r => setTimeout(r, 50)); ticks - seen"
    assert run(still).value == "0"
    assert run("while (true) console.log('x')", timeout=0.3).status == "timeout"
    assert run("console.log(typeof broken)").stdout == "function\n"


@pytest.mark.backends("native")
def test_an_interrupt_as_a_javascript_cell_ends_spares_the_next(box):
    for _ in range(20):
        box.run("process.kill(process.pid, 'SIGINT')", language="javascript")
        after = box.run(
            "for (const at = Date.now(); Date.now() < at + 10; );", language="javascript"
        )
        assert after.ok, after


def test_bash(box):
    for code, exit_code, stdout in [
        ("cd /tmp; declare -A m=([k]=v); f() { echo $1; }; export E=1", 0, ""),
        ("f $PWD; f ${m[k]}; printenv E", 0, "/tmp\nv\n1\n"),
        ("echo a; exit 3; echo b", 3, "a\n"),
        ("g() { while :; do exit 0; done; }; g; echo b", 0, ""),
        ("(exit 4); echo $?; false", 1, "4\n"),
        ("set -e; false || echo a; (exit 5); echo b", 5, "a\n"),
        ("set -euo pipefail; h() { false; echo a; }; h; echo b", 1, ""),
        ("set -e; (false; echo a); echo b", 1, ""),
        ("false; echo on", 0, "on\n"),
        ("cat <<'X'\na\\n 'b' !c\t$d\nX", 0, "a\\n 'b' !c\t$d\n"),
        ("sleep 60 & echo word", 0, "word\n"),
        ("kill -0 $! && echo alive; read line || echo end", 0, "alive\nend\n"),
        ("exec 3>/dev/null; PS1='$ '; return 6", 6, ""),
    ]:
        result = box.run(code, language="bash")
        seen = (result.exit_code, result.stdout, result.stderr, result.state_lost)
        assert seen == (exit_code, stdout, "", False), code
    for code in ("if then", "echo 'open", "echo ${gone?}", "set -eu; echo $gone", "no-such-thing"):
        result = box.run(code, language="bash")
        assert (result.ok, bool(result.stderr), result.state_lost) == (False, True, False), code
    assert box.run("trap 'echo no' ERR; set -e; (exit 7)", language="bash").exit_code == 7
    assert box.run("f $PWD${m[k]}; printenv E", language="bash").stdout == "/tmpv\n1\n"
