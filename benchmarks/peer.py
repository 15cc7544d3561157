"""Times neural-tangents on one workload. Runs in that library's own environment.

    python peer.py WORKLOAD RESULT.npz

Each tile is one compiled call, so the time per entry leaves out what `nt.batch` would add.
"""

import importlib
import sys
import time
import types

import jax
import numpy as np
from workloads import W_STDS, WORKLOADS

# A tile is timed again until this many seconds are spent.
PATIENCE = 0.7


def load():
    # This subpackage needs TensorFlow, and the kernels do not.
    sys.modules["neural_tangents.experimental"] = types.ModuleType("experimental")
    return importlib.import_module("neural_tangents")


def tile_function(stax, workload, tile):
    """The function to compile, and its arguments."""

    def ntk(x1, x2, *W_std):
        return workload.network(stax, *W_std)[2](x1, x2, "ntk")

    x1, x2 = workload.inputs(*tile[:2])
    if workload.task == "gradient":
        return jax.value_and_grad(lambda *xs: ntk(*xs).sum(), (0, 1)), (x1, x2)
    if workload.task == "sweep" and tile[2] == 1:
        return lambda *args: ntk(*args)[None], (x1, x2, W_STDS[0])
    if workload.task == "sweep":
        return jax.vmap(ntk, (None, None, 0)), (x1, x2, W_STDS[: tile[2]])
    return ntk, (x1, x2)


def measure(stax, workload, tile):
    function, arguments = tile_function(stax, workload, tile)
    arguments = jax.device_put(arguments)
    start = time.perf_counter()
    compiled = jax.jit(function).lower(*arguments).compile()
    compile_seconds, times = time.perf_counter() - start, []
    while sum(times) < PATIENCE:
        start = time.perf_counter()
        values = jax.block_until_ready(compiled(*arguments))
        times.append(time.perf_counter() - start)
    return {
        "tile": tile,
        "entry_seconds": np.median(times) / np.prod(tile),
        "compile_seconds": compile_seconds,
        "values": np.hstack([np.ravel(leaf) for leaf in jax.tree.leaves(values)]),
    }


if __name__ == "__main__":
    nt, workload = load(), WORKLOADS[sys.argv[1]]
    trials = [measure(nt.stax, workload, tile) for tile in workload.tiles]
    np.savez(
        sys.argv[2],
        **min(trials, key=lambda trial: trial["entry_seconds"]),
        tried=[trial["entry_seconds"] for trial in trials],
        versions=f"neural-tangents {nt.__version__} on jax {jax.__version__}",
    )
