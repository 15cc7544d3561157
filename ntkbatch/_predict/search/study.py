"""The scores of each network at every ridge, by the cheapest way that gives the answer of `fit`."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ntkbatch._core import accuracy, compat
from ntkbatch._engine import family, troubles
from ntkbatch._engine.family import AnyKernelFn
from ntkbatch._engine.jobs import transfer
from ntkbatch._engine.tiler import Tiler
from ntkbatch._predict import ridge
from ntkbatch._predict.fitting import fit
from ntkbatch._predict.kernels.example_set import ExampleSet
from ntkbatch._predict.kernels.kernel_result import require_matrix
from ntkbatch._predict.kernels.source import Source
from ntkbatch._predict.linalg import shifts, threads
from ntkbatch._predict.posteriors.posterior import Posterior, left_out_errors
from ntkbatch._predict.regression import KERNEL_OF, Regression
from ntkbatch._predict.search.scoring import Score
from ntkbatch._predict.solvers.budget import FACTORING_SHARE, Budget
from ntkbatch._runtime import processes
from ntkbatch._runtime.memory import MemoryBudgetError, format_bytes

_KERNEL_SHARE = 0.5
"""Of what a factorization leaves. The kernels' tiles take the remainder."""
_USUAL_PART = 16
"""More networks at once would save no time, and be lost together in an interruption."""


class Validation(NamedTuple):
    x: object
    keywords: dict[str, object]


class Scored(NamedTuple):
    point: int
    scores: np.ndarray
    messages: list[str]


@dataclasses.dataclass(frozen=True)
class Study:
    """The arguments of `search`, checked. The data are its own."""

    functions: list[AnyKernelFn]
    tiler_of: Callable[[AnyKernelFn], Tiler]
    x: object
    y: np.ndarray
    get: str | None
    keywords: dict[str, object]
    ridges: list[float]
    is_absolute: bool
    noise: np.ndarray
    validation: Validation | None
    score: Score
    solving: dict[str, Any]
    """The options of `fit` that choose and stop its solver."""
    budget: Budget
    may_factor: bool
    regression: Regression
    """That of the first network, without a ridge."""

    def source(self, point: int) -> Source:
        return Source(self.tiler_of(self.functions[point]), self.x, self.keywords)

    def posterior(self, point: int, diag_reg: float, progress: bool | None = None) -> Posterior:
        source = self.source(point)
        quiet = source if progress is None else source.with_options(progress=progress)
        ridged = {"diag_reg": diag_reg, "diag_reg_absolute_scale": self.is_absolute}
        options: dict[str, Any] = ridged | self.solving | source.train_keywords
        return fit(quiet.kernel_fn, self.x, self.y, self.get, noise=self.noise, **options)

    def scored(self, points: list[int]) -> Iterator[Scored]:
        """Each of `points`, in any order. Kernels that float32 spoils are computed again."""
        again: list[int] = []
        for wide in (False, True):
            chosen, again = again if wide else points, []
            if not chosen:
                return
            most = self._points_at_once(wide or self._first.wide)
            functions = [self.functions[point] for point in chosen]
            for part in self._first.family_parts(functions, max(most, 1), KERNEL_OF[self.get]):
                unsettled = []
                for point, scores in self._factored([chosen[i] for i in part], wide, most > 0):
                    if scores is None:
                        again.append(point)
                    elif np.ma.is_masked(scores):
                        unsettled.append((point, scores))
                    else:
                        yield self._completed(point, scores)
                # Only now are the kernels gone, and the whole limit free for `fit`.
                yield from itertools.starmap(self._completed, unsettled)

    @property
    def reason(self) -> str:
        budget = self.budget
        needed = format_bytes(self._least_limit(self._first.wide))
        allowed = f"{budget.limit_origin} allows {format_bytes(budget.limit)}"
        if most := min(self._points_at_once(self._first.wide), len(self.functions)):
            return (
                f"Kernels are computed for up to {most:,} networks at a time, and each is "
                f"factorized once for all ridges. One needs {needed}, and {allowed}."
            )
        why = f" Sharing a factorization needs {needed}, but {allowed}."
        return "Each network and ridge is solved by `fit`." + why * self.may_factor

    @functools.cached_property
    def _first(self) -> Source:
        return self.source(0)

    @property
    def _leaves_out(self) -> bool:
        return self.validation is None and self.score.metric is not None

    def _bytes(self, wide: bool) -> tuple[int, int]:
        """For a factorization, and for one network's kernels."""
        count, columns = self.budget.examples, self.budget.columns
        tested = len(self.score.labels) if self.validation else 0
        predictions = 16 * (count + tested) * columns * len(self.ridges) * bool(tested)
        factorization = shifts.peak_bytes(count, columns, self._leaves_out)
        kernels = (8 if wide else self._first.itemsize) * count * (count + tested)
        return self.budget.resident + factorization + predictions, kernels

    def _least_limit(self, wide: bool) -> int:
        factorization, kernels = self._bytes(wide)
        return math.ceil((factorization + kernels) / FACTORING_SHARE)

    def _points_at_once(self, wide: bool) -> int:
        """0 if not even one network's kernels fit beside their factorization."""
        if not self.may_factor or self._least_limit(wide) > self.budget.limit:
            return 0
        if not family.can_map(self.functions[0], (self.x, self.validation)):
            return 1
        factorization, kernels = self._bytes(wide)
        fitting = int(
            _KERNEL_SHARE * (FACTORING_SHARE * self.budget.limit - factorization) / kernels
        )
        return max(1, min(fitting, max(_USUAL_PART, len(family.groups(self.functions)))))

    def _factored(
        self, part: list[int], wide: bool, fits: bool
    ) -> Iterator[tuple[int, np.ma.MaskedArray | Exception | None]]:
        """Each point's scores, masked where `fit` must settle them. None asks for float64."""
        kernels = None
        if fits:
            with contextlib.suppress(MemoryBudgetError):  # `fit` can leave more room for tiles.
                kernels = self._kernels(part, wide)
        if kernels is None:
            yield from ((point, np.ma.masked_all(len(self.ridges))) for point in part)
            return
        for position, point in enumerate(part):
            source, (train, *cross) = self.source(point), (k[position] for k in kernels)
            require_matrix(train.shape)
            largest = np.finfo(jnp.result_type(float)).max
            if not all(-largest <= k.min() and k.max() <= largest for k in (train, *cross)):
                yield point, accuracy.NonFiniteError(troubles.OVERFLOW)
                continue
            epsilon = source.replace(wide=wide or source.wide).epsilon(train.dtype)
            with threads.for_work(len(train) ** 3):
                scores = self._of_kernels(train, cross[0] if cross else None, epsilon)
            if source.is_shared:  # Other processors may round otherwise, and then choose otherwise.
                data, mask = (processes.of_first(np.array(a)) for a in (scores.data, scores.mask))
                scores = np.ma.array(data, mask=mask)
            yield point, None if scores.mask.any() and source.can_widen and not wide else scores

    def _kernels(self, part: list[int], wide: bool) -> list[np.ndarray]:
        """Those of the training set and of any validation set, each stacked over `part`."""
        source, name = self.source(part[0]), KERNEL_OF[self.get]
        wide = wide or source.wide
        sets: list[tuple[ExampleSet, ExampleSet | None]] = [(source.train, None)]
        if self.validation is not None:
            sets.append((source.test(*self.validation, "validation"), source.train))
        made: list[np.ndarray] = []
        with compat.enable_x64(True) if wide else contextlib.nullcontext():
            for first, second in sets:
                rest = self.budget.limit - self.budget.resident - sum(k.nbytes for k in made)
                limited = source.with_options(memory_limit=rest, progress=False)
                if len(part) == 1:
                    made.append(np.asarray(limited.kernels((name,), first, second)[name])[None])
                    continue
                functions = [self.functions[point] for point in part]
                made.append(
                    transfer.to_numpy(limited.family_kernels(functions, name, first, second))
                )
        return made

    def _of_kernels(
        self, train: np.ndarray, cross: np.ndarray | None, epsilon: float
    ) -> np.ma.MaskedArray:
        y, side = self.y.reshape(len(self.y), -1), len(self.y)
        diagonal, scores = train.diagonal().astype(np.float64), np.ma.masked_all(len(self.ridges))
        if not diagonal.mean() > np.finfo(jnp.result_type(float)).tiny:
            return scores
        added = np.array(self.ridges) * (1 if self.is_absolute else diagonal.mean())
        own_error = 4 * np.finfo(np.float64).eps * diagonal.sum()
        floor = max(ridge.rounding_floor(side, epsilon) * diagonal.max(), own_error)
        reduced = shifts.Reduced(train, self.noise, y)
        sound = itertools.dropwhile(
            lambda index: not reduced.is_definite(added[index] - floor), np.argsort(added)
        )
        trusted = {}
        for index in sound:
            weights, log_determinant, inverse = reduced.solve(added[index], self._leaves_out)
            if ridge.doubt(epsilon, diagonal[:, None], weights, y) > ridge.DOUBT_WORTH_FLOAT64:
                continue
            if cross is not None:
                trusted[index] = weights
            elif inverse is not None:
                scores[index] = self.score.of(y - weights / inverse[:, None])
            else:
                volume = log_determinant + side * math.log(2 * math.pi)
                scores[index] = -((y * weights).sum() + y.shape[1] * volume) / 2
        if cross is not None and trusted:
            predicted = shifts.product(cross, np.hstack(list(trusted.values())))
            scores[list(trusted)] = list(map(self.score.of, np.hsplit(predicted, len(trusted))))
        return scores

    def _completed(self, point: int, known: np.ma.MaskedArray | Exception) -> Scored:
        if isinstance(known, Exception):
            return Scored(point, np.full(len(self.ridges), np.nan), [troubles.failure(known)])
        scores, messages = known.filled(np.nan), []
        for index in np.flatnonzero(known.mask):
            with troubles.watched() as outcome:
                scores[index] = self._by_fit(point, self.ridges[index])
            messages += [f"With diag_reg={self.ridges[index]:g}: {m}" for m in outcome.messages]
        return Scored(point, scores, messages)

    def _by_fit(self, point: int, diag_reg: float) -> float:
        posterior = self.posterior(point, diag_reg, progress=False)
        if self.validation is not None:
            predicted = posterior.mean(self.validation.x, **self.validation.keywords)
            return self.score.of(np.asarray(predicted))
        if self.score.metric is None:
            return float(posterior.log_marginal_likelihood())
        return self.score.of(self.y - np.asarray(left_out_errors(posterior)).reshape(self.y.shape))
