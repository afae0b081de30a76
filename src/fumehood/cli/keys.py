"""`fumehood keys`: make, list and revoke the keys of this machine's server."""

import dataclasses
import json
from datetime import datetime
from typing import Any

import click

from fumehood.cli import terminal
from fumehood.cli.flags import json_flag
from fumehood.cli.terminal import say
from fumehood.options import resolve, values
from fumehood.options.rate_limiter import Limit
from fumehood.options.table import OPTIONS
from fumehood.server import policy
from fumehood.server.keys import Key, Keys, KeyStore, digest, server_folder
from fumehood.server.policy import LIMITS

_QUOTAS = {
    "max_running": "Sandboxes running or paused at once",
    "max_sandboxes": "Sandboxes stored",
    "max_snapshots": "Snapshots stored",
}


@click.group("keys")
def command() -> None:
    """Manage the keys of the server under this FUMEHOOD_HOME. A running one follows at once.

    If [server] in the config file has a `state_namespace`, they are the keys of its replicas.
    """


def _store() -> Keys:
    from fumehood.cli import serve

    if not (namespace := serve.state_namespace()):
        return KeyStore(server_folder())
    serve.require_kubernetes(options := resolve({}))
    from fumehood.server.replicas.objects import SharedKeys

    return SharedKeys(options, namespace)


def _bounds(create: click.Command) -> click.Command:
    for name, what in _QUOTAS.items():
        help = f"{what}; {getattr(Key, name)} by default."
        create.params.append(
            click.Option([f"--{name.replace('_', '-')}"], metavar="COUNT", help=help)
        )
    for option in map(OPTIONS.__getitem__, LIMITS):
        help = f"The highest `{option.name}` that it may ask for."
        create.params.append(click.Option([option.flag], metavar=option.metavar, help=help))
    return create


@_bounds
@command.command("create", short_help="Make a key, and print it once.")
@click.argument("name")
@click.option("--allow", multiple=True, metavar="RULE", help="Let its sandboxes ask to reach this.")
@click.option("--deny", multiple=True, metavar="RULE", help="Refuse this to all its sandboxes.")
@click.option(
    "--grant",
    multiple=True,
    metavar="OPTION[=VALUE]",
    help="Let it set an option that reaches the host: mounts=/srv/data, image=python:*, docker.",
)
@click.option("--max-snapshot-space", metavar="SIZE", help="Files in snapshots; 100g by default.")
@click.option("--rate", metavar="RATE", help="Requests: 600/m, or by default 100 a second.")
@click.option("--burst", metavar="COUNT", help="Requests at once; by default, two seconds' worth.")
@click.option("--replace", is_flag=True, help="Take the place, and the sandboxes, of the key NAME.")
@json_flag
def create(name: str, replace: bool, as_json: bool, **flags: Any) -> None:
    """Make the key NAME and print it. Only its hash is kept. It has no network unless allowed."""
    given = {name: value for name, value in flags.items() if value is not None}
    limits = {it: OPTIONS[it].parse(given[it], OPTIONS[it].flag) for it in LIMITS if it in given}
    with values.called("the key"):
        pace = Limit.checked(given.get("rate", Key.rate), given.get("burst"))
    key = Key(
        name=name,
        allow=OPTIONS["allow"].parse(given["allow"], "--allow"),
        deny=OPTIONS["deny"].parse(given["deny"], "--deny"),
        grants=tuple(dict.fromkeys(it for text in given["grant"] for it in policy.parse(text))),
        limits=limits,
        rate=pace.rate or Key.rate,
        burst=pace.burst if "burst" in given else max(2 * pace.burst, 10),
        **{quota: _count(quota, given[quota]) for quota in _QUOTAS if quota in given},
    )
    if space := given.get("max_snapshot_space"):
        size = OPTIONS["disk"].parse(space, "--max-snapshot-space")
        key = dataclasses.replace(key, max_snapshot_space=size)
    store = _store()
    secret = store.create(key, replacing=replace)
    if as_json:
        made = next(it for it in store.read() if it.sha256 == digest(secret))
        click.echo(json.dumps({**_shown(made), "key": secret}))
    else:
        click.echo(secret)
        say("keep this key now; it cannot be shown again")


@command.command("ls", short_help="List the keys.")
@json_flag
def list_keys(as_json: bool) -> None:
    """List the stored keys, and what each may do. One from FUMEHOOD_API_KEY is not stored."""
    keys = _store().read()
    if as_json:
        click.echo(json.dumps(list(map(_shown, keys))))
        return
    heading = ("NAME", "STATE", "CREATED", "RUNNING", "RATE", "NETWORK", "GRANTS")
    click.echo("\n".join(terminal.table(heading, map(_row, keys), shorten=False)))


@command.command("revoke", short_help="Shut a key out.")
@click.argument("name")
@click.option("--destroy", is_flag=True, help="Have the server remove its sandboxes and snapshots.")
def revoke(name: str, destroy: bool) -> None:
    """Refuse the key NAME from now on, close its connections and stop its sandboxes."""
    _store().revoke(name, destroy=destroy)


def _count(name: str, value: str) -> Any:
    with values.called(f"--{name.replace('_', '-')}"):
        return values.count(0, 10**9)(value)


def _shown(key: Key) -> dict[str, Any]:
    hidden = ("sha256", "former_grants", "destroy")
    return {name: value for name, value in dataclasses.asdict(key).items() if name not in hidden}


def _row(key: Key) -> tuple[str, ...]:
    return (
        key.name,
        "revoked" if key.revoked else "active",
        f"{datetime.fromtimestamp(key.created):%Y-%m-%d %H:%M}",
        str(key.max_running),
        f"{key.rate:.3g}/s",
        ", ".join(key.allow) or "none",
        ", ".join(key.grants) or "none",
    )
