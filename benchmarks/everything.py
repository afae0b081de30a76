"""Runs each benchmark, or those named, and writes the figures into docs/internals/performance.md.

That page names each one in a comment, and all up to the next heading of its level is replaced.
"""

import re
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs/internals/performance.md"
SECTION = re.compile(r"(<!-- (\w+)\.py -->\n)(.*?)(?=^## |\Z)", re.DOTALL | re.MULTILINE)
CHARTED = "One run on native"


@contextmanager
def cluster():
    """Only for as long as it is needed, since even idle it takes CPU from the others."""
    script = HERE.parent / "scripts/cluster"
    was_running = subprocess.run([script, "env"], capture_output=True).returncode == 0
    try:
        subprocess.run([script, "start"], check=True)
        yield
    finally:
        if not was_running:
            subprocess.run([script, "stop"])


def measure(name):
    print(f"== {name}", flush=True)
    with cluster() if name == "kubernetes_pods" else nullcontext():
        printed = subprocess.check_output([sys.executable, HERE / f"{name}.py"], text=True)
    print(printed, flush=True)
    return printed


def draw(page):
    from matplotlib import pyplot, rcParams

    table = page.partition(f"### {CHARTED}\n")[2].partition("###")[0]
    rows = re.findall(r"^\| (.+?) \| ([\d.]+) \|", table, re.MULTILINE)
    names, times = [name.replace("`", "") for name, _ in rows], [float(ms) for _, ms in rows]
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fumehood"})
    figure, axes = pyplot.subplots(figsize=(8, 0.4 * len(rows) + 0.8), layout="tight")
    colours = ["#0f766e" if name == "fumehood" else "#94a3b8" for name in names]
    axes.bar_label(axes.barh(names, times, color=colours), fmt="%.1f", padding=3)
    axes.invert_yaxis()
    axes.set_xlabel("ms from the call to the result, p50")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


def main():
    known = [found[2] for found in SECTION.finditer(PAGE.read_text())]
    if unknown := set(sys.argv[1:]) - set(known):
        sys.exit(f"no benchmark is called {min(unknown)}; choose from {', '.join(known)}")
    failed = []
    for name in sys.argv[1:] or known:
        try:
            figures = measure(name)
        except subprocess.CalledProcessError:
            failed.append(name)
            continue
        page = PAGE.read_text()
        found = next(it for it in SECTION.finditer(page) if it[2] == name)
        page = f"{page[: found.start(3)]}\n{figures.strip()}\n\n{page[found.end(3) :]}"
        PAGE.write_text(page.rstrip() + "\n")
        if name == "fresh":
            draw(page)
    sys.exit(f"these failed, and keep their old figures: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
