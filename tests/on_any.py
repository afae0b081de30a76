"""The contract and containment suites on the back end that `fumehood check --suite` names."""

import json
import os
import re

import fumehood

OPTIONS = json.loads(os.environ.get("FUMEHOOD_TEST_OPTIONS", "{}"))
LEFT_OUT = {}
_ENGINE = os.environ.get("FUMEHOOD_TEST_ENGINE", "")  # That of scripts/test-engines.
ON_PODMAN = "podman" in _ENGINE
MAY_REFUSE = bool(OPTIONS) or ON_PODMAN
NOT_ON_PODMAN = {
    "test_disk_caps_empty_files_too": "its tmpfs takes no nr_inodes, which `protections` says",
    "test_an_image_that_would_give_the_agent_root_is_refused": "it refuses any `agent_user`",
    "test_an_engine_that_shares_no_files_gets_the_environment": "it uses CI's engine, as root",
}


def why_unavailable():
    return None


def keywords():
    return dict(OPTIONS)


def is_refusal(error):
    """A back end may refuse a feature by name. That is a skip, where a wrong result is not."""
    verbs = "honour" if _ENGINE == "podman" else "honour|pause|keep|enforce"  # Root has cgroups.
    pattern = rf"back end cannot ({verbs})"
    return isinstance(error, fumehood.FumehoodError) and bool(re.search(pattern, str(error)))
