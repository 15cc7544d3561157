"""The kernel functions that the engine is measured on, and how it is measured."""

import ctypes
import functools
import gc
import json
import pathlib
import re
import statistics
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

from ntkbatch import stax

MIB = 2**20


def dense(W_std, depth=8):
    return stax.serial(*[stax.Dense(512, W_std, 0.05), stax.Relu()] * depth, stax.Dense(1, W_std))


def cnn(readout, W_std):
    block = [stax.Conv(64, (3, 3), padding="SAME", W_std=W_std, b_std=0.05), stax.Relu()]
    return stax.serial(*block * 3, readout(), stax.Dense(1, W_std))


def ntk(network, backend="auto"):
    return lambda w: functools.partial(network(w).kernel_fn, get="ntk", backend=backend)


def arccosine(w):
    """A user's function that is mostly a matrix product."""

    def kernel_fn(x1, x2):
        units = [x / jnp.linalg.norm(x, axis=1, keepdims=True) for x in (x1, x2)]
        return w * (1 - jnp.arccos(0.99 * units[0] @ units[1].T) / np.pi)

    return kernel_fn


def patches(w):
    """A user's function with much scratch: every position of one image against every other."""

    def kernel_fn(x1, x2):
        k = jnp.einsum("aic,bjc->abij", x1, x2)
        for _ in range(2):
            k = jnp.tanh(w * k)
            k = k - k.mean(2, keepdims=True)
        return (k**2).mean((2, 3))

    return kernel_fn


def laplace(w):
    """A user's function in plain NumPy."""
    return lambda x1, x2: np.exp(-w * np.abs(np.subtract(x1[:, None], x2[None])).mean(-1))


POOLED, FLAT = (functools.partial(cnn, readout) for readout in (stax.GlobalAvgPool, stax.Flatten))
# For each name: a kernel function of W_std, and the shape of one example.
FUNCTIONS = {
    "dense": (ntk(dense), (784,)),
    "dense, XLA": (ntk(dense, "xla"), (784,)),
    "shallow": (ntk(functools.partial(dense, depth=2)), (16,)),
    "wide": (ntk(functools.partial(dense, depth=1)), (3072,)),
    "very wide": (ntk(functools.partial(dense, depth=1)), (100_000,)),
    "flat": (ntk(FLAT), (16, 16, 3)),
    "pooled": (ntk(POOLED), (8, 8, 1)),
    "pooled, XLA": (ntk(POOLED, "xla"), (8, 8, 1)),
    "pooled, reference": (ntk(POOLED, "reference"), (8, 8, 1)),
    "user's matmul": (arccosine, (256,)),
    "user's patches": (patches, (64, 3)),
    "NumPy": (laplace, (64,)),
}


def examples(name, count, seed=0):
    shape = (count, *FUNCTIONS[name][1])
    values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return values if name == "NumPy" else jax.block_until_ready(jnp.asarray(values))


def seconds(function):
    started = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - started


def medians(functions, rounds):
    """The median seconds of each function. They take turns, so that a slow spell is shared."""
    times = [[seconds(function) for function in functions] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def growth(function):
    """How far the process's peak resident memory rises while `function` runs, in bytes."""

    def status(field):
        text = pathlib.Path("/proc/self/status").read_text()
        return 1024 * int(re.search(rf"{field}:\s+(\d+)", text)[1])

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Or the run would reuse what compiling has freed.
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    jax.block_until_ready(function())
    return status("VmHWM") - before


def command(function, *args):
    code = (
        f"import json, sys; sys.path.insert(0, {str(pathlib.Path(__file__).parent)!r}); "
        f"from {function.__module__} import {function.__name__} as f; print(json.dumps(f(*{args})))"
    )
    return [sys.executable, "-P", "-c", code]


def in_subprocess(function, *args):
    output = subprocess.run(command(function, *args), check=True, stdout=subprocess.PIPE).stdout
    return json.loads(output.splitlines()[-1])


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))
