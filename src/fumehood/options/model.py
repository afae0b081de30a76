"""What is said of an option when it is declared, and what the layers pass down beside them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from fumehood.errors import ConfigError

if TYPE_CHECKING:
    from fumehood.options.mounts import Bind
    from fumehood.options.python import HostPython

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40

Parser = Callable[[object], Any]


class Option:
    """One option's declaration. What it leaves unsaid gets the careful answer.

    Text
        `metavar` names the flag's value; with "" the flag is a switch, and with None there is only
        a keyword. That of a list can be `repeated`. `accepts` is the keyword's type, where the
        field's does not show it. `more` follows `help` in the manual, and `unset` describes the
        default there. The order of an `unordered` list means nothing.
    `keyword`
        The keyword's own parser. A keyword may come from far away, so unlike a flag it may not
        name a variable or a module of the host.
    `secret`
        It holds secrets or live objects. It is never shown, and is stored with null for those.
    `sent_to`
        How far it travels: "nobody" (nor is it stored), the "daemon", or a "server" too.
    `key`
        What a server's client may do with it: nothing ("closed"), anything ("open"), go up to its
        key's "limit", which is `most` by default, what its key has a "grant" for, or give
        "objects" but no text. One that is "ignored" means nothing to a server.
    `changes`
        On a named sandbox: "never"; by `update`, either "live" or at the next "start", unless the
        back end can do it sooner; or with each "opener".
    `enforced_by`
        The "backend", which refuses it unless it `honours` it; the "supervisor", and so on every
        back end alike; or the name of the one back end that it configures.
    `confines`
        It bounds what the code may do, and so is part of the audit's policy digest.
    """

    name: str

    # Not a dataclass, since each generated method costs every process a compilation.
    def __init__(
        self,
        default: object,
        parser: Parser,
        metavar: str | None,
        help: str,
        *,
        group: str,
        accepts: str = "",
        more: str = "",
        unset: str = "",
        unordered: bool = False,
        aliases: tuple[str, ...] = (),
        keyword: Parser | None = None,
        secret: bool = False,
        sent_to: Literal["nobody", "daemon", "server"] = "server",
        key: Literal["closed", "open", "limit", "grant", "objects", "ignored"] = "closed",
        most: float | None = None,
        changes: Literal["never", "live", "start", "opener"] = "never",
        enforced_by: str = "backend",
        confines: bool = True,
    ) -> None:
        self.default, self.parser, self.keyword = default, parser, keyword
        self.metavar, self.help, self.group, self.aliases = metavar, help, group, aliases
        self.accepts, self.more, self.unset = accepts, more, unset
        self.repeated, self.unordered = default in ((), {}), unordered
        self.secret, self.sent_to, self.changes = secret, sent_to, changes
        self.key, self.most = key, most
        self.enforced_by, self.confines = enforced_by, confines

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return "FUMEHOOD_" + self.name.upper()

    @property
    def is_size(self) -> bool:
        return self.metavar == "SIZE"

    def parse(self, value: object, called: str | None = None) -> Any:
        """Parse `value`. An error speaks of the option as `called`, the way the user gave it."""
        try:
            return self.parser(value)
        except ValueError as error:
            raise ConfigError(f"{called or self.name} {error}") from None
        except RecursionError:
            raise ConfigError(f"{called or self.name} is nested too deeply; flatten it") from None


def declare(default: object, parser: Parser, metavar: str | None, help: str, **traits: Any) -> Any:
    """A field of `Options` that carries its `Option`."""
    option = Option(default, parser, metavar, help, **traits)
    if default == {}:
        return field(default_factory=dict, repr=not option.secret, metadata={"option": option})
    return field(default=default, repr=not option.secret, metadata={"option": option})


def lazily(module: str, name: str) -> Parser:
    """A parser in another module of this package, which loads only when its option is set."""
    module = f"fumehood.options.{module}"
    return lambda value: getattr(__import__(module, fromlist=[name]), name)(value)


# Never made by itself, and each generated method costs every process a compilation.
@dataclass(frozen=True, kw_only=True, init=False, repr=False, eq=False)
class Internals:
    """What the layers pass down beside the options. No user sets these, and none is public."""

    asked: frozenset[str] = frozenset()
    """Options set by the user or the profile. One of these that cannot hold is an error."""

    binds: "tuple[Bind, ...]" = field(default=(), repr=False)
    """For a back end: `mounts` and a bound workspace, once the supervisor has checked them."""
    storage: str | None = field(default=None, repr=False)
    """For a back end: lower-case hex that names files which outlive the boundary. They are made if
    they are missing: the workspace, the home folder, and the root if it is writable."""
    storage_exists: bool = field(default=False, repr=False)
    """For a back end: whether `storage` has been used, so that its absence is an error."""
    workspace_filled: bool = field(default=False, repr=False)
    """Whether a reviewed workspace's copy comes from storage, a snapshot or a client."""
    capture: str | None = field(default=None, repr=False)
    """For a back end: the name of its `Capture` that a new sandbox, or new storage, starts from."""
    image_holder: str | None = field(default=None, repr=False)
    """For a back end: the capture or storage that may have kept what `image` then stood for."""
    step_layers: tuple[str, ...] | None = field(default=None, repr=False)
    """For `native`: the layers of a build's steps, to lay on the image. Unless it is None, the root
    has none of the sandbox's own folders, and `write_changes` gives all that was written."""
    replaces_workspace: bool = field(default=False, repr=False)
    """Whether a client's folder is about to fill /workspace, so that `snapshot` must not."""
    engine: str | None = field(default=None, repr=False)
    """For a back end: where sandboxes go, as its `locate` found in the client's environment."""
    python: "HostPython | None" = field(default=None, repr=False)
    """For a back end: the Python of the daemon's client. None stands for this process's."""
    as_found: bool = field(default=False, repr=False)
    """For a back end: fetch, build and remove nothing, and refuse if that would be needed."""
    provider_keys: Mapping[str, str] = field(default_factory=dict, repr=False)
    """For the daemon: the client's keys, by their API's address. They are never stored."""
    routing: Mapping[str, str] | None = field(default=None, repr=False)
    """For the daemon: the client's variables for proxies and package indexes. They are never
    stored. None stands for this process's own."""
    built_for: tuple[str, ...] = field(default=(), repr=False)
    """For the sandbox that builds `packages`: the `tainted` folders of the one that gets them."""
    ceiling: tuple[str, ...] | None = field(default=None, repr=False)
    """On a server, the key's own rules. The firewall lets out only what these allow too."""
    process_ceiling: float | None = field(default=None, repr=False)
    """On a server, the key's `max_processes`. It counts every command, however it was started."""
    granted_images: tuple[str, ...] = field(default=(), repr=False)
    """On a server, the images that the key may get by the host's engine, files and logins."""
    identity: tuple[str, str] | None = field(default=None, repr=False)
    """The id and the name of a stored sandbox, which its tokens give."""
    account: str | None = field(default=None, repr=False)
    """Without `agent_user`: the name of the code's user, and so of its home folder."""
    snapshot_store: str | None = field(default=None, repr=False)
    """The folder that snapshots are kept in, if not the user's own. A server has one of its own."""
    owner: str = field(default="", repr=False)
    """On a server, the key's id. Nothing is shared between owners, not even a zygote."""
