"""The CUDA kernels against the definitions in NumPy."""

import jax
import numpy as np
import pytest
from support import native, programs, readouts
from support.activations import LISTED
from support.agreement import TOLERANCE, assert_close
from support.compiling import unoptimized
from support.programs import (
    FLATTEN,
    GLOBAL,
    NETWORKS,
    PROGRAMS,
    RELU,
    SCALES,
    conv,
    dense,
    pool,
    residual,
    strokes,
)

from ntkbatch import stax
from ntkbatch._backends.cuda.backend import CudaBackend
from ntkbatch._backends.native import schedule
from ntkbatch._core import compat
from ntkbatch._program import ops

CUDA = CudaBackend()
CONVOLUTIONAL = [name for name, case in PROGRAMS.items() if not schedule.find(*case).dense]


def examples(n, shape, seed=0):
    return np.random.default_rng(seed).standard_normal((n, *shape)).astype(np.float32)


def on_cpu(program, x1, x2=None):
    """The native kernels in float64, for images on which the definition is too slow."""
    with jax.default_device(jax.devices("cpu")[0]):
        sets = jax.tree.map(np.float64, (x1, x2))
        return [np.asarray(k) for k in native.kernels(program, *sets, ntk=True)]


def check(program, x1, x2=None, right=programs.kernels):
    found = CUDA.kernels(program, x1, x2, ntk=True)
    assert_close(list(found), list(right(program, x1, x2)), TOLERANCE[x1.dtype.name])
    if x2 is None:
        np.testing.assert_array_equal(found[1], np.asarray(found[1]).mT)


@pytest.mark.parametrize("name", CONVOLUTIONAL)
def test_every_job_matches_the_definition(name, dtype):
    program, shape = PROGRAMS[name]
    x = examples(4, shape).astype(dtype)
    check(program, x)
    check(program, x[:1], x[1:])
    nngp = programs.kernels(program, x)[0]
    assert_close(CUDA.kernels(program, x, x[:2], ntk=False)[0], nngp[:, :2], TOLERANCE[dtype])
    assert_close(CUDA.variances(program, x), np.diag(nngp), TOLERANCE[dtype])


@pytest.mark.thorough
@pytest.mark.parametrize("name", LISTED)
def test_every_listed_activation(name, dtype):
    activation = ops.Pointwise(LISTED[name](stax))
    program = (conv(), activation, pool(), conv(), RELU, FLATTEN)
    x = (0.7 * examples(3, (4, 4, 2))).astype(dtype)
    with compat.enable_x64(True):
        right = on_cpu(program, x)
    check(program, x, right=lambda *_: right)


LARGE = {
    "several strips": ((*[conv(), RELU] * 2, pool(), conv(), RELU, GLOBAL), (18, 5, 1)),
    "several warps": ((conv(), residual(RELU, conv((2, 3))), RELU, GLOBAL), (5, 35, 1)),
    "cifar": ((*[conv(), RELU] * 2, pool(), conv(), RELU, pool(), FLATTEN), (32, 32, 3)),
    "circular": ((*[conv((3, 2), "CIRCULAR", (2, 1)), RELU] * 2, GLOBAL), (20, 3, 1)),
    "valid": ((*[conv(padding="VALID"), RELU] * 3, pool((2, 2), (1, 1)), GLOBAL), (19, 9, 1)),
    "no room in shared memory": (
        (conv(), residual(RELU, conv()), pool(), conv(), RELU, FLATTEN),
        (70, 66, 1),
    ),
    "wider than a block": ((*[conv((3,)), RELU] * 2, pool((3,)), FLATTEN), (700, 2)),
    "many channels": ((conv(), RELU, GLOBAL), (5, 2, 150)),
}


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", LARGE)
def test_images_of_every_size(name):
    program, shape = LARGE[name]
    check(program, examples(2, shape), right=on_cpu)


@pytest.mark.usefixtures("x64")
def test_sets_of_several_blocks():
    program, x = (conv((2,), b=0), RELU, FLATTEN), examples(1030, (2, 6))
    x[1029] = 3 * x[1]
    check(program, x[:3], x, on_cpu)
    check(program, x, x[:2], on_cpu)
    assert_close(CUDA.variances(program, x), np.diag(on_cpu(program, x)[0]), 1e-5)


@pytest.mark.thorough
@pytest.mark.usefixtures("x64")
def test_a_triangle_of_several_blocks_and_batches():
    program, x = (conv((2,), b=0), RELU, FLATTEN), examples(1030, (2, 6))
    x[[1029, 1028]] = 3 * x[[1, 1027]]
    check(program, x, None, on_cpu)


@pytest.mark.parametrize("name", [name for name in NETWORKS if name != "dense"])
def test_small_angles(name):
    x = strokes(4)
    nearby = x + np.float32([0, 1e-4, 1e-3, 1e-2]).reshape(4, 1, 1, 1) * examples(4, x.shape[1:])
    kernels = jax.jit(lambda program, *sets: CUDA.kernels(program, *sets, ntk=True))
    for w, b in SCALES[1::2]:
        program = NETWORKS[name](conv(w=w, b=b), dense(w, b))
        assert_close(kernels(program, x, nearby), programs.kernels(program, x, nearby), 1e-5)
    x = examples(1, x.shape[1:]).repeat(4, 0)
    scaled = x * np.float32([3, 1.0001, 0.01, -1]).reshape(4, 1, 1, 1)
    assert_close(kernels(program, x, scaled), programs.kernels(program, x, scaled), 1e-5)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", ["myrtle", "pooled_tail"])
def test_parallel_patches_in_float64(name):
    x = examples(1, (6, 6, 1)).astype(float)
    check(NETWORKS[name](conv(b=0), dense(b=0)), np.concatenate([x, 1.5 * x, 3 * x]))


def test_bad_values_spoil_their_own_rows_and_columns():
    program, shape = PROGRAMS["myrtle"]
    clean = examples(5, shape)
    x = clean.copy()
    x.reshape(5, -1)[[1, 3], [0, -1]] = np.nan, -np.inf
    bad = np.isin(np.arange(5), [1, 3])
    found, right = (CUDA.kernels(program, each, None, ntk=True)[1] for each in (x, clean))
    np.testing.assert_allclose(found, np.where(bad | bad[:, None], np.nan, right), 1e-6)
    assert np.isnan(CUDA.kernels((conv(w=np.inf), RELU, GLOBAL), clean, None, ntk=True)).all()


@pytest.mark.parametrize(
    "seeds", [range(16), pytest.param(range(16, 200), marks=pytest.mark.thorough)]
)
def test_readouts(seeds):
    served = 0
    for seed in seeds:
        trunk, forks, example = readouts.drawn(seed)
        joint, each = readouts.programs(trunk, forks)
        if native.obstacle(joint, example, "float32") or schedule.find(joint, example).dense:
            continue
        x, served = examples(3, example, seed), served + 1
        with unoptimized():
            found = np.asarray(CUDA.kernels(joint, x, None, ntk=True))
        for index, program in enumerate(each):
            assert_close(tuple(found[:, index]), programs.kernels(program, x), 1e-5)
    assert served > len(seeds) / 2
