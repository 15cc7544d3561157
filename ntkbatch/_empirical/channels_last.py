"""Convolutions with their axes in the one order for which XLA has a fast routine on a CPU.

XLA brings them into that order by itself, but not inside a loop or a branch, where a backward pass
would then be tens of times slower.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal

from ntkbatch._core import compat
from ntkbatch._jaxpr import links

_CONVOLUTION = "conv_general_dilated"


def convolves(jaxpr: Any) -> bool:
    return any(map(_convolves, jaxpr.eqns))


def _convolves(eqn: Any) -> bool:
    name = eqn.primitive.name
    return name == _CONVOLUTION or (
        name in links.CALLS and convolves(links.inner_jaxpr(eqn.params)[0])
    )


def rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with its convolutions of (N, *spatial, C) by filters (*spatial, I, O)."""

    def evaluate(*args: Any) -> Any:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        results = _evaluate(closed.jaxpr, closed.consts, jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return evaluate


def _evaluate(jaxpr: Any, consts: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *operands), strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else known[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        values = read(eqn.invars)
        if eqn.primitive.name == _CONVOLUTION:
            results = [_convolve(eqn, *values)]
        elif _convolves(eqn):
            results = _evaluate(*links.inner_jaxpr(eqn.params), values)
        else:
            results = compat.bind(eqn.primitive, values, eqn.params)
        known.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _convolve(eqn: Any, x: Array, filters: Array) -> Array:
    into, own, out = eqn.params["dimension_numbers"]
    rank = len(into) - 2
    last = (0, rank + 1, *range(1, rank + 1))
    numbers = lax.ConvDimensionNumbers(last, (rank + 1, rank, *range(rank)), last)
    operands = [
        lax.transpose(x, (into[0], *into[2:], into[1])),
        lax.transpose(filters, (*own[2:], own[1], own[0])),
    ]
    (result,) = compat.bind(eqn.primitive, operands, eqn.params | {"dimension_numbers": numbers})
    return lax.transpose(result, np.argsort((out[0], *out[2:], out[1])).tolist())
