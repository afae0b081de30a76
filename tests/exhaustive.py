"""The suites' files that a back end runs only with --exhaustive, so that CI ends in good time.

Each tests what lies above the stream, or real programs, and CI runs it on native and Docker.
Containment always runs.
"""

_LANGUAGES = {"test_interpreter_languages", "test_python_fork"}
_ON_THE_HOST = {"test_kept_work", "test_pool", "test_tokens", "test_tools", "test_workspace_review"}
FILES = {
    "gvisor": {
        "test_corpus",
        "test_interpreter_languages",
        "test_network_clients",
        "test_packages",
    },
    "kubernetes": _LANGUAGES | _ON_THE_HOST,
    "microvm": _LANGUAGES | _ON_THE_HOST | {"test_interpreter", "test_manager", "test_expiry"},
    "remote": _LANGUAGES,
}
