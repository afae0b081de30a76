"""The everyday calls of two installs of fumehood, in turn: python two_versions.py BEFORE AFTER.

Each is the path of a virtual environment. This is for judging a change.
"""

import subprocess
import sys

from harness import command, race, report

WORKER = """
import sys, fumehood
box = fumehood.Sandbox(backend="native")
def first_cell():
    with fumehood.Sandbox(backend="native") as new:
        return new.run("1").ok
for line in sys.stdin:
    print(eval(line) is not False, flush=True)
"""
CALLS = {
    "A run from a spare": ("fumehood.run('print(1)').ok", 150, 0.05),
    "A run with no spare": ("fumehood.run('print(1)', spares=0).ok", 100, 0.05),
    "100 runs back to back": ("all(fumehood.run('print(1)').ok for _ in range(100))", 4, 0.2),
    "A new sandbox's first cell": ("first_cell()", 100, 0.05),
    "A command": ("box.exec(['true']).ok", 200, 0.005),
    "A cell": ("box.run('1').ok", 200, 0.005),
    "A file, written and read": ("box.files.write('f', 'x') or box.files.read('f')", 200, 0.005),
}


def asking(worker, line):
    def call():
        print(line, file=worker.stdin, flush=True)
        assert worker.stdout.readline() == "True\n"

    return call


if __name__ == "__main__":
    installs = dict(zip(("before", "after"), sys.argv[1:], strict=True))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = {
        name: subprocess.Popen([f"{it}/bin/python", "-c", WORKER], **pipes)
        for name, it in installs.items()
    }
    for title, (line, rounds, pause) in CALLS.items():
        rivals = {name: asking(worker, line) for name, worker in workers.items()}
        report(title, race(rivals, rounds, pause), "before")
    for worker in workers.values():
        worker.communicate()
    for words in (["run", "-c", "print(1)"], ["--help"]):
        rivals = {
            name: command(f"{it}/bin/fumehood", *words, input=b"") for name, it in installs.items()
        }
        report(f"`fumehood {words[0]}`", race(rivals, 30, 0.1), "before")
