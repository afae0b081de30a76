"""Which files of a workspace are kept from the sandbox, in every mode."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from fumehood import home
from fumehood.backends.base import WORKSPACE
from fumehood.options.layers import user_config_path
from fumehood.workspace.folder import KEYS_IN_HOME, is_within, join, read_start
from fumehood.workspace.ignored import Patterns

ENVIRONMENT = "an environment file"
PRIVATE_KEY = "a private key"
TOKENS = "stored credentials"
GIT_CREDENTIALS = "credentials in git's settings; the rest of the file is there"
GIT_SIGNING = "git's signing, for which there is no key inside; the rest of the file is there"
OURS = "fumehood's own state or settings"
BY_OPTION = "matches `withhold`"
UNREADABLE = "cannot be read"

_NAMES = {
    ENVIRONMENT: ".env .envrc .flaskenv .dev.vars .renviron local.settings.json",
    PRIVATE_KEY: "id_rsa id_dsa id_ecdsa id_ed25519 id_ecdsa_sk id_ed25519_sk",
    TOKENS: """.npmrc .pypirc .netrc _netrc .git-credentials .gitcookies .authinfo .pgpass
        .pg_service.conf .my.cnf .mylogin.cnf .htpasswd .vault-token .vault_pass .vault_pass.txt
        .vault-pass .vault_password .vault-password .s3cfg .boto .dockercfg .databrickscfg
        .sentryclirc .terraformrc terraform.rc credentials.tfrc.json terraform.tfvars .ftpconfig
        application_default_credentials.json .credentials.json kaggle.json token.pickle kubeconfig
        rclone.conf key.properties keystore.properties .secret .secrets .secrets.toml .secrets.yaml
        .secrets.yml .secrets.json secrets.tfvars secrets.auto.tfvars""",
}
_EXTENSIONS = {
    ENVIRONMENT: "env",
    PRIVATE_KEY: "key p12 pfx pkcs12 ppk jks bks keystore keytab",
    TOKENS: "tfstate kubeconfig kdbx publishsettings secret secrets",
}
_BY_NAME = {name: reason for reason, names in _NAMES.items() for name in names.split()}
_BY_EXTENSION = {name: reason for reason, names in _EXTENSIONS.items() for name in names.split()}
_ENVIRONMENT_STARTS = (".env.", ".env-", ".env_", ".envrc.", ".dev.vars.")
# By the name of the folder, then of the file; "*" is the whole folder.
_BY_PLACE = {
    ".ssh": ("*",),
    ".gnupg": ("*",),
    ".aws": ("credentials", "config"),
    ".docker": ("config.json",),
    ".kube": ("config",),
    ".cargo": ("credentials", "credentials.toml"),
    ".gem": ("credentials",),
    ".streamlit": ("secrets.toml",),
    ".huggingface": ("token",),
    ".m2": ("settings.xml", "settings-security.xml"),
    ".vscode": ("sftp.json",),
    "gh": ("hosts.yml",),
}
# What editors and people add to the name of a copy.
_COPY_ENDINGS = ("~", "#", ".bak", ".backup", ".old", ".orig", ".save", ".swp", ".local")
# Only the ending: schema-registry.key and .env.email-template are no samples.
_SAMPLE = re.compile(
    r"(?:\.|^\.env[-_])(?:example|sample|template|tmpl|tpl|dist|defaults|schema)\Z"
)

# Only files like these are opened. A key quoted in source code or a manual is left alone.
_MAY_HOLD_A_KEY = frozenset(("pem", "asc", "json", "p8", "pk8", "priv", "private", "crt", "ovpn"))
_KEY_BYTES = 32 << 10
_KEY = re.compile(
    rb'(?:^|"private_key"\s*:\s*")-----BEGIN [A-Z0-9 ]*PRIVATE KEY(?: BLOCK)?-----'
    rb"|^AGE-SECRET-KEY-1|^PuTTY-User-Key-File-",
    re.MULTILINE,
)

# Names that harmless files have too, such as the translations in locales/en/auth.json.
_MAY_HOLD_A_TOKEN = re.compile(
    r"(?:auth|tokens?|credentials|client_secrets?.*)\.json|\.yarnrc\.yml|bunfig\.toml|pip\.conf"
)
_TOKEN = re.compile(
    rb'(?im)"(?:http-basic|github-oauth|gitlab-token|bearer)"\s*:\s*{\s*"'
    rb'|(?:"(?:client_secret|refresh_token|access_token|\w*api_key)"\s*:|\bnpmAuth\w+:|\btoken =)'
    rb"[ \t]*[\"']?[\w./+=:-]{16}|://[^/\s:]+:[^/\s$]+@"
)

_GIT_SETTINGS = ("config", "FETCH_HEAD", "credentials", ".git-credentials")
_GITS_OWN = ("objects", "refs", "logs", "hooks", "info", "modules", "worktrees", "lfs", "rr-cache")
_OBJECT_NAME = re.compile("[0-9a-f]{38,64}")
_REF_OR_LOG = re.compile(rb"[0-9a-f]{40}\n\Z|[0-9a-f]{40,64} [0-9a-f]{40,64} |ref: refs/|\Z")
_GIT_BYTES = 16 << 20
# Over HTTP the user's name alone is often the token. Over SSH it is needed, and harmless.
_URL_LOGIN = re.compile(
    rb"(?i)(?<=http://)[^/\s]+@|(?<=https://)[^/\s]+@|(?<=://)[^/\s:]*:[^/\s]*@"
)
_SETTING = rb"(?im)^([ \t]*(?:\[[^\n]*?\][ \t]*)?)"
_SECRET_SETTING = re.compile(
    _SETTING + rb"(?:extraheader|helper|[\w-]*(?:token|password|pass|secret|apikey))"
    rb"[ \t]*=(?:\\\r?\n|[^\n])*"
)
_SIGNING = re.compile(
    _SETTING + rb"(?:gpgsign|forcesignannotated)\b(?![ \t]*=[ \t]*(?:false|no|off|0))[^\n]*"
)


@dataclass(frozen=True)
class Withheld:
    """A file or folder of the workspace that the sandbox does not get."""

    path: str
    reason: str
    _stand_in: bytes | None = field(default=None, repr=False, compare=False)
    """What the sandbox gets in its place, where only a part of a file is secret."""


class Sieve:
    """Picks out what is withheld, a folder at a time. A folder stands for all that it holds."""

    def __init__(self, root: str, withhold: Sequence[str], *, is_git: bool = False) -> None:
        """With `is_git`, the root is a git folder, in which anything else may lie too."""
        self._gits_own = _GITS_OWN if is_git else ()
        self._root = os.path.realpath(root)
        self._patterns = Patterns(_spellings(withhold, root)) if withhold else None
        self._private = _private_places(self._root)
        self._let_in: set[str] = set()
        self._is_root = os.geteuid() == 0
        self._found: dict[str, Withheld] = {}

    def found(self) -> list[Withheld]:
        return [self._found[path] for path in sorted(self._found)]

    def withholds(self, path: str) -> bool:
        """Whether a pattern keeps a folder out, even one that is not there."""
        return bool(self._patterns and self._patterns.verdict(path, folder=True))

    def sift(self, folder: str, entries: list[os.DirEntry[str]] | None) -> None:
        """Note what is withheld among `entries`, and take it out unless it has a stand-in."""
        if entries is None:
            self._found[folder] = Withheld(folder, UNREADABLE)
            return
        in_git = "/.git/" in f"/{folder}/" or folder.partition("/")[0] in self._gits_own
        place = dict.fromkeys(_BY_PLACE.get(folder.rpartition("/")[2], ()), TOKENS)
        place |= self._private.get(folder, {})
        entries[:] = [entry for entry in entries if self._passes(folder, entry, place, in_git)]

    def _passes(
        self, folder: str, entry: os.DirEntry[str], place: Mapping[str, str], in_git: bool
    ) -> bool:
        is_folder = entry.is_dir(follow_symlinks=False)
        reason = None
        if self._patterns:
            path = join(folder, entry.name)
            verdict = self._patterns.verdict(path, folder=is_folder)
            if verdict is False or (verdict is None and folder in self._let_in):
                if is_folder:
                    self._let_in.add(path)
                return True
            # A broad pattern such as "*.pack" or "config" must not break the repository.
            reason = BY_OPTION if verdict and not in_git else None
        # Code in a `direct` workspace can move a folder of secrets into one that it calls .git.
        if in_git and (is_folder or not _is_stray_secret(entry)):
            self._scrub(folder, entry)
            return True
        reason = reason or place.get(entry.name)
        if is_folder:
            reason = reason or (TOKENS if _BY_PLACE.get(entry.name) == ("*",) else None)
        else:
            reason = reason or _reason(entry)
        if reason is None and self._unreadable(entry):
            reason = UNREADABLE
        if reason is None:
            # Code can delete a HEAD, but not the other.
            if entry.name.startswith(_GIT_SETTINGS) and any(
                os.path.lexists(f"{self._root}/{folder}/{it}") for it in ("HEAD", "objects/info")
            ):
                self._scrub(folder, entry)  # Git's folder, under another name.
            return True
        path = join(folder, entry.name)
        if not entry.is_symlink():
            self._found[path] = Withheld(path, reason)
            return False
        # A link holds no secret itself, and cannot be covered by a mount. Its target may.
        target = os.path.realpath(entry.path)
        if is_within(target, self._root) and os.path.isfile(target):
            path = os.path.relpath(target, self._root)
            if not _SAMPLE.search(os.path.basename(target).lower()):
                self._found[path] = Withheld(path, reason)
        return True

    def _unreadable(self, entry: os.DirEntry[str]) -> bool:
        if self._is_root or entry.is_symlink():
            return False
        return not os.access(entry.path, os.R_OK | os.X_OK if entry.is_dir() else os.R_OK)

    def _scrub(self, folder: str, entry: os.DirEntry[str]) -> None:
        # The log of a clone or a pull can quote the URL as it was typed.
        if entry.name.startswith(_GIT_SETTINGS) or "/logs/" in f"{folder}/":
            data = read_start(entry.path, _GIT_BYTES)
            clean = unsigned = without_logins(data)
            if entry.name.startswith("config"):
                clean = _SECRET_SETTING.sub(rb"\1", clean)
                unsigned = _SIGNING.sub(rb"\1", clean)
            if unsigned != data:
                path = join(folder, entry.name)
                reason = GIT_SIGNING if clean == data else GIT_CREDENTIALS
                self._found[path] = Withheld(path, reason, unsigned)


def without_logins(text: bytes) -> bytes:
    return _URL_LOGIN.sub(b"", text)


def _spellings(patterns: Sequence[str], root: str) -> Iterator[str]:
    """A path as a shell completes it would match nothing as a pattern, and the secret go in."""
    real = os.path.realpath(root)
    for pattern in patterns:
        sign, path = "!" * pattern.startswith("!"), os.path.expanduser(pattern.removeprefix("!"))
        yield pattern
        for top in (".", os.path.abspath(root), real, WORKSPACE):
            if path.startswith(f"{top}/"):
                path = path.removeprefix(top)
                yield sign + path
                break
        # The walk follows no link, so it meets what is behind one under another path.
        named = os.path.normpath(f"{real}/{path}")
        if not sign and (end := os.path.realpath(named)) != named and end.startswith(f"{real}/"):
            yield end.removeprefix(real)


def _private_places(root: str) -> dict[str, dict[str, str]]:
    """The user's keys and our own files that lie in `root`: the reason, by folder and name."""
    paths = {os.path.expanduser(f"~/{name}"): TOKENS for name in KEYS_IN_HOME.split()}
    ours = (home.state_folder(), home.cache_folder(), os.path.dirname(user_config_path()))
    paths |= {str(path): OURS for path in ours if path}
    places: dict[str, dict[str, str]] = {}
    for path, reason in paths.items():
        if (real := os.path.realpath(path)).startswith(f"{root}/"):
            folder, _, name = real[len(root) + 1 :].rpartition("/")
            places.setdefault(folder, {})[name] = reason
    return places


def _is_stray_secret(entry: os.DirEntry[str]) -> bool:
    """In git's folder, where a branch may have a name such as `fix.env`."""
    if _OBJECT_NAME.fullmatch(entry.name) or _reason(entry) not in (ENVIRONMENT, PRIVATE_KEY):
        return False
    return not _REF_OR_LOG.match(read_start(entry.path, 256))


def _reason(entry: os.DirEntry[str]) -> str | None:
    name = entry.name.lower()
    if name.endswith(_COPY_ENDINGS):
        original = name.strip("#~") if name[-1] in "#~" else name.rpartition(".")[0]
        if reason := _reason_in_name(original):
            return reason
    if reason := _reason_in_name(name):
        return reason
    if _MAY_HOLD_A_TOKEN.fullmatch(name) and _TOKEN.search(read_start(entry.path, _KEY_BYTES)):
        return TOKENS
    stem, _, extension = name.rpartition(".")
    suspect = not stem or extension in _MAY_HOLD_A_KEY or name.startswith("id_")
    suspect = suspect or name.endswith(_COPY_ENDINGS) or (extension == "txt" and "key" in stem)
    return PRIVATE_KEY if suspect and _holds_a_key(read_start(entry.path, _KEY_BYTES)) else None


def _reason_in_name(name: str) -> str | None:
    stem, _, extension = name.rpartition(".")
    reason = _BY_NAME.get(name) or (_BY_EXTENSION.get(extension) if stem else None)
    if reason is None and name.startswith(_ENVIRONMENT_STARTS):
        reason = ENVIRONMENT
    return reason if reason and not _SAMPLE.search(name) else None


def _holds_a_key(data: bytes) -> bool:
    return (b"KEY" in data or b"PuTTY" in data) and _KEY.search(data) is not None
