"""Runs each page's snippets in order, in one folder, as a reader would. See manual_pages.py."""

import contextlib
import doctest
import io
import os
import re
import secrets
import subprocess
import sysconfig

import attached
import pytest
from manual_pages import INDEX, PAGES, SERVER, snippets
from network_servers import host_network_variables
from server_process import serving

pytestmark = [pytest.mark.backends("native"), pytest.mark.timeout(600)]
# Their snippets run the tests and the benchmarks themselves.
ABOUT_THE_CHECKOUT = {"CONTRIBUTING.md", "testing.md", "performance.md", "limits.md"}
REACHES_OUT = r"(?m)^\s*(sudo|pip|docker|kubectl|helm)\b|https?://(?!127\.0\.0\.1|localhost)"


def pages():
    for page in PAGES:
        needs = {snippet.needs for snippet in snippets(page) if snippet.runs}
        if needs and page.name not in ABOUT_THE_CHECKOUT:
            marks = [pytest.mark.slow] if INDEX in needs else []
            yield pytest.param(page, needs, id=page.name, marks=marks)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture
def reader(needs, request, tmp_path, monkeypatch):
    """An empty folder and a state of its own, with what the page says that it needs."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    variables = {
        "PATH": f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}",
        "FUMEHOOD_HOME": str(tmp_path / "home"),
        "FUMEHOOD_BACKEND": "native",
        "FUMEHOOD_TIMEOUT": "5m",  # The machine may be busy.
        "PYTHONWARNINGS": "ignore::UserWarning",
        "API_KEY": secrets.token_hex(),
        "SIGNING_KEY": secrets.token_hex(),
    }
    if INDEX not in needs:
        for name in host_network_variables():
            monkeypatch.delenv(name)
    if SERVER in needs:
        running = request.getfixturevalue("server")
        variables |= dict.fromkeys(("FUMEHOOD_URL", "E2B_API_URL", "E2B_SANDBOX_URL"), running.url)
        variables |= dict.fromkeys(("FUMEHOOD_API_KEY", "E2B_API_KEY"), running.key)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    yield
    attached.stop_daemon(variables["FUMEHOOD_HOME"])


def shell(script):
    assert not re.search(REACHES_OUT, script), "say what this snippet needs: it must not run here"
    words = ["bash", "-e", "-o", "pipefail", "-c", script]
    ran = subprocess.run(
        words, input="", stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    return ran.returncode, ran.stdout


def is_shown(shown, output):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    return doctest.OutputChecker().check_output(shown, output, flags)


@pytest.mark.filterwarnings("ignore::fumehood.ProtectionWarning")
@pytest.mark.parametrize(("page", "needs"), list(pages()))
def test_snippets_do_what_the_page_shows(page, needs, reader):
    names = {"__name__": "__main__"}
    for snippet in snippets(page):
        if snippet.file:
            with open(snippet.file, "w") as file:
                file.write(snippet.text)
        elif not snippet.runs:
            continue
        elif snippet.language == "python":
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile(snippet.text, snippet.place, "exec"), names)
            output = printed.getvalue()
            assert is_shown(snippet.shown or "", output), f"{snippet.place} printed:\n{output}"
        elif snippet.language == "sh":
            status, output = shell(snippet.text)
            assert status == 0, f"{snippet.place} failed:\n{output}"
            assert is_shown(snippet.shown or "...", output), f"{snippet.place} printed:\n{output}"
        else:
            for command, shown in snippet.commands():
                status, output = shell(command)
                assert is_shown(shown, output), f"{snippet.place}: {command} printed:\n{output}"
                # A failure that the page shows ends with a line of fumehood's.
                assert status == 0 or shown.splitlines()[-1].startswith("fumehood: ")


def test_other_output_than_that_shown_is_found():
    assert is_shown("port ... is open", "port 80 is open\n")
    assert not is_shown("42", "43\n") and not is_shown("", "42\n") and not is_shown("42", "")
