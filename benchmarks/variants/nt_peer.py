"""Times neural-tangents on variants of one network. Runs in that library's own environment.

    python nt_peer.py KIND VARIANT...

prints a line of JSON for each: the seconds per entry in one compiled tile, and to compile it.
"""

import json
import pathlib
import statistics
import sys
import time

import jax
from networks import VARIANTS

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from peer import load

SIDES = {"dense": 256, "flat": 8, "pooled": 2}


def measure(stax, variant, kind):
    arguments = variant.arguments(kind, SIDES[kind], SIDES[kind])
    start = time.perf_counter()
    compiled = jax.jit(variant.function(stax, kind)).lower(*arguments).compile()
    compile_seconds, times = time.perf_counter() - start, []
    while len(times) < 2 or sum(times) < 0.2:
        start = time.perf_counter()
        jax.block_until_ready(compiled(*arguments))
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) / SIDES[kind] ** 2, compile_seconds


if __name__ == "__main__":
    stax = load().stax
    for name in sys.argv[2:]:
        print(json.dumps(measure(stax, VARIANTS[name], sys.argv[1])), flush=True)
