"""`auto` is within 1.25x of the fastest strategy and tile picked by hand."""

import functools
from unittest import mock

from harness import FUNCTIONS, examples, header, medians, row, seconds

import ntkbatch as nb
from ntkbatch._engine.planning import timing

# Function, examples in x1 and x2 (0 for None), and the sides to try.
CASES = [
    ("dense", 3000, 3000, (128, 512, 1024)),
    ("dense, XLA", 2048, 2048, (128, 512, 1024)),
    ("pooled", 256, 0, (16, 64, 128)),
    ("pooled, XLA", 64, 64, (8, 16, 32)),
    ("pooled, reference", 48, 48, (2, 4, 8, 16, 24)),
    ("user's matmul", 4096, 4096, (128, 256, 512, 1024, 2048)),
    ("user's patches", 128, 128, (2, 4, 8, 16, 32, 64)),
    ("NumPy", 1024, 1024, (16, 32, 64, 128, 256)),
]


FINALISTS, FINAL_SECONDS, LEAST_ROUNDS = 2, 3.0, 7


def by_hand(function, x1, x2, strategy, side):
    """`batch_size` is only a bound, so the scheduler is made to take the largest tile under it."""
    batched = nb.batch(function, side, strategy=strategy, progress=False)
    with mock.patch.object(timing.TimeModel, "fastest", lambda self, tiles: len(tiles) - 1):
        batched.plan(x1, x2)
    return functools.partial(batched, x1, x2)


def main():
    header("Function", "Sets", "`auto`", "Fastest by hand", "Ratio")
    met = True
    for name, n1, n2, sides in CASES:
        function = FUNCTIONS[name][0](1.5)
        x1, x2 = examples(name, n1), examples(name, n2, 1) if n2 else None
        strategies = ["batch-only"] if name == "NumPy" else ["jit-of-batch", "jit-before-batch"]
        picks = [(strategy, side) for strategy in strategies for side in sides]
        picks += [("whole", n1)] * (name != "NumPy")
        calls = {pick: by_hand(function, x1, x2, *pick) for pick in picks}
        # The best of many timings is a lucky one, so the finalists are timed afresh beside `auto`.
        heats = {pick: min(seconds(call), seconds(call)) for pick, call in calls.items()}
        finalists = sorted(heats, key=heats.get)[:FINALISTS]
        auto = nb.batch(function, progress=False)
        plan = auto.plan(x1, x2)
        runners = [functools.partial(auto, x1, x2), *map(calls.get, finalists)]
        rounds = max(LEAST_ROUNDS, int(FINAL_SECONDS / len(runners) / heats[finalists[0]]))
        automatic, *manual = medians(runners, rounds)
        best, (strategy, side) = min(zip(manual, finalists, strict=True))
        ratio = automatic / best
        met &= ratio <= 1.25
        chosen = "{}, {} x {}".format(plan.strategy, *plan.tile)
        row(name, f"{n1} x {n2 or 'None'}", chosen, f"{strategy}, {side} x {side}", f"{ratio:.2f}")
    return met
