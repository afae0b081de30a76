"""A provider's machine with the guest in it, from its making to its end."""

import asyncio
import logging
import os
from contextlib import suppress

from fumehood.backends import owner
from fumehood.backends.base import Boundary, Ending
from fumehood.backends.providers.machine import ID, OWNER, OWNERS_MACHINE, Machine
from fumehood.backends.providers.plan import Facts, Plan
from fumehood.backends.providers.stream import CarriedStream
from fumehood.errors import BackendUnavailable, FumehoodError
from fumehood.options import Options
from fumehood.tasks import uninterrupted

RENEWAL_SECONDS = 300.0

_FACTS_SECONDS = 120.0
_LONGEST_FACTS = 1024
_logger = logging.getLogger("fumehood")


class MachineBoundary(Boundary):
    """Owns the machine, and the connections to its provider."""

    stream: CarriedStream
    leased = True

    def __init__(self, machine: Machine, options: Options) -> None:
        self.pause_keeps_memory = machine.pause_keeps_memory
        self._machine = machine
        self._plan = Plan(options, options.storage or os.urandom(16).hex())
        self.stream = CarriedStream(machine, self._plan.variables, self._note_outage)
        self._is_half_made = False
        self._renewal: asyncio.Task[None] | None = None
        self._removal: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """The caller must `destroy` this if it fails."""
        machine, plan = self._machine, self._plan
        await self._find_or_make()
        await machine.wait_until_ready()
        report = await machine.describe()
        plan.check_machine(machine.name, report)
        self.stream.connect()
        await self.stream.write(plan.payload(report))
        facts = None
        with suppress(TimeoutError):
            async with asyncio.timeout(_FACTS_SECONDS):
                facts = Facts.parse(await self.stream.read_line(_LONGEST_FACTS))
        if facts is None:
            raise self.stream.refusal or BackendUnavailable(
                f"the sandbox did not start at {machine.name}:"
                f" {self.stream.ending or 'its guest did not answer'}; it needs root or sudo, and"
                " Python 3.8 or later as python3"
            )
        plan.check_facts(machine.name, facts)
        self.protections = plan.protections(machine, report, facts)
        self._renewal = asyncio.create_task(self._keep_renewing())
        self._is_half_made = False

    async def pause(self) -> None:
        if not self.pause_keeps_memory:
            await super().pause()
        await self.stream.disconnect()
        try:
            await self._machine.pause()
        except FumehoodError:
            with suppress(FumehoodError):  # It may have paused, with the answer lost.
                await self._machine.resume()
            self._go_on()
            raise

    async def resume(self) -> None:
        await self._machine.resume()
        self._go_on()

    async def why_ended(self) -> Ending:
        return Ending(self.stream.ending or "the connection to its machine broke")

    async def destroy(self) -> None:
        if self._removal is None:
            self._removal = asyncio.ensure_future(self._remove())
        await uninterrupted(asyncio.wait([self._removal]))

    def _go_on(self) -> None:
        if self._removal is None:
            self.stream.connect()

    def _note_outage(self, is_out: bool) -> None:
        self.held_still = is_out

    async def _find_or_make(self) -> None:
        machine, options, ours = self._machine, self._plan.options, {ID: self._plan.id}
        if options.storage and (found := await machine.find(ours)):
            machine.id = next(iter(found))
            await machine.restart()
            return
        if options.storage_exists:
            raise BackendUnavailable(
                f"the machine with this sandbox's files is not at {machine.settings.url}; use the"
                " key of the account that made it, or destroy the sandbox"
            )
        if not options.storage:
            ours |= {OWNER: owner.owner_id(), OWNERS_MACHINE: owner.machine_id()}
        self._is_half_made = True
        await uninterrupted(machine.create(options, {**options.labels, **ours}))
        if machine.api.was_unsure:  # An attempt that seemed lost may have made one as well.
            kept = machine.id
            for id in (await machine.find({ID: self._plan.id})).keys() - {kept}:
                await machine.delete(id)
            machine.id = kept

    async def _keep_renewing(self) -> None:
        while True:
            await asyncio.sleep(RENEWAL_SECONDS)
            with suppress(FumehoodError):  # There are many more tries before it matters.
                await self._machine.renew()

    async def _remove(self) -> None:
        """With the API out of reach, the lease ends the code, and a timeout the machine."""
        machine = self._machine
        if self._renewal:
            self._renewal.cancel()
        try:
            await self.stream.disconnect()
            if self._plan.options.storage and not self._is_half_made:
                if machine.id:
                    await machine.stop()
            elif machine.id:
                await machine.delete(machine.id)
            elif machine.api.was_unsure:
                for id in await machine.find({ID: self._plan.id}):
                    await machine.delete(id)
        except FumehoodError as error:
            if machine.id:
                _logger.warning("the machine %s stays until its timeout: %s", machine.id, error)
        finally:
            await machine.api.close()
