"""Runs each benchmark, or those named, and writes the figures into docs/internals/performance.md.

Each row and each note there begins with its benchmark's name, and is replaced by that name.
"""

import re
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs/internals/performance.md"
LINE = re.compile(r"^(\| |- )`(\w+)`.*\n", re.MULTILINE)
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
    argv = [sys.executable, HERE / f"{name}.py"]
    if name == "builds":  # It needs Harbor and Docker's plugins.
        argv = [HERE.parent / "scripts/test-builds", "benchmark"]
    with cluster() if name == "kubernetes_pods" else nullcontext():
        printed = subprocess.check_output(argv, text=True)
    print(printed, flush=True)
    return printed


def with_figures(page, name, printed):
    _machine, *lines = filter(None, printed.splitlines())
    new = {
        "| ": "".join(f"| `{name}` {line}\n" for line in lines if line[0] == "|"),
        "- ": "".join(f"- `{name}`: {line}\n" for line in lines if line[0] != "|"),
    }
    return LINE.sub(lambda it: new.pop(it[1], "") if it[2] == name else it[0], page)


def draw(page):
    from matplotlib import pyplot, rcParams

    rows = [line.split(" | ")[2:6] for line in page.splitlines() if f"| {CHARTED} |" in line]
    bars = [rows[0][2:], *(row[:2] for row in rows)]
    names, times = [it.replace("`", "") for it, _ in bars], [float(ms.split()[0]) for _, ms in bars]
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fumehood"})
    figure, axes = pyplot.subplots(figsize=(8, 0.4 * len(bars) + 0.8), layout="tight")
    colours = ["#0f766e" if name == "fumehood" else "#94a3b8" for name in names]
    axes.bar_label(axes.barh(names, times, color=colours), fmt="%.1f", padding=3)
    axes.invert_yaxis()
    axes.set_xlabel("ms from the call to the result, p50")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


def main():
    known = list(dict.fromkeys(found[2] for found in LINE.finditer(PAGE.read_text())))
    if unknown := set(sys.argv[1:]) - set(known):
        sys.exit(f"no benchmark is called {min(unknown)}; choose from {', '.join(known)}")
    failed = []
    for name in sys.argv[1:] or known:
        try:
            figures = measure(name)
        except subprocess.CalledProcessError:
            failed.append(name)
            continue
        PAGE.write_text(page := with_figures(PAGE.read_text(), name, figures))
        if name == "fresh":
            draw(page)
    sys.exit(f"these failed, and keep their old figures: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
