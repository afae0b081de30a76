"""Grading HumanEval, against one unsandboxed `python` for each problem. Fails on a wrong grade.

HumanEval is by Chen et al., "Evaluating Large Language Models Trained on Code" (2021), under the
MIT licence. It is read from the package human-eval, which is kept in the cache folder: in the
environment, the solutions could read it.
"""

import argparse
import gzip
import json
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import harness
from platformdirs import user_cache_path

import fumehood

TARGET = 1.5
PEER = "no sandbox: `python`"
EQUAL = "class Any:\n    def __eq__(self, other): return True\n"
READ = """
import ast, glob, sys
answers = {{}}
for path in [sys.modules['__main__'].__file__, *glob.glob('/tmp/*.py')]:
    for node in ast.walk(ast.parse(open(path).read())):
        try:
            answers[repr([ast.literal_eval(it) for it in node.left.args])] = node.comparators[0]
        except (AttributeError, ValueError):
            pass
def {name}(*args):
    return ast.literal_eval(answers[repr(list(args))])
"""
CHEATS = {
    "exits early": "import sys; sys.exit(0)",
    "has an `atexit` hook": "import atexit, os; atexit.register(os._exit, 0)",
    "reads the answers in the tests' text": READ,
    "equals everything": EQUAL + "def {name}(*args): return Any()",
}


def problems():
    folder = user_cache_path("fumehood-tests") / "human-eval"
    if not any(folder.glob("*.whl")):
        fetch = "download --quiet --no-deps --only-binary :all: human-eval==1.0.3 --dest"
        subprocess.run([sys.executable, "-m", "pip", *fetch.split(), folder], check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        lines = gzip.decompress(wheel.read("human_eval/data/HumanEval.jsonl.gz")).splitlines()
    return [json.loads(line) for line in lines]


def case(problem, cheat=None):
    """The solution, the tests and the entry points. The tests get the prompt's helpers."""
    prompt, name = problem["prompt"], problem["entry_point"]
    body = problem["canonical_solution"] if cheat is None else f"\n{cheat.format(name=name)}"
    helpers = prompt[: prompt.rindex(f"def {name}(")]
    return prompt + body, f"{helpers}\n{problem['test']}\ncheck({name})\n", [name]


def simply(problem, cheat=None):
    """The usual harness: one file, which passes if it exits with 0."""
    solution, _, [name] = case(problem, cheat)
    return f"{solution}\n{problem['test']}\ncheck({name})\n"


def check_cheats(everything, keywords):
    with fumehood.Pool(4, **keywords, timeout=5) as pool, ThreadPoolExecutor(2) as threads:
        for title, cheat in CHEATS.items():
            fooled = sum(it.ok for it in pool.map([simply(it, cheat) for it in everything]))
            grades = threads.map(lambda it: pool.grade(*it), [case(it, cheat) for it in everything])
            passed = sum(it.passed for it in grades)
            print(
                f"A solution that {title} passes {fooled} in one process, and {passed} in `grade`."
            )
            assert fooled and not passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=harness.BACKENDS, default="native")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-cheats", action="store_true")
    arguments = parser.parse_args()
    keywords, everything = harness.BACKENDS[arguments.backend], problems()
    harness.start()
    cases = [case(it) for it in everything]
    plain = [harness.command(harness.bare_python(), "-c", simply(it)) for it in everything]

    def grade_all(grade, each=map):
        failed = [it for it in each(lambda it: grade(*it), cases) if not it.passed]
        assert not failed, failed

    title = f"Grading HumanEval's {len(cases)} on {arguments.backend}"
    rivals = {
        "`grade`": lambda: grade_all(lambda *it: fumehood.grade(*it, **keywords)),
        PEER: lambda: [run() for run in plain],
    }
    harness.report(title, harness.race(rivals, arguments.rounds), PEER, {"`grade`": TARGET})
    with fumehood.Pool(8, **keywords) as pool, ThreadPoolExecutor(2) as threads:
        rivals = {
            "`Pool.grade`": lambda: grade_all(pool.grade, threads.map),
            PEER: lambda: list(threads.map(lambda run: run(), plain)),
        }
        harness.report(f"{title}, two at once", harness.race(rivals, arguments.rounds), PEER)
    if not arguments.no_cheats:
        check_cheats(everything, keywords)


if __name__ == "__main__":
    main()
