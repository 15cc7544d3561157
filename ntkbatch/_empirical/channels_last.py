"""Convolutions with their axes in the one order for which XLA has a fast routine on a CPU.

XLA brings them into that order by itself, but not inside a loop or a branch, where a backward pass
would then be tens of times slower.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn

from ntkbatch._core import compat
from ntkbatch._jaxpr import equations

Result = TypeVar("Result")
_CONVOLUTION = "conv_general_dilated"


def convolves(jaxpr: Jaxpr) -> bool:
    return any(map(_convolves, jaxpr.eqns))


def _convolves(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    return name == _CONVOLUTION or (
        name in equations.CALLS and convolves(equations.inner_jaxpr(eqn.params)[0])
    )


def rewritten(function: Callable[..., Result]) -> Callable[..., Result]:
    """`function`, with its convolutions of (N, *spatial, C) by filters (*spatial, I, O)."""

    def evaluate(*args: Array) -> Result:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        results = equations.interpret(closed.jaxpr, closed.consts, jax.tree.leaves(args), _apply)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return evaluate


def _apply(eqn: JaxprEqn, operands: list[Array]) -> list[Array]:
    if eqn.primitive.name == _CONVOLUTION:
        return [_convolve(eqn, *operands)]
    if _convolves(eqn):
        return equations.interpret(*equations.inner_jaxpr(eqn.params), operands, _apply)
    return compat.bind(eqn.primitive, operands, eqn.params)


def _convolve(eqn: JaxprEqn, x: Array, filters: Array) -> Array:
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
