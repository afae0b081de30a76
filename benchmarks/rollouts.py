"""The disk that live rollouts of one prepared task take, beyond the task itself.

Each rollout reads from the task and writes to it. The store is a new one, so that all in it counts.
"""

import argparse
import os
import subprocess
import tempfile
import time
import warnings
from contextlib import ExitStack

import harness

import fumehood

TARGET_MIB = 200
OPTIONS = {"backend": "native", "sudo": True, "timeout": None}
FILL = "mkdir {0}; for n in $(seq {1}); do head -c 1M /dev/urandom >{0}/$n; done; echo 0 >{0}/state"
WORK = "cd {0} && cmp -s 1 2; test $? = 1 && echo 1 | sudo tee -a state >/dev/null && cat state"


def used(folder):
    os.sync()
    return int(subprocess.check_output(["du", "-skx", folder]).split()[0]) / 1024


def measure(home, place, mib, count):
    with fumehood.Sandbox(**OPTIONS) as box:
        assert box.exec(["sudo", "sh", "-c", FILL.format(place, mib)]).ok
        snapshot = box.snapshot()
    before, began = used(home), time.perf_counter()
    with fumehood.Pool(count, snapshot=snapshot, **OPTIONS) as pool, ExitStack() as loans:
        seconds = time.perf_counter() - began
        for box in [loans.enter_context(pool.sandbox()) for _ in range(count)]:
            assert box.exec(WORK.format(place)).stdout == "0\n1\n"
        more = used(home) - before
    snapshot.delete()
    verdict = "met" if more * 100 / count < TARGET_MIB else "missed"
    print(
        f"{count} live rollouts of {mib} MiB in `{place}` start in {seconds:.1f} s, and take"
        f" {more:.0f} MiB beyond the task ({TARGET_MIB} for 100, {verdict})."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=1024)
    parser.add_argument("--rollouts", type=int, default=100)
    arguments = parser.parse_args()
    harness.start()
    warnings.simplefilter("ignore", fumehood.ProtectionWarning)
    with tempfile.TemporaryDirectory(prefix="fumehood-benchmark-", dir="/var/tmp") as home:
        os.environ["FUMEHOOD_HOME"] = home
        measure(home, "/task", arguments.mib, arguments.rollouts)
        measure(home, "/workspace/task", arguments.mib, 2)  # Each is a full copy.


if __name__ == "__main__":
    main()
