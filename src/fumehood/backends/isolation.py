"""`isolation` and `docker`: finds a back end and runtime that are strong enough, or refuses."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

from fumehood.backends.base import Boundary
from fumehood.errors import BackendUnavailable, ConfigError
from fumehood.options import Options

Make = Callable[[str, Options], Awaitable[Boundary]]

STRENGTHS = ("process", "gvisor", "vm")

_LIGHTEST_FIRST = {"gvisor": ("gvisor", "docker", "microvm"), "vm": ("microvm", "docker")}
_REMEDIES = {
    "gvisor": "use backend='gvisor' or 'microvm', or backend='docker' with runtime='runsc'",
    "vm": "use backend='microvm', or backend='docker' with a Kata runtime",
    "kubernetes": "set `runtime` to a RuntimeClass of gVisor or Kata that you may read",
}


def kernel_of(runtime: str) -> str:
    """By the names that Kata Containers gives its runtimes, on QEMU and Firecracker alike."""
    return "vm" if "kata" in runtime.replace("-", ".").split(".") else "process"


async def create(options: Options, make: Make) -> Boundary:
    if options.docker:
        if options.backend not in ("auto", "microvm"):
            raise ConfigError(
                f"the {options.backend} back end cannot honour `docker`: an engine needs root, and"
                " only a machine's own kernel can give that without the host's; use"
                " backend='microvm'"
            )
        return await make("microvm", options)
    if options.backend != "auto":
        return await _create_on(options.backend, options, make)
    if options.runtime:
        return await _create_on("gvisor" if "/" in options.runtime else "docker", options, make)

    failures = []
    for name in _LIGHTEST_FIRST[options.isolation]:
        try:
            return await _create_on(name, options, make)
        except (BackendUnavailable, ConfigError) as error:
            failures.append(error)
    kind = ConfigError if all(type(it) is ConfigError for it in failures) else BackendUnavailable
    causes = ". And ".join(map(str, failures))
    raise kind(f"no back end gives isolation={options.isolation!r} here: {causes}")


async def _create_on(name: str, options: Options, make: Make) -> Boundary:
    if name == "native" or (name, options.isolation) == ("gvisor", "vm"):
        raise _too_weak(name, "process" if name == "native" else name, options)
    if name == "docker" and options.runtime is None:
        options = replace(options, runtime=await _runtime_for(options))
    boundary = await make(name, options)
    # The guest has started, but has had no code, file or secret.
    given = boundary.protections.isolation
    if given not in STRENGTHS[STRENGTHS.index(options.isolation) :]:
        await boundary.destroy()
        raise _too_weak(name, given, options)
    return boundary


async def _runtime_for(options: Options) -> str:
    from fumehood.backends.docker.boundary import identify
    from fumehood.backends.docker.engine import Engine

    async with Engine.connected(options.engine) as engine:
        report = engine.report
        for name in engine.report.runtimes if options.isolation == "gvisor" else ():
            if not report.gvisor_runtimes:
                with suppress(BackendUnavailable):  # One that starts nothing is of no use.
                    report = await identify(engine, options, name)
    fit = sorted(name for name in report.runtimes if kernel_of(name) == "vm")
    if options.isolation == "gvisor":
        fit[:0] = sorted(report.gvisor_runtimes, key=lambda name: (name != "runsc", name))
    if not fit:
        wanted = "gVisor's runsc" if options.isolation == "gvisor" else "Kata Containers"
        raise BackendUnavailable(
            f"the container engine has no runtime for isolation={options.isolation!r};"
            f" install {wanted} in it"
        )
    return report.default_runtime if report.default_runtime in fit else fit[0]


def _too_weak(name: str, given: str, options: Options) -> ConfigError:
    under = f" with runtime={options.runtime!r}" if options.runtime else ""
    remedy = _REMEDIES[name if name == "kubernetes" else options.isolation]
    return ConfigError(
        f"the {name} back end{under} gives only {given} isolation, and `isolation` asks for"
        f" {options.isolation}; {remedy}"
    )
