"""Planning adds under 2 s to a first call, and under 1 ms to a repeated one."""

import jax
from harness import FUNCTIONS, examples, header, in_subprocess, medians, row, seconds

import ntkbatch as nb

CASES = [("dense", 1024), ("pooled", 64), ("pooled, XLA", 32), ("user's patches", 64)]


def wrapped(name, batch):
    function = FUNCTIONS[name][0](1.5)
    return nb.batch(function, progress=False) if batch else jax.jit(function)


def first_call(name, count, batch):
    """What a first call takes beyond a later one, in a process that has compiled nothing."""
    function, x1, x2 = wrapped(name, batch), examples(name, count), examples(name, count, 1)
    return seconds(lambda: function(x1, x2)) - medians([lambda: function(x1, x2)], 3)[0]


def repeated_call(name):
    """What `batch` takes beyond `jit`, on two examples."""
    plain, batched = wrapped(name, False), wrapped(name, True)
    x1, x2 = examples(name, 2), examples(name, 2, 1)
    without, within = medians([lambda: plain(x1, x2), lambda: batched(x1, x2)], 500)
    return within - without


def main():
    header("Function", "Added to a first call (s)", "Added to a repeated call (ms)")
    met = True
    for name, count in CASES:
        plain, batched = (in_subprocess(first_call, name, count, batch) for batch in (False, True))
        first, repeated = batched - plain, repeated_call(name)
        met &= first < 2 and repeated < 1e-3
        row(name, f"{first:.2f}", f"{1e3 * repeated:.2f}")
    return met
