"""Sandboxes on gVisor's kernel, with no engine: `runsc` runs in what the native back end builds.

monitor, zygote     the native back end's, with its layers, mounts, cgroups and guard
  runner            the zygote's fork: sees the sandbox's root and runsc, and nothing else
    gofer           serves that root
    sentry          gVisor's kernel
      guest         `guest/gvisor.py` sets it up
"""
