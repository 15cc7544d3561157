"""Gradient descent on any loss, as an ordinary differential equation in the outputs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ntkbatch._core.types import Scalar
from ntkbatch._predict import precision, reports, ridge
from ntkbatch._predict.outputs import Outputs
from ntkbatch._predict.predictors import descent
from ntkbatch._predict.ridge import Ridge
from ntkbatch._predict.training import Clock, Training, field
from ntkbatch.typing import Axes

# The end of training is sought over this many doublings of time, from that of the fastest mode.
_DOUBLINGS = 20


@dataclasses.dataclass(frozen=True)
class ODEState:
    """The state of `gradient_descent`, from which it can go on.

    Attributes:
        fx_train: The outputs on the training set.
        fx_test: The outputs on the test set.
        qx_train: With momentum, the velocity of `fx_train`, per √learning_rate steps.
        qx_test: The same for `fx_test`.
    """

    fx_train: Any = None
    fx_test: Any = None
    qx_train: Any = None
    qx_test: Any = None

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def asdict(self) -> dict[str, Any]:
        return dict(vars(self))

    def astuple(self) -> tuple[Any, ...]:
        return tuple(vars(self).values())


jax.tree_util.register_pytree_node(
    ODEState, lambda state: (state.astuple(), None), lambda _, fields: ODEState(*fields)
)


def gradient_descent(
    loss: Callable[[Any, Any], Any],
    k_train_train: object,
    y_train: object,
    learning_rate: Scalar = 1.0,
    momentum: float | None = None,
    trace_axes: Axes = (-1,),
) -> Callable[..., Any]:
    """The outputs of one wide network during gradient flow on any loss.

    It integrates df/dt = -`learning_rate` K ∂loss/∂f with an adaptive Runge-Kutta method. It has
    reverse derivatives (`grad`), and no forward ones.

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
    """
    training = Training(y_train, trace_axes, Ridge.checked(0.0, True))
    return GradientFlow(
        loss, training, k_train_train, descent.checked_rate(learning_rate), momentum
    )


class GradientFlow:
    __name__ = "predict_fn"

    def __init__(
        self, loss: Any, training: Training, kernel: Any, rate: Any, momentum: Any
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
    ) -> Any:
        given = fx_train_or_state_0
        if isinstance(given, ODEState) and fx_test_0 is not None:
            raise ValueError("An ODEState holds the test outputs too, so `fx_test_0` must be None.")
        state = given if isinstance(given, ODEState) else ODEState(given, fx_test_0)
        descent.check_request(state.fx_train, state.fx_test, k_test_train)
        kernels, forms = [self._kernel], [self._training.outputs]
        if state.fx_test is not None:
            kernel = field(k_test_train, "ntk", "k_test_train")
            cross, outputs = self._training.cross(kernel, "k_test_train")
            kernels, forms = [*kernels, cross], [*forms, outputs]
        final = self._integrated(t, state, precision.all_rounded(kernels), forms)
        if isinstance(given, ODEState):
            return final
        return descent.requested(None if given is None else final.fx_train, final.fx_test)

    def _integrated(
        self, t: object, state: ODEState, kernels: Any, forms: list[Outputs]
    ) -> ODEState:
        plain = self._momentum is None
        speed = self._rate if plain else self._rate**0.5
        friction = None if plain else (self._momentum - 1) / speed
        clock = Clock.of(np.inf if t is None else t, speed)
        names = [
            (f"{kind}_{part}", form)
            for kind in ("fx", "qx")[: 2 - plain]
            for part, form in zip(("train", "test"), forms, strict=False)
        ]
        start = [
            descent.initial(0.0 if (x := getattr(state, name)) is None else x, form, name)
            for name, form in names
        ]
        start = [x.astype(float) for x in precision.all_rounded(start)]
        data = kernels, self._training.labels, friction
        ends = reports.is_traced(clock.times) or bool(np.isinf(clock.times).any())
        loss = jax.tree_util.Partial(self._loss)
        path, settled = _path(loss, forms[0], ends, clock.times, start, data)
        reports.require_finite(
            path, "The solution", "Check that the loss and its gradient are finite at the outputs."
        )
        reports.report(
            ~settled,
            "The outputs were still moving when the search for t=None stopped; under a loss such "
            "as cross-entropy they never stop, and under an ill-conditioned kernel they take too "
            "long. Give a finite `t`, or use `gradient_descent_mse`.",
        )
        rows = zip(names, path, strict=True)
        return ODEState(**{name: clock.shaped(form.array(x)) for (name, form), x in rows})


@functools.partial(jax.jit, static_argnums=(1, 2))
def _path(loss: Any, outputs: Outputs, ends: bool, times: Any, start: Any, data: Any) -> Any:
    """The state at each time, and whether that at infinity, if any is asked for, was found."""
    from jax.experimental.ode import odeint

    def slope_at(state: list[Any], y: Any) -> Any:
        return outputs.matrix(jax.grad(loss)(outputs.array(state[0]), y))

    def velocity(state: list[Any], _: Any, data: Any) -> list[Any]:
        kernels, y, friction = data
        slope = slope_at(state, y)
        forces = [-jnp.matmul(kernel, slope, precision="highest") for kernel in kernels]
        if friction is None:
            return forces
        speeds = state[len(kernels) :]
        return speeds + [force + friction * q for force, q in zip(forces, speeds, strict=True)]

    tolerance = 1e-9 if start[0].dtype == np.float64 else 1e-6
    size = lax.stop_gradient(jnp.maximum(jnp.abs(data[1]).max(), jnp.abs(start[0]).max()))
    unit = jnp.where(size > 0, size, 1)

    def advanced(state: list[Any], times: Any) -> list[Any]:
        # In units of the labels, so that the absolute tolerance suits them.
        def scaled(state: list[Any], time: Any, data: Any, unit: Any) -> list[Any]:
            return [v / unit for v in velocity([x * unit for x in state], time, data)]

        stops = jnp.concatenate([jnp.zeros(1, times.dtype), jnp.maximum(times, 1e-20)])
        state = [x / unit for x in state]
        path = odeint(scaled, state, stops, data, unit, rtol=tolerance, atol=tolerance)
        return [x[1:] * unit for x in path]

    endless = jnp.isinf(times)
    finite = jnp.where(endless, 0, times)
    order = jnp.argsort(finite)
    path = [x[jnp.argsort(order)] for x in advanced(start, finite[order])]
    if not ends:
        return path, jnp.asarray(True)
    rate = _fastest_rate(
        lambda s: velocity(s, 0, lax.stop_gradient(data)), lax.stop_gradient(start)
    )

    def is_flat(state: list[Any]) -> Any:
        now, first = (jnp.abs(slope_at(each, data[1])).max() for each in (state, start))
        return now <= 1000 * tolerance * first

    end, settled = _settle(advanced, is_flat, start, rate, 100 * tolerance * unit, ~endless.any())
    pairs = zip(end, path, strict=True)
    return [jnp.where(endless[:, None, None], last[None], x) for last, x in pairs], settled


def _fastest_rate(velocity: Callable[[Any], Any], state: list[Any]) -> Any:
    """Roughly the largest eigenvalue of the equation's Jacobian, by power iteration."""
    linear = jax.linearize(velocity, state)[1]

    def step(_: Any, carry: Any) -> Any:
        v = linear(linear(carry[0]))  # Twice, since with momentum it alternates.
        norm = jnp.sqrt(sum(jnp.sum(x**2) for x in v))
        return [x / jnp.where(norm > 0, norm, 1) for x in v], jnp.sqrt(norm)

    rng = np.random.default_rng(0)
    first = [rng.standard_normal(x.shape).astype(x.dtype) for x in state]
    rate = lax.stop_gradient(lax.fori_loop(0, 5, step, (first, jnp.zeros((), float)))[1])
    return jnp.where(rate > 0, rate, 1)


def _settle(
    advanced: Any, is_flat: Any, start: list[Any], rate: Any, still: Any, done: Any
) -> tuple[Any, Any]:
    """Doubles the time. It has settled if the last doubling moved the state by less than `still`.

    A slow mode hardly moves at first, so it stops early only where the loss is flat too.
    """

    def stage(carry: Any, duration: Any) -> Any:
        def go_on() -> Any:
            state = [x[0] for x in advanced(carry[0], duration[None])]
            moved = jnp.stack(
                [jnp.abs(a - b).max(initial=0) for a, b in zip(state, carry[0], strict=True)]
            )
            settled = moved.max() < still
            return state, settled, settled & is_flat(state)

        return lax.cond(carry[2], lambda: carry, go_on), None

    return lax.scan(stage, (start, done, done), 2.0 ** jnp.arange(4, _DOUBLINGS) / rate)[0][:2]
