"""What a posterior asks of its solver, within the memory that the two leave."""

from jax import Array

from ntkbatch._core.types import Shape
from ntkbatch._predict import ridge
from ntkbatch._predict.kernels.example_set import ExampleSet
from ntkbatch._predict.numerics import host
from ntkbatch._predict.posteriors import draws
from ntkbatch._predict.regression import Regression
from ntkbatch._predict.solvers.budget import Budget, with_room_for_tiles
from ntkbatch._predict.solvers.protocol import Solver
from ntkbatch._predict.tracing import reports
from ntkbatch._predict.variances import Variances


def mean(regression: Regression, solver: Solver, test: ExampleSet) -> Array:
    source = regression.source
    if (limit := source.options.memory_limit) is not None:
        rest = max(limit - solver.resident_bytes() - source.resident_bytes(limit), limit // 4)
        regression = regression.with_source(source.with_options(memory_limit=rest))
    return regression.prediction(solver.mean(regression, test))


def variance(regression: Regression, solver: Solver, test: ExampleSet) -> Array:
    return host.applied(Variances.repaired, _variances(regression, solver, test, joint=False))


def covariance(regression: Regression, solver: Solver, test: ExampleSet) -> Array:
    return host.applied(Variances.repaired, _variances(regression, solver, test, joint=True))


def sample(
    lead: Shape, regression: Regression, solver: Solver, test: ExampleSet, white: Array
) -> Array:
    budget = _budget(regression, solver)
    draws.require_room(test.size(regression.source.axis), len(white), budget)
    variances = _variances(regression, solver, test, joint=True)
    return draws.around(mean(regression, solver, test), variances, white, lead)


def log_marginal_likelihood(regression: Regression, solver: Solver) -> Array:
    return solver.for_scores(_budget(regression, solver)).log_marginal_likelihood()


def leave_one_out_error(regression: Regression, solver: Solver) -> Array:
    return host.applied(lambda errors: (errors**2).mean(), left_out_errors(regression, solver))


def left_out_errors(regression: Regression, solver: Solver) -> Array:
    budget = _budget(regression, solver)
    return solver.for_scores(budget).left_out_errors(regression, budget)


def _variances(regression: Regression, solver: Solver, test: ExampleSet, joint: bool) -> Variances:
    compute = solver.covariance if joint else solver.variances
    variances = with_room_for_tiles(
        lambda budget: compute(regression, test, budget), _budget(regression, solver)
    )
    reports.require_finite(variances.values, "The variance", ridge.FINITE_KERNEL)
    variances.report()
    return variances


def _budget(regression: Regression, solver: Solver) -> Budget:
    budget = Budget.of(regression.source)
    resident = solver.resident_bytes() + regression.source.resident_bytes(budget.limit)
    return budget._replace(resident=resident)
