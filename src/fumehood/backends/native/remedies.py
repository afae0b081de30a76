"""Turns what the kernel refused into what the user can do about it."""

import os

from fumehood.backends.native import apparmor
from fumehood.shared.linux import read_file

_OR_DOCKER = "or use backend='docker'"
_SETTINGS = (
    ("kernel.unprivileged_userns_clone", b"0", "1"),
    ("user.max_user_namespaces", b"0", "15000"),
)

NO_CGROUP = "try `loginctl enable-linger`, or Docker"


def cannot_start(cause: str, settings_folder: str = "/proc/sys") -> str:
    return f"the native back end cannot start ({cause}); {_remedy(cause, settings_folder)}"


def _remedy(cause: str, settings_folder: str) -> str:
    if "Function not implemented" in cause:
        return f"it needs Linux 5.12 or later, {_OR_DOCKER}"
    if "Too many open files" in cause:
        return "close some sandboxes, or raise `ulimit -n`"
    # These bind root too, which gives up its uid and capabilities before it makes a user namespace.
    if read_file(f"{settings_folder}/kernel/apparmor_restrict_unprivileged_userns") == b"1\n":
        return f"user namespaces are restricted: {apparmor.remedy()}, {_OR_DOCKER}"
    for name, closed, opened in _SETTINGS:
        if read_file(f"{settings_folder}/{name.replace('.', '/')}").strip() == closed:
            return (
                f"user namespaces are restricted: run `sudo sysctl {name}={opened}`, {_OR_DOCKER}"
            )
    if "not permitted" in cause and any(map(os.path.exists, ("/.dockerenv", "/run/.containerenv"))):
        return f"this container may not make namespaces: run on the host, {_OR_DOCKER}"
    return f"run `fumehood doctor` to see what works here, {_OR_DOCKER}"
