"""What the host's Python needs beyond its prefixes, to find in a sandbox what it finds outside."""

import os
import re

from fumehood.errors import BackendUnavailable
from fumehood.options.python import HostPython

_CUSTOMIZED = "/etc/fumehood/python"
# `site` loads this only where it would search a user's folder, and so not in a virtual environment.
# PYTHONUSERBASE would not do: `pip install --user` inside needs a folder that it can write.
_USERCUSTOMIZE = """\
import site, sys
if site.USER_SITE.split("/")[-2] == {folder!r}.split("/")[-2]:
    before = list(sys.path)
    site.addsitedir({folder!r})
    later = [it for it in before if it.endswith("-packages") and it != site.USER_SITE]
    sys.path[:] = [it for it in sys.path if it not in later] + later
"""
# Its etc and var hold the settings and the data of the user's services.
OF_HOMEBREW = ("Cellar", "opt", "lib", "etc/ca-certificates", "etc/openssl@3/cert.pem")


def environment(python: HostPython) -> dict[str, str]:
    path = [python.python_path, python.user_site and _CUSTOMIZED]
    found = {"LD_LIBRARY_PATH": python.library_path, "PYTHONPATH": ":".join(filter(None, path))}
    return {name: value for name, value in found.items() if value}


def files(python: HostPython) -> dict[str, str]:
    text = _USERCUSTOMIZE.format(folder=python.user_site)
    return {f"{_CUSTOMIZED}/usercustomize.py": text} if python.user_site else {}


def folders(python: HostPython) -> list[str]:
    """Its packages, and the libraries that Homebrew and Nix keep apart from it."""
    found = list(filter(None, python.sites.split(":")))
    places = {os.path.realpath(it) for it in (*python.prefixes, *found)}
    for homebrew in {it.partition("/Cellar/")[0] for it in places if "/Cellar/" in it}:
        found += [f"{homebrew}/{name}" for name in OF_HOMEBREW]
    in_nix = {it[0] for place in places if (it := re.match(r".*?/nix/store/[^/]+", place))}
    return found + (closure(sorted(in_nix)) if in_nix else [])


def empty_folders(python: HostPython) -> list[str]:
    """From 3.15, Python complains at each start unless the source of an editable install exists."""
    if int(python.version.split(".")[1]) < 15:
        return []
    from pathlib import Path

    files = [it for site in python.sites.split(":") if site for it in Path(site).glob("*.pth")]
    lines = (line for it in files if it.is_file() for line in it.read_bytes().splitlines())
    return [
        os.path.normpath(os.fsdecode(it)) for it in lines if it[:1] == b"/" and os.path.isdir(it)
    ]


def closure(paths: list[str]) -> list[str]:
    """Not the whole store, which holds a copy of each project that was built with it."""
    import subprocess

    search = f"{os.environ.get('PATH', '')}:/nix/var/nix/profiles/default/bin"
    command = ["nix-store", "--query", "--requisites", *paths]
    try:
        listed = subprocess.check_output(command, env=os.environ | {"PATH": search}, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BackendUnavailable(
            f"cannot list what this Python needs from Nix's store ({error}); put nix-store on"
            " PATH, or give an `image`"
        ) from None
    return listed.splitlines()
