"""What a tile costs, read from its jaxpr without compiling it."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.interpreters import partial_eval

from ntkbatch._engine.jobs.job import ORIGIN, Job, Tile
from ntkbatch._jaxpr.equations import inner_jaxprs


class Cost(NamedTuple):
    scratch: float
    """The most bytes alive at once, if nothing were fused."""
    elements: float
    """Array entries written by operations other than products."""
    flops: float
    """Arithmetic in matrix products and convolutions."""
    launches: float
    """Operations executed."""
    equations: float
    """Operations compiled."""


def jaxpr_of(job: Job, tile: Tile) -> Jaxpr:
    avals = [spec.block(tile).aval() for spec in job.inputs]
    return jax.make_jaxpr(job.compute)(ORIGIN.aval(), *avals).jaxpr


def cost_of(jaxpr: Jaxpr) -> Cost:
    return _walk(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])


def fit(samples: dict[Tile, Cost]) -> Callable[[Tile], Cost]:
    """Models each cost as fixed + per example + per pair, with no negative term."""
    design = np.array([_features(tile) for tile in samples])
    columns = dict(zip(Cost._fields, np.array(list(samples.values()), float).T, strict=True))
    # Where the samples cannot tell, counts of operations are taken to be fixed, and sizes to grow.
    weights = np.array(
        [
            _nonnegative_fit(design[:, ::-1], costs)[::-1]
            if name in ("launches", "equations")
            else _nonnegative_fit(design, costs)
            for name, costs in columns.items()
        ]
    )
    return lambda tile: Cost(*(weights @ _features(tile)))


def _features(tile: Tile) -> np.ndarray:
    rows, columns, values = *tile[:2], math.prod(tile[2:])
    return np.array([values * rows * columns, values * (rows + columns), 1], float)


def _nonnegative_fit(design: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """Least relative error. Of equally good fits, that with the fewest and earliest terms wins."""
    scaled = design / np.maximum(costs, 1)[:, None]
    target = costs / np.maximum(costs, 1)
    best, least = np.zeros(3), math.inf
    for terms in itertools.chain(*(itertools.combinations(range(3), n) for n in (1, 2, 3))):
        weights = np.zeros(3)
        weights[list(terms)] = np.linalg.lstsq(scaled[:, terms], target, rcond=None)[0]
        error = float(np.abs(scaled @ weights - target).sum())
        if weights.min() >= 0 and error < least - 1e-6:
            best, least = weights, error
    return best


def _walk(jaxpr: Jaxpr) -> Cost:
    last_use = {
        var: index
        for index, eqn in enumerate(jaxpr.eqns)
        for var in eqn.invars
        if not isinstance(var, Literal)
    }
    last_use.update((var, -1) for var in jaxpr.outvars if not isinstance(var, Literal))
    alive: dict[Var, int] = {}
    live = peak = 0.0
    work = np.zeros(4)
    for index, eqn in enumerate(jaxpr.eqns):
        made = {var: _size(var) * _itemsize(var) for var in eqn.outvars}
        inner = [_walk(sub) for sub, _ in inner_jaxprs(eqn.params)]
        peak = max(peak, live + max([sum(made.values()), *(cost.scratch for cost in inner)]))
        if inner:
            repeats = eqn.params.get("length", 1) if eqn.primitive.name == "scan" else 1
            parts = np.array([cost[1:] for cost in inner]) * [repeats, repeats, repeats, 1]
            work += parts.max(0) if eqn.primitive.name == "cond" else parts.sum(0)
        else:
            flops = _product_flops(eqn)
            work += [0 if flops else sum(map(_size, eqn.outvars)), flops, 1, 1]
        alive.update(made)
        live += sum(made.values())
        for var in (*eqn.invars, *eqn.outvars):
            if not isinstance(var, Literal) and last_use.get(var, index) == index:
                live -= alive.pop(var, 0)
    return Cost(peak, *work)


def _product_flops(eqn: JaxprEqn) -> int:
    if eqn.primitive.name == "dot_general":
        contracted = eqn.params["dimension_numbers"][0][0]
        terms = math.prod(_shape(eqn.invars[0])[axis] for axis in contracted)
    elif eqn.primitive.name == "conv_general_dilated":
        filters = _shape(eqn.invars[1])[eqn.params["dimension_numbers"].rhs_spec[0]]
        terms = _size(eqn.invars[1]) // max(filters, 1)
    else:
        return 0
    return 2 * terms * _size(eqn.outvars[0])


def _shape(var: Var | Literal) -> tuple[int, ...]:
    return getattr(var.aval, "shape", (0,))


def _size(var: Var | Literal) -> int:
    return math.prod(_shape(var))


def _itemsize(var: Var | Literal) -> int:
    return getattr(getattr(var.aval, "dtype", None), "itemsize", 0)
