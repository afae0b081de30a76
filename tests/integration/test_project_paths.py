"""On `native`, the workspace lies at its host path, so a project's own environment works."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from workspaces import Link, Program, make

import fumehood
from fumehood import Sandbox
from fumehood.backends.native import host_path, view
from fumehood.guest import state
from fumehood.options import resolve

modes = pytest.mark.parametrize("mode", ["review", "direct"])


def sh(box, command):
    result = box.exec(["bash", "-ec", command])
    assert result.ok, result.stderr
    return result.stdout


def with_environment(root):
    """With a script, an editable install and a package of Node's."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", root / ".venv"], check=True)
    (site,) = root.glob(".venv/lib/*/site-packages")
    (site / "project.pth").write_text(f"{root}/src\n")
    script = f"#!{root}/.venv/bin/python\nimport ours, sys; print(ours.__file__, sys.prefix)"
    tree = {"src/ours.py": b"", ".venv/bin/tool": Program(script.encode())}
    return make(
        root, tree | {"node_modules/a/cli": Program(b"echo cli"), "cli": Link("node_modules/a/cli")}
    )


@pytest.mark.parametrize(
    "more", [{}, {"workspace_mode": "direct"}, {"sudo": True}], ids=["review", "direct", "sudo"]
)
def test_both_paths_lead_to_one_folder(tmp_path, more):
    root = make(tmp_path / "a project", {"a": b"1", "link": Link("/workspace/b")})
    with Sandbox(backend="native", workspace=root, **more) as box:
        box.run("import os; os.rename('/workspace/a', os.getcwd() + '/b')")
        assert sh(box, "cd /workspace; pwd -P; ls ..") == f"{root}\na project\n"
        assert box.files.read(root / "b") == box.files.read("link") == b"1"
        assert [it.path for it in box.files.list(root)] == ["/workspace/b", "/workspace/link"]
        with pytest.raises(fumehood.PolicyDenied):
            box.files.list(tmp_path)


def test_a_fork_and_a_restart_keep_the_path(tmp_path):
    root = make(tmp_path / "project", {"a": b""})
    name = f"path-{os.urandom(4).hex()}"
    with Sandbox(backend="native", workspace=root) as box, box.fork() as fork:
        named = fork.fork(name)
        try:
            named.stop()
            for each in (fork, named.start()):
                assert sh(each, "pwd -P; ls; touch b") == f"{root}\na\n"
                assert [it.path for it in each.changes()] == ["b"]
        finally:
            named.destroy()
            named.close()


def test_a_place_that_the_sandbox_needs_is_left_to_it(tmp_path):
    root = make(tmp_path / "project", {"a": b""})
    with Sandbox(backend="native", workspace=root, mounts=[tmp_path]) as box:
        assert sh(box, f"pwd -P; ls {root}") == "/workspace\na\n"


def test_a_workspace_among_the_programs_must_cover_itself(tmp_path, monkeypatch):
    root = make(tmp_path / "share/project", {".env": b"canary", "data/a": b""})
    monkeypatch.setattr(view, "SYSTEM_PREFIXES", (str(tmp_path),))
    assert host_path.of(resolve({"workspace": root})) == str(root)
    with pytest.raises(fumehood.ConfigError, match="among the programs"):
        host_path.of(resolve({"workspace": root, "mounts": [root / "data"]}))


def test_a_renamed_parent_is_not_taken_for_a_deletion(tmp_path):
    root = make(tmp_path / "project", {"a": b""})
    with Sandbox(backend="native", workspace=root) as box:
        sh(box, f"mv {tmp_path} {tmp_path}-aside")
        with pytest.raises(fumehood.FumehoodError, match="cannot be listed"):
            box.changes()


@modes
def test_the_projects_own_environment_works(tmp_path, mode):
    root = with_environment(tmp_path)
    with Sandbox(backend="native", workspace=root, workspace_mode=mode) as box:
        expected = f"{root}/src/ours.py {root}/.venv\n"
        assert sh(box, ".venv/bin/tool; ./cli; touch .venv/new") == f"{expected}cli\n"
        assert sh(box, "source .venv/bin/activate; python .venv/bin/tool") == expected


def test_uv_leaves_the_hosts_environment_working(tmp_path):
    root = with_environment(tmp_path)
    make(
        root, {"pyproject.toml": b'[project]\nname = "a"\nversion = "1"\nrequires-python = ">=3.8"'}
    )
    before = (root / ".venv/pyvenv.cfg").read_text(), os.readlink(root / ".venv/bin/python")
    with Sandbox(backend="native", workspace=root, workspace_mode="direct") as box:
        uv = Path(sys.executable).with_name("uv")
        assert f"{root}/.venv" in sh(box, f"cd /workspace; {uv} run --offline tool")
    assert before == (
        (root / ".venv/pyvenv.cfg").read_text(),
        os.readlink(root / ".venv/bin/python"),
    )
    assert subprocess.run([root / ".venv/bin/tool"], capture_output=True).returncode == 0


def test_a_forged_environment_shows_nothing_and_one_that_cannot_run_is_kept_whole(tmp_path):
    secret = make(tmp_path / "secret", {"bin/python3": Program(b"canary")})
    root = with_environment(tmp_path / "project")
    (root / ".venv/pyvenv.cfg").write_text(
        f"home = {secret}/bin\nexecutable = {secret}/bin/python3"
    )
    (root / ".venv/bin/python").unlink()
    (root / ".venv/bin/python").symlink_to(secret / "bin/python3")
    read = f"cat {secret}/bin/python3"
    with Sandbox(backend="native", workspace=root, workspace_mode="direct") as box:
        assert not box.exec(read).ok
        assert "Read-only" in box.exec("rm -r .venv").stderr
    with Sandbox(backend="native", workspace=root, mounts=[secret]) as box:
        assert sh(box, read) == "canary"


@modes
def test_fumehood_may_be_installed_in_the_project(tmp_path, mode):
    root = with_environment(tmp_path)
    (site,) = root.glob(".venv/lib/*/site-packages")
    shutil.copytree(Path(fumehood.__file__).parent, site / "fumehood")
    (site / "needs.pth").write_text(f"{Path(pytest.__file__).parents[1]}\n")
    program = f"""if 1:
        import fumehood
        assert fumehood.__file__.startswith({str(site)!r})
        with fumehood.Sandbox(backend="native", workspace=".", workspace_mode={mode!r}) as box:
            print(box.run("import ours; print(ours.__file__)").stdout, end="")
            box.exec("echo >> {site}/fumehood/errors.py")
    """
    before = (site / "fumehood/errors.py").read_bytes()
    done = subprocess.run([root / ".venv/bin/python", "-c", program], cwd=root, capture_output=True)
    assert done.stdout == f"{root}/src/ours.py\n".encode(), done.stderr
    assert (site / "fumehood/errors.py").read_bytes() == before


def test_the_guest_searches_no_folder_of_the_workspace(tmp_path, monkeypatch):
    searched = ["/usr/lib/python", f"{tmp_path}/.venv/site-packages", f"{tmp_path}-beside"]
    monkeypatch.setattr(sys, "path", searched[:])
    monkeypatch.setattr(state, "workspace", str(tmp_path))
    monkeypatch.setattr(state, "search_path", None)
    state.follow_workspace()
    assert (sys.path, state.search_path) == (searched[::2], searched)
