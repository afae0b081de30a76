"""Packages: installing inside a sandbox, and the cached environments of the option `packages`.

installing   makes a live sandbox ready for pip, and for an environment
environment  finds or builds an environment, and has a back end show it
"""
