"""A network's derivative in its parameters, as a flat list of linear operations."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive

from ntkbatch._core import compat
from ntkbatch._core.types import Shape
from ntkbatch._empirical.structured import strides
from ntkbatch._jaxpr import equations, links


@dataclasses.dataclass(frozen=True, eq=False)
class Slot:
    """An array that is linear in the parameters' tangents."""

    aval: Any
    is_parameter: bool = False
    """Whether it is one parameter's tangent, at most rearranged and scaled."""

    @property
    def shape(self) -> Shape:
        return self.aval.shape


Value = Slot | Array


class Step(NamedTuple):
    primitive: Primitive
    params: equations.Params
    operands: list[Value]
    """Slots, and values from the forward pass."""
    results: list[Slot]

    @property
    def name(self) -> str:
        return self.primitive.name

    @property
    def slots(self) -> list[Slot]:
        return [operand for operand in self.operands if isinstance(operand, Slot)]

    @property
    def shapes(self) -> list[Shape]:
        return [getattr(operand, "shape", ()) for operand in self.operands]

    @property
    def is_scaling(self) -> bool:
        return self.name in ("mul", "div") and not any(
            shape
            for x, shape in zip(self.operands, self.shapes, strict=True)
            if x is not self.slots[0]
        )

    @property
    def is_broadcast(self) -> bool:
        """Whether it adds or stretches axes. JAX's primitive can also change their order."""
        placed = list(self.params.get("broadcast_dimensions", ()))
        return self.name == "broadcast_in_dim" and placed == sorted(placed)

    @property
    def is_reshape(self) -> bool:
        if self.is_broadcast:
            return self.results[0].aval.size == self.slots[0].aval.size
        return self.name == "squeeze" or (self.name == "reshape" and not self.params["dimensions"])

    @property
    def is_view(self) -> bool:
        """Whether it only rearranges or scales its operand."""
        plain = "convert_element_type", "copy", "name", "sharding_constraint", "transpose"
        return self.name in plain or self.is_reshape or self.is_scaling

    def transposed(self, cotangents: Sequence[Array]) -> Sequence[Array]:
        """The cotangents of `slots`, from those of `results`."""

        def apply(*tangents: Array) -> list[Array]:
            given = iter(tangents)
            values = [next(given) if isinstance(x, Slot) else x for x in self.operands]
            convolves = self.name == "conv_general_dilated" and isinstance(self.operands[0], Slot)
            if convolves and strides.is_plain_and_strided(self.params):
                return [strides.convolve(values[0], values[1], self.params, self.results[0].shape)]
            return compat.bind(self.primitive, values, self.params)

        return jax.linear_transpose(apply, *(slot.aval for slot in self.slots))(list(cotangents))


def _recomputes(jaxpr: Jaxpr) -> bool:
    calls = (eqn for eqn in jaxpr.eqns if eqn.primitive.name in equations.CALLS)
    return any(
        "prevent_cse" in eqn.params or _recomputes(equations.inner_jaxpr(eqn.params)[0])
        for eqn in calls
    )


class Tape:
    """The linearization of a function from a list of arrays to one array."""

    def __init__(self, function: Callable[[list[Array]], Array], weights: list[Array]) -> None:
        closed = jax.make_jaxpr(jax.linearize(function, weights)[1])(weights)
        self.steps: list[Step] = []
        if _recomputes(closed.jaxpr):
            # Under `checkpoint` a loop computes values and tangents together. So drop that first.
            forward = jax.make_jaxpr(function)(weights)
            run = functools.partial(self._record, forward.jaxpr, forward.consts)
            closed = jax.make_jaxpr(jax.linearize(run, weights)[1])(weights)
        self.inputs = [Slot(aval, True) for aval in closed.in_avals]
        (self.output,) = self._record(closed.jaxpr, closed.consts, self.inputs)

    def _record(
        self, jaxpr: Jaxpr, consts: Sequence[Value], operands: Sequence[Value]
    ) -> list[Value]:
        return equations.interpret(jaxpr, consts, operands, self._apply)

    def _apply(self, eqn: JaxprEqn, values: list[Value]) -> Sequence[Value]:
        if eqn.primitive.name in equations.CALLS:
            return self._record(*equations.inner_jaxpr(eqn.params), values)
        if not any(isinstance(value, Slot) for value in values):
            return compat.bind(eqn.primitive, values, eqn.params)
        if eqn.primitive.name in links.ELEMENTWISE:
            values = [self._broadcast(x, equations.shapes_of(eqn.outvars)[0]) for x in values]
        step = Step(eqn.primitive, eqn.params, values, [Slot(var.aval) for var in eqn.outvars])
        if step.is_view and step.slots[0].is_parameter:
            step = step._replace(results=[Slot(eqn.outvars[0].aval, True)])
        self.steps.append(step)
        return step.results

    def _broadcast(self, value: Value, shape: Shape) -> Value:
        """Makes an implicit broadcast a step of its own, so that one rule serves them all."""
        if not isinstance(value, Slot) or value.shape == shape:
            return value
        kept = tuple(range(len(value.shape)))
        closed = jax.make_jaxpr(lambda x: lax.broadcast_in_dim(x, shape, kept))(value.aval)
        return self._record(closed.jaxpr, closed.consts, [value])[0]
