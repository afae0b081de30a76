"""The options of the `kubernetes` back end."""

import re

from fumehood.options import values

EFFECTS = {name.lower(): name for name in ("NoSchedule", "PreferNoSchedule", "NoExecute")}

object_name = values.word(
    r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", "the name of a Kubernetes object", lower=True
)
namespace = values.word(
    r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", "up to 63 letters, digits and hyphens", lower=True
)


def _toleration(value: object) -> str:
    """As `kubectl taint` spells the taint: KEY, then =VALUE and :EFFECT if wanted."""
    text = value.strip() if isinstance(value, str) else ""
    found = re.fullmatch(r"([\w./-]{1,317}(?:=[\w.-]{0,63})?)(?::(\w+))?", text, re.ASCII)
    if not found or (found[2] and found[2].lower() not in EFFECTS):
        raise ValueError(
            f"must list taints such as pool=sandboxes:NoSchedule, not {values.quoted(value)}"
        )
    return f"{found[1]}:{EFFECTS[found[2].lower()]}" if found[2] else found[1]


tolerations = values.names(_toleration)
pull_secrets = values.names(object_name)
