"""A running pod, with an `exec` connection as the stream to its guest."""

import asyncio
import logging
import os
from contextlib import suppress

import aiohttp

from fumehood.backends import launch
from fumehood.backends.base import Boundary, Ending
from fumehood.backends.isolation import STRENGTHS, kernel_of
from fumehood.backends.kubernetes import network, pods, programs
from fumehood.backends.kubernetes.api import Cluster, Object, Refused
from fumehood.backends.kubernetes.plan import ATTEMPT, Facts, Plan
from fumehood.backends.text import one_line
from fumehood.errors import BackendUnavailable, ConfigError, FumehoodError
from fumehood.tasks import hang_up, uninterrupted

_STDIN, _STDOUT = b"\0", b"\1"
_GREETING_SECONDS = 60
_LONGEST_FACTS = 64 << 10
_logger = logging.getLogger("fumehood")


class ExecStream:
    """The guest's stream, over the WebSocket of an `exec`."""

    def __init__(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        self.other_words = b""
        self._socket = socket

    async def read(self) -> bytes:
        while (message := await self._socket.receive()).type is aiohttp.WSMsgType.BINARY:
            data: bytes = message.data[1:]
            if message.data[:1] != _STDOUT:
                self.other_words = (self.other_words + data)[-1024:]
            elif data:
                return data
        return b""

    async def write(self, data: bytes) -> None:
        await self._socket.send_bytes(_STDIN + data)


class PodBoundary(Boundary):
    """Owns the pod and the connection to the cluster."""

    stream: ExecStream
    pause_keeps_memory = False
    leased = True

    def __init__(self, cluster: Cluster, plan: Plan) -> None:
        self._cluster = cluster
        self._plan = plan
        self._uid: str | None = None
        self._attempt: str | None = None
        """Marks our pod, whose creation may succeed without our being told."""
        self._socket: aiohttp.ClientWebSocketResponse | None = None
        self._removal: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """The caller must `destroy` this if it fails."""
        cluster, plan = self._cluster, self._plan
        by_policy = plan.options.pod_network == "policy"
        isolation = await self._isolation()
        policy = await network.apply_policy(cluster) if by_policy else None
        await uninterrupted(self._create(policy))
        canaries = await network.canaries(cluster, plan.options) if by_policy else None
        pod = await pods.running(cluster, plan.name)
        if canaries:
            await network.prove_shut(cluster, pod, canaries)
        carrier = programs.python(programs.CARRIER)
        self._socket = await cluster.execute(plan.name, carrier, stdin=True)
        self.stream = ExecStream(self._socket)
        facts = await self._hear_carrier()
        plan.check_facts(facts)
        self.protections = plan.protections(isolation, pod, facts)
        with suppress(OSError):  # The first read shows that it has ended.
            await self.stream.write(launch.payload(plan.guest_setup(facts)))

    async def why_ended(self) -> Ending:
        return await pods.why_ended(self._cluster, self._plan.name)

    async def destroy(self) -> None:
        if self._removal is None:
            self._removal = asyncio.ensure_future(self._remove())
        await uninterrupted(asyncio.wait([self._removal]))

    async def _create(self, policy: Object | None) -> None:
        self._attempt = os.urandom(8).hex()
        manifest = self._plan.manifest({**pods.owner_annotations(), ATTEMPT: self._attempt}, policy)
        try:
            pod = await self._cluster.call("POST", "pods", manifest)
        except Refused as error:
            if error.status != 409:
                raise
            await self._outwait_earlier_pod()
            pod = await self._cluster.call("POST", "pods", manifest)
        self._uid = pod["metadata"]["uid"]
        self._plan.check_kept(manifest, pod)

    async def _outwait_earlier_pod(self) -> None:
        """A stored sandbox's pod has a fixed name, so two never write to one claim."""
        cluster, name = self._cluster, self._plan.name
        if (pod := await cluster.find(f"pods/{name}")) is None:
            return
        if not (pods.is_over(pod) or pods.has_dead_owner(pod)):
            raise BackendUnavailable(
                f"the pod {name} still has this sandbox's files; close it there, or wait two"
                " minutes if its owner has died"
            )
        await cluster.remove(f"pods/{name}", pod["metadata"]["uid"])
        await pods.gone(cluster, name, pod["metadata"]["uid"])

    async def _isolation(self) -> str:
        """By the class's handler. One that we cannot read, or do not know, claims nothing."""
        options, handler = self._plan.options, ""
        if options.runtime:
            with suppress(Refused):
                found = await self._cluster.find(f"runtimeclasses/{options.runtime}")
                handler = found["handler"] if found else ""
        given = "gvisor" if handler.partition("-")[0] in ("runsc", "gvisor") else kernel_of(handler)
        if STRENGTHS.index(given) < STRENGTHS.index(options.isolation):
            wanted = "gVisor's or Kata's" if options.isolation == "gvisor" else "Kata's"
            raise ConfigError(
                f"the kubernetes back end cannot honour isolation={options.isolation!r} with this"
                f" `runtime`; name a RuntimeClass of {wanted}, and grant get on runtimeclasses"
            )
        return given

    async def _hear_carrier(self) -> Facts:
        line = b""
        with suppress(TimeoutError):
            async with asyncio.timeout(_GREETING_SECONDS):
                while b"\n" not in line and len(line) < _LONGEST_FACTS:
                    if not (data := await self.stream.read()):
                        break
                    line += data
        if (facts := Facts.parse(line)) is None:
            said = one_line(self.stream.other_words.decode(errors="replace")[-300:])
            raise BackendUnavailable(
                f"the image's Python cannot start the guest ({said}); use an image whose python3"
                " is 3.8 or later, with ctypes"
            )
        return facts

    async def _remove(self) -> None:
        """If the API is out of reach, the guest's lease ends the pod, and a sweep removes it."""
        cluster, name = self._cluster, self._plan.name
        try:
            if self._socket:
                await hang_up(self._socket.close)  # A closing handshake could wait on the guest.
            if self._attempt and not self._uid and (pod := await cluster.find(f"pods/{name}")):
                is_ours = pod["metadata"].get("annotations", {}).get(ATTEMPT) == self._attempt
                self._uid = pod["metadata"]["uid"] if is_ours else None
            if self._uid:
                await cluster.remove(f"pods/{name}", self._uid)
                if self._plan.options.storage:
                    await pods.gone(cluster, name, self._uid)
        except FumehoodError as error:
            if self._uid:
                _logger.warning("the pod %s stays until a later sweep: %s", name, error)
        finally:
            await cluster.close()
