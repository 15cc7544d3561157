"""Solving a regression with the first solver that fits, in the precision that it needs."""

import logging
from typing import NamedTuple

from ntkbatch._core import compat
from ntkbatch._engine.planning.timing import DAY
from ntkbatch._predict.kernels import padding
from ntkbatch._predict.numerics import precision
from ntkbatch._predict.numerics.precision import Precise
from ntkbatch._predict.regression import Regression
from ntkbatch._predict.solvers import table
from ntkbatch._predict.solvers.budget import Budget, with_room_for_tiles
from ntkbatch._predict.solvers.deferred import Deferred
from ntkbatch._predict.solvers.protocol import Solver

logger = logging.getLogger("ntkbatch")
_FEW_EXAMPLES = 2048


class Solution(NamedTuple):
    regression: Regression
    """As it was posed, but perhaps in float64."""
    solver: Solver | Deferred
    reason: str


def solved(
    regression: Regression,
    y: Precise,
    allowed: list[type[Solver]],
    budget: Budget,
    earlier: Solver | None = None,
) -> Solution:
    """It builds on an `earlier` solver, of the first examples, if that is possible and accurate."""
    return with_room_for_tiles(
        lambda budget: _solved(regression, y, allowed, budget, earlier), budget
    )


def _solved(
    regression: Regression,
    y: Precise,
    allowed: list[type[Solver]],
    budget: Budget,
    earlier: Solver | None,
) -> Solution:
    """In the kernel's own precision, or again in float64 if that is not enough."""
    method, reason = table.choose(allowed, budget)
    source, wider, solver = regression.source, budget._replace(itemsize=8), None
    widens = source.can_widen and method.cost(wider).least_limit <= budget.limit
    if not method.is_exact and compat.is_tracing():
        raise ValueError(
            f"solver={method.name!r} cannot fit under `jit`, `vmap` or `grad`. Fit outside them: "
            "the posterior's `mean` does run under them."
        )
    if isinstance(earlier, method):
        solver = earlier.extended(regression, y, budget, repair=not widens)
    if solver is None:
        logger.info("Fitting with %r. %s", method.name, reason)
        if compat.is_tracing():
            return Solution(regression, Deferred(regression, y, method, budget, widens), reason)
        if method.is_exact:
            _mention_features(regression, budget)
        solver = method.fit(regression, y, budget, repair=not widens)
    if solver is None:
        logger.info(precision.widening_note())
        regression = regression.with_source(source.replace(wide=True))
        solver = method.fit(regression, y, wider, repair=True)
        reason = f"{reason} {precision.widening_note()}"
    assert solver is not None
    return Solution(regression, solver, reason)


def _mention_features(regression: Regression, budget: Budget) -> None:
    """If the kernel would take days."""
    source = regression.source
    if budget.examples < _FEW_EXAMPLES or not source.is_closed:
        return
    job, mesh = source.bound(regression.kernel).tiled.job, source.options.mesh
    days = padding.pair_seconds(job) * budget.examples**2 / 2 / DAY / (mesh.size if mesh else 1)
    if days >= 1 and job.traits.shortcut:
        logger.warning(
            "The exact kernel of %d examples takes about %.0f day(s), each time that it is "
            "computed. %s",
            *(budget.examples, days, job.traits.shortcut),
        )
