"""How well a kernel suits the labels, without a validation set (Rasmussen and Williams 2006)."""

from collections.abc import Callable

from jax import Array

from ntkbatch._core.types import Scalar
from ntkbatch._predict.attempts import Task
from ntkbatch._predict.linalg import factor
from ntkbatch._predict.linalg.factor import Factor
from ntkbatch._predict.ridge import DEFAULT_DIAG_REG
from ntkbatch._predict.training import Clock, Training


def log_marginal_likelihood(
    kernel: object,
    y: object,
    *,
    diag_reg: Scalar = DEFAULT_DIAG_REG,
    diag_reg_absolute_scale: bool = False,
    noise: object = None,
) -> Array:
    """log N(y | 0, K + ridge), summed over the outputs. Higher is better.

    It is differentiable, and suits the `reduce` of `sweep`.

    Args:
        kernel: That of the training set with itself, of shape (n, n).
        y: The labels, of shape (n, ...).
        diag_reg: The ridge, as for `fit`.
        diag_reg_absolute_scale: As for `fit`.
        noise: As for `fit`.

    Returns:
        A scalar.

    Example:
        >>> score = nb.predict.log_marginal_likelihood(np.eye(2), [1.0, -1.0], diag_reg=0)
        >>> print(f"{score:.3f}")  # -1 - log(2π)
        -2.838
    """
    return _score(_likelihood, kernel, y, diag_reg, diag_reg_absolute_scale, noise)


def leave_one_out_error(
    kernel: object,
    y: object,
    *,
    diag_reg: Scalar = DEFAULT_DIAG_REG,
    diag_reg_absolute_scale: bool = False,
    noise: object = None,
) -> Array:
    """The mean squared error of predicting each label from all the other examples.

    It takes the arguments of `log_marginal_likelihood`, and is differentiable too.

    Returns:
        A scalar: the mean over all entries of the labels.

    Example:
        >>> kernel = np.array([[1.0, 0.5], [0.5, 1.0]])  # Each label predicts half of itself.
        >>> print(f"{nb.predict.leave_one_out_error(kernel, [2.0, 2.0], diag_reg=0):.3f}")
        1.000
    """
    return _score(_left_out, kernel, y, diag_reg, diag_reg_absolute_scale, noise)


def _likelihood(factors: Factor, *_: object) -> Array:
    return factors.log_likelihood


def _left_out(factors: Factor, *_: object) -> Array:
    return factor.leave_one_out_error(factors.lower, factors.weights)


def _score(
    score: Callable[..., Array],
    kernel: object,
    y: object,
    diag_reg: Scalar,
    absolute: bool,
    noise: object,
) -> Array:
    if hasattr(kernel, "nngp") or hasattr(kernel, "ntk"):
        raise TypeError('`kernel` must be one array. Ask for it by name, as in get="nngp".')
    training = Training.per_example(y, diag_reg, absolute, noise)
    return training.answer(Task(score), "", training.square(kernel, "kernel"), Clock.of(None))
