"""The solvers by name, and the choice between them."""

from ntkbatch._core.spelling import suggestion
from ntkbatch._predict.solvers.budget import Budget
from ntkbatch._predict.solvers.cholesky import Cholesky
from ntkbatch._predict.solvers.conjugate_gradients import ConjugateGradients
from ntkbatch._predict.solvers.features import Features
from ntkbatch._predict.solvers.protocol import Solver

SOLVERS: dict[str, type[Solver]] = {
    Cholesky.name: Cholesky,
    ConjugateGradients.name: ConjugateGradients,
    Features.name: Features,
}
"""The first exact one that fits is the choice of "auto"."""
_ALIASES = {"direct": Cholesky.name}


def candidates(asked: object) -> list[type[Solver]]:
    """Those that the argument `solver` allows."""
    name = str(asked).strip().lower()
    if name == "auto":
        return [solver for solver in SOLVERS.values() if solver.is_exact]
    if _ALIASES.get(name, name) not in SOLVERS:
        raise ValueError(f"{asked!r} is not a solver. {suggestion(name, ('auto', *SOLVERS))}")
    return [SOLVERS[_ALIASES.get(name, name)]]


def successors(name: str) -> list[type[Solver]]:
    """For a training set that grows: the solver that it has, and then the exact ones after that."""
    later = list(SOLVERS.values())[list(SOLVERS).index(name) + 1 :]
    return [SOLVERS[name], *(solver for solver in later if solver.is_exact)]


def choose(allowed: list[type[Solver]], budget: Budget) -> tuple[type[Solver], str]:
    """The first that fits, and why that one."""
    costs = [solver.cost(budget) for solver in allowed]
    index = next((i for i, cost in enumerate(costs) if cost.least_limit <= budget.limit), -1)
    costs[index].require_within(budget)
    refusals = [
        f"{cost.summary}, more than {budget.limit_origin} allows." for cost in costs[:index]
    ]
    fits = f"{costs[index].summary}, which {budget.limit_origin} allows."
    return allowed[index], " ".join(refusals) or fits
