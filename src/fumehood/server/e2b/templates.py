"""E2B's templates: `[templates.NAME]` in the config file, or a snapshot of a sandbox of one."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fumehood.errors import ConfigError, PolicyDenied
from fumehood.options import layers, values
from fumehood.options.layers import STORED_DISK, read_table
from fumehood.options.services import Service as Started
from fumehood.options.table import OPTIONS
from fumehood.server import policy
from fumehood.server.bodies import Refused
from fumehood.server.e2b import rights
from fumehood.server.e2b.boxes import USER, Box, Boxes, Terms
from fumehood.server.service import Service
from fumehood.server.tenant import Tenant
from fumehood.supervisor.snapshotting import ROOT_CHANGES

BUILT_IN = ("base", "code-interpreter-v1")
TAG = ":default"

_SETTINGS = ("image", "resources", "memory", "cpus", "pids", "disk", "env", "setup", "services")


def read(config: object) -> dict[str, dict[str, Any]]:
    """Every template's options, parsed."""
    found: dict[str, dict[str, Any]] = {name: {} for name in BUILT_IN}
    for name, table in read_table(config, "templates").items():
        where = f"[templates.{name}] of the config file"
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,39}", name):
            raise ConfigError(f"rename {where}: use up to 40 letters, digits, - and _")
        if not isinstance(table, Mapping):
            raise ConfigError(f'{where} must be a table, with lines such as memory = "2g"')
        parsed = {}
        for key, value in table.items():
            if (option := key.strip().lower()) not in _SETTINGS:
                remedy = values.suggestion(option, _SETTINGS) or f"use {', '.join(_SETTINGS)}"
                raise ConfigError(f"{where} cannot set {values.quoted(key)}; {remedy}")
            parsed[option] = OPTIONS[option].parse(value, f"{option} in {where}")
        sizes = layers.preset(parsed["resources"], config) if "resources" in parsed else {}
        found[name.lower()] = {**sizes, **parsed}
    return found


def granted_images(config: object) -> tuple[str, ...]:
    """The operator has named these, so they may come from the host's engine or files."""
    return policy.exact_images(it["image"] for it in read(config).values() if "image" in it)


@dataclass(frozen=True)
class Template:
    """What a new sandbox begins as."""

    base: str
    """The name of the config file's template that lies under it."""
    preset: dict[str, Any]
    terms: dict[str, Any]
    snapshot: str | None = None

    async def start(
        self, boxes: Boxes, tenant: Tenant, name: str, given: dict[str, Any], terms: Terms
    ) -> Box:
        services = (*self.preset["services"], *(Started(**it) for it in terms.services))
        preset = {**self.preset, "services": services}
        options = tenant.policy.vet({**given, "snapshot": self.snapshot}, preset)
        # A snapshot remembers its sandbox's name, and so its base.
        with boxes.making(tenant, name := f"{self.base}.{name}"):
            box = boxes.of(await tenant.open(name, options, extra=terms.as_extra()))
        for line in box.managed.left_out:
            if ROOT_CHANGES in line:  # The SDKs have no warnings.
                await box.kill()
                raise Refused(409, "conflict", f"{line}, so build the template or snapshot again")
        return box


def base_of(sandbox: str | None) -> str:
    return (sandbox or "").rpartition(".")[0]


async def find(service: Service, tenant: Tenant, asked: str, *, root: bool | None) -> Template:
    """One of the config file's, or else a snapshot. If `root` is None, it has sudo where it may."""
    known, reference = read(service.config), asked.strip().removesuffix(TAG)
    if (base := reference.lower()) in known:
        preset = await _preset(service, tenant, known[base], root)
        return Template(base, preset, {"template": base})
    try:
        found = await tenant.find_snapshot(reference)
    except Refused:
        remedy = values.suggestion(base[:100], known) or (
            f"use {', '.join(known)} or a snapshot, or build it"
        )
        message = f"the template {values.quoted(asked)} was not found; {remedy}"
        raise Refused(404, "not_found", message) from None
    base = base if (base := base_of(found.source)) in known else "base"
    own, origin = {**known[base], "setup": ()}, await tenant.snapshots.origin(found.id)
    if found.beyond_files:  # Which fits only the sandbox that it was taken of.
        own |= {name: origin[name] for name in ("image", "memory", "cpus", "pids", "disk")}
        root = origin.get("sudo", False) if root is None else root
    terms = {"template": base, **Terms.from_snapshot(origin.get("note"))}
    return Template(base, await _preset(service, tenant, own, root), terms, found.id)


async def _preset(
    service: Service, tenant: Tenant, template: Mapping[str, Any], root: bool | None
) -> dict[str, Any]:
    """A template's options, over what every program written for E2B expects."""
    defaults = service.defaults
    expected: dict[str, Any] = {"file_roots": ("/",), "services": defaults.services}
    if "disk" not in defaults.asked:
        expected["disk"] = STORED_DISK
    if service.backend == "gvisor":  # So that a restart of the server costs no pause its memory.
        expected |= {"backend": "gvisor", "hibernate": True}
    why_not = "it was not asked for" if root is False else await rights.why_no_sudo(service, tenant)
    if not why_not:
        expected |= {"sudo": True, "agent_user": None}
    elif root:
        raise PolicyDenied(
            f"a built template, or a snapshot with a root, needs sudo, and {why_not}"
        )
    elif service.backend == "native" and not _native_has_keeper():
        expected["backend"] = "native"  # Where the service gives the user its name.
    else:
        expected |= {"agent_user": USER, "preload": ()}
    # On native, `user` can have a writable root only with sudo.
    if why_not and (defaults.sudo or service.backend == "native"):
        expected |= {"sudo": False, "readonly_root": True}
    return {**expected, **template, "env": {**defaults.env, **template.get("env", {})}}


def _native_has_keeper() -> bool:
    from fumehood.backends.native import identity

    return identity.keepers_id(identity.dedicated_id()) is not None
