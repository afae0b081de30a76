"""The native back end for other users, other Pythons and hosts that restrict it."""

# ruff: noqa: F811 - fixtures are imported

import os
import shlex
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from other_user import NOBODY, as_nobody, installed, needs_root  # noqa: F401
from support import descendants, python_output, python_process

import fumehood
from fumehood.backends.native import folders, remedies

pytestmark = pytest.mark.backends("native")


@needs_root
def test_an_ordinary_user_gets_the_boundary_and_one_warning(as_nobody):
    output = python_output(
        """
        import os, warnings, fumehood
        open("canary", "w").close()
        look = "import os, platformdirs, sys; print(os.getuid(), os.path.exists(input()), end=' ')"
        look += "; print(sorted(os.listdir(sys.prefix)))"
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            print(fumehood.run(look, stdin=os.path.abspath("canary")).stdout, end="")
            with fumehood.Sandbox(pids=8, disk="2g") as box:
                print([name for name, item in box.protections.items() if not item.enforced])
                box.exec("mkdir -p a/b; chmod 0 a")
                print(box.exec("for i in $(seq 7); do sleep 9 & done; exit 1").limit)
        print(*[warning.message for warning in warned])
        for limit in ({"memory": "256m"}, {"cpus": 0.5}, {"memory": "1g"}, {"cpus": 1.5}):
            try:
                with warnings.catch_warnings(action="ignore"):
                    print(fumehood.run("pass", **limit).status)
            except fumehood.BackendUnavailable as error:
                print("refused:", "enable-linger" in str(error))
        """,
        **as_nobody,
    )
    assert output.splitlines() == [
        "1000 False ['bin', 'include', 'lib', 'lib64', 'pyvenv.cfg']",
        "['memory']",
        "pids",
        "the native back end cannot enforce `memory` here (no cgroup, so it is only polled);"
        " try `loginctl enable-linger`, or Docker",
        *("refused: True", "refused: True", "exited", "exited"),
    ]
    assert list(as_nobody["cwd"].glob(".local/state/fumehood/*/*")) == []


@needs_root
@pytest.mark.parametrize(
    "fill",
    [
        "held = b'1' * SIZE",
        "ctypes.CDLL(None).prctl(4, 0); held = b'1' * SIZE",  # Which closes most of /proc/PID.
        "held = mmap.mmap(-1, SIZE); held[::4096] = bytes(SIZE // 4096)",
        "os.posix_fallocate(os.memfd_create('held'), 0, SIZE)",
    ],
    ids=["private", "undumpable", "shared", "memfd"],
)
def test_with_no_cgroup_memory_is_polled_and_can_be_raised(as_nobody, fill):
    hog = f"import ctypes, mmap, os, sys, time; SIZE = 1100 << 20; {fill}; time.sleep(%s)"
    output = python_output(
        f"""
        import warnings, fumehood
        warnings.simplefilter("ignore")
        print(fumehood.run({hog % 20!r}).status, fumehood.run({hog % 0.3!r}, memory="4g").status)
        """,
        **as_nobody,
    )
    assert output == "out_of_memory exited\n"


@needs_root
@pytest.mark.skipif(os.cpu_count() < 2, reason="needs two cores")
def test_with_no_cgroup_sandboxes_are_kept_to_cores_of_their_own(as_nobody):
    output = python_output(
        """
        import warnings, fumehood
        warnings.simplefilter("ignore")
        code = "import os; os.sched_setaffinity(0, range(4096)); print(*os.sched_getaffinity(0))"
        for cpus in (1, 1, 2):
            print(fumehood.run(code, cpus=cpus, spares=0).stdout, end="")
        """,
        **as_nobody,
    )
    first, second, wider = (line.split() for line in output.splitlines())
    assert (len(first), len(second), len(wider)) == (1, 1, 2)
    assert first != second


@needs_root
@pytest.mark.backends("native", "docker")
def test_with_no_cgroups_auto_prefers_an_engine_that_enforces_limits(as_nobody, testbed):
    testbed("ENGINE_NETNS")  # Only the private engine is lent to another user.
    engine = os.environ["DOCKER_HOST"]
    as_nobody["env"]["DOCKER_HOST"] = engine
    as_nobody["extra_groups"] = [os.stat(engine.removeprefix("unix://")).st_gid]
    code = "import fumehood; print(fumehood.Sandbox(memory='256m').protections.backend)"
    assert python_output(code, **as_nobody) == "docker\n"


@needs_root
def test_an_ordinary_user_mounts_folders_and_owns_what_is_made(as_nobody):
    output = python_output(
        """
        import os, warnings, fumehood
        warnings.simplefilter("ignore")
        os.system("mkdir data; echo data >data/a; git init -q p; echo canary >p/.env")
        mounts = ["data:/data", "data:/usr/share/new/data", "data:/out:rw", "data:in"]
        with fumehood.Sandbox(workspace="p", workspace_mode="direct", mounts=mounts) as box:
            for command in (
                "cat /data/a /usr/share/new/data/a in/a", "touch /data/b", "touch /b",
                "mkdir /out/new && touch /out/new/b made && git add made", "chmod u+s made",
                "cat .env", "chmod 644 .env", "touch .git/hooks/a", "mv .git aside",
            ):
                print(int(box.exec(command).ok), end="")
        print("", *{os.stat(path).st_uid for path in ("data/new/b", "p/made", "p/in")})
        print(os.path.exists("p/.git/commondir"))
        """,
        **as_nobody,
    )
    assert output.splitlines() == [f"100100000 {NOBODY}", "False"]
    assert list(as_nobody["cwd"].glob(".local/state/fumehood/*/*")) == []


@needs_root
def test_roots_sandboxes_are_not_root_on_the_host():
    owner = python_process("import fumehood; b = fumehood.Sandbox(backend='native'); input('\\n')")
    owner.stdout.readline()
    _monitor, *confined = descendants(owner.pid)
    for pid in confined:
        status = dict(
            line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines()
        )
        assert "0" not in status["Uid"].split() + status["Gid"].split() + status["Groups"].split()
    assert len(confined) >= 2
    owner.communicate("\n")


@needs_root
def test_a_python_that_only_root_can_read_works(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True, umask=0o077
    )
    (site,) = tmp_path.glob("lib/*/site-packages")
    (site / "private.py").write_text("print('imported')")
    (site / "private.py").chmod(0o600)
    output = python_output(
        "import fumehood; print(fumehood.run('import private', backend='native').stdout)",
        python=str(tmp_path / "bin/python"),
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
    )
    assert output == "imported\n\n"


def wheel(folder, name):
    with zipfile.ZipFile(path := folder / f"{name}-1-py3-none-any.whl", "w") as archive:
        archive.writestr(f"{name}.py", f"print('{name} imported')")
        info = f"{name}-1.dist-info"
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{info}/RECORD", "")
    return path


IMPORT_BOTH_WAYS = """if 1:
    import fumehood
    with fumehood.Sandbox(backend="native") as box:
        for command in (fumehood.Script("import added, click"), "python -c 'import added, click'"):
            print((result := box.exec(command)).stdout + result.stderr, end="")
"""


def test_packages_of_uv_run_with_are_there(tmp_path):
    uv = [sys.executable, "-m", "uv", "run", "--offline", "--no-project", "--quiet"]
    uv += ["--python", sys.executable, "--with", wheel(tmp_path, "added")]
    env = {**os.environ, "UV_CACHE_DIR": str(tmp_path / "cache")}
    command = [*uv, "python", "-W", "ignore", "-c", IMPORT_BOTH_WAYS]
    assert subprocess.check_output(command, env=env, text=True) == "added imported\n" * 2


def test_packages_of_pip_install_user_are_there_but_not_in_a_new_environment(tmp_path):
    site = Path(sysconfig.get_path("purelib", "posix_user", {"userbase": tmp_path / ".local"}))
    zipfile.ZipFile(wheel(tmp_path, "added")).extractall(site)
    (tmp_path / ".local/share").mkdir()
    code = f"""{IMPORT_BOTH_WAYS}
        print(box.exec("python -m venv --without-pip v && v/bin/python -c 'import added'").ok)
        print([box.exec(["ls", it]).ok for it in ({str(site)!r}, "{tmp_path}/.local/share")])
    """
    path = os.pathsep.join([str(Path(fumehood.__file__).parents[1]), *sys.path])
    env = {**os.environ, "HOME": str(tmp_path), "PYTHONPATH": path, "PYTHONWARNINGS": "ignore"}
    output = python_output(code, python=sys._base_executable, env=env)
    assert output == "added imported\n" * 2 + "False\n[True, False]\n"


@pytest.mark.parametrize(
    ("python", "library", "other"),
    [
        ("brew/Cellar/python/3", "brew/Cellar/zlib/1/lib", "brew/var/postgresql"),
        ("nix/store/a-python3", "nix/store/b-zlib/lib", "nix/store/c-source"),
    ],
    ids=["homebrew", "nix"],
)
def test_a_python_with_its_libraries_in_a_store(tmp_path, python, library, other):
    """On the layouts alone: the script stands in for Nix's own."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / python], check=True)
    for folder in (library, other):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "nix-store").write_text(f'#!/bin/sh\necho "$3"; dirname {tmp_path / library}')
    (tmp_path / "nix-store").chmod(0o755)
    look = (
        f"import os; print(*map(os.path.exists, {[f'{tmp_path}/{it}' for it in (library, other)]}))"
    )
    env = {"PYTHONPATH": os.pathsep.join(sys.path), "PATH": f"{tmp_path}:{os.defpath}"}
    output = python_output(
        f"import fumehood; print(fumehood.run({look!r}, backend='native').stdout, end='')",
        python=str(tmp_path / python / "bin/python"),
        env={**os.environ, **env, "PYTHONWARNINGS": "ignore"},
    )
    assert output == "True False\n"


@needs_root
@pytest.mark.parametrize("times", ["noatime", "strictatime", "relatime,nodiratime"])
def test_proc_may_keep_access_times_in_any_way(times):
    code = "import fumehood; print(fumehood.run('print(1)', backend='native').stdout, end='')"
    script = f'mount -o remount,bind,{times} /proc && exec "$0" -c "$1"'
    argv = ["unshare", "--mount", "sh", "-c", script, sys.executable, code]
    assert subprocess.check_output(argv, text=True) == "1\n"


def test_a_host_that_forbids_user_namespaces_gets_the_remedy_and_runs_nothing():
    # The setting belongs to the user namespace that this test makes, and to no one else.
    code = "import fumehood; fumehood.run('print(1)', backend='native')"
    script = 'echo 0 > /proc/sys/user/max_user_namespaces; exec "$0" -c "$1"'
    argv = ["unshare", "--map-root-user", "sh", "-c", script, sys.executable, code]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.stdout == ""
    assert "BackendUnavailable" in done.stderr
    assert "sudo sysctl user.max_user_namespaces=" in done.stderr


@pytest.mark.parametrize("uid", [0, 1000])
def test_ubuntus_restriction_is_recognised(tmp_path, monkeypatch, uid):
    monkeypatch.setattr(os, "geteuid", lambda: uid)
    cause = "/proc/self/setgroups: Permission denied"
    assert "apparmor" not in remedies.cannot_start(cause, str(tmp_path))
    (tmp_path / "kernel").mkdir()
    (tmp_path / "kernel/apparmor_restrict_unprivileged_userns").write_text("1\n")
    command = remedies.cannot_start(cause, str(tmp_path)).split("`")[1]
    assert "sysctl" not in command
    assert "  userns,\n" in Path(shlex.split(command)[4]).read_text()


def test_a_hostile_folder_is_removed_without_following_its_links(tmp_path):
    (kept := tmp_path / "kept").mkdir()
    (kept / "file").write_text("x")
    (doomed := tmp_path / "doomed").mkdir()
    fd = os.open(doomed, os.O_RDONLY)
    for _ in range(3000):
        os.mkdir("deeper", dir_fd=fd)
        os.symlink(kept, "link", dir_fd=fd)
        fd, above = os.open("deeper", os.O_RDONLY, dir_fd=fd), fd
        os.close(above)
    os.fchmod(fd, 0)
    os.close(fd)
    folders.remove(str(doomed))
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["file", "kept"]


def test_the_fingerprint_follows_the_profile():
    with (
        fumehood.Sandbox(backend="native") as one,
        fumehood.Sandbox(backend="native", syscalls=["ptrace"]) as other,
    ):
        assert one.protections.fingerprint != other.protections.fingerprint
