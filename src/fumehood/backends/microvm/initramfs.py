"""The first files of a machine: busybox, modules, and a script that hands over to `inside.init`."""

import posixpath
import shlex
import stat
from collections.abc import Mapping
from pathlib import Path

from fumehood.backends import launch
from fumehood.backends.microvm import host
from fumehood.backends.microvm.inside.layout import FALLBACK, FALLBACK_PYTHON
from fumehood.backends.microvm.kernels import Kernel
from fumehood.backends.microvm.roots import Root

_MODULES = "virtio_mmio virtio_blk virtio_console crc32c_generic ext4 overlay"
# The machine has no modprobe, so this is all that an engine may ask for.
_ENGINE_MODULES = """
    bridge br_netfilter veth xfrm_user nf_conntrack_netlink nf_tables nft_compat nft_chain_nat
    nft_counter nft_ct nft_masq nft_nat nft_fib_inet iptable_filter iptable_nat iptable_raw
    xt_addrtype xt_comment xt_conntrack xt_MASQUERADE xt_nat xt_tcpudp
"""
# A write to a port waits until the host is there, where a read would end at once.
_SCRIPT = """#!/bin/busybox sh
b=/bin/busybox
fail() {{ echo "fumehood: $1"; $b reboot -f; }}
$b mkdir -p /dev /image /own /new
$b mount -t devtmpfs dev /dev
for module in /modules/*; do [ ! -e $module ] || $b insmod $module; done
for try in $($b seq 500); do [ -e /dev/vda -a -e /dev/vport*p2 ] && break; $b usleep 10000; done
[ -e /dev/vda -a -e /dev/vport*p2 ] || fail "the kernel lacks the virtio drivers, or their modules"
$b mount -t ext4 -o ro /dev/vda /image || fail "the kernel cannot mount ext4"
$b mount -t tmpfs -o mode=755 own /own
$b mkdir /own/upper /own/work
$b mount -t overlay -o lowerdir=/image,upperdir=/own/upper,workdir=/own/work root /new ||
    fail "the kernel lacks overlayfs, or its module"
$b mkdir -p /new/proc /new/sys /new/dev
$b mount -t proc proc /new/proc
if [ -e /python3 ]; then
    $b mkdir -p /new{fallback} /new{fallback_folder}
    $b mount -t ext4 -o ro,nosuid,nodev /dev/vdb /new{fallback}
    $b cp /python3 /new{fallback_folder}/python3
    $b ln -s python3 /new{fallback_folder}/python
fi
control=$(echo /dev/vport*p1) stream=$(echo /dev/vport*p2)
exec <>$control
echo {{}} >&0
$b mount --move /dev /new/dev
exec $b env -i {environment} FUMEHOOD_STREAM=$stream $b switch_root /new {command}
"""


def build(kernel: Kernel, root: Root, environment: Mapping[str, str], docker: bool) -> bytes:
    script = _SCRIPT.format(
        fallback=FALLBACK,
        fallback_folder=posixpath.dirname(FALLBACK_PYTHON),
        environment=shlex.join(f"{name}={value}" for name, value in environment.items()),
        command=shlex.join([root.python, "-c", launch.BOOTSTRAP]),
    )
    busybox = host.program("busybox")
    files = {path: Path(path).read_bytes() for path in host.libraries_of(busybox)}
    files |= {"/bin/busybox": Path(busybox).read_bytes(), "/init": script.encode()}
    if root.lender:
        files["/python3"] = root.lender.encode()
    modules = kernel.modules(f"{_MODULES} {_ENGINE_MODULES * docker}".split())
    for place, (name, module) in enumerate(modules.items()):
        files[f"/modules/{place:03}-{name}.ko"] = module
    return _archive(files)


def _archive(files: Mapping[str, bytes]) -> bytes:
    """In cpio's "newc" format, which is the one that the kernel reads."""
    folders = {str(folder) for path in files for folder in Path(path).parents} - {"/"}
    entries = [(path, stat.S_IFDIR, b"") for path in sorted(folders)]
    entries += [(path, stat.S_IFREG, data) for path, data in files.items()]
    archive = bytearray()
    for number, (path, kind, data) in enumerate([*entries, ("/TRAILER!!!", 0, b"")], 1):
        name = posixpath.relpath(path, "/").encode() + b"\0"
        fields = (number, kind | 0o755, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name), 0)
        for part in (b"070701" + b"".join(b"%08x" % field for field in fields) + name, data):
            archive += part
            archive += bytes(-len(archive) % 4)
    return bytes(archive)
