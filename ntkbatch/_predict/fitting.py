"""`fit`: kernel regression within a memory limit."""

import operator
import os
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from ntkbatch._core import compat
from ntkbatch._core import get as getting
from ntkbatch._core.types import AnyArray, Scalar
from ntkbatch._engine.tiler import Tiler
from ntkbatch._predict import feature_options
from ntkbatch._predict.kernels import kernel_argument
from ntkbatch._predict.kernels.feature_stream import FeatureOptions
from ntkbatch._predict.kernels.source import INPUT_SHARE, Source
from ntkbatch._predict.linalg.iteration import Stop
from ntkbatch._predict.numerics import precision
from ntkbatch._predict.posteriors.posterior import Posterior, posterior_of
from ntkbatch._predict.regression import KERNEL_OF, Regression
from ntkbatch._predict.ridge import UNSET_DIAG_REG
from ntkbatch._predict.solvers import solving, table
from ntkbatch._predict.solvers.budget import Budget
from ntkbatch._predict.tracing import reports
from ntkbatch._predict.training import Training


def fit(
    kernel_fn: Callable[..., object],
    x: object,
    y: object,
    get: str | None = "ntk",
    *,
    diag_reg: Scalar = UNSET_DIAG_REG,
    solver: str = "auto",
    memory_limit: int | float | str | None = None,
    mesh: jax.sharding.Mesh | None = None,
    diag_reg_absolute_scale: bool = False,
    noise: object = None,
    out: str | os.PathLike[str] | None = None,
    tolerance: float | None = None,
    max_passes: int = 500,
    progress: bool | str = "auto",
    rank: int | None = None,
    key: jax.Array | int | None = None,
    **keywords: object,
) -> Posterior:
    """Trains an infinitely wide network to convergence on the mean squared error.

    Args:
        kernel_fn: `kernel_fn(x1, x2, get, **keywords)`, giving a kernel of shape (n1, n2). If it
            is batched, its options hold where none is given here.
        x: The training inputs.
        y: The labels, of shape (n, ...).
        get: "ntk" (all layers train), "nngp" (the Bayesian posterior), or "ntkgp" (the posterior
            with the NTK as prior). None is for a function that takes no `get`.
        diag_reg: The ridge that is added to the kernel's diagonal. If it is not given, "features"
            chooses it by leave-one-out error.
        solver: "cholesky", "cg" (preconditioned conjugate gradients, which never hold the
            kernel), or "auto" for the first if it fits. Or "features", which approximates the
            kernel by `feature_map`, in time linear in n.
        memory_limit: As for `batch`. It covers the solver and the posterior, and their later use.
        mesh: Devices to compute the kernel on, of one process or several.
        diag_reg_absolute_scale: If false, `diag_reg` is in units of the diagonal's mean.
        noise: The variance of each example's label, or of all. It is added to the ridge.
        out: A Zarr store for the kernel, as for `batch`. "cg" then reads it in each pass.
        tolerance: The relative residual at which "cg" stops: 1e-3, or under `jax_enable_x64` 1e-6.
        max_passes: The most products with the kernel that "cg" may take.
        progress: As for `batch`.
        rank: The most features that "features" uses, by default 2,048. More are more accurate.
        key: A random key for the landmarks of "features", as for `feature_map`.
        **keywords: For `kernel_fn`, such as `compute_dtype`, `pattern` or `params`.

    Returns:
        The `Posterior`, whose `mean` and `variance` predict at new inputs.

    Raises:
        MemoryBudgetError: If the solver does not fit.

    Warns:
        AccuracyWarning: If jitter was added, or "cg" did not converge.

    Example:
        >>> network = stax.serial(stax.Dense(512, 1.5, 0.5), stax.Relu(), stax.Dense(1))
        >>> x = np.linspace(-1, 1, 20)[:, None]
        >>> posterior = nb.predict.fit(network.kernel_fn, x, x**2, "ntk")
        >>> print(posterior.solver, f"{posterior.mean([[0.5]]).item():.2f}")
        cholesky 0.25
    """
    allowed, stop = table.candidates(solver), checked_stop(tolerance, max_passes)
    tiler = kernel_argument.tiler_with(kernel_fn, memory_limit, mesh, out, progress)
    training = Training.per_example(y, diag_reg, diag_reg_absolute_scale, noise)
    features, keywords = feature_options.checked(allowed, tiler, rank, key, diag_reg, keywords)
    regression, budget = posed(tiler, x, training, get, stop, features, keywords)
    return posterior_of(*solving.solved(regression, training.y, allowed, budget))


def posed(
    tiler: Tiler,
    x: object,
    training: Training,
    get: str | None,
    stop: Stop,
    features: FeatureOptions | None,
    keywords: dict[str, object],
) -> tuple[Regression, Budget]:
    """The problem, checked and with its own copy of the inputs, and the memory for it."""
    get = _checked_get(get, tiler)
    source = Source.checked(tiler, x, keywords, "x", training.outputs.side, reads=not features)
    if get is None and source.network is not None:
        raise ValueError('A network has two kernels, so name one: get="ntk" or "nngp".')
    if training.outputs.side != source.count:
        raise ValueError(
            f"`y` has {training.outputs.side} labels, but `x` has {source.count} examples. Give "
            "one label for each, along the first axis."
        )
    if source.out is not None and compat.is_tracing():
        raise ValueError("`out=` cannot be used under `jit`, `vmap` or `grad`. Call `fit` outside.")
    budget = Budget.of(source, training.y.shape[1])
    source, resident = _with_rounded_inputs(source, 0 if features else INPUT_SHARE * budget.limit)
    source = source.watched(KERNEL_OF[get])
    columns = training.outputs.columns
    regression = Regression(source, training.regularizer, get, columns, stop, features)
    return regression, budget._replace(resident=resident, rank=features.rank if features else 0)


def _checked_get(get: getting.Get, tiler: Tiler) -> str | None:
    bound = tiler.keywords.get("get")
    get = getting.canonical(bound if get is None else get, [name for name in KERNEL_OF if name])
    if isinstance(get, tuple):
        raise TypeError(f"`get` must be one name, such as 'ntk', but is {get!r}. Fit each in turn.")
    if bound is not None and KERNEL_OF[get] not in getting.names_in(getting.canonical(bound)):
        raise ValueError(
            f"`kernel_fn` has get={bound!r} bound to it, but `fit` has get={get!r}. Give `fit` "
            "the same one."
        )
    if get is not None and not kernel_argument.takes_get(tiler.function):
        raise TypeError(
            f"`fit` would call `kernel_fn(x1, x2, {KERNEL_OF[get]!r})`, but its third argument is "
            "not a kernel's name. Use get=None, and give any further arguments by keyword."
        )
    return get


def checked_stop(tolerance: float | None, max_passes: int) -> Stop:
    if tolerance is None:
        tolerance = 1e-6 if jnp.result_type(float) == np.float64 else 1e-3
    if not 0 < tolerance < 1:
        raise ValueError(f"`tolerance` must lie between 0 and 1, but is {tolerance}.")
    if operator.index(max_passes) < 2:
        raise ValueError("`max_passes` must be at least 2, since the last one checks the result.")
    return Stop(float(tolerance), int(max_passes))


def _with_rounded_inputs(source: Source, room: float) -> tuple[Source, int]:
    """With the inputs in JAX's precision, and the bytes of them that were put on the device.

    They are then the same when the posterior has passed through `jit`.
    """
    leaves = jax.tree.leaves(source.train)
    size = sum(leaf.size * jnp.result_type(float).itemsize for leaf in leaves)
    moves = source.function is not None and source.options.mesh is None
    moves = moves and size <= room

    def rounded(leaf: AnyArray) -> AnyArray:
        if type(leaf) is not np.ndarray or source.function is None or leaf.dtype.kind != "f":
            return leaf
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
        with reports.now_if_known(()):
            rounded = np.asarray(leaf, dtype)
            return precision.put(rounded) if moves else rounded

    moved = source.replace(train=jax.tree.map(rounded, source.train))
    pairs = zip(leaves, jax.tree.leaves(moved.train), strict=True)
    return moved, sum(b.nbytes for a, b in pairs if b is not a and isinstance(b, jax.Array))
