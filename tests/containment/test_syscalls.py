"""Refused system calls fail in a real sandbox, and it is the filter that stops them.

Every call here has arguments that do nothing, mostly because they are invalid. With the call in
`syscalls=`, the kernel answers for itself, and its answer differs from the filter's.
"""

import json
import platform
import signal
import subprocess
import sys

import pytest
from on_any import ON_PODMAN
from support import ON_GVISOR

import fumehood
from fumehood.backends.seccomp import allowlist
from fumehood.backends.seccomp.compiled import NUMBERS

NO_PROCESS = 0x3FFFFFFF  # Above the kernel's largest process id.
NO_FILE = -1
BAD_FLAGS = 0x7FFF0000
UPPER = 1 << 32  # The kernel ignores this bit of an int, and a careless filter does not.
CLONE_THREAD = 0x10000  # Invalid without CLONE_SIGHAND, so no process is made.

# A label, whose first word is the call, and the arguments. Calls for which the kernel checks a
# capability first can have no control, so tests/unit/test_seccomp.py alone covers them.
REFUSED = {
    "ptrace": [2, NO_PROCESS],
    "process_vm_readv": [],
    "process_vm_writev": [],
    "process_madvise": [NO_FILE],
    "pidfd_getfd": [NO_FILE],
    "kcmp": [NO_PROCESS, NO_PROCESS],
    "get_robust_list": [NO_PROCESS],
    "prlimit64 of another process": [NO_PROCESS, 0, 1],
    "unshare": [0],
    "setns": [NO_FILE],
    **{f"clone {flag:#x}": [flag | CLONE_THREAD] for flag in allowlist.NAMESPACE_FLAGS},
    "mount": [1, 1, 1],
    "umount2": [0, BAD_FLAGS],
    "chroot": [0],
    "open_tree": [NO_FILE, 0, BAD_FLAGS],
    "mount_setattr": [NO_FILE, 0, BAD_FLAGS],
    "fsconfig": [NO_FILE],
    "name_to_handle_at": [NO_FILE, 0, 0, 0, BAD_FLAGS],
    "add_key": [],
    "request_key": [],
    "keyctl": [9999],
    "io_uring_setup": [],
    "io_uring_enter": [NO_FILE],
    "io_uring_register": [NO_FILE],
    "bpf": [9999, 0, 1 << 20],
    "userfaultfd": [BAD_FLAGS | 1],
    "perf_event_open": [0, 0, 0, 0, BAD_FLAGS],
    "vmsplice": [NO_FILE],
    "msgctl": [-1],
    "io_setup": [],
    "get_mempolicy": [],
    "socket vsock": [40, BAD_FLAGS],
    "socket vsock with upper bits": [UPPER | 40, BAD_FLAGS],
    "socket packet": [17, BAD_FLAGS],
    "socket crypto": [38, BAD_FLAGS],
    "socket key management": [15, BAD_FLAGS],
    "socket netfilter netlink": [16, BAD_FLAGS, 12],
    "socket netfilter netlink with upper bits": [UPPER | 16, BAD_FLAGS, UPPER | 12],
    "socketpair tipc": [30, BAD_FLAGS],
    "ioctl TIOCSTI": [NO_FILE, 0x5412],
    "ioctl TIOCSTI with upper bits": [NO_FILE, UPPER | 0x5412],
    "ioctl TIOCLINUX": [NO_FILE, 0x541C],
    "personality without address randomisation": [0x40000],
}
# The permitted side of each rule on arguments, and the kernel's own answer to it.
PERMITTED = {
    "prlimit64 of itself": ([0], "ok"),
    "prlimit64 that only reads": ([NO_PROCESS], "ESRCH"),
    "clone without namespaces": ([CLONE_THREAD], "EINVAL"),
    "socket unix": ([1, 1], "ok"),
    "socket inet": ([2, 1], "ok"),
    "socket inet6": ([10, BAD_FLAGS], "EINVAL"),
    "socket route netlink": ([16, 3, 0], "ok"),
    "ioctl TIOCGWINSZ": ([NO_FILE, 0x5413], "EBADF"),
    "ioctl with its sign extended": ([NO_FILE, 0x80045430 - UPPER], "EBADF"),
    "personality query": ([0xFFFFFFFF], "ok"),
}
CALLS = {**REFUSED, **{label: case[0] for label, case in PERMITTED.items()}, "clone3": []}

# gVisor, or a hardened host, may answer EPERM to these by itself, which leaves no control.
KERNEL_MAY_REFUSE = {"bpf", "userfaultfd", "io_uring_setup", "io_uring_enter"}
GVISOR_MAY_REFUSE = {"kcmp", "mount", "umount2", "chroot", *KERNEL_MAY_REFUSE}

PROBE = f"""
import ctypes, errno, json, platform
libc, answers, numbers = ctypes.CDLL(None, use_errno=True), dict(), {NUMBERS}
for label, arguments in {CALLS}.items():
    words = [numbers[platform.machine()][label.split()[0]], *arguments, *[0] * 6][:7]
    failed = libc.syscall(*map(ctypes.c_long, words)) == -1
    answers[label] = errno.errorcode[ctypes.get_errno()] if failed else "ok"
answers["unknown"] = libc.syscall(1000) == -1 and errno.errorcode[ctypes.get_errno()]
print(json.dumps(answers))
"""

LOAD_ALLOW_ALL = """
import ctypes, struct
allow = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0x7FFF0000))
assert ctypes.CDLL(None).prctl(22, 2, struct.pack("HP", 1, ctypes.addressof(allow)), 0, 0) == 0
"""

# getpid through the 32-bit entry: mov eax, 20; int 0x80; ret.
I386_GETPID = """
import ctypes, mmap, os
page = mmap.mmap(-1, 4096, flags=mmap.MAP_PRIVATE, prot=7)
page.write(bytes.fromhex("b814000000cd80c3"))
call = ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(page)))
print("calling", flush=True)
print(call() == os.getpid())
"""


def probe(**options):
    result = fumehood.run(PROBE, **options)
    assert result.ok, result.stderr
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def by_default(options):
    return probe(**options)


@pytest.fixture(scope="module")
def when_added(options):
    return probe(**options, syscalls=sorted({label.split()[0] for label in CALLS}))


@pytest.mark.parametrize("label", REFUSED)
def test_a_refused_call_never_reaches_the_kernel(backend, by_default, when_added, label):
    assert by_default[label] == "EPERM"
    if (backend == "kubernetes" or ON_PODMAN) and when_added[label] == "EPERM":
        return  # The runtime's filter refuses it too. The calls that it allows are the control.
    if label not in (GVISOR_MAY_REFUSE if backend in ON_GVISOR else KERNEL_MAY_REFUSE):
        assert when_added[label] != "EPERM"
    elif when_added[label] == "EPERM":
        pytest.skip("refused, but this kernel refuses it without the filter too")


def test_permitted_arguments_reach_the_kernel(backend, by_default, when_added):
    expected = {label: answer for label, (_, answer) in PERMITTED.items()}
    if backend in ON_GVISOR:  # It may not implement this call.
        expected["personality query"] = when_added["personality query"]
    assert {label: by_default[label] for label in PERMITTED} == expected


def test_rare_protocols_of_ip_are_refused(options):
    """With bad flags, so that the kernel, where it is reached, says EINVAL and loads nothing."""
    code = f"""if 1:
        import errno, socket
        for kind, protocol in (1, 6), (1, 132), (1, 256), (1, 262), (5, 0), (6, 0):
            try: socket.socket(socket.AF_INET, kind | {BAD_FLAGS}, protocol)
            except OSError as error: print(errno.errorcode[error.errno])
    """
    tcp, *others = fumehood.run(code, **options).stdout.split()
    assert tcp == "EINVAL"
    assert len(others) == 5 and set(others) <= {"EPERM", "ENOSYS"}


def test_clone3_and_unknown_calls_look_absent(backend, by_default, when_added):
    assert (by_default["clone3"], by_default["unknown"]) == ("ENOSYS", "ENOSYS")
    if backend not in (*ON_GVISOR, "kubernetes"):  # It, or a pod's runtime, may lack clone3.
        assert when_added["clone3"] == "EINVAL"


def test_adding_one_call_allows_no_other(options, by_default):
    assert probe(**options, syscalls=["ptrace"]) == {**by_default, "ptrace": "ESRCH"}


def test_commands_and_their_children_are_filtered_too(options, by_default):
    result = fumehood.run("python3 - | cat", language="bash", stdin=PROBE.encode(), **options)
    assert json.loads(result.stdout) == by_default
    with fumehood.Sandbox(**options) as box:
        assert json.loads(box.exec(["python3", "-c", PROBE]).stdout) == by_default


def test_a_filter_of_the_codes_own_cannot_widen_ours(options, by_default):
    result = fumehood.run(LOAD_ALLOW_ALL + PROBE, **options)
    assert result.ok, result.stderr
    assert json.loads(result.stdout) == by_default


@pytest.mark.backends("native", "docker")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
def test_a_32_bit_call_kills_the_process(options):
    outside = subprocess.run([sys.executable, "-c", I386_GETPID], capture_output=True, text=True)
    if outside.stdout != "calling\nTrue\n":
        pytest.skip("this kernel has no 32-bit calls")
    result = fumehood.run(I386_GETPID, **options)
    assert (result.stdout, result.status) == ("calling\n", "signalled")
    assert result.exit_code == 128 + signal.SIGSYS


def test_protections_report_the_filter(options):
    with (
        fumehood.Sandbox(**options) as plain,
        fumehood.Sandbox(**options, syscalls=["ptrace"]) as widened,
    ):
        assert plain.protections["syscalls"].enforced
        assert plain.protections.fingerprint != widened.protections.fingerprint


def test_an_unknown_call_is_refused_before_any_code_runs(options):
    with pytest.raises(fumehood.ConfigError, match="did you mean 'ptrace'"):
        fumehood.run("print(1)", **options, syscalls=["ptarce"])
