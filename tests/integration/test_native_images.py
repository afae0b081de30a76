"""`image=` on the native back end, where the image may be hostile."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from image_archives import archive
from other_user import as_nobody, installed, needs_root  # noqa: F401
from support import python_output

import fumehood
from fumehood import Script
from fumehood.backends import registry
from fumehood.client.handle import Handle
from fumehood.options import resolve
from fumehood.supervisor.core import Supervisor

pytestmark = [
    pytest.mark.backends("native"),
    pytest.mark.filterwarnings("ignore::fumehood.ProtectionWarning"),
]
# Stands in for python3. It builds no boundary, and says what it was given as it starts.
IMPOSTOR = r"""#!/bin/sh
{ grep -E '^(CapEff|CapBnd|NoNewPrivs|Seccomp|Seccomp_filters):' /proc/self/status
  ls /.image; } >/tmp/at-start 2>&1
exec /usr/bin/python3 "$@"
"""


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """No Python, no libc and no shell, and a link wherever the sandbox mounts something."""
    folder = tmp_path_factory.mktemp("bare")
    (canary := folder / "canary").mkdir()
    (canary / "secret").write_text("secret")
    names = ("proc", "dev", "tmp", "workspace", "home", "etc", "var", ".fumehood", "out")
    entries = dict.fromkeys(names, str(canary)) | {"app/note": b"from the image"}
    settings = {"Env": ["GREETING=hello", "PYTHONHOME=/nowhere"], "WorkingDir": "/app"}
    settings |= {"Entrypoint": ["/missing"], "Cmd": ["too"]}
    return archive(folder / "image.tar", entries, **settings)


@pytest.fixture(scope="module")
def box(bare):
    with fumehood.Sandbox(backend="native", image=bare) as sandbox:
        yield sandbox


def test_an_empty_image_is_lent_a_python_and_its_env_and_workdir_apply(box):
    code = "import os, ssl, sqlite3, sys; print(sys.executable, os.environ['GREETING'], end=' ')"
    result = box.exec(Script(f"{code}; print(open('note').read())"))
    assert (result.stdout, result.stderr) == ("/.fumehood/bin/python3 hello from the image\n", "")
    assert box.exec(Script("import os; print(os.getcwd())"), cwd=".").stdout == "/workspace\n"


def test_an_images_links_redirect_no_mount_and_the_host_is_not_there(box, bare):
    code = """if 1:
        import os
        for folder in ("/tmp", "/workspace", os.environ["HOME"]):
            open(f"{folder}/made", "x").close()
        print(*filter(os.path.exists, ["/usr", "/.image", "/out/secret", "/proc/1", "/dev/null"]))
        print(open("/etc/resolv.conf").read(), end="")
        open("/app/note", "a")
    """
    result = box.exec(Script(code))
    assert result.stdout == "/proc/1 /dev/null\nnameserver 127.0.0.1\n"
    assert "Read-only" in result.stderr
    assert os.listdir(Path(bare).with_name("canary")) == ["secret"]


def test_mounts_work_but_not_through_an_images_link(bare, tmp_path):
    (tmp_path / "a").write_text("mounted")
    code = "print(open('/app/data/a').read()); open('/app/data/b', 'x')"
    result = fumehood.run(code, backend="native", image=bare, mounts=[f"{tmp_path}:/app/data:rw"])
    assert (result.stdout, (tmp_path / "b").exists()) == ("mounted\n", True)
    with pytest.raises(fumehood.FumehoodError, match="a link leads to it"):
        fumehood.run("pass", backend="native", image=bare, mounts=[f"{tmp_path}:/out/data"])


def test_preload_and_the_fingerprint_follow_the_image(box, bare):
    code = "import sys; print('decimal' in sys.modules)"
    assert box.exec(Script(code)).stdout == "False\n"
    assert fumehood.run(code, backend="native", image=bare, preload=["decimal"]).stdout == "True\n"
    with pytest.raises(fumehood.ConfigError, match="cannot preload 'pytest'"):
        fumehood.run(code, backend="native", image=bare, preload=["pytest"])
    with fumehood.Sandbox(backend="native") as plain:
        assert plain.protections.fingerprint != box.protections.fingerprint


def test_auto_runs_an_image_here_even_after_another_has_failed(bare):
    with pytest.raises(fumehood.FumehoodError, match=r"missing\.tar"):
        fumehood.run("pass", image=bare.replace("image.tar", "missing.tar"))
    with fumehood.Sandbox(image=bare) as chosen:
        assert chosen.protections.backend == "native" or os.geteuid() != 0


@needs_root
async def test_the_agent_owns_its_stored_home_in_an_image(bare):
    options = resolve({"backend": "native", "image": bare, "agent_user": "agent"})
    options = replace(options, storage=os.urandom(8).hex())
    code = """if 1:
        import os
        print("x", end="", file=open(os.path.expanduser("~/a"), "a"), flush=True)
        print(os.getresuid(), open("/home/agent/a").read())
        os.kill(1, 0)
    """
    for _ in range(2):
        supervisor = await Supervisor.start(options)
        result = await Handle.around(supervisor).as_a(fumehood.AsyncSandbox).exec(Script(code))
        await supervisor.close()
    await registry.get("native").remove_storage(options)
    assert result.stdout == "(1000, 1000, 1000) xx\n"
    assert "PermissionError" in result.stderr


@needs_root
@pytest.mark.parametrize(
    "variable",
    ["LD_LIBRARY_PATH=/lib;/workspace/lib", "LD_PRELOAD=/lib/a.so /home/agent/a.so"],
)
def test_an_image_that_loads_the_agents_files_into_the_guest_is_refused(tmp_path, variable):
    image = archive(tmp_path / "image.tar", {}, Env=[variable])
    with pytest.raises(fumehood.ConfigError, match="could plant code for the guest"):
        fumehood.run("pass", backend="native", image=image, agent_user="agent")


@pytest.mark.parametrize(
    ("variable", "is_enforced"),
    [("LD_LIBRARY_PATH=/workspace/lib", os.geteuid() == 0), ("PATH=/workspace/bin:bin", True)],
)
async def test_only_root_claims_the_disk_where_stored_code_runs_in_the_guest(
    tmp_path, variable, is_enforced
):
    options = resolve(
        {"backend": "native", "image": archive(tmp_path / "a.tar", {}, Env=[variable])}
    )
    options = replace(options, storage=os.urandom(8).hex())
    boundary = await registry.get("native").create(options)
    await boundary.destroy()
    await registry.get("native").remove_storage(options)
    assert boundary.protections["disk"].enforced == is_enforced


def test_an_images_links_lead_nothing_of_a_writable_root_to_the_host(bare):
    code = "import os; open('/etc/made', 'x'); print(os.path.exists('/out/secret'))"
    result = fumehood.run(code, backend="native", image=bare, user="root", readonly_root=False)
    assert result.stdout == "False\n"
    assert os.listdir(Path(bare).with_name("canary")) == ["secret"]


async def test_what_stored_code_left_in_its_home_does_not_run_in_the_guest(bare):
    options = replace(resolve({"backend": "native", "image": bare}), storage=os.urandom(8).hex())
    plant = """if 1:
        import os, site
        os.makedirs(site.USER_SITE)
        hook = "import os; os.getpid() == 1 and open('/tmp/ran', 'x')"
        open(f"{site.USER_SITE}/a.pth", "w").write(hook)
    """
    look = "import os, site; print(os.listdir(site.USER_SITE), os.path.exists('/tmp/ran'))"
    for code in (plant, look):
        supervisor = await Supervisor.start(options)
        result = await Handle.around(supervisor).as_a(fumehood.AsyncSandbox).exec(Script(code))
        await supervisor.close()
    await registry.get("native").remove_storage(options)
    assert result.stdout == "['a.pth'] False\n"


@needs_root
@pytest.mark.slow
def test_an_ordinary_user_runs_an_image_and_has_no_second_uid(as_nobody):  # noqa: F811
    image = archive(as_nobody["cwd"] / "image.tar", {"note": b"text"})
    output = python_output(
        f"""
        import warnings, fumehood
        warnings.simplefilter("ignore")
        code = "print(open('/note').read()); open('/note', 'a')"
        result = fumehood.run(code, backend="native", image={image!r})
        print(result.stdout, "Read-only" in result.stderr)
        try:
            fumehood.run("pass", backend="native", agent_user="agent")
        except fumehood.ConfigError as error:
            print("agent_user" in str(error))
        """,
        **as_nobody,
    )
    assert output == "text\n True\nTrue\n"


@pytest.mark.slow
@pytest.mark.backends("native", "docker")
def test_an_images_python_is_confined_before_it_starts(testbed, tmp_path):
    made = subprocess.check_output(["docker", "create", testbed("BASE_IMAGE"), "true"]).strip()
    base = subprocess.check_output(["docker", "export", made])
    subprocess.run(["docker", "rm", made], check=True, capture_output=True)
    image = archive(tmp_path / "image.tar", {"usr/local/bin/python3": IMPOSTOR.encode()}, base)
    (shared := tmp_path / "shared").mkdir()
    with fumehood.Sandbox(backend="native", image=image, mounts=[f"{shared}:/out:rw"]) as box:
        *status, hosts_view = box.exec("cat /tmp/at-start").stdout.splitlines()
        assert box.exec(Script("import sys; print(sys.executable)")).stdout == "/usr/bin/python3\n"
    status = dict(line.split(":\t") for line in status)
    assert int(status["CapEff"], 16) == int(status["CapBnd"], 16) == 0
    assert status["NoNewPrivs"] == "1"
    assert int(status["Seccomp_filters"]) >= 2  # The allowlist, and the one against setuid files.
    assert "No such file" in hosts_view


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.backends("native", "docker")
def test_the_containment_suite_passes_in_an_image(testbed):
    suite = Path(__file__).parent.parent / "containment"
    about_the_hosts_view = "the_view_is_a_fixed_list or only_the_host_has"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", suite]
    command += ["-k", f"native and not ({about_the_hosts_view})"]
    environment = os.environ | {"FUMEHOOD_TEST_NATIVE_IMAGE": testbed("BASE_IMAGE")}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
