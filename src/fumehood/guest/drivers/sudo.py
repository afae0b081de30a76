"""`sudo` in a sandbox: hands its streams to the guest, which starts the command. See ../sudo.py."""

from __future__ import annotations

import _socket
import fcntl
import getopt
import grp
import marshal
import os
import pwd
import resource
import select
import signal
import struct
import sys
import termios
import tty

USAGE = "usage: sudo [-bEHinsv] [-D folder] [-g group] [-u user] [VAR=value] [command ...]"
SHORT = {"--user": "-u", "--group": "-g", "--chdir": "-D", "--prompt": "-p", "--login": "-i"}
SHORT.update({"--shell": "-s", "--preserve-env": "-E", "--background": "-b", "--help": "-h"})
SHORT.update({"--non-interactive": "-n", "--set-home": "-H", "--stdin": "-S", "--list": "-l"})
SHORT.update({"--validate": "-v", "--reset-timestamp": "-k", "--version": "-V"})
# Beside what sudo keeps, all that leads programs through the firewall.
KEPT_STARTS = ("LC_", "LANG", "PIP_", "UV_", "NPM_CONFIG_", "NODE_EXTRA_", "SSL_", "APT_CONFIG")
KEPT_ENDS = ("TERM", "DISPLAY", "_PROXY", "_CA_BUNDLE", "_CAINFO", "_THREADS")
SYSTEM_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
PASSED_ON = "HUP INT QUIT TERM USR1 USR2 ALRM TSTP WINCH"


def parse(words: list[str]) -> tuple[dict[str, str], list[str], list[str]]:
    """The flags, the names given to --preserve-env, and the rest."""
    # getopt knows no value that may be left out.
    named = [name[2:] + "=" * (short in "-u -g -D -p") for name, short in SHORT.items()]
    marked = [word.replace("--preserve-env=", "--keep=", 1) for word in words]
    try:
        pairs, rest = getopt.getopt(marked, "u:g:D:p:isEbhnHSlvkKVAP", [*named, "keep="])
    except getopt.GetoptError as error:
        sys.exit(f"sudo: {error}\n{USAGE}")
    kept = [name for flag, names in pairs if flag == "--keep" for name in names.split(",")]
    return {SHORT.get(flag, flag): it for flag, it in pairs}, kept, words[len(words) - len(rest) :]


def id_in(name: str) -> int | None:
    """Of `#ID`. The kernel takes the last of 32 bits for "leave it as it is"."""
    digits = name[1:]
    is_number = name[:1] == "#" and digits.isascii() and digits.isdigit() and len(digits) <= 10
    return int(digits) if is_number and int(digits) < (1 << 32) - 1 else None


def account(name: str) -> pwd.struct_passwd:
    number = id_in(name)
    try:
        return pwd.getpwnam(name) if number is None else pwd.getpwuid(number)
    except KeyError:
        if number is None:
            sys.exit(f"sudo: unknown user {name}")
        return pwd.struct_passwd((name, "", number, number, "", "/", "/bin/sh"))


def group_id(name: str) -> int:
    try:
        return grp.getgrnam(name).gr_gid if (number := id_in(name)) is None else number
    except KeyError:
        sys.exit(f"sudo: unknown group {name}")


def environment(flags: dict[str, str], kept: list[str], user: pwd.struct_passwd) -> dict[str, str]:
    found = {
        name: value
        for name, value in os.environ.items()
        if "-E" in flags or name.upper().startswith(KEPT_STARTS) or name.upper().endswith(KEPT_ENDS)
    }
    path = [*filter(None, os.environ.get("PATH", "").split(":")), *SYSTEM_PATH]
    found.update(PATH=":".join(dict.fromkeys(path)), USER=user.pw_name, LOGNAME=user.pw_name)
    for name, value in (("HOME", user.pw_dir), ("SHELL", user.pw_shell or "/bin/sh")):
        if name not in found or "-i" in flags or (name == "HOME" and "-H" in flags):
            found[name] = value
    found.update({name: os.environ[name] for name in kept if name in os.environ})
    found.update(SUDO_UID=str(os.getuid()), SUDO_GID=str(os.getgid()))
    return {**found, "SUDO_USER": account(f"#{os.getuid()}").pw_name}


def request_for(words: list[str]) -> dict[str, object]:
    flags, kept, argv = parse(words)
    if answer := flags.keys() & {"-h", "-V", "-l"}:
        print({"-h": USAGE, "-V": "fumehood's sudo", "-l": "(ALL) NOPASSWD: ALL"}[min(answer)])
        sys.exit()
    user = account(flags.get("-u", f"#{os.getuid()}" if "-g" in flags else "#0"))
    gid = group_id(flags["-g"]) if "-g" in flags else user.pw_gid
    env = environment(flags, kept, user)
    while argv and "=" in argv[0] and argv[0].partition("=")[0].isidentifier():
        name, _, env[name] = argv.pop(0).partition("=")
    env["SUDO_COMMAND"] = " ".join(argv)[:4096]
    if flags.keys() & {"-i", "-s"}:
        # As sudo quotes them, so that the shell still expands variables.
        quoted = ("".join(c if c.isalnum() or c in "_-$" else f"\\{c}" for c in it) for it in argv)
        command = ["-c", " ".join(it or "''" for it in quoted)] if argv else []
        argv = [env["SHELL"], *["-l"] * ("-i" in flags), *command]
    if not argv:
        sys.exit(None if flags.keys() & {"-v", "-k", "-K"} else USAGE)
    if "-b" in flags and os.fork():
        os._exit(0)
    return {
        "argv": list(map(os.fsencode, argv)),
        "env": {os.fsencode(name): os.fsencode(value) for name, value in env.items()},
        "user": (user.pw_uid, gid, os.getgrouplist(user.pw_name, user.pw_gid)),
        "folder": flags.get("-D") or (user.pw_dir if "-i" in flags else ""),
        "needs_folder": "-D" in flags,
        "umask": os.umask(0) | 0o022,
        "terminal": "-b" not in flags and is_at_the_terminal(),
    }


def is_at_the_terminal() -> bool:
    try:
        return os.tcgetpgrp(0) == os.tcgetpgrp(1) == os.getpgrp()
    except OSError:
        return False


class Terminal:
    """A second terminal for the command, since ours can control only our own session."""

    def __init__(self) -> None:
        self.ours, self.theirs = os.openpty()
        self._settings = termios.tcgetattr(0)
        termios.tcsetattr(self.theirs, termios.TCSANOW, self._settings)
        os.set_blocking(self.ours, False)
        self.take()

    def take(self) -> None:
        tty.setraw(0, termios.TCSANOW)
        fcntl.ioctl(self.ours, termios.TIOCSWINSZ, fcntl.ioctl(0, termios.TIOCGWINSZ, bytes(8)))

    def show(self) -> bool:
        try:
            data = os.read(self.ours, 65536)
        except OSError:
            return False
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
        return bool(data)

    def give_back(self) -> None:
        for _ in range(64):  # Bounded, since a daemon that it started may write for ever.
            if not self.show():
                break
        termios.tcsetattr(0, termios.TCSADRAIN, self._settings)


def follow(guest: _socket.socket, terminal: Terminal | None) -> int:
    """The command's status, once it has ended."""
    typed = b""
    while True:
        watched = [guest.fileno(), *([terminal.ours, *[0] * (not typed)] if terminal else ())]
        ready, room, _ = select.select(watched, [terminal.ours] if terminal and typed else [], [])
        if terminal and terminal.ours in ready:
            terminal.show()
        if 0 in ready and not (typed := os.read(0, 4096)):
            return signal.SIGHUP
        if room:
            typed = typed[os.write(room[0], typed) :]
        if guest.fileno() in ready:
            answer = guest.recv(4)
            if terminal:
                terminal.give_back()
            status: int = struct.unpack("i", answer)[0]
            if not os.WIFSTOPPED(status):
                return status
            os.kill(os.getpid(), signal.SIGSTOP)
            if terminal:
                terminal.take()
            guest.send(bytes([signal.SIGCONT]))


def main() -> None:
    request = request_for(sys.argv[1:])
    terminal = Terminal() if request["terminal"] else None
    streams = []
    for fd in range(3):
        is_open = os.path.exists(f"/proc/self/fd/{fd}")
        stream = fd if is_open else os.open(os.devnull, os.O_RDWR)
        streams.append(terminal.theirs if terminal and os.isatty(stream) else stream)
    numbers = [getattr(signal, f"SIG{name}") for name in PASSED_ON.split()]
    ignored = [int(it) for it in numbers if signal.getsignal(it) == signal.SIG_IGN]
    guest = _socket.socket(_socket.AF_UNIX)

    def pass_on(number: int, _: object) -> None:
        if terminal and number == signal.SIGWINCH:
            terminal.take()
        else:
            guest.send(bytes([number]), _socket.MSG_NOSIGNAL)

    try:
        guest.connect("\0fumehood-sudo")
        body = marshal.dumps({**request, "ignored": ignored})
        head = struct.pack("=QI", resource.getrlimit(resource.RLIMIT_RSS)[1], len(body))
        sent = struct.pack("4i", *streams, os.open("/proc/self/cwd", os.O_PATH))
        guest.sendmsg([head], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, sent)])
        guest.sendall(body)
        for number in set(numbers) - set(ignored):
            signal.signal(number, pass_on)
        status = follow(guest, terminal)
    except (OSError, struct.error):
        if terminal:
            terminal.give_back()
        sys.exit("sudo: the command was lost, or could not start; check `pids`, and any #id given")
    if os.WIFSIGNALED(status):
        if os.WTERMSIG(status) != signal.SIGKILL:
            signal.signal(os.WTERMSIG(status), signal.SIG_DFL)
        os.kill(os.getpid(), os.WTERMSIG(status))
    sys.exit(os.WEXITSTATUS(status))


if __name__ == "__main__":
    main()
