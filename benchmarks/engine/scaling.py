"""Ten times the examples take the same scratch and compile time, and time in step with entries."""

import itertools

import jax
from harness import FUNCTIONS, MIB, examples, header, in_subprocess, medians, row

import ntkbatch as nb

CASES = [("dense", 2000), ("pooled", 128), ("user's patches", 64)]
ROUNDS, SMALL_CALLS = 3, 20


def measure(name, count):
    function = FUNCTIONS[name][0](1.5)
    small, large = ((examples(name, n), examples(name, n, 1)) for n in (count, 10 * count))
    plans = [nb.batch(function).plan(*sets) for sets in (small, large)]
    # A whole call cuts out no blocks and compiles no loop, so it is given the other's tile.
    bound = max(plans[1].tile) if plans[0].strategy != plans[1].strategy else 0
    limits = itertools.count(plans[1].memory_limit, -1)

    def plan_afresh(sets):
        jax.clear_caches()
        nb.batch(function, bound, memory_limit=next(limits), progress=False).plan(*sets)

    compiling = medians([lambda: plan_afresh(small), lambda: plan_afresh(large)], ROUNDS)
    batched = nb.batch(function, bound, progress=False)
    scratch = [batched.plan(*sets).scratch_bytes / MIB for sets in (small, large)]
    # The small results are all kept, so that they too are written to memory that is new.
    calls = [lambda: [batched(*small) for _ in range(SMALL_CALLS)], lambda: batched(*large)]
    entries = SMALL_CALLS * count**2, (10 * count) ** 2
    running = [1e9 * time / n for time, n in zip(medians(calls, ROUNDS), entries, strict=True)]
    return scratch, compiling, running


def main():
    header("Function", "Examples", "Scratch (MiB)", "Plan and compile (s)", "Time per entry (ns)")
    met = True
    for name, count in CASES:
        scratch, compiling, running = figures = in_subprocess(measure, name, count)
        met &= scratch[1] <= 1.25 * scratch[0] and compiling[1] <= compiling[0] + 0.5
        met &= running[1] <= 1.25 * running[0]
        row(name, f"{count}, {10 * count}", *(f"{a:.3g}, {b:.3g}" for a, b in figures))
    return met
