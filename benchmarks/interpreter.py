"""A trivial cell, against ipykernel with no sandbox (pip install ipykernel).

python benchmarks/interpreter.py [native] [docker] [runsc]
"""

import sys
from contextlib import ExitStack
from importlib.util import find_spec

import harness

import fumehood

ROUNDS = 300
TARGET = 0.2


def kernel(stack):
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel()
    stack.callback(manager.shutdown_kernel, now=True)
    stack.callback(client.stop_channels)

    def call():
        messages = []
        client.execute_interactive("1 + 1", output_hook=messages.append)
        assert {"text/plain": "2"} in [message["content"].get("data") for message in messages]

    return call


def cell(box, language="python"):
    def call():
        result = box.run("echo $((1 + 1))" if language == "bash" else "1 + 1", language=language)
        assert (result.value or result.stdout.strip()) == "2", result

    return call


def main(backends):
    harness.start()
    with ExitStack() as stack:
        boxes = {
            name: stack.enter_context(fumehood.Sandbox(**harness.BACKENDS[name]))
            for name in backends
        }
        rivals = {name: cell(box) for name, box in boxes.items()}
        for language in ("javascript", "bash"):
            rivals[f"{backends[0]}, {language}"] = cell(boxes[backends[0]], language)
        peer, targets = backends[0], {}
        if find_spec("ipykernel"):
            peer, targets = "ipykernel", dict.fromkeys(backends, TARGET)
            rivals[peer] = kernel(stack)
        else:
            print("ipykernel is not installed, so the target is not checked")
        # The kernel goes on working after it has answered, which must not count against the next.
        alone = harness.race(rivals, ROUNDS, 0.002)
        harness.report("A trivial cell, after other work", alone, peer, targets)
        in_a_row = {name: [] for name in rivals}
        for _ in range(10):
            for name, call in rivals.items():
                in_a_row[name] += harness.race({name: call}, ROUNDS // 10)[name]
        harness.report("Trivial cells in a row", in_a_row, peer, targets)


if __name__ == "__main__":
    main(sys.argv[1:] or list(harness.BACKENDS))
