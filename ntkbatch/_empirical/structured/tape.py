"""A network's derivative in its parameters, as a flat list of linear operations."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import Literal

from ntkbatch._core import compat
from ntkbatch._empirical.structured import strides
from ntkbatch._jaxpr import links


@dataclasses.dataclass(frozen=True, eq=False)
class Slot:
    """An array that is linear in the parameters' tangents."""

    aval: Any
    is_parameter: bool = False
    """Whether it is one parameter's tangent, at most rearranged and scaled."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape


class Step(NamedTuple):
    primitive: Any
    params: dict[str, Any]
    operands: list[Any]
    """Slots, and values from the forward pass."""
    results: list[Slot]

    @property
    def name(self) -> str:
        return self.primitive.name

    @property
    def slots(self) -> list[Slot]:
        return [operand for operand in self.operands if isinstance(operand, Slot)]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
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

    def transposed(self, cotangents: Sequence[Any]) -> Sequence[Any]:
        """The cotangents of `slots`, from those of `results`."""

        def apply(*tangents: Any) -> list[Any]:
            given = iter(tangents)
            values = [next(given) if isinstance(x, Slot) else x for x in self.operands]
            convolves = self.name == "conv_general_dilated" and isinstance(self.operands[0], Slot)
            if convolves and strides.is_plain_and_strided(self.params):
                return [strides.convolve(values[0], values[1], self.params, self.results[0])]
            return compat.bind(self.primitive, values, self.params)

        return jax.linear_transpose(apply, *(slot.aval for slot in self.slots))(list(cotangents))


def _recomputes(jaxpr: Any) -> bool:
    calls = (eqn for eqn in jaxpr.eqns if eqn.primitive.name in links.CALLS)
    return any(
        "prevent_cse" in eqn.params or _recomputes(links.inner_jaxpr(eqn.params)[0])
        for eqn in calls
    )


class Tape:
    """The linearization of a function from a list of arrays to one array."""

    def __init__(self, function: Callable[[list[Any]], Any], weights: list[Any]) -> None:
        closed = jax.make_jaxpr(jax.linearize(function, weights)[1])(weights)
        self.steps: list[Step] = []
        if _recomputes(closed.jaxpr):
            # Under `checkpoint` a loop computes values and tangents together. So drop that first.
            forward = jax.make_jaxpr(function)(weights)
            run = functools.partial(self._record, forward.jaxpr, forward.consts)
            closed = jax.make_jaxpr(jax.linearize(run, weights)[1])(weights)
        self.inputs = [Slot(aval, True) for aval in closed.in_avals]
        (self.output,) = self._record(closed.jaxpr, closed.consts, self.inputs)

    def _record(self, jaxpr: Any, consts: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
        known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *operands), strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [atom.val if isinstance(atom, Literal) else known[atom] for atom in atoms]

        for eqn in jaxpr.eqns:
            values = read(eqn.invars)
            if eqn.primitive.name in links.CALLS:
                results = self._record(*links.inner_jaxpr(eqn.params), values)
            elif not any(isinstance(value, Slot) for value in values):
                results = compat.bind(eqn.primitive, values, eqn.params)
            else:
                avals = [var.aval for var in eqn.outvars]
                if eqn.primitive.name in links.ELEMENTWISE:
                    values = [self._broadcast(value, avals[0].shape) for value in values]
                results = self._append(eqn.primitive, eqn.params, values, avals)
            known.update(zip(eqn.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def _append(
        self, primitive: Any, params: dict[str, Any], operands: list[Any], avals: list[Any]
    ) -> list[Slot]:
        step = Step(primitive, params, operands, [Slot(aval) for aval in avals])
        if step.is_view and step.slots[0].is_parameter:
            step = step._replace(results=[Slot(avals[0], True)])
        self.steps.append(step)
        return step.results

    def _broadcast(self, value: Any, shape: tuple[int, ...]) -> Any:
        """Makes an implicit broadcast a step of its own, so that one rule serves them all."""
        if not isinstance(value, Slot) or value.shape == shape:
            return value
        kept = tuple(range(len(value.shape)))
        closed = jax.make_jaxpr(lambda x: lax.broadcast_in_dim(x, shape, kept))(value.aval)
        return self._record(closed.jaxpr, closed.consts, [value])[0]
