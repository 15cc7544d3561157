"""Gradient descent on the mean squared error, in closed form."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ntkbatch._core import arrays
from ntkbatch._core.types import Scalar
from ntkbatch._predict import ridge, room
from ntkbatch._predict.attempts import Task
from ntkbatch._predict.kernels.kernel_result import field
from ntkbatch._predict.linalg import lapack
from ntkbatch._predict.numerics import precision
from ntkbatch._predict.numerics.precision import Precise
from ntkbatch._predict.outputs import Outputs, kernel_matrix
from ntkbatch._predict.predictors import moments
from ntkbatch._predict.ridge import Ridge
from ntkbatch._predict.tracing import reports
from ntkbatch._predict.training import Decomposition, Training
from ntkbatch.typing import Axes


def gradient_descent_mse(
    k_train_train: object,
    y_train: object,
    learning_rate: Scalar = 1.0,
    diag_reg: Scalar = 0.0,
    diag_reg_absolute_scale: bool = False,
    trace_axes: Axes = (-1,),
) -> Callable[..., Any]:
    """The outputs of one wide network during gradient flow on half the mean squared error.

    Args:
        k_train_train: The NTK of the training set.
        y_train: The labels.
        learning_rate: The step size. Time is counted in steps.
        diag_reg: The ridge that is added to the kernel's diagonal.
        diag_reg_absolute_scale: If false, `diag_reg` is in units of the diagonal's mean.
        trace_axes: The axes of the labels that the kernels lack.

    Returns:
        `predict_fn(t=None, fx_train_0=0.0, fx_test_0=None, k_test_train=None)`. From the outputs
        at time 0 it gives those at the times `t`, whose axes come first; None is infinity. It
        returns the training outputs, the test outputs or both, by which of the two it is given.

    Example:
        >>> predict_fn = nb.predict.gradient_descent_mse(np.eye(1), np.ones(1))
        >>> print(predict_fn([0.0, 1.0, 10.0]).ravel().round(2))  # 1 - exp(-t)
        [0.   0.63 1.  ]
    """
    training = Training(y_train, trace_axes, Ridge.checked(diag_reg, diag_reg_absolute_scale))
    return Descent(training, k_train_train, checked_rate(learning_rate))


class Descent:
    __name__ = "predict_fn"

    def __init__(self, training: Training, kernel: object, learning_rate: Scalar) -> None:
        self._training, self._learning_rate = training, learning_rate
        self._kernel = training.square(field(kernel, "ntk", "k_train_train"), "k_train_train")

    def __getstate__(self) -> dict[str, object]:
        """The arguments of `gradient_descent_mse`."""
        kernel = self._training.unflattened(self._kernel)
        return self._training.arguments() | {
            "k_train_train": kernel,
            "learning_rate": self._learning_rate,
        }

    def __call__(
        self,
        t: object = None,
        fx_train_0: object = 0.0,
        fx_test_0: object = None,
        k_test_train: object = None,
    ) -> Array | tuple[Array, Array] | None:
        check_request(fx_train_0, fx_test_0, k_test_train)
        training = self._training
        clock = training.clock(t, self._learning_rate)
        start = initial(0.0 if fx_train_0 is None else fx_train_0, training.outputs, "fx_train_0")
        if t is None and fx_test_0 is None:
            return training.labels
        cross = None
        if fx_test_0 is not None:
            kernel = field(k_test_train, "ntk", "k_test_train")
            cross, outputs = training.cross(kernel, "k_test_train")
            begin = precision.rounded(initial(fx_test_0, outputs, "fx_test_0"))
        question = Task(_moved, (fx_train_0 is not None and t is not None,))
        train, test = training.answer(question, "ntk", self._kernel, clock, start, cross)
        if fx_train_0 is not None:
            train = training.labels if t is None else clock.shaped(training.outputs.array(train))
        if test is not None:
            test = clock.shaped(outputs.array(begin[None] + test))
        return requested(train, test)


def _moved(
    on_train: bool,
    kernel: Decomposition,
    times: Array,
    y: Precise,
    start: Precise,
    cross: Precise | None,
) -> tuple[Array | None, Array | None]:
    """The training outputs, and how far the test outputs move."""
    return (
        moments.train_mean(kernel, times, y, start) if on_train else None,
        None if cross is None else moments.test_mean(kernel, times, y, cross, start),
    )


def checked_scalar(value: object, name: str, advice: str = "") -> Scalar:
    array = arrays.as_data(value, name)
    if array.size != 1:
        raise ValueError(
            f"`{name}` must be one number, but has shape {array.shape}. {advice}For several "
            "values, use `jax.vmap`."
        )
    return jnp.reshape(array, ()) if arrays.is_traced(array) else float(array.item())


def checked_rate(learning_rate: object) -> Scalar:
    advice = "A test-train kernel goes to the function that is returned, as `k_test_train`. "
    rate = checked_scalar(learning_rate, "learning_rate", advice)
    wanted = "positive and finite"
    reports.require_range(rate, "learning_rate", lambda x: (x > 0) & (x < np.inf), wanted)
    return rate


def check_request(fx_train_0: object, fx_test_0: object, k_test_train: object) -> None:
    if fx_train_0 is None and fx_test_0 is None:
        raise ValueError(
            "`fx_train_0` and `fx_test_0` are both None, so there is nothing to predict. Give the "
            "network's outputs at time 0, or 0.0, for at least one."
        )
    if fx_test_0 is not None and k_test_train is None:
        raise ValueError("Test outputs need `k_test_train`. Pass `kernel_fn(x_test, x_train)`.")


def requested(train: Array | None, test: Array | None) -> Array | tuple[Array, Array] | None:
    return train if test is None else test if train is None else (train, test)


def initial(given: object, outputs: Outputs, name: str) -> Precise:
    """Outputs at time 0, as a matrix."""
    values = precision.as_floats(given, name)
    if values.shape not in ((), outputs.shape):
        sizes = zip(values.shape, outputs.shape, strict=False)
        if len(values.shape) != len(outputs.shape) or any(a not in (1, b) for a, b in sizes):
            raise ValueError(
                f"`{name}` has shape {values.shape}, but must be a scalar or have the outputs' "
                f"shape, {outputs.shape}."
            )
    reports.require_finite(values, f"`{name}`")
    return outputs.matrix(values)


def max_learning_rate(
    ntk_train_train: object,
    y_train_size: int | None = None,
    momentum: Scalar = 0.0,
    eps: float = 1e-12,
) -> Array:
    """The step size beyond which gradient descent on half the mean squared error diverges.

    It is 2 (1 + `momentum`) `y_train_size` / (λ + `eps`), with λ the NTK's largest eigenvalue.

    Args:
        ntk_train_train: The NTK of the training set.
        y_train_size: How many entries the labels have. By default, the side of the kernel.
        momentum: That of the optimizer.
        eps: Keeps the divisor above 0.

    Returns:
        A scalar.

    Example:
        >>> print(nb.predict.max_learning_rate(np.diag([4.0, 1.0])))
        1.0
    """
    given = field(ntk_train_train, "ntk", "ntk_train_train")
    kernel = precision.rounded(precision.as_floats(given, "ntk_train_train"))
    if kernel.shape[::2] != kernel.shape[1::2] or not kernel.ndim or not kernel.size:
        raise ValueError(
            f"`ntk_train_train` must pair a set with itself, but has shape {kernel.shape}."
        )
    reports.require_finite(kernel, "`ntk_train_train`", ridge.FINITE_KERNEL)
    side = math.prod(kernel.shape[::2])
    room.require_room(
        3 * side**2 * kernel.dtype.itemsize,
        "Finding the kernel's eigenvalues",
        "Use a random part of the training set, which gives about the same rate.",
    )
    matrix = kernel_matrix(kernel).astype(jnp.promote_types(kernel.dtype, np.float32))
    size = side if y_train_size is None else y_train_size
    return 2 * (1 + momentum) * size / (lapack.eigh(matrix)[0][-1] + eps)
