"""A loss's gradient for more examples than there are, so that one program serves many sizes.

A loss may use the number of examples, as a mean does. So it is traced at both sizes, and the
operations of the larger are given the constants of the true one. That is exact if the two differ
in nothing else, and each example's gradient depends on that example alone.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive
from jax.tree_util import Partial

from ntkbatch._core.types import Shape
from ntkbatch._jaxpr import comparison, equations, independence, links

_KNOWN = links.ELEMENTWISE | links.REDUCTIONS | links.REARRANGING - {"slice"} | {"dot_general"}
_SIZES = ("shape", "new_sizes")
"""The parameters of those primitives that hold the number of examples."""


class _Step(NamedTuple):
    primitive: Primitive
    params: tuple[tuple[str, Any], ...]
    operands: tuple[int, ...]
    """Places among the outputs, the labels and the results so far. Constants count from the end."""
    summed: Shape
    """The lengths of the axes along which it combines entries."""

    def without_sizes(self) -> Hashable:
        return self._replace(params=tuple(item for item in self.params if item[0] not in _SIZES))


@dataclasses.dataclass(frozen=True)
class _Steps:
    """A jaxpr with no constants and no calls. Unlike a jaxpr, it equals any other that is alike."""

    steps: tuple[_Step, ...]
    result: int

    def __call__(self, constants: Sequence[Array], f: Array, y: Array) -> Array:
        values = [f, y]

        def read(place: int) -> Array:
            return constants[~place] if place < 0 else values[place]

        for primitive, params, operands, _ in self.steps:
            values.append(primitive.bind(*map(read, operands), **dict(params)))
        return read(self.result)


def of(loss: Callable[[Array, Array], Array]) -> Partial:
    """`gradient(f, y)`, for any loss, at the true size."""
    return Partial(_gradient, Partial(loss))


def _gradient(loss: Callable[[Array, Array], Array], f: Array, y: Array) -> Array:
    return jax.grad(loss)(f, y)


def resized(
    loss: Callable[[Array, Array], Array], y: Array, shape: Shape, axis: int
) -> Partial | None:
    """The same for labels of a `shape` that is longer than `y` on `axis`, or None."""
    try:
        (small, constants), (large, others) = (_traced(loss, y, s, axis) for s in (y.shape, shape))
        outlines = [[step.without_sizes() for step in each.steps] for each in (small, large)]
        hash(large)
    except Exception:  # The loss suits one size only. Any fault of its own is raised at that size.
        return None
    is_alike = outlines[0] == outlines[1] and small.result == large.result
    is_alike = is_alike and list(map(np.shape, constants)) == list(map(np.shape, others))
    return Partial(large, constants) if is_alike else None


def _traced(
    loss: Callable[[Array, Array], Array], y: Array, shape: Shape, axis: int
) -> tuple[_Steps, list[np.ndarray]]:
    """Raises `Unproven` unless each example's gradient is its own."""
    types = (jax.dtypes.canonicalize_dtype(float), y.dtype)
    closed = jax.make_jaxpr(jax.grad(loss))(*(jax.ShapeDtypeStruct(shape, t) for t in types))
    jaxpr, given = comparison.live(closed), independence.Fact.following((axis,))
    facts = independence.Reader((shape[axis],)).follow(jaxpr, [given, given])
    independence.require(facts)
    if not facts[0].follows_only((axis,)):
        raise independence.Unproven
    steps: list[_Step] = []
    constants: list[np.ndarray] = []

    def constant(value: object, like: Any) -> int:
        constants.append(np.asarray(value, like.aval.dtype))
        return ~(len(constants) - 1)

    def literal(atom: Literal) -> int:
        return constant(atom.val, atom)

    def inline(jaxpr: Jaxpr, consts: Sequence[object], operands: Sequence[int]) -> list[int]:
        places = list(map(constant, consts, jaxpr.constvars))
        return equations.interpret(jaxpr, places, operands, record, literal)

    def record(eqn: JaxprEqn, operands: list[int]) -> list[int]:
        name = eqn.primitive.name
        if name in equations.CALLS | equations.CUSTOM_CALLS:
            return inline(*equations.inner_jaxpr(eqn.params), operands)
        if name not in _KNOWN:
            raise independence.Unproven
        axes = links.mixed_axes(name, eqn.params) if name in links.MIXING else ()
        summed = tuple(equations.shapes_of(eqn.invars)[0][a] for a in axes)
        steps.append(_Step(eqn.primitive, tuple(eqn.params.items()), tuple(operands), summed))
        return [len(steps) + 1]

    (result,) = inline(jaxpr, closed.consts, (0, 1))
    return _Steps(tuple(steps), result), constants
