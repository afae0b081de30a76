"""The fallback Python, for images with none fit for the guest: our own image's, in a volume.

A volume is on the engine's machine, so this works with a remote engine too. It is filled when a
container fails to start from it, which covers first use, a pruned volume and an interrupted fill.
"""

import contextlib
import hashlib
from pathlib import Path

from fumehood import home
from fumehood.backends.docker.container import Container, owner_labels
from fumehood.backends.docker.engine import Engine, EngineRefused
from fumehood.backends.docker.images import Image, ensure_image, our_image
from fumehood.backends.text import one_line
from fumehood.errors import BackendUnavailable, ConfigError
from fumehood.tasks import uninterrupted

FOLDER = "/.fumehood"
PYTHON = f"{FOLDER}/bin/python3"
UNFIT_STATUS = "86"
# Goes before the bootstrap in an image that is not ours. Any Python can parse it.
FITNESS_TEST = f"""\
import sys
sys.path[:] = filter(None, sys.path)
try:
    import ctypes, fcntl, os, resource, select, signal, struct, termios, _socket
except ImportError:
    sys.exit({UNFIT_STATUS})
if sys.version_info < (3, 8):
    sys.exit({UNFIT_STATUS})
"""

_PREFIX = "fumehood-python-"
_FILLER = Path(__file__).with_name("fallback_copier.py")
_VERDICTS = "images-without-python-v1"


def volume_name() -> str:
    recipe = our_image().encode() + _FILLER.read_bytes()
    return _PREFIX + hashlib.sha256(recipe).hexdigest()[:12]


def is_needed(image: Image) -> bool:
    """Whether an earlier start found that the image needs it. An image's id fixes its content."""
    try:
        return _verdict(image).exists()
    except ConfigError:
        return False


def remember_need(image: Image) -> None:
    with contextlib.suppress(OSError, ConfigError):  # It only saves a failed start.
        _verdict(image).parent.mkdir(exist_ok=True)
        _verdict(image).touch()


async def fill(engine: Engine) -> None:
    """Several may do this at once."""
    settings = {
        "Image": (await ensure_image(engine, None)).id,
        "Entrypoint": ["python3", "-I", "-c", _FILLER.read_text()],
        "Cmd": [FOLDER],
        "User": "0:0",
        "Tty": True,  # So that its log is plain text.
        "Labels": owner_labels(),
        "HostConfig": {
            "NetworkMode": "none",
            "CapDrop": ["ALL"],
            "SecurityOpt": ["no-new-privileges"],
            "Mounts": [{"Type": "volume", "Source": volume_name(), "Target": FOLDER}],
        },
    }
    container = Container(engine)
    try:
        await container.create(settings)
        await uninterrupted(engine.call("POST", f"{container.path}/start"))
        if (await engine.call("POST", f"{container.path}/wait"))["StatusCode"]:
            log = await engine.call("GET", f"{container.path}/logs", stdout="1", tail="1")
            raise BackendUnavailable(
                f"cannot lend the image a Python: {one_line(log.decode(errors='replace'))}; "
                "choose an image that has python3"
            )
    finally:
        await container.remove()


async def remove_outdated(engine: Engine) -> list[str]:
    """Remove the volumes of other versions, unless a container uses them."""
    found = await engine.call("GET", "volumes", filters={"name": [_PREFIX]})
    removed = []
    for name in (volume["Name"] for volume in found.get("Volumes") or ()):
        if name.startswith(_PREFIX) and name != volume_name():
            with contextlib.suppress(EngineRefused):
                await engine.call("DELETE", f"volumes/{name}")
                removed.append(f"volume {one_line(name)}")
    return removed


def _verdict(image: Image) -> Path:
    return home.cache_folder() / _VERDICTS / hashlib.sha256(image.id.encode()).hexdigest()
