"""Who may call into a sandbox. These calls carry a token of the sandbox's own, and no key."""

import base64
import errno
import hashlib
import hmac
import posixpath
import re
import time
from typing import Literal, NamedTuple

from aiohttp import web

from fumehood.client.commands import as_word
from fumehood.errors import ConfigError
from fumehood.ops import envd, files
from fumehood.options.values import quoted
from fumehood.server.bodies import Refused
from fumehood.server.e2b import boxes
from fumehood.server.e2b.boxes import BOXES, Box, gone
from fumehood.server.gateway import SERVICE, TENANT, entrance_to
from fumehood.server.tenant import Tenant
from fumehood.shared import accounts
from fumehood.supervisor.core import Supervisor
from fumehood.supervisor.entrance import Entrance


class Caller(NamedTuple):
    """The user that a call names."""

    name: str = boxes.USER
    home: str = boxes.HOME
    owner: envd.Owner = None


BOX = web.RequestKey("e2b_box", Box)
CALLER = web.RequestKey("e2b_caller", Caller)

_ENVD_HEADER = "X-Access-Token"
_LONGEST_PATH = 4096
_LARGEST_TABLE = 1 << 20
_STATUSES = {"ENOSPC": 507, "EISDIR": 400, "ENOTDIR": 400, "ENXIO": 400}


def by_envd_token(request: web.Request) -> Tenant:
    return _by_token(request, _ENVD_HEADER, "envd")


def by_either_token(request: web.Request) -> Tenant:
    """The SDKs send only the traffic token with the calls on contexts. It runs no code."""
    if _ENVD_HEADER in request.headers or request.path == "/execute":
        return by_envd_token(request)
    return _by_token(request, boxes.TRAFFIC_HEADER, "traffic")


def is_signed(request: web.Request) -> bool:
    return request.path == "/files" and "signature" in request.query


def by_token_or_signature(request: web.Request) -> Tenant:
    if not is_signed(request):
        return by_envd_token(request)
    query, operation = request.query, "write" if request.method == "POST" else "read"
    expiry = query.getall("signature_expiration", [])[:1]
    # A plus that was left unescaped has become a space.
    shown = query["signature"].replace(" ", "+").encode(errors="replace")
    path, user = query.get("path", ""), query.get("username", "")
    # The user is checked here, as a colon in it could pass one path's signature off as another's.
    if (
        len(path) > _LONGEST_PATH
        or ":" in user
        or not re.fullmatch("[0-9]{1,12}", [*expiry, "0"][0])
    ):
        raise _bad_signature()
    start = hashlib.sha256(f"{path}:{operation}:{user}:".encode(errors="replace"))
    # The URL names no sandbox.
    for box in request.app[BOXES].known.values():
        digest = start.copy()
        digest.update(":".join([box.envd_token, *expiry]).encode())
        if hmac.compare_digest(shown, b"v1_" + base64.b64encode(digest.digest()).rstrip(b"=")):
            if expiry and int(expiry[0]) < time.time():
                raise Refused(
                    401, "unauthorized", "signature is already expired"
                )  # As envd has it.
            if found := request.app[SERVICE].find(box.id):
                request[BOX] = box
                return found[0]
    raise _bad_signature()


async def supervisor_of(request: web.Request) -> Supervisor:
    """That of the sandbox which was let in. It also finds the `CALLER`."""
    scheme, _, encoded = request.headers.get("Authorization", "").partition(" ")
    user = request.query.get("username")
    if scheme.lower() == "basic":
        try:
            user = base64.b64decode(encoded).decode().partition(":")[0]
        except ValueError:
            raise ConfigError("the Authorization header names no user; leave it out") from None
    supervisor = await request[BOX].awake(request[TENANT])
    if CALLER not in request:
        request[CALLER] = await _find(supervisor, user or request[BOX].terms.user)
    return supervisor


async def _find(supervisor: Supervisor, user: str) -> Caller:
    if user == boxes.USER:
        return Caller()
    if not supervisor.options.sudo:
        remedy = "this sandbox has no sudo, so leave it out, or see docs/reference/e2b-api.md#root"
        raise not_served(f"the user {quoted(user)} here", remedy)

    async def read(path: str) -> str:
        table = await supervisor.perform(files.Read(path, size=_LARGEST_TABLE))
        return table.decode(errors="replace")

    groups = await read("/etc/group") if ":" in user else ""
    try:
        uid, gid, _, home = accounts.find(user, await read("/etc/passwd"), groups)
    except LookupError:
        message = f"invalid username: {quoted(user)}; name one that the sandbox has"
        raise Refused(401, "unauthorized", message) from None
    return Caller(user, home, (uid, gid))


def as_user(user: str, folder: str, argv: list[str]) -> list[str]:
    """For a sandbox with sudo. `user` is as in a Dockerfile, and may alone enter `folder`."""
    name, *group = ("#" * it.isdigit() + it for it in user.split(":", 1))
    who = ["-u", name, *(["-g", *group] if group else [])]
    return ["/usr/local/bin/sudo", "-EH", *who, "-D", folder, "--", *argv]


async def entrance_of(request: web.Request) -> Entrance:
    return entrance_to(request, await supervisor_of(request))


def full_path(request: web.Request, path: str, called: str = "path") -> str:
    """Relative paths, and `~`, start at the caller's home folder."""
    path = path or request[BOX].terms.folder
    if len(as_word(path, called)) > _LONGEST_PATH:
        raise OSError(errno.ENAMETOOLONG, f"The {called} is over {_LONGEST_PATH} characters")
    if path == "~" or path.startswith("~/"):
        path = f".{path[1:]}"
    return "/" + posixpath.normpath(posixpath.join(request[CALLER].home, path)).lstrip("/")


def environment(box: Box) -> dict[str, str]:
    return {"E2B_SANDBOX": "true", "E2B_SANDBOX_ID": box.id, "E2B_TEMPLATE_ID": box.terms.template}


def not_served(what: str, remedy: str) -> Refused:
    return Refused(501, "unimplemented", f"fumehood does not serve {what}; {remedy}")


def in_e2bs_terms(request: web.Request, refused: Refused) -> Refused:
    """A sandbox may end, or be paused, in the middle of a call."""
    if refused.error in ("not_running", "paused") and BOX in request:
        return gone(request[BOX].id, f"as {refused}")
    return refused


def was_killed(request: web.Request) -> bool:
    """In mid-stream, the SDKs know that only by a broken connection and then a health check."""
    return request[BOX].managed.state == "gone"


def render(request: web.Request, refused: Refused) -> web.Response:
    refused = in_e2bs_terms(request, refused)
    status = _STATUSES.get(refused.error, refused.status)
    return web.json_response({"code": status, "message": str(refused)}, status=status)


def _by_token(request: web.Request, header: str, use: Literal["envd", "traffic"]) -> Tenant:
    if not (shown := request.headers.get(header)):
        message = f"no token was given; send the sandbox's own as {header}"
        raise Refused(401, "unauthorized", message)
    id = request.headers.get("E2b-Sandbox-Id", "")
    found = request.app[SERVICE].find(id)
    if not (found and boxes.is_token(shown, found[1].record, use)):
        raise gone(id)  # The same for both, so that a token tells nothing of other sandboxes.
    request[BOX] = request.app[BOXES].of(found[1])
    return found[0]


def _bad_signature() -> Refused:
    return Refused(401, "unauthorized", "invalid signature; sign a new URL")
