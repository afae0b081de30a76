"""`Tokens`: short-lived proof, for the owner's service, of which sandbox is calling."""

import os
import re
import time
from collections.abc import Mapping
from typing import Any

from fumehood.errors import ConfigError, PolicyDenied
from fumehood.options import values

_ALGORITHM = "HS256"
_ISSUER = "fumehood"
_SECRET_BYTES = range(32, 4097)  # RFC 7518 asks for a key as long as the hash.
_LONGEST_AUDIENCE = 256
_LONGEST_TOKEN = 8192
_LONGEST_LIFETIME = 86400
_CLOCK_SKEW = 60
_FIELDS = ("audience", "from", "lifetime")
_EXAMPLE = "audience=api.example.com,from=VARIABLE"


class Tokens:
    """Lets the code ask for tokens that name its sandbox, signed with `secret`.

    Each is for `audience`, and is good for `lifetime`. The secret never enters the sandbox.
    """

    __slots__ = ("_secret", "audience", "lifetime")

    def __init__(self, secret: str, *, audience: str, lifetime: float | str = 300) -> None:
        self._secret = _checked_secret(secret)
        self.audience = _checked_audience(audience)
        with values.called("the tokens' lifetime"):
            seconds = values.duration(lifetime)
        if seconds is None or not 1 <= seconds <= _LONGEST_LIFETIME:
            raise ConfigError("the tokens' lifetime must be from 1 second to 24 hours, such as 5m")
        self.lifetime = int(seconds)

    def __repr__(self) -> str:
        return f"<tokens for {self.audience}, good for {self.lifetime} s>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("Tokens holds a secret, and cannot be pickled")

    def __deepcopy__(self, memo: object) -> "Tokens":
        return self


def sign(settings: Tokens, sandbox_id: str, name: str | None) -> str:
    import jwt

    now = int(time.time())
    claims = {
        "iss": _ISSUER,
        "aud": settings.audience,
        "sub": sandbox_id,
        "name": name,
        "iat": now,
        "exp": now + settings.lifetime,
        "jti": os.urandom(16).hex(),
    }
    return jwt.encode(claims, settings._secret, _ALGORITHM)


def verify_token(token: str, *, secret: str, audience: str) -> dict[str, Any]:
    """The claims of a sandbox's token: `sub` is its id, and `name` its name, or None.

    Raises `PolicyDenied` if the token is forged, has expired or is for another audience.
    """
    import jwt

    secret, audience = _checked_secret(secret), _checked_audience(audience)
    if not isinstance(token, str) or len(token) > _LONGEST_TOKEN or not token.isascii():
        raise PolicyDenied("that is not a token; ask the sandbox for a new one")
    try:
        claims: dict[str, Any] = jwt.decode(
            token.strip(),
            secret,
            algorithms=[_ALGORITHM],
            audience=audience,
            issuer=_ISSUER,
            leeway=_CLOCK_SKEW,  # For a verifier whose clock is behind. Expiry gets none.
            options={"require": ["exp", "iat", "sub"]},
        )
        if int(claims["exp"]) <= time.time():
            raise jwt.ExpiredSignatureError
    except jwt.ExpiredSignatureError:
        cause = "has expired"
    except jwt.InvalidAudienceError:
        cause = "is for another audience"
    except (jwt.PyJWTError, RecursionError):
        cause = "is damaged, or was not signed with this secret"
    else:
        return claims
    raise PolicyDenied(f"the token {cause}; ask the sandbox for a new one")


def agent_user(value: object) -> str:
    name = value.strip() if isinstance(value, str) else ""
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,31}", name) or name == "root":
        raise ValueError(
            f"must be a user's name other than root, such as agent, not {values.quoted(value)}"
        )
    return name


def tokens(value: object) -> Tokens:
    """From a flag, a variable or a table of a config file. The secret comes from a variable."""
    if isinstance(value, Tokens):
        return value
    if isinstance(value, str):
        parts = (part.partition("=") for part in value.split(",") if part.strip())
        value = {name.strip().lower(): text.strip() for name, _, text in parts}
    # No message quotes a field, since a secret may have been typed in the wrong place.
    if not isinstance(value, Mapping) or not {"audience", "from"} <= set(value) <= set(_FIELDS):
        raise ValueError(f"must look like {_EXAMPLE}; its fields are {', '.join(_FIELDS)}")
    variable = str(value["from"])
    if not (secret := os.environ.get(variable, "").strip()):
        is_name = re.fullmatch(r"[A-Z]+(_[A-Z0-9]+)*", variable) and len(variable) < 32
        named = variable if is_name else "a variable"
        raise ValueError(f"reads its secret from {named}, which is not set; export it first")
    try:
        return Tokens(secret, **{name: value[name] for name in value if name != "from"})
    except ConfigError as error:
        raise ValueError(f"is wrong: {error}") from None


def tokens_object(value: object) -> Tokens:
    """From a keyword, which may come from far away, and so may not name a variable."""
    if not isinstance(value, Tokens):
        raise ConfigError("tokens must be fumehood.Tokens(secret, audience=NAME)")
    return value


def _checked_secret(secret: object) -> str:
    text = secret.strip() if isinstance(secret, str) else ""
    # The library refuses a key that looks like the public half of a pair.
    is_key_file = text.startswith(("ssh-", "ecdsa-", "{")) or "-----BEGIN" in text
    if not text.isprintable() or len(text.encode()) not in _SECRET_BYTES or is_key_file:
        raise ConfigError(
            "the tokens' secret must be one line of random text, of 32 to 4096 bytes; "
            "make one with `openssl rand -hex 32`"
        )
    return text


def _checked_audience(audience: object) -> str:
    text = audience.strip() if isinstance(audience, str) else ""
    if not text or not text.isprintable() or len(text) > _LONGEST_AUDIENCE:
        raise ConfigError(
            f"the tokens' audience must name your service in up to {_LONGEST_AUDIENCE} characters, "
            "such as api.example.com"
        )
    return text
