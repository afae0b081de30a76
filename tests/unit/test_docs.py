"""The manual's links lead somewhere, and the tests, names, keywords and flags that it cites exist.

tests/integration/test_manual.py runs the snippets that can run here.
"""

import ast
import contextlib
import importlib.util
import inspect
import json
import re
import shlex
from pathlib import Path

import click
import pytest
from manual_pages import PAGES, ROOT, anchors, code_spans, links, snippets

import fumehood
from fumehood.cli.app import group
from fumehood.cli.contents import SUBCOMMANDS
from fumehood.options import parse_option
from fumehood.options.layers import read_config
from fumehood.options.table import OPTIONS

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
# Of docker, kubectl, pytest, runsc and the like.
DOCKERFILE_FLAGS = ("--from", "--chown", "--chmod", "--link", "--checksum", "--parents")
DOCKERFILE_FLAGS += ("--exclude", "--platform", "--network", "--security", "--device")
OTHERS_FLAGS = {"--overlay2", "--max-sandboxes", "--rm", "--force", "--all", "--ek"}


@each_page
def test_links_lead_to_files_and_headings(page):
    def leads_somewhere(link):
        path, _, anchor = link.partition("#")
        target = (page.parent / path).resolve() if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links(page) if not leads_somewhere(link)] == []


def test_the_readme_lists_every_page():
    listed = {link.partition("#")[0] for link in links(ROOT / "README.md")}
    assert {str(page.relative_to(ROOT)) for page in PAGES} - listed == {"README.md"}


def cited_tests():
    found = (re.findall(r"(tests/[\w/]+\.py)::(\w+)", page.read_text()) for page in PAGES)
    return {pair for pairs in found for pair in pairs}


def test_cited_tests_exist():
    cited = cited_tests()
    assert len(cited) > 20
    assert [pair for pair in cited if f"def {pair[1]}(" not in (ROOT / pair[0]).read_text()] == []


def test_no_promise_rests_on_a_test_that_gets_a_second_try():
    retried = set()
    for path in ROOT.glob("tests/**/test_*.py"):
        tree = ast.parse(path.read_text())
        marks = [it for it in ast.walk(tree) if getattr(it, "attr", None) == "timing"]
        for node in tree.body:
            if found := [it for it in getattr(node, "decorator_list", ()) if it in marks]:
                retried.add((str(path.relative_to(ROOT)), node.name))
                marks.remove(found[0])
        assert not marks, f"{path}: mark each test by itself"
    assert retried and not retried & cited_tests()
    assert [it for it in retried if it[0].startswith("tests/containment")] == []


@each_page
def test_cited_paths_exist(page):
    spans = (span.split()[0].partition("::")[0] for span in code_spans(page) if span.strip())
    paths = [it for it in spans if re.match(r"(tests|scripts|benchmarks|deploy|examples)/", it)]
    assert [path for path in paths if not any(ROOT.glob(path.rstrip("/")))] == []


def test_cited_flags_exist():
    known = {
        flag
        for command in commands_below(group)
        for parameter in command.params
        for flag in (*parameter.opts, *parameter.secondary_opts)
    }
    cited = {
        (page.name, flag)
        for page in PAGES
        for span in code_spans(page)
        if span.startswith(("-", "fumehood "))
        for flag in re.findall(r"(?<!\S)--[a-z][\w-]*", span.partition(" -- ")[0])
    }
    assert len(cited) > 50
    assert {
        it for it in cited if it[1] not in {*known, *OTHERS_FLAGS, *DOCKERFILE_FLAGS, "--help"}
    } == set()


def test_the_reference_has_every_command_and_name():
    def words_in(*names):
        spans = (span for name in names for span in code_spans(ROOT / "docs/reference" / name))
        return set(re.findall(r"\w+", " ".join(spans)))

    assert set(SUBCOMMANDS) - words_in("command.md") == set()
    assert set(fumehood.__all__) - words_in("api.md") == set()


@each_page
def test_snippets_use_what_exists(page, tmp_path):
    for snippet in snippets(page):
        try:
            if snippet.language == "python" and not snippet.runs:
                check_python(snippet.text)
            elif snippet.language == "sh":
                check_shell(snippet.text)
            elif snippet.language == "console":
                check_shell("\n".join(command for command, _ in snippet.commands()))
            elif snippet.language == "json":
                for server in json.loads(snippet.text).get("mcpServers", {}).values():
                    check_shell(shlex.join([server["command"], *server["args"]]))
            elif snippet.language == "toml" and "[project" not in snippet.text:
                (tmp_path / snippet.place.rpartition("/")[2]).write_text(snippet.text)
                read_config(tmp_path / snippet.place.rpartition("/")[2])
        except Exception as error:
            error.add_note(f"in {snippet.place}")
            raise


@pytest.mark.parametrize(
    "code",
    [
        "fumehood.Sandpit()",
        "fumehood.run('', memroy='1g')",
        "fumehood.run('', memory='lots')",
        "with fumehood.Sandbox() as box: box.execute('ls')",
        "box = fumehood.Sandbox.open('a'); box.exec('ls', time=1)",
        "from fumehood.integrations.smolagents import Missing",
    ],
)
def test_a_wrong_python_snippet_is_found(code):
    with pytest.raises((AssertionError, AttributeError, TypeError, fumehood.ConfigError)):
        check_python(code)


@pytest.mark.parametrize(
    "line", ["fumehood walk", "A=1 fumehood run --memroy 1g", "x | fumehood keys create a --nope"]
)
def test_a_wrong_command_is_found(line):
    with pytest.raises((AssertionError, click.UsageError)):
        check_shell(line)


def commands_below(parent):
    for name in parent.list_commands(click.Context(parent)):
        command = parent.get_command(click.Context(parent), name)
        yield command
        if isinstance(command, click.Group):
            yield from commands_below(command)


def check_shell(text):
    for line in text.replace("\\\n", " ").splitlines():
        if "fumehood " not in line:
            continue
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        command = []
        for word in [*lexer, ";"]:
            if word.strip("();<>|&"):
                command.append(word)
                continue
            while command and re.match(r"\w+=", command[0]):
                del command[0]
            for index, it in enumerate(command[:-1]):
                # Further on in a line, it may only be a name, as in `kubectl -n fumehood`.
                if it.endswith("fumehood") and command[index + 1] in SUBCOMMANDS:
                    check_words(group, command[index + 1 :])
                else:
                    assert index or it != "fumehood", f"no such command: {line}"
            command = []


def check_words(command, words):
    if not isinstance(command, click.Group):
        with contextlib.suppress(click.MissingParameter):  # It may come from a `$(...)`.
            command.make_context(command.name, list(words))
    elif below := command.get_command(click.Context(command), words[0]):
        check_words(below, words[1:])
    else:
        default = {"snapshot": "take", "audit": "show"}[command.name]
        check_words(command.commands[default], words)


def check_python(text):
    """Follows names from `fumehood`, and from a variable that holds one of its objects."""
    names = {"fumehood": fumehood}

    def value_of(node):
        match node:
            case ast.Name(name):
                return names.get(name)
            case ast.Attribute(owner, name) if owner := value_of(owner):
                found = getattr(owner, name)
                return found if callable(found) or inspect.ismodule(found) else None
            case ast.Call(called) if called := value_of(called):
                return called if inspect.isclass(called) else getattr(called, "__self__", None)
        return None

    nodes = list(ast.walk(ast.parse(text)))
    for node in nodes:
        match node:
            case ast.ImportFrom(module, aliases) if module.startswith("fumehood"):
                names |= {it.name: imported(module, it.name) for it in aliases}
            case ast.withitem(value, ast.Name(name)) | ast.Assign([ast.Name(name)], value):
                if value_of(value) in (fumehood.Sandbox, fumehood.AsyncSandbox):
                    names[name] = value_of(value)
    for node in nodes:
        value_of(node)
        if isinstance(node, ast.Call) and (called := value_of(node.func)):
            check_keywords(called, node.keywords)


def imported(module, name):
    if not module.startswith("fumehood.integrations."):
        return getattr(importlib.import_module(module), name)
    # The frameworks are not installed here. Each adapter's keywords are the sandbox's.
    assert re.search(rf"class {name}\b", Path(importlib.util.find_spec(module).origin).read_text())
    return lambda *_, **options: None


def check_keywords(called, keywords):
    signature = inspect.signature(called)
    signature.bind_partial(**{it.arg: None for it in keywords if it.arg})
    for keyword in keywords:
        if keyword.arg not in (None, "functions", "config", *signature.parameters):
            assert keyword.arg in OPTIONS, f"no such option: {keyword.arg}"
            if isinstance(keyword.value, ast.Constant):
                parse_option(keyword.arg, keyword.value.value)
