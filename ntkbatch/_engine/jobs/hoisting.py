"""A user's function traced ahead of time, with the tracers that it closes over made operands.

Under a transform the tile is chosen only once every enclosing `vmap` and `grad` is known. By then
the tracers in a closure are dead, and its other variables may have changed. So the function is
traced now, at several sizes, and is never called again.
"""

from collections.abc import Callable, Sequence
from typing import cast

import jax

from ntkbatch._core import compat
from ntkbatch._core.types import AnyArray
from ntkbatch._engine.jobs import meshless
from ntkbatch._engine.jobs.job import BlockSpec
from ntkbatch._engine.jobs.transfer import describe


class Traced:
    """A jaxpr whose leading inputs are some of the captured tracers. It holds none of them."""

    def __init__(
        self, function: Callable[..., object], specs: Sequence[BlockSpec], captured: list[jax.Array]
    ) -> None:
        """Traces `function` on arrays like `specs`, and appends new tracers to `captured`."""
        with compat.no_abstract_mesh():
            closed = jax.make_jaxpr(function)(*(spec.aval() for spec in specs))
        positions = [i for i, c in enumerate(closed.consts) if isinstance(c, jax.core.Tracer)]
        tracers = [closed.consts[i] for i in positions]
        captured += [t for t in tracers if not any(t is known for known in captured)]
        self._uses = [next(i for i, c in enumerate(captured) if c is t) for t in tracers]

        def reopened(values: list[jax.Array], *blocks: jax.Array) -> Sequence[AnyArray]:
            consts = list(closed.consts)
            for position, value in zip(positions, values, strict=True):
                consts[position] = value
            return meshless.evaluate(closed.jaxpr, consts, *blocks)

        self._jaxpr = closed
        if tracers or meshless.has_mesh(closed.jaxpr):
            avals = [describe(tracer).aval() for tracer in tracers]
            with compat.no_abstract_mesh():
                self._jaxpr = jax.make_jaxpr(reopened)(avals, *closed.in_avals)

    def __call__(self, captured: Sequence[AnyArray], *blocks: AnyArray) -> list[jax.Array]:
        used = [captured[index] for index in self._uses]
        # jax 0.6 cannot leave an ambient mesh while it traces, so there the jaxpr still has one.
        results = meshless.evaluate(self._jaxpr.jaxpr, self._jaxpr.consts, *used, *blocks)
        return cast(list[jax.Array], results)
