"""Derivatives of the training dynamics, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from support import regression
from support.agreement import assert_close
from support.compiling import for_long_runs
from support.kernels import examples, mlp, mlp_ntk, program_bytes

from ntkbatch import predict

ROTATION = np.linalg.qr(examples(6, 6).astype(float))[0]
STIFF = ((ROTATION * np.geomspace(0.15, 100, 6)) @ ROTATION.T).astype("float32")
DIAGONAL, Y = np.diag(np.float32([10, 1])), examples(6, seed=1)
thorough = pytest.mark.thorough


def loss(outputs, labels):
    return ((outputs - labels) ** 2).sum() / 2


def ode(kernel, y, momentum=None):
    return predict.gradient_descent(loss, kernel, y, momentum=momentum)


def closed_form(kernel, y):
    return predict.gradient_descent_mse(kernel, y, learning_rate=len(y))


def exact(kernel, y, t, momentum=None):
    rates, modes = np.linalg.eigh(np.asarray(kernel, float))
    t = min(t, 1e4)
    left = np.exp(-t * rates)
    if momentum is not None:  # Damped oscillators that start at rest.
        damping = (1 - momentum) / 2
        turn = np.sqrt(rates - damping**2)
        left = np.exp(-damping * t) * (np.cos(turn * t) + damping / turn * np.sin(turn * t))
    return y - modes @ (left * (modes.T @ y))


@pytest.mark.parametrize(
    ("method", "momentum"),
    [(ode, None), pytest.param(ode, 0.5, marks=thorough), (closed_form, None)],
)
def test_a_stiff_kernel_at_any_time(method, momentum):
    times, options = np.array([0.01, 30, 0, 1, 100, np.inf]), [momentum] * bool(momentum)

    def total(scale, y, t):
        return method(scale * STIFF, y, *options)(t).sum()

    with for_long_runs():
        slopes = jax.jit(jax.vmap(jax.grad(total, (0, 1, 2)), (None, None, 0)))(1.0, Y, times)
    for t, in_scale, in_y, in_t in zip(times, *slopes, strict=True):

        def solution(scale=1.0, y=Y, t=t):
            return exact(scale * STIFF.astype(float), y, t, momentum).sum()

        # Each is a sum over modes, whose terms have the labels' size, or that times their rates.
        assert_close(in_scale, regression.slope(solution, 1.0), 2e-4, scale=1)
        assert_close(in_y, np.array([solution(y=unit) for unit in np.eye(6)]), 1e-4, scale=1)
        speed = regression.slope(lambda t: solution(t=t), min(t, 1e3), 1e-6)
        assert_close(in_t, speed, 1e-5, scale=100)


def test_the_closed_form_keeps_the_digits_of_a_small_derivative():
    times = np.array([0.1, 30, 70])
    slopes = jax.jacfwd(lambda s: closed_form(s * DIAGONAL, np.ones(2))(times).sum(1))(1.0)
    assert_close(slopes, 10 * times * np.exp(-10 * times) + times * np.exp(-times))


@thorough
def test_modes_that_the_labels_never_excite_have_derivatives_too():
    times = np.array([0.2, 30, 30, np.inf])
    slopes = jax.jacfwd(lambda y: ode(DIAGONAL / np.float32([[1, 100]]), y)(times))(np.zeros(2))
    expected = [np.diag(1 - np.exp(-t * np.array([10, 0.01]))) for t in times]
    assert_close(slopes, np.array(expected), 1e-5, scale=1)


def test_a_slow_mode_does_not_stall_in_float32():
    with for_long_runs():
        outputs = ode(np.diag(np.float32([1e4, 0.1])), np.ones(2))(100.0)
    assert_close(outputs, np.array([1, 1 - np.exp(-10)]), 2e-6)


@thorough
def test_second_derivatives_in_what_the_loss_closes_over():
    def output(weight):
        flow = predict.gradient_descent(lambda f, y: weight * loss(f, y), np.eye(1), np.ones(1))
        return flow(2.0).sum()

    assert jax.jit(jax.jacfwd(jax.grad(output)))(1.0) == pytest.approx(-4 * np.exp(-2), 1e-4)


@thorough
def test_the_backward_pass_holds_a_few_hundred_states():
    slope = jax.grad(lambda k, y: ode(k, y)(None).sum())
    kernel, y = (jax.ShapeDtypeStruct((200, n), np.float32) for n in (200, 1))
    assert program_bytes(slope, kernel, y) < 4 * (40 * 200**2 + 256 * 10 * 200)


@thorough
def test_the_ensemble_on_its_training_set_at_any_time():
    x, y, times = examples(6, 3), Y[:, None], np.array([0, 0.1, 30, 3000, np.inf])

    def moments(w):
        predict_fn = predict.gradient_descent_mse_ensemble(mlp(w).kernel_fn, x, y, y.size)
        mean, covariance = predict_fn(times, None, "ntk", True)
        return jnp.stack([mean.sum((1, 2)), covariance.sum((1, 2))], 1)

    def expected(w):
        decays = [scipy.linalg.expm(-min(t, 1e6) * w**4 * mlp_ntk(x)) for t in times]
        prior = w**4 * regression.mlp_nngp(x)
        return np.array([[(y - e @ y).sum(), (e @ prior @ e).sum()] for e in decays])

    assert_close(jax.jit(jax.jacrev(moments))(1.0), regression.slope(expected, 1.0), 1e-4, scale=1)


def test_a_path_that_runs_off_to_infinity_is_reported():
    flow = predict.gradient_descent(lambda f, y: -(f**3).sum(), np.eye(1), np.ones(1))
    assert_close(flow(0.3, 1.0), np.array([10.0]), 1e-4)  # 1 / (1 - 3 t)
    with pytest.raises(ValueError, match="The solution has non-finite"):
        flow(1.0, 1.0)
