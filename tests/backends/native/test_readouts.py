"""A program with readouts gives what the programs that it stands for give one by one."""

import jax
import numpy as np
import pytest
from support import native
from support.agreement import TOLERANCE, assert_close
from support.compiling import unoptimized
from support.readouts import drawn, programs

from ntkbatch._backends.xla.backend import XlaBackend
from ntkbatch._core import compat
from ntkbatch._program import ops


def check(seed, kernels, dtype="float32"):
    trunk, forks, example = drawn(seed)
    joint, each = programs(trunk, forks)
    x = np.random.default_rng(seed).normal(size=(19, *example)).astype(dtype)
    x[1], x[2] = x[0], 0
    sets = [(x, None), (x[:3], x), (x, x[:2])][seed % 5 % 3]
    ntk = seed % 7 > 0
    with compat.enable_x64(dtype == "float64"), unoptimized():
        found = jax.jit(lambda *sets: kernels(joint, *sets, ntk=ntk, platform="cpu"))(*sets)
        alone = jax.jit(lambda *sets: [native.kernels(p, *sets, ntk=ntk) for p in each])(*sets)
    for index, expected in enumerate(alone):
        kernel = jax.tree.map(lambda k, i=index: np.asarray(k)[i], found)
        assert_close(kernel, expected, TOLERANCE[dtype])


def is_native(seed):
    trunk, forks, example = drawn(seed)
    return native.obstacle(programs(trunk, forks)[0], example, "float32") is None


def test_native_readouts():
    seeds = list(filter(is_native, range(24)))
    assert len(seeds) >= 20
    for seed in seeds:
        check(seed, native.kernels, ["float32", "float64"][seed % 11 % 2])


@pytest.mark.thorough
def test_native_readouts_in_every_instruction_set(instruction_sets):
    for start, _ in enumerate(instruction_sets(), 1):
        for seed in filter(is_native, range(24 * start, 24 * start + 24)):
            check(seed, native.kernels)


@pytest.mark.parametrize(
    "seed", [4, *(pytest.param(n, marks=pytest.mark.thorough) for n in (5, 6))]
)
def test_xla_readouts(seed):
    check(seed, XlaBackend().kernels)


@pytest.mark.parametrize("example", [(3,), (4, 4, 1)])
def test_a_coefficient_that_is_not_finite_spoils_only_what_follows_it(example):
    def kernels(w):
        good, bad = ops.Affine(1.0, 0.0, 1.0, 0.0), ops.Affine(w, 0.0, 1.0, 0.0)
        pool, relu = ops.GlobalAvgPool(), ops.ABRelu(0.0, 1.0)
        tails = ops.Readout((pool, bad)), ops.Readout((pool, good))
        x = np.ones((2, *example), "float32")
        return native.kernels((good, relu, *tails, bad, pool), x, None, ntk=True)[1]

    finite = np.isfinite(jax.vmap(kernels)(np.float32([1, np.inf])))
    assert finite.mean((2, 3)).tolist() == [[1, 1, 1], [0, 1, 0]]


def test_what_is_declined():
    strided = ops.Affine(1.0, 0.0, 1.0, 0.0, ops.Window((3, 3), (2, 2), "SAME"))
    pool = ops.AvgPool(ops.Window((2, 2), (2, 2), "VALID"))

    def obstacle(*tail):
        return native.obstacle((strided, ops.Readout(tail), strided, *tail), (64, 64, 1), "float32")

    assert obstacle(ops.Flatten()) is None
    assert "no stride between two readouts" in obstacle(ops.GlobalAvgPool())
    tail = pool, ops.GlobalAvgPool()
    assert "cannot hold" in native.obstacle((ops.Readout(tail), *tail), (32, 32, 1), "float32")
