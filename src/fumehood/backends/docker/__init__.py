"""Sandboxes as containers of a Docker or Podman engine, under runc, gVisor or another runtime.

This file imports nothing, since a build and a native sandbox need only `endpoint`.
"""
