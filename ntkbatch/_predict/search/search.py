"""`search`: from a family of networks to its best predictor, within one memory limit."""

import contextlib
import functools
import inspect
import logging
import os
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
from jax.typing import ArrayLike

from ntkbatch._core import arrays, compat
from ntkbatch._core.spelling import check_near_misses
from ntkbatch._engine import troubles
from ntkbatch._engine.disk import writing
from ntkbatch._engine.disk.fingerprint import Fingerprint
from ntkbatch._engine.grid import Grid, GridLike
from ntkbatch._predict import feature_options, fitting
from ntkbatch._predict.kernels import kernel_argument
from ntkbatch._predict.kernels.source import Source
from ntkbatch._predict.numerics import placement, precision
from ntkbatch._predict.regression import KERNEL_OF
from ntkbatch._predict.ridge import UNSET_DIAG_REG, require_variance
from ntkbatch._predict.search import journal
from ntkbatch._predict.search.features import FeatureStudy
from ntkbatch._predict.search.result import SearchResult
from ntkbatch._predict.search.scoring import Metric, Score
from ntkbatch._predict.search.study import Study, Validation
from ntkbatch._predict.solvers import table
from ntkbatch._predict.solvers.budget import Budget
from ntkbatch._predict.solvers.cholesky import Cholesky
from ntkbatch._predict.solvers.features import RIDGES
from ntkbatch._predict.tracing import reports
from ntkbatch._predict.training import Training
from ntkbatch._runtime.progress import Progress

logger = logging.getLogger("ntkbatch")


def search(
    make_network: Callable[..., object],
    grid: GridLike,
    x: object,
    y: object,
    get: str | None = "ntk",
    *,
    diag_reg: ArrayLike | Sequence[float] = UNSET_DIAG_REG,
    validation: Sequence[object] | None = None,
    score: str | Metric = "mse",
    memory_limit: int | float | str | None = None,
    mesh: jax.sharding.Mesh | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool | str | None = None,
    diag_reg_absolute_scale: bool = False,
    noise: object = None,
    solver: str = "auto",
    tolerance: float | None = None,
    max_passes: int = 500,
    rank: int | None = None,
    key: jax.Array | int | None = None,
    **keywords: object,
) -> SearchResult:
    """Scores `fit` for every network of a grid and every ridge, and finds the best.

    Networks that start alike share their start, and all ridges share one factorization.

    Args:
        make_network: Returns a network, or its `kernel_fn`, for the keywords of one point.
        grid: For each keyword, its values, of which all combinations are tried. Or a list of
            points, each a dict of keywords.
        x: The training inputs.
        y: The labels, of shape (n, ...).
        get: As for `fit`.
        diag_reg: The ridges to try. For "features" the default is 1e-8, 3e-8, ..., 10.
        validation: `(x_val, y_val)`, and then a dict of its own keywords if it has any, such as
            `pattern`. Without it, each label is predicted from all the other examples.
        score: "mse"; "accuracy"; "log_likelihood", the marginal one of the training set; or a
            function `score(labels, predictions)` of NumPy arrays, as in `sklearn.metrics`. Higher
            is better, unless it gives perfect predictions less than poor ones.
        memory_limit: As for `fit`. It covers the whole search, whatever the size of the grid.
        mesh: As for `fit`.
        out: A folder that keeps the scores as they come. The same call again resumes.
        progress: Whether to show a bar. By default, once the search has taken a few seconds.
        diag_reg_absolute_scale: As for `fit`.
        noise: As for `fit`.
        solver: As for `fit`. "cg", which "auto" takes for a large set, needs `validation`.
        tolerance: As for `fit`.
        max_passes: As for `fit`.
        rank: As for `fit`.
        key: As for `fit`.
        **keywords: For `kernel_fn`, such as `compute_dtype`, `mask_constant` or `pattern`.

    Returns:
        A `SearchResult`, with the `scores`, the `best` point and its `posterior`.

    Warns:
        AccuracyWarning: Naming the points that are inaccurate, or that overflow or cannot be
            solved. The scores of the last two kinds are NaN.

    Example:
        >>> def network(b_std, depth):
        ...     hidden = [stax.Dense(512, 1.5, b_std), stax.Relu()] * depth
        ...     return stax.serial(*hidden, stax.Dense(1))
        >>> x = np.linspace(-1, 1, 20)[:, None]
        >>> grid = {"b_std": [0.0, 1.0], "depth": [1]}
        >>> found = nb.predict.search(network, grid, x, x**2, diag_reg=[1e-3, 1e-2, 1.0])
        >>> found.scores.shape, found.best
        ((2, 1, 3), {'b_std': 1.0, 'depth': 1, 'diag_reg': 0.001})
    """
    if compat.is_tracing():
        raise ValueError("`search` cannot run under `jit`, `vmap` or `grad`. `fit` can.")
    check_near_misses("search", keywords, list(inspect.signature(search).parameters)[4:-1])
    points = Grid.checked(grid)
    if "diag_reg" in points.points[0]:
        raise ValueError("Give the ridges as `search(..., diag_reg=[...])`, and not in `grid`.")
    functions, folder = (
        points.functions(make_network),
        out is not None and journal.checked_path(out),
    )
    tiler_of = functools.partial(
        kernel_argument.tiler_with,
        memory_limit=memory_limit,
        mesh=mesh,
        out=None,
        progress="auto" if progress is None else progress,
    )
    solving: dict[str, object] = {
        "solver": solver,
        "tolerance": tolerance,
        "max_passes": max_passes,
    }
    allowed, stop = table.candidates(solver), fitting.checked_stop(tolerance, max_passes)
    training = Training.per_example(y, 0.0, diag_reg_absolute_scale, noise)
    tiler = tiler_of(functions[0])
    features, keywords = feature_options.checked(allowed, tiler, rank, key, diag_reg, keywords)
    if features:
        solving |= {"rank": rank, "key": key}
        diag_reg = RIDGES if features.chooses_ridge else diag_reg
    regression, budget = fitting.posed(tiler, x, training, get, stop, features, keywords)
    source = regression.source
    labels = precision.in_float64(training.y).reshape(source.count, *regression.label_shape)
    tested, targets = (None, labels) if validation is None else _checked(validation, source, labels)
    measure = Score.checked(score, targets, labels)
    if measure.metric is None and tested is not None:
        logger.warning(
            'score="log_likelihood" is that of the training set, and ignores `validation`.'
        )
        tested = None
    if tested is None and not features:
        _require_factors(allowed, budget)
    study = (FeatureStudy if features else Study)(
        functions=functions,
        tiler_of=tiler_of,
        x=source.train.x,
        y=labels,
        get=regression.get,
        keywords=placement.owned(keywords),
        ridges=_checked_ridges(diag_reg),
        is_absolute=bool(diag_reg_absolute_scale),
        noise=precision.in_float64(regression.ridge.noise),
        validation=tested,
        score=measure,
        solving=solving,
        budget=budget,
        may_factor=Cholesky in allowed,
        regression=regression,
    )
    logger.info("Searching %d networks. %s", len(functions), study.reason)
    scores = journal.Journal(len(functions), len(study.ridges))
    with contextlib.ExitStack() as stack:
        if folder:
            shown = {"grid": writing.labels(points.axes), "diag_reg": study.ridges}
            stack.enter_context(scores.kept_in(folder, _fingerprint(study), shown))
        bar = stack.enter_context(Progress(len(scores.lacking), source.options.progress, "point"))
        for scored in study.scored(scores.lacking):
            scores.add(*scored)
            bar.advance()
    troubles.tell([(points.label(i), text) for i in sorted(scores.done) for text in scores.done[i]])
    ranking = measure.name, measure.higher_is_better
    return SearchResult(
        scores.scores, points, study.ridges, *ranking, study.reason, study.posterior
    )


def _checked_ridges(diag_reg: object) -> list[float]:
    ridges = np.array(arrays.as_data(diag_reg, "diag_reg"), np.float64, ndmin=1)
    if ridges.ndim > 1 or not ridges.size:
        raise ValueError(
            f"`diag_reg` must be one ridge or a list of them, but has shape {ridges.shape}."
        )
    require_variance(ridges, "diag_reg")
    return ridges.tolist()


def _checked(
    validation: Sequence[object], source: Source, y: np.ndarray
) -> tuple[Validation, np.ndarray]:
    """The validation set, and its labels."""
    is_listed = isinstance(validation, tuple | list) and len(validation) in (2, 3)
    x, given, keywords, *_ = (*validation, {}) if is_listed else (None, None, None)
    if not isinstance(keywords, Mapping):
        raise TypeError(
            "`validation` must be `(x_val, y_val)`, or with keywords of its own, "
            '`(x_val, y_val, {"pattern": (graphs, graphs)})`.'
        )
    examples = source.test(x, keywords, "validation[0]")
    floats = precision.as_floats(given, "validation[1]")
    reports.require_finite(floats, "`validation[1]`")
    shape = (examples.size(source.axis), *y.shape[1:])
    if not shape[0] or [n for n in floats.shape if n != 1] != [n for n in shape if n != 1]:
        raise ValueError(
            f"`validation` has {shape[0]} examples, and labels of shape {floats.shape}, but `y` "
            f"has shape {y.shape}. Give it some examples, and code its labels as `y` is coded."
        )
    return Validation(examples.x, dict(keywords)), precision.in_float64(floats).reshape(shape)


def _require_factors(allowed: list[type], budget: Budget) -> None:
    if Cholesky not in allowed:
        raise ValueError(
            'Leave-one-out scores and the log likelihood need solver="cholesky". Use that, or '
            'pass `validation=(x_val, y_val)` with another score than "log_likelihood".'
        )
    remedy = 'pass `validation=(x_val, y_val)` with another score than "log_likelihood"'
    Cholesky.cost(budget)._replace(remedy=remedy).require_within(budget)


def _fingerprint(study: Study) -> Fingerprint:
    """Our own networks are known by their text. Only a user's code has to be sampled."""
    sources = list(map(study.source, range(len(study.functions))))
    bounds = [source.bound(KERNEL_OF[study.get]) for source in sources if not source.is_closed]
    asked = {name: value for name, value in sources[0].keywords.items() if name != "backend"}
    settings = {
        "networks": [(s.function, s.tiler.keywords) for s in sources if s.is_closed],
        "data": (study.x, study.y, sources[0].train.paired, study.validation, study.score.labels),
        "kernel": (KERNEL_OF[study.get], asked),
        "ridge": (study.ridges, study.is_absolute, study.noise),
        "score": (study.score.name, *(f"{value:.5g}" for value in study.score.samples)),
        "solver": (study.may_factor, study.solving["tolerance"], study.solving["max_passes"]),
    }
    if features := study.regression.features:
        settings["features"] = features.rank, features.key
    return Fingerprint.of(bounds, (), (len(sources),)).extended(settings)
