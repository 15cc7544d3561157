"""A fitted kernel regression, and reading one from a file."""

import math
import os
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ntkbatch._core import compat
from ntkbatch._core.node import Node
from ntkbatch._core.types import Scalar
from ntkbatch._engine.batch import tiler_of
from ntkbatch._engine.tiler import Tiler
from ntkbatch._features.feature_map import FeatureMap
from ntkbatch._predict.attempts import Task
from ntkbatch._predict.kernels import kernel_argument
from ntkbatch._predict.kernels.source import Source
from ntkbatch._predict.numerics import precision
from ntkbatch._predict.posteriors import archive, draws, growth, questions
from ntkbatch._predict.regression import Regression
from ntkbatch._predict.solvers import deferred
from ntkbatch._predict.solvers.budget import Budget
from ntkbatch._predict.solvers.deferred import Deferred
from ntkbatch._predict.solvers.protocol import Solver


class Posterior(Node):
    """What `fit` and `load` return. It is a pytree, and can be passed to and from `jit`.

    Attributes:
        reason: Why its solver was chosen.

    Example:
        >>> posterior = nb.predict.fit(stax.Dense(1).kernel_fn, [[1.0], [2.0]], [2.0, 4.0], "nngp")
        >>> posterior
        <Posterior get='nngp' solver='cholesky' weights=(2, 1)>
        >>> jax.jit(nb.predict.Posterior.mean)(posterior, jnp.ones((3, 1))).shape
        (3,)
    """

    _children = ("_regression", "_solver")
    _regression: Regression
    _solver: Solver | Deferred
    reason: str

    def __init__(self) -> None:
        raise TypeError("A Posterior comes from `fit` or `load`.")

    @property
    def get(self) -> str | None:
        """Which posterior it is."""
        return self._regression.get

    @property
    def solver(self) -> str:
        """The solver's name: "cholesky", "cg" or "features"."""
        return self._solver.name

    @property
    def weights(self) -> Array:
        """(K + ridge)⁻¹ y, shaped like the labels. For "features", a label for each feature."""
        return self._regression.like_labels(precision.rounded(self._solver.weights))

    @property
    def diag_reg(self) -> Array:
        """The one that `fit` was given, or that the solver "features" chose."""
        own = getattr(self._solver, "diag_reg", None)
        return precision.rounded(self._regression.ridge.diag_reg if own is None else own)

    @property
    def feature_map(self) -> FeatureMap | None:
        """For "features", the map `phi`, with `mean(x)` = `phi(x) @ weights`. Otherwise None."""
        return getattr(self._solver, "feature_map", None)

    @property
    def jitter(self) -> Scalar:
        """What had to be added to the kernel's diagonal, as a share of it. Usually 0."""
        return self._solver.jitter

    @property
    def residual(self) -> Array | None:
        """For "cg", the largest `|y - (K + ridge) w| / |y|` of any output. Otherwise None."""
        return self._solver.residual

    @property
    def passes(self) -> Array | None:
        """For "cg", how many times the kernel was multiplied. Otherwise None."""
        return self._solver.passes

    @property
    def converged(self) -> bool | Array:
        """False if "cg" stopped above its tolerance."""
        return self.residual is None or self.residual <= self._regression.stop.tolerance

    def mean(self, x: object, **keywords: object) -> Array:
        """The prediction at the inputs `x`.

        `keywords` are those that go with `x`, such as `pattern=(graphs, graphs)`.

        Returns:
            A label for each input.

        Example:
            >>> posterior = nb.predict.fit(stax.Dense(1).kernel_fn, [[1.0]], [2.0])  # A line.
            >>> print(posterior.mean([[3.0], [-1.0]]).round(2))
            [ 6. -2.]
        """
        test = self._regression.source.test(x, keywords, "x")
        if isinstance(self._solver, Deferred):
            return self._solver.predict(self._regression, Task(questions.mean), test)
        return questions.mean(self._regression, self._solver, test)

    def variance(self, x: object, **keywords: object) -> Array:
        """The variance of each output at the inputs `x`, without noise.

        With the solver "cg" it takes a solve, like that of `fit`, for each few hundred inputs.
        With "features" it includes the part of the prior that the features leave out.

        Returns:
            An array of shape (len(x),).

        Example:
            >>> kernel_fn = stax.Dense(1).kernel_fn
            >>> posterior = nb.predict.fit(kernel_fn, [[1.0]], [2.0], "nngp", noise=1.0)
            >>> print(posterior.variance([[1.0], [2.0]]).round(2))
            [0.5 2. ]
        """
        source = self._regression.source
        test = source.test(x, keywords, "x")
        return self._answer(questions.variance, test) if test.size(source.axis) else jnp.zeros(0)

    def covariance(self, x: object, **keywords: object) -> Array:
        """The covariance of each output between the inputs `x`, without noise.

        Returns:
            A symmetric array of shape (len(x), len(x)), whose diagonal is `variance(x)`.

        Raises:
            MemoryBudgetError: If it does not fit, with the kernel between `x` and the training set.

        Example:
            >>> kernel_fn = stax.Dense(1).kernel_fn
            >>> posterior = nb.predict.fit(kernel_fn, [[1.0]], [2.0], "nngp", noise=1.0)
            >>> print(posterior.covariance([[1.0], [2.0]]).round(2))
            [[0.5 1. ]
             [1.  2. ]]
        """
        source = self._regression.source
        test = source.test(x, keywords, "x")
        if not test.size(source.axis):
            return jnp.zeros((0, 0))
        return self._answer(questions.covariance, test)

    def sample(
        self, key: Array, x: object, shape: int | Sequence[int] = (), **keywords: object
    ) -> Array:
        """Draws functions from N(`mean(x)`, `covariance(x)`), with their outputs independent.

        Args:
            key: A random key of JAX.
            x: The inputs at which the functions are evaluated.
            shape: How many to draw, or the shape of an array of them. By default one.
            **keywords: As for `mean`.

        Returns:
            An array with the axes of `shape`, followed by those of `mean(x)`.

        Raises:
            MemoryBudgetError: If the covariance, its square root and the draws do not fit.

        Example:
            >>> kernel_fn = stax.Dense(1).kernel_fn
            >>> posterior = nb.predict.fit(kernel_fn, [[1.0]], [2.0], "nngp", noise=1.0)
            >>> lines = posterior.sample(jax.random.key(0), [[1.0], [2.0]], 3)
            >>> print(lines.shape, (lines[:, 1] / lines[:, 0]).round(2))
            (3, 2) [2. 2. 2.]
        """
        draws.check_key(key)
        lead, source = draws.checked_shape(shape), self._regression.source
        test = source.test(x, keywords, "x")
        whole = *lead, test.size(source.axis), *self._regression.label_shape
        if not math.prod(whole):
            return jnp.zeros(whole)
        white = draws.white(key, whole, len(lead), Budget.of(source))
        return self._answer(Task(questions.sample, (lead,)), test, white)

    def update(
        self, x_new: object, y_new: object, *, noise: object = None, **keywords: object
    ) -> "Posterior":
        """Adds examples to the training set, in O(n²) for each where `fit` takes O(n³).

        The result is that of `fit` on all examples, to within rounding: a relative `diag_reg`
        follows the new mean diagonal. "cholesky" adds rows to its factor, and "cg" starts from its
        weights. It fits again only where that would be inaccurate, as after a repeated example
        without a ridge. "features" keeps its map and its `diag_reg`, and adds to its sums.

        Args:
            x_new: The new inputs, with an axis of examples even if there is one.
            y_new: Their labels.
            noise: The variance of each new label, or of all. By default the one number that `fit`
                was given.
            **keywords: Those that go with `x_new`, such as `pattern=(graphs, graphs)`.

        Returns:
            A new `Posterior`. This one stays as it is.

        Raises:
            MemoryBudgetError: If no solver fits the joined set.

        Warns:
            AccuracyWarning: As `fit` does.

        Example:
            >>> kernel_fn = stax.Dense(1).kernel_fn
            >>> posterior = nb.predict.fit(kernel_fn, [[1.0]], [2.0], "nngp", noise=1.0)
            >>> print(posterior.update([[1.0]], [4.0]).mean([[1.0]]).round(2))  # (0 + 2 + 4) / 3
            [2.]
        """
        addition = growth.Addition.checked(self._regression, x_new, y_new, noise, keywords)
        if not addition.y.shape[0]:
            return self
        if isinstance(self._solver, Deferred) and compat.is_tracing():  # Nothing is solved yet.
            grown = addition.solved(self._regression, self._solver)
        else:
            grown = addition.solved(*self._settled())
        return posterior_of(*grown)

    def log_marginal_likelihood(self) -> Array:
        """log N(y | 0, K + ridge), summed over the outputs. The solver "cg" lacks it.

        Returns:
            A scalar. Higher is better.

        Example:
            >>> posterior = nb.predict.fit(stax.Dense(1).kernel_fn, [[1.0]], [2.0])
            >>> print(f"{posterior.log_marginal_likelihood():.2f}")
            -2.92
        """
        if isinstance(self._solver, Deferred):
            return self._solver.log_marginal_likelihood()
        return questions.log_marginal_likelihood(self._regression, self._solver)

    def leave_one_out_error(self) -> Array:
        """The mean squared error of predicting each label from the other examples.

        The solver "cg" lacks it, and "features" takes another pass over the examples.

        Returns:
            A scalar.

        Example:
            >>> posterior = nb.predict.fit(stax.Dense(1).kernel_fn, [[1.0], [2.0]], [2.0, 4.0])
            >>> print(f"{posterior.leave_one_out_error():.3f}")  # They lie on one line.
            0.000
        """
        return self._answer(questions.leave_one_out_error)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, atomically, that `load` reads.

        Returns:
            None.

        Example:
            >>> nb.predict.fit(stax.Dense(1).kernel_fn, [[1.0]], [2.0]).save("line.npz")
            >>> nb.predict.load("line.npz").get
            'ntk'
        """
        archive.write(path, *self._settled(), self.reason)

    def _answer(self, question: Callable[..., Array], *data: object) -> Array:
        """`question(regression, solver, *data)`, which `vmap` takes a value or a few at a time."""
        if isinstance(self._solver, Deferred):
            return self._solver.answer(self._regression, Task(question), *data)
        return deferred.use(self._regression, self._solver, Task(question), *data)

    def _settled(self) -> tuple[Regression, Solver]:
        if isinstance(self._solver, Deferred):
            return self._solver.settled(self._regression)
        return self._regression, self._solver

    def __getstate__(self) -> dict[str, object]:
        source = self._regression.source
        kernel = {"kernel_fn": source.kernel_fn, "keywords": source.train_keywords}
        return kernel | archive.fields_of(*self._settled(), self.reason)

    def __repr__(self) -> str:
        shape = getattr(precision.rounded(self._solver.weights), "shape", "?")
        return f"<Posterior get={self.get!r} solver={self.solver!r} weights={shape}>"


def posterior_of(regression: Regression, solver: Solver | Deferred, reason: str) -> Posterior:
    posterior = object.__new__(Posterior)
    posterior._set(_regression=regression, _solver=solver, reason=reason)
    return posterior


def left_out_errors(posterior: Posterior) -> Array:
    """Each label less its prediction from the other examples, with a row for each."""
    return posterior._answer(questions.left_out_errors)


def unpickled(**fields: Any) -> Posterior:
    """The inverse of `Posterior.__getstate__`."""
    source = Source(tiler_of(fields["kernel_fn"]), fields["x"], fields["keywords"])
    return posterior_of(*archive.from_fields(source, fields))


def load(
    path: str | os.PathLike[str],
    kernel_fn: Callable[..., object] | None = None,
    *,
    memory_limit: int | float | str | None = None,
    mesh: jax.sharding.Mesh | None = None,
    progress: bool | str = "auto",
    **keywords: object,
) -> Posterior:
    """Reads what `Posterior.save` wrote. Nothing in the file is run as code.

    Args:
        path: The file.
        kernel_fn: Needed only if the kernel was computed by code of your own, which a file
            cannot hold. It is checked against a few stored entries of the kernel.
        memory_limit: As for `fit`.
        mesh: As for `fit`.
        progress: As for `fit`.
        **keywords: Those of `kernel_fn` that the file could not hold, such as a model's `params`
            in a class of its own.

    Returns:
        The `Posterior`.

    Raises:
        ValueError: If the file is damaged, is something else, or is from a later release.

    Example:
        >>> nb.predict.fit(stax.Dense(1).kernel_fn, [[1.0]], [2.0]).save("line.npz")
        >>> print(nb.predict.load("line.npz").mean([[3.0]]).round(2))
        [6.]
    """

    def tiler(function: Callable[..., object]) -> Tiler:
        return kernel_argument.tiler_with(function, memory_limit, mesh, None, progress)

    return posterior_of(*archive.read(pathlib.Path(path).expanduser(), kernel_fn, keywords, tiler))
