"""Layers whose entries depend on more than the two examples' values: tiled must equal whole."""

import jax
import numpy as np
import pytest
from support.agreement import assert_close
from support.compiling import unoptimized

import ntkbatch as nb
from ntkbatch import stax

RANDOM = np.random.RandomState(0)
X = RANDOM.normal(size=(4, 6, 3)).astype(np.float32)
VISIBLE = np.arange(6)[None] < np.array([6, 2, 4, 5])[:, None]
GRAPHS = RANDOM.normal(size=(4, 6, 6)).astype(np.float32)


@pytest.fixture(autouse=True)
def _quickly():
    with unoptimized():
        yield


def dropped(rate=0.5):
    return stax.serial(stax.Dense(1), stax.Relu(), stax.Dropout(rate), stax.Dense(1)).kernel_fn


@pytest.mark.parametrize(("tile", "devices"), [(1, 0), (2, 0), (1, -1)])
def test_dropout_tells_identical_rows_apart(tile, devices):
    batched = nb.batch(dropped(), tile, devices)
    assert_close(batched(np.ones((4, 3), np.float32), None, "nngp"), (1 + np.eye(4)) / 2, 1e-6)


def test_dropout_compares_whole_sets():
    x, batched = np.ones((4, 3), np.float32), nb.batch(dropped(), 2, 0)
    assert_close(batched(x, x.copy(), "nngp"), (1 + np.eye(4)) / 2, 1e-6)
    last_differs = x * np.float32([[1], [1], [1], [2]])
    assert_close(batched(x, last_differs, "nngp"), np.outer([1, 1, 1, 1], [1, 1, 1, 2]) / 2, 1e-6)


def test_dropout_compares_the_sets_and_not_their_graphs():
    kernel_fn = stax.serial(stax.Aggregate(), stax.Dropout(0.5), stax.Flatten()).kernel_fn
    pattern = GRAPHS, GRAPHS[::-1]
    first, second = (np.einsum("nst,nsc->ntc", graphs, X).reshape(4, -1) for graphs in pattern)
    expected = first @ second.T / 18 * (1 + np.eye(4))
    for function in (kernel_fn, nb.batch(kernel_fn, 2, 0)):
        assert_close(function(X, X.copy(), "nngp", pattern=pattern), expected, 1e-5)


def test_dropout_takes_a_copy_with_a_nan_for_the_same_set():
    x = np.ones((4, 3), np.float32)
    x[3, 0] = np.nan
    for function in (dropped(), nb.batch(dropped(), 2, 0)):
        assert_close(function(x, x.copy(), "nngp")[:3, :3], (1 + np.eye(3)) / 2, 1e-6)


def test_dropout_compares_every_input_at_any_scale():
    net = stax.parallel(stax.Dropout(0.5), stax.Identity())
    a, tiny = np.ones((2, 1), np.float32), np.full((2, 1), 1e-13, np.float32)
    found = jax.jit(lambda b, c: net.kernel_fn([a, b], [a, c], "nngp")[0])
    assert_close(found(tiny, tiny), 1 + np.eye(2), 1e-6)
    assert_close(found(tiny, 2 * tiny), np.ones((2, 2)), 1e-6)


def test_an_activation_after_dropout_sees_copies_as_different():
    def nngp(rate):
        net = stax.serial(stax.Dropout(rate), stax.Dense(1), stax.Relu())
        return nb.batch(net.kernel_fn, 2, 0)(np.ones((3, 2), np.float32), None, "nngp")

    rates = np.float32([0.5, 1.0])
    for found, rate in zip(jax.vmap(nngp)(rates), rates, strict=True):
        t = np.arccos(rate)  # The variances are 1 / rate, and the covariance is 1.
        apart = (np.sin(t) + (np.pi - t) * rate) / np.pi
        assert_close(found, np.where(np.eye(3), 1, apart) / (2 * rate), 1e-5)


@pytest.mark.parametrize("first", [stax.Identity(), stax.Dense(1)], ids=repr)
def test_a_pool_averages_the_visible_positions(first):
    means = (X * VISIBLE[..., None]).sum(1) / VISIBLE.sum(1, keepdims=True)
    expected = means @ means.T / 3
    x, pool = np.where(VISIBLE[..., None], X, np.nan), stax.GlobalAvgPool()
    batched = nb.batch(stax.serial(first, pool).kernel_fn, 2)
    assert_close(batched(x, x[1:], mask_constant=np.nan).nngp, expected[:, 1:], 1e-5)
    middle = first.kernel_fn(x, mask_constant=np.nan)
    assert_close(nb.batch(pool.kernel_fn, 2, 0)(middle, None, "nngp"), expected, 1e-5)


def test_a_hidden_position_is_not_a_zero(dtype):
    x = np.float32([[[1], [0]], [[1], [0.1]]])  # Equal, once the hidden entry is zeroed.
    net = stax.serial(stax.Dense(1, 1.0, 1.0), stax.GlobalSumPool())
    assert_close(net.kernel_fn(x, None, "nngp", mask_constant=0.1), [[5, 3], [3, 2]], 1e-6)


def test_a_traced_mask_of_single_channels_gives_nan():
    x = np.float32([[[1, 2], [0, 0]], [[1, 2], [0, 3]]])
    pool = jax.jit(lambda x: stax.GlobalAvgPool().kernel_fn(x, None, "nngp", mask_constant=0))
    np.testing.assert_array_equal(pool(x), [[2.5, np.nan], [np.nan, np.nan]])


@pytest.mark.parametrize("devices", [0, -1])
def test_each_example_has_its_own_graph(devices):
    x = X[[0, 0, 1, 2]]  # The first two differ in their graphs alone.
    sums = np.einsum("nst,nsc->nc", GRAPHS, x)

    def trace(w):
        net = stax.serial(stax.Dense(1, w), stax.Aggregate(), stax.GlobalSumPool())
        nngp = nb.batch(net.kernel_fn, 2, devices)(x, None, "nngp", pattern=(GRAPHS, GRAPHS))
        return nngp.sum(), nngp

    slope, nngp = jax.grad(trace, has_aux=True)(1.0)
    assert_close(nngp, sums @ sums.T / 3, 1e-5)
    assert_close(slope, 2 * np.sum(nngp), 1e-5)


@pytest.mark.parametrize("devices", [0, -1])
def test_a_repeat_that_is_not_fused(devices):
    def nngp(w):
        block = stax.serial(stax.Dense(3, w), stax.Dropout(0.5))
        return nb.batch(stax.repeat(block, 5).kernel_fn, 2, devices)(X[:, 0], None, "nngp")

    expected = X[:, 0] @ X[:, 0].T / 3 * np.where(np.eye(4), 2**5, 1)
    value, slope = jax.jvp(nngp, (1.0,), (1.0,))
    assert_close(value, expected, 1e-5)
    assert_close(slope, 10 * expected, 1e-5)


@pytest.mark.parametrize(
    "layer",
    [
        stax.Index(stax.Slice[::-1]),
        stax.LayerNorm((0, 1)),
        stax.ImageResize((4, -1), "linear"),
        stax.DotGeneral(rhs=np.arange(4.0), dimension_numbers=(((), ()), ((0,), (0,)))),
        stax.serial(stax.FanOut(2), stax.parallel(*[stax.Dense(1)] * 2), stax.FanInConcat(0)),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_layers_that_couple_examples_are_not_tiled(layer):
    kernel_fn, x = stax.serial(stax.Dense(1), layer).kernel_fn, X[:, 0]
    assert "serial[1]" in kernel_fn._traits(x).obstacle
    assert_close(nb.batch(kernel_fn)(x, None, "ntk"), kernel_fn(x, None, "ntk"), 1e-6)


def test_the_plan_of_a_network_that_is_fused_in_part_says_so():
    network = stax.serial(stax.Dense(1), stax.Index(stax.Slice[:]), stax.Dense(1), stax.Relu())
    plan = nb.batch(network.kernel_fn, device_count=1).plan(np.ones((4, 3)), None, "ntk")
    assert plan.backend == "native+reference"
    assert "from Index at serial[1] on" in plan.reason


def test_outputs_with_and_without_pairs_of_positions():
    spread = stax.DotGeneral(rhs=np.array([0.2, 3.0]))
    paired = stax.serial(stax.Flatten(), stax.Dense(1), spread, stax.Erf())
    kernel_fn = stax.serial(
        stax.FanOut(2), stax.parallel(stax.ConvLocal(1, (2,)), paired)
    ).kernel_fn
    found, whole = (f(X, None, "nngp") for f in (nb.batch(kernel_fn, 2, 1), kernel_fn))
    for tiled, expected in zip(found, whole, strict=True):
        assert_close(tiled, expected)


@pytest.mark.parametrize(("get", "options"), [("ntk", {"batch_size": 4}), ("cov1", {})])
def test_a_pooled_network_takes_an_empty_set(get, options):
    x = np.random.default_rng(0).normal(size=(6, 3, 2)).astype(np.float32)
    pooled = stax.Conv(2, (2,), W_std=1.5), stax.Relu(), stax.GlobalAvgPool(), stax.Dense(1)
    kernel_fn = stax.serial(*pooled).kernel_fn
    found = nb.batch(kernel_fn, device_count=1, **options)(x, x[:0], get)
    expected = kernel_fn(x, x, get)
    np.testing.assert_allclose(found, expected[:, :0] if get == "ntk" else expected, rtol=1e-5)
