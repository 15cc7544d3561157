"""Networks that start alike share their start, and give what each gives alone."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.agreement import assert_close
from support.kernels import examples, logged_plans, mlp, mlp_ntk, program_bytes

import ntkbatch as nb
from ntkbatch import stax
from ntkbatch._core import compat, wide
from ntkbatch._engine import family
from ntkbatch._engine.batch import tiler_of

X, X2, IMAGES = examples(7, 3), examples(4, 3, seed=1), examples(5, 5, 4, 2)
BOTH = ("nngp", "ntk")


def functions(make, **grid):
    points = itertools.product(*grid.values())
    return [make(**dict(zip(grid, point, strict=True))).kernel_fn for point in points]


def together(fns, *args, batch_size=0, **keywords):
    """The kernels of one part, and the plan of each job that it took."""
    batched = tiler_of(nb.batch(fns[0], batch_size, device_count=1))
    with logged_plans() as plans:
        return family.kernels(batched, fns, args, keywords), plans


def assert_each(kernels, fns, *args, **keywords):
    for index, fn in enumerate(fns):
        assert_close(jax.tree.map(lambda k, i=index: k[i], kernels), fn(*args, **keywords))


def deep(block, *tail, first=()):
    return lambda depth: stax.serial(*first, *block * depth, *tail, stax.Dense(1, 1.2, 0.1))


def conv(*options):
    return stax.Conv(4, (2, 2), *options, W_std=1.3, b_std=0.2)


DENSE, SAME, RELU = stax.Dense(4, 1.3, 0.2), conv(None, "SAME"), stax.Relu()
RESIDUAL = stax.FanOut(2), stax.parallel(stax.serial(RELU, SAME), stax.Identity()), stax.FanInSum()
KINDS = {
    "dense": (deep([DENSE, RELU]), X),
    "flat": (deep([SAME, RELU], stax.Flatten()), IMAGES),
    "pooled": (deep([conv(), RELU], stax.GlobalAvgPool()), IMAGES),
    "residual": (deep(RESIDUAL, RELU, stax.GlobalAvgPool(), first=[SAME]), IMAGES),
    "repeat": (lambda n: stax.serial(stax.repeat(stax.serial(DENSE, RELU), n), DENSE), X),
}


@pytest.mark.parametrize("kind", KINDS)
def test_all_depths_are_one_job(kind):
    make, x = KINDS[kind]
    fns = [make(depth).kernel_fn for depth in (1, 2, 3)]
    kernels, (plan,) = together(fns, x, None, BOTH, batch_size=3)
    assert plan.triangle and not plan.mapped
    assert plan.backend == fns[-1]._traits(x, None, BOTH).backend
    assert_each(kernels, fns, x, None, BOTH)


def test_the_work_is_that_of_the_deepest():
    for kind in ("dense", "flat", "residual", "repeat"):
        make, x = KINDS[kind]
        fns = [make(depth).kernel_fn for depth in range(1, 21)]
        ((_, joint),) = fns[0]._families(fns, 20)
        shared, deepest = (f._traits(x, x, "ntk").pair_seconds for f in (joint, fns[-1]))
        assert shared <= 2.1 * deepest


@pytest.mark.parametrize(
    ("block", "keywords", "backend"),
    [
        ([DENSE, stax.Sin()], {"backend": "xla"}, "xla"),
        ([DENSE, stax.LayerNorm(), RELU], {"backend": "reference"}, "reference"),
        ([DENSE, RELU, stax.Index(stax.Slice[:])], {}, "+reference"),
        ([DENSE, RELU, stax.Dropout(0.8)], {"backend": "xla"}, "xla"),
        ([DENSE, RELU], {"mask_constant": float(X[0, 0]), "backend": "xla"}, "xla"),
    ],
)
def test_other_backends_share_too(block, keywords, backend):
    fns = functions(deep(block), depth=[1, 2])
    kernels, (plan,) = together(fns, X, None, "ntk", batch_size=4, **keywords)
    assert plan.backend.endswith(backend)
    assert_each(kernels, fns, X, None, "ntk", **keywords)


def test_chains_of_depths_are_mapped_and_come_in_the_order_given():
    fns = functions(mlp, depth=[3, 1, 2], W_std=[1.0, 1.5], b_std=[0.0, 0.3])
    kernels, (plan,) = together(fns, X2, X, "ntk")
    assert plan.mapped == ((4, 4),)
    assert_close(kernels[4], mlp_ntk(X2, X))
    assert_each(kernels, fns, X2, X, "ntk")


def test_putting_them_in_order_takes_no_second_copy():
    array, swaps = jnp.zeros((32, 64, 64)), np.array(family._swaps([*range(31, -1, -1)]))
    assert program_bytes(lambda a: family._swapped(a + 1, swaps), array) < 1.25 * array.nbytes


def test_parts_keep_to_their_size():
    fns = functions(mlp, W_std=[1.0, 1.5, 2.0], depth=[1, 2, 3, 4])
    assert family.parts(fns, 12) == [[*range(12)]]
    assert family.parts(fns, 9) == [[*range(8)], [*range(8, 12)]]
    assert sorted(family.parts(fns, 3)) == [[i, i + 1] for i in range(0, 12, 2)]
    assert sorted(family.parts(fns, 1)) == [[i] for i in range(12)]


def test_only_equal_starts_are_shared():
    def network(first, depth, b_std=0.0):
        return stax.serial(stax.Flatten(), stax.Dense(4, first, b_std), RELU, mlp(depth=depth))

    def members(*networks):
        fns = [network.kernel_fn for network in networks]
        return [places for places, _ in fns[0]._families(fns, 10)]

    assert members(network(1.0, 1), network(1.0, 2)) == [[0, 1]]
    assert members(network(jnp.sqrt(2.0), 1), network(jnp.sqrt(2.0), 2)) == [[0, 1]]
    assert members(network(1.0, 1), network(1.0 + 1e-9, 2)) == [[0], [1]]
    assert members(network(1.0, 1), network(1.0, 2, b_std=None)) == [[0], [1]]
    seen = []
    jax.eval_shape(lambda a, b: seen.extend(members(network(a, 1), network(b, 2))), 1.0, 1.0)
    assert seen == [[0], [1]]


def test_networks_that_part_early_keep_their_own_layers():
    def network(second, depth):
        return stax.serial(DENSE, RELU, stax.Dense(4, second), RELU, mlp(depth=depth))

    fns = [network(1.0, 3).kernel_fn, network(2.0, 1).kernel_fn]
    kernels, (_,) = together(fns, X, X2, "nngp")
    assert_each(kernels, fns, X, X2, "nngp")


def test_readouts_of_one_length_share_the_trunk():
    def network(W_std):
        return stax.serial(SAME, RELU, stax.GlobalAvgPool(), stax.Dense(1, W_std))

    fns = functions(network, W_std=np.arange(1.0, 17.0))
    kernels, (plan,) = together(fns, IMAGES, None, "nngp")
    assert plan.mapped == ((2, 2),)
    assert_close(kernels, np.multiply.outer(np.arange(1, 17) ** 2, fns[0](IMAGES, None, "nngp")))


@pytest.mark.parametrize(
    ("make", "get"),
    [
        (deep([conv(), RELU]), "nngp"),  # The kernels differ in shape.
        (KINDS["flat"][0], None),
        (deep([conv((2, 2), "SAME"), RELU], stax.GlobalAvgPool()), "ntk"),
    ],
)
def test_what_cannot_be_shared_is_computed_apart(make, get):
    fns = functions(make, depth=[1, 2])
    with jax.default_device(jax.devices("cpu")[0]):
        assert family.parts(fns, 2, (IMAGES, None, get)) == [[0], [1]]
        if get == "ntk":
            assert_each(together(fns, IMAGES, None, get)[0], fns, IMAGES, None, get)


def test_an_error_names_the_layer_in_its_own_network():
    fns = functions(deep([conv(), RELU], stax.Flatten()), depth=[1, 4])
    with pytest.raises(ValueError, match=r"Conv at serial\[6\]"):
        together(fns, IMAGES, None, "ntk")


@pytest.mark.parametrize(
    "backend", ["auto", "xla", pytest.param("reference", marks=pytest.mark.thorough)]
)
def test_an_overflow_spares_the_shallower_networks(backend):
    fns = functions(lambda depth: mlp(2.0**20, depth=depth), depth=[1, 2, 7])
    kernels, (_,) = together(fns, X * 2.0**-8, None, "ntk", backend=backend)
    assert_close(kernels[0], mlp_ntk(X) * 2.0**64)
    assert_close(kernels[1], mlp(depth=2).kernel_fn(X, None, "ntk") * 2.0**104)
    assert not np.isfinite(kernels[2]).any()


def test_float64_with_and_without_the_flag():
    fns = functions(mlp, W_std=[1.0, 1.1], depth=[1, 2])
    with compat.enable_x64(True):
        kernels, (_,) = together(fns, X, None, "ntk")
        assert_close(kernels[2], 1.1**4 * mlp_ntk(X), 1e-12)
    narrow, (_,) = together(fns[:2], X, None, "ntk", compute_dtype="float64")
    assert_close(narrow, np.float32(kernels[:2]), 2e-7)
    inside = jax.jit(
        lambda x: wide.call(lambda x: wide.narrowed(together(fns, x, None, "ntk")[0]), x)
    )
    assert_close(inside(X), np.float32(kernels), 2e-7)


def test_derivatives():
    def total(W_std):
        return together(functions(mlp, W_std=[W_std], depth=[2, 1]), X, X2, "ntk")[0].sum((1, 2))

    sums, slopes = jax.jit(lambda w: (total(w), jax.jacrev(total)(w)))(1.5)
    assert_close(sums[1], 1.5**4 * mlp_ntk(X, X2).sum())
    assert_close(slopes, np.array([6, 4]) * sums / 1.5)
