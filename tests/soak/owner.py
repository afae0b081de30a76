"""Another owner, there to be killed: python -m soak.owner BACKEND SEED RUNS [layered]"""

import asyncio
import random
import sys

import fumehood
from soak import jobs
from soak.crowd import Crowd


async def main(backend, seed, runs, layered=""):
    crowd, options = Crowd(backend, seed, 3, bool(layered)), {"disk": "2g"}
    if layered:
        options |= random.Random(seed).choice(jobs.layered_options())
        # Enough for the kill to meet one. The sandbox below is its share of gVisor.
        crowd.shares |= {jobs.with_sudo: 50, jobs.in_an_image: 50, jobs.in_gvisor: 0}
    async with fumehood.AsyncSandbox(**crowd.options | options, spares=0) as box:
        await box.exec("mkdir -p a/b; chmod 0 a; setsid sleep 600 &")
        if int(seed) % 2:
            await box.pause()  # A frozen guest cannot notice that its owner has gone.
        print(flush=True)
        await crowd.work(crowd.mix(int(runs)))
        await asyncio.sleep(int(runs))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
