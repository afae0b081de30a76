"""Programs are written against these names. One may be added to the list, and none may leave it.

To write the list again: python tests/unit/test_public_names.py > tests/unit/data/public-names.txt
"""

import ast
import dataclasses
import inspect
import re
import typing
from pathlib import Path

import click

import fumehood
from fumehood import audit, tools
from fumehood.cli.app import group
from fumehood.options import OptionKeywords, Options
from fumehood.options.table import OPTIONS
from fumehood.server import api

LISTED = Path(__file__).with_name("data") / "public-names.txt"
ROOT = Path(fumehood.__file__).parent
# Calls return the other classes, so their constructors are no promise.
MADE_BY_CALLERS = """
    AsyncPool AsyncSandbox Credential Job Mount Pool RateLimiter Sandbox Script Service Tokens
    ToolPolicy
"""


def of_callable(name, thing):
    """Each argument, with its place if it has one, and its default."""
    yield name
    parameters = [it for it in inspect.signature(thing).parameters.values() if it.name != "self"]
    for place, it in enumerate(parameters):
        if it.kind is not it.VAR_KEYWORD:
            position = "" if it.kind is it.KEYWORD_ONLY else f"{place}:"
            default = "" if it.default is it.empty else f"={it.default!r}"
            yield f"{name}({position}{it.name}{default})"
        elif (keywords := typing.get_args(it.annotation)) and keywords[0] is not OptionKeywords:
            yield from (f"{name}({keyword}=)" for keyword in keywords[0].__annotations__)
        else:
            yield f"{name}(**{it.name})"


def attributes_set_by(kind):
    """Those that only an instance has."""
    yield from inspect.get_annotations(kind)
    for method in (vars(kind).get(name) for name in ("__init__", "__new__")):
        if inspect.isfunction(method) and not dataclasses.is_dataclass(kind):
            yield from re.findall(r"\bself\.(\w+)(?=:| =|, self)", inspect.getsource(method))


def of_class(name, kind):
    yield name
    if kind.__name__ in MADE_BY_CALLERS.split():
        yield from of_callable(name, kind)
    if issubclass(kind, Exception):
        yield from (f"{name} extends {base.__name__}" for base in kind.__bases__)
    own = [it for it in kind.__mro__ if it.__module__.startswith("fumehood")]
    for member in {key for it in own for key in (*vars(it), *attributes_set_by(it))}:
        if not member.startswith("_"):
            found = getattr(kind, member, None)
            is_method = inspect.isfunction(found) or inspect.ismethod(found)
            yield from of_callable(f"{name}.{member}", found) if is_method else [f"{name}.{member}"]


def of_module(module):
    for name in module.__all__:
        thing, dotted = getattr(module, name), f"{module.__name__}.{name}"
        yield from (of_class if inspect.isclass(thing) else of_callable)(dotted, thing)


def of_adapter(path):
    """From the source, since the frameworks are not installed. Their interfaces fix the methods."""
    for kind in ast.parse(path.read_text()).body:
        if isinstance(kind, ast.ClassDef) and not kind.name.startswith("_"):
            yield (name := f"fumehood.integrations.{path.stem}.{kind.name}")
            given = next(it.args for it in kind.body if getattr(it, "name", "") == "__init__")
            yield from (f"{name}({place}:{it.arg})" for place, it in enumerate(given.args[1:]))
            yield from (f"{name}({it.arg})" for it in given.kwonlyargs)
            yield from [f"{name}(**{given.kwarg.arg})"] if given.kwarg else ()


def of_options():
    defaults = Options()
    yield from (
        f"option {it}={getattr(defaults, it, None)!r}" for it in OptionKeywords.__annotations__
    )
    for option in OPTIONS.values():
        yield from (f"option {it}" for it in (option.flag, *option.aliases, option.variable))


def of_command(name, command):
    yield name
    flags = {flag for it in command.params if isinstance(it, click.Option) for flag in it.opts}
    shared = {spelling for it in OPTIONS.values() for spelling in (it.flag, *it.aliases)}
    if shared <= flags:
        flags = flags - shared | {"[every option]"}
    yield from (f"{name} {flag}" for flag in flags)
    arguments = [it for it in command.params if isinstance(it, click.Argument)]
    for place, it in enumerate(arguments):
        word = f"argument {place}{'...' if it.nargs < 0 else ''}"
        yield f"{name} <{word}>" if it.required else f"{name} [{word}]"
    if isinstance(command, click.Group):
        context = click.Context(command)
        for below in command.list_commands(context):
            yield from of_command(f"{name} {below}", command.get_command(context, below))


def of_schema(name, schema):
    """The fields and fixed values below a part of the OpenAPI file."""
    if isinstance(schema, list):
        for part in schema:
            yield from of_schema(name, part)
    elif isinstance(schema, dict):
        if "$ref" in schema:
            yield f"{name}: {schema['$ref'].rpartition('/')[2]}"
        if schema.get("in") == "query":
            yield (name := f"{name}?{schema['name']}")
        yield from (f"{name}={value}" for value in schema.get("enum", ()))
        for field, part in schema.get("properties", {}).items():
            yield f"{name}.{field}"
            yield from of_schema(f"{name}.{field}", part)
        yield from of_schema(name, [schema[key] for key in schema if key != "properties"])


def of_routes():
    """test_server.py checks that the file lists the routes that are served."""
    document = api.document()
    for kind in ("schemas", "parameters"):
        for name, schema in document["components"][kind].items():
            yield from of_schema(f"JSON {name}", schema)
    for path, methods in document["paths"].items():
        for method in methods.keys() - {"parameters"}:
            yield (name := f"HTTP {method.upper()} {path}")
            route = methods[method]
            yield from of_schema(name, [methods.get("parameters"), route.get("parameters")])
            yield from of_schema(f"{name} body", route.get("requestBody"))
            for status in route["responses"].keys() - {"default"}:
                yield f"{name} {status}"
                yield from of_schema(f"{name} {status}", route["responses"][status])


def public_names():
    for module in (fumehood, audit, tools):
        yield from of_module(module)
    for path in ROOT.glob("integrations/[a-z]*.py"):
        yield from of_adapter(path)
    yield from of_options()
    yield from of_command("$ fumehood", group)
    yield from of_routes()


def test_the_public_names_are_those_listed():
    listed, found = set(LISTED.read_text().splitlines()), set(public_names())
    assert sorted(listed - found) == [], "programs that use these would break"
    assert sorted(found - listed) == [], f"if these are meant to be public, add them to {LISTED}"


def test_type_checkers_see_the_names_that_load_lazily():
    source = (ROOT / "__init__.py").read_text()
    declared = re.findall(r"from ([\w.]+) import (\w+) as \2", source)
    loaded = [(getattr(fumehood, name).__module__, name) for name in fumehood.__all__]
    assert sorted(declared) == sorted(loaded)


if __name__ == "__main__":
    print(*sorted(set(public_names())), sep="\n")
