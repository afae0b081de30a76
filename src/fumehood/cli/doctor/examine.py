"""Finds the back ends, and sets what each claims beside what the probes saw."""

import dataclasses
import re
import warnings
from collections.abc import Iterator
from typing import Any

from fumehood import Sandbox, Script
from fumehood.backends import registry
from fumehood.backends.base import container_options
from fumehood.backends.docker.engine import EngineReport, engine_report
from fumehood.cli.doctor import probes
from fumehood.client import endpoints
from fumehood.client.background import call
from fumehood.client.handle import Handle
from fumehood.errors import FumehoodError, ProtectionWarning
from fumehood.options import Options
from fumehood.protections import Protection
from fumehood.result import Result

# A cluster or a provider is never touched unasked.
_LOCAL = ("native", "gvisor", "docker", "microvm")
_NOT_FOR_PROBES = ("packages", "setup", "services", "snapshot", "workspace", "mounts")
_UNEXPECTED_GAP = (
    "undo any option that weakens the sandbox; if there is none, report this to fumehood "
    "and run no untrusted code on this back end"
)
_OLD_GVISOR = (
    "this gVisor refuses a flag of statx, so `ls PATH`, `ls -l` and `stat` fail inside; "
    "install a current runsc from gVisor's own releases"
)


@dataclasses.dataclass
class Check:
    """One protection: what a probe saw, and what is said to enforce it."""

    state: probes.State
    seen: str
    by: str
    remedy: str


@dataclasses.dataclass
class Report:
    """One back end's examination. `error` says why no sandbox started."""

    name: str
    error: str | None = None
    engine: str | None = None
    isolation: str | None = None
    fingerprint: str | None = None
    protections: dict[str, Check] = dataclasses.field(default_factory=dict)
    advice: list[str] = dataclasses.field(default_factory=list)


def examine_all(options: Options) -> Iterator[Report]:
    """Examine the back end that `options` names, or with `auto`, each one on this machine."""
    names = [options.backend] if options.backend != "auto" else list(_LOCAL)
    if options.backend == "auto" and container_options(options):
        names = ["gvisor" if "/" in (options.runtime or "") else "docker"]
    if not set(names) <= {*registry.names(), *endpoints.ELSEWHERE}:
        registry.get(options.backend)  # A misspelt name is the user's error, and not a finding.
    # The config file may ask for what installs, runs or writes something.
    unasked: dict[str, Any] = {name: getattr(Options(), name) for name in _NOT_FOR_PROBES}
    options = dataclasses.replace(options, **unasked, as_found=True)
    with probes.canaries() as canaries:
        for name in names:
            chosen = dataclasses.replace(options, backend=name)
            if name == "docker":
                yield from _examine_engine(chosen, canaries)
            else:
                yield examine(name, chosen, canaries)


def _examine_engine(options: Options, canaries: probes.Canaries) -> Iterator[Report]:
    try:
        engine = call(engine_report())
    except FumehoodError as error:
        yield Report("docker", error=str(error))
        return
    runtimes = [options.runtime]
    if not options.runtime and engine.default_runtime not in engine.gvisor_runtimes:
        runtimes += sorted(engine.gvisor_runtimes, key=lambda name: name != "runsc")[:1]
    for runtime in runtimes:
        name = f"docker ({runtime})" if runtime else "docker"
        report = examine(name, dataclasses.replace(options, runtime=runtime), canaries)
        report.engine = f"{engine.product} {engine.version} at {engine.endpoint}"
        report.advice += advice_for(engine, runtime or engine.default_runtime)
        yield report


def examine(name: str, options: Options, canaries: probes.Canaries) -> Report:
    # Not `asked`: a limit that cannot hold should be shown, and not stop the sandbox.
    limits: dict[str, Any] = probes.LIMITS
    asked = options.asked - {*limits, "profile"}
    options = dataclasses.replace(options, **limits, spares=0, asked=asked)
    options = dataclasses.replace(options, rate_limiter=None, audit=None, hooks=())
    box = Handle(options).as_a(Sandbox)

    def run(code: str, timeout: float) -> Result:
        return box.exec(Script(code), timeout=timeout)

    try:
        with warnings.catch_warnings(action="ignore", category=ProtectionWarning):
            box.start()
        claims = box.protections
        report = Report(name, isolation=claims.isolation, fingerprint=claims.fingerprint)
        if box.exec(["ls", "-d", "/"]).stderr.endswith("Invalid argument\n"):
            report.advice.append(_OLD_GVISOR)
        for protection, probe in probes.PROBES.items():
            try:
                finding = probe(run, canaries)
            except (probes.ProbeFailed, FumehoodError, ValueError, IndexError) as error:
                finding = "gap", f"the probe failed: {error}"
            report.protections[protection] = judge(finding, claims[protection])
        return report
    except FumehoodError as error:
        return Report(name, error=str(error))
    finally:
        box.close()


def judge(finding: probes.Finding, claim: Protection) -> Check:
    """A protection holds only if the back end claims it and the probe agrees."""
    state, seen = finding
    if not claim.enforced:
        seen = seen if state == "gap" else "the back end cannot enforce it"
        return Check("gap", seen, claim.by, claim.remedy or "use another back end")
    remedies = {"holds": "", "unproven": "try again when it is idle", "gap": _UNEXPECTED_GAP}
    return Check(state, seen, claim.by, claim.remedy or remedies[state])


def advice_for(engine: EngineReport, runtime: str) -> list[str]:
    """Weaknesses of the engine that no harmless probe can show."""
    advice = []
    if "runc" in runtime and engine.runc_version and not runc_is_fixed(engine.runc_version):
        advice.append(
            f"runc {engine.runc_version} is older than the fixes of November 2025 for three "
            "container escapes (CVE-2025-31133, CVE-2025-52565, CVE-2025-52881); upgrade to "
            "1.2.8, 1.3.3, 1.4.0 or later, unless your distribution has backported them"
        )
    if engine.rootless and not engine.limits >= {"memory", "cpus", "pids"}:
        advice.append(
            "this rootless engine cannot enforce every limit; it needs cgroup v2 and systemd, "
            "with `Delegate=cpu cpuset io memory pids` in a drop-in for user@.service"
        )
    return advice


def runc_is_fixed(version: str) -> bool:
    """Whether this is 1.2.8, 1.3.3 or 1.4.0-rc.3, or follows one of them in its series."""
    found = re.match(r"(\d+)\.(\d+)\.(\d+)(?:[-~]rc\.?(\d+))?", version)
    if not found:
        return False
    series, patch = (int(found[1]), int(found[2])), int(found[3])
    if series == (1, 4):
        return patch > 0 or int(found[4] or 3) >= 3
    first_fixed = {(1, 2): 8, (1, 3): 3}
    return patch >= first_fixed[series] if series in first_fixed else series > (1, 4)
