"""Features against the reference rules.

If a set holds only copies of a few examples, and the rank is no limit, every patch is a landmark.
The features of those examples must then give their kernel, whatever the network.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.activations import ACTIVATIONS

import ntkbatch as nb
from ntkbatch import stax

thorough = pytest.mark.thorough
ANY_RANK = 10**9


def conv(shape=(3, 2), strides=None, padding="SAME", b_std=0.3, **options):
    return stax.Conv(4, shape, strides, padding, 1.3, b_std, **options)


def dense(b_std=0.2, **options):
    return stax.Dense(4, 1.2, b_std, **options)


def branches(*parts, join=stax.FanInSum):
    return stax.serial(stax.FanOut(len(parts)), stax.parallel(*parts), join())


RELU, MEAN, HALVE = stax.Relu(), stax.GlobalAvgPool(), stax.AvgPool((2, 2), (2, 2))
BLOCK = branches(stax.serial(RELU, conv()), stax.Identity())
NCHW = {"dimension_numbers": ("NCHW", "OIHW", "NCHW")}
HWNC = {"dimension_numbers": ("HWNC", "OIHW", "HWNC")}
IMAGE = 5, 4, 2
NETWORKS = {
    "residual": ([conv(), BLOCK, stax.LayerNorm(), RELU, MEAN, dense()], IMAGE),
    "myrtle": ([conv(), RELU, HALVE, conv(), stax.Abs(), stax.Flatten(), dense()], IMAGE),
    "strides": ([conv(strides=(2, 1), padding="VALID"), RELU, conv(strides=(1, 3)), MEAN], IMAGE),
    "circular": (
        [conv(padding="CIRCULAR"), stax.AvgPool((2, 3), (2, 1), "CIRCULAR"), RELU, MEAN],
        IMAGE,
    ),
    "edges": (
        [conv(), RELU, stax.AvgPool((3, 3), (2, 2), "SAME", True), stax.Flatten(), dense()],
        IMAGE,
    ),
    "sums": ([conv(), RELU, stax.SumPool((2, 2), padding="SAME"), stax.GlobalSumPool()], IMAGE),
    "standard": (
        [conv(parameterization="standard"), RELU, MEAN, dense(parameterization="standard")],
        IMAGE,
    ),
    "no bias": ([conv(b_std=None), RELU, conv(b_std=None), RELU, MEAN, dense(None)], IMAGE),
    "dense head": ([conv(), RELU, MEAN, dense(), stax.Erf(1, 0.5, 0.2), dense()], IMAGE),
    "linear": ([conv(), conv(), MEAN, dense()], IMAGE),
    "pool first": ([HALVE, conv(), RELU, stax.Flatten(), dense()], IMAGE),
    "norms": ([conv(), stax.LayerNorm((1, 2, 3), 0.1), MEAN, dense(), stax.LayerNorm()], IMAGE),
    "windows": (
        [
            conv((2, 2), padding="CAUSAL", dilation=(2, 1)),
            stax.AvgPool((3, 2), (1, 1), "SAME", True),
            conv((2, 1), (1, 2), "CIRCULAR"),
            stax.SumPool((2, 3), (2, 1), "CIRCULAR"),
            conv((2, 1), padding="VALID", parameterization="standard"),
            stax.Flatten(),
        ],
        IMAGE,
    ),
    "sum last": ([conv(), stax.repeat(BLOCK, 2), MEAN, dense()], IMAGE),
    "concat": (
        [branches(conv(), stax.serial(conv(), BLOCK), join=stax.FanInConcat), dense(), RELU, MEAN],
        IMAGE,
    ),
    "series": ([conv((3,)), RELU, stax.AvgPool((2,), (2,)), conv((2,)), RELU, MEAN], (9, 1)),
    "volume": ([conv((2, 2, 2)), RELU, MEAN, dense()], (3, 2, 3, 1)),
    "channels first": ([conv(**NCHW), RELU, stax.GlobalAvgPool(channel_axis=1)], (2, 5, 4)),
    "flat": ([conv(), BLOCK, RELU, stax.Flatten(), dense()], IMAGE),
    "mlp": ([dense(), stax.Gelu(), dense(), RELU, dense()], (3,)),
}


def assert_exact(layers, shape, get, tolerance=2e-4, axis=0):
    few = 0.5 * np.random.default_rng(0).normal(size=(4, *shape))
    few[0], few[1, : len(few[1]) // 2] = 0, 0  # A blank example, and blank patches.
    x, few = (np.moveaxis(a, 0, axis) for a in (np.concatenate([few] * 8), few))
    kernel_fn = stax.serial(*layers).kernel_fn
    phi = nb.feature_map(kernel_fn, x, get, rank=ANY_RANK)
    exact, rows = kernel_fn(few, None, get, backend="reference"), np.asarray(phi(few))
    assert rows.shape == (4, phi.rank) and rows.dtype == exact.dtype
    assert np.abs(rows @ rows.T - exact).max() <= tolerance * np.abs(exact).max()
    assert phi.error <= tolerance


@pytest.mark.parametrize(
    ("name", "get"),
    [
        pytest.param(name, get, marks=() if (name, get) == ("myrtle", "ntk") else thorough)
        for name in NETWORKS
        for get in ("nngp", "ntk")
    ],
)
def test_every_layer(name, get, x64):
    assert_exact(*NETWORKS[name], get)


@thorough
@pytest.mark.parametrize("name", ["residual", "no bias", "mlp"])
def test_float32(name):
    assert_exact(*NETWORKS[name], "ntk", 3e-3)


@thorough
def test_examples_along_another_axis(x64):
    layers = conv(**HWNC), RELU, stax.GlobalAvgPool(batch_axis=2)
    assert_exact(layers, IMAGE, "ntk", axis=2)


# With a `deg` below 10 they are refused, as `test_any_other_layer_is_named` checks.
SERVED = ACTIVATIONS | {
    "ElementwiseNumerical": lambda s: s.ElementwiseNumerical(jax.nn.softplus, 20),
    "ElementwiseNumerical_df": lambda s: s.ElementwiseNumerical(jnp.sin, 10, jnp.cos),
}


@thorough
@pytest.mark.parametrize("name", SERVED)
def test_every_activation(name, x64):
    assert_exact([conv((2,)), SERVED[name](stax), MEAN, dense()], (4, 1), "ntk")


@thorough
@pytest.mark.parametrize("get", ["nngp", "ntk"])
@pytest.mark.parametrize("name", ["myrtle", "residual", "flat"])
def test_the_error_falls_with_the_rank_and_is_that_of_new_examples(name, get):
    layers, shape = NETWORKS[name]
    x = np.random.default_rng(0).normal(size=(1200, *shape)).cumsum(1).cumsum(2) / 4
    kernel_fn, new = stax.serial(*layers).kernel_fn, x[1000:]
    maps = [nb.feature_map(kernel_fn, x[:1000], get, rank=rank) for rank in (16, 256)]
    exact, rows = kernel_fn(new, None, get), np.asarray(maps[1](new))
    error = np.linalg.norm(rows @ rows.T - exact) / np.linalg.norm(exact)
    assert maps[0].rank <= 16 and maps[1].rank <= 256
    assert maps[1].error < maps[0].error / 2
    assert maps[1].error == pytest.approx(error, rel=0.25)


@pytest.mark.parametrize("name", ["mlp", pytest.param("no bias", marks=thorough)])
def test_a_set_of_blank_examples(name):
    layers, shape = NETWORKS[name]
    kernel_fn, x = stax.serial(*layers).kernel_fn, np.zeros((8, *shape))
    rows = np.asarray(nb.feature_map(kernel_fn, x, "ntk")(x))
    np.testing.assert_allclose(rows @ rows.T, kernel_fn(x, None, "ntk"), rtol=1e-4)


@pytest.mark.parametrize(
    ("layer", "name"),
    [
        (stax.Dropout(0.5), r"Dropout at serial\[1\]"),
        (stax.ConvLocal(2, (2, 2)), r"ConvLocal at serial\[1\]"),
        (stax.ConvTranspose(2, (2, 2)), "ConvTranspose"),
        (stax.GlobalSelfAttention(2, 2, 2, 1), "GlobalSelfAttention"),
        (stax.ElementwiseNumerical(abs, 5), "has features only if its `deg`"),
        (stax.LayerNorm((1, 3)), "LayerNorm at serial.1. has features only"),
        (branches(conv(), conv(), join=stax.FanInProd), "FanInProd"),
        (branches(conv(), (None, None, lambda k: k)), "of your own"),
    ],
)
def test_any_other_layer_is_named(layer, name):
    kernel_fn = stax.serial(conv(), layer, MEAN).kernel_fn
    with pytest.raises(NotImplementedError, match=name):
        nb.feature_map(kernel_fn, np.ones((4, *IMAGE)), "ntk")
