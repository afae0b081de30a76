"""Makes a live sandbox's Python ready to install packages, and to import those of `packages`."""

import asyncio
import hashlib
import importlib.util
from pathlib import Path

from fumehood import durable, home
from fumehood.backends import launch
from fumehood.errors import ConfigError
from fumehood.options.mounts import PACKAGE_FOLDERS
from fumehood.supervisor.guest_connection import HELLO_SECONDS, GuestConnection

_ZIPS = "pip-v1"


class Installing:
    """Readies one sandbox to use and to install packages."""

    def __init__(self, guest: GuestConnection, has_environment: bool) -> None:
        self._guest = guest
        self._has_environment = has_environment
        self._sites = [PACKAGE_FOLDERS["python"]] if has_environment else []
        self._found_pip: bool | None = None
        self._added_pip = False

    async def prepare(self, *, pip: bool) -> None:
        """Each step is taken once."""
        try:
            if self._found_pip is None:
                commands = [f"{site}/bin" for site in self._sites]
                if self._has_environment:
                    commands.append(f"{PACKAGE_FOLDERS['node_modules']}/.bin")
                reply = await self._guest.call(
                    "packages.prepare", sites=self._sites, commands=commands
                )
                self._found_pip = bool(reply.get("has_pip"))
            if pip and not self._added_pip:
                archive = b"" if self._found_pip else await asyncio.to_thread(_pip_zip)
                await self._guest.send("packages.add_pip", archive)
                self._added_pip = True
        except OSError as error:
            raise ConfigError(
                f"cannot make the sandbox ready for packages ({error.strerror});"
                " make room in its home, or raise `disk`"
            ) from None

    async def preload(self, modules: tuple[str, ...]) -> None:
        """In this sandbox alone. A native zygote has powers that no package may have."""
        with self._guest.channel("packages.preload", sites=self._sites, modules=modules) as channel:
            failed = (await self._guest.reply(channel, seconds=HELLO_SECONDS)).get("failed")
        if isinstance(failed, dict):
            raise ConfigError(launch.preload_failure(failed.get("module"), failed.get("message")))


def _pip_zip() -> bytes:
    """The host's pip, which is pure Python, for a sandbox that has none."""
    spec = importlib.util.find_spec("pip")
    if spec is None or spec.origin is None:
        raise ConfigError("neither the sandbox nor fumehood has pip; install it beside fumehood")
    origin = Path(spec.origin)
    try:
        name = hashlib.sha256(origin.read_bytes()).hexdigest()[:16]  # That file has the version.
        path = home.cache_folder() / _ZIPS / f"{name}.zip"
        if not path.exists():
            _write_zip(origin.parent, path)
        return path.read_bytes()
    except OSError as error:
        raise ConfigError(
            f"cannot lend the sandbox pip: {error.strerror}; check {error.filename!r}"
        ) from None


def _write_zip(package: Path, path: Path) -> None:
    import zipfile

    path.parent.mkdir(exist_ok=True)
    with (
        durable.drafted(path) as draft,
        zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive,
    ):
        for file in sorted(package.rglob("*")):
            if "__pycache__" not in file.parts and file.suffix != ".exe":
                archive.write(file, file.relative_to(package.parent))
