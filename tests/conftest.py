"""Fixtures that run one test on every back end, and keep the tests out of the user's own state.

A back end that is missing is skipped with the reason. It is a failure instead where CI=true, and
where FUMEHOOD_TEST_REQUIRE_ENGINES is set, as scripts/test does once it has started the engines.
"""

import functools
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import attached
import exhaustive
import on_any
import on_daytona
import on_e2b
import on_kubernetes
import on_microvm
import on_remote
import pytest

from fumehood.client import endpoints
from fumehood.errors import FumehoodError

CHECKOUT = Path(__file__).parent.parent
KEYWORDS = {
    "native": {"backend": "native"},
    "docker": {"backend": "docker"},
    "gvisor": {"backend": "gvisor"},
    "runsc": {"backend": "docker", "runtime": "runsc"},
    "attached": {"backend": "attached"},
}
# Each is a module with keywords(), why_unavailable() and LEFT_OUT. They run only in the slow tier,
# and only the two suites.
SLOW_BACKENDS = {"kubernetes": on_kubernetes, "microvm": on_microvm, "remote": on_remote}
SLOW_BACKENDS |= {"e2b": on_e2b, "daytona": on_daytona}
KNOWN = [*KEYWORDS, *SLOW_BACKENDS]
if on_any.OPTIONS:
    SLOW_BACKENDS["chosen"] = on_any
BACKENDS = ["chosen"] if on_any.OPTIONS else KNOWN
if _image := os.environ.get("FUMEHOOD_TEST_NATIVE_IMAGE"):
    KEYWORDS["native"]["image"] = _image
# gVisor takes as long as the other two together, so its other tests are in the slow tier.
ALWAYS_ON_GVISOR = {"test_boundary", "test_run", "test_processes", "test_interpreter"}
EMULATED = ("test_microvm", "test_native_vm")
START_ENGINES = "as root, run scripts/engines start"


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests marked slow")
    parser.addoption("--exhaustive", action="store_true", help="with --all, leave nothing out")


def pytest_configure(config):
    # Here and not in a fixture, so that it holds while test modules are imported.
    patch = pytest.MonkeyPatch()
    # A background job or nohup ignores these, and the tests' children would inherit that.
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    for marker in ("slow(*backends): runs only with --all", "backends(*names): runs only on these"):
        config.addinivalue_line("markers", marker)
    config.addinivalue_line("markers", "timing: it races a clock, so it gets a second try")
    config.addinivalue_line("markers", "emulated: it keeps a core busy with QEMU")
    folder = tempfile.mkdtemp(prefix="fumehood-tests-")
    config.add_cleanup(functools.partial(shutil.rmtree, folder, ignore_errors=True))
    config.add_cleanup(functools.partial(attached.stop_daemon, f"{folder}/home"))
    config.add_cleanup(patch.undo)
    config.add_cleanup(on_remote.stop)
    patch.setitem(endpoints.ELSEWHERE, "attached", "attached:endpoint")
    for name in list(os.environ):
        if name.startswith("FUMEHOOD_") and not name.startswith(("FUMEHOOD_TEST", "FUMEHOOD_BASE")):
            patch.delenv(name)
    # No test may reach the user's own cluster or cloud account.
    if not on_any.OPTIONS:
        patch.setenv("KUBECONFIG", f"{folder}/no-kubeconfig")
        for name in [name for name in os.environ if name.startswith(("E2B_", "DAYTONA_"))]:
            patch.delenv(name)
    patch.setenv("FUMEHOOD_HOME", f"{folder}/home")
    patch.setenv("XDG_CONFIG_HOME", f"{folder}/config")
    if not os.environ.get("DOCKER_HOST") or "FUMEHOOD_TEST_IMAGE" not in os.environ:
        private = _private_engine_variables()
        if private and os.environ.get("DOCKER_HOST", "") in ("", private["DOCKER_HOST"]):
            for name, value in private.items():
                patch.setenv(name, value)


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    for marker in metafunc.definition.iter_markers("parametrize"):
        names = marker.args[0]
        if "backend" in (names.replace(",", " ").split() if isinstance(names, str) else names):
            return
    metafunc.parametrize("backend", BACKENDS, indirect=True, scope="session")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    # Every test gets all three back ends and loses some here: pytest groups tests by a
    # parameter's position, so shorter lists would make it rebuild shared sandboxes.
    items[:] = [item for item in items if _runs_on_its_backend(item)]
    items.sort(key=lambda it: it.path.stem != "test_microvm_docker")  # It is the longest.
    for item in items:
        if _backend_of(item) == "microvm":  # The first to need a disk or a saved machine makes it.
            item.add_marker(pytest.mark.timeout(900))
        if _backend_of(item) == "microvm" or item.path.stem.startswith(EMULATED):
            item.add_marker("emulated")
    for flag, needs_it in (("--all", _is_slow), ("--exhaustive", _is_exhaustive)):
        if not config.getoption(flag):
            config.hook.pytest_deselected(items=list(filter(needs_it, items)))
            items[:] = [item for item in items if not needs_it(item)]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    error = call.excinfo and call.excinfo.value
    if error and ((on_any.MAY_REFUSE and on_any.is_refusal(error)) or _needs_a_cgroup(error)):
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, str(error))
    return report


def _needs_a_cgroup(error):
    """An ordinary account may have none. For root, that is a failure."""
    is_refusal = isinstance(error, FumehoodError) and re.search("(no|without a) cgroup", str(error))
    return is_refusal and os.geteuid() != 0 and os.environ.get("FUMEHOOD_TEST_SETTING") != "cgroup"


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    # Here, so that it holds for the sandboxes that fixtures share too.
    os.environ.pop("FUMEHOOD_TIMEOUT", None)
    if _backend_of(item) == "microvm":
        os.environ["FUMEHOOD_TIMEOUT"] = "240"
    marker = item.get_closest_marker("backends")
    if marker and "backend" not in item.fixturenames:
        for name in marker.args:
            _require_backend(name)


@pytest.fixture(scope="session")
def backend(request):
    """Each of KNOWN, or those that a `backends` marker names. "runsc" is gVisor under Docker."""
    if request.param == "attached":
        _require_backend("native")
        return attached.NATIVE
    if request.param == "remote":
        _require_backend("native")
        return on_remote.NATIVE
    _require_backend(request.param)
    return request.param


@pytest.fixture(scope="session")
def options(backend):
    """The keywords that choose `backend`. They are shared: copy them to add more."""
    if backend is on_remote.NATIVE:
        return dict(on_remote.keywords())
    if backend in SLOW_BACKENDS:
        return SLOW_BACKENDS[backend].keywords()
    return dict(KEYWORDS["attached" if backend is attached.NATIVE else backend])


@pytest.fixture(scope="session")
def rich_options(backend, options):
    """Like `options`, with gcc, make, git, curl, pip, npm, numpy, pandas, matplotlib and Pillow."""
    if backend in ("native", "gvisor", "e2b"):  # The tests' E2B makes native sandboxes.
        return dict(options)
    return {**options, "image": _testbed("IMAGE")}


@pytest.fixture(scope="session")
def testbed():
    """Looks up FUMEHOOD_TEST_<name> of `scripts/engines env`, as in testbed("BUSYBOX_IMAGE")."""
    return _testbed


def _testbed(name):
    variable = f"FUMEHOOD_TEST_{name}"
    return os.environ.get(variable) or _missing(f"{variable} is not set: {START_ENGINES}")


def _is_slow(item):
    if _backend_of(item) in SLOW_BACKENDS:
        return True
    if _backend_of(item) == "attached" and item.path.stem not in attached.ALWAYS:
        return True
    on_gvisor = _backend_of(item) == "runsc" or (
        _backend_of(item) == "gvisor" and item.path.stem not in ALWAYS_ON_GVISOR
    )
    slow = item.iter_markers("slow")
    return on_gvisor or any(not it.args or _backend_of(item) in it.args for it in slow)


def _is_exhaustive(item):
    files = exhaustive.FILES.get(_backend_of(item), ())
    return item.path.stem in files or item.name in exhaustive.TESTS


def _backend_of(item):
    return item.callspec.params.get("backend") if hasattr(item, "callspec") else None


def _runs_on_its_backend(item):
    if "FUMEHOOD_TEST_ENGINE" in os.environ and _backend_of(item) != "docker":
        return False  # Under scripts/test-engines, the others would only repeat CI.
    if on_any.ON_PODMAN and item.originalname in on_any.NOT_ON_PODMAN:
        return False
    if on_any.OPTIONS and _backend_of(item) != "chosen":
        return False
    if _backend_of(item) == "attached":
        return attached.covers(item)
    marker = item.get_closest_marker("backends")
    if slow := SLOW_BACKENDS.get(_backend_of(item)):
        is_suite = item.path.parent.name in ("contract", "containment")
        case = item.name.replace(f"[{_backend_of(item)}-", "[")
        names = {item.path.stem, item.originalname, case}
        if not (is_suite or marker) or names & slow.LEFT_OUT.keys():
            return False
    if marker is None:
        return True
    if not marker.args or set(marker.args) - set(KNOWN):
        raise pytest.UsageError(f"{item.nodeid}: backends() takes some of {', '.join(KNOWN)}")
    return _backend_of(item) in (None, *marker.args)


def _require_backend(name):
    if reason := _why_unavailable(name):
        _missing(f"{name}: {reason}")


def _missing(reason):
    if os.environ.get("CI") == "true" or os.environ.get("FUMEHOOD_TEST_REQUIRE_ENGINES"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def _private_engine_variables():
    if sys.platform != "linux" or not (CHECKOUT / "scripts").exists():
        return {}
    found = subprocess.run([CHECKOUT / "scripts/engines", "env"], capture_output=True, text=True)
    return dict(word.split("=", 1) for word in shlex.split(found.stdout) if word != "export")


@functools.cache
def _why_unavailable(name):
    """Asks the machine and starts no sandbox, so that a bug of ours cannot become a skip."""
    if name in SLOW_BACKENDS:
        return SLOW_BACKENDS[name].why_unavailable()
    if name == "gvisor" and not shutil.which("runsc"):
        return f"runsc is not on PATH: {START_ENGINES}"
    if name in ("native", "gvisor"):
        if sys.platform != "linux":
            return "it needs Linux"
        probe = ["unshare", "--user", "--map-root-user", "--mount", "--net", "true"]
        if shutil.which("unshare") and subprocess.run(probe, capture_output=True).returncode:
            return "this user may not make user namespaces; see `fumehood doctor`"
        return None
    runtimes, failure = _engine_runtimes()
    if failure:
        return f"{failure} (or, {START_ENGINES})"
    if name == "runsc" and "runsc" not in runtimes:
        return f"the engine has no runsc runtime: {START_ENGINES}"
    return None


@functools.cache
def _engine_runtimes():
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    from fumehood.backends.docker.engine import engine_report
    from fumehood.errors import BackendUnavailable

    # In a thread, since this one may have an event loop of pytest-asyncio's.
    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(asyncio.run, engine_report()).result().runtimes, None
        except BackendUnavailable as error:
            return (), str(error)
