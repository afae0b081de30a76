"""Keeps the frameworks on loopback and out of the user's folders, and the sandboxes on native."""

import os
import shutil
import sys
import tempfile

import pytest

QUIET = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
}
LOOPBACK = (None, "localhost", "127.0.0.1", "::1")

_stopped = []


def _stay_on_loopback(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in LOOPBACK:
        _stopped.append(host)
        raise OSError(f"these tests may not reach {host}")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="add what CI has no time for")


def pytest_collection_modifyitems(config, items):
    """Inspect's checks of timeouts mostly sleep, so CI runs them in one kind of sandbox."""

    def is_exhaustive(item):
        repeats = item.name.startswith("test_exec_timeout") and "[plain]" not in item.name
        return item.get_closest_marker("exhaustive") or (repeats and "inspect" in item.path.name)

    if not config.getoption("--exhaustive"):
        config.hook.pytest_deselected(items=list(filter(is_exhaustive, items)))
        items[:] = [item for item in items if not is_exhaustive(item)]


def pytest_configure(config):
    folder = tempfile.mkdtemp(prefix="fumehood-tests-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    for name in list(os.environ):
        is_setting = name.startswith(("FUMEHOOD_", "INSPECT_")) and "_TEST_" not in name
        if is_setting or name.lower().endswith("_proxy"):
            del os.environ[name]
    os.environ.update(QUIET, FUMEHOOD_BACKEND="native", FUMEHOOD_HOME=f"{folder}/home")
    for kind in ("CACHE", "CONFIG", "DATA", "STATE"):
        os.environ[f"XDG_{kind}_HOME"] = f"{folder}/{kind.lower()}"
    sys.addaudithook(_stay_on_loopback)


@pytest.fixture(scope="session")
def images():
    """Those of the private engine, from which fumehood copies them."""
    found = {it: os.environ.get(f"FUMEHOOD_TEST_{it.upper()}_IMAGE") for it in ("base", "busybox")}
    if not all(found.values()):
        missing = pytest.fail if os.environ.get("FUMEHOOD_TEST_REQUIRE_ENGINES") else pytest.skip
        missing('as root, run scripts/engines start, and eval "$(scripts/engines env)"')
    return found


@pytest.fixture(autouse=True)
def nothing_tried_to_leave():
    """A framework may swallow the error."""
    yield
    tried, _stopped[:] = list(_stopped), []
    assert tried == []
