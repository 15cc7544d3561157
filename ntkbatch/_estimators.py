"""The estimators of `ntkbatch.sklearn`: scikit-learn's conventions around `fit`."""

import contextlib
import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from ntkbatch import predict, stax
from ntkbatch._core import arguments, arrays, cache
from ntkbatch._core.types import TreeDef
from ntkbatch._layers.combinators import as_layer
from ntkbatch._network.kernel_fn import KernelFn

_KEPT_STRUCTURES = 32


class NeuralKernelEstimator(BaseEstimator):
    posterior_: predict.Posterior

    def __init__(
        self,
        depth: int = 3,
        W_std: float = 2**0.5,
        b_std: float | None = 0.1,
        get: str | None = "ntk",
        diag_reg: float | None = None,
        *,
        network: object = None,
        input_shape: Sequence[int] | None = None,
        solver: str = "auto",
        memory_limit: int | float | str | None = None,
        fit_options: dict[str, Any] | None = None,
    ) -> None:
        self.depth = depth
        self.W_std = W_std
        self.b_std = b_std
        self.get = get
        self.diag_reg = diag_reg
        self.network = network
        self.input_shape = input_shape
        self.solver = solver
        self.memory_limit = memory_limit
        self.fit_options = fit_options

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "posterior_")

    def _kernel_fn(self) -> Callable[..., object]:
        if callable(self.network):
            return self.network
        if self.network is not None:
            return as_layer(self.network, "`network`").kernel_fn
        if (depth := arguments.integer("depth", self.depth)) < 0:
            raise ValueError(f"`depth` counts hidden layers, so is at least 0, but is {depth}.")
        dense = stax.Dense(1, self.W_std, self.b_std)
        return stax.serial(*[dense, stax.Relu()] * depth, dense).kernel_fn

    def _input_checks(self) -> dict[str, object]:
        """A mask may be NaN or infinite, and `fit` then checks the entries that it leaves."""
        return {
            "accept_sparse": "csr",
            "allow_nd": True,
            "dtype": (np.float64, np.float32),
            "ensure_all_finite": (self.fit_options or {}).get("mask_constant") is None,
        }

    def _training_set(self, X: object, y: object, **checks: bool) -> tuple[np.ndarray, np.ndarray]:
        self.__dict__.pop("posterior_", None)  # If this fit fails, the last one must not answer.
        X, labels = validate_data(self, X, y, **self._input_checks(), **checks)
        x = np.asarray(arrays.as_data(X, "X"))
        self._given_shape = x.shape[1:]
        self.input_shape_ = self._example_shape(x.shape[1:])
        return x.reshape(len(x), *self.input_shape_), labels

    def _example_shape(self, given: tuple[int, ...]) -> tuple[int, ...]:
        if self.network is None:
            return (math.prod(given),)
        if self.input_shape is None:
            return given
        shape = arguments.sizes("input_shape", self.input_shape)
        if math.prod(shape) != math.prod(given):
            raise ValueError(
                f"`input_shape` is {shape}, but an example of X has {math.prod(given)} entries. "
                "Give the shape of one example, such as (height, width, channels)."
            )
        wanted, found = ({1, *np.cumprod(sizes)} for sizes in (shape, given))
        if not (wanted <= found or found <= wanted):
            raise ValueError(
                f"`input_shape` is {shape}, which would scramble X's examples of shape {given}. It "
                "can only split or join their axes, so transpose X first."
            )
        return shape

    def _fit(self, x: np.ndarray, targets: np.ndarray) -> Self:
        options: dict[str, Any] = {"solver": self.solver, "memory_limit": self.memory_limit}
        options |= {} if self.diag_reg is None else {"diag_reg": self.diag_reg}
        kernel_fn = self._kernel_fn()
        try:
            self.posterior_ = predict.fit(
                kernel_fn, x, targets, self.get, **options, **(self.fit_options or {})
            )
        except ValueError as error:
            if self.network is not None and x.ndim == 2 and "spatial" in str(error):
                error.add_note("If the rows of X are images, give their shape as `input_shape=`.")
            raise
        if isinstance(kernel_fn, KernelFn):
            _kept_programs(cache.structure_of(kernel_fn))[:] = _programs_of(kernel_fn)
        return self

    def _test_set(self, X: object) -> np.ndarray:
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, **self._input_checks())
        x = np.asarray(arrays.as_data(X, "X"))
        if x.shape[1:] not in (self._given_shape, self.input_shape_):
            raise ValueError(
                f"X has examples of shape {x.shape[1:]}, but the estimator was fitted on "
                f"{self._given_shape}. Give both sets one shape."
            )
        return x.reshape(len(x), *self.input_shape_)


@functools.lru_cache(_KEPT_STRUCTURES)
def _kept_programs(structure: TreeDef) -> list[cache.ProgramCache]:
    """Programs are freed with their last network, and a search drops each before it comes back."""
    return []


def _programs_of(kernel_fn: KernelFn) -> list[cache.ProgramCache]:
    """Those of the engine, and those of the network itself."""
    layer = kernel_fn.layer
    return [
        cache.programs_for(kernel_fn, cache.structure_of(kernel_fn)),
        cache.programs_for(layer, (KernelFn, cache.structure_of(layer))),
    ]


class NeuralKernelRegressor(MultiOutputMixin, RegressorMixin, NeuralKernelEstimator):
    """An infinitely wide network, trained to convergence on the mean squared error.

    Args:
        depth: The number of hidden layers, each a Dense and a Relu. A last Dense follows them.
        W_std: Standard deviation of the weights, before the division by sqrt(fan-in).
        b_std: Standard deviation of the biases, or None for no biases.
        get: "ntk", "nngp" or "ntkgp", as for `fit`.
        diag_reg: The ridge, in units of the kernel's mean diagonal. None leaves it to `fit`.
        network: A `stax` network or any `kernel_fn`, in place of `depth`, `W_std` and `b_std`.
        input_shape: The shape in which `network` reads each example, such as (28, 28, 1).
        solver: As for `fit`.
        memory_limit: As for `fit`.
        fit_options: Further keywords for `fit`, such as `rank` or `compute_dtype`.

    Attributes:
        posterior_: What `fit` returned.
        input_shape_: The shape in which that takes an example.

    Example:
        >>> from ntkbatch.sklearn import NeuralKernelRegressor
        >>> x = np.linspace(-1, 1, 20)[:, None]
        >>> model = NeuralKernelRegressor(depth=1, b_std=0.5).fit(x, x[:, 0] ** 2)
        >>> print(model.predict([[0.5]]).round(2))
        [0.25]
    """

    def fit(self, X: object, y: object) -> Self:
        """Trains on the examples `X` and the targets `y`, of shape (n,) or (n, outputs).

        Returns:
            The estimator.
        """
        return self._fit(*self._training_set(X, y, multi_output=True, y_numeric=True))

    def predict(
        self, X: object, return_std: bool = False
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """The network's mean output at `X`.

        Returns:
            A target for each example. With `return_std`, also its standard deviation without
            noise, in the same shape.
        """
        x = self._test_set(X)
        mean = np.array(self.posterior_.mean(x), float)
        if not return_std:
            return mean
        std = np.sqrt(np.asarray(self.posterior_.variance(x), float))
        return mean, np.broadcast_to(std, mean.T.shape).T.copy()


class NeuralKernelClassifier(ClassifierMixin, NeuralKernelEstimator):
    """An infinitely wide network, trained on the mean squared error to centred one-hot targets.

    The arguments and attributes are those of `NeuralKernelRegressor`.

    Attributes:
        classes_: The labels, in order.

    Example:
        >>> from ntkbatch.sklearn import NeuralKernelClassifier
        >>> model = NeuralKernelClassifier().fit([[-1.0], [1.0]], ["left", "right"])
        >>> print(model.predict([[0.7]]))
        ['right']
    """

    def fit(self, X: object, y: object) -> Self:
        """Trains on the examples `X` and their labels `y`, which may be of any type.

        Returns:
            The estimator.
        """
        x, labels = self._training_set(X, y)
        self.classes_, indices = _classes(labels)
        count = len(self.classes_)
        if count == 2:
            return self._fit(x, 2.0 * indices - 1)
        return self._fit(x, (indices[:, None] == np.arange(count)) - 1 / count)

    def decision_function(self, X: object) -> np.ndarray:
        """The network's mean outputs at `X`.

        Returns:
            A score for each example and class. For two classes, one for each example, which is
            positive for the second class.
        """
        x = self._test_set(X)
        return np.array(self.posterior_.mean(x), float)

    def predict(self, X: object) -> np.ndarray:
        """The class with the highest score.

        Returns:
            A label for each example.
        """
        scores = self.decision_function(X)
        return self.classes_[(scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(1)]


def _classes(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct labels, sorted if they have an order, and the place of each among them."""
    if labels.dtype == object and all(isinstance(label, numbers.Real) for label in labels):
        labels = np.array(labels.tolist())
    if labels.dtype.kind == "f":
        check_classification_targets(labels)  # Refuses the targets of a regression.
    if labels.dtype != object:
        return np.unique(labels, return_inverse=True)
    distinct = list(dict.fromkeys(labels))
    with contextlib.suppress(TypeError):
        distinct = sorted(distinct)
    place = {label: index for index, label in enumerate(distinct)}
    return np.fromiter(distinct, object), np.array([place[label] for label in labels])
