"""client.py PLATFORM OPTIONS HOST PORT: uses each feature, and prints those that were refused."""

import contextlib
import io
import json
import sys
import urllib.request
import warnings
from pathlib import Path, PureWindowsPath

import library

platform, options, host, port = sys.argv[1], json.loads(sys.argv[2]), *sys.argv[3:]
library.pretend(platform)

import fumehood.cli  # noqa: E402
from fumehood import Credential, Sandbox  # noqa: E402
from fumehood.cli.app import group  # noqa: E402


@contextlib.contextmanager
def unless_refused(feature):
    try:
        yield
    except fumehood.FumehoodError as error:
        assert "Linux or macOS" in str(error) or "WSL" in str(error), error
        print(feature, flush=True)


Path("folder").mkdir()
Path("folder/a").write_text("old")
more = {
    "allow": [f"{host}:{port}"],
    "hosts": {host: "127.0.0.1"},
    "credentials": [Credential(host, "x-api-key", "0123456789", plain_http=True)],
    "functions": {"twice": lambda n: 2 * n},
    "hooks": repr,
    "timeout": 100,
}
with Sandbox(**options, **more) as box:
    box.files.write(PureWindowsPath("in", "file"), "text")
    assert [it.text for it in box.files.grep("ex")] == [box.exec("cat in/file").stdout]
    assert not box.files.exists("missing")
    assert box.run("twice(21)").value == "42"
    fetch = f"import urllib.request as u; u.urlopen('http://{host}:{port}/echo').read()"
    assert "*" * 10 in box.run(fetch).value
    server = box.spawn(["python3", "-m", "http.server", "8000"], tty=True)
    assert urllib.request.urlopen(box.expose(8000, wait=90).url + "/in/file").read() == b"text"
    server.kill()
    assert box.exec("sleep 60", timeout=0.1).status == "timeout"
    box.pause()
    box.resume()
    assert box.stats().processes
    assert "text" in fumehood.tools.create_tools(box).call("read_file", path="in/file")
    with unless_refused("trees"):
        box.files.upload("folder", "up")
        box.files.download("up", "down")
        assert Path("down/a").read_text() == "old"
    with unless_refused("snapshots"):
        snapshot = box.snapshot()
        snapshot.export("snapshot.tar")
        snapshot.delete()
        fumehood.import_snapshot("snapshot.tar", **options).delete()

# Only Linux can watch an engine's volume, and a workspace is on one.
warnings.filterwarnings("ignore", "the docker back end cannot enforce `disk`")
with unless_refused("workspace"), Sandbox(**options, workspace="folder") as box:
    box.exec("printf new > a")
    assert "+new" in box.diff()
    box.apply()
    assert Path("folder/a").read_text() == "new"

if options["backend"] != "remote":  # A server keeps its own log.
    with unless_refused("audit"):
        fumehood.run("", **options, audit="audit.jsonl")
        assert fumehood.audit.verify("audit.jsonl").records

# On macOS the daemon's client asks for a socket option that Linux does not have.
if (platform, options["backend"]) != ("darwin", "docker"):
    with unless_refused("names"):
        Sandbox.open(platform, **options).destroy()

with contextlib.redirect_stdout(io.StringIO()) as shown:
    for name in group.list_commands(None):
        group.get_command(None, name)
    group.main(["--help"], standalone_mode=False)
assert "serve" in shown.getvalue()
assert not [it for it in sys.modules if it.startswith("fumehood.backends.native.")]

flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
sys.argv[1:] = ["run", *flags, "-c", "print(6 * 7)"]
fumehood.cli.main()
