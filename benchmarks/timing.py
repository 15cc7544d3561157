"""Our side of each workload, through `nb.batch` with its defaults.

    python timing.py FAMILY BACKEND CORES

prints the seconds that one warm call takes on that many cores.
"""

import os
import statistics
import sys
import time

import jax
from workloads import FAMILIES, W_STDS

import ntkbatch as nb
from ntkbatch import stax
from ntkbatch._core import cache

SWEEP_LIMIT = "64MiB"
GRADIENT_LIMIT = 256 * 2**20


def function(workload, backend, get="ntk"):
    """What a user would call with (x1, x2)."""

    def batched(*W_std, **options):
        kernel_fn = nb.batch(workload.network(stax, *W_std).kernel_fn, progress=False, **options)
        return lambda x1, x2: kernel_fn(x1, x2, get, backend=backend)

    if workload.task == "sweep":
        sweep = jax.vmap(lambda w, *xs: batched(w, memory_limit=SWEEP_LIMIT)(*xs), (0, None, None))
        compiled = jax.jit(sweep)
        return lambda x1, x2: compiled(W_STDS, x1, x2)
    if workload.task == "gradient":
        kernel = batched(memory_limit=GRADIENT_LIMIT)
        return jax.jit(jax.value_and_grad(lambda *xs: kernel(*xs).sum(), (0, 1)))
    return batched()


def forget_programs():
    cache._by_structure.clear()
    jax.clear_caches()


def finished(call, *arguments):
    return jax.block_until_ready(call(*arguments))


def seconds(call, *arguments):
    start = time.perf_counter()
    finished(call, *arguments)
    return time.perf_counter() - start


if __name__ == "__main__":
    family, backend, cores = FAMILIES[sys.argv[1]], sys.argv[2], int(sys.argv[3])
    # Before JAX starts a backend, which sizes its thread pool from this.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    call, sets = function(family, backend), jax.device_put(family.inputs(*family.size))
    finished(call, *sets)
    print(statistics.median(seconds(call, *sets) for _ in range(3)))
