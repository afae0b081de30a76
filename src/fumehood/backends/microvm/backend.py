"""The microVM back end, as the layers above see it."""

from typing import ClassVar

from fumehood.backends.base import LIMITS, Backend, Boundary
from fumehood.errors import BackendUnavailable
from fumehood.options import Options
from fumehood.tasks import in_thread


class MicroVMBackend(Backend):
    """The rest of the package loads only once it is known that this machine can use it."""

    name = "microvm"
    keeps_storage = True
    honours = LIMITS | {
        "image",
        "preload",
        "agent_user",
        "syscalls",
        "image_sha256",
        "allowed_images",
        "user",
        "sudo",
        "capabilities",
        "readonly_root",
        "docker",
    }
    remedies: ClassVar = {
        "runtime": "use backend='docker'",
        "mounts": "it shares no folder of the host, so use workspace_mode='review'",
    }

    async def create(self, options: Options) -> Boundary:
        from fumehood.backends.microvm import host

        host.check_platform()
        from fumehood.backends.microvm import boundary

        try:
            return await boundary.start(options)
        except OSError as error:
            raise BackendUnavailable(
                f"cannot make the microVM: {error.strerror} ({str(error.filename or '')[:200]!r});"
                " check `disk`, and the room in FUMEHOOD_HOME"
            ) from None

    async def remove_storage(self, options: Options) -> None:
        from fumehood.backends.microvm import storage
        from fumehood.storage.kinds import MICROVM_STORAGE

        if options.storage is not None:
            await storage.remove(storage.folder_of(MICROVM_STORAGE, options.storage))

    async def remove_capture(self, options: Options) -> None:
        from fumehood.backends.microvm import storage
        from fumehood.storage.kinds import MICROVM_CAPTURES

        if options.capture is not None:
            target = storage.folder_of(MICROVM_CAPTURES, options.capture)
            await in_thread(lambda: MICROVM_CAPTURES.remove(target.name))

    async def collect_garbage(self) -> list[str]:
        """A machine ends with its owner, and all else is in the store of layers."""
        return []
