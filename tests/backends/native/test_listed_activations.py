"""The activations that `src/activations.h` lists, from the layer to the kernel."""

import jax
import numpy as np
import pytest
from support import native, programs
from support.activations import ACTIVATIONS
from support.agreement import TOLERANCE, assert_close
from support.compiling import unoptimized
from support.kernels import examples
from support.programs import FLATTEN, GELU, RELU, conv, dense

from ntkbatch import stax
from ntkbatch._backends.native import library
from ntkbatch._core import compat
from ntkbatch._program import ops

NAMES = ["Erf", "Gelu", "Sin", "Cos", "Rbf", "Exp", "Gaussian", "Gaussian_growing", "Gabor", "Sign"]
NAMES += ["RectifiedMonomial_0", "RectifiedMonomial_3", "Monomial", "Hermite", "Polynomial"]
NAMES += ["ExpNormalized", "Tanh", "Softplus", "Silu", "Elu"]
LISTED = {name: ACTIVATIONS[name](stax) for name in NAMES}
LISTED["ElementwiseNumerical"] = stax.ElementwiseNumerical(jax.nn.sigmoid, 10)
GET = ("nngp", "ntk")


def test_every_listed_activation_is_tested():
    assert set(library.require().activations) == {a._compiled.name for a in LISTED.values()}


@pytest.mark.parametrize("activation", LISTED.values(), ids=LISTED)
@pytest.mark.parametrize("example", [(5,), (4, 2)])
def test_it_matches_the_reference_rules(activation, example):
    first = stax.Conv(1, (2,), W_std=1.2) if example[1:] else stax.Dense(1, 1.2)
    readout = [stax.GlobalAvgPool()] if example[1:] else []
    network = stax.serial(first, activation, stax.Dense(1), stax.Erf(), *readout, stax.Dense(1))
    x = examples(3, *example)
    x = np.concatenate([x, x[:1], 0 * x[:1], x[1:2] / 2**10, 4 * x[2:]]).astype("float32")
    with compat.enable_x64(True), unoptimized():
        expected = jax.tree.map(np.asarray, network.kernel_fn(x, None, GET, backend="reference"))
    for dtype, tolerance in TOLERANCE.items():
        with compat.enable_x64(dtype == "float64"), unoptimized():
            assert_close(network.kernel_fn(x, x, GET, backend="native"), expected, tolerance)


@pytest.mark.parametrize("tail", [(), (dense(b=0), RELU)], ids=["alone", "before_a_relu"])
@pytest.mark.parametrize("example", [(9,), (4, 4, 3)])
def test_gelu_at_any_variance(example, tail, dtype, instruction_sets):
    first = conv(b=0) if example[1:] else dense(b=0)
    program = (first, GELU, dense(b=0), GELU, *tail, FLATTEN)
    x = examples(3, *example)
    x = np.concatenate([x, x[:1], 0 * x[:1]])
    for _ in instruction_sets():
        run = jax.jit(lambda x: native.kernels(program, x, x, ntk=True))
        for scale in (1e-12, 1e-3, 1, 30, 1e4, 1e12):
            scaled = (scale * x).astype(dtype)
            assert_close(run(scaled), programs.kernels(program, scaled), TOLERANCE[dtype])


def test_gelu_in_a_loop_reads_each_turn_of_its_gain():
    gains, ones, x = np.array([0.5, 2.0, 3.0]), np.ones(3), examples(3, 4)
    looped = ops.Loop((dense(ones, ones), GELU._replace(gain=gains)), 3)
    plain = [op for gain in gains for op in (dense(1, 1), GELU._replace(gain=gain))]
    assert_close(native.kernels((looped,), x, None, ntk=True), programs.kernels(plain, x), 1e-5)


def test_a_subclass_of_the_same_name_keeps_its_own_formula():
    class Gelu(stax.Gelu):
        def _expectations(self, pair):
            return pair.cov, 1 + 0 * pair.cov

    x = examples(3, 4)
    assert "no rule for Gelu" in native.obstacle((dense(), ops.Pointwise(Gelu())), (4,), "float32")
    assert_close(stax.serial(stax.Dense(1), Gelu()).kernel_fn(x, None, "nngp"), x @ x.T / 4, 1e-5)
