"""The store's own promises, with no sandbox."""

import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from fumehood import ConfigError, FumehoodError
from fumehood.store import Record, Store, StoreBusy, check_name, find_record, list_records, records


def record(name, **changes):
    plain = Record(
        id=f"id-{name}",
        owner="",
        name=name,
        state="running",
        reason=None,
        created=1.0,
        started=None,
        backend="native",
        storage=f"storage-{name}",
        labels={},
        extra={},
        options_json="{}",
    )
    return replace(plain, **changes)


@pytest.fixture
async def store(tmp_path):
    store = Store(tmp_path / "a store?")
    await store.open()
    yield store
    await store.close()


def names(*arguments, **keywords):
    return [found.name for found in list_records(*arguments, **keywords)]


@pytest.mark.parametrize("name", ["", ".", "..", "-a", "a/b", "a b", "a\n", "é", "a" * 64, 1, None])
def test_a_bad_name_is_refused(name):
    with pytest.raises(ConfigError, match="cannot have the name"):
        check_name(name)


async def test_a_listing_is_by_owner_labels_and_state(store):
    await store.commit(
        add=[
            record("z", labels={"team": "a", "job": "1"}),
            record("b", labels={"team": "b"}, state="paused"),
            record("c", owner="other", labels={"team": "a"}),
        ]
    )
    assert names(store.folder) == ["z", "b"]
    assert names(store.folder, None, {"team": "a"}) == ["z", "c"]
    assert names(store.folder, labels={"job": None}) == ["z"]
    assert names(store.folder, state="paused") == ["b"]
    assert find_record(store.folder, "", "c") is None
    assert find_record(store.folder, "other", "c").labels == {"team": "a"}


async def test_nothing_runs_in_a_store_that_no_one_holds(store):
    await store.commit(add=[record("a")])
    assert names(store.folder, state="running") == ["a"]
    await store.close()
    assert names(store.folder, state="stopped") == ["a"]


def test_a_listing_makes_no_store(tmp_path):
    assert names(tmp_path / "none") == []
    assert list(tmp_path.iterdir()) == []


async def test_one_process_at_a_time_holds_a_store(store):
    with pytest.raises(StoreBusy):
        await Store(store.folder).open()
    await store.commit(add=[record("a")])


async def test_a_commit_is_all_or_nothing(store):
    with pytest.raises(FumehoodError):
        await store.commit(add=[record("a"), record("b", id="id-a")])
    assert names(store.folder) == []


def make_newer(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA user_version = 2")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (make_newer, "version 2.*upgrade"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_bytes(b"some text\n" * 1000), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:4096] + b"\xff" * 65536), "damaged"),
    ],
    ids=["newer", "empty", "other", "cut", "overwritten"],
)
async def test_a_newer_or_damaged_store_is_refused_and_left_alone(store, spoil, words):
    await store.commit(add=[record("a")])
    await store.close()
    path = store.folder / "sandboxes.sqlite"
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(FumehoodError, match=words):
        await Store(store.folder).open()
    with pytest.raises(FumehoodError, match=words):
        list_records(store.folder)
    assert path.read_bytes() == before


async def test_a_log_is_bounded_and_survives_a_torn_entry(store):
    for number in range(400):
        records.append(store.folder, "id", "web", f"{number} " + "x" * 10_000)
    with open(store.folder / "logs/id.jsonl", "ab") as file:
        file.write(b'\n{"time": 1, "sou')
    records.append(store.folder, "id", "web", "last")
    entries = records.read_log(store.folder, "id")
    assert [entry.text[:4] for entry in entries[-2:]] == ["399 ", "last"]
    size = sum(path.stat().st_size for path in (store.folder / "logs").iterdir())
    assert records.FILE_SIZE <= size < 2.1 * records.FILE_SIZE
