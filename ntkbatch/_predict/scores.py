"""How well a kernel suits the labels, without a validation set (Rasmussen and Williams 2006)."""

from typing import Any

import jax
import jax.numpy as jnp

from ntkbatch._predict import precision
from ntkbatch._predict.ridge import DEFAULT_DIAG_REG
from ntkbatch._predict.solvers import cholesky
from ntkbatch._predict.solvers.cholesky import Factor
from ntkbatch._predict.source import on_one_device
from ntkbatch._predict.training import Clock, Training


def log_marginal_likelihood(
    kernel: Any,
    y: Any,
    *,
    diag_reg: Any = DEFAULT_DIAG_REG,
    diag_reg_absolute_scale: bool = False,
    noise: Any = None,
) -> Any:
    """log N(y | 0, K + ridge), summed over the outputs. Higher is better.

    It is differentiable, and suits the `reduce` of `sweep`.

    Args:
        kernel: That of the training set with itself, of shape (n, n).
        y: The labels, of shape (n, ...).
        diag_reg: The ridge, as for `fit`.
        diag_reg_absolute_scale: As for `fit`.
        noise: As for `fit`.
    """
    return _factor(kernel, y, diag_reg, diag_reg_absolute_scale, noise).log_likelihood


def leave_one_out_error(
    kernel: Any,
    y: Any,
    *,
    diag_reg: Any = DEFAULT_DIAG_REG,
    diag_reg_absolute_scale: bool = False,
    noise: Any = None,
) -> Any:
    """The mean squared error of predicting each label from all the other examples.

    It takes the arguments of `log_marginal_likelihood`, and is differentiable too.
    """
    factor = _factor(kernel, y, diag_reg, diag_reg_absolute_scale, noise)
    return left_out(factor.lower, factor.weights)


def _factor(kernel: Any, y: Any, diag_reg: Any, absolute: bool, noise: Any) -> Factor:
    if hasattr(kernel, "nngp") or hasattr(kernel, "ntk"):
        raise TypeError('`kernel` must be one array. Ask for it by name, as in get="nngp".')
    training = Training.per_example(y, diag_reg, absolute, noise)
    return training.solver("", training.square(on_one_device(kernel), "`kernel`"), Clock.of(None))


def left_out(lower: Any, weights: Any) -> Any:
    """The error at example i is wᵢ / (K⁻¹)ᵢᵢ. Computed in the precision of `lower`."""
    if isinstance(lower, precision.Double):
        return precision.call(_left_out, lower, weights)
    return _left_out(lower, precision.rounded(weights))


@jax.jit
def _left_out(lower: Any, weights: Any) -> Any:
    inverse = cholesky.half_solve(lower, jnp.eye(len(lower), dtype=lower.dtype))
    return jnp.mean((weights / jnp.sum(inverse**2, 0)[:, None]) ** 2)
