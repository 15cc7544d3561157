"""Each backend against itself: what an option, a shape or a core costs or saves."""

import functools
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
import timing
from workloads import FAMILIES, WORKLOADS, cnn, mlp

import ntkbatch as nb
from ntkbatch import stax
from ntkbatch._core import compat

pytestmark = pytest.mark.parametrize("backend", ["native", "xla"])
families = pytest.mark.parametrize("name", FAMILIES)


@functools.cache
def usual(name, backend):
    """The call that the others are compared with, warm, and its inputs."""
    family = FAMILIES[name]
    call, sets = timing.function(family, backend), family.inputs(*family.size)
    sets = jax.device_put(sets)
    timing.finished(call, *sets)
    return call, *sets


@pytest.fixture
def compare(benchmark, record, backend):
    """Times two calls in turn, so that a drift in the machine's speed affects both."""

    def run(ratio, name, numerator, denominator, scale=1):
        below = []
        timing.finished(*numerator)
        benchmark.pedantic(
            timing.finished,
            numerator,
            setup=lambda: below.append(timing.seconds(*denominator)),
            rounds=5,
        )
        value = scale * benchmark.stats["median"] / np.median(below)
        record("ratios", {"ratio": ratio, "workload": name, "backend": backend, "value": value})

    return run


@families
def test_float64(compare, name, backend):
    call, *sets = usual(name, backend)
    with compat.enable_x64(True):
        wide = [x.astype("float64") for x in sets]

    def in_float64():
        with compat.enable_x64(True):
            return call(*wide)

    assert in_float64().dtype == np.float64
    compare("float64 / float32", name, [in_float64], usual(name, backend))


@families
def test_triangle(compare, name, backend):
    call, x1, _ = usual(name, backend)
    timing.finished(call, x1, None)
    compare("full matrix / x2=None", name, usual(name, backend), (call, x1, None))


@families
def test_nngp_alone(compare, name, backend):
    _, x1, x2 = usual(name, backend)
    nngp = timing.function(FAMILIES[name], backend, "nngp")
    compare("nngp / ntk", name, (nngp, x1, x2), usual(name, backend))


@families
def test_one_test_point(compare, name, backend):
    call, x1, x2 = usual(name, backend)
    many = jax.device_put(np.tile(x2, (8, 1, *[1] * (x2.ndim - 2))))
    scale = len(x1) * len(x2) / len(many)
    ratio = "one point against many / square, per entry"
    compare(ratio, name, (call, x1[:1], many), usual(name, backend), scale)


@families
@pytest.mark.skipif(
    not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2,
    reason="Requirements two cores, and a system on which a process can choose them.",
)
def test_two_cores(benchmark, record, name, backend):
    def on(cores):
        command = [sys.executable, timing.__file__, name, backend, str(cores)]
        return float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    value = benchmark.pedantic(lambda: on(1) / on(2), rounds=1)
    ratio = "one core / two cores"
    record("ratios", {"ratio": ratio, "workload": name, "backend": backend, "value": value})


def test_input_product(compare, backend):
    _, x1, x2 = usual("dense", backend)
    product = (jax.jit(lambda a, b: jax.numpy.matmul(a, b.T, precision="highest")), x1, x2)
    compare("kernel / input matmul alone", "dense", usual("dense", backend), product)


DEPTHS = {
    "dense": lambda depth: mlp("Relu", depth)(stax),
    "flat": lambda depth: cnn("Relu", "Flatten", depth, dense=True)(stax),
    "small_pooled": lambda depth: cnn("Relu", "GlobalAvgPool", depth, dense=True)(stax),
}


def over_depths(name, backend, depths):
    grid = {"depth": depths}
    return functools.partial(nb.sweep, DEPTHS[name], grid, backend=backend, progress=False)


@families
def test_depths(compare, name, backend):
    sets = jax.device_put(FAMILIES[name].inputs(*(n // 2 for n in FAMILIES[name].size)))
    every, deepest = (over_depths(name, backend, depths) for depths in (range(1, 21), [20]))
    timing.finished(deepest, *sets)
    compare("`sweep` of depths 1 to 20 / of 20 alone", name, (every, *sets), (deepest, *sets))


@pytest.fixture
def first_calls(benchmark, record, backend):
    """Times in turn the first calls of two functions, each made anew with nothing compiled."""

    def run(ratio, name, numerator, denominator):
        def first_call(make):
            timing.forget_programs()
            return timing.seconds(make(), *sets)

        sets = FAMILIES[name].inputs(32, 32)
        first_call(denominator)  # Whatever a process does only once.
        times = benchmark.pedantic(
            lambda: [(first_call(numerator), first_call(denominator)) for _ in range(5)], rounds=1
        )
        value = np.divide(*np.median(times, axis=0))
        record("ratios", {"ratio": ratio, "workload": name, "backend": backend, "value": value})

    return run


def test_depth(first_calls, backend):
    def deep(depth):
        workload = WORKLOADS["dense"]._replace(network=mlp("Relu", depth))
        return lambda: timing.function(workload, backend)

    first_calls("first call, 1,000 layers / 10 layers", "dense", deep(1000), deep(10))


@families
def test_first_sweep_of_depths(first_calls, name, backend):
    first_calls(
        "first `sweep` of depths 1 to 20 / of 20 alone",
        name,
        lambda: over_depths(name, backend, range(1, 21)),
        lambda: over_depths(name, backend, [20]),
    )


@families
def test_traced_weights(first_calls, name, backend):
    def ntk(W_std, x1, x2):
        kernel_fn = nb.batch(FAMILIES[name].network(stax, W_std).kernel_fn, progress=False)
        return kernel_fn(x1, x2, "ntk", backend=backend)

    first_calls(
        "first call under `jit`, traced / constant `W_std`",
        name,
        lambda: functools.partial(jax.jit(ntk), 1.4),
        lambda: jax.jit(functools.partial(ntk, 1.4)),
    )
