"""What a fork of the guest does: shed all that is the guest's, read its job, and become it."""

from __future__ import annotations

import errno
import gc
import marshal
import os
import resource
import sys

from ..shared import linux
from ..shared.linux import signal
from . import python_main, scripts, state, trees

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

CONTROL_FD = 3
CANNOT_RUN = 126
NOT_FOUND = 127
_NICE = 19  # The guest shares the CPU quota, and must answer however busy the code is.

# Variables that take effect only as an interpreter starts, which a fork is too late for.
_READ_AT_START = ("PYTHON", "LD_", "LC_", "LANG", "HOME", "MALLOC_", "GLIBC_", "TZ")

_can_spawn = True

_INTERPRETERS = {
    "python": [
        "python",
        "-c",
        "exec(compile(__import__('os').environ.pop('FUMEHOOD_DRIVER'), '<fumehood>', 'exec'),"
        " {'__name__': '_driver'})",
    ],
    "javascript": [
        "node",
        "--expose-internals",
        "-e",
        "require('vm').runInThisContext(process.env.FUMEHOOD_DRIVER, '<fumehood>')"
        "(require, (name) => import(name))",
    ],
    "bash": [
        "bash",
        "-c",
        "exec bash --norc --noprofile --noediting +H +o history -i 0<&3 3<&- 251>&2 2>/dev/null",
    ],
}


def encode(job: dict[str, Any]) -> bytes:
    data = marshal.dumps(job)
    return len(data).to_bytes(4, "big") + data


def become(descriptors: tuple[int, int, int, int], tag: int) -> NoReturn:
    """`descriptors` become standard input, output and error, and `CONTROL_FD`."""
    try:
        leave_guest(descriptors, tag)
        if state.setup.get("spare"):
            from . import rehearsal

            rehearsal.as_child()
        _run(marshal.loads(_read_exactly(int.from_bytes(_read_exactly(4), "big"))))
    except OSError as error:
        subject = f"{os.fsdecode(error.filename)}: " if error.filename else ""
        _fail(CANNOT_RUN, f"{subject}{error.strerror}")
    except Exception as error:
        _fail(CANNOT_RUN, f"{type(error).__name__}: {error}")
    finally:
        os._exit(CANNOT_RUN)  # Whatever happened, never return into the guest's loop.


def leave_guest(
    descriptors: tuple[int, int, int, int], tag: int, user: tuple[int, int, list[int]] | None = None
) -> None:
    gc.freeze()  # The guest's objects must not be finalised here: their descriptors get reused.
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for fd in state.setup.get("join", ()):
        os.write(fd, b"0")
    if "sudo" in state.setup:
        from . import sudo

        sudo.become(*user or state.setup["sudo"]["user"])
    for number, fd in enumerate(descriptors):
        os.dup2(fd, number)
    linux.close_above(CONTROL_FD)
    os.setsid()
    trees.wear(tag)
    os.nice(_NICE)
    _lower_limits()
    if "seccomp" in state.setup:
        linux.load_seccomp(state.setup["seccomp"])
    if "agent" in state.setup:
        from . import keeper

        keeper.become_agent(lambda: _prefer_for_memory_kill(os.getpid()))
    else:
        # Only now that it is confined, with the stream closed, may others look into it.
        linux.prctl(linux.PR_SET_DUMPABLE, 1)
        _prefer_for_memory_kill(os.getpid())


def can_start_directly(job: dict[str, Any]) -> bool:
    """Whether the job is a plain command, and no confinement has to be applied from within it."""
    return (
        _can_spawn
        and "script" not in job
        and not (job["tty"] or job.get("user") or job.get("bare"))
        and state.setup.keys().isdisjoint(("join", "seccomp", "max_tasks", "agent", "sudo"))
        and job["env"].keys().isdisjoint(("PATH", "FUMEHOOD_FUNCTIONS_FOLDER"))
        # Code could stop the child before its exec, and with it the guest and its poll.
        and ("watch_memory" not in state.setup or _is_alone())
    )


def _is_alone() -> bool:
    """All code descends from the guest, so with no child there is none."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return True
    return False


def start_directly(job: dict[str, Any], descriptors: tuple[int, ...], tag: int) -> int:
    """What `become` does, from the guest. Copying Python only to exec triples a command's cost."""
    global _can_spawn
    argv = job.get("argv") or [_shell(), "-c", job["shell"]]
    trees.wear(tag)  # To hand it down. Tags only fall, so the guest can always take the next.
    _lower_limits()
    before = os.getcwd()
    os.chdir(job["cwd"])
    try:
        pid = os.posix_spawnp(
            argv[0],
            argv,
            {**os.environ, **job["env"], "PWD": os.getcwd()},
            file_actions=[(os.POSIX_SPAWN_DUP2, descriptors[fd], fd) for fd in range(3)],
            setsid=True,
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
        )
    except NotImplementedError:  # No `setsid` in a Python built for an old libc, as conda's are.
        _can_spawn = False
        raise OSError(errno.ENOSYS, "posix_spawn") from None
    finally:
        os.chdir(before)
    try:
        os.setpriority(os.PRIO_PGRP, pid, _NICE)
    except OSError:
        pass  # It has ended already.
    _prefer_for_memory_kill(pid)
    return pid


def _prefer_for_memory_kill(pid: int) -> None:
    try:
        linux.write_file(f"/proc/{pid}/oom_score_adj", "1000")
    except OSError:
        pass  # It only steers the kill away from the guest.


def _lower_limits() -> None:
    # One byte, as 0 would still start the host's crash handler.
    linux.lower_limit(resource.RLIMIT_CORE, 1)
    if "max_tasks" in state.setup:
        # gVisor goes on counting the guest for the user that it started as.
        ours = ("user" not in state.setup) + ("carrier" in state.setup)
        linux.lower_limit(resource.RLIMIT_NPROC, state.setup["max_tasks"] + ours)
    if "stored" in state.setup:
        linux.lower_limit(resource.RLIMIT_FSIZE, state.setup["stored"][0])


def _read_exactly(size: int) -> bytes:
    pieces = []
    while size:
        pieces.append(os.read(CONTROL_FD, size))
        if not pieces[-1]:
            os._exit(CANNOT_RUN)
        size -= len(pieces[-1])
    return b"".join(pieces)


def _run(job: dict[str, Any]) -> NoReturn:
    if "driver" not in job and not job.get("control"):
        os.close(CONTROL_FD)
    if "call" in job:  # The guest's own work that may take for ever: "module.function".
        module, function = job["call"].split(".")
        getattr(__import__(f"{__package__}.{module}", fromlist=[function]), function)(job)
        os._exit(0)
    if job.get("terminal"):
        _take_terminal(job["terminal"])
    # A fork has a copy of the guest's memory, which the agent must not see.
    needs_exec = "agent" in state.setup or any(
        name.startswith(_READ_AT_START) or (name in os.environ and name != "PATH")
        for name in job["env"]
    )
    if job.get("bare"):
        os.environ.clear()
    if job.get("user"):
        from . import users

        try:
            users.become(job["user"])
        except LookupError as error:
            _fail(CANNOT_RUN, str(error))
    os.environ.update(job["env"])
    os.chdir(job["cwd"])
    os.environ["PWD"] = os.getcwd()

    if folder := job["env"].get("FUMEHOOD_FUNCTIONS_FOLDER"):
        from . import functions

        is_python = job.get("script", job).get("language") == "python"
        functions.offer(folder, here=is_python and not needs_exec)
    if "driver" in job:
        _interpret(job["language"], job["driver"], needs_exec)
    if "shell" in job:
        execute([_shell(), "-c", job["shell"]])
    if "argv" in job:
        execute(job["argv"])
    script = job["script"]
    if script["language"] == "python" and not needs_exec:
        own = scripts.own_place(script, job["code"])
        try:
            path = own or scripts.save(script, job["code"])
        except OSError:
            path = script["name"]  # On a full disk, code that makes room must still run.
        python_main.run(path, job["code"], script["args"], is_own=bool(own), last=job["last"])
    execute(scripts.command(script, job["code"], _shell()))


def _interpret(language: str, driver: str, needs_exec: bool) -> NoReturn:
    """Become an interpreter, which takes cells from `CONTROL_FD` until it is killed."""
    if language == "python" and not needs_exec:
        from .drivers import python

        python_main.start_afresh([""])
        exec(driver.rpartition("\n")[2], vars(python))  # The line that the host adds.
    # Not as an argument, where `ps` would show it and `pgrep -f` would match its words.
    os.environ["FUMEHOOD_DRIVER"] = driver
    program, *arguments = _INTERPRETERS[language]
    execute([sys.executable if language == "python" else program, *arguments])


def _take_terminal(path: str) -> None:
    import fcntl
    import termios

    terminal = os.open(path, os.O_RDWR | os.O_NOCTTY)
    fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
    for number in range(3):
        os.dup2(terminal, number)
    os.close(terminal)
    os.environ.setdefault("TERM", "xterm-256color")


def _shell() -> str:
    return "/bin/bash" if os.access("/bin/bash", os.X_OK) else "/bin/sh"


def execute(argv: list[str], by: str = "fumehood") -> NoReturn:
    # Python ignores these two, and exec would hand that on.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    name = argv[0]
    folders = [""] if "/" in name else os.environ.get("PATH", os.defpath).split(":")
    failure = None
    for folder in folders:
        try:
            os.execv(os.path.join(folder, name), argv)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR):
                failure = failure or error
    if failure:
        _fail(CANNOT_RUN, f"{name}: {failure.strerror}", by)
    _fail(NOT_FOUND, f"{name}: command not found", by)


def _fail(code: int, message: str, by: str = "fumehood") -> NoReturn:
    os.write(2, os.fsencode(f"{by}: {message}\n"))
    os._exit(code)
