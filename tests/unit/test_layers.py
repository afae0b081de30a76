"""Imports run downward only, and the guest needs nothing but the standard library."""

import ast
import re
import sys
from pathlib import Path

import pytest
from support import python_output

import fumehood

ROOT = Path(fumehood.__file__).parent
LAYERS = [
    {"wire", "notebook", "errors", "locks", "long_json", "durable", "tasks"},
    {"shared"},
    {"result", "protections", "home", "guest"},
    {"options", "attempts"},
    {"storage"},
    {"images"},
    {"backends"},
    {"firewall", "workspace"},
    {"audit", "snapshots", "store"},
    {"ops"},
    {"supervisor"},
    {"manager"},
    {"rpc"},
    {"daemon"},
    {"client"},
    {"builds"},
    {"__init__"},
    {"tools"},
    {"integrations", "server"},
    {"cli"},
    {"__main__"},
]
INSIDE = ("guest", "shared", "wire")
HEIGHT = {name: height for height, layer in enumerate(LAYERS) for name in layer}
FILES = sorted(path.relative_to(ROOT) for path in ROOT.rglob("*.py"))
FILES = [path for path in FILES if path.parts[0] != "suite"]  # These tests, in a wheel.


def imports(path):
    """The dotted names that a file imports, made absolute."""
    for node in ast.walk(ast.parse((ROOT / path).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = ("fumehood", *path.parts)[: -node.level] if node.level else ()
            base = ".".join((*package, *filter(None, [node.module])))
            yield from (f"{base}.{alias.name}" for alias in node.names)


def test_imports_run_downward():
    upward = []
    for path in FILES:
        own = path.parts[0].removesuffix(".py")
        for name in imports(path):
            first, second, *_ = (*name.split("."), "")
            target = second if second in HEIGHT else "__init__"
            if first == "fumehood" and target != own and HEIGHT[target] >= HEIGHT[own]:
                upward.append(f"{path} imports {name}")
    assert upward == []


@pytest.mark.parametrize("path", [p for p in FILES if p.parts[0] in INSIDE], ids=str)
def test_the_guest_runs_on_an_old_bare_python(path):
    ast.parse((ROOT / path).read_text(), feature_version=(3, 8))
    outside = {
        name
        for name in imports(path)
        if name.split(".")[0] not in sys.stdlib_module_names
        and not name.startswith(tuple(f"fumehood.{it}" for it in INSIDE))
    }
    if path.name == "python_notebook.py":  # It loads only where the sandbox has these.
        outside = {name for name in outside if not name.startswith(("IPython.", "traitlets."))}
    assert outside == set()


def test_only_what_starts_a_guest_imports_it():
    importers = {
        path.as_posix()
        for path in FILES
        if path.parts[0] != "guest" and any("fumehood.guest." in it for it in imports(path))
    }
    assert importers == {
        f"backends/{name}.py"
        for name in ("native/zygote", "native/inside", "microvm/inside/init", "providers/inside")
    }


def test_the_native_privileged_sequence_is_in_one_file():
    steps = re.compile(
        r"\b(unshare|enter_namespace|\w+_user_namespace|id_map|mount|bind|set_propagation|\w+_tree"
        r"|make_read_only|pivot_root|landlock|drop_capabilities|keep_across_exec|load_seccomp"
        r"|lower_limit|setres[ug]id|setgroups|chroot|execve)\("
    )
    files = (ROOT / "backends/native").glob("*.py")
    # kernel.py has the calls themselves, and no order.
    assert {it.name for it in files if steps.search(it.read_text())} == {"confine.py", "kernel.py"}


def test_the_api_loads_no_heavy_library():
    loaded = python_output("""
        import sys
        before = set(sys.modules)
        import fumehood
        fumehood.Sandbox, fumehood.run
        print(*{name.split(".")[0] for name in set(sys.modules) - before})
    """)
    standard = {*sys.stdlib_module_names, "_missing_stdlib_info"}  # Python 3.15 does not list it.
    assert set(loaded.split()) - standard <= {"fumehood", "platformdirs"}


@pytest.mark.parametrize(
    "start",
    [
        "import fumehood; print(fumehood.run('print(42)', backend='native').stdout)",
        "from fumehood.cli import main; sys.argv[1:] = 'run', '-c', 'print(42)'; main()",
    ],
    ids=["library", "command"],
)
@pytest.mark.skipif(sys.platform != "linux", reason="it needs the native back end")
def test_a_first_run_loads_little_and_starts_its_monitor_before_asyncio(start):
    printed = python_output(
        f"""
        import atexit, sys
        before = set(sys.modules)
        atexit.register(lambda: print(*set(sys.modules) - before))
        def note(event, _):
            if event == "subprocess.Popen":
                print("late" if "asyncio" in sys.modules else "early", flush=True)
        sys.addaudithook(note)
        {start}
        """
    )
    when, answer, *loaded = printed.split()
    assert (when, answer) == ("early", "42")
    libraries = {name.split(".")[0] for name in loaded}
    libraries -= {*sys.stdlib_module_names, "_missing_stdlib_info"}
    assert libraries <= {"fumehood", "click", "platformdirs"}
    assert not libraries & {"email", "hashlib", "http", "sqlite3", "tarfile", "tempfile", "tomllib"}
    parts = {name.split(".")[1] for name in loaded if name.startswith("fumehood.")}
    assert not parts & {"rpc", "audit", "firewall", "images", "snapshots", "store", "workspace"}
