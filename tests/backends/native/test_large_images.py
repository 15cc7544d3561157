"""Images whose pooled covariances pass through a ring of rows, and are never held whole."""

import jax
import numpy as np
import pytest
from support import native, programs
from support.agreement import TOLERANCE, assert_close
from support.compiling import unoptimized
from support.kernels import program_bytes

import ntkbatch as nb
from ntkbatch import stax
from ntkbatch._core import compat
from ntkbatch._program import ops

RELU, HALVE = stax.Relu(), stax.AvgPool((2, 2), (2, 2))
HEAD = stax.GlobalAvgPool(), stax.Dense(1, 1.4, 0.1), RELU, stax.Dense(1)


def conv(padding="SAME", strides=None):
    return stax.Conv(1, (3, 3), strides, padding, 1.4, 0.1)


# name: (layers, shape of an example). Tall images have many rows of offsets, and few cells.
NETWORKS = {
    "halved": ((conv(), RELU, HALVE, conv(), RELU, HALVE, conv(), RELU, *HEAD), (104, 8, 1)),
    "overlapping": (
        (
            *(conv(), RELU, stax.AvgPool((3, 2), padding="SAME", normalize_edges=True)),
            *(conv(strides=(2, 1)), RELU, stax.AvgPool((4, 1)), conv(), RELU, *HEAD),
        ),
        (61, 7, 2),
    ),
    "near_offsets": (
        (*[conv("VALID"), RELU, stax.AvgPool((9, 1), (3, 1))] * 2, stax.Flatten(), stax.Dense(1)),
        (60, 14, 1),
    ),
    "skipping": ((conv(), RELU, stax.AvgPool((1, 1), (3, 1)), conv(), RELU, *HEAD), (70, 10, 1)),
    "circular": (
        (conv(), RELU, HALVE, conv("CIRCULAR"), RELU, HALVE, conv(), RELU, *HEAD),
        (104, 8, 1),
    ),
}
EVERYDAY = "halved", "overlapping"


@pytest.mark.parametrize(
    "name", [n if n in EVERYDAY else pytest.param(n, marks=pytest.mark.thorough) for n in NETWORKS]
)
def test_values(name):
    layers, shape = NETWORKS[name]
    kernel_fn, get = stax.serial(*layers).kernel_fn, ("nngp", "ntk")
    x = np.random.default_rng(0).standard_normal((2, *shape)).astype(np.float32)
    with compat.enable_x64(True), unoptimized():
        right = kernel_fn(x, None, get, backend="reference")
        assert_close(kernel_fn(x, None, get, backend="native"), right, TOLERANCE["float64"])
    assert_close(kernel_fn(x, None, get, backend="native"), right, TOLERANCE["float32"])
    alone = kernel_fn(x[:1], x, ("nngp", "cov2"), backend="native")
    assert_close(alone.nngp, right.nngp[:1], TOLERANCE["float32"])
    assert_close(alone.cov2, np.diag(right.nngp), TOLERANCE["float32"])


def test_a_readout_leaves_the_rings_of_its_trunk_alone():
    step, pool = (programs.conv(), programs.RELU), programs.pool()
    start, end = (*step, pool, *step), (pool, *step, programs.GLOBAL)
    tails = (programs.GLOBAL,), (pool, pool, programs.FLATTEN)
    joint = *start, *map(ops.Readout, tails), *step, *end
    each = *((*start, *tail) for tail in tails), (*start, *step, *end)
    x = np.random.default_rng(0).standard_normal((2, 104, 8, 1)).astype(np.float32)
    alone = [native.kernels(program, x, None, ntk=True)[1] for program in each]
    assert_close(native.kernels(joint, x, None, ntk=True)[1], alone, TOLERANCE["float32"])


@pytest.mark.parametrize("padding", ["SAME", "CIRCULAR"])
def test_threads_that_share_a_pair_add_in_the_order_of_one_thread(padding, monkeypatch):
    step = programs.conv(padding=padding), programs.RELU, programs.pool((3, 3), (2, 2), "SAME")
    x, found = np.random.default_rng(0).standard_normal((12, 26, 14, 1)).astype(np.float32), []
    for cores in (1, 8):
        monkeypatch.setattr("ntkbatch._backends.native.call.core_count", lambda n=cores: n)
        found.append(native.kernels((*step, *step[:2], programs.GLOBAL), x, x, ntk=True))
    np.testing.assert_array_equal(*found)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_scratch_grows_as_the_cube_of_the_side(dtype):
    kernel_fn = stax.serial(*NETWORKS["halved"][0]).kernel_fn

    def needed(side):
        x = jax.ShapeDtypeStruct((4, side, side, 3), dtype)
        return program_bytes(lambda x: kernel_fn(x, None, "ntk", backend="native"), x)

    with compat.enable_x64(dtype == "float64"):
        assert needed(224) < min(8 * needed(112), 1.5 * 2**30)


@pytest.mark.parametrize("limit", ["1.25GiB", "2GiB"])
def test_pairs_that_share_their_scratch_share_a_tile(limit):
    kernel_fn = stax.serial(*NETWORKS["halved"][0]).kernel_fn
    x = jax.ShapeDtypeStruct((4, 224, 224, 3), np.float32)
    plan = nb.batch(kernel_fn, memory_limit=limit, device_count=1).plan(x, None, "ntk")
    assert (plan.backend, plan.tile) == ("native", (4, 4))
