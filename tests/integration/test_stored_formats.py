"""What an earlier version stored must open. Never make these archives again: add another."""

import os
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
from attached import stop_daemon
from docker_engine import docker
from managers import output, said

import fumehood
from fumehood.backends.docker.endpoint import find_endpoint
from fumehood.home import state_folder
from fumehood.manager import Manager
from fumehood.store import default_folder, find_record, list_records

DATA = Path(__file__).parent / "data"
FILES = "cat notes.txt link ~/.profile; ./bin/hello"


@pytest.fixture(autouse=True)
def first_state(tmp_path, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_HOME", str(tmp_path))
    with tarfile.open(DATA / "state-v1.tar.gz") as archive:
        archive.extraction_filter = getattr(tarfile, "fully_trusted_filter", None)
        archive.extractall(state_folder())
    yield
    stop_daemon(tmp_path)


@pytest.mark.backends("native")
async def test_the_first_format_still_opens():
    record, *others = list_records(default_folder())
    assert (record.name, record.state, record.labels) == ("first", "stopped", {"made-by": "v1"})
    assert [other.name for other in others] == ["reviewed", "copy", "contained"]
    (doomed,) = state_folder().glob("native-storage-v1/*/files/workspace/x")

    manager = Manager(default_folder())
    await manager.start()
    try:
        await manager.recover(None)
        assert not doomed.exists()
        new = await manager.open("new", said(backend="native"))
        give_files_to_this_machines_user(record, new.record)
        member = await manager.open("first", said(memory="256m", allow="api.example.com"))
        assert member.record.extra == {"template": "base"}
        assert await output(member, FILES) == "second\nsecond\nhome\nhello"
        assert await output(member, "echo $COLOUR $API_KEY; cat /tmp/served") == "red\nup"
        assert len(member.warnings) == 2
        assert "set up\n" in [entry.text for entry in member.logs()]
        await member.restore("before")
        assert await output(member, FILES) == "first\nfirst\nhome\nhello"
    finally:
        await manager.shutdown()


@pytest.mark.backends("native")
def test_the_first_baseline_still_gives_the_changes():
    fumehood.Sandbox.open("new", backend="native").close()
    give_files_to_this_machines_user(stored("reviewed"), stored("new"))
    with pytest.warns(fumehood.ProtectionWarning) as lacks:
        box = fumehood.Sandbox.open("reviewed", idle_timeout="1h")
    with box:
        assert len(lacks) == 2  # Its hooks, and the secret of its tokens.
        assert "-old\n+new\n" in box.diff()


@pytest.mark.slow
@pytest.mark.backends("docker")
def test_the_first_volumes_are_still_found():
    moved = "UPDATE sandboxes SET options_json = replace(options_json, ?, ?)"
    with closing(sqlite3.connect(default_folder() / "sandboxes.sqlite")) as store, store:
        store.execute(moved, ("unix:///example/docker.sock", find_endpoint().url))
    volumes = [f"fumehood-{stored('contained').storage}-{part}" for part in ("workspace", "home")]
    with pytest.raises(fumehood.BackendUnavailable, match="the engine that was at unix:///example"):
        fumehood.Sandbox.open("contained")
    try:
        for volume in volumes:
            docker("volume", "create", volume)
        with fumehood.Sandbox.open("contained") as box:
            box.destroy()
        assert not set(volumes) & set(docker("volume", "ls", "-q").split())
    finally:
        docker("volume", "rm", "-f", *volumes)


def stored(name):
    return find_record(default_folder(), "", name)


def give_files_to_this_machines_user(record, new):
    """Which user a sandbox is on the host depends on who runs the tests."""
    storage = state_folder() / "native-storage-v1"
    model = (storage / new.storage / "files/workspace").stat()
    files = storage / record.storage / "files"
    for path in (files, *files.rglob("*")):
        os.lchown(path, model.st_uid, model.st_gid)
