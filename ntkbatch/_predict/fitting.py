"""`fit`: kernel regression within a memory limit."""

import contextlib
import inspect
import logging
import operator
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ntkbatch._core import arrays, compat
from ntkbatch._core import get as getting
from ntkbatch._core.spelling import suggestion
from ntkbatch._engine.batch import tiler_of
from ntkbatch._engine.tiler import Tiler
from ntkbatch._predict import precision, reports, ridge, solver_choice
from ntkbatch._predict.posterior import KERNEL_OF, Posterior, Solution, posterior
from ntkbatch._predict.precision import Double
from ntkbatch._predict.ridge import DEFAULT_DIAG_REG
from ntkbatch._predict.solver_choice import CG, CHOLESKY, INPUT_SHARE, Choice, Problem
from ntkbatch._predict.solvers import cholesky
from ntkbatch._predict.solvers.conjugate_gradients import Stop
from ntkbatch._predict.source import Source, batched_with, marked
from ntkbatch._predict.system import System
from ntkbatch._predict.training import Training
from ntkbatch._runtime.memory import MemoryBudgetError

logger = logging.getLogger("ntkbatch")
_SOLVERS = {"auto": "auto", CHOLESKY: CHOLESKY, "direct": CHOLESKY, CG: CG}


def fit(
    kernel_fn: Callable[..., Any],
    x: Any,
    y: Any,
    get: str | None = "ntk",
    *,
    diag_reg: Any = DEFAULT_DIAG_REG,
    solver: str = "auto",
    memory_limit: int | float | str | None = None,
    mesh: jax.sharding.Mesh | None = None,
    diag_reg_absolute_scale: bool = False,
    noise: Any = None,
    out: str | os.PathLike[str] | None = None,
    tolerance: float | None = None,
    max_passes: int = 500,
    progress: bool | str = "auto",
    **keywords: Any,
) -> Posterior:
    """Trains an infinitely wide network to convergence on the mean squared error.

    Args:
        kernel_fn: `kernel_fn(x1, x2, get, **keywords)`, giving a kernel of shape (n1, n2). If it
            is batched, its options hold where none is given here.
        x: The training inputs.
        y: The labels, of shape (n, ...).
        get: "ntk" (all layers train), "nngp" (the Bayesian posterior), or "ntkgp" (the posterior
            with the NTK as prior). None is for a function that takes no `get`.
        diag_reg: The ridge that is added to the kernel's diagonal.
        solver: "cholesky", "cg" (preconditioned conjugate gradients, which never hold the
            kernel), or "auto" for the first if it fits.
        memory_limit: As for `batch`. It covers the solver and the posterior, and their later use.
        mesh: Devices to compute the kernel on, of one process or several.
        diag_reg_absolute_scale: If false, `diag_reg` is in units of the diagonal's mean.
        noise: The variance of each example's label, or of all. It is added to the ridge.
        out: A Zarr store for the kernel, as for `batch`. "cg" then reads it in each pass.
        tolerance: The relative residual at which "cg" stops: 1e-3, or under `jax_enable_x64` 1e-6.
        max_passes: The most products with the kernel that "cg" may take.
        progress: As for `batch`.
        **keywords: For `kernel_fn`, such as `compute_dtype`, `pattern` or `params`.

    Raises:
        MemoryBudgetError: If the solver does not fit.

    Warns:
        AccuracyWarning: If jitter was added, or "cg" did not converge.
    """
    asked, stop = _checked_solver(solver), _checked_stop(tolerance, max_passes)
    batched = batched_with(kernel_fn, memory_limit, mesh, out, progress)
    get = _checked_get(get, tiler_of(batched))
    source = Source(batched, x, keywords, "x")
    if get is None and source.is_stax:
        raise ValueError('A network has two kernels, so name one: get="ntk" or "nngp".')
    training = Training.per_example(y, diag_reg, diag_reg_absolute_scale, noise)
    if training.outputs.side != source.count:
        raise ValueError(
            f"`y` has {training.outputs.side} labels, but `x` has {source.count} examples. Give "
            "one label for each, along the first axis."
        )
    if source.out is not None and compat.is_tracing():
        raise ValueError("`out=` cannot be used under `jit`, `vmap` or `grad`. Call `fit` outside.")
    source, held = _with_own_inputs(source)

    def attempt(problem: Problem) -> tuple[Source, Solution, str]:
        chosen, wider = solver_choice.choose(problem, asked), None
        if source.can_widen and not compat.is_tracing():
            with contextlib.suppress(MemoryBudgetError):
                wider = solver_choice.choose(problem._replace(itemsize=8), chosen.solver)
        logger.info("Fitting with %r. %s", chosen.solver, chosen.reason)
        solution = _solved(source, KERNEL_OF[get], training, chosen, stop, repair=wider is None)
        if solution is not None or wider is None:
            return source, solution, chosen.reason
        logger.info("float32 is not enough; computing again in float64.")
        wide = source.replace(wide=True)
        solution = _solved(wide, KERNEL_OF[get], training, wider, stop, repair=True)
        return wide, solution, f"{chosen.reason} float32 was not enough."

    problem = source.problem(training.y.shape[1], held)
    used, solution, reason = solver_choice.with_room_for_tiles(attempt, problem)
    shape = training.outputs.columns
    return posterior(used, training.regularizer, solution, get, shape, stop, reason)


def _checked_get(get: Any, batched: Tiler) -> Any:
    bound = batched.keywords.get("get")
    get = bound if get is None else get
    get = getting.canonical(get, [name for name in KERNEL_OF if name])
    if isinstance(get, tuple):
        raise TypeError(f"`get` must be one name, such as 'ntk', but is {get!r}. Fit each in turn.")
    if bound is not None and KERNEL_OF[get] not in getting.names_in(getting.canonical(bound)):
        raise ValueError(
            f"`kernel_fn` has get={bound!r} bound to it, but `fit` has get={get!r}. Give `fit` "
            "the same one."
        )
    if get is not None and not _takes_get(batched.function):
        raise TypeError(
            f"`fit` would call `kernel_fn(x1, x2, {KERNEL_OF[get]!r})`, but its third argument is "
            "not a kernel's name. Use get=None, and give any further arguments by keyword."
        )
    return get


def _takes_get(function: Any) -> bool:
    """False if its signature shows that it does not."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return True
    try:
        name = list(signature.bind_partial(None, None, None).arguments)[-1]
    except TypeError:
        return False
    return name != "params" and not isinstance(signature.parameters[name].default, int | float)


def _checked_solver(solver: Any) -> str:
    name = str(solver).strip().lower()
    if name not in _SOLVERS:
        hint = suggestion(name, ("auto", CHOLESKY, CG))
        raise ValueError(f"{solver!r} is not a solver. {hint}")
    return _SOLVERS[name]


def _checked_stop(tolerance: Any, max_passes: Any) -> Stop:
    if tolerance is None:
        tolerance = 1e-6 if jnp.result_type(float) == np.float64 else 1e-3
    if not 0 < tolerance < 1:
        raise ValueError(f"`tolerance` must lie between 0 and 1, but is {tolerance}.")
    if operator.index(max_passes) < 2:
        raise ValueError("`max_passes` must be at least 2, since the last one checks the result.")
    return Stop(float(tolerance), int(max_passes))


def _with_own_inputs(source: Source) -> tuple[Source, int]:
    """With a copy of the inputs, which the user may go on to change, and its bytes on the device.

    It is in JAX's precision, so that it is the same when the posterior has passed through `jit`.
    """
    leaves = jax.tree.leaves(source.train)
    size = sum(leaf.size * jnp.result_type(float).itemsize for leaf in leaves)
    moves = source.ours is not None and source.options.mesh is None
    moves = moves and size <= INPUT_SHARE * source.problem(1).limit

    def own(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array) or arrays.is_stored(leaf):
            return leaf
        if source.ours is None or leaf.dtype.kind != "f":
            return np.array(leaf)
        dtype = jax.dtypes.canonicalize_dtype(np.dtype(leaf.dtype).newbyteorder("="))
        with reports.now_if_known(()):
            return jnp.array(leaf, dtype) if moves else np.array(leaf, dtype)

    owned = source.replace(train=jax.tree.map(own, source.train))
    pairs = zip(leaves, jax.tree.leaves(owned.train), strict=True)
    return owned, sum(b.nbytes for a, b in pairs if b is not a and isinstance(b, jax.Array))


def _solved(
    source: Source, name: Any, training: Training, chosen: Choice, stop: Stop, repair: bool
) -> Any:
    """The `Solution`. Unless `repair`, None if the kernel's precision is not enough."""
    if chosen.solver == CHOLESKY:
        limited = source.with_options(memory_limit=chosen.tile_bytes)
        kernel = source.run(lambda: marked(limited.train_kernels((name,))[name]))
        source.require_square(kernel.shape)
        if isinstance(kernel, np.ndarray) and not chosen.doubles:
            kernel = kernel.astype(jax.dtypes.canonicalize_dtype(kernel.dtype), copy=False)
        kernel = precision.held(kernel)  # Frees a copy on the host.
        factor = cholesky.factorize(kernel, training.y, training.regularizer, repair, chosen.lean)
        if factor is None:
            return None
        solution = Solution(factor.weights, factor.lower, factor.log_likelihood, factor.jitter)
        return solution if source.wide else precision.rounded(solution)

    def iterate(y: Any, regularizer: Any, jitter: Any) -> Any:
        system = System(source, name, regularizer, jitter, chosen)
        weights, outcome = system.solve(y.astype(float), stop)
        return Double(weights), outcome

    jitter = 0.0
    weights, outcome = source.run(iterate, training.y, training.regularizer, jitter)
    if not compat.is_tracing():
        if not repair and outcome.stalled and not outcome.residual <= stop.tolerance:
            return None
        if outcome.is_singular:
            jitter = ridge.first_jitter(source.count, precision.epsilon(weights))
            weights, outcome = source.run(iterate, training.y, training.regularizer, jitter)
            ridge.report_indefinite(outcome.is_singular)
        outcome.report(stop)
        ridge.report_jitter(jitter)
    return Solution(weights, jitter=jitter, residual=outcome.residual, passes=outcome.passes)
