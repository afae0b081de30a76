"""The native back end for other users, other Pythons and hosts that restrict it."""

# ruff: noqa: F811 - fixtures are imported

import os
import subprocess
import sys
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
        print([str(warning.message)[:70] for warning in warned])
        try:
            fumehood.run("pass", memory="256m")
        except fumehood.BackendUnavailable as error:
            print("refused:", "systemd" in str(error))
        print(fumehood.run("import time; x = b'1' * (1100 << 20); time.sleep(20)").status)
        """,
        **as_nobody,
    )
    assert output.splitlines() == [
        "1000 False ['bin', 'include', 'lib', 'lib64', 'pyvenv.cfg']",
        "['memory', 'cpus']",
        "pids",
        "['the native back end cannot enforce `memory` and `cpus` here (no memory']",
        "refused: True",
        "out_of_memory",
    ]
    assert list(as_nobody["cwd"].glob(".local/state/fumehood/*/*")) == []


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
                "cat .env", "chmod 644 .env", "git config a.b c", "mv .git aside",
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
    assert "sysctl" not in remedies.cannot_start(cause, str(tmp_path))
    (tmp_path / "kernel").mkdir()
    (tmp_path / "kernel/apparmor_restrict_unprivileged_userns").write_text("1\n")
    assert "apparmor_restrict_unprivileged_userns=0" in remedies.cannot_start(cause, str(tmp_path))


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
