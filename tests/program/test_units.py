"""Units change no result: scaling the weights up and down again gives the ordinary kernel."""

import jax
import numpy as np
import pytest
from support.agreement import assert_close
from support.compiling import unoptimized
from support.networks import residual

from ntkbatch import stax

X = np.random.default_rng(0).standard_normal((3, 4, 2)).astype("float32")


def network(first, second, third):
    """Its NNGP and NTK depend only on the product of its arguments and the inputs' scale."""
    conv = stax.Conv(1, (3,), None, "SAME", 1.5)
    blocks = [residual(stax, stax.LeakyRelu(0.25), conv)] * 2
    wide = stax.parallel(stax.Dense(1, second), stax.serial(stax.Abs(), stax.Dense(2, second)))
    return stax.serial(
        *(stax.Dense(1, first), *blocks, stax.SumPool((2,))),
        *(stax.FanOut(2), wide, stax.FanInConcat(), stax.GlobalAvgPool()),
        *(stax.Dense(1, third), stax.Gelu(), stax.Dense(1, 1.0, 0.5), stax.Erf(), stax.Dense(1)),
    )


@pytest.mark.parametrize("backend", ["native", "xla"])
@unoptimized()
def test_traced_scales_under_vmap(backend):
    def kernels(scales):
        kernel_fn = network(*scales[1:]).kernel_fn
        return kernel_fn(scales[0] * X, X[:2] * scales[0], ("nngp", "ntk"), backend=backend)

    exponents = [[0, 0, 0, 0], [30, -30, 0, 0], [-30, -20, 25, 25], [10, 30, -15, -25]]
    found = jax.jit(jax.vmap(kernels))(np.float32(10.0 ** np.array(exponents)))
    expected = network(1.0, 1.0, 1.0).kernel_fn(X, X[:2], ("nngp", "ntk"), backend="native")
    for index in range(len(exponents)):
        assert_close(jax.tree.map(lambda k, index=index: k[index], found), expected)


@unoptimized()
def test_mapped_sets_keep_units_of_their_own():
    def nngp(x, w):
        return stax.serial(stax.Dense(1, w), stax.Relu(), stax.Dense(1, w)).kernel_fn(
            x, X[:, 0], "nngp"
        )

    sets = np.stack([X[:, 1], 1e10 * X[:, 1]])
    found = jax.jit(jax.vmap(nngp, (0, None)))(sets, 2.0)
    assert_close(found[1], 1e10 * found[0])


@pytest.mark.parametrize("backend", ["native", "xla", "reference"])
def test_what_a_traced_weight_adds_does_not_grow_with_each_layer(backend):
    def added(depth):
        def ntk(w):
            layers = [stax.Dense(1, w), stax.Relu()] * depth
            return stax.serial(*layers).kernel_fn(X[:, 0], None, "ntk", backend=backend)

        traced, known = jax.make_jaxpr(ntk)(1.5), jax.make_jaxpr(lambda: ntk(1.5))()
        return str(traced).count(" = ") - str(known).count(" = ")

    # The reference rules slice four coefficients for each layer out of one array.
    assert added(8) - added(4) <= 4 * 16 * (backend == "reference")
    assert backend != "native" or added(8) < 20
