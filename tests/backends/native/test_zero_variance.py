"""Where a variance is zero and the NTK is not, a rectifier's angle is pi / 2."""

import jax
import numpy as np
import pytest
from support import native, programs
from support.agreement import TOLERANCE, assert_close
from support.compiling import unoptimized
from support.programs import FLATTEN, GELU, GLOBAL, RELU, conv, dense, pool, residual, standard

from ntkbatch import stax
from ntkbatch._program import ops

BACKENDS = ["native", "xla", "reference"]
ABS, LEAKY, ERF = ops.ABRelu(-1.0, 1.0), ops.ABRelu(0.2, 1.0), ops.Erf(1.0, 1.0, 0.0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_zero_weights(backend):
    first = stax.Dense(4, 0.0, None, parameterization="standard")
    kernel_fn = stax.serial(first, stax.Relu(), stax.Dense(1)).kernel_fn
    with unoptimized():
        ntk = kernel_fn(np.float32([[1, 1], [2, 3]]), None, "ntk", backend=backend)
    assert_close(ntk, np.array([[0.5, 1.25], [1.25, 3.25]]))


@pytest.mark.parametrize("backend", BACKENDS)
def test_images_of_one_dot(backend):
    first = stax.Conv(1, (3, 3), padding="SAME", b_std=0.0, parameterization="standard")
    kernel_fn = stax.serial(first, stax.Relu(), stax.Flatten(), stax.Dense(1)).kernel_fn
    x = np.zeros((2, 6, 6, 1), "float32")
    x[0, 0, 0], x[1, 5, 5] = 1, 2
    with unoptimized():
        ntk = kernel_fn(x, None, "ntk", backend=backend)
    # Four of the 36 windows see a dot v: T = v^2 + 1 with slope 1/2, and the readout adds v^2 / 18.
    # The others have T = 1, from the bias, with slope 1/4.
    own = [(4 * ((v * v + 1) / 2 + v * v / 18) + 32 / 4) / 36 for v in (1, 2)]
    assert_close(ntk, np.array([[own[0], 0.25], [0.25, own[1]]]))


# Each takes a convolution and a dense layer.
NETWORKS = {
    "dense": lambda c, d: (FLATTEN, d, RELU, d, ABS, d, LEAKY, d, RELU, d),
    "dense_smooth": lambda c, d: (FLATTEN, d, ERF, d, RELU, d, GELU, d, RELU, d),
    "dense_sum": lambda c, d: (FLATTEN, d, residual(RELU, dense(b=0)), RELU, d),
    "flat": lambda c, d: (c, ABS, c, RELU, c, LEAKY, FLATTEN, d, RELU, d),
    "smooth": lambda c, d: (c, GELU, c, RELU, c, ERF, c, RELU, FLATTEN),
    "pooled": lambda c, d: (c, RELU, pool(), conv(b=0), RELU, GLOBAL, dense(b=0), RELU, d),
    "sum": lambda c, d: (conv(b=0), residual(RELU, c), RELU, c, RELU, GLOBAL),
}
LAYERS = {
    "no bias": lambda layer: layer(b=0),
    "bias": lambda layer: layer(),
    "standard, zero bias": lambda layer: standard(layer(b=0)),
    "standard, no bias": lambda layer: standard(layer(b=0), ntk_bias=0.0),
    "standard, zero weights": lambda layer: standard(layer(w=0, b=0), ntk_bias=0.0),
    "standard, a bias alone": lambda layer: standard(layer(w=0)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_blank_and_partly_blank_examples(name, dtype, instruction_sets):
    x = np.random.default_rng(0).standard_normal((5, 6, 6, 2)).astype(dtype)
    x[:2], x[2, 1:], x[3, :, :4] = 0, 0, 0

    cases = [NETWORKS[name](make(conv), make(dense)) for make in LAYERS.values()]
    expected = [programs.kernels(program, x) for program in cases]
    for _ in instruction_sets():

        @jax.jit
        def run(program, x):
            return [native.kernels(program, x, x2, ntk=True) for x2 in (None, x)]

        for program, right in zip(cases, expected, strict=True):
            assert_close(run(program, x), [right, right], TOLERANCE[dtype])
