import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from attached import stop_daemon
from terminals import on_a_terminal
from workspaces import described, found, git, make, repository

COMMAND = [sys.executable, "-m", "fumehood"]
EXEC = ["exec", "--backend=native", "--workspace=."]
EDIT = ["--", "sh", "-c", "echo new > a; echo new > b; echo new > .bashrc; exit 3"]
START = {"a": b"old\n", ".env": b"KEY=1"}
EDITED = START | {"a": b"new\n", "b": b"new\n"}

pytestmark = pytest.mark.backends("native")


@pytest.fixture(autouse=True)
def root(monkeypatch, tmp_path):
    monkeypatch.setenv("FUMEHOOD_HOME", str(tmp_path / "state"))
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.chdir(make(tmp_path / "project", START))
    return tmp_path / "project"


def fumehood(*words, code=0):
    done = subprocess.run([*COMMAND, *words], input="", capture_output=True, text=True)
    assert done.returncode == code, done
    return done


def test_with_no_terminal_changes_are_kept_for_diff_and_apply(root):
    stderr = fumehood(*EXEC, *EDIT, code=3).stderr
    id = re.search(r"kept as (\w+)", stderr)[1]
    assert "withheld .env" in stderr and ".bashrc  RISKY" in stderr
    assert found(root) == described(START)
    assert id in fumehood("diff").stdout
    git(root, "apply", "--check", stdin=fumehood("diff", id).stdout.encode())

    report = json.loads(fumehood("apply", id, "--json").stdout)
    assert (report["applied"], report["left_out"]) == (["a", "b"], [".bashrc"])
    assert found(root) == described(EDITED)
    fumehood("apply", "--undo", report["undo_id"])
    assert found(root) == described(START)

    make(root, {"a": b"mine\n"})
    assert "'a' also changed on the host" in fumehood("apply", id, code=125).stderr
    fumehood("apply", id, ".bashrc")
    assert found(root) == described(START | {"a": b"mine\n", ".bashrc": b"new\n"})
    fumehood("apply", "--discard", id)
    assert fumehood("diff", id, code=125).stderr.count("\n") == 1


def test_a_move_is_one_change_both_ways(root):
    stderr = fumehood(*EXEC, "--apply", "--", "mv", "a", "moved").stderr
    [id] = re.findall(r"applied 1 change;.* --undo (\w+)", stderr)
    assert "took back 1 change " in fumehood("apply", "--undo", id).stderr
    assert found(root) == described(START)


def test_apply_and_patch_flags(root, tmp_path):
    done = fumehood(*EXEC, "--apply", "--patch", tmp_path / "p", "--json", *EDIT, code=3)
    report = json.loads(done.stdout)
    assert (report["exit_code"], report["applied"]) == (3, ["a", "b"])
    assert [change["risky"] for change in report["changes"]] == [True, False, False]
    assert found(root) == described(EDITED)
    git(make(tmp_path / "other", START), "apply", tmp_path / "p")
    assert found(tmp_path / "other") == described(EDITED | {".bashrc": b"new\n"})
    assert "need --workspace" in fumehood("exec", "--apply", "true", code=125).stderr


def test_a_command_that_was_cut_short_is_kept_and_not_applied(root):
    words = [*COMMAND, *EXEC, "--apply", "--", "sh", "-c", "touch half; echo ready; sleep 99"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(signal.SIGTERM)
        assert b"kept as" in process.communicate()[1]
    done = fumehood(*EXEC, "--apply", "--", "sh", "-c", "touch half; kill -9 $$", code=137)
    assert "kept as" in done.stderr
    assert found(root) == described(START)


def test_changes_are_kept_when_the_output_cannot_be_written():
    with open("/dev/full", "w") as full:
        words = [*COMMAND, *EXEC, "--", "sh", "-c", "touch work; echo done"]
        done = subprocess.run(words, input=b"", stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 125 and b"kept as" in done.stderr


def test_ignored_output_and_moves_are_listed_and_applied(root):
    make(root, {".gitignore": b"dist/\nout/\n*.csv\n", "data.csv": b"1\n", "notes.md": b"notes"})
    work = """mkdir dist out node_modules; mv a out/; mv notes.md AGENTS.md
        echo 2 | tee dist/app.js result.csv data.csv node_modules/i.js"""
    stderr = fumehood(*EXEC, "--apply", "--", "sh", "-ec", work).stderr
    assert "moved    a -> out/a  (ignored by git)\n" in stderr
    assert "moved    notes.md -> AGENTS.md  RISKY" in stderr
    assert "remade   node_modules/" in stderr
    now = {path: content for path, (_, content) in found(root).items() if path[0] != "."}
    written = dict.fromkeys(["dist/app.js", "result.csv", "data.csv"], b"2\n")
    assert now == written | {"out/a": b"old\n", "notes.md": b"notes"}
    fumehood("apply", re.search(r"kept as (\w+)", stderr)[1], "AGENTS.md")
    assert (root / "AGENTS.md").read_bytes() == b"notes" and not (root / "notes.md").exists()


def test_a_remade_folder_is_a_change_and_comes_out_when_named(root):
    work = ["--", "sh", "-c", "mkdir node_modules; touch node_modules/i.js"]
    stderr = fumehood(*EXEC, "--apply", *work).stderr
    assert "no files changed" not in stderr and "kept as" not in stderr
    assert found(root) == described(START)
    fumehood(*EXEC, "--apply", "--copy-out", "node_modules/", *work)
    assert found(root) == described(START | {"node_modules/i.js": b""})
    assert "no files changed" in fumehood(*EXEC, "true").stderr


def test_work_outlives_a_lifetime(root):
    work = ["--", "sh", "-c", "touch work; exec sleep 99"]
    stderr = fumehood(*EXEC, "--apply", "--lifetime=4", *work, code=124).stderr
    [id] = re.findall(r"kept as (\w+)", stderr)
    assert found(root) == described(START)
    fumehood("apply", id)
    assert found(root) == described(START | {"work": b""})


@pytest.mark.parametrize("end", ["", "del box", "raise SystemExit"])
def test_work_outlives_a_program_that_never_closes_its_sandbox(root, end):
    code = "import fumehood; box = fumehood.Sandbox(workspace='.', backend='native')"
    words = [sys.executable, "-c", f"{code}\nbox.exec('touch work')\n{end}"]
    stderr = subprocess.run(words, capture_output=True, text=True, check=True).stderr
    [id] = re.findall(r"kept as (\w+)", stderr)
    assert stderr.count("\n") == 1
    assert json.loads(fumehood("apply", id, "--json").stdout)["applied"] == ["work"]


def test_a_named_sandboxs_baseline_follows_apply_and_undo(root):
    def run(*words):
        return json.loads(fumehood(*EXEC, "--name=n", "--json", *words).stdout)

    try:
        first = run("--apply", "--", "sh", "-c", "echo new | tee a b")
        fumehood("apply", "--undo", first["undo_id"])
        assert found(root) == described(START)
        again = run("true")
        assert [change["path"] for change in again["changes"]] == ["a", "b"]
        fumehood("apply", again["changes_id"], "a")
        assert run("--apply", "true")["applied"] == ["b"]
        assert run("true")["changes"] == [] and found(root) == described(EDITED)
    finally:
        stop_daemon(os.environ["FUMEHOOD_HOME"])


def test_a_disk_with_too_little_room_is_left_as_it_was(root, tmp_path):
    (small := tmp_path / "small").mkdir()
    script = """mount -t tmpfs -o size=$0 small .; cd "$PWD"
        for name in a b c; do head -c 300k /dev/zero > $name; done
        "$@" sh -c 'for name in a b c; do yes | head -c 600k > $name; done' || true
        cat * | wc -c; ls -A"""
    within = ["unshare", "--mount", "--map-root-user"][: 2 if os.geteuid() == 0 else 3]
    for size, kibibytes, says in (("1500k", 900, "nothing was written"), ("8m", 1800, "applied")):
        words = [*within, "sh", "-ec", script, size, *COMMAND, *EXEC, "--apply", "--"]
        done = subprocess.run(words, cwd=small, input="", capture_output=True, text=True)
        assert done.stdout == f"{kibibytes << 10}\na\nb\nc\n", done
        assert says in done.stderr


LISTERS = {
    "s.py": "import mine, pathlib\nprint(*pathlib.Path(__file__).parent.rglob('*.txt'))",
    "s.js": "console.log(require.resolve('./d/a.txt').replace(/.*(?=.d.a)/, __dirname))",
    "s.sh": 'find "$(dirname "$0")" -name "*.txt"',
}


@pytest.mark.parametrize(
    ("script", "flags", "place"),
    [
        *((name, ["--workspace=."], "{}/tools") for name in LISTERS),
        ("s.py", ["--workspace=.", "--env=PYTHONHASHSEED=1"], "{}/tools"),
        ("s.py", ["--workspace=tools", "--workspace-mode=readonly"], "{}/tools"),
        ("s.py", ["--mount=.:/data"], "/data/tools"),
        ("s.py", ["--file=tools/d/a.txt", "--file=tools/mine.py"], "/workspace/tools"),
    ],
)
def test_a_script_runs_from_its_own_place(root, script, flags, place):
    make(root / "tools", {script: LISTERS[script].encode(), "d/a.txt": b"", "mine.py": b""})
    done = fumehood("run", "--backend=native", f"tools/{script}", *flags)
    assert done.stdout == f"{place.format(root)}/d/a.txt\n"


def test_a_shell_ends_with_the_review(root):
    dialogue = [(b"ready", b"echo new | tee a b; exit\n"), (b"[d]iscard: ", b"y\n")]
    shown = on_a_terminal(["shell", *EXEC[1:], "sh", "-c", "echo ready; exec sh"], dialogue)
    assert "withheld .env" in shown and found(root) == described(EDITED)


def test_what_is_applied_is_not_said_to_be_waiting(root):
    repository(root, {})
    done = fumehood(*EXEC, "--apply", "--", "sh", "-c", "touch z; git add z; git commit -m Inside")
    assert "--branch" in done.stderr and "changes kept" not in done.stderr


def test_commits_come_back_as_a_bundle(root):
    repository(root, {})
    done = fumehood(*EXEC, "--json", "--", "git", "commit", "--allow-empty", "-m", "Inside")
    git(root, "fetch", json.loads(done.stdout)["bundle"], "main:theirs")
    assert git(root, "log", "--format=%s", "theirs") == "Inside\nBegin\n"


@pytest.mark.parametrize(
    ("dialogue", "expected"),
    [
        ([(b"[d]iscard: ", b"y\n")], EDITED),
        ([(b"[d]iscard: ", b"\n")], START),
        (
            [(b"[d]iscard: ", b"c\n"), *((b"[y/N]: ", word) for word in (b"y\n", b"n\n", b"n\n"))],
            START | {".bashrc": b"new\n"},
        ),
    ],
    ids=["yes", "enter", "choose"],
)
def test_a_terminal_is_shown_the_diff_and_asked(root, dialogue, expected):
    shown = on_a_terminal([*EXEC, *EDIT], dialogue)
    assert "\x1b[31m-old\x1b[0m" in shown and "\x1b[32m+new\x1b[0m" in shown
    assert found(root) == described(expected)


def test_a_diff_cannot_drive_the_terminal():
    code = r"open('\x1b]0;x\x07', 'wb').write(b'evil\r\x1b[2Kfine \xe2\x80\xae \x9b\n')"
    shown = on_a_terminal([*EXEC, "--", "python3", "-c", code], [(b"[d]iscard: ", b"d\n")])
    assert r"+evil\r\x1b[2Kfine \u202e \udc9b" in shown
    assert re.sub(r"\x1b\[[0-9;]*m|\r\n", "", shown).isprintable()
    assert fumehood("diff").stdout == "No changes are kept.\n"


def test_the_example_reviews_a_fix():
    example = Path(__file__).parents[2] / "examples/review_a_fix.py"
    printed = subprocess.check_output([sys.executable, example], text=True)
    assert "tests before: failed\ntests after: passed\n" in printed
    assert "+    return sum(values) / len(values)" in printed
    assert "applied: stats.py\n" in printed and "the editor task was left out: True" in printed
