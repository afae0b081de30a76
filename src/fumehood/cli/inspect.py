"""`fumehood inspect`: all that is stored about named sandboxes."""

from functools import cache
from typing import Any

import click

from fumehood.cli import naming
from fumehood.client.background import call
from fumehood.rpc.messages import Describe


@naming.place_flags
@click.command("inspect")
@naming.names_argument
@click.option("--json", is_flag=True, expose_value=False, help="It is JSON in any case.")
def command(names: tuple[str, ...], **flags: Any) -> int:
    """Print a JSON list, with each sandbox's state, labels and options. No secret is among them."""
    site, found = naming.Site(flags), []

    @cache
    def listed() -> dict[str, dict[str, Any]]:
        return {it.name: vars(it) for it in site.sandboxes()}

    def from_server(name: str) -> dict[str, Any]:
        if name not in listed():
            raise naming.missing(name)
        with site.attach(name) as box:
            assert box._async._proxy
            described = call(box._async._proxy.perform(Describe()))
        return listed()[name] | {"options": described.options["options"]}

    def describe(name: str) -> None:
        found.append(from_server(name) if site.is_far else site.record(name).as_json())

    exit_code = naming.each(naming.checked(names), describe)
    naming.print_json(found, indent=2)
    return exit_code
