"""Moves, ignored files and remade folders: no apply loses contents that either side had."""

import errno
import json
import os
import random
import shutil

import pytest
from reviews import begin, changes, changes_between, finish
from workspaces import Link, Program, described, found, make, repository

from fumehood import ConfigError, FumehoodError, PolicyDenied
from fumehood.workspace import comparison, store
from fumehood.workspace.apply import apply, undo
from fumehood.workspace.patch import patch
from fumehood.workspace.target import Target

VENV = {"pyvenv.cfg": b"home", "bin/python": Link("/usr/bin/python3"), "lib/a.py": b"a"}


@pytest.fixture(autouse=True)
def own_state(monkeypatch, tmp_path):
    monkeypatch.setenv("FUMEHOOD_HOME", str(tmp_path / "state"))


def inside(folder, tree):
    return {f"{folder}/{path}": content for path, content in tree.items()}


def risks(edits):
    return {edit.path: edit.change.risky for edit in edits.edits}


def paths(edits):
    return [edit.path for edit in edits.edits]


FOLDERS = ["", "", "src/", "out/", "dist/a/", "node_modules/p/", ".vscode/", "private/", ".GIT/"]
FILES = ["a.txt", "b.csv", "c.py", "AGENTS.md", "conftest.py", "x.so", ".env", ".envrc", "big"]
RULES = [b"out/", b"dist/", b"*.csv", b"*.py", b"!c.py", b"node_modules", b"*", b"AGENTS.md"]


def scramble(chance, tree, steps):
    """Random writes, copies, moves and deletions. Returns the contents that were destroyed."""
    destroyed = set()
    for _ in range(steps):
        path, old = chance.choice(FOLDERS) + chance.choice(FILES), chance.choice([*tree, None])
        action = chance.choice(["write", "edit", "copy", "move", "move", "delete", "ignore"])
        kind = chance.choice([bytes, bytes, Program])
        fresh = kind(chance.randbytes(chance.choice([4, 4, 9, 200])))
        if action == "ignore":
            path, fresh = chance.choice(["", "src/"]) + ".gitignore", chance.choice(RULES)
        elif old and action == "edit":
            path = old
        elif old and action == "delete":
            destroyed.add(bytes(tree.pop(old)))
            continue
        elif old and action != "write":
            fresh = tree.pop(old) if action == "move" else tree[old]
        if path in tree:
            destroyed.add(bytes(tree[path]))
        tree[path] = fresh
    return destroyed


@pytest.mark.parametrize("seed", range(8))
def test_no_contents_are_lost_by_any_apply_or_its_undo(tmp_path, seed):
    chance = random.Random(seed)
    moves = held = 0
    for turn in range(30):
        before = {".gitignore": b"\n".join(chance.sample(RULES, 2))}
        scramble(chance, before, 8)
        host = make(tmp_path / f"{turn}/host", before)
        compared = begin(host, withhold=["private/"], max_file=chance.choice([100, "1m"]))
        withheld = {item.path for item in compared._baseline.withheld}
        given = {
            path: content
            for path, content in before.items()
            if withheld.isdisjoint((path, path.partition("/")[0]))
        }
        after = dict(given)
        scramble(chance, after, 6)
        edits = store.kept.load(
            store.kept.save(finish(compared, make(tmp_path / f"{turn}/copy", after)))
        )

        # Each difference is listed, by itself or by its remade folder.
        differing = {path for path, _ in described(given).items() ^ described(after).items()}
        lines = {path.partition("/")[0] if "node_modules" in path else path for path in differing}
        assert lines <= set(paths(edits)) <= lines | differing

        fit = [it.path for it in edits.edits if "never" not in (it.risk or "") and not it.unread]
        fit = [path for path in fit if path not in before.keys() - given.keys()]
        names = chance.choice([None, chance.sample(fit, chance.randint(0, len(fit)))])
        try:
            chosen = edits.chosen(names)
        except ConfigError as error:
            assert "name both" in str(error)
            chosen = edits.chosen(None)
        assert all(edit.path in (names or ()) for edit in chosen.edits if edit.risk)
        journal = apply(chosen)

        now = found(host)
        on_host = {bytes(content) for _, content in now.values()}
        for path in before.keys() - now.keys():
            if before[path] in after.values() and path not in (names or ()):
                assert before[path] in on_host, (seed, turn, path)
        kept = {edit.new.read() for edit in edits.edits if edit.new}
        for path in differing & after.keys():
            if "node_modules" not in path and path not in {e.path for e in edits.edits if e.unread}:
                assert after[path] in kept, (seed, turn, path)
        if journal:
            undo(journal)
        assert found(host) == described(before)
        moves += sum(bool(edit.moved) for edit in chosen.edits)
        held += sum(bool(edit.waits) for edit in edits.edits)
    assert moves and held


def test_a_move_into_an_ignored_folder_is_applied_and_shown_as_a_move(tmp_path):
    rules = {".gitignore": b"out/"}
    edits = changes(tmp_path, rules | {"a.txt": b"text"}, rules | {"out/a.txt": b"text"})
    source, end = (edit.change for edit in edits.edits)
    assert (source.kind, source.moved_to, source.risky) == ("deleted", "out/a.txt", False)
    assert (end.kind, end.moved_from, end.ignored, end.risky) == ("added", "a.txt", True, False)
    assert "rename from a.txt\nrename to out/a.txt\n" in "".join(patch(edits))
    assert paths(edits.chosen(["a.txt"])) == paths(edits.chosen(["out"])) == paths(edits)
    apply(edits.chosen(None))
    assert found(edits.root) == described(rules | {"out/a.txt": b"text"})


@pytest.mark.parametrize("end", ["AGENTS.md", "node_modules/p/notes.md", ".env", "out/x.so"])
def test_a_move_to_a_risky_place_is_applied_whole_or_not_at_all(tmp_path, end):
    rules = {".gitignore": b"out/"}
    before = rules | {"notes.md": b"notes", "gone": b"other"}
    edits = changes(tmp_path, before, rules | {end: b"notes"})
    assert paths(edits.chosen(None)) == ["gone"]
    with pytest.raises(ConfigError, match="name both"):
        edits.chosen(["notes.md"])
    apply(edits.chosen([end]))
    assert found(edits.root) == described(rules | {end: b"notes", "gone": b"other"})


@pytest.mark.parametrize("end", ["AGENTS.md", "plain.md"])
def test_a_name_that_is_used_again_waits_with_the_move_away_from_it(tmp_path, end):
    edits = changes(tmp_path, {"a": b"first", "b": b"second"}, {end: b"first", "a": b"second"})
    assert risks(edits) == dict.fromkeys(["a", "b", end], end == "AGENTS.md")


def test_a_file_that_moved_to_where_it_cannot_be_read_is_not_deleted(tmp_path):
    before = {"a": b"x" * 20, "gone": b"other"}
    edits = changes(tmp_path, before, {"b": b"x" * 20}, max_file=10)
    assert risks(edits) == {"a": True, "b": True, "gone": False}
    deep = changes(tmp_path / "deep", before, {"d/" * 130 + "a": b"x" * 20})
    assert not deep.chosen(None).edits


def test_a_record_that_names_no_moves_has_them_found(tmp_path):
    id = store.kept.save(changes(tmp_path, {"notes.md": b"notes"}, {"AGENTS.md": b"notes"}))
    manifest = json.loads((path := store.kept.path(id) / "changes.json").read_text())
    del manifest["origin"]
    fields = ("path", "old", "new", "risk", "unread")
    manifest["edits"] = [{name: edit[name] for name in fields} for edit in manifest["edits"]]
    path.write_text(json.dumps(manifest))
    assert risks(store.kept.load(id)) == {"AGENTS.md": True, "notes.md": True}


def test_what_is_risky_in_a_file_that_git_ignores(tmp_path):
    before = {".gitignore": b"i/", "i/old": b"1", "i/data.csv": b"2", "i/moves": b"3"}
    names = ["conftest.py", "a.cpython-312-x86_64-linux-gnu.so", "docker-compose.override.yml"]
    new = dict.fromkeys(names, b"new") | {"run": Program(b"new")}
    plain = {"i/data.csv": b"22", "i/moved": b"3", "i/app.js": b"new", "i/model.pt": b"new"}
    after = {".gitignore": b"i/"} | plain | inside("i", new) | inside("shown", new)
    assert {path for path, risky in risks(changes(tmp_path, before, after)).items() if risky} == {
        "i/old",
        *inside("i", new),
    }


def test_rules_that_the_code_adds_hide_nothing_and_make_nothing_look_safe(tmp_path):
    after = {"t/.gitignore": b"*", "t/conftest.py": b"", "t/data": b"", "conftest.py": b""}
    edits = changes(tmp_path, {}, after)
    assert [edit.path for edit in edits.edits if not edit.ignored] == ["conftest.py"]
    assert risks(edits) == {path: path == "t/conftest.py" for path in after}


def test_a_remade_folder_is_one_line_and_only_if_it_differs(tmp_path):
    same = inside("same", VENV) | {"a/node_modules/p/i.js": b"same"}
    before = same | {f"{it}/node_modules/p/i.js": b"old" for it in ("edited", "gone", "less")}
    before |= {"less/node_modules/q/i.js": b"old"}
    after = same | {"edited/node_modules/p/i.js": b"new", "less/node_modules/p/i.js": b"old"}
    after |= inside("any name", VENV) | {"s/__pycache__/a.pyc": b"", "f/__pycache__": b""}
    edits = changes(tmp_path, before, after)
    assert {edit.path: (edit.change.kind, edit.is_folded) for edit in edits.edits} == {
        "any name": ("added", True),
        "edited/node_modules": ("modified", True),
        "f/__pycache__": ("added", False),
        "gone/node_modules": ("deleted", True),
        "less/node_modules": ("modified", True),
        "s/__pycache__": ("added", True),
    }
    assert paths(edits.chosen(["", "edited"])) == ["f/__pycache__"]
    with pytest.raises(PolicyDenied, match="--copy-out"):
        apply(edits.chosen(["any name"]))

    named = ["any name", "gone/node_modules"]
    opened = changes_between(tmp_path / "host", tmp_path / "copy", named=named)
    assert paths(opened.chosen(["", "gone"])) == ["f/__pycache__"]
    apply(opened.chosen(named))
    assert found(tmp_path / "host/any name") == described(VENV)
    assert not (tmp_path / "host/gone").exists()


def test_no_planted_file_folds_work_away(tmp_path):
    root = repository(tmp_path / "host", {"src/app.py": b"1", "node_modules/ours/i.js": b"1"})
    marks = VENV | {"CACHEDIR.TAG": b"Signature: 8a477f597d28d172789f06886806bc55"}
    work = {"src/app.py": b"2", "dist/app.js": b"2", "node_modules/ours/i.js": b"2"}
    copy = shutil.copytree(root, tmp_path / "copy")
    make(copy, inside("src", marks) | inside("dist", marks) | work)
    assert set(paths(changes_between(root, copy).chosen(None))) > work.keys()


def test_an_edit_to_a_withheld_path_is_risky_and_shows_no_secret(tmp_path):
    before = {"a.key": b"hunter2", "private/a": b"hunter2"}
    edits = changes(tmp_path, before, {"a.key": b"new", "private/b": b"new"}, withhold=["private"])
    assert risks(edits) == {"a.key": True, "private/b": True}
    assert "hunter2" not in "".join(patch(edits))


def test_a_baseline_with_no_ignored_files_is_held_against_the_folder(tmp_path):
    tree = {".gitignore": b"out/", "out/same": b"1", "out/other": b"1"}
    compared = begin(host := make(tmp_path / "host", tree))
    del compared._baseline.files["out"]
    compared._baseline.lacks_ignored = True
    copy = make(shutil.copytree(host, tmp_path / "copy"), {"out/other": b"2", "out/new": b"2"})
    assert risks(finish(compared, copy)) == {"out/new": False, "out/other": True}


def test_a_review_leaves_the_hosts_reserve_and_saves_what_fits(tmp_path, monkeypatch):
    before = {"same": b"x" * 50, "moves": b"y" * 2000}
    after = {"same": b"x" * 50, "moved": b"y" * 2000, "small": b"z" * 900}
    assert not any(risks(changes(tmp_path / "roomy", before, after)).values())
    usage = shutil.disk_usage(tmp_path)._replace(total=1 << 40, free=8000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert risks(changes(tmp_path, before, after)) == {"moved": True, "moves": True, "small": False}


def test_what_filled_the_disk_does_not_crowd_out_an_edit(tmp_path):
    compared = begin(make(tmp_path / "host", {"src/app.py": b"old"}), disk="16m")
    copy = make(tmp_path / "copy", {"src/app.py": b"new", "a": b"", "b": b"", "c": b""})
    for name in "abc":
        os.truncate(copy / name, 8 << 20)
    edits = finish(compared, copy)
    assert sorted(risks(edits).values()) == [False, False, True, True]
    assert "src/app.py" in paths(edits.chosen(None))


def test_the_search_for_a_move_into_a_remade_folder_is_bounded(tmp_path, monkeypatch):
    host = make(tmp_path / "host", {"a": b"ours", "gone": b"other"})
    copy = make(tmp_path / "copy", {f"node_modules/{it}": b"same" for it in range(20)})
    assert paths(changes_between(host, copy).chosen(None)) == ["a", "gone"]
    monkeypatch.setattr(comparison, "MAX_NEW", 5)
    edits = finish(compared := begin(host), copy)
    assert len(compared.wanted) <= 5
    assert risks(edits) == {"a": True, "gone": False, "node_modules": True}


def test_a_roll_back_that_fails_lists_the_files_and_the_way_on(tmp_path, monkeypatch):
    before, after = dict.fromkeys("abcd", b"old"), dict.fromkeys("abcd", b"new")
    edits, write, room = changes(tmp_path, before, after), Target.write, iter(range(2))

    def filling(*arguments, **keywords):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(*arguments, **keywords)

    with monkeypatch.context() as patched:
        patched.setattr(Target, "write", filling)
        with pytest.raises(FumehoodError, match=r"No space.*'a', 'b' could not be put") as raised:
            apply(edits)
    undo(str(raised.value).rpartition("fumehood apply --undo ")[2])
    assert found(edits.root) == described(before)
