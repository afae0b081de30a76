"""Whether a key's sandboxes get sudo, as those of E2B's cloud have."""

from dataclasses import replace

from fumehood.errors import BackendUnavailable, ConfigError
from fumehood.options.layers import STORED_DISK
from fumehood.server.keys import OWN
from fumehood.server.service import Service
from fumehood.server.tenant import Tenant
from fumehood.supervisor.core import Supervisor


async def why_no_sudo(service: Service, tenant: Tenant) -> str | None:
    defaults = service.defaults
    is_granted = defaults.sudo or bool({"sudo", "sudo=True"} & set(tenant.key.grants))
    if not is_granted:
        if tenant.owner != OWN:
            return "this key has no grant for it (`fumehood keys create --grant sudo`)"
        is_read_only = "readonly_root" in defaults.asked and defaults.readonly_root
        if "sudo" in defaults.asked or is_read_only:
            return "the server has it turned off"
        if service.backend == "docker":
            return "nothing caps a writable root on Docker; serve with --sudo to accept that"
    if defaults.profile == "strict" or defaults.user or defaults.capabilities:
        return "the server's `profile`, `user` or `capabilities` rules it out"
    if not service.has_had_sudo:
        plain = {"setup": (), "services": (), "spares": 0, "disk": STORED_DISK, "agent_user": None}
        options = tenant.policy.vet({}, {"backend": service.backend, "sudo": True, **plain})
        try:
            await (await Supervisor.start(replace(options, account="user"))).close()
        except (ConfigError, BackendUnavailable) as error:
            return f"the back end cannot give it: {error}"
        service.has_had_sudo = True
    return None
