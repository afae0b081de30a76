"""The shipped BPF programs and the engine profile do what the allowlist says.

The programs are run by a small interpreter, so both architectures are checked on any machine,
whichever libseccomp made them.
"""

import hashlib
import json
import os
import platform
import re
import struct
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from fumehood.backends import seccomp
from fumehood.backends.seccomp import allowlist, rules
from fumehood.backends.seccomp.compiled import NUMBERS
from fumehood.errors import BackendUnavailable, ConfigError

# Add a line for each new version. Never change an old one.
DIGESTS = {
    1: "8089b2e8abddf62b",
    2: "fde24f4a74183127",
    3: "fad7eda94de4f320",
    4: "31d2c179cd5b2454",
}

AUDIT_ARCH = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7, "i386": 0x40000003, "arm": 0x40000028}
ALLOW, EPERM, ENOSYS, KILL = "allow", "EPERM", "ENOSYS", "kill"
VERDICTS = {0x7FFF0000: ALLOW, 0x50001: EPERM, 0x50026: ENOSYS, 0x80000000: KILL}
VERDICTS[0x50000 | 93] = NO_PROTOCOL = "EPROTONOSUPPORT"
X32 = 0x40000000
UPPER = 0xFFFFFFFF << 32

ALLOWED, REFUSED, ABSENT = (
    rules.names(table) for table in (allowlist.ALLOWED, allowlist.REFUSED, allowlist.ABSENT)
)

# What each conditional call must accept, said apart from rules.py.
ACCEPTS = {
    "clone": lambda flags, *_: not flags & 0x7E020000,
    "socket": lambda family, kind, protocol: (
        family == 1
        or (family, protocol) == (16, 0)
        or (family in (2, 10) and kind & 15 < 4 and protocol in (0, 1, 6, 17, 58))
    ),
    "socketpair": lambda family, *_: family == 1,
    "prlimit64": lambda pid, _, new, *__: pid == 0 or new == 0,
    "personality": lambda persona, *_: persona in (0, 0xFFFFFFFF),
    "ioctl": lambda _, request, __: request & 0xFFFFFFFF not in (0x5412, 0x541C),
}


def argument_cases():
    """Each telling value in each position, with each of its 64 bits flipped in turn."""
    values = {*range(48), 58, 132, 256, 262, 0x3D0F00, 0x1200011, 0x80045430}
    for value in (0, 1, 2, 10, 16, 0x5412, 0x541C, 0xFFFFFFFF):
        values |= {value, value | UPPER, *(value ^ 1 << bit for bit in range(64))}
    for value in sorted(values):
        yield from ((value, 0, 0), (value, 1, 6), (3, value, 0), (16, 3, value))
        yield from ((2, value, 0), (10, value, 17), (2, 1, value), (10, 0x80802, value))


def evaluate(program, arch, number, arguments=()):
    data = struct.pack("<IIQ6Q", number, AUDIT_ARCH[arch], 0, *(*arguments, *[0] * 6)[:6])
    position = value = 0
    while True:
        code, if_true, if_false, operand = struct.unpack_from("<HBBI", program, 8 * position)
        position += 1
        if code == 0x06:
            return VERDICTS[operand]
        if code == 0x20:
            (value,) = struct.unpack_from("<I", data, operand)
        elif code == 0x54:
            value &= operand
        elif code == 0x05:
            position += operand
        else:
            holds = {0x15: value == operand, 0x25: value > operand, 0x35: value >= operand}[code]
            position += if_true if holds else if_false


def engine_verdict(profile, name, arguments=(0, 0, 0)):
    """What the profile says of a call. Rules that match together must agree."""

    def holds(index, op, value, valueTwo):
        argument = arguments[index]
        return {
            "SCMP_CMP_EQ": argument == value,
            "SCMP_CMP_NE": argument != value,
            "SCMP_CMP_GT": argument > value,
            "SCMP_CMP_MASKED_EQ": argument & value == valueTwo,
        }[op]

    answers = {
        None if entry["action"] == "SCMP_ACT_ALLOW" else entry["errnoRet"]
        for entry in profile["syscalls"]
        if name in entry["names"] and all(holds(**test) for test in entry.get("args", ()))
    }
    (answer,) = answers or {profile["defaultErrnoRet"]}
    return {None: ALLOW, 1: EPERM, 38: ENOSYS, 93: NO_PROTOCOL}[answer]


def listed_verdict(name):
    return ALLOW if name in ALLOWED else EPERM if name in REFUSED else ENOSYS


@pytest.fixture(params=["x86_64", "aarch64"])
def arch(request):
    return request.param


def test_a_changed_list_has_a_new_version():
    listed = [sorted(ALLOWED), sorted(REFUSED), sorted(ABSENT), rules.by_argument()]
    digest = hashlib.sha256(json.dumps(listed, sort_keys=True).encode()).hexdigest()[:16]
    assert (seccomp.VERSION, digest) == max(DIGESTS.items()), (
        "the list changed: raise VERSION, run scripts/compile-seccomp, and add a line to DIGESTS"
    )


def test_each_call_is_listed_once_and_has_a_number():
    listed = [*ALLOWED, *REFUSED, *ABSENT, *rules.by_argument()]
    assert sorted(listed) == sorted(set().union(*NUMBERS.values()))
    assert rules.by_argument().keys() == ACCEPTS.keys()


def test_numbers_match_the_kernel_headers():
    header = Path("/usr/include/x86_64-linux-gnu/asm/unistd_64.h")
    if not header.exists():
        pytest.skip("no x86-64 kernel headers")
    defined = {n: int(v) for n, v in re.findall(r"#define __NR_(\w+) (\d+)", header.read_text())}
    shared = defined.keys() & NUMBERS["x86_64"].keys()
    assert len(shared) > 330
    assert {n: NUMBERS["x86_64"][n] for n in shared} == {n: defined[n] for n in shared}


def test_arm64s_numbers_match_the_kernel_headers():
    header = Path("/usr/include/asm-generic/unistd.h")
    if not header.exists():
        pytest.skip("no kernel headers")
    found = re.findall(r"#define __NR(?:3264)?_(\w+)\s+(\d+)", header.read_text())
    defined = {name: int(number) for name, number in found if name in NUMBERS["aarch64"]}
    assert len(defined) > 280
    assert {name: NUMBERS["aarch64"][name] for name in defined} == defined


@pytest.mark.skipif(sys.platform != "linux", reason="the guest needs Linux")
def test_no_call_signals_a_guest_that_its_kernel_does_not_shield(arch, monkeypatch):
    from fumehood.shared import linux

    monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(machine=arch))
    program = linux.refusing_signals_to(7) + seccomp.program(arch)

    def verdict(name, *arguments):
        return evaluate(program, arch, NUMBERS[arch][name], arguments)

    for name in ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo"):
        assert [verdict(name, pid) for pid in (7, 7 | UPPER, 8)] == [EPERM, EPERM, ALLOW], name
    assert (verdict("fcntl", 3, 10), verdict("fcntl", 7, 1)) == (EPERM, ALLOW)
    assert (verdict("pidfd_send_signal", 3), verdict("pidfd_open", 7)) == (EPERM, ALLOW)


def test_program_matches_the_list_for_every_number(arch):
    program = seccomp.program(arch)
    names = {number: name for name, number in NUMBERS[arch].items()}
    for number in (*range(1024), 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF):
        if (name := names.get(number)) not in ACCEPTS:
            for arguments in ((), [(1 << 64) - 1] * 6):
                assert evaluate(program, arch, number, arguments) == listed_verdict(name), number


@pytest.mark.parametrize("name", ACCEPTS)
def test_program_checks_arguments(arch, name):
    program = seccomp.program(arch)
    for arguments in argument_cases():
        is_audit = (name, arguments[0] & ~UPPER, arguments[2] & ~UPPER) == ("socket", 16, 9)
        expected = ALLOW if ACCEPTS[name](*arguments) else NO_PROTOCOL if is_audit else EPERM
        assert evaluate(program, arch, NUMBERS[arch][name], arguments) == expected, arguments


def test_other_abis_get_nothing_even_with_every_call_added(arch):
    program = seccomp.program(arch, NUMBERS[arch])
    for number in range(600):
        assert evaluate(program, arch, number | X32) == ENOSYS
        assert {evaluate(program, other, number) for other in AUDIT_ARCH.keys() - {arch}} == {KILL}


def test_extra_calls_change_only_themselves(arch):
    extra = ["ptrace", "clone3", "socket", "mseal", "read", "modify_ldt"]
    plain, widened = seccomp.program(arch), seccomp.program(arch, extra)
    added = {NUMBERS[arch].get(name) for name in extra}
    for number in range(600):
        expected = ALLOW if number in added else evaluate(plain, arch, number, [40])
        assert evaluate(widened, arch, number, [40]) == expected, number


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.parametrize(("extra", "expected"), [([], "-1"), (["unshare"], "0")])
def test_the_kernel_accepts_and_applies_the_program(extra, expected):
    code = """if True:
        import ctypes, struct, sys
        libc, program = ctypes.CDLL(None), ctypes.create_string_buffer(sys.stdin.buffer.read())
        assert libc.prctl(38, 1, 0, 0, 0) == 0
        header = struct.pack("HP", len(program) // 8, ctypes.addressof(program))
        assert libc.prctl(22, 2, header, 0, 0) == 0
        print(libc.unshare(0), end="")
    """
    program = seccomp.program(platform.machine(), extra)
    assert subprocess.check_output([sys.executable, "-c", code], input=program).decode() == expected


def test_engine_profile_matches_the_list():
    profile = json.loads(json.dumps(seccomp.engine_profile()))
    assert profile["defaultAction"] == "SCMP_ACT_ERRNO"
    assert [entry["subArchitectures"] for entry in profile["archMap"]] == [[], []]
    for name in (*ALLOWED, *REFUSED, *ABSENT, "a_future_call"):
        assert engine_verdict(profile, name) == listed_verdict(name), name


@pytest.mark.parametrize("name", ACCEPTS)
def test_engine_profile_checks_arguments(name):
    profile = seccomp.engine_profile()
    refusals = {EPERM, ENOSYS} if name in ("personality", "socket") else {EPERM}
    for arguments in argument_cases():
        expected = {ALLOW} if ACCEPTS[name](*arguments) else refusals
        expected = {NO_PROTOCOL} if (name, *arguments) == ("socket", 16, 3, 9) else expected
        assert engine_verdict(profile, name, arguments) in expected, arguments


def test_engine_profile_adds_extra_calls():
    profile = seccomp.engine_profile(["ptrace", "clone3", "socket"])
    for name in ("ptrace", "clone3", "socket"):
        assert engine_verdict(profile, name, (40, 0, 0)) == ALLOW
    assert engine_verdict(profile, "unshare") == EPERM


def test_fingerprint_follows_the_filter_and_the_image():
    fingerprint = seccomp.fingerprint
    assert fingerprint(["bpf", "ptrace"], "a") == fingerprint([" PTRACE", "bpf", "bpf"], "a")
    cases = [([], "a"), ([], "b"), (["bpf"], "a"), ([], None)]
    assert len({fingerprint(*case) for case in cases}) == len(cases)


@pytest.mark.parametrize(
    "use",
    [
        lambda extra: seccomp.program("amd64", extra),
        seccomp.engine_profile,
        lambda extra: seccomp.fingerprint(extra, "image"),
    ],
)
def test_an_unknown_call_is_one_clear_line(use):
    with pytest.raises(ConfigError, match="did you mean 'ptrace'"):
        use(["ptarce"])
    with pytest.raises(ConfigError, match="man 2 syscalls") as raised:
        use(["?\n" * 100_000])
    assert "\n" not in str(raised.value)
    assert len(str(raised.value)) < 200


def test_architecture_names():
    assert seccomp.program("amd64") == seccomp.program("x86_64") != seccomp.program("arm64")
    assert seccomp.program("arm64") == seccomp.program("aarch64")
    with pytest.raises(BackendUnavailable, match="riscv64"):
        seccomp.program("riscv64")


def test_making_a_program_imports_nothing_heavy():
    source = str(Path(seccomp.__file__).parents[3])
    code = f"""if True:
        import sys
        sys.path.insert(0, {source!r})
        import fumehood.backends
        before = set(sys.modules)
        from fumehood.backends import seccomp
        seccomp.program("x86_64", ["ptrace"])
        print([name for name in set(sys.modules) - before if not name.startswith("fumehood.")])
    """
    assert subprocess.check_output([sys.executable, "-S", "-c", code], text=True) == "[]\n"
