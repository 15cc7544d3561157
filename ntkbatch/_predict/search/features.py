"""The scores of solver="features". All ridges share a network's normal equations."""

from collections.abc import Iterator

import numpy as np

from ntkbatch._core import accuracy
from ntkbatch._predict.linalg import lapack
from ntkbatch._predict.linalg.normal_equations import RidgePath
from ntkbatch._predict.search.study import Scored, Study
from ntkbatch._predict.solvers import features


class FeatureStudy(Study):
    def scored(self, points: list[int]) -> Iterator[Scored]:
        for point in points:
            scores: np.ma.MaskedArray | Exception
            try:
                scores = self._scores(point)
            except accuracy.NonFiniteError as error:
                scores = error
            yield self._completed(point, scores)

    @property
    def reason(self) -> str:
        if self.noise.ndim:
            return "Each network and ridge is solved by `fit`, since the examples' noise differs."
        return "Each network's features are summed once, and the sums serve all ridges."

    def _scores(self, point: int) -> np.ma.MaskedArray:
        """Masked where `fit` must settle them."""
        scores, budget = np.ma.masked_all(len(self.ridges)), self.budget
        if self.noise.ndim:
            return scores
        regression = self.regression.with_source(self.source(point))
        source, y = regression.source, self.y.reshape(len(self.y), -1)
        phi = features.made(regression, regression.kernel, budget)
        width, columns = phi.rank, budget.columns * len(self.ridges)
        held = RidgePath.peak_bytes(width, budget.columns) + 16 * width * columns
        held += 8 * len(self.score.labels) * columns * (self.score.metric is not None)
        stream = features.streamed(regression, phi, budget, held)
        equations = stream.summed(source.train, y)[0]
        unit = 1 if self.is_absolute else equations.gram.diagonal().sum() / len(y)
        added = np.multiply(self.ridges, unit) + self.noise
        (sound,) = np.nonzero(added > equations.least_shift())
        if not sound.size:
            return scores
        path, shape = RidgePath(equations, added[sound]), (len(sound), y.shape[1])
        if self.score.metric is None:
            scores[sound] = stream.agreed(np.array(path.log_evidences(len(y))))
            return scores
        if self.validation is None:

            def predict(rows: slice, block: np.ndarray) -> np.ndarray:
                return y[rows, None] - path.left_out_errors(block, y[rows]).swapaxes(0, 1)

            predicted = stream.collected(source.train, shape, predict)
        else:
            weights, examples = path.weights(), source.test(*self.validation, "validation")
            predicted = stream.collected(
                examples, shape, lambda _, block: lapack.matmul(block, weights).reshape(-1, *shape)
            )
        scores[sound] = list(map(self.score.of, predicted.swapaxes(0, 1)))
        return scores
