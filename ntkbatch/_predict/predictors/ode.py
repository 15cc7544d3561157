"""Gradient descent on any loss, as an ordinary differential equation in the outputs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from ntkbatch._core.arrays import is_traced
from ntkbatch._core.types import AnyArray, Scalar
from ntkbatch._predict import ridge
from ntkbatch._predict.kernels import padding
from ntkbatch._predict.kernels.kernel_result import field
from ntkbatch._predict.numerics import host, precision
from ntkbatch._predict.numerics.precision import Precise
from ntkbatch._predict.outputs import Outputs
from ntkbatch._predict.predictors import descent, flow, loss_gradient, runge_kutta
from ntkbatch._predict.ridge import Ridge
from ntkbatch._predict.tracing import reports
from ntkbatch._predict.training import Clock, Training
from ntkbatch.typing import Axes

_FEW_ROWS, _MOST_ROWS = 256, 2048
"""Up to the first, further rows cost next to nothing. Beyond the second, none are added."""


@dataclasses.dataclass(frozen=True)
class ODEState:
    """The state of `gradient_descent`, from which it can go on.

    Attributes:
        fx_train: The outputs on the training set.
        fx_test: The outputs on the test set.
        qx_train: With momentum, the velocity of `fx_train`, per √learning_rate steps.
        qx_test: The same for `fx_test`.

    Example:
        >>> loss = lambda f, y: ((f - y) ** 2).sum() / 2
        >>> predict_fn = nb.predict.gradient_descent(loss, np.eye(1), np.ones(1))
        >>> halfway = predict_fn(0.5, nb.predict.ODEState(fx_train=0.0))
        >>> print(predict_fn(0.5, halfway).fx_train.round(3))  # 1 - exp(-1)
        [0.632]
    """

    fx_train: Any = None
    fx_test: Any = None
    qx_train: Any = None
    qx_test: Any = None

    def replace(self, **changes: object) -> Self:
        """Changes some fields.

        Returns:
            A new state.

        Example:
            >>> nb.predict.ODEState(1.0).replace(fx_test=2.0)
            ODEState(fx_train=1.0, fx_test=2.0, qx_train=None, qx_test=None)
        """
        return dataclasses.replace(self, **changes)

    def asdict(self) -> dict[str, AnyArray | Scalar | None]:
        """The fields by name.

        Returns:
            A new dict, of the same arrays.

        Example:
            >>> nb.predict.ODEState(1.0).asdict()
            {'fx_train': 1.0, 'fx_test': None, 'qx_train': None, 'qx_test': None}
        """
        return dict(vars(self))

    def astuple(self) -> tuple[AnyArray | Scalar | None, ...]:
        """The fields in order.

        Returns:
            `(fx_train, fx_test, qx_train, qx_test)`.

        Example:
            >>> nb.predict.ODEState(1.0).astuple()
            (1.0, None, None, None)
        """
        return tuple(vars(self).values())


jax.tree_util.register_pytree_node(
    ODEState, lambda state: (state.astuple(), None), lambda _, fields: ODEState(*fields)
)


def gradient_descent(
    loss: flow.Loss,
    k_train_train: object,
    y_train: object,
    learning_rate: Scalar = 1.0,
    momentum: Scalar | None = None,
    trace_axes: Axes = (-1,),
) -> Callable[..., Any]:
    """The outputs of one wide network during gradient flow on any loss.

    It integrates df/dt = -`learning_rate` K ∂loss/∂f with an adaptive Runge-Kutta method.
    Derivatives, forward and reverse, need a loss that is twice differentiable.

    Args:
        loss: `loss(outputs, y_train)`, a scalar.
        k_train_train: The NTK of the training set.
        y_train: The labels, shaped like the outputs.
        learning_rate: The step size. Time is counted in steps.
        momentum: That of the optimizer, or None for plain gradient descent.
        trace_axes: The axes of the labels that the kernels lack.

    Returns:
        `predict_fn(t=None, fx_train_or_state_0=0.0, fx_test_0=None, k_test_train=None)`, like that
        of `gradient_descent_mse`. Given an `ODEState`, it returns one. For t=None it integrates
        until the outputs stop moving, and warns if they don't.

    Example:
        >>> loss = lambda f, y: ((f - y) ** 2).sum() / 2
        >>> predict_fn = nb.predict.gradient_descent(loss, np.eye(1), np.ones(1))
        >>> print(predict_fn(1.0).round(3))  # 1 - exp(-1)
        [0.632]
    """
    training = Training(y_train, trace_axes, Ridge.checked(0.0, True))
    momentum = None if momentum is None else descent.checked_scalar(momentum, "momentum")
    return GradientFlow(
        loss, training, k_train_train, descent.checked_rate(learning_rate), momentum
    )


class GradientFlow:
    __name__ = "predict_fn"

    def __init__(
        self,
        loss: flow.Loss,
        training: Training,
        kernel: object,
        rate: Scalar,
        momentum: Scalar | None,
    ) -> None:
        self._loss, self._training, self._rate, self._momentum = loss, training, rate, momentum
        self._kernel = training.square(field(kernel, "ntk", "k_train_train"), "k_train_train")
        reports.require_finite(self._kernel, "`k_train_train`", ridge.FINITE_KERNEL)

    def __getstate__(self) -> dict[str, object]:
        """The arguments of `gradient_descent`."""
        given = self._training.arguments()
        return {
            "loss": self._loss,
            "k_train_train": self._training.unflattened(self._kernel),
            "learning_rate": self._rate,
            "momentum": self._momentum,
            **{name: given[name] for name in ("y_train", "trace_axes")},
        }

    def __call__(
        self,
        t: object = None,
        fx_train_or_state_0: object = 0.0,
        fx_test_0: object = None,
        k_test_train: object = None,
    ) -> ODEState | Array | tuple[Array, Array] | None:
        given = fx_train_or_state_0
        if isinstance(given, ODEState) and fx_test_0 is not None:
            raise ValueError("An ODEState holds the test outputs too, so `fx_test_0` must be None.")
        start = given if isinstance(given, ODEState) else ODEState(given, fx_test_0)
        descent.check_request(start.fx_train, start.fx_test, k_test_train)
        kernels, forms = [self._kernel], [self._training.outputs]
        if start.fx_test is not None:
            kernel = field(k_test_train, "ntk", "k_test_train")
            cross, outputs = self._training.cross(kernel, "k_test_train")
            kernels, forms = [*kernels, cross], [*forms, outputs]
        end = self._integrated(t, start, kernels, forms)
        if isinstance(given, ODEState):
            return end
        return descent.requested(None if given is None else end.fx_train, end.fx_test)

    def _integrated(
        self, t: object, given: ODEState, kernels: list[Precise], forms: list[Outputs]
    ) -> ODEState:
        speed, friction, kinds = self._rate, None, ["fx"]
        if self._momentum is not None:
            speed, kinds = self._rate**0.5, ["fx", "qx"]
            friction = (self._momentum - 1) / speed
        clock = Clock.of(np.inf if t is None else t, speed)
        parts = dict(zip(("train", "test"), forms, strict=False))

        def initial(name: str, form: Outputs) -> Array:
            values = descent.initial(0.0 if (x := getattr(given, name)) is None else x, form, name)
            return host.floats(precision.rounded(values))

        start = [[initial(f"{kind}_{part}", parts[part]) for part in parts] for kind in kinds]
        equation = flow.Flow(precision.all_rounded(kernels), self._training.labels, friction)
        states, settled = self._path(equation, clock, start)
        reports.require_finite(
            states,
            "The solution",
            "Check that the loss and its gradient are finite at the outputs. Under a derivative, "
            f"give further times in between if one takes over {runge_kutta.MOST_STEPS:,} steps.",
        )
        reports.report(
            ~settled,
            "The outputs, or their derivatives, were still moving when the search for t=None "
            "stopped; under a loss such as cross-entropy they never stop, and under an "
            "ill-conditioned kernel they take too long. Give a finite `t`, or use "
            "`gradient_descent_mse`.",
        )
        rows = dict(zip(parts, states, strict=True))
        fields = {
            f"{kind}_{part}": host.applied(clock.shaped, form.array(rows[part][:, index]))
            for index, kind in enumerate(kinds)
            for part, form in parts.items()
        }
        return ODEState(**fields)

    def _path(
        self, equation: flow.Flow, clock: Clock, start: list[list[Array]]
    ) -> tuple[list[Array], Array]:
        """The states of each set, from a `start` for each kind of state and each set.

        Further rows are copies that move as their originals do, and move nothing themselves.
        """
        gradient, outputs = loss_gradient.of(self._loss), self._training.outputs
        counts = sizes = [len(kernel) for kernel in equation.kernels]
        if host.serves(equation, start) and all(counts) and self._resized is not None:
            gradient, outputs = self._resized
            sizes = [outputs.side, *map(_capacity, counts[1:])]
            kernels = map(padding.with_rows, equation.kernels, sizes)
            axis = outputs.example_axis
            equation = equation._replace(
                kernels=[padding.with_zeros(kernel, outputs.side, 1) for kernel in kernels],
                y=host.floats(padding.with_rows(equation.y, outputs.shape[axis], axis)),
            )
            start = [list(map(host.floats, map(padding.with_rows, rows, sizes))) for rows in start]
        ends = is_traced(clock.times) or bool(np.isinf(clock.times).any())
        xp = host.namespace(start)
        first = xp.stack([xp.concatenate(rows) for rows in start])
        states, settled = host.near(
            flow.path(gradient, outputs, ends, equation, clock.times, first)
        )
        spans = zip((0, sizes[0]), counts, strict=False)
        return [states[:, :, begin : begin + count] for begin, count in spans], settled

    @functools.cached_property
    def _resized(self) -> tuple[jax.tree_util.Partial, Outputs] | None:
        """The loss's gradient for one of a few numbers of examples, if it allows that."""
        outputs, labels = self._training.outputs, self._training.labels
        if not outputs.rows or outputs.side > _MOST_ROWS:
            return None
        count, *others = outputs.rows
        larger = outputs.with_rows((_capacity(count, outputs.side // count), *others))
        gradient = loss_gradient.resized(self._loss, labels, larger.shape, outputs.example_axis)
        return None if gradient is None else (gradient, larger)


def _capacity(count: int, rows_each: int = 1) -> int:
    rows = count * rows_each
    if rows > _MOST_ROWS:
        return count
    return padding.capacity(count, 2 if rows <= _FEW_ROWS else 16, 16 // rows_each)
