"""Real tools in a native sandbox: what they need of /etc and /sys, and the user's toolchains."""

import os
import shutil

import pytest

import fumehood
from fumehood import Sandbox
from fumehood.backends.native import recipe, toolchains
from fumehood.options.python import ours

pytestmark = [
    pytest.mark.backends("native"),
    pytest.mark.filterwarnings("ignore::fumehood.ProtectionWarning"),
]
JAVA = """class Sizes { public static void main(String[] none) {
    var it = Runtime.getRuntime();
    System.out.println(it.availableProcessors() + " " + (it.maxMemory() < 1 << 30));
}}"""

SOURCES = {
    "a.c": '#include <stdio.h>\nint main() { printf("%d", 6 * 7); }',
    "a.go": 'package main\nimport "runtime"\nfunc main() { println(6*7, runtime.GOMAXPROCS(0)) }',
    "a.html": "<script>document.write(6 * 7)</script>",
    "own/package.json": '{"name": "own", "version": "1.0.0", "bin": "own.js"}',
    "own/own.js": "#!/usr/bin/env node\nconsole.log(6 * 7)",
    "browse.py": """if 1:
        from playwright.sync_api import sync_playwright
        with sync_playwright() as it:
            page = it.chromium.launch(executable_path="/usr/bin/chromium").new_page()
            page.set_content("<button onclick='this.innerText = 6 * 7'>ask</button>")
            page.click("button")
            print(page.inner_text("button"), page.screenshot()[1:4].decode())
    """,
}
# The program that each needs, a command, and a part of its output.
TOOLS = {
    "gcc": ("gcc", "gcc a.c && ./a.out", "42"),
    "maven": ("mvn", "mvn -v", "Apache Maven"),
    "cargo": ("cargo", "cargo new -q it && cd it && cargo run -q --offline", "Hello, world!"),
    "go": ("go", "go run a.go 2>&1", "42 "),
    "npm": ("npm", "npm install --offline ./own >&2 && npx --offline own", "42"),
    "uv": ("uv", "uv init -q it && cd it && uv run --offline python -c 'print(6 * 7)'", "42"),
    "ssh": ("ssh", "ssh -G example.com", "sendenv LANG"),
    "tmux": ("tmux", "tmux new -d sleep 99 && tmux ls", "1 windows"),
    "chromium": ("chromium", "chromium --headless --no-sandbox --dump-dom a.html", "<body>42"),
    "playwright": ("chromium", "python3 browse.py", "42 PNG"),
}


def needing(*programs):
    missing = [it for it in programs if not shutil.which(it, path="/usr/local/bin:/usr/bin")]
    return pytest.mark.skipif(bool(missing), reason=f"the system has no {missing}")


@pytest.mark.parametrize(("cpus", "memory"), [(1, 1024), (2, 1536)])
def test_programs_see_the_sandboxs_cores_and_memory(cpus, memory):
    cores = min(cpus, len(os.sched_getaffinity(0)))
    look = """
        nproc; getconf _NPROCESSORS_ONLN; grep -c ^processor /proc/cpuinfo
        python3 -c 'import os; print(os.cpu_count())'; lscpu | awk '/^CPU.s.:/ {print $2}'
        awk '/^cpu cores/ {n = $4} END {print n ? n : ENVIRON["OMP_NUM_THREADS"]}' /proc/cpuinfo
        awk '/MemTotal/ {print $2 / 1024}' /proc/meminfo; echo 9 >/proc/meminfo || echo fixed
    """
    result = fumehood.run(look, language="bash", backend="native", cpus=cores, memory=f"{memory}m")
    assert result.stdout.split() == [*[str(cores)] * 6, str(memory), "fixed"]


@needing("node")
@pytest.mark.parametrize("profile", ["default", "strict", "dev"])
def test_node_sees_the_sandboxs_cores_and_may_run_on_any(profile):
    look = "node -p 'os.availableParallelism() + ` ${os.cpus().length}`';"
    look += " python3 -c 'import os; print(len(os.sched_getaffinity(0)))'"
    with Sandbox(backend="native", profile=profile, cpus=1, timeout=100) as box:
        is_pinned = "affinity" in box.protections["cpus"].by
        allowed = 1 if is_pinned else len(os.sched_getaffinity(0))
        assert box.exec(look).stdout == f"1 1\n{allowed}\n"


def test_the_code_reads_its_cgroups_limit_and_cannot_raise_it():
    with Sandbox(backend="native", memory="1536m") as box:
        if not box.protections["memory"].enforced:
            pytest.skip("this user has no cgroups")
        file = "$(ls /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes)"
        result = box.exec(f"cat {file}; echo 2G >{file}")
        assert (result.stdout, result.ok) == (f"{1536 << 20}\n", False)


@needing("javac")
@pytest.mark.slow
def test_the_jvm_sizes_itself_by_the_cgroup():
    with Sandbox(backend="native", timeout=120) as box:
        if not box.protections["memory"].enforced:
            pytest.skip("this user has no cgroups")
        assert box.exec("java Sizes.java", files={"Sizes.java": JAVA}).stdout == "1 true\n"


@pytest.mark.slow
@pytest.mark.parametrize("profile", ["default", "dev"])
@pytest.mark.parametrize("tool", TOOLS)
def test_a_tool_that_needs_no_privilege_works(tool, profile):
    program, command, expected = TOOLS[tool]
    with Sandbox(backend="native", profile=profile, timeout=200) as box:
        if not box.exec(f"command -v {program}").ok:
            pytest.skip(f"the system has no {program}")
        result = box.exec(command, files=SOURCES)
    assert expected in result.stdout, result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "expected"),
    [
        pytest.param("gdb -batch -ex run /bin/true", "exited normally", marks=needing("gdb")),
        pytest.param("strace -e exit_group true 2>&1", "exited with 0", marks=needing("strace")),
        pytest.param(
            "fakeroot sh -c 'touch f; chown 7:7 f; stat -c %u:%g f'",
            "7:7",
            marks=needing("fakeroot"),
        ),
    ],
    ids=["gdb", "strace", "fakeroot"],
)
def test_a_tool_that_is_refused_names_the_profile_that_allows_it(command, expected):
    with Sandbox(backend="native", timeout=100) as box:
        assert "--profile dev" in box.exec(command.removesuffix(" 2>&1")).stderr
    with Sandbox(backend="native", profile="dev") as box:
        assert expected in box.exec(command).stdout


def test_folders_get_no_setgid_bit_from_the_state_folder(tmp_path, monkeypatch):
    (state := tmp_path / "state").mkdir()
    state.chmod(0o2700)
    monkeypatch.setenv("FUMEHOOD_HOME", str(state))
    with Sandbox(backend="native", disk="2g", spares=0) as box:
        assert box.exec("mkdir new; stat -c %a . new ~").stdout.split() == ["755"] * 3


def test_toolchains_come_with_a_workspace_and_without_what_lies_beside_them(tmp_path, monkeypatch):
    programs = (".nvm/versions/node/v99/bin/own-node", ".cargo/bin/own-cargo", "bin/own-other")
    secrets = (".nvm/versions/node/v99/etc/npmrc", ".cargo/credentials.toml")
    for name in (*programs, *secrets, "project/file"):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\necho {path.name}\n")
        path.chmod(0o755)
    for name in programs:
        monkeypatch.setenv("PATH", str((tmp_path / name).parent), prepend=":")
    monkeypatch.setenv("HOME", str(tmp_path))
    look = f"own-node; own-cargo; own-other; cd {tmp_path}; cat {' '.join(secrets)}"
    look += f"; touch {programs[1]} && echo written"
    # `cpus` gives it a zygote of its own, which is when the folders are looked for.
    settings = {"backend": "native", "workspace": tmp_path / "project", "cpus": 7}
    with Sandbox(**settings) as box:
        assert box.exec(look).stdout == "own-node\nown-cargo\n"
    for without in ({"toolchains": False}, {"workspace": None}):
        with Sandbox(**settings | without) as box:
            assert box.exec(look).stdout == ""


def test_cargo_from_rustup_builds_a_program(tmp_path):
    if not (shutil.which("rustup") and os.path.isdir(os.path.expanduser("~/.rustup/toolchains"))):
        pytest.skip("needs a toolchain from rustup")
    with Sandbox(backend="native", workspace=tmp_path, timeout=120) as box:
        result = box.exec("cargo new -q hello && cd hello && cargo run -q")
        assert result.stdout == "Hello, world!\n", result.stderr


def test_an_application_in_opt_is_a_toolchain_only_if_it_is_on_path(tmp_path, monkeypatch):
    for name in ("jdk/bin/java", "jdk/conf/security", "jdk/conf/management", "app/bin", "app/lib"):
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.setattr(toolchains, "_IF_ON_PATH", f"{tmp_path}/*")
    shown = toolchains.find(f"{tmp_path}/jdk/bin/:/usr/bin").shown
    found = [os.path.relpath(it, tmp_path) for it in shown if it.startswith(str(tmp_path))]
    assert found == ["jdk/bin", "jdk/conf/security"]


@pytest.mark.parametrize("target", ["missing", "."])
def test_what_is_left_of_nix_stops_nothing(target, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".nix-profile").symlink_to(target)
    assert f"{tmp_path}/.nix-profile" not in toolchains.find("").shown


def test_the_systems_python_hides_no_toolchain_and_none_hides_it(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    shims, cargo = f"{tmp_path}/.pyenv/shims", f"{tmp_path}/.cargo/bin"
    os.makedirs(f"{shims}/python3")
    os.makedirs(cargo)
    python = ours()._replace(executable="/usr/bin/python3", search_path=f"{shims}:{cargo}")
    config = recipe.config("", recipe.Key((), 1, python=python, toolchains=True), False)
    assert config["environment"]["PATH"].split(":")[:2] == [cargo, "/usr/bin"]


def test_a_workspace_among_the_toolchains_keeps_its_secrets(tmp_path, monkeypatch):
    for version in ("mine", "other"):
        for folder in ("bin", "lib"):
            (tmp_path / ".nvm/versions/node" / version / folder).mkdir(parents=True)
        (tmp_path / ".nvm/versions/node" / version / "lib/.env").write_text(version)
    monkeypatch.setenv("HOME", str(tmp_path))
    with Sandbox(backend="native", workspace=tmp_path / ".nvm/versions/node/mine") as box:
        assert box.exec(f"cat lib/.env {tmp_path}/.nvm/versions/node/*/lib/.env").stdout == "other"
