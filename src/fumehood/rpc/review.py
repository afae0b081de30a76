"""A reviewed workspace in a sandbox that another process runs.

The baseline, and all that reads or writes the user's folder, stay here. The serving side is
trusted no more than the guest: it answers the same questions, and its answers get the same checks.
"""

import asyncio
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING

from fumehood.errors import ConfigError
from fumehood.options import Options
from fumehood.options.values import quoted
from fumehood.supervisor.admission import recorder_for
from fumehood.supervisor.review import BaseReview
from fumehood.workspace.baseline import Baseline
from fumehood.workspace.folder import checked_root
from fumehood.workspace.stored_baseline import StoredBaseline
from fumehood.workspace.withheld import Withheld

if TYPE_CHECKING:
    from fumehood.audit.recorder import Recorder
    from fumehood.rpc.proxy import Proxy


class AttachedReview(BaseReview):
    """In a sandbox that another process runs."""

    def __init__(self, proxy: "Proxy", source: Baseline | StoredBaseline) -> None:
        super().__init__(proxy, proxy)
        self._proxy = proxy
        self._source = source

    @property
    def _options(self) -> Options:
        return self._proxy.options

    def _load(self) -> Baseline:
        return self._source.load() if isinstance(self._source, StoredBaseline) else self._source

    def _changing(self) -> AbstractContextManager[Baseline]:
        return (
            self._source.changing()
            if isinstance(self._source, StoredBaseline)
            else super()._changing()
        )

    def recorder(self) -> "Recorder | None":
        if recorder := recorder_for(self._options):
            recorder.sandbox = self._proxy.recorded_as
        return recorder


def check(options: Options) -> None:
    """Refuse a workspace before a sandbox is paid for."""
    checked_root(str(options.workspace))


async def copy_in(proxy: "Proxy") -> None:
    """Fill a new sandbox. A named one's baseline is stored before the sandbox itself is."""
    own = replace(proxy.options, workspace=proxy.mine.workspace, withhold=proxy.mine.withhold)
    baseline = await asyncio.to_thread(Baseline, own)
    await AttachedReview(proxy, baseline).copy_in()
    await adopt(proxy, baseline)


async def adopt(proxy: "Proxy", baseline: Baseline) -> None:
    if proxy.name is None:
        proxy.review = AttachedReview(proxy, baseline)
        proxy.reviewed(baseline.root, baseline.withhold, baseline.withheld)
    else:
        await asyncio.to_thread(stored_baseline_of(proxy).create, baseline)
        find(proxy, must_match=False)


def find(proxy: "Proxy", *, must_match: bool) -> None:
    """Take up a named sandbox's stored baseline. A bad one does not keep anyone from its files."""
    stored, mine, root = stored_baseline_of(proxy), proxy.mine, None
    options = proxy.options
    if stored.exists() or (options.workspace and options.workspace_mode == "review"):
        proxy.review = AttachedReview(proxy, stored)
        try:
            root, withhold, withheld = stored.about()
        except ConfigError:
            if must_match and stored.exists():
                raise
        else:
            proxy.reviewed(root, withhold, tuple(Withheld(*it) for it in withheld))
    if not must_match:
        return
    if root != checked_root(str(mine.workspace)):
        has = f"the workspace {quoted(root)}" if root else "no workspace from this machine"
        difference = f"{has}, not {quoted(mine.workspace)}"
    elif "withhold" in mine.asked and mine.withhold != proxy.options.withhold:
        difference = f"withhold={quoted(proxy.options.withhold)}, not {quoted(mine.withhold)}"
    else:
        return
    raise ConfigError(
        f"the sandbox {proxy.name!r} has {difference}; leave out what differs, or use another name"
    )


def stored_baseline_of(proxy: "Proxy") -> StoredBaseline:
    return StoredBaseline.of(proxy.endpoint.server, str(proxy.name), str(proxy.id))
