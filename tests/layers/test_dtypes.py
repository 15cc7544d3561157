"""Integers and narrow floats give what the same numbers give as float32."""

import jax.numpy as jnp
import numpy as np
import pytest
from support.agreement import assert_close
from support.compiling import unoptimized

from ntkbatch import stax

PIXELS = np.full((1, 2, 1), 200, np.uint8)
SUMMING = stax.DotGeneral(rhs=np.ones(2, bool), dimension_numbers=(((1,), (0,)), ((), ())))
SIGN = stax.serial(stax.Dense(1), stax.Sign())


@pytest.fixture(autouse=True)
def _quickly():
    with unoptimized():
        yield


@pytest.mark.parametrize(
    ("layer", "x", "expected"),
    [
        (stax.FanInSum(), [PIXELS] * 2, 400),
        (stax.FanInSum(), [PIXELS > 0] * 2, 2),
        (stax.FanInProd(), [PIXELS] * 2, 40_000),
        (stax.Monomial(2), PIXELS, 40_000),
        (SUMMING, PIXELS, 400),
        (stax.Identity(), np.full((1, 1), 2**40), 2**40),
    ],
)
def test_a_finite_layer_wraps_no_integer_around(layer, x, expected):
    assert (np.asarray(layer.apply_fn((), x)) == expected).all()


def test_a_mask_constant_that_bfloat16_rounds():
    x = np.array([[[1.0], [2.0], [-999.0]]], jnp.bfloat16)
    kernel_fn = stax.serial(stax.Dense(1), stax.GlobalAvgPool()).kernel_fn
    assert_close(kernel_fn(x, None, "nngp", mask_constant=-999.0), np.array([[1.5**2]]))


@pytest.mark.parametrize(("scale", "kind"), [(2.0**-83, jnp.bfloat16), (2**62, np.int64)])
def test_squares_beyond_the_range_of_float32(scale, kind):
    x = np.repeat(np.array([[1, 0], [1, 1]]) * scale, 32, 1).astype(kind)
    assert_close(SIGN.kernel_fn(x, None, "nngp"), np.array([[1, 0.5], [0.5, 1]]))
