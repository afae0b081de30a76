"""Pulls an image into the cache, by the OCI distribution protocol with Docker's tokens."""

import asyncio
import hashlib
import json
import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
from yarl import URL

from fumehood.errors import BackendUnavailable
from fumehood.images import cache, layers, manifests, transport
from fumehood.images.manifests import Descriptor, digest_of
from fumehood.images.transport import Transport, parse_url, same_origin
from fumehood.images.tree import assemble
from fumehood.images.work import BadImage, Work, shown
from fumehood.options.images import HUB, Reference, is_digest
from fumehood.storage.kinds import DOWNLOADS

_PAUSES = (0.2, 1.0, 3.0)
_LONGEST_PAUSE = 30
_PARAMETER = r'(\w{1,32})\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s,]*))'

T = TypeVar("T")


class Interrupted(Exception):
    """A failure that another try may not have."""

    def __init__(self, cause: str, pause: float = 0.0) -> None:
        super().__init__(cause)
        self.pause = pause


class Repository:
    """An `anonymous` one has nothing of the host's: no login, and no private address."""

    def __init__(self, reference: Reference, *, anonymous: bool) -> None:
        self._reference = reference
        self._anonymous = anonymous
        host = f"registry-1.{HUB}" if reference.registry == HUB else reference.registry
        self._base = parse_url(f"https://{host}/v2/{reference.repository}")
        self._transport = Transport(reference.registry, public_only=anonymous)
        self._login = transport.Login() if anonymous else None
        self._authorization: dict[str, str] = {}
        self._logging_in = asyncio.Lock()

    async def aclose(self) -> None:
        await self._transport.close()

    async def document(self, path: str) -> tuple[bytes, Mapping[str, str]]:
        """A manifest or a configuration, and the headers that came with it."""

        async def attempt() -> tuple[bytes, Mapping[str, str]]:
            async with await self.get(path, {"Accept": ", ".join(manifests.MEDIA_TYPES)}) as reply:
                return await _body(reply), reply.headers

        return await self.persist(attempt)

    async def persist(
        self, attempt: Callable[[], Awaitable[T]], advanced: Callable[[], bool] = lambda: False
    ) -> T:
        """Try a few times. A try that `advanced` does not count."""
        pauses = list(_PAUSES)
        while True:
            try:
                return await attempt()
            except aiohttp.ClientConnectorCertificateError as error:
                raise BadImage(
                    f"the certificate of {shown(error.host)} is not trusted; put its authority in "
                    f"/etc/docker/certs.d/{self._reference.registry}/ca.crt, or set SSL_CERT_FILE"
                ) from None
            except (Interrupted, aiohttp.ClientError, TimeoutError) as error:
                if advanced():
                    continue
                pause = error.pause if isinstance(error, Interrupted) else 0
                if not pauses or pause > _LONGEST_PAUSE:
                    raise BackendUnavailable(
                        f"cannot pull {self._reference}: {_cause(error)}; check the network and "
                        "try again, and the pull will carry on where it stopped"
                    ) from None
                await asyncio.sleep(max(pause, pauses.pop(0)))

    async def get(self, path: str, headers: Mapping[str, str]) -> aiohttp.ClientResponse:
        sent = self._authorization
        response = await self._send(path, {**headers, **sent})
        # Whoever a redirect leads to may not ask for the login.
        if response.status == 401 and same_origin(response.url, self._base):
            response.release()
            async with self._logging_in:
                if self._authorization is sent:
                    await self._log_in(response.headers.getall("WWW-Authenticate", []))
            response = await self._send(path, {**headers, **self._authorization})
        if response.status != 200 and not ("Range" in headers and response.status in (206, 416)):
            raise await self._refusal(response)
        return response

    async def _send(self, path: str, headers: Mapping[str, str]) -> aiohttp.ClientResponse:
        base = self._base
        try:
            return await self._transport.send(URL(f"{base}/{path}"), headers)
        except aiohttp.ClientConnectorSSLError:
            if not self._transport.is_loopback or base.scheme == "http":
                raise
        except aiohttp.ClientConnectorError:
            if not self._transport.is_loopback or base.scheme == "http" or base.explicit_port:
                raise
        self._base = base.with_scheme("http")
        return await self._send(path, headers)

    async def _log_in(self, challenges: list[str]) -> None:
        login = self._login = self._login or await transport.find(self._reference.registry)
        challenge = ", ".join(challenges)[:4096]
        if bearer := re.search(r"(?i)(?:^|,)\s*bearer\s", challenge):
            found = re.findall(_PARAMETER, challenge[bearer.end() :])
            given = {key.lower(): quoted or bare for key, quoted, bare in reversed(found)}
            token = login.registry_token or await self._token(given, login)
            if not re.fullmatch(r"[!-~]+", token):
                raise BadImage("the registry's token server gave no token; tell whoever runs it")
            self._authorization = {"Authorization": f"Bearer {token}"}
        elif login.basic:
            self._authorization = {"Authorization": login.basic}

    async def _token(self, challenge: Mapping[str, str], login: transport.Login) -> str:
        realm = parse_url(challenge.get("realm", ""))
        asked = {"scope": f"repository:{self._reference.repository}:pull"}
        if "service" in challenge:
            asked["service"] = challenge["service"]
        if login.identity_token:
            grant = {"grant_type": "refresh_token", "refresh_token": login.identity_token}
            response = await self._transport.send(
                realm, {}, {**asked, **grant, "client_id": "fumehood"}
            )
        else:
            headers = {"Authorization": login.basic} if login.basic else {}
            response = await self._transport.send(realm.update_query(asked), headers)
        if response.status != 200:
            raise await self._refusal(response, logging_in=True)
        async with response:
            answer = _json(await _body(response))
        return str(answer.get("token") or answer.get("access_token") or "")

    async def _refusal(
        self, response: aiohttp.ClientResponse, logging_in: bool = False
    ) -> Exception:
        async with response:
            errors = _json(await _body(response)).get("errors")
        first = errors[0] if errors and isinstance(errors, list) else None
        said = f": {shown(first.get('message'), 100)}" if isinstance(first, dict) else ""
        status, registry = response.status, self._reference.registry
        answered = f"{registry} answered {status}{said}"
        if status in (408, 429) or status >= 500:
            after = response.headers.get("Retry-After", "")
            return Interrupted(answered, int(after) if re.fullmatch("[0-9]{1,9}", after) else 0)
        if status not in (401, 403) and not (logging_in and status == 400):
            return BadImage(f"{answered}; check its name and tag")
        if self._anonymous:
            return BadImage(f"{answered}; check its name: this key may use only public images")
        login = self._login or transport.Login()
        if login.username or login.identity_token or login.registry_token:
            answered = f"the login was refused ({answered})"
        elif login.trouble:
            answered += f", and {login.trouble}"
        return BadImage(f"{answered}; check its name, or run `docker login {registry}`")


async def _body(response: aiohttp.ClientResponse) -> bytes:
    data = bytearray()
    async for piece in response.content.iter_any():
        data += piece
        if len(data) > manifests.LONGEST_DOCUMENT:
            raise BadImage("the registry sent a document of over 4m; do not trust it")
    return bytes(data)


def _json(data: bytes) -> dict[str, Any]:
    try:
        found = json.loads(data)
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def _cause(error: Exception) -> str:
    """Never aiohttp's own text, which can hold a proxy's password or a signed address."""
    if isinstance(error, Interrupted):
        return str(error)
    if isinstance(error, TimeoutError):
        return "the registry did not answer in time"
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the proxy answered {error.status}"
    if isinstance(error, aiohttp.ClientConnectorError):
        refused = isinstance(error.os_error, ConnectionRefusedError)
        why = "connection refused" if refused else shown(error.os_error.strerror or "it hung up")
        return f"cannot connect to {shown(error.host)}:{error.port} ({why})"
    return "the download was cut short"


async def pull(reference: Reference, work: Work) -> tuple[str, tuple[str, ...]]:
    """The image's id, and the digests of the manifests that led to it."""
    async with aclosing(Repository(reference, anonymous=bool(work.owner))) as repository:
        data, headers = await repository.document(
            f"manifests/{reference.digest or reference.tag or 'latest'}"
        )
        digests = [digest_of(data)]
        if is_digest(claimed := reference.digest or headers.get("Docker-Content-Digest")):
            Descriptor(str(claimed), len(data)).check(digests[0], len(data))
        document = manifests.parse(data)
        while chosen := manifests.choose(document, work.architecture):
            if len(digests) > manifests.DEEPEST_INDEX:
                raise BadImage("its indexes are nested too deeply; do not trust it")
            document = manifests.parse(await _document(repository, "manifests", chosen))
            digests.append(chosen.digest)
        described, blobs = manifests.parts(document)
        work.check(sum(blob.size for blob in blobs))
        data = await _document(repository, "blobs", described)
        config = manifests.read_config(data, work.architecture, len(blobs))

        async def bring(position: int) -> None:
            diff_id = config.layers[position]
            download = _Download(repository, blobs[position], diff_id, work)
            try:
                await download.finish()
                await work.in_thread(download.unpack, diff_id)
            except BadImage:
                download.path.unlink(missing_ok=True)
                raise

        await assemble(config, bring, work)
    return config.id, tuple(digests)


async def _document(repository: Repository, kind: str, wanted: Descriptor) -> bytes:
    data, _ = await repository.document(f"{kind}/{wanted.digest}")
    wanted.check(digest_of(data), len(data))
    return data


class _Download:
    """One blob, in a file that outlives an interruption. The layer's lock guards it."""

    def __init__(self, repository: Repository, blob: Descriptor, diff_id: str, work: Work) -> None:
        self._repository = repository
        self._blob = blob
        self._work = work
        self._label = blob.digest[7:19]
        name = f"{cache.key(work.owner)}-{cache.key(diff_id, blob.digest)}"
        self.path = DOWNLOADS.folder / name
        while not (held := DOWNLOADS.find(name)):
            DOWNLOADS.folder.mkdir(parents=True, exist_ok=True)
            self.path.touch()
        work.held.append(held)
        self._furthest = self._size()

    async def finish(self) -> None:
        carried_on = self._size() > 0
        await self._repository.persist(self._attempt, self._advanced)
        digest = await self._work.in_thread(_digest, self.path)
        if digest != self._blob.digest and carried_on:  # The old part may be what is wrong.
            self.path.write_bytes(b"")
            self._furthest = 0
            return await self.finish()
        return self._blob.check(digest, self._size())

    def unpack(self, diff_id: str) -> None:
        """One step, which a cancellation cannot split: no later pull looks at this file again."""
        layers.add(self.path, diff_id, self._work, self._label)
        self.path.unlink()

    async def _attempt(self) -> None:
        if (done := self._size()) >= (total := self._blob.size):
            return
        headers = {"Range": f"bytes={done}-"} if done else {}
        async with await self._repository.get(f"blobs/{self._blob.digest}", headers) as response:
            carries_on = response.headers.get("Content-Range", "").startswith(f"bytes {done}-")
            if response.status != 200 and not (response.status == 206 and carries_on):
                self.path.write_bytes(b"")
                raise Interrupted("the registry sent the wrong part of a layer")
            with self.path.open("ab" if response.status == 206 else "wb") as file:
                async for piece in response.content.iter_any():
                    if file.tell() + len(piece) > total:
                        raise BadImage(
                            f"the layer {self._blob.digest} is longer than its manifest says; "
                            "do not trust it"
                        )
                    file.write(piece)
                    self._work.progress(self._label, "downloading", file.tell(), total)
        if self._size() < total:
            raise Interrupted("the download was cut short")

    def _advanced(self) -> bool:
        """By enough that a registry cannot keep us trying for ever."""
        before, self._furthest = self._furthest, max(self._furthest, self._size())
        return self._furthest - before > self._blob.size // 100

    def _size(self) -> int:
        return self.path.stat().st_size


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
