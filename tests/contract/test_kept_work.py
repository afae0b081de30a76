"""Work that was not applied is kept under an id, however a sandbox ends, unless it is closed."""

import pytest
from support import eventually
from workspaces import described, found, repository

from fumehood import AsyncSandbox, Pool, Sandbox, SandboxGone
from fumehood.workspace import store
from fumehood.workspace.apply import apply

native = pytest.mark.backends("native")


def kept(id):
    return {edit.path: edit.new.read() for edit in store.kept.load(id).edits}


@pytest.mark.timing
def test_work_and_commits_outlive_a_lifetime(rich_options, tmp_path, caplog):
    root = repository(tmp_path, {"a": b""})
    with Sandbox(workspace=root, lifetime=5, **rich_options) as box:
        result = box.exec("echo 1 > a; git commit -qam A; while :; do : > b; sleep 0.1; done")
        assert (result.limit, box.alive) == ("lifetime", False)
        assert kept(box.changes_id) == {"a": b"1\n", "b": b""}
        assert (store.kept.path(box.changes_id) / store.BUNDLE).exists()
        assert f"fumehood apply {box.changes_id}" in caplog.text
        with pytest.raises(SandboxGone, match=f"kept as {box.changes_id}"):
            box.exec("true")
        assert [change.path for change in box.apply()] == ["a", "b"]
        assert box.changes() == []
    assert found(root) == described({"a": b"1\n", "b": b""})


@pytest.mark.timing
@pytest.mark.slow("docker")
def test_work_outlives_an_idle_limit(options, tmp_path):
    with Sandbox(workspace=tmp_path, idle_timeout=2, **options) as box:
        box.exec("echo 1 > a")
        eventually(lambda: not box.alive)
    assert kept(box.changes_id) == {"a": b"1\n"}


@pytest.mark.parametrize("is_paused", [False, True])
def test_work_outlives_an_exception_but_not_a_close(backend, options, tmp_path, is_paused):
    before = store.kept.ids()
    with Sandbox(workspace=tmp_path, **options) as box:
        box.exec("echo 1 > a")
    assert box.changes_id is None and store.kept.ids() == before

    with pytest.raises(KeyError) as raised, Sandbox(workspace=tmp_path, **options) as box:
        box.exec("echo 1 | tee a b")
        box.apply("a")
        if is_paused and backend != "kubernetes":
            box.pause()
        raise KeyError
    assert f"kept as {box.changes_id}" in raised.value.__notes__[0]
    assert not box.alive and kept(box.changes_id) == {"b": b"1\n"}
    apply(store.kept.load(box.changes_id))
    assert found(tmp_path) == described({"a": b"1\n", "b": b"1\n"})


def test_work_outlives_a_memory_kill(options, tmp_path):
    hog = "open('a', 'w').write('1'); kept = [b'x' * (8 << 20) for _ in range(200)]"
    with Sandbox(workspace=tmp_path, memory="192m", **options) as box:
        assert box.run(hog).limit == "memory"
        assert [change.path for change in box.changes()] == ["a"]
        if not box.alive:
            assert kept(box.changes_id) == {"a": b"1"}


@native
async def test_an_async_block_keeps_its_work_too(options, tmp_path):
    with pytest.raises(KeyError):
        async with AsyncSandbox(workspace=tmp_path, **options) as box:
            await box.exec("touch a")
            raise KeyError
    assert kept(box.changes_id) == {"a": b""}


@native
def test_so_does_a_pools(options, tmp_path):
    with Pool(1, workspace=tmp_path, **options) as pool:
        with pytest.raises(KeyError), pool.sandbox() as box:
            box.exec("touch a")
            raise KeyError
        assert kept(box.changes_id) == {"a": b""}
