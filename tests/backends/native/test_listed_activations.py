"""The activations that `src/activations.h` lists, from the layer to the kernel."""

import jax
import numpy as np
import pytest
from support import native, programs
from support.activations import LISTED
from support.agreement import TOLERANCE, assert_close
from support.compiling import unoptimized
from support.kernels import examples
from support.programs import FLATTEN, GELU, RELU, conv, dense

from ntkbatch import stax
from ntkbatch._backends.native import library
from ntkbatch._core import compat
from ntkbatch._program import ops

GET = ("nngp", "ntk")
thorough = pytest.mark.thorough


def test_every_listed_activation_is_tested():
    assert set(library.require().activations) == {
        make(stax)._compiled.name for make in LISTED.values()
    }


def check(network, x, get=GET):
    x = x.astype("float32")
    with compat.enable_x64(True), unoptimized():
        expected = jax.tree.map(np.asarray, network.kernel_fn(x, None, get, backend="reference"))
    for dtype, tolerance in TOLERANCE.items():
        with compat.enable_x64(dtype == "float64"), unoptimized():
            assert_close(network.kernel_fn(x, x, get, backend="native"), expected, tolerance)


def with_special_cases(x):
    return np.concatenate([x, x[:1], -x[:1], 0 * x[:1], x[1:2] / 2**10, 2 * x[2:]])


@pytest.mark.parametrize("name", LISTED)
def test_it_matches_the_reference_rules(name):
    network = stax.serial(stax.Dense(1, 1.2), LISTED[name](stax))
    check(network, with_special_cases(examples(3, 5)))


@pytest.mark.parametrize(
    "name", [n if n in ("Sin", "Sign") else pytest.param(n, marks=thorough) for n in LISTED]
)
def test_it_matches_them_on_images(name):
    convolution, activation = stax.Conv(1, (3, 3), padding="SAME", W_std=0.6), LISTED[name](stax)
    layers = convolution, activation, convolution, stax.Erf(), stax.GlobalAvgPool(), stax.Dense(1)
    check(stax.serial(*layers), with_special_cases(examples(3, 3, 4, 2)))


@pytest.mark.parametrize(
    ("activation", "scale"), [(stax.Sign(), 1), (stax.Rbf(), 1e3), (stax.Tanh(), 1e3)], ids=str
)
def test_the_nngp_alone_keeps_the_distance_of_near_copies(activation, scale):
    x = examples(2, 3, 4)
    x = scale * np.concatenate([x, x + 1e-3 * examples(4, 3, 4)[2:]])
    check(stax.serial(stax.Dense(1), activation, stax.Flatten()), x, "nngp")


def test_exponentials_to_the_ends_of_their_range(dtype):
    largest = np.log(np.finfo(dtype).max)
    x = np.sqrt(np.linspace(0, 0.49 * largest, 40)).astype(dtype)[:, None]
    x64, exp = x.astype(float), (dense(1, 0), ops.Pointwise(stax.Exp()))
    for sign in (1, -1):
        found = native.kernels(exp, x, sign * x, ntk=False)[0]
        right = np.exp((x64 + sign * x64.T) ** 2 / 2)
        np.testing.assert_allclose(found, right, 3 * largest * np.finfo(dtype).eps)
    far = np.array([[0], [1e6], [np.nan]], dtype)
    assert native.kernels(exp, far, None, ntk=False)[0][1, 1] == np.inf
    rbf = native.kernels((dense(1, 0), ops.Pointwise(stax.Rbf())), far, None, ntk=False)[0]
    np.testing.assert_array_equal(rbf[0], [1, 0, np.nan])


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
