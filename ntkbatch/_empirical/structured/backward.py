"""Structured derivatives: a backward pass that keeps each Jacobian in its most compact form.

While operations keep examples apart, one cotangent serves all examples at once (`Local`). Where an
example meets weights, the derivative is left as factors (`Outer`). Any operation without a rule
takes the full form (`Dense`), so the result is the true Jacobian for every network, whatever it
shares or couples. See Novak, Sohl-Dickstein and Schoenholz (2022), "Fast Finite Width Neural
Tangent Kernel".
"""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ntkbatch._empirical.structured import terms, weight_factors
from ntkbatch._empirical.structured.tape import Slot, Step, Tape
from ntkbatch._empirical.structured.terms import Dense, Local, Outer, Term
from ntkbatch._jaxpr import links


class Spreads(Exception):
    """An operation without a rule would need a cotangent of the whole batch for each example."""


def jacobian(tape: Tape, seed: Local, count: int, may_spread: bool) -> list[Dense | Outer | None]:
    """A term for each parameter, or None for one on which the output does not depend."""
    pending: dict[Slot, list[Term]] = collections.defaultdict(list)
    if isinstance(tape.output, Slot):
        pending[tape.output].append(seed)

    def take(slot: Slot) -> Term | None:
        return terms.total(pending.pop(slot), count) if slot in pending else None

    for step in reversed(tape.steps):
        given = list(map(take, step.results))
        if all(term is None for term in given):
            continue
        operands = _compact(step, given, count)
        if operands is None:
            if not may_spread and any(isinstance(term, Local) for term in given):
                raise Spreads
            full = [term and terms.unscaled(terms.dense(term, count)) for term in given]
            operands = list(map(Dense, _transposed(step, full, 2)))
        for slot, term in zip(step.slots, operands, strict=True):
            pending[slot].append(term)
    results = map(take, tape.inputs)
    return [terms.dense(term, count) if isinstance(term, Local) else term for term in results]


def _compact(step: Step, given: Sequence[Term | None], count: int) -> Sequence[Term] | None:
    """The terms of a step's operands, if a rule gives them without the full form."""
    term = next(term for term in given if term is not None)
    if step.name in ("add", "add_any"):
        return [term] * len(step.slots)
    if step.is_scaling:
        factor = next(x for x in step.operands if not isinstance(x, Slot))
        factor = 1 / jnp.asarray(factor) if step.name == "div" else jnp.asarray(factor)
        factor = factor.astype(jnp.promote_types(factor.dtype, jnp.float32))
        return [term._replace(scale=terms.scaled(factor, term.scale))]
    if isinstance(term, Outer):
        return [_viewed(step, term)] if step.is_view else None
    if isinstance(term, Local):
        alike = all(t is None or (isinstance(t, Local) and t.axis == term.axis) for t in given)
        return _local(step, given, term, count) if alike else None
    if step.is_reshape:
        shape = (*term.value.shape[:2], *step.slots[0].shape)
        return [Dense(term.value.reshape(shape), term.scale)]
    if step.name == "gather" and step.slots[0].is_parameter:
        outer = weight_factors.factored(step, term.value, term.scale, None)
        return None if outer is None else [outer]
    return None


def _viewed(step: Step, term: Outer) -> Outer:
    shape = step.slots[0].shape
    if step.name == "transpose":
        return term._replace(frame=term.frame + terms.frame_of(shape, step.params["permutation"]))
    if step.is_reshape:
        return term._replace(frame=term.frame + terms.frame_of(shape, range(len(shape))))
    return term


def _local(
    step: Step, given: Sequence[Term | None], term: Local, count: int
) -> Sequence[Term] | None:
    axes: list[int | None] = [None] * len(step.slots)
    link = None
    if term.axis is not None:
        linked = links.links(step.name, step.params, step.shapes, step.results[0].shape, count)
        if (link := linked.get(term.axis)) is None:
            return None
        axes = [a for a, x in zip(link, step.operands, strict=True) if isinstance(x, Slot)]
    shared = step.slots[0].is_parameter if link is None else None in axes
    if shared and step.is_broadcast:
        return [_summed(step, terms.own_parts(term, count), term.scale)]
    if shared and (
        outer := weight_factors.factored(step, terms.own_parts(term, count), term.scale, link)
    ):
        return [outer]
    if shared and link is not None:
        return None
    # Scales are multiplied in here: left apart through many layers, they would overflow.
    values = _transposed(step, [t and terms.unscaled(t) for t in given], 1)
    return list(map(Local, values, axes))


def _summed(step: Step, cotangents: jax.Array, scale: terms.Scale) -> Dense:
    """The term for an array that is broadcast over the examples: a bias, or a scale."""
    shape, placed = step.slots[0].shape, step.params["broadcast_dimensions"]
    kept = [axis for axis, size in zip(placed, shape, strict=True) if size != 1]
    axes = [2 + a for a in links.others(cotangents.ndim - 2, kept) if cotangents.shape[2 + a] != 1]
    return Dense(cotangents.sum(axes).reshape(*cotangents.shape[:2], *shape), scale)


def _transposed(step: Step, given: Sequence[Any], leading: int) -> Sequence[jax.Array]:
    def pull(values: list[jax.Array | None]) -> Sequence[jax.Array]:
        some = next(x for x in values if x is not None)
        return step.transposed(
            [
                jnp.zeros_like(some, slot.aval.dtype, slot.shape)
                if x is None
                else x.astype(slot.aval.dtype)
                for x, slot in zip(values, step.results, strict=True)
            ]
        )

    mapped: Callable[..., Sequence[jax.Array]] = pull
    for _ in range(leading):
        mapped = jax.vmap(mapped)
    return mapped([term and term.value for term in given])
