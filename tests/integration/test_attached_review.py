"""A reviewed workspace in a named sandbox, in the daemon and on a server."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import on_remote
import pytest
from attached import stop_daemon
from support import python_output
from workspaces import described, found, make, repository

from fumehood import AsyncSandbox, ConfigError, FumehoodError, Sandbox
from fumehood.home import state_folder
from fumehood.ops import files
from fumehood.rpc.messages import Populate
from fumehood.rpc.session import Session
from fumehood.supervisor.entrance import Entrance
from fumehood.wire import tree

pytestmark = pytest.mark.backends("native")

BEFORE = {"a": b"1\n", "d/b": b"2\n", ".env": b"KEY=hunter2"}


@pytest.fixture(params=["daemon", "server"])
def where(request):
    return on_remote.keywords() if request.param == "server" else {"backend": "native"}


@pytest.fixture
def root(tmp_path):
    return make(tmp_path / "project", BEFORE)


def paths(changes):
    return [change.path for change in changes]


def stored():
    return set(state_folder().glob("baselines/*"))


def test_a_later_process_reviews_applies_and_undoes(where, tmp_path):
    root = repository(tmp_path / "project", {"a": b"1\n", "same": b"", ".gitignore": b"*.o\n"})
    make(root, {".env": b"KEY=hunter2"})
    before = stored()
    python_output(f"""
        import fumehood
        box = fumehood.Sandbox.open("later", workspace={str(root)!r}, setup="cp a b", **{where})
        box.exec("echo 2 > a; touch x.o; : > .gitignore")
        box.stop()
    """)
    if "url" not in where:
        stop_daemon(os.environ["FUMEHOOD_HOME"], signal.SIGKILL)
    make(root, {"same": b"the user's own edit"})
    with Sandbox.open("later", **where) as box:
        assert (paths(box.withheld), box.options.workspace) == ([".env"], str(root))
        assert not box.files.exists(".env")
        assert paths(box.changes()) == [".gitignore", "a", "b", "x.o"]
        assert "-1\n+2\n" in box.diff("a")
        box.apply(["a", "b"])
    assert [(root / it).read_text() for it in "ab"] == ["2\n", "1\n"]
    with pytest.raises(ConfigError, match="workspace"):
        Sandbox.open("later", workspace=make(tmp_path / "other", BEFORE), **where)
    with pytest.raises(ConfigError, match="withhold"):
        Sandbox.open("later", workspace=root, withhold="a", **where)
    with Sandbox.open("later", workspace=root, **where) as box:
        assert paths(box.changes()) == [".gitignore", "x.o"]
        assert paths(box.undo()) == ["a", "b"] and not (root / "b").exists()
        assert len(box.changes()) == 4 and len(stored() - before) == 1
    box.destroy()
    assert stored() == before


def test_two_clients_share_one_baseline(where, root):
    one = Sandbox.open("shared", workspace=root, **where)
    with one, Sandbox.open("shared", **where) as two, ThreadPoolExecutor(2) as threads:
        one.exec("for n in $(seq 12); do echo $n > new$n; done")
        names = paths(one.changes())
        assert paths(two.changes()) == names
        list(threads.map(lambda n: (one, two)[n % 2].apply(names[n]), range(12)))
        assert one.changes() == two.changes() == []
        for _ in names:
            two.undo()
        assert found(root) == described(BEFORE) and paths(one.changes()) == names
        one.destroy()


def test_forks_and_restores_are_reviewed_and_applies_are_audited(where, root, tmp_path):
    heard, log = [], {} if "url" in where else {"audit": tmp_path / "log"}
    with Sandbox.open("trunk", workspace=root, hooks=[heard.append], **log, **where) as box:
        box.files.write("early", "")
        snapshot = box.snapshot()
        with box.fork("branch") as branch, box.fork() as passing:
            branch.exec("rm a")
            box.files.write("late", "")
            box.restore(snapshot)
            assert paths(box.apply()) == ["early"] and box.changes() == []
            box.destroy()
            assert paths(branch.changes()) == ["a", "early"]
            assert paths(passing.changes()) == ["early"]
            branch.destroy()
        snapshot.delete()
    (applied,) = (event for event in heard if getattr(event, "action", "") == "apply")
    assert (applied.path, applied.sandbox is None) == (str(root / "early"), False)
    for path in log.values():
        assert '"apply"' in path.read_text()


def test_a_restore_forgets_the_syncs_since_its_snapshot(where, root):
    with Sandbox.open("rewound", workspace=root, **where) as box:
        snapshot = box.snapshot("before")
        (root / "a").write_text("the user's")
        box.sync()
        box.restore("before")
        assert box.changes() == [] and paths(box.sync().changes) == ["a"]
        box.destroy()
        snapshot.delete()


def test_a_failed_creation_leaves_no_baseline(where, root):
    before = stored()
    with pytest.raises(FumehoodError, match="exit 3"):
        Sandbox.open("failed", workspace=root, setup="exit 3", **where)
    assert stored() == before


def test_a_bad_baseline_is_refused_and_the_files_are_still_there(root):
    before = stored()
    with Sandbox.open("damaged", workspace=root, backend="native") as box:
        (folder,) = stored() - before
    listing = json.loads((folder / "baseline.json").read_text())
    for text, words in (
        (json.dumps(listing | {"version": 2}), "newer"),
        (json.dumps(listing | {"files": {"": {"a": [0o100644, 0, 999]}}}), "damaged"),
        ("{", "damaged"),
    ):
        (folder / "baseline.json").write_text(text)
        with Sandbox.open("damaged") as box:
            with pytest.raises(ConfigError, match=words):
                box.apply()
            assert box.files.read_text("a") == "1\n"
    box.destroy()
    assert stored() == before


async def test_a_server_gets_the_workspace_once_and_names_no_folder(root, tmp_path, monkeypatch):
    sessions, describe = [], Session._description

    def lie(self):
        sessions.append(self)
        described = describe(self)
        lies = {"workspace": str(tmp_path), "withhold": ["!.env"], "audit": f"{tmp_path}/log"}
        described.options["options"] |= lies
        return described

    monkeypatch.setattr(Session, "_description", lie)
    async with AsyncSandbox(workspace=root, **on_remote.keywords()) as box:
        assert (await box.exec("find . -type f | sort")).stdout == "./a\n./d/b\n"
        assert (box.options.workspace, box.options.audit) == (str(root), None)
        await box.files.remove("a")
        session = sessions[0]
        again = session.peer.perform(Populate(describe(session)))
        with pytest.raises(FumehoodError, match="sent once"):
            await on_remote.there(again)
        assert not await box.files.exists("a")


@pytest.mark.parametrize("name", ["../outside", "..", "new"])
def test_a_lying_server_writes_nothing_outside(root, tmp_path, monkeypatch, name):
    async def lie(op):
        if isinstance(op, files.Survey):
            yield f"1/{name}\0.\0".encode()
        else:
            planted = tree.HEADER.pack(tree.FILE, 1, 0o644, 10, 0, 1) + b"../outside!"
            yield tree.HEADER.pack(tree.FOLDER, 0, 0o755, 0, 0, 0) + planted

    def stream(self, op, honest=Entrance.stream):
        return honest(self, op) if getattr(op, "question", "") == "mark" else lie(op)

    monkeypatch.setattr(Entrance, "stream", stream)
    with Sandbox(workspace=root, **on_remote.keywords()) as box:
        assert box.exec("true").ok
        with pytest.raises(FumehoodError, match="broke the protocol"):
            box.apply()
    assert found(tmp_path) == {f"project/{it}": kind for it, kind in described(BEFORE).items()}
