"""Helpers for tests of a manager."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace

from fumehood import AsyncSandbox
from fumehood.client.handle import Handle
from fumehood.manager import Manager
from fumehood.options import resolve


@asynccontextmanager
async def manager_in(folder, **keywords):
    manager = Manager(folder / "store", snapshot_store=str(folder / "snapshots"), **keywords)
    await manager.start()
    try:
        yield manager
    finally:
        await manager.shutdown()


async def destroy_all(manager):
    for record in manager.list(None):
        await manager.get(record.owner, record.name).destroy()


def said(*shared, owner="", **keywords):
    return replace(resolve({**dict(*shared), **keywords}), owner=owner)


def box(managed):
    return Handle.around(managed.supervisor).as_a(AsyncSandbox)


async def output(managed, command):
    result = await box(managed).exec(command)
    assert result.ok, result.stderr
    return result.stdout.strip()


async def until(check):
    async with asyncio.timeout(60):
        while not check():
            await asyncio.sleep(0.02)
