"""The equations of a jaxpr, the jaxprs inside them, and a walk over them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from jax.extend.core import Jaxpr, JaxprEqn, Literal

from ntkbatch._core.types import Shape

Params = dict[str, Any]
"""The static arguments of an equation, which each primitive defines for itself."""
Value = TypeVar("Value")

CALLS = frozenset({"checkpoint", "closed_call", "core_call", "jit", "pjit", "remat", "remat2"})
"""Primitives that only run the jaxpr that they hold."""
CUSTOM_CALLS = frozenset({"custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr"})
"""Those that also hold a rule for its derivative."""


def inner_jaxpr(params: Params) -> tuple[Jaxpr, Sequence[Any]]:
    """The jaxpr that a call or a loop holds, and its constants."""
    inner = next(params[name] for name in ("jaxpr", "call_jaxpr", "fun_jaxpr") if name in params)
    return getattr(inner, "jaxpr", inner), getattr(inner, "consts", ())


def inner_jaxprs(params: Params) -> Iterator[tuple[Jaxpr, Sequence[object]]]:
    """All the jaxprs that an equation holds, each with its constants."""
    for value in params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if hasattr(item, "eqns"):
                yield inner_jaxpr({"jaxpr": item})


def lengths(jaxpr: Jaxpr) -> set[int]:
    """Those of the axes of all its arrays."""
    results = [var for eqn in jaxpr.eqns for var in eqn.outvars]
    shapes = shapes_of([*jaxpr.constvars, *jaxpr.invars, *results])
    inner = (lengths(sub) for eqn in jaxpr.eqns for sub, _ in inner_jaxprs(eqn.params))
    return {size for shape in shapes for size in shape if isinstance(size, int)}.union(*inner)


def shapes_of(atoms: Sequence[object]) -> list[Shape]:
    return [getattr(getattr(atom, "aval", None), "shape", ()) for atom in atoms]


def interpret(
    jaxpr: Jaxpr,
    consts: Sequence[Value],
    operands: Sequence[Value],
    rule: Callable[[JaxprEqn, list[Value]], Sequence[Value]],
    literal: Callable[[Literal], Value] = lambda atom: atom.val,
) -> list[Value]:
    """The results of `jaxpr`, where `rule` gives those of an equation from its operands."""
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *operands), strict=True))

    def read(atoms: Sequence[Any]) -> list[Value]:
        return [literal(atom) if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, rule(eqn, read(eqn.invars)), strict=True))
    return read(jaxpr.outvars)
