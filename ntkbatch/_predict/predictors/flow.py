"""The equation of gradient flow in a network's outputs, and its solution at given times."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Jaxpr

from ntkbatch._core import compat
from ntkbatch._core.selection import pick, substitute
from ntkbatch._core.types import Scalar, Shape, TreeDef
from ntkbatch._predict.outputs import Outputs
from ntkbatch._predict.predictors.runge_kutta import DECAY_LIMIT, TURN_LIMIT, Integrator, Point

# The end of training is sought over these multiples of the time scale of the fastest mode.
_SEARCH = 2.0 ** np.arange(4, 20)
_POWER_ITERATIONS = 10

Loss: TypeAlias = Callable[[Array, Array], Array]


class Flow(NamedTuple):
    """df/dt = -K ∂loss/∂f, or with momentum d²f/dt² = -K ∂loss/∂f + friction df/dt.

    A state stacks f and, with momentum, df/dt. Each has the training rows, then the test rows.
    """

    kernels: Sequence[Array]
    """That of the training set, and that of the test set with it if there is one."""
    y: Array
    friction: Scalar | None
    constants: Sequence[Array] = ()
    """What the loss closes over."""

    def slope(self, gradient: Jaxpr, f: Array) -> Array:
        """∂loss/∂f on the training rows."""
        rows = f[: len(self.kernels[0])]
        return jax.core.eval_jaxpr(gradient, self.constants, rows, self.y)[0]

    def velocity(self, gradient: Jaxpr, state: Array) -> Array:
        slope = self.slope(gradient, state[0])
        force = -jnp.concatenate([jnp.matmul(k, slope, precision="highest") for k in self.kernels])
        if self.friction is None:
            return force[None]
        return jnp.stack([state[1], force + self.friction * state[1]])

    def stiffness(self, gradient: Jaxpr, state: Array, mode: Array) -> tuple[Array, Array]:
        """The largest eigenvalue of K times the loss's Hessian, by one power iteration."""
        curved = jax.jvp(lambda f: self.slope(gradient, f), (state[0, : len(mode)],), (mode,))[1]
        image = jnp.matmul(self.kernels[0], curved, precision="highest")
        size = jnp.abs(image).max()
        image = jnp.where(size > 0, image / size, mode)
        return size * jnp.linalg.norm(image) / jnp.linalg.norm(mode), image

    def longest_step(self, stiffness: Array) -> Array:
        if self.friction is None:
            return DECAY_LIMIT / stiffness
        return jnp.minimum(TURN_LIMIT / jnp.sqrt(stiffness), DECAY_LIMIT / jnp.abs(self.friction))

    def fastest_rate(self, stiffness: Array) -> Array:
        if self.friction is not None:
            stiffness = jnp.maximum(jnp.sqrt(stiffness), jnp.abs(self.friction))
        return jnp.where(stiffness > 0, stiffness, 1)


@functools.partial(jax.jit, static_argnums=(1, 2))
def path(
    of_loss: Loss, outputs: Outputs, ends: bool, flow: Flow, times: Array, start: Array
) -> tuple[Array, Array]:
    """The state at each time, and whether that at infinity was found. With `ends` one may be so.

    `of_loss` is the loss's gradient.
    """

    def slope(f: Array, y: Array) -> Array:
        return outputs.matrix(of_loss(outputs.array(f), y))

    gradient = jax.make_jaxpr(slope)(start[0, : outputs.side], flow.y)
    if compat.is_per_device():  # A jaxpr is typed by which of its values differ between devices.
        flow, times, start = compat.vary_together((flow, times, start), gradient.consts)
        gradient = jax.make_jaxpr(slope)(start[0, : outputs.side], flow.y)
    return _path(gradient.jaxpr, ends, flow._replace(constants=gradient.consts), times, start)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _path(
    gradient: Jaxpr, ends: bool, flow: Flow, times: Array, start: Array
) -> tuple[Array, Array]:
    return _integrated(gradient, ends, False, flow, times, start)


@functools.partial(_path.defjvp, symbolic_zeros=True)
def _path_jvp(
    gradient: Jaxpr, ends: bool, primals: tuple[object, ...], tangents: tuple[object, ...]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    structure: TreeDef = jax.tree.structure(primals)
    values, changes = jax.tree.leaves(primals), jax.tree.leaves(tangents)
    moving = [not isinstance(change, SymbolicZero) for change in changes]

    def of_moving(*moved: Array) -> tuple[Array, Array]:
        arguments = structure.unflatten(substitute(moving, moved, values))
        return _integrated(gradient, ends, True, *arguments)

    return jax.jvp(of_moving, pick(moving, values), pick(moving, changes))


def _integrated(
    gradient: Jaxpr, ends: bool, differentiable: bool, flow: Flow, times: Array, start: Array
) -> tuple[Array, Array]:
    """A derivative depends on modes that the path itself may never excite, or has left behind.

    So if `differentiable`, steps are kept stable for all modes, and a random perturbation goes
    along: it too must be accurate, and must settle.
    """
    fixed, first = lax.stop_gradient((flow, start))
    tolerance = 1e-9 if start.dtype == np.float64 else 1e-6
    size = jnp.maximum(jnp.abs(fixed.y).max(), jnp.abs(first[0, : len(flow.kernels[0])]).max())
    unit = jnp.where(size > 0, size, 1).astype(start.dtype)

    def velocity(x: Array) -> Array:
        if not differentiable:
            return flow.velocity(gradient, x[0])[None]
        state, perturbation = lax.stop_gradient(x)
        linear = jax.jvp(lambda s: fixed.velocity(gradient, s), (state,), (perturbation,))[1]
        return jnp.stack([flow.velocity(gradient, x[0]), linear])

    def limit(x: Array, mode: Array) -> tuple[Array, Array]:
        stiffness, mode = fixed.stiffness(gradient, *lax.stop_gradient((x[0], mode)))
        return fixed.longest_step(stiffness), mode

    def is_flat(x: Array) -> Array:
        now, then = (jnp.abs(fixed.slope(gradient, state[0])).max() for state in (x[0], first))
        return now <= 1000 * tolerance * then

    def leg(
        carry: tuple[Point, Array, Array], plan: tuple[Array, Array]
    ) -> tuple[tuple[Point, Array, Array], Array]:
        """A slow mode hardly moves at first, so a search ends early only where the loss is flat."""
        (before, settled, finished), (duration, searches) = carry, plan
        point = integrator.advanced(before, duration, searches & finished)
        x, counts = lax.stop_gradient(point.x.total), searches & ~finished
        still = jnp.abs(x - lax.stop_gradient(before.x.total)).max() < 100 * tolerance * unit
        settled = jnp.where(counts, still, settled)
        return (point, settled, finished | (counts & still & is_flat(x))), point.x.total[0]

    endless = jnp.isinf(times)
    finite = jnp.where(endless, 0, times)
    order = jnp.argsort(finite)
    durations = jnp.diff(finite[order], prepend=0)
    mode = _random((len(flow.kernels[0]), start.shape[-1]), start.dtype)
    if ends or differentiable:
        iterate = functools.partial(fixed.stiffness, gradient, first)
        guess = compat.vary_together((unit, mode), (flow, start))
        stiffness, mode = lax.fori_loop(0, _POWER_ITERATIONS, lambda _, g: iterate(g[1]), guess)
    if ends:
        search = jnp.asarray(_SEARCH, start.dtype) / fixed.fastest_rate(stiffness)
        durations = jnp.concatenate([durations, search])
    integrator = Integrator(velocity, tolerance, unit, limit if differentiable else None)
    x = jnp.stack([start, unit * _random(start.shape, start.dtype)][: 1 + differentiable])
    over = ~endless.any()
    carry = compat.vary_together((integrator.start(x, mode), over, over), (flow, times))
    searches = jnp.arange(len(durations)) >= len(times)
    (_, settled, _), states = lax.scan(leg, carry, (durations, searches))
    return states[jnp.where(endless, len(durations) - 1, jnp.argsort(order))], settled


def _random(shape: Shape, dtype: np.dtype) -> Array:
    return jnp.asarray(np.random.default_rng(0).standard_normal(shape), dtype)
