"""What a search calls good."""

import logging
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from ntkbatch._core.spelling import suggestion

Metric: TypeAlias = Callable[[np.ndarray, np.ndarray], object]
"""Of the labels and their predictions, in that order, as in scikit-learn."""

_NAMES = ("mse", "accuracy", "log_likelihood")
_ALIASES = {"mean_squared_error": "mse", "log_marginal_likelihood": "log_likelihood"}


class Score(NamedTuple):
    name: str
    higher_is_better: bool
    labels: np.ndarray
    """Those that are to be predicted."""
    metric: Metric | None
    """None for the log marginal likelihood, which needs no predictions."""
    samples: tuple[float, ...] = ()
    """A user's function on predictions from perfect to poor. They stand for it in a file."""

    @classmethod
    def checked(cls, score: str | Metric, labels: np.ndarray, y: np.ndarray) -> "Score":
        """From the argument of `search`, for a training set with the labels `y`."""
        if callable(score):
            given = cls("score", True, labels, score)
            with np.errstate(all="ignore"):
                samples = tuple(map(given.of, _ever_worse(labels)))
            return given._replace(higher_is_better=_falls(samples), samples=samples)
        name = "_".join(str(score).lower().replace("-", " ").split())
        name = _ALIASES.get(name, name)
        if name not in _NAMES:
            raise ValueError(
                f"{score!r} is not a score. {suggestion(name, _NAMES)} A function of the labels "
                "and their predictions serves too."
            )
        if name == "accuracy":
            return cls(name, True, labels, _accuracy(np.concatenate([y, labels])))
        return cls(name, name != "mse", labels, _mean_squared_error if name == "mse" else None)

    def of(self, predictions: np.ndarray) -> float:
        assert self.metric is not None
        predictions = np.array(predictions, float).reshape(self.labels.shape)
        value = np.asarray(self.metric(self.labels.copy(), predictions))
        if value.size != 1 or value.dtype.kind not in "biufV":
            raise TypeError(
                f"`score` must return one number, but returned {value.dtype} of shape "
                f"{value.shape}. Take the mean over the examples."
            )
        return float(value.item())


def _ever_worse(labels: np.ndarray) -> list[np.ndarray]:
    """Predictions within the range of the labels: they, they with noise, and their opposites."""
    low, high = labels.min(), labels.max()
    high += (high == low) * max(abs(low), 1)
    noise = np.random.default_rng(0).uniform(low, high, labels.shape)
    mixed = [labels + share * (noise - labels) for share in (0, 0.01, 0.7, 1)]
    return [*mixed, low + high - mixed[1]]


def _falls(samples: tuple[float, ...]) -> bool:
    """Whether a score is lower for the worst predictions that it tells from the best."""
    known = [sample for sample in samples if not np.isnan(sample)]
    if worse := [sample for sample in known if not np.isclose(sample, known[0], 1e-9, 0)]:
        return worse[-1] < known[0]
    logging.getLogger("ntkbatch").warning(
        "`score` does not tell good predictions from poor ones, so its highest value is taken as "
        "the best. If it is a loss, negate it."
    )
    return True


def _mean_squared_error(labels: np.ndarray, predictions: np.ndarray) -> float:
    return np.mean((predictions - labels) ** 2).item()


def _accuracy(labels: np.ndarray) -> Metric:
    """The share of examples whose class is right, for the coding that `labels` show."""
    if labels.ndim > 1 and labels.shape[-1] > 1:
        return lambda y, predicted: np.mean(y.argmax(-1) == predicted.argmax(-1))
    if len(classes := np.unique(labels)) != 2:
        raise ValueError(
            'score="accuracy" needs labels with a column for each class, or one column of two '
            f"values, but these have {len(classes):,} values. For classes 0 to k - 1, pass "
            '`np.eye(k)[y]`; for a regression, use score="mse".'
        )
    return lambda y, predicted: np.mean((y > classes.mean()) == (predicted > classes.mean()))
