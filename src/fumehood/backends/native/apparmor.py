"""Where AppArmor restricts user namespaces, `apparmor.profile` grants them to the monitor."""

import os

_PROFILE = os.path.join(os.path.dirname(__file__), "apparmor.profile")
_INSTALLED = "/etc/apparmor.d/fumehood"


def prefix() -> list[str]:
    """What to start the monitor through, for the profile to attach to it."""
    if not os.path.exists(_INSTALLED):
        return []
    import pwd
    from pathlib import Path

    from fumehood import durable

    # The profile names this path, whatever HOME and FUMEHOOD_HOME are.
    try:
        script = Path(pwd.getpwuid(os.geteuid()).pw_dir, ".local/state/fumehood-userns")
    except KeyError:
        return []
    if not script.exists():
        script.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with durable.drafted(script) as draft:
            durable.create(draft, [b'#!/bin/sh\nexec "$@"\n'])
            draft.chmod(0o700)
    return [str(script)]


def remedy() -> str:
    import shlex

    if os.path.exists(_INSTALLED):
        return f"run `sudo apparmor_parser -r {_INSTALLED}`, with your home folder in @{{HOME}}"
    command = f"install -m 644 {shlex.quote(_PROFILE)} {_INSTALLED}"
    return f"run `sudo {command} && sudo apparmor_parser -r {_INSTALLED}`"
