"""`fumehood create`: make a named sandbox."""

import contextlib
from typing import Any

import click

from fumehood.cli import naming, publishing
from fumehood.cli.execution import file_flag, read_files, send_files
from fumehood.cli.flags import json_flag, keywords_from, sandbox_flags
from fumehood.cli.networking import publish_flag
from fumehood.cli.review import say_withheld
from fumehood.errors import FumehoodError
from fumehood.options import resolve


@sandbox_flags()
@click.command("create")
@click.argument("word", required=False, metavar="[NAME]")
@click.option("--name", metavar="NAME", help="The same as NAME.")
@file_flag
@publish_flag
@json_flag
def command(
    word: str | None, name: str | None, files: tuple[str, ...], as_json: bool, **flags: Any
) -> None:
    """Make a sandbox that lasts until `fumehood rm`, start it, and print its name.

    Its options are stored with it. Without NAME, one is made up. A name that is taken is an error.

    \b
      fumehood create agent --resources small --label team=search
      fumehood create web --service 'python3 -m http.server 8000' -p 8080:8000
    """
    if word is not None and name is not None:
        raise click.UsageError("Give NAME or --name, not both; an image goes in --image.")
    name = next((it for it in (word, name) if it is not None), naming.made_up("sandbox"))
    options = resolve(keywords_from(flags))
    contents = read_files(files, options.max_file)
    publications = publishing.lasting(flags["publish"], is_far=naming.is_far(options))
    with naming.opened(name, options, exclusive=True) as box:
        try:
            send_files(box, contents)
            ports = publishing.publish(box, publications)
        except BaseException:
            with contextlib.suppress(FumehoodError):
                box.destroy()
            raise
        if options.workspace:
            say_withheld(box)
        outcome = naming.state_of(box) | publishing.described(ports)
    if as_json:
        naming.print_json(outcome)
    else:
        naming.print_lines([name])
