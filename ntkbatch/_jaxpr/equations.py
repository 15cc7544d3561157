"""The equations of a jaxpr, the jaxprs inside them, and a walk over them."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jax.extend.core import Jaxpr, JaxprEqn, Literal

from ntkbatch._core.types import Shape

Params = dict[str, Any]
"""The static arguments of an equation, which each primitive defines for itself."""
Value = TypeVar("Value")

CALLS = frozenset({"checkpoint", "closed_call", "core_call", "jit", "pjit", "remat", "remat2"})
"""Primitives that only run the jaxpr that they hold."""


def inner_jaxpr(params: Params) -> tuple[Jaxpr, Sequence[Any]]:
    """The jaxpr that a call or a loop holds, and its constants."""
    inner = next(params[name] for name in ("jaxpr", "call_jaxpr", "fun_jaxpr") if name in params)
    return getattr(inner, "jaxpr", inner), getattr(inner, "consts", ())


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
