"""The `native` back end: Linux namespaces, cgroups, seccomp and Landlock, with no daemon.

    owner (backend, monitor_client)     the caller's process
      monitor (monitor, cgroups, view)  keeps the host's view and rights; cleans up after the owner
        zygote (zygote, confine)        a loaded Python in a read-only root; only ever forks
          guest                         the first process of each sandbox
            code

This file imports nothing, since the monitor starts through it.
"""
