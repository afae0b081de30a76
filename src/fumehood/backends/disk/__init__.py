"""Holds `disk` from the host, where a sandbox's folders are on a file system with no cap.

guard      the process that watches one sandbox, counts its files, and kills its code
suspect    that sandbox as the guard sees it: its freezer, its processes and what they hold open
watch      the owner's end of the guard's socket, and what `protections` says
"""


def reserve(total: int) -> int:
    """The bytes that sandboxes leave free on a file system of this size."""
    return min(512 << 20, total // 8)
