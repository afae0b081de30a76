"""Rollouts of one prepared task, spread over a Ray cluster. pip install ray

Every node needs fumehood. With no cluster in RAY_ADDRESS, Ray starts one on this machine.
"""

import random
import tempfile
from pathlib import Path

import ray
from ray.util import ActorPool

import fumehood

OPTIONS = {"memory": "256m", "timeout": 10}
WORKERS, ROLLOUTS = 2, 12
TESTS = "assert mean([1, 2, 6]) == 3\nassert mean([1, 2]) == 1.5"


def prepare():
    """The task as bytes, which Ray sends once to each node."""
    with fumehood.Sandbox(**OPTIONS) as box, tempfile.TemporaryDirectory() as folder:
        box.files.write("stats.py", "def mean(numbers):\n    return sum(numbers) % len(numbers)\n")
        snapshot = box.snapshot()
        snapshot.export(archive := Path(folder, "task.tar"))
        snapshot.delete()
        return archive.read_bytes()


def policy(seed):
    """This stands in for a model. Each edit finds its place only in a fresh copy of the task."""
    operator = random.Random(seed).choice(["/", "//", "*"])
    return ["sed", "-i", f"s|%|{operator}|", "stats.py"]


@ray.remote(num_cpus=1, scheduling_strategy="SPREAD")
class Worker:
    """Sandboxes belong to the process that made them, so each actor has pools of its own."""

    def __init__(self, task):
        with tempfile.NamedTemporaryFile() as archive:
            Path(archive.name).write_bytes(task)
            self.snapshot = fumehood.import_snapshot(archive.name)
        self.copies = fumehood.Pool(2, snapshot=self.snapshot, **OPTIONS)
        self.graders = fumehood.Pool(2, **OPTIONS)

    def rollout(self, seed):
        with self.copies.sandbox() as box:
            box.exec(policy(seed))
            solution = box.files.read("stats.py")
        grade = self.graders.grade(solution, TESTS, ["mean"])
        return ray.get_runtime_context().get_node_id(), grade.reason

    def close(self):
        self.copies.close()
        self.graders.close()
        self.snapshot.delete()


if __name__ == "__main__":
    ray.init()
    task = ray.put(prepare())
    workers = [Worker.remote(task) for _ in range(WORKERS)]
    done = ActorPool(workers).map(lambda worker, seed: worker.rollout.remote(seed), range(ROLLOUTS))
    nodes, reasons = zip(*done, strict=True)
    ray.get([worker.close.remote() for worker in workers])
    print(f"{reasons.count('passed')} of {ROLLOUTS} rollouts passed, on {len(set(nodes))} node(s)")
