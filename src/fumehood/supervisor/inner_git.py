"""The sandbox's own git, as a review uses it. Filters and drivers run only there."""

import asyncio
from collections.abc import Iterable
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING

from fumehood.backends.base import WORKSPACE
from fumehood.errors import FumehoodError
from fumehood.ops import Way, files
from fumehood.ops.processes import Execute, Launch
from fumehood.result import Result
from fumehood.supervisor import host_trees
from fumehood.workspace import bundles
from fumehood.workspace.baseline import Baseline
from fumehood.workspace.host_git import SECONDS, lines

if TYPE_CHECKING:
    from fumehood.workspace.host_edits import HostCommits

_BUNDLE = f"{WORKSPACE}/.git/fumehood.bundle"
_PACK = f"{WORKSPACE}/.git/fumehood.pack"
_NOT_FOUND = 127

# Takes a line for each ref: its name, and its old and new ids on the host, or "-". Prints any that
# cannot follow here. The arguments are the host's old and new branches, and its HEAD's ids.
_CATCH_UP = """
git() { command git -c core.hooksPath=/dev/null "$@"; }
id_of() { git rev-parse --quiet --verify "$1" || :; }
may_move() { [ -z "$1" ] || [ "$1" = "$2" ] || git merge-base --is-ancestor "$1" "$3"; }
if [ -e .git/fumehood.pack ]; then
    git index-pack --stdin <.git/fumehood.pack >/dev/null
    rm -f .git/fumehood.pack
fi
before=$(id_of HEAD)
on=$(git symbolic-ref --quiet HEAD || :)
while read -r name old new; do
    own=$(id_of "$name")
    if [ "$new" = - ]; then
        if [ "$own" = "$old" ] && { [ "$name" != "$on" ] || [ "$name" = "${4:+$1}" ]; }; then
            git update-ref -d "$name"
        fi
    elif ! { { [ "${name#refs/remotes/}" != "$name" ] || may_move "$own" "$old" "$new"; } &&
        git update-ref -m "fumehood sync" "$name" "$new" ||
        git merge-base --is-ancestor "$new" "$own"; }; then
        git update-ref "refs/remotes/host/${name#refs/*/}" "$new"
        echo "$name"
    fi
done
if [ "$on" = "$1" ] && [ -n "$4" ] && [ "$1$3" != "$2$4" ]; then
    if [ -n "$(id_of "$2")" ] && { [ "$1" = "$2" ] || may_move "$before" "$3" "$4"; }; then
        git symbolic-ref HEAD "$2"
    elif may_move "$before" "$3" "$4"; then
        git update-ref --no-deref HEAD "$4"
    else
        git update-ref refs/remotes/host/HEAD "$4"
        echo HEAD
    fi
fi
after=$(id_of HEAD)
[ "$before" != "$after" ] || exit 0
git read-tree -i -m $before "$after" || git reset --quiet
# The host has finished a merge or a rebase that was under way when it was copied.
! git merge-base --is-ancestor MERGE_HEAD HEAD 2>/dev/null || git merge --quit
[ -n "$on" ] || [ -z "$2" ] || git rebase --quit 2>/dev/null || :
"""


async def set_up(way: Way, baseline: Baseline) -> None:
    """Once the folder's own files are in."""
    git = baseline.git
    for source, only, target in git.parts:
        async with aclosing(host_trees.pack(source, only, max_file=files.LARGEST)) as batches:
            await way.perform(files.PutTree(batches, f"{WORKSPACE}/{target}"))
    await way.perform(files.Write({f"{WORKSPACE}/{it}": data for it, data in git.files.items()}))
    await way.perform(files.ConfigureGit(git.settings))
    if ".git" in git.private and git.repository and git.repository.has_reftable:
        # The copy has the table of the main working tree, and so its HEAD.
        head = ["symbolic-ref", "HEAD", git.branch] if git.branch else []
        await _run(way, "git", *head or ["update-ref", "--no-deref", "HEAD", git.refs["HEAD"]])
    git.close()
    await hide_withheld(way, baseline)


async def hide_withheld(way: Way, baseline: Baseline) -> None:
    """Or git would show a tracked secret as deleted, and `commit -a` would delete it."""
    if not baseline.hidden:
        return
    tracked = await asyncio.to_thread(baseline.ignored.tracked_under, baseline.hidden)
    for top in sorted({"", *baseline.repositories}, reverse=True):  # The innermost first.
        prefix = top and f"{top}/"
        if own := [path[len(prefix) :] for path in tracked if path.startswith(prefix)]:
            tracked = [path for path in tracked if not path.startswith(prefix)]
            words = ("-C", top or ".", "update-index", "--skip-worktree", "-z", "--stdin")
            await _run(way, "git", *words, stdin=lines(own, "\0"))


async def catch_up(way: Way, baseline: Baseline, host: "HostCommits") -> list[str]:
    """Move its refs as the host's have moved. Gives those that it has moved otherwise itself."""
    if host.pack:
        async with aclosing(host_trees.pack(host.pack, max_file=files.LARGEST)) as batches:
            await way.perform(files.PutTree(batches, _PACK))
    old = baseline.refs
    new = dict.fromkeys(host.gone, "-") | host.moved  # A name may have become a folder of them.
    moves = (f"{name} {old.get(name, '-')} {id}" for name, id in new.items() if name != "HEAD")
    heads = (baseline.branch, host.branch, old.get("HEAD"), host.refs.get("HEAD"))
    script = ("sh", "-ec", f"command -v git >/dev/null || exit {_NOT_FOUND}{_CATCH_UP}", "sh")
    result = await _run(way, *script, *(it or "" for it in heads), stdin=lines(moves))
    if not result.ok and result.exit_code != _NOT_FOUND:
        raise FumehoodError(
            f"the files are synced, but git could not take the commits ({_cause(result)!r}); mend"
            " that in the sandbox, and sync again"
        )
    return [name for name in result.stdout.splitlines() if name in (*host.moved, "HEAD")]


async def bundle(way: Way, known: Iterable[str]) -> bytes | None:
    refs = ("--ignore-missing", "--branches", "--tags", "HEAD", "--stdin")
    asked = lines(f"^{commit}" for commit in known)
    result = await _run(way, "git", "bundle", "create", _BUNDLE, *refs, stdin=asked)
    if not result.ok:
        is_none = any(it in result.stderr for it in ("empty bundle", "Need a repository"))
        if result.exit_code == _NOT_FOUND or is_none:
            return None
        raise FumehoodError(f"git could not bundle the commits ({_cause(result)!r}); mend that")
    try:
        data = await way.perform(files.Read(_BUNDLE))
    finally:
        with suppress(OSError, FumehoodError):
            await way.perform(files.Remove(_BUNDLE))
    if not data.startswith(bundles.SIGNATURES):
        raise FumehoodError("what the sandbox's git wrote is not a bundle; use the diff")
    return data


def _cause(result: Result) -> str:
    return result.limit or result.stderr.strip()[-200:]


async def _run(way: Way, *argv: str, stdin: bytes = b"") -> Result:
    launch = Launch(program={"argv": list(argv)}, env={"LC_ALL": "C"}, stdin=stdin)
    try:  # Timed here, since a key's `timeout` may be lower, and would refuse ours.
        async with asyncio.timeout(SECONDS):
            return await way.perform(Execute(launch))
    except TimeoutError:
        raise FumehoodError("git took too long in the sandbox; use the diff") from None
