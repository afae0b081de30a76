"""Reads the manual's pages into links, anchors and snippets.

A snippet's first line, or an HTML comment just above it, says how it is tested:

    # report.py                  is saved under that name, for later snippets
    # Needs the package index.   runs, in the slow tier
    # Needs a server.            runs, against `fumehood serve` on loopback
    # Needs anything else.       is not run, but its names, keywords and flags are checked
    # Runs until Ctrl-C.         the same

Any other `python`, `sh` or `console` snippet runs. Its output must be what the page shows: in a
`text` block that follows it, in the comments after its `print` calls, or below each `$` line.
There, `...` stands for any text.
"""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*/*.md"))]
INDEX, SERVER = "the package index", "a server"


@dataclass(frozen=True)
class Snippet:
    place: str
    language: str
    text: str
    file: str | None
    needs: str | None
    shown: str | None

    @property
    def runs(self):
        return self.language in ("python", "sh", "console") and self.needs in (None, INDEX, SERVER)

    def commands(self):
        """Of a `console` snippet: each command, with the output below it."""
        return re.findall(r"(?m)^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", self.text)


@functools.cache
def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def _inline(page):
    return [child for token in _tokens(page) for child in token.children or ()]


def links(page):
    found = (child.attrs.get("href") or child.attrs.get("src") for child in _inline(page))
    return [target for target in found if target and not re.match("https?:", target)]


def code_spans(page):
    return [child.content for child in _inline(page) if child.type == "code_inline"]


def anchors(page):
    """As GitHub makes them."""
    tokens, found = _tokens(page), []
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            text = "".join(child.content for child in tokens[index + 1].children)
            found.append(re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-"))
    repeats = (f"{name}-{n}" for name in found for n in range(1, found.count(name)))
    return {*found, *repeats}


def snippets(page):
    tokens = [None, *_tokens(page), None]
    for before, token, after in zip(tokens, tokens[1:], tokens[2:], strict=False):
        if token.type != "fence":
            continue
        first = token.content.partition("\n")[0]
        if before and before.type == "html_block":
            first = "# " + before.content.strip("<!-> \n")
        file = re.fullmatch(r"# ([\w-]+\.\w+)", first)
        needs = re.match(r"# (?:Needs|Runs until) (.+?)(?:\.$|[.:] )", first)
        shown = None
        if after and after.type == "fence" and after.info == "text":
            shown = after.content
        elif comments := re.findall(r"(?m)^ *print\(.*\)  # (.*)$", token.content):
            shown = "\n".join(comments)
        place = f"{page.relative_to(ROOT)}:{token.map[0] + 1}"
        yield Snippet(place, token.info, token.content, file and file[1], needs and needs[1], shown)
