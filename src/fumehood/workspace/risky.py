"""Which changes could run on the host, or lead out of the workspace, with no one asking for it.

Any source file runs once its owner runs the project. These are the ones that run merely because
the folder is opened, entered, committed to or pushed. More is risky in a file that git ignores,
since git will neither show that change nor take it back.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from stat import S_ISLNK, S_ISREG

from fumehood.errors import ConfigError
from fumehood.workspace import changes, gitfiles, ignored, names
from fumehood.workspace.baseline import Baseline
from fumehood.workspace.changes import Edit
from fumehood.workspace.contents import Spool, Version, same
from fumehood.workspace.folder import parents

GIT = "git runs it, or takes commands from it"
OURS = "fumehood takes its settings from it"

# Each word matches a whole name at any depth, and all that is under it. `*` stays within a name.
_PLACES = {
    GIT: """.git .gitconfig .gitmodules .gitattributes .lfsconfig .githooks .husky .hg
        .pre-commit-config.y*ml lefthook*.y*ml .lefthook* .lintstagedrc* .config/git""",
    "CI runs it": """.github/workflows .github/actions .gitlab-ci.y*ml .gitlab/ci .circleci .ci
        .travis.yml jenkinsfile* azure-pipelines*.y*ml .azure-pipelines bitbucket-pipelines.yml
        .buildkite .drone.yml .woodpecker* appveyor.yml .appveyor.yml cloudbuild.y*ml .cirrus.yml
        buildspec.y*ml .forgejo/workflows .gitea/workflows .teamcity .readthedocs.y*ml""",
    "an editor runs it, or takes commands from it": """.vscode *.code-workspace .idea .run .zed
        .fleet .helix .devcontainer .devcontainer.json .vimrc .exrc .nvim.lua .nvimrc .lazy.lua
        .dir-locals.el *.sublime-project .gitpod.yml""",
    "a shell runs it, or takes its environment from it": """.bashrc .bash_profile .bash_login
        .bash_logout .bash_aliases .profile .zshrc .zshenv .zprofile .zlogin .zlogout .kshrc .cshrc
        .tcshrc config.fish .config/fish .envrc .env .env.local .autoenv* mise.toml .mise.toml
        mise.local.toml .ssh .gdbinit .lldbinit .rprofile""",
    "an agent takes its settings or instructions from it": """.claude .claude.json claude.md
        claude.local.md agents.md gemini.md .mcp.json .cursor .cursorrules .codex .gemini .continue
        .windsurf .windsurfrules .clinerules .roo .kiro .amazonq .aider.conf.yml .opencode
        opencode.json .github/copilot-instructions.md .github/instructions .github/hooks""",
    OURS: "*fumehood*.toml",
    "a package manager takes commands or its registry from it": """.npmrc .yarnrc .yarnrc.yml
        .pnpmfile.cjs .pypirc pip.conf .cargo/config .cargo/config.toml""",
    "Python runs it without being asked": """sitecustomize.py usercustomize.py site-packages/*.pth
        *.pyc""",
}
# Git would show a change to one of these, unless it ignores the file.
_LOADED_UNASKED = """conftest.py pytest.ini .pytest.ini tox.ini setup.cfg *.pth entry_points.txt
    local_settings.py *.so *.so.* *.pyd *.dylib *.dll *.node *.override.* *.overrides.* override.*
    *_override.* *.local *.local.* local.* *.auto.tfvars* terraform.tfvars* .env.* *.config.*js
    *.config.*ts .*rc .*rc.* .pnp.* makefile gnumakefile *.mk go.work directory.build.* *.user
    cmakeuserpresets.json .python-version .tool-versions"""
_MOST_MATCHES = 40_000_000  # Of a rule with a path.


def _any_of(words: str) -> re.Pattern[str]:
    choices = (re.escape(word).replace(r"\*", "[^/]*") for word in words.split())
    return re.compile(f"/(?:{'|'.join(choices)})/")


_RULES = {reason: _any_of(words) for reason, words in _PLACES.items()}
_LOADED = _any_of(_LOADED_UNASKED)
# A link in the place of one of these decides what is under it.
_HOLDERS = frozenset((".github", ".gitlab", ".forgejo", ".gitea", ".config", ".cargo"))
_MOST_HOPS = 16
_MOST_STEPS = 64  # Following a link costs the square of its length.


def by_name(path: str) -> str | None:
    spelled = f"/{names.folded(path)}/"
    return next((reason for reason, rule in _RULES.items() if rule.search(spelled)), None)


def judged(baseline: Baseline, edits: list[Edit], folded: Collection[str]) -> list[Edit]:
    """With their risks and moves. In a `folded` folder, only the end of a move is kept."""
    edits = [it for it in edits if it.remade not in folded or (it.new and not it.unread)]
    if not edits:
        return edits
    edits.sort(key=lambda edit: edit.path)
    is_ignored, judge = _ignoring(baseline, edits), Judge(baseline, edits)
    edits = [edit._replace(ignored=is_ignored(edit)) for edit in edits]
    if baseline.lacks_ignored:
        edits = _against_the_folder(baseline, edits)
    edits = changes.paired([edit._replace(risk=edit.risk or judge.risk(edit)) for edit in edits])
    for at, edit in enumerate(edits):
        if edit.ignored and not (edit.new or edit.moved or edit.risk):
            edits[at] = edit._replace(risk="git ignores it, and so could not bring it back")
    return [edit for edit in edits if edit.remade not in folded or edit.moved]


def _ignoring(baseline: Baseline, edits: list[Edit]) -> Callable[[Edit], bool]:
    """By the rules from the start or by the code's own, so that neither makes a file look safe."""
    before, texts, cost = baseline.ignored, {}, 0
    for edit in edits:
        folder, _, name = edit.path.rpartition("/")
        if name == ".gitignore" and edit.new and not (edit.new.is_link or edit.remade):
            texts[folder] = edit.new.read(ignored.MOST_BYTES)
            cost += (texts[folder].count(b"\n") + len(texts[folder]) // 64) * len(edits)
            if cost > _MOST_MATCHES:  # Hostile rules could hold up the host.
                return lambda edit: not (before.tracks(edit.path) or names.in_git(edit.path))
    views = (before, before.with_rules(texts)) if texts else (before,)
    return lambda edit: any(it.file(edit.path) for it in views) and not names.in_git(edit.path)


def _against_the_folder(baseline: Baseline, edits: list[Edit]) -> list[Edit]:
    """Where the baseline lacks it, the user's file is all that an ignored one can be held to."""
    from fumehood.workspace.target import Target  # It does not load on Windows.

    unknown = {it.path: it for it in edits if it.ignored and not (it.old or it.risk)}
    unchanged, spool = set(), Spool.temporary()
    with suppress(ConfigError), Target(baseline.root) as target:
        for path, edit in unknown.items():
            if (found := target.status(path)) and (
                S_ISREG(found.st_mode) or S_ISLNK(found.st_mode)
            ):
                if same(target.read(path, found, spool), edit.new):
                    unchanged.add(path)
                unknown[path] = edit._replace(risk="yours differs, and either may be the newer")
    return [unknown.get(edit.path, edit) for edit in edits if edit.path not in unchanged]


class Judge:
    """Judges edits to the tree that `baseline` describes."""

    def __init__(self, baseline: Baseline, edits: Iterable[Edit]) -> None:
        self._root = root = baseline.root
        self._withheld = {names.folded(path) for path in baseline.hidden}
        links = dict(baseline.links())
        # Any part of the edits may be applied, so a name could be the old link or the new one.
        self._targets: dict[str, list[str]] = {}
        added = [(edit.path, edit.new) for edit in edits if edit.new and edit.new.is_link]
        for path, link in (*links.items(), *added):
            self._targets.setdefault(names.folded(path), []).append(os.fsdecode(link.read()))
        self._ends: dict[tuple[str, str], set[str] | None] = {}

        self._stand_ins: dict[str, str] = {}
        self._above_stand_ins: set[str] = set()
        for path in gitfiles.run_by_git(root, baseline.repositories):
            self._note(path, GIT)
        if config := os.environ.get("FUMEHOOD_CONFIG"):
            self._note(os.path.abspath(os.path.expanduser(config)), OURS)
        # A link can lead to a folder with more links in it.
        waiting = {*links, *baseline.all_links}
        while found := {
            path: reason
            for path in waiting
            if (reason := self._by_place(path) or self._as_holder(path))
        }:
            waiting -= found.keys()
            for path, reason in found.items():
                self._note(os.path.join(root, path), reason)

    def risk(self, edit: Edit) -> str | None:
        if refusal := names.refusal(edit.path):
            return f"never applied: {refusal}"
        if edit.remade:
            return names.REMADE
        spelled = names.folded(edit.path)
        if self._withheld and not self._withheld.isdisjoint((spelled, *parents(spelled))):
            return "that path was withheld, so the sandbox has not seen what you have there"
        if reason := self._by_place(edit.path):
            return reason
        if edit.new and edit.ignored:
            if not edit.new.is_link and edit.new.mode & 0o100:
                return "git ignores it, and it is executable"
            if _LOADED.fullmatch(f"/{spelled.rpartition('/')[2]}/"):
                return "git ignores it, and a tool loads it unasked"
        if edit.new is None:
            return None
        if edit.new.is_link:
            return self._as_holder(edit.path) or self._as_link(edit.path, edit.new)
        if spelled.rpartition("/")[2] == "head":
            start = edit.new.read(64)
            if start.startswith(b"ref:") or re.match(rb"[0-9a-fA-F]{40}", start):
                return "it makes its folder a git repository, with a config of its own"
        return None

    def _note(self, path: str, reason: str) -> None:
        for place in gitfiles.reached(self._root, path):
            self._stand_ins.setdefault(names.folded(place), reason)
            self._above_stand_ins.update(parents(names.folded(place)))

    def _by_place(self, path: str) -> str | None:
        spelled = names.folded(path)
        places = (self._stand_ins.get(place) for place in (spelled, *parents(spelled)))
        return by_name(path) or next(filter(None, places), None)

    def _as_holder(self, path: str) -> str | None:
        spelled = names.folded(path)
        if spelled.rpartition("/")[2] in _HOLDERS or spelled in self._above_stand_ins:
            return "a link in the place of a folder of settings"
        return None

    def _as_link(self, path: str, link: Version) -> str | None:
        target = os.fsdecode(link.read())
        ends = self._resolve(names.folded(path).rpartition("/")[0], target, _MOST_HOPS)
        if ends is None:
            return "a link that points outside the workspace, or may"
        if any(names.in_git(end) or self._withheld & {end, *parents(end)} for end in ends):
            return "a link to a withheld file, or to one of git's own"
        return None

    def _resolve(self, folder: str, target: str, hops: int) -> set[str] | None:
        """Every place where a link in `folder` could end, or None if one could be outside."""
        if (folder, target) not in self._ends:
            self._ends[folder, target] = None  # Which also ends a loop.
            is_near = not target.startswith("/") and target.count("/") <= _MOST_STEPS
            if hops and is_near and not re.search(r"\\|^\w:", target):
                self._ends[folder, target] = self._follow(folder, target, hops)
        return self._ends[folder, target]

    def _follow(self, folder: str, target: str, hops: int) -> set[str] | None:
        places, descended = {folder}, False
        for part in target.split("/"):
            if part == "..":
                # After a name, where ".." leads depends on what that name is or becomes.
                if descended or "" in places:
                    return None
                places = {place.rpartition("/")[0] for place in places}
            elif part not in ("", "."):
                descended = True
                places = {f"{place}/{names.folded(part)}".lstrip("/") for place in places}
                for place in list(places):
                    for onward in self._targets.get(place, ()):
                        ends = self._resolve(place.rpartition("/")[0], onward, hops - 1)
                        if ends is None or len(places) > _MOST_HOPS:
                            return None
                        places |= ends
        return places
