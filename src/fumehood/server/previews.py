"""Previews: each published port is an origin of its own, behind a signed link that expires."""

import asyncio
import hmac
import re
import secrets
import time
from typing import Any
from urllib.parse import unquote

from aiohttp import web
from multidict import CIMultiDict

from fumehood.errors import ConfigError
from fumehood.manager import ManagedSandbox
from fumehood.server import proxy
from fumehood.server.bodies import Refused
from fumehood.server.e2b import boxes
from fumehood.server.gateway import SERVICE, TENANT, Surface, hang_up
from fumehood.server.tenant import Tenant
from fumehood.supervisor.ports import MOST_PORTS

TOKEN = "fumehood_preview"
"""The name of the query's parameter, and of the cookie."""
HEADER = "X-Fumehood-Preview"
DEFAULT_SECONDS = 3600.0
MOST_SECONDS = 7 * 86400.0

_EXTRA = "preview:"
_CHECK_SECONDS = 1.0
# These would reach beyond the preview's own origin.
_WITHHELD = ("Clear-Site-Data", "Strict-Transport-Security", "Alt-Svc")
_SIGNED_BY = web.RequestKey("preview_token", str)


def ports(managed: ManagedSandbox) -> list[int]:
    names = (name for name in managed.record.extra if name.startswith(_EXTRA))
    return sorted(int(name.removeprefix(_EXTRA)) for name in names)


async def publish(
    request: web.Request, managed: ManagedSandbox, port: int, seconds: float = DEFAULT_SECONDS
) -> dict[str, Any]:
    """Publish `port`, unless it is so already, and make a new link to it."""
    name = f"{_EXTRA}{port}"
    if name not in managed.record.extra:
        if len(ports(managed)) >= MOST_PORTS:
            raise ConfigError(f"a sandbox can publish {MOST_PORTS} ports at once; close one first")
        await managed.update_extra({name: secrets.token_hex(32)})
    expires = int(time.time() + min(seconds, MOST_SECONDS)) + 1
    token = f"{expires}.{_signature(managed, port, expires)}"
    origin = request.app[SERVICE].site.preview_origin(request, managed.record.id, port)
    url = f"{origin}/?{TOKEN}={token}"
    return {"port": port, "url": url, "origin": origin, "token": token, "expires": expires}


async def unpublish(managed: ManagedSandbox, port: int) -> None:
    """Every link to it stops working, and its connections close."""
    await managed.update_extra({f"{_EXTRA}{port}": None})


async def serve(request: web.Request) -> web.StreamResponse:
    _, managed, port = _target(request)
    token = request[_SIGNED_BY]
    path = _without_token(request.rel_url.raw_path_qs)
    is_link = TOKEN in request.query and "." in token  # E2B's token has no expiry for a cookie.
    if is_link and request.method == "GET" and _is_navigation(request):
        return _trade_for_cookie(request, token, path)

    async def watch() -> None:
        while _is_valid(managed, port, token):
            await asyncio.sleep(_CHECK_SECONDS)
        hang_up(request)

    supervisor = request[TENANT].supervisor(managed)
    watcher = asyncio.create_task(watch())
    try:
        return await proxy.forward(request, supervisor, port, path, _inward(request), _outward)
    finally:
        watcher.cancel()


def _authenticate(request: web.Request) -> Tenant:
    tenant, managed, port = _target(request)
    shown = [*request.query.getall(TOKEN, ()), *request.headers.getall(HEADER, ())]
    shown += request.headers.getall(boxes.TRAFFIC_HEADER, ())
    if not shown and _is_own_page(request):
        # All of them: another preview's script can set one for the whole domain.
        shown = [it.partition("=")[2] for it in _cookies(request) if it.startswith(f"{TOKEN}=")]
    for token in shown[:8]:
        if _is_valid(managed, port, token):
            request[_SIGNED_BY] = token
            return tenant
    raise _no_entry()


def _target(request: web.Request) -> tuple[Tenant, ManagedSandbox, int]:
    service = request.app[SERVICE]
    id, port = service.site.preview_of(request) or ("", 0)
    if not (found := service.find(id)):
        raise _no_entry()
    return *found, port


def _no_entry() -> Refused:
    return Refused(401, "unauthorized", "this link is wrong, or has expired; ask for a new one")


def _signature(managed: ManagedSandbox, port: int, expires: int) -> str:
    if not (secret := managed.record.extra.get(f"{_EXTRA}{port}")):
        return ""
    signed = f"v1 {managed.record.id} {port} {expires}"
    return hmac.new(secret.encode(), signed.encode(), "sha256").hexdigest()


def _is_valid(managed: ManagedSandbox, port: int, token: str) -> bool:
    if boxes.is_token(token, managed.record, "traffic"):  # For any port, as at E2B.
        return port <= 65535
    found = re.fullmatch(r"([0-9]{1,12})\.([0-9a-f]{64})", token)
    if not found or int(found[1]) <= time.time():
        return False
    return hmac.compare_digest(found[2], _signature(managed, port, int(found[1])))


def _is_navigation(request: web.Request) -> bool:
    mode = request.headers.get("Sec-Fetch-Mode")
    return mode == "navigate" if mode else "text/html" in request.headers.get("Accept", "")


def _is_own_page(request: web.Request) -> bool:
    """Previews are one site to a browser, so it sends the cookie for another one's page too."""
    own = request.app[SERVICE].site.origin(request)
    if request.headers.get("Origin", own).lower() != own:
        return False
    if request.headers.get("Sec-Fetch-Site", "none") in ("none", "same-origin"):
        return True
    return request.method == "GET" and request.headers.get("Sec-Fetch-Dest") == "document"


def _trade_for_cookie(request: web.Request, token: str, path: str) -> web.Response:
    """So the page's scripts never see the token, and its absolute paths need none."""
    origin = request.app[SERVICE].site.origin(request)
    headers = {"Location": origin + path, "Cache-Control": "no-store"}
    response = web.Response(status=303, headers=headers)
    response.set_cookie(
        TOKEN,
        token,
        max_age=int(token.partition(".")[0]) - int(time.time()),
        httponly=True,
        samesite="Lax",
        secure=origin.startswith("https:") or None,
    )
    return response


def _without_token(url: str) -> str:
    """The rest is left exactly as it was written."""
    path, _, query = url.partition("?")
    parts = query.split("&")
    kept = [part for part in parts if unquote(part.partition("=")[0]) != TOKEN]
    return url if kept == parts else f"{path}?{'&'.join(kept)}" if kept else path


def _cookies(request: web.Request) -> list[str]:
    return [it.strip() for line in request.headers.getall("Cookie", ()) for it in line.split(";")]


def _inward(request: web.Request) -> CIMultiDict[str]:
    """The app's own logins pass. Our token, and any key of this server's, do not."""
    service, headers = request.app[SERVICE], CIMultiDict[str]()
    for name, value in request.headers.items():
        lowered = name.lower()
        if lowered in ("cookie", HEADER.lower(), "forwarded") or lowered.startswith("x-forwarded-"):
            continue
        if lowered == boxes.TRAFFIC_HEADER.lower():
            continue
        if lowered in ("authorization", "x-api-key") and service.holder_of(value.split(" ")[-1]):
            continue
        headers.add(name, _without_token(value) if lowered == "referer" else value)
    if cookies := [it for it in _cookies(request) if not it.startswith(f"{TOKEN}=")]:
        headers["Cookie"] = "; ".join(cookies)
    headers["X-Forwarded-Proto"] = service.site.origin(request).partition(":")[0]
    headers["X-Forwarded-Host"] = request.host
    return headers


def _outward(headers: CIMultiDict[str]) -> None:
    for name in _WITHHELD:
        headers.popall(name, None)
    for cookie in headers.popall("Set-Cookie", ()):
        pair, *attributes = cookie.split(";")
        if TOKEN not in pair:
            kept = (it for it in attributes if it.partition("=")[0].strip().lower() != "domain")
            headers.add("Set-Cookie", ";".join((pair, *kept)))
    headers["Origin-Agent-Cluster"] = "?1"  # Or two previews could join by `document.domain`.


def _as_text(request: web.Request, refused: Refused) -> web.Response:
    headers = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}
    return web.Response(status=refused.status, text=f"fumehood: {refused}\n", headers=headers)


SURFACE = Surface("preview", (), _authenticate, _as_text, is_visitor=True)
