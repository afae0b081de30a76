"""What `agent_user` means on every back end that has a second uid."""

from fumehood.errors import ConfigError
from fumehood.options import Options
from fumehood.protections import Protection

CAPABILITIES = ("KILL", "SETGID", "SETUID")
"""All that the guest starts with, as root."""


def check(options: Options) -> None:
    clashes = {
        "user": "it names the code's user itself",
        "sudo": "its code could then become the guest",
        "capabilities": "its code holds none",
        "preload": "its Python starts afresh, and inherits nothing from the guest",
    }
    for name, reason in clashes.items() if options.agent_user else ():
        if getattr(options, name):
            raise ConfigError(f"`agent_user` cannot go with `{name}`, as {reason}; leave one out")


def name_in(options: Options) -> str | None:
    """The name that the code's user must be given, whether or not the guest is kept apart."""
    return options.agent_user or options.account


def home(name: str) -> str:
    return f"/home/{name}"


def guest_setup(name: str, uid: int, gid: int) -> dict[str, object]:
    return {"agent": (name, uid, gid), "home": home(name)}


def accounts(name: str, uid: int, gid: int, passwd: str, group: str, shell: str) -> tuple[str, str]:
    """/etc/passwd and /etc/group with the agent first, so that its numbers give its name."""

    def led_by(entry: str, table: str) -> str:
        others = [line for line in table.splitlines() if not line.startswith(f"{name}:")]
        return "\n".join([entry, *others, ""])

    return (
        led_by(f"{name}:x:{uid}:{gid}::{home(name)}:{shell}", passwd),
        led_by(f"{name}:x:{gid}:", group),
    )


def protection(name: str, uid: int) -> Protection:
    """For `protections["privileges"]`."""
    return Protection(
        True,
        f"uid {uid} ({name}), no capabilities, no-new-privileges; "
        f"the guest is apart, as root with only {', '.join(CAPABILITIES)}",
    )
