"""Carries a Dockerfile out: each stage that the last one needs, an instruction at a time."""

import json
import posixpath
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from fumehood.backends.engine_images import ensure_image
from fumehood.builds import dockerfile, files, mounts
from fumehood.builds.context import Context
from fumehood.builds.copying import Copy, Source
from fumehood.builds.dockerfile import Failed, Instruction, at_line
from fumehood.builds.running import PRIVATE, Run, Runner
from fumehood.builds.settings import Settings
from fumehood.builds.steps import Root, Steps
from fumehood.builds.words import Refused
from fumehood.errors import ConfigError
from fumehood.images import Image, sources
from fumehood.images.manifests import MOST_LAYERS
from fumehood.images.tars import Entry
from fumehood.images.work import shown
from fumehood.options import Options

_MOST_STAGES = 100
_PROXIES = re.compile("(http|https|ftp|all|no)_proxy", re.IGNORECASE)
# It runs on the fallback Python, under the firewall.
_DOWNLOAD = """\
import hashlib, os, shutil, sys, urllib.request
url, wanted = sys.argv[1:]
try:
    with urllib.request.urlopen(url) as reply, open("/download", "w+b") as file:
        shutil.copyfileobj(reply, file)
        file.seek(0)
        found = "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()
except Exception as error:
    sys.exit(f"cannot download it: {error}")
os.chmod("/download", 0o600)
sys.exit(f"its checksum is {found}" if wanted not in ("", found) else 0)
"""


@dataclass
class Stage:
    """A stage, as far as it has been built."""

    root: Root
    settings: Settings


@dataclass
class Build:
    """One build."""

    context: Context
    arguments: Mapping[str, str]
    secrets: Mapping[str, bytes]
    options: Options
    steps: Steps
    show: Callable[[str], object]

    async def run(self, text: str, target: str | None, name: str | None) -> Image:
        self._runner = Runner(self.options, self.steps, self.show)
        self._built: dict[int, Stage | None] = {}
        self._images: dict[str, Image] = {}
        try:
            self._read(dockerfile.parse(text))
            if target and target.lower() not in self._names:
                raise Refused(f"it has no stage {shown(target)!r}; check the target")
            last = self._names.index(target.lower()) if target else len(self._names) - 1
            stage = await self._stage(last)
            return await self._keep(stage.root, stage.settings.config, name)
        finally:
            for image in self._images.values():
                image.release()

    def _read(self, steps: list[Instruction]) -> None:
        """Divide it into stages, and refuse all that can be before any step is run."""
        machine = self.steps.work.architecture
        platform = {"PLATFORM": f"linux/{machine}", "OS": "linux", "ARCH": machine, "VARIANT": ""}
        self._top = Settings({}, {})
        self._top.variables = {
            side + name: self.arguments.get(side + name, value)
            for side in ("BUILD", "TARGET")
            for name, value in platform.items()
        }
        self._stages: list[list[Instruction]] = []
        self._names: list[str] = []
        for step in steps:
            with at_line(step.line):
                if step.word == "FROM":
                    self._names.append(self._name_of(step))
                    self._stages.append([step])
                elif self._stages:
                    self._stages[-1].append(step)
                elif step.word == "ARG":
                    self._top.arg(step, self.arguments)
                else:
                    raise Refused(f"{step.word} comes before any FROM; put a FROM first")
                for flag, value in step.flags:
                    if flag == "mount" and "$" not in value:
                        mounts.fields(self._top.expand(value, step))
                    if flag == "network" and value.lower() not in ("default", "none"):
                        raise Refused(f"--network={shown(value)} is not supported; use `allow`")
        if not self._stages:
            raise Refused("it has no FROM; check that it is a Dockerfile")

    def _name_of(self, step: Instruction) -> str:
        rest = step.rest.lower().split()[1:]
        if rest and (len(rest) != 2 or rest[0] != "as" or rest[1] in self._names):
            raise Refused("write FROM IMAGE, or FROM IMAGE AS NAME with a name of its own")
        if len(self._names) >= _MOST_STAGES:
            raise Refused(f"it has over {_MOST_STAGES} stages; join some")
        return rest[1] if rest else ""

    async def _stage(self, number: int) -> Stage:
        if number in self._built:
            if done := self._built[number]:
                return done
            raise Refused("this stage needs itself; check each --from")
        self._built[number] = None
        first, *rest = self._stages[number]
        title = f"{self._names[number] or number} " * (len(self._stages) > 1)
        with at_line(first.line):
            stage = await self._begin(first, number)
            try:
                triggers = dockerfile.parse("\n".join(stage.settings.take_triggers()))
            except Failed as error:
                raise Refused(f"in its ONBUILD, {error}") from None
        rest[:0] = (it._replace(line=first.line) for it in triggers)
        self.show(f"[{title}1/{len(rest) + 1}] {first}")
        for count, step in enumerate(rest, 2):
            with at_line(step.line):
                await self._step(stage, step, f"[{title}{count}/{len(rest) + 1}] {step}")
        self._built[number] = stage
        return stage

    async def _begin(self, step: Instruction, number: int) -> Stage:
        own = f"linux/{self.steps.work.architecture}"
        wanted = self._top.expand(step.flag("platform"), step).lower() or own
        if wanted.replace("x86_64", "amd64").split("/")[:2] != own.split("/"):
            raise Refused(f"this machine builds only for {own}; leave --platform out")
        name = self._top.expand(step.rest.split()[0], step)
        if name and name.lower() in self._names[:number]:
            below = await self._stage(self._names.index(name.lower()))
            settings = Settings(below.settings.config, self._top.variables)
            settings.variables |= below.settings.variables
            return Stage(Root(below.root.image, below.root.added), settings)
        image = await self._image(name)
        return Stage(Root(image), Settings(image.settings, self._top.variables))

    async def _image(self, name: str) -> Image:
        if name not in self._images:
            if name.lower() == "scratch":
                self._images[name] = await self._keep(None, {"WorkingDir": "/"}, None)
            else:
                try:
                    options = replace(self.options, image=sources.by_name_only(name))
                    self._images[name] = await ensure_image(options)
                except ConfigError as error:
                    raise Refused(str(error)) from None
        return self._images[name]

    async def _keep(self, root: Root | None, config: object, name: str | None) -> Image:
        document = {
            "architecture": self.steps.work.architecture,
            "os": "linux",
            "config": config,
            "rootfs": {"type": "layers", "diff_ids": root.layers if root else []},
        }
        base = root.image.name if root else ""
        return await sources.keep_built(json.dumps(document).encode(), name, base, self.steps.work)

    async def _origin(self, name: str) -> Context | Root:
        """What `--from` names."""
        if not name:
            return self.context
        if name.lower() in self._names:
            return (await self._stage(self._names.index(name.lower()))).root
        if name in map(str, range(len(self._names))):
            return (await self._stage(int(name))).root
        return Root(await self._image(name))

    async def _step(self, stage: Stage, step: Instruction, title: str) -> None:
        if step.word == "RUN":
            return await self._run(stage.root, await self._command(stage, step), title)
        if step.word in ("COPY", "ADD"):
            return await self._copy(stage, step, title)
        if step.word == "FROM":
            raise Refused("its image has ONBUILD FROM; use another")
        if step.word == "ARG":
            stage.settings.arg(step, self.arguments)
        else:
            getattr(stage.settings, step.word.lower())(step)
        if step.word == "WORKDIR":
            return await self._make_folder(stage, title)
        self.show(title)
        return None

    async def _lay(
        self, root: Root, recipe: object, title: str, make: Callable[[Path], Awaitable[list[str]]]
    ) -> None:
        """Add a step's layer to `root`, from the cache or else by `make`."""
        if len(root.layers) >= MOST_LAYERS:
            raise Refused(f"the image would have over {MOST_LAYERS} layers; join some steps")

        def begin(scratch: Path) -> Awaitable[list[str]]:
            self.show(title)
            return make(scratch)

        made = self.steps.made
        root.added += await self.steps.once((root.layers, recipe), title.partition("] ")[2], begin)
        if self.steps.made == made:
            self.show(f"{title} (cached)")

    async def _make_folder(self, stage: Stage, title: str) -> None:
        path, user = stage.settings.folder, stage.settings.current_user

        def make(scratch: Path) -> list[str]:
            if files.is_folder(
                stage.root.tree().get(real := files.resolve(stage.root.tree(), path))
            ):
                return []
            (layer := Copy(stage.root, user)).folder(real, layer.like)
            return self.steps.store(layer.entries, scratch)

        work = self.steps.work
        await self._lay(stage.root, (path, user), title, lambda it: work.in_thread(make, it))

    async def _copy(self, stage: Stage, step: Instruction, title: str) -> None:
        settings, work = stage.settings, self.steps.work
        chown, chmod = (settings.expand(step.flag(it), step) for it in ("chown", "chmod"))
        *named, last = step.as_list() or re.sub(r"(<<-?)\s+", r"\1", step.rest).split()
        if not named:
            raise Refused(f"{step.word} has no target; write {step.word} SOURCE TARGET")
        last = settings.expand(last, step)
        is_folder = posixpath.basename(last) in ("", ".")
        target = f"/{files.clean(settings.folder, last)}" + "/" * is_folder
        origin = await self._origin(settings.expand(step.flag("from"), step))
        wanted = [await self._source(it, origin, settings, step) for it in named]

        def make(scratch: Path) -> list[str]:
            layer = Copy(stage.root, chown, chmod)
            for source in wanted:
                layer.add(source, target, scratch, work)
            return self.steps.store(layer.entries, scratch, layer.content)

        recipe = await work.in_thread(lambda: [it.recipe() for it in wanted])
        whole = (recipe, target, chown, chmod)
        await self._lay(stage.root, whole, title, lambda it: work.in_thread(make, it))

    async def _source(
        self, word: str, origin: Context | Root, settings: Settings, step: Instruction
    ) -> Source:
        if heredoc := step.heredocs.get(word):
            text = heredoc.text
            if heredoc.expands:
                text = settings.expand(text, step, quotes=False)
            return Source(text.encode(errors="surrogateescape"), _name(heredoc.name))
        path = settings.expand(word, step)
        if not re.match(r"[a-z]+://|git@", path, re.IGNORECASE):
            if step.flag("checksum"):
                raise Refused("--checksum is for a URL; leave it out")
            return Source(origin, path, unpacks=step.word == "ADD")
        is_file = re.match("https?://", path) and not re.search(r"\.git(#|$)", path)
        if step.word == "COPY" or not is_file:
            raise Refused("only ADD takes a URL, and only that of a file; use git or curl in a RUN")
        checksum = settings.expand(step.flag("checksum"), step).lower()
        argv = ["/.fumehood/bin/python3", "-Ic", _DOWNLOAD, path, checksum]
        root = Root(await self._image("scratch"))
        await self._run(root, Run(argv, {}, "", "/"), f"[download] {step}")
        return Source(root, "download", name=_name(unquote(urlsplit(path).path)))

    async def _command(self, stage: Stage, step: Instruction) -> Run:
        settings = stage.settings
        run = Run(
            [], settings.variables | dict(self.options.env), settings.current_user, settings.folder
        )
        run.has_network = step.flag("network").lower() != "none"
        run.unkeyed = {name: it for name, it in self.arguments.items() if _PROXIES.fullmatch(name)}
        heredocs = list(step.heredocs.values())
        if list(step.heredocs) != ["".join(step.rest.split())]:
            text = "\n".join([step.rest, *(it.source for it in heredocs)])
            run.argv = settings.in_shell(text) if heredocs else settings.command(step)
        elif heredocs[0].text.startswith("#!"):
            run.given[PRIVATE] = heredocs[0].text.encode(errors="surrogateescape"), Entry("file")
            run.argv = settings.in_shell(PRIVATE)
        else:
            run.argv = settings.in_shell(heredocs[0].text)
        if not run.argv:
            raise Refused("RUN has no command; give one")
        for said in (
            mounts.fields(settings.expand(it, step)) for flag, it in step.flags if flag == "mount"
        ):
            if said["type"] == "secret":
                mounts.add_secret(run, said, self.secrets)
                continue
            source = None
            if said["type"] == "bind":
                source = Source(
                    await self._origin(said.get("from", "")), files.clean(said.get("source", ""))
                )
            mounts.add_folder(run, said, source, self.context.folder)
        return run

    async def _run(self, root: Root, run: Run, title: str) -> None:
        # What a login fetched is not for a build that has none, even if it copies the step.
        logins = sorted(it.host for it in self.options.credentials)
        recipe = (await self.steps.work.in_thread(run.recipe), logins)
        await self._lay(root, recipe, title, lambda it: self._runner.run(root, run, it))


def _name(path: str) -> str:
    return posixpath.basename(files.clean(path.replace("\0", ""))) or "download"
