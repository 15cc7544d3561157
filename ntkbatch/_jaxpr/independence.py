"""Reads from a network's jaxpr whether each output depends on its own example alone."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from ntkbatch._core import compat
from ntkbatch._jaxpr import equations, links

_CALLS = equations.CALLS | {"custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr"}
_MIXING = links.REDUCTIONS | links.CUMULATIVE | {"dot_general", "sort"}
_REARRANGING = {"broadcast_in_dim", "reshape", "slice", "squeeze", "transpose"}


class Unproven(Exception):
    """The examples may or may not be independent."""


class Coupled(Unproven):
    """An output depends on other examples."""


class Random(Unproven):
    """An example meets random numbers that depend on its place in the batch."""


class Rigid(Unproven):
    """The network fails on other numbers of examples, so it cannot be run on one at a time."""


class Fact(NamedTuple):
    """What is known of one array."""

    axis: int | None = None
    """Its axis of examples, or None if it depends on no example."""
    uniform: frozenset[int] = frozenset()
    """Axes along which all its slices are equal."""
    random: bool = False


def follow(jaxpr: Any, given: Sequence[Fact], count: int) -> list[Fact]:
    """The facts of a jaxpr's results, from those of its arguments. Raises `Unproven`."""
    known = dict(zip(jaxpr.invars, given, strict=True))

    def read(atoms: Sequence[Any]) -> list[Fact]:
        return [Fact() if isinstance(a, Literal) else known.get(a, Fact()) for a in atoms]

    for eqn in jaxpr.eqns:
        known.update(zip(eqn.outvars, _results(eqn, read(eqn.invars), count), strict=True))
    return read(jaxpr.outvars)


def _results(eqn: Any, facts: list[Fact], count: int) -> list[Fact]:
    name = eqn.primitive.name
    if name in _CALLS:
        return follow(equations.inner_jaxpr(eqn.params)[0], facts, count)
    carriers = [index for index, fact in enumerate(facts) if fact.axis is not None]
    if name == "scan" and len(equations.inner_jaxpr(eqn.params)[0].outvars) == len(eqn.outvars):
        return _scan(eqn.params, facts, count)
    if name == "cond" and facts[0].axis is None:
        branches = [follow(branch.jaxpr, facts[1:], count) for branch in eqn.params["branches"]]
        return [_either(*results) for results in zip(*branches, strict=True)]
    if not eqn.outvars:
        return []
    shapes = [getattr(atom.aval, "shape", ()) for atom in eqn.invars]
    found = links.links(name, eqn.params, shapes, getattr(eqn.outvars[0].aval, "shape", ()), count)
    random = name.startswith(("random_", "rng_", "threefry")) or any(f.random for f in facts)

    def uneven(link: tuple[int | None, ...]) -> list[Fact]:
        return [f for f, a in zip(facts, link, strict=True) if a is not None and a not in f.uniform]

    uniform = frozenset(axis for axis, link in found.items() if not uneven(link))
    if not carriers:
        return [Fact(None, uniform, random)] * len(eqn.outvars)
    for axis, link in found.items():
        if all(link[index] == facts[index].axis for index in carriers):
            placed = [fact for fact in uneven(link) if fact.axis is None]
            if any(fact.random for fact in placed):
                raise Random("it draws random numbers for each place in the batch, as Dropout does")
            if placed:
                raise Unproven(f"`{name}` takes a constant that differs between examples")
            return [Fact(axis, uniform, random)] * len(eqn.outvars)
    if name in _MIXING:
        raise Coupled(
            f"its examples are coupled: `{name}` combines them, as BatchNorm does in training mode"
        )
    raise Unproven(f"`{name}` may move entries between examples")


def _either(*facts: Fact) -> Fact:
    """What holds of an array that may be any of these."""
    axes = {fact.axis for fact in facts} - {None}
    axis = next(iter(axes), None)
    if len(axes) > 1 or (axes and not all(axis in (f.axis, *f.uniform) for f in facts)):
        raise Unproven("a loop or a branch treats examples by their place in the batch")
    uniform = frozenset.intersection(*(fact.uniform for fact in facts))
    return Fact(axis, uniform, any(fact.random for fact in facts))


def _scan(params: dict[str, Any], facts: list[Fact], count: int) -> list[Fact]:
    def shifted(fact: Fact, by: int) -> Fact:
        axis = None if fact.axis is None else fact.axis + by
        return Fact(axis, frozenset(a + by for a in fact.uniform if a + by >= 0), fact.random)

    start, carried = compat.scan_counts(params)
    end = start + carried
    if any(fact.axis == 0 for fact in facts[end:]):
        raise Unproven("a loop runs over the examples")
    carry, steps = facts[start:end], [shifted(fact, -1) for fact in facts[end:]]
    while True:
        results = follow(equations.inner_jaxpr(params)[0], [*facts[:start], *carry, *steps], count)
        merged = list(map(_either, carry, results))
        if merged == carry:
            return [*carry, *(shifted(fact, 1) for fact in results[len(carry) :])]
        carry = merged


def _digest(value: Any) -> int:
    if isinstance(value, jax.core.Tracer) or not isinstance(compat.type_of(value).dtype, np.dtype):
        return id(value)
    return hash(np.asarray(value).tobytes())


def _mixed_axes(name: str, params: dict[str, Any]) -> Sequence[int]:
    if name == "dot_general":
        return params["dimension_numbers"][0][0]
    if name in links.REDUCTIONS:
        return params["axes"]
    return [params["dimension" if name == "sort" else "axis"]]


def fingerprint(jaxpr: Any, consts: Sequence[Any] = ()) -> Iterator[Any]:
    """The operations and constants of a jaxpr without its shapes.

    If it differs between two sizes of batch, the network uses the size, as in `x / len(x)`. What
    only rearranges entries is left out, and axes count from the end, since for one example JAX and
    `squeeze` drop the axis of examples.
    """
    yield from map(_digest, consts)
    for eqn in jaxpr.eqns:
        name, params = eqn.primitive.name, eqn.params
        if name not in _REARRANGING:
            yield name, params.get("y"), params.get("length")
        yield from (_digest(a.val) for a in eqn.invars if isinstance(a, Literal))
        yield from filter(None, params.get("start_indices", ()))
        if name in _MIXING:
            # A sum over a constant array as long as the batch is the size by another name.
            shape = eqn.invars[0].aval.shape
            yield [(axis - len(shape), shape[axis]) for axis in _mixed_axes(name, params)]
        for value in params.values():
            for item in value if isinstance(value, tuple) else (value,):
                if hasattr(item, "eqns"):
                    yield from fingerprint(
                        getattr(item, "jaxpr", item), getattr(item, "consts", ())
                    )
