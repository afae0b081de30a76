"""The steps of a sandbox's life beyond start and close: names, stops, snapshots and forks."""

import asyncio
import warnings
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fumehood import snapshots
from fumehood.client import endpoints, stored
from fumehood.client.functions import offers
from fumehood.client.handle import Handle
from fumehood.client.process import check_loop
from fumehood.errors import ConfigError, FumehoodError
from fumehood.ops.sandbox import TakeSnapshot
from fumehood.options import Options, parse_option
from fumehood.rpc import messages
from fumehood.rpc.proxy import Proxy
from fumehood.store import LogEntry, check_name
from fumehood.supervisor.core import Supervisor

if TYPE_CHECKING:
    from fumehood.supervisor.review import BaseReview
    from fumehood.workspace.baseline import Baseline


async def attach(options: Options, name: str | None, **how: Any) -> Proxy:
    return await Proxy.open(
        endpoints.find(options), options, name, offers(options.functions), **how
    )


async def open_named(name: str, options: Options, **how: Any) -> Handle:
    """`how` is as `Proxy.open` takes it: `start=False` attaches to a sandbox as it is."""
    handle = Handle(options)
    handle.adopt(await attach(options, check_name(name), **how))
    return handle


async def end(sandbox: Handle, step: str) -> None:
    """Stop or destroy a named sandbox, even through a handle that has been closed."""
    proxy = _named(sandbox, step)
    if proxy.state != "gone":
        await _end(proxy, messages.Stop() if step == "stop" else messages.Destroy())
    if step == "destroy":
        await asyncio.to_thread(proxy.forget_baseline)


async def _end(proxy: Proxy, op: messages.Stop | messages.Destroy) -> None:
    try:
        if not proxy.closed:
            check_loop(proxy.guest.loop)
            await proxy.perform(op)
            return
        brief = await type(proxy).open(
            proxy.endpoint,
            Options(backend=proxy.mine.backend),
            proxy.name,
            start=False,
            id=proxy.id,
        )
    except FumehoodError as error:
        if not messages.is_missing(error):
            raise
        proxy.status = replace(proxy.status, state="gone")
        return
    try:
        await brief.perform(op)
        proxy.status = brief.status
    finally:
        await brief.close()


async def logs(sandbox: Handle) -> "list[LogEntry]":
    proxy = _named(sandbox, "logs")
    sandbox.live()
    return await proxy.perform(messages.Logs())


async def snapshot(sandbox: Handle, name: str | None) -> stored.Snapshot:
    if name is not None and not isinstance(name, str):
        raise ConfigError(f"a snapshot's name must be text, not {type(name).__name__}")
    taken = snapshots.snapshot_of(await sandbox.way().perform(TakeSnapshot(name)))
    return stored.Snapshot(**vars(taken), _store=stored.snapshots_of(sandbox.options))


async def fork(sandbox: Handle, name: str | None) -> Handle:
    """It gets a baseline of its own, so that it can be reviewed and applied by itself."""
    review = sandbox.live().review
    baseline = await review.copy_of_baseline() if review else None
    forked = await _fork(sandbox, name)
    try:
        if baseline:
            await _review_against(forked.held(), baseline, forked.options)
    except BaseException:
        if forked.name:
            await end(forked, "destroy")
        await forked.close()
        raise
    return forked


async def _fork(sandbox: Handle, name: str | None) -> Handle:
    options, proxy = sandbox.options, sandbox.proxy
    if name is not None:
        check_name(name)
        if proxy and proxy.name:
            id = await proxy.perform(messages.Fork(name))
            return await open_named(name, proxy.own_part(), start=False, id=id)
    if options.workspace and options.workspace_mode == "direct":
        raise ConfigError(
            "a fork would share this sandbox's workspace, which is the host's own folder; use"
            " workspace_mode='review'"
        )
    passing = await snapshot(sandbox, None)
    try:
        options = _from_snapshot(options, passing.id)
        if name is None:
            return await Handle(options).start()
        return await open_named(name, options, exclusive=True)
    finally:
        with suppress(FumehoodError):  # It expires by itself.
            await asyncio.shield(stored.snapshots_of(options).delete(passing.id))


async def restore(sandbox: Handle, snapshot: object) -> None:
    """An unnamed sandbox is replaced by a new one, once that has started."""
    reference, old = parse_option("snapshot", snapshot), sandbox.live()
    # First, since the other way round a crash would leave a review that undoes the user's edits.
    if old.review and await _has_synced(old.review):
        for found in await stored.snapshots_of(sandbox.options).list():
            if reference in (found.id, found.name):
                await old.review.forget_syncs_since(found.created)
    if sandbox.proxy and sandbox.name:
        for line in await sandbox.proxy.perform(messages.Restore(reference)):
            warnings.warn(line, stacklevel=1)
        return
    if not sandbox.owned:
        raise ConfigError("this handle does not own its sandbox; start one from the snapshot")
    new = await sandbox.launch(_from_snapshot(sandbox.options, reference))
    if sandbox.closed or sandbox.supervisor is not old:
        await new.close()
        raise old.guest.gone()
    if old.review:
        await _review_against(new, await old.review.baseline(), sandbox.options)
    sandbox.adopt(new)
    await old.close()


async def _has_synced(review: "BaseReview") -> bool:
    try:
        return bool((await review.baseline()).syncs)
    except ConfigError:  # A damaged baseline keeps no one from the files.
        return False


async def _review_against(new: Supervisor | Proxy, baseline: "Baseline", options: Options) -> None:
    if isinstance(new, Supervisor):
        from fumehood.supervisor.review import Review

        new.withheld = baseline.withheld
        new.review = Review(new, options, baseline)
    else:
        from fumehood.rpc import review

        await review.adopt(new, baseline)


def _named(sandbox: Handle, call: str) -> Proxy:
    if not (sandbox.proxy and sandbox.name):
        raise ConfigError(
            f"{call}() is for a named sandbox, which keeps its files; use Sandbox.open(name)"
        )
    return sandbox.proxy


def _from_snapshot(options: Options, reference: str) -> Options:
    """The snapshot has what `setup` and a reviewed workspace once put there."""
    return replace(options, snapshot=reference, setup=(), workspace_filled=True)
