"""More memory is never more than 1.5 times slower."""

import functools

import numpy as np
from harness import FUNCTIONS, MIB, examples, header, medians, row

import ntkbatch as nb

# Function, examples, where they lie, limits in MiB, and rounds. The limits lie on both sides of
# that at which the inputs and the result first fit the device.
CASES = [
    ("wide", 1000, "host", (6, 8, 12, 16, 18, 24, 64), 5),
    ("wide", 1000, "device", (5, 8, 16, 24), 5),
    ("very wide", 300, "host", (16, 32, 124, 256), 3),
    ("user's patches", 128, "device", (1, 2, 4, 16, 64), 5),
]


def main():
    header("Function", "Sets", "Limit (MiB)", "Strategy", "Tile", "Time (s)", "Over less memory")
    met = True
    for name, count, place, limits, rounds in CASES:
        function, x = FUNCTIONS[name][0](1.5), examples(name, count)
        x = np.array(x) if place == "host" else x
        batched = [nb.batch(function, memory_limit=n * MIB, progress=False) for n in limits]
        plans = [each.plan(x, None) for each in batched]
        times = medians([functools.partial(each, x, None) for each in batched], rounds)
        for index, (limit, plan, time) in enumerate(zip(limits, plans, times, strict=True)):
            ratio = time / min(times[:index], default=time)
            met &= ratio <= 1.5
            sets, tile = f"{count} x None, on the {place}", "{} x {}".format(*plan.tile)
            over = f"{ratio:.2f}" if index else ""
            row(name, sets, limit, plan.strategy, tile, f"{time:.3g}", over)
    return met
