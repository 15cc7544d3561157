"""The solver on approximate features Φ, whose time is linear in the number of examples.

With R the ridge, it factorizes A = Φᵀ R⁻¹ Φ + I, the precision of the features' weights.
"""

import weakref
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from ntkbatch._core import compat
from ntkbatch._core.types import AnyArray
from ntkbatch._features.feature_map import FeatureMap
from ntkbatch._predict import ridge
from ntkbatch._predict.kernels import feature_stream
from ntkbatch._predict.kernels.example_set import ExampleSet
from ntkbatch._predict.kernels.feature_stream import FeatureStream
from ntkbatch._predict.kernels.source import Name
from ntkbatch._predict.linalg import lapack, normal_equations, triangle
from ntkbatch._predict.linalg.normal_equations import NormalEquations, RidgePath
from ntkbatch._predict.numerics import host, precision
from ntkbatch._predict.numerics.precision import Precise, in_float64
from ntkbatch._predict.regression import Regression
from ntkbatch._predict.solvers.budget import FACTORING_SHARE, Budget
from ntkbatch._predict.solvers.protocol import MemoryNeed, Solver, require_covariance_room
from ntkbatch._predict.variances import Variances, beyond_features
from ntkbatch._runtime.memory import format_bytes

RIDGES = tuple(float(f"{10 ** (power / 2):.0e}") for power in range(-16, 3))
"""Those that the default is chosen from: 1e-8, 3e-8, ..., 10."""
_LEFT_OUT, _LEFT_OUT_AT_ONCE = 2048, 256
"""So many examples are each predicted from all the others, to choose it."""


class _Prior(NamedTuple):
    """What the variance of "ntk" needs of the networks' start."""

    feature_map: FeatureMap
    """The NNGP's, Ξ."""
    cross: np.ndarray
    """Ξᵀ R⁻¹ Φ."""


_priors: "weakref.WeakKeyDictionary[Features, _Prior]" = weakref.WeakKeyDictionary()


class Features(Solver):
    name, is_exact = "features", False
    _children = (
        *("weights", "feature_map", "lower", "moments", "mean_diagonal"),
        *("diag_reg", "jitter", "log_likelihood", "y"),
    )
    feature_map: FeatureMap
    lower: tuple[Precise, ...]
    """The factor of A, as `triangle` lays it out."""
    moments: Precise
    """Φᵀ R⁻¹ y."""
    mean_diagonal: Precise
    """That of Φ Φᵀ, of shape (1,)."""
    diag_reg: Precise
    log_likelihood: Array
    y: Precise

    @classmethod
    def cost(cls, budget: Budget) -> MemoryNeed:
        """The least that it could be. The map's own size is known once it is made."""
        width = min(budget.rank, budget.examples)
        return need(budget, width, triangle.peak_bytes(width) + 4 * width**2)

    @classmethod
    def fit(cls, regression: Regression, y: Precise, budget: Budget, repair: bool) -> Self:
        assert regression.features is not None
        phi = made(regression, regression.kernel, budget)
        given = None if regression.features.chooses_ridge else regression.ridge.diag_reg
        return cls._with_map(phi, given, regression, y, budget)

    @classmethod
    def _with_map(
        cls,
        phi: FeatureMap,
        given: Precise | None,
        regression: Regression,
        y: Precise,
        budget: Budget,
    ) -> Self:
        """`given` is `diag_reg`, or None to choose it."""
        count, width, labels = budget.examples, phi.rank, in_float64(y)
        held, kept = triangle.peak_bytes(width), np.zeros(0, int)
        if given is None:
            kept = np.random.default_rng(0).choice(count, min(count, _LEFT_OUT), replace=False)
            held = RidgePath.peak_bytes(width, budget.columns) + len(kept) * width * budget.itemsize
        stream = streamed(regression, phi, budget, held)
        equations, sample = stream.summed(regression.source.train, labels, kept=kept)
        unit = equations.gram.diagonal().sum() / count
        if given is None:
            diag_reg = _best_ridge(regression, equations, unit, sample, labels[kept], stream)
        else:
            diag_reg = float(in_float64(given))
        del sample
        return cls._solved(phi, equations, unit, diag_reg, regression, y, stream)

    @classmethod
    def _solved(
        cls,
        phi: FeatureMap,
        equations: NormalEquations,
        unit: float,
        diag_reg: float,
        regression: Regression,
        y: Precise,
        stream: FeatureStream,
    ) -> Self:
        """From the sums without R, which it uses up."""
        labels, floor, jitter = in_float64(y), equations.least_shift(), 0.0
        if not _noises(regression, diag_reg, unit, jitter).min() > floor:
            jitter = float(
                np.float32(max(ridge.LEAST_JITTER, 10 * floor / (unit or 1)))
            )  # As kept.
        noises = _noises(regression, diag_reg, unit, jitter)
        if regression.ridge.noise.shape:  # R follows from the mean diagonal, so this comes second.
            equations.gram.rows.clear()
            equations, scale = stream.summed(regression.source.train, labels, noises**-0.5)[0], 1
        else:
            scale = 1 / noises[0]
        gram, moments = equations.gram, scale * equations.moments
        gram.rescale(scale, 1)
        gram.factorize()
        ridge.report_jitter(jitter)
        weights = stream.agreed(triangle.solve(gram.rows, moments))
        misfit = scale * equations.squares - (moments * weights).sum()
        volume = 2 * np.log(gram.diagonal()).sum() + np.log(noises).sum()
        likelihood = normal_equations.log_evidence(misfit, volume, *labels.shape)
        return cls(
            weights=precision.rounded(_kept(weights)),
            feature_map=phi,
            lower=gram.released(_kept),
            moments=_kept(moments),
            mean_diagonal=_kept(np.array([unit])),
            diag_reg=_kept(np.array(diag_reg)),
            jitter=precision.put(np.array(jitter, np.float32)),
            log_likelihood=precision.rounded(_kept(np.array(likelihood))),
            y=y,
        )

    def extended(self, regression: Regression, y: Precise, budget: Budget, repair: bool) -> Self:
        """With the same features and `diag_reg`."""
        phi, old, source = self.feature_map, self.y.shape[0], regression.source
        budget = budget._replace(resident=budget.resident - feature_stream.nbytes(phi))
        if regression.ridge.noise.shape:
            return self._with_map(phi, self.diag_reg, regression, y, budget)
        width, noise, labels = phi.rank, self._noises(regression)[0], in_float64(y)
        stream = streamed(regression, phi, budget, triangle.peak_bytes(width))
        equations = stream.summed(source.train.take(slice(old, None), source.axis), labels[old:])[0]
        unit = (equations.gram.diagonal().sum() + old * in_float64(self.mean_diagonal)[0]) / len(
            labels
        )
        equations.gram.add_square(self.lower, noise)
        equations.gram.rescale(1, -noise)
        equations.moments += noise * in_float64(self.moments)
        equations.squares += (labels[:old] ** 2).sum()
        return self._solved(
            phi, equations, unit, float(in_float64(self.diag_reg)), regression, y, stream
        )

    def resident_bytes(self) -> int:
        return super().resident_bytes() + feature_stream.nbytes(_priors.get(self))

    def mean(self, regression: Regression, test: ExampleSet) -> AnyArray:
        if compat.is_tracing():
            return lapack.matmul(self.feature_map(test.x), precision.rounded(self.weights))
        source = regression.source
        stream = FeatureStream.within(source, [self.feature_map], Budget.of(source).limit)
        weights = in_float64(self.weights)
        means = stream.collected(test, weights.shape[1:], lambda _, f: lapack.matmul(f, weights))
        return means.astype(jnp.result_type(float))

    def variances(self, regression: Regression, test: ExampleSet, budget: Budget) -> Variances:
        return self._variances(regression, test, budget, joint=False)

    def covariance(self, regression: Regression, test: ExampleSet, budget: Budget) -> Variances:
        return self._variances(regression, test, budget, joint=True)

    def _variances(
        self, regression: Regression, test: ExampleSet, budget: Budget, joint: bool
    ) -> Variances:
        """That of the features' model is Sᵀ S, for a root S with a column for each point."""
        source, maps, prior = regression.source, [self.feature_map], None
        if not regression.is_bayesian:
            _require_untraced('The variance of get="ntk"', ', or use get="ntkgp"')
            before = self.resident_bytes()
            prior = self._prior(regression, budget)
            budget = budget._replace(resident=budget.resident + self.resident_bytes() - before)
            maps.append(prior.feature_map)
        count, width = test.size(source.axis), maps[-1].rank
        room = budget.limit - budget.resident
        if joint:  # In float64, with eigenvectors.
            room = require_covariance_room(count, 16 * count * width + 32 * count**2, budget)

        def parts(lower: tuple[Precise, ...], *features: Any) -> Any:
            """Sᵀ and the prior's features, or for variances their squared lengths."""
            if prior is None:
                root = triangle.half_solve(lower, features[0].T).T
            else:
                weights = triangle.solve(lower, features[0].T)
                root = features[1] - lapack.matmul(prior.cross, weights).T
            both = host.namespace(root).stack([root, features[-1]], 1)
            return both if joint else (both**2).sum(-1)

        if compat.is_tracing():
            found = precision.call(parts, self.lower, self.feature_map(test.x))
        else:
            stream = FeatureStream.within(
                source, maps, room - triangle.row_bytes(self.feature_map.rank)
            )
            shape = (2, width) if joint else (2,)
            found = stream.collected(test, shape, lambda _, *features: parts(self.lower, *features))
        name = regression.kernel if regression.is_bayesian else "nngp"
        exact = source.with_options(memory_limit=max(room, budget.least_tile, 1), progress=False)
        if joint:
            kernel = host.floats(exact.kernels((name,), test, None)[name])
        else:
            kernel = host.near(exact.diagonal(name, test))
        return beyond_features(kernel, found[:, 0], found[:, 1])

    def _prior(self, regression: Regression, budget: Budget) -> _Prior:
        if self not in _priors:
            xi, width = made(regression, "nngp", budget), self.feature_map.rank
            shape, noises = (xi.rank, width), self._noises(regression)
            held = 8 * shape[0] * shape[1] + feature_stream.nbytes(xi)
            what = f'The variance of get="ntk" at rank {width:,}'
            room = room_beside(need(budget, width, held, what), budget)
            stream = FeatureStream.within(regression.source, [self.feature_map, xi], room)
            cross = np.zeros(shape, order="F")
            for rows, (own, start) in stream.blocks(regression.source.train):
                lapack.add_product(cross, 1, start.T, (own / noises[rows, None]).T, trans_b=1)
            if stream.is_shared:
                normal_equations.sum_over_processes(cross)
            _priors[self] = _Prior(xi, cross)
        return _priors[self]

    def log_marginal_likelihood(self) -> Array:
        return self.log_likelihood

    def left_out_errors(self, regression: Regression, budget: Budget) -> Array:
        _require_untraced("The leave-one-out error", "")
        labels, noises = in_float64(self.y), self._noises(regression)
        weights = triangle.solve(self.lower, in_float64(self.moments))

        def errors(rows: slice, features: np.ndarray) -> np.ndarray:
            leverages = (triangle.half_solve(self.lower, features.T) ** 2).sum(0) / noises[rows]
            fitted = lapack.matmul(features, weights)
            return normal_equations.left_out(labels[rows], fitted, leverages)

        room = budget.limit - budget.resident - triangle.row_bytes(len(weights))
        stream = FeatureStream.within(regression.source, [self.feature_map], room)
        found = stream.collected(regression.source.train, labels.shape[1:], errors)
        return precision.put(found.astype(jnp.result_type(float)))

    def _noises(self, regression: Regression) -> np.ndarray:
        diag_reg, unit = in_float64(self.diag_reg), in_float64(self.mean_diagonal)[0]
        return _noises(regression, float(diag_reg), unit, float(self.jitter))


def need(budget: Budget, width: int, held: int, what: str = "") -> MemoryNeed:
    """For `held` bytes, beside the labels and the least block of features."""
    labels = 4 * 8 * budget.examples * budget.columns
    needed = budget.resident + held + labels + feature_stream.least_bytes(width)
    summary = f"{what or f'Fitting {width:,} features'} needs {format_bytes(needed)} and some slack"
    return MemoryNeed(int(needed / FACTORING_SHARE) + 1, summary, "lower `rank`")


def room_beside(needed: MemoryNeed, budget: Budget) -> int:
    """What is left for blocks of features. The slack is the allocator's."""
    needed.require_within(budget)
    return budget.limit - int((1 + FACTORING_SHARE) / 2 * needed.least_limit)


def made(regression: Regression, name: Name, budget: Budget) -> FeatureMap:
    assert regression.features is not None
    room = room_beside(need(budget, 0, 0, "Making the features"), budget)
    return feature_stream.made(regression.source, name, regression.features, room)


def streamed(regression: Regression, phi: FeatureMap, budget: Budget, held: int) -> FeatureStream:
    """Through `phi`, which does not yet count as resident, beside `held` further bytes."""
    needed = need(budget, phi.rank, held + feature_stream.nbytes(phi))
    return FeatureStream.within(regression.source, [phi], room_beside(needed, budget))


def _best_ridge(
    regression: Regression,
    equations: NormalEquations,
    unit: float,
    features: np.ndarray,
    y: np.ndarray,
    stream: FeatureStream,
) -> float:
    """The `diag_reg` with the least leave-one-out error on some of the examples."""
    unit, noise = unit or 1, in_float64(regression.ridge.noise).mean()
    ridges = [ridge for ridge in RIDGES if ridge * unit > equations.least_shift()]
    path, errors = RidgePath(equations, np.multiply(ridges, unit) + noise), np.zeros(len(ridges))
    step = min(_LEFT_OUT_AT_ONCE, stream.rows)
    for rows in (slice(start, start + step) for start in range(0, len(y), step)):
        errors += (path.left_out_errors(features[rows], y[rows]) ** 2).sum((1, 2))
    return ridges[stream.agreed(errors).argmin()] * (unit if regression.ridge.absolute else 1)


def _noises(regression: Regression, diag_reg: float, unit: float, jitter: float) -> np.ndarray:
    """The diagonal of R, for a kernel whose mean diagonal is `unit`."""
    added = diag_reg * (1 if regression.ridge.absolute else unit) + jitter * (unit or 1)
    return np.broadcast_to(added + in_float64(regression.ridge.noise), regression.source.count)


def _require_untraced(what: str, otherwise: str) -> None:
    if compat.is_tracing():
        raise ValueError(
            f'{what} from solver="features" takes a pass over the training set, which cannot run '
            f"under `jit`, `vmap` or `grad`. Ask for it outside them{otherwise}."
        )


def _kept(array: np.ndarray) -> Precise:
    return precision.as_floats(array, "features")
