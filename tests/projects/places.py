"""Where a project comes from, and the two places in which it runs."""

import functools
import hashlib
import json
import os
import subprocess
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

import fumehood

CACHE = Path(os.environ.get("FUMEHOOD_TESTBED", "/var/tmp/fumehood-testbed"), "projects")
SECONDS = 1800
# Nobody has this id, so it owns no file or process of the machine's. Setup scripts run as it too.
ACCOUNT = 1_899_000_000
AS_ACCOUNT = f"setpriv --reuid {ACCOUNT} --regid {ACCOUNT} --clear-groups"
ENVIRONMENT = {"PATH": "/usr/bin:/usr/sbin", "LANG": "C.UTF-8", "CFLAGS": "-O0 -g0"}
_APT = f"-o Dir::Etc::SourceParts={CACHE}/apt/sources -o Dir::Etc::SourceList=/dev/null"
_APT += f" -o Dir::State::Lists={CACHE}/apt/lists -o Dir::Cache={CACHE}/apt"
# Each leaves the source in ./project, with what its tests need from the same registry.
_FETCH = {
    "debian": f"apt-get {_APT} source -qq $name && mv $name-$version*/ project",
    # Debian's package of a crate is the crate's source.
    "crate": """
        apt-get download -qq librust-$name-dev && dpkg -x ./*.deb .
        mv usr/share/cargo/registry/$name-$version project
    """,
    "npm": """
        npm pack --silent $name@$version && tar xf ./*.tgz && mv package project
        npm install --silent --ignore-scripts --no-audit --prefix needs $needs
        mv needs/node_modules project
    """,
    "pypi": """
        pip="python3 -m pip download --quiet"
        $pip --no-deps --no-binary $name $name==$version
        tar xf ./*.tar.gz && mv ./*-$version project
        $pip --only-binary :all: --dest project/.wheels $needs
    """,
}
# An ordinary machine, but that it has no network and its own processes, /tmp and accounts.
_OUTSIDE = f"""
    ip link set lo up; hostname localhost
    for folder in /tmp /dev/shm /home /run; do mount -t tmpfs tmpfs $folder; done
    echo tester:x:{ACCOUNT}:{ACCOUNT}::/home/tester:/bin/bash | cat /etc/passwd - >/run/passwd
    echo tester:x:{ACCOUNT}: | cat /etc/group - >/run/group
    mount --bind /run/passwd /etc/passwd; mount --bind /run/group /etc/group
    install -d -o {ACCOUNT} -g {ACCOUNT} /home/tester
    export HOME=/home/tester USER=tester
    {AS_ACCOUNT} env --default-signal setsid --wait bash -c "$0"; exit
"""
_apt_lock = threading.Lock()


def install(packages):
    query = ["dpkg-query", "--show", "--showformat=${Package} ${db:Status-Status}\n", *packages]
    found = subprocess.run(query, capture_output=True, text=True).stdout.splitlines()
    if missing := [it for it in packages if f"{it} installed" not in found]:
        apt = ["apt-get", "-qq", "-o", "DPkg::Lock::Timeout=300"]
        subprocess.run([*apt, "update"], check=False)
        quiet = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        subprocess.run(
            [*apt, "install", "--no-install-recommends", *missing], env=quiet, check=True
        )


def digest(*parts):
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:12]


def fetch(project):
    """The folder that has the source as `project`. It is downloaded once."""
    registry, name, version = project["source"].split()
    needs = project.get("needs", "")
    folder = CACHE / f"{name}-{version}-{digest(registry, needs)}"
    if folder.exists():
        return folder
    if registry == "debian":
        with _apt_lock:
            _list_debians_sources()
    with _scratch() as scratch:
        variables = {"name": name, "version": version, "needs": needs, "HOME": scratch}
        subprocess.run(
            [*AS_ACCOUNT.split(), "bash", "-euo", "pipefail", "-c", _FETCH[registry]],
            env=os.environ | ENVIRONMENT | variables,
            cwd=scratch,
            check=True,
            capture_output=True,
            text=True,
        )
        whole = Path(tempfile.mkdtemp(dir=scratch))
        os.rename(f"{scratch}/project", whole / "project")
        subprocess.run(["chown", "-hR", "0:0", whole], check=True)
        whole.rename(folder)
    return folder


@functools.cache
def _list_debians_sources():
    for name in ("sources", "lists/partial"):
        (CACHE / "apt" / name).mkdir(parents=True, exist_ok=True)
    binaries = Path("/etc/apt/sources.list.d/debian.sources").read_text()
    release = binaries.partition("\n\n")[0]  # Without the security updates, which come and go.
    (CACHE / "apt/sources/debian.sources").write_text(release.replace(": deb\n", ": deb-src\n"))
    subprocess.run(["apt-get", *_APT.split(), "-qq", "update"], check=True)


@contextmanager
def _scratch():
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        os.chown(folder, ACCOUNT, ACCOUNT)
        yield folder


def outside(source, script):
    """The script's output and errors."""
    with _scratch() as scratch:
        subprocess.run(["cp", "-a", source, scratch], check=True)
        subprocess.run(["chown", "-hR", f"{ACCOUNT}:{ACCOUNT}", scratch], check=True)
        unshare = ["unshare", "--net", "--uts", "--ipc", "--pid", "--mount-proc", "--kill-child"]
        done = subprocess.run(
            [*unshare, "bash", "-ec", _OUTSIDE, script],
            cwd=f"{scratch}/project",
            env=ENVIRONMENT,
            input="",
            capture_output=True,
            errors="replace",
            timeout=SECONDS,
        )
    return done.stdout, done.stderr


def inside(source, script):
    """The default sandbox, with room for a build."""
    room = {"timeout": SECONDS, "memory": "4g", "pids": 1024, "max_output": "32m"}
    with fumehood.Sandbox(backend="native", workspace=source, toolchains=False, **room) as box:
        result = box.exec(["bash", "-c", script], env=ENVIRONMENT)
    return result.stdout, result.stderr
