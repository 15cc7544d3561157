"""What a search found."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ntkbatch._engine.grid import Grid
from ntkbatch._predict.posteriors.posterior import Posterior

if TYPE_CHECKING:
    import xarray


class SearchResult:
    """What `search` returns.

    Attributes:
        scores: A NumPy array with an axis for each keyword of the grid, or one for a list of
            points, and then one for `diag_reg`. It is NaN where a point could not be solved.
        reason: How they were computed, and in how much memory.

    Example:
        >>> x, y, grid = [[1.0], [2.0], [3.0]], [2.0, 4.0, 6.0], {"b_std": [0, 9]}
        >>> found = nb.predict.search(lambda b_std: stax.Dense(1, 1, b_std), grid, x, y)
        >>> found
        <SearchResult of 2 x 1 scores, the best at b_std=0, diag_reg=0.0001>
        >>> print(found.posterior.mean([[5.0]]).round(2))
        [10.]
    """

    def __init__(
        self,
        scores: np.ndarray,
        grid: Grid,
        ridges: list[float],
        name: str,
        higher_is_better: bool,
        reason: str,
        fit: Callable[[int, float], Posterior],
    ) -> None:
        self.scores, self.reason = scores.reshape(*grid.shape, len(ridges)), reason
        self._grid, self._ridges, self._name, self._fit = grid, ridges, name, fit
        self._higher_is_better = higher_is_better
        self._place: tuple[int, int] | None = None
        if not np.isnan(scores).all():
            best = np.nanargmax(scores if higher_is_better else -scores)
            self._place = divmod(int(best), len(ridges))

    @property
    def best(self) -> dict[str, object]:
        """Each keyword, and "diag_reg", with its value at the best score. Of equals, the first."""
        point, ridge = self._best_place()
        return self._grid.points[point] | {"diag_reg": self._ridges[ridge]}

    @property
    def best_score(self) -> float:
        """The score at `best`."""
        return self.scores.reshape(-1, len(self._ridges))[self._best_place()].item()

    @functools.cached_property
    def posterior(self) -> Posterior:
        """The `Posterior` of the training set at `best`. It is fitted when first asked for."""
        point, ridge = self._best_place()
        return self._fit(point, self._ridges[ridge])

    def to_xarray(self) -> "xarray.DataArray":
        """The scores with labelled axes. It needs the extra "xarray".

        Returns:
            A `DataArray`. For a list of points, each keyword is a coordinate of the axis "point".

        Example:
            >>> grid, x = {"W_std": [1.0, 2.0]}, np.eye(3)
            >>> nb.predict.search(lambda W_std: stax.Dense(1, W_std), grid, x, x).to_xarray().dims
            ('W_std', 'diag_reg')
        """
        try:
            import xarray
        except ImportError as error:
            raise ImportError(
                '`to_xarray` needs xarray. Install ntkbatch with its "xarray" extra, as in '
                '`pip install ".[xarray]"`.'
            ) from error
        grid = self._grid
        if grid.product_of is None:
            coords = {k: ("point", _labels([p[k] for p in grid.points])) for k in grid.points[0]}
        else:
            coords = {name: (name, _labels(values)) for name, values in grid.product_of.items()}
        coords["diag_reg"] = "diag_reg", np.array(self._ridges)
        return xarray.DataArray(self.scores.copy(), coords, [*grid.axes, "diag_reg"], self._name)

    def _best_place(self) -> tuple[int, int]:
        if self._place is None:
            raise ValueError("Every score is NaN, so none is the best. The warnings say why.")
        return self._place

    def __getstate__(self) -> dict[str, object]:
        return {
            "scores": self.scores,
            "points": self._grid.points,
            "axes": self._grid.product_of,
            "diag_reg": self._ridges,
            "score": self._name,
            "higher_is_better": self._higher_is_better,
            "reason": self.reason,
            "posterior": self._place and self.posterior,
        }

    def __repr__(self) -> str:
        where = "all NaN"
        if self._place is not None:
            point, ridge = self._grid.label(self._place[0])[1:-1], self._ridges[self._place[1]]
            where = f"the best at {point}, diag_reg={ridge:g}"
        return f"<SearchResult of {' x '.join(map(str, self.scores.shape))} scores, {where}>"


def unpickled(**fields: Any) -> SearchResult:
    """The inverse of `SearchResult.__getstate__`."""
    grid, posterior = Grid(fields["points"], fields["axes"]), fields["posterior"]
    ranking = fields["score"], fields["higher_is_better"]
    scores = fields["scores"].reshape(len(grid.points), -1)
    return SearchResult(
        scores, grid, fields["diag_reg"], *ranking, fields["reason"], lambda *_: posterior
    )


def _labels(values: list[object]) -> np.ndarray:
    """One entry for each value, also where a value is a sequence, such as a filter's shape."""
    if all(isinstance(v, int | float) for v in values) or all(isinstance(v, str) for v in values):
        return np.array(values)
    return np.fromiter(values, object)
