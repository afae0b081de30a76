"""Takes a snapshot of a sandbox through its guest, and fills a new sandbox from one."""

import asyncio
import errno
import json
import time
import warnings
from collections.abc import Awaitable, Callable, Iterator
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fumehood.backends.base import WORKSPACE, CaptureUnfit
from fumehood.errors import ConfigError, FumehoodError, SandboxGone
from fumehood.options import Options
from fumehood.snapshots import Snapshot, SnapshotStore
from fumehood.snapshots.database import Database, Row, origin_of
from fumehood.snapshots.draft import Draft, TooLarge
from fumehood.snapshots.store import GROUP, Session, capture_name, checked_name
from fumehood.supervisor.guest_connection import GuestConnection, guest_error
from fumehood.tasks import discard
from fumehood.wire import listing
from fumehood.wire.channels import Channel, ChannelClosed
from fumehood.wire.frames import ProtocolError
from fumehood.wire.tree import MAX_DEPTH

if TYPE_CHECKING:
    from fumehood.supervisor.core import Supervisor

# A guest gets this long, and as long again for each GiB of `disk`.
_SECONDS = 300.0
_MOST_PAGES = 256  # To a group, however small they are.
# A capture suits only a sandbox that is the same in its image, and in these.
_ROOT = ("runtime", "readonly_root", "user", "agent_user", "isolation")
_MACHINE = ("memory", "cpus", "pids", "disk", "stored", "kernel", "accelerator", "docker")
_INSIDE = ("profile", "syscalls", "capabilities", "preload", "sudo")
_IMAGE = ("image", "image_sha256", "packages")
_SAME_FOR = {"root": _ROOT, "memory": (*_ROOT, *_MACHINE, *_INSIDE)}
ROOT_CHANGES = "changes to the root file system"
_BEYOND_FILES = {"root": ROOT_CHANGES, "memory": "memory and processes"}


async def take(
    supervisor: "Supervisor", *, name: str | None = None, source: str | None = None
) -> Snapshot:
    name, guest = checked_name(name), supervisor.guest
    store = SnapshotStore.of(supervisor.options)
    try:
        async with guest.standstill(), store.session() as session:
            snapshot = await _take(supervisor, session, name, source)
            supervisor.base_snapshot = snapshot.id
            return snapshot
    except ProtocolError as error:
        raise supervisor.files.broken(error) from None
    except TooLarge as error:
        raise ConfigError(
            f"cannot take a snapshot: {error}, which is `disk`; remove some"
        ) from None
    finally:
        await store.tidy()


async def start_from_snapshot(
    options: Options, start: Callable[[Options, "Fill"], Awaitable["Supervisor"]]
) -> "Supervisor":
    """`start` makes the sandbox, and awaits its second argument before anything runs there.

    A reviewed workspace takes the place of the snapshot's /workspace, which is left empty for it.
    """
    if options.reads_workspace:
        options = replace(options, replaces_workspace=True)
    async with SnapshotStore.of(options).session() as session:
        snapshot = await session.run(session.database.use, str(options.snapshot))
        if snapshot["size"] > options.disk and not options.replaces_workspace:
            raise _no_room(snapshot)
        name = capture_name(snapshot["id"])
        if _has_same_image(snapshot, options):
            options = replace(options, image_holder=name)
        if not (why := _why_capture_is_unfit(snapshot, options)):
            options = replace(options, backend=snapshot["backend"], capture=name)

        def lost() -> str:
            has_root = (origin_of(snapshot) or {}).get("readonly_root") is False
            if has_root and not options.capture and snapshot["beyond_files"] == "memory":
                return f"memory, processes and {ROOT_CHANGES}"
            return _BEYOND_FILES[snapshot["beyond_files"]]

        async def fill(supervisor: "Supervisor") -> None:
            left_out, beyond = [], snapshot["beyond_files"]
            unfit = supervisor.guest.boundary.memory_left_out
            if unfit or not (options.capture and beyond == "memory"):
                pages = _with_data(session.database, snapshot, not options.replaces_workspace)
                left_out = await _fill(supervisor, session, snapshot, pages)
                if unfit or (beyond and not options.capture):
                    left_out.append(f"the snapshot's {lost()} were left out; {unfit or why}")
            elif options.replaces_workspace:
                await _fill(supervisor, session, snapshot, iter(_empty_workspace()))
            if unsaved := (origin_of(snapshot) or {}).get("memory_left_out"):
                left_out.append(f"the snapshot's memory and processes were left out; {unsaved}")
            supervisor.base_snapshot, supervisor.left_out = snapshot["id"], tuple(left_out)
            for line in left_out:
                warnings.warn(line, stacklevel=1)

        try:
            return await start(options, fill)
        except CaptureUnfit as error:  # As after an upgrade of QEMU. The files must not be lost.
            options, why = replace(options, capture=None), str(error)
        return await start(options, fill)


Fill = Callable[["Supervisor"], Awaitable[None]]


async def _take(
    supervisor: "Supervisor", session: Session, name: str | None, source: str | None
) -> Snapshot:
    guest, options, database = supervisor.guest, supervisor.options, session.database

    def begin() -> tuple[Draft, Iterator[bytes]]:
        last = supervisor.base_snapshot
        base = database.hold(last) if last else None
        if not base and options.storage and (last := database.latest_of(options.storage)):
            base = database.hold(last)
        draft = Draft(
            database,
            name=name,
            source=source,
            storage=options.storage,
            backend=supervisor.protections.backend,
            origin={key: getattr(options, key) for key in (*_SAME_FOR["memory"], "engine", "owner")}
            | {key: getattr(supervisor.asked, key) for key in _IMAGE},
            max_size=options.disk,
            max_listing=options.disk,
            expiry=options.snapshot_expiry,
            base=base,
        )
        return draft, database.pages(base) if base else iter(())

    draft, previous = await session.run(begin)
    with guest.channel("snapshots.send", mounts=_mounts(options), paused=guest.paused) as channel:
        telling = asyncio.create_task(_tell_previous(channel, session, previous))
        try:
            async with asyncio.timeout(seconds := _SECONDS * (1 + (options.disk >> 30))):
                await _receive(guest, channel, session, draft)
        except TimeoutError:
            raise FumehoodError(
                f"the sandbox did not send its files in {seconds:g} s; remove huge sparse files"
            ) from None
        except SandboxGone:
            if telling.done():
                telling.result()
            raise
        finally:
            discard(telling)
        # All still stands. In a copy of the memory, the end of this stream lets it go on.
        capture = await guest.boundary.capture(capture_name(draft.id))
    unsaved = guest.boundary.memory_left_out
    beyond = None if capture is None else "memory" if capture.memory else "root"
    captured, size = bool(capture or options.image or unsaved), capture.size if capture else 0
    return await session.run(
        draft.finish, beyond, captured=captured, beyond_size=size, memory_left_out=unsaved
    )


async def _tell_previous(channel: Channel, session: Session, pages: Iterator[bytes]) -> None:
    try:
        async with aclosing(session.stream(pages)) as groups:
            async for group in groups:
                for page in group:
                    await channel.send(page)
        channel.end()
    except ChannelClosed:
        pass
    except FumehoodError:
        channel.close()  # Told only a part, the guest could take a file for shorter than it is.
        raise


async def _receive(
    guest: GuestConnection, channel: Channel, session: Session, draft: Draft
) -> None:
    """One group is stored while the next arrives."""
    storing = session.run(draft.add, [])
    try:
        ended = False
        while not ended:
            group: list[bytes] = []
            size = 0
            while size < GROUP and len(group) < _MOST_PAGES and not ended:
                if not (received := await channel.receive()):
                    raise _refusal(guest, channel.reply)
                group.append(page := received[1])
                size, ended = size + len(page), not page
            await storing
            storing = session.run(draft.add, group)
        await storing
    finally:
        discard(storing)


def _refusal(guest: GuestConnection, reply: dict[str, Any] | None) -> Exception:
    if reply is None:
        return guest.gone()
    if "error" not in reply:
        return ProtocolError("the listing was cut short")
    if reply["error"] == "EBUSY":
        return FumehoodError("cannot take a snapshot: a process would not stop; end it first")
    cause = f"Nested more than {MAX_DEPTH} deep" if reply["error"] == "ENAMETOOLONG" else None
    return FumehoodError(f"cannot take a snapshot: {_fault(reply, cause)}; mend or remove it")


def _fault(reply: dict[str, Any], cause: str | None = None) -> str:
    cause = cause or getattr(guest_error(reply), "strerror", "Refused")
    return f"{str(reply.get('path', ''))[:200]!r}: {cause}"


async def _fill(
    supervisor: "Supervisor", session: Session, snapshot: Row, pages: Iterator[bytes]
) -> list[str]:
    """Return a line for what could not be filled."""
    guest = supervisor.guest
    room = await guest.boundary.room(supervisor.options.disk, supervisor.options.disk)
    with guest.channel("snapshots.fill", mounts=_mounts(supervisor.options), room=room) as channel:
        with suppress(ChannelClosed):
            async with aclosing(session.stream(pages)) as groups:
                async for group in groups:
                    for page in group:
                        with guest.patience():
                            await channel.send(page)
        channel.end()
        try:
            reply = await guest.reply(channel, seconds=_SECONDS)
        except OSError as error:
            if error.errno == errno.ENOSPC:
                if (disk := guest.boundary.disk) and disk.host_is_fuller:
                    raise FumehoodError(
                        "the snapshot would leave the host's disk nearly full; make room there"
                    ) from None
                raise _no_room(snapshot) from None
            raise FumehoodError(
                f"cannot start from the snapshot: {_fault(channel.reply or {})};"
                " use the back end and options that took it"
            ) from None
    if reply.get("packages"):
        await supervisor.network.installing.prepare(pip=False)
    if not (covered := reply.get("covered")):
        return []
    return [f"mounts cover some of the snapshot's files, which were left out: {covered!r:.300}"]


def _with_data(database: Database, snapshot: Row, has_workspace: bool) -> Iterator[bytes]:
    pages = listing.Pages()
    for page in database.pages(snapshot):
        for record in listing.records(page):
            kind, depth, _, length, offset, name, digest = record
            if not has_workspace and (kind, depth, name) == (listing.FOLDER, 0, listing.ROOTS[1]):
                yield from (*pages.take(everything=True), *_empty_workspace())
                return
            if kind == listing.DIGEST:
                data, _ = database.chunk(snapshot, digest)
                record = (listing.DATA, 0, 0, length, offset, b"", data)
            pages.add(*record)
            yield from pages.take()
    yield from pages.take(everything=True)


def _empty_workspace() -> list[bytes]:
    pages = listing.Pages()
    pages.add(listing.FOLDER, 0, 0o755, time.time_ns(), 0, listing.ROOTS[1], WORKSPACE.encode())
    return pages.take(everything=True)


def _has_same_image(snapshot: Row, options: Options) -> bool:
    """By what was asked for, since a name may since have come to stand for another image."""
    if not (origin := origin_of(snapshot)):
        return False
    if "packages" not in origin:  # Version 1 has only the name of the image that they were put in.
        if options.packages and str(origin["image"]).startswith("fumehood-packages:"):
            return True
    elif options.image_sha256 not in (None, origin["image_sha256"]):
        return False
    # On docker, these become part of the image.
    is_built_on = (sorted(origin.get("packages", ())), origin["agent_user"])
    if snapshot["backend"] == "docker" and is_built_on != (
        sorted(options.packages),
        options.agent_user,
    ):
        return False
    return bool(origin["image"] == options.image)


def _why_capture_is_unfit(snapshot: Row, options: Options) -> str | None:
    origin, beyond = origin_of(snapshot), snapshot["beyond_files"]
    if not (origin and beyond) or options.backend not in ("auto", snapshot["backend"]):
        return f"they need the {snapshot['backend']} back end that took it"
    if options.engine and origin["engine"] and options.engine != origin["engine"]:
        return "they need the engine that took it"
    if not _has_same_image(snapshot, options):
        return "they need the `image` and `packages` that it was taken with"
    origin.setdefault("sudo", False)  # Version 1 has no word of it.
    # That back end keeps the root apart from the memory, and says itself when the memory is unfit.
    same = _SAME_FOR["root" if snapshot["backend"] == "gvisor" else beyond]
    keys = [it for it in same if json.dumps(getattr(options, it)) != json.dumps(origin[it])]
    if origin["sudo"]:  # Which makes the root writable.
        keys = ["sudo" if it == "readonly_root" else it for it in keys]
    wanted = ", ".join(f"{it}={origin[it]!r}" for it in dict.fromkeys(keys))
    return f"they need {wanted}, as when it was taken" if keys else None


def _mounts(options: Options) -> list[str]:
    return [bind.target for bind in options.binds]


def _no_room(snapshot: Row) -> ConfigError:
    return ConfigError(
        f"the snapshot's {snapshot['files']} files, with {(snapshot['size'] >> 20) + 1}m of data,"
        " do not fit in the sandbox; raise `disk`"
    )
