"""The digest of a sandbox's policy. It does no I/O, and no secret goes into it."""

import hashlib
import json

from fumehood.options import Options
from fumehood.options.table import select
from fumehood.protections import Protections

_CONFINING = select(lambda it: it.confines)


def fingerprint(options: Options, protections: Protections) -> str:
    policy = {name: getattr(options, name) for name in _CONFINING}
    policy |= {
        "hosts": dict(options.hosts),
        "mounts": sorted((str(it.source), str(it.target), it.writable) for it in options.mounts),
        "credentials": [(str(it._scope), it.header, it.plain_http) for it in options.credentials],
        "tokens": options.tokens and (options.tokens.audience, options.tokens.lifetime),
        "functions": sorted(options.functions),
        "boundary": (protections.backend, protections.isolation, protections.fingerprint),
        "gaps": sorted(name for name, item in protections.items() if not item.enforced),
    }
    return hashlib.sha256(json.dumps(policy, sort_keys=True).encode()).hexdigest()[:32]
