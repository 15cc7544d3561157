"""A regression with further examples: their checks, and the joined training set."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ntkbatch._core import arrays
from ntkbatch._core.types import AnyArray
from ntkbatch._predict.kernels.example_set import ExampleSet
from ntkbatch._predict.kernels.source import INPUT_SHARE, Source
from ntkbatch._predict.numerics import host, placement, precision
from ntkbatch._predict.numerics.precision import Double, Precise
from ntkbatch._predict.regression import Regression
from ntkbatch._predict.ridge import Ridge
from ntkbatch._predict.solvers import solving, table
from ntkbatch._predict.solvers.budget import Budget
from ntkbatch._predict.solvers.deferred import Deferred
from ntkbatch._predict.solvers.protocol import Solver
from ntkbatch._predict.tracing import reports


class Addition(NamedTuple):
    """What `Posterior.update` is given, checked."""

    examples: ExampleSet
    y: Precise
    """A matrix, with a column for each output."""
    noise: Precise | None

    @classmethod
    def checked(
        cls,
        regression: Regression,
        x: object,
        y: object,
        noise: object,
        keywords: Mapping[str, object],
    ) -> "Addition":
        source, shape = regression.source, regression.label_shape
        x = arrays.as_examples(x, "x_new", one_input=arrays.is_array(source.train.x))
        _require_alike(x, source.train.x, source.axis, "x_new")
        examples = source.test(x, keywords, "x_new")
        if examples.rng is not None:
            raise ValueError("A training set has one `rng`, so leave it out of `update`.")
        for name, rows in examples.paired.items():
            _require_alike(rows, source.train.paired.get(name), source.axis, name)
        count = examples.size(source.axis)
        with reports.now_if_known(y):
            labels = precision.as_floats(y, "y_new")
        if labels.shape != (count, *shape):
            raise ValueError(
                f"`y_new` has shape {labels.shape}, but must have shape {(count, *shape)}: a label "
                "like those of the training set for each example of `x_new`."
            )
        reports.require_finite(labels, "`y_new`")
        if noise is None and regression.ridge.noise.shape and count:
            raise ValueError(
                "The examples of this posterior each have their own noise, so give `noise` for "
                "the new ones too."
            )
        columns = int(np.prod(shape))
        return cls(
            examples,
            jax.tree.map(lambda y: y.reshape(count, columns), host.near(labels)),
            None if noise is None else Ridge.checked(0.0, True, noise, count).noise,
        )

    def solved(self, regression: Regression, solver: Solver | Deferred) -> solving.Solution:
        """The solution for these examples and those that `solver` has solved for."""
        budget = Budget.of(regression.source, self.y.shape[1])
        if len(precision.rounded(solver.weights if solver.y is None else solver.y).shape) != 2:
            raise ValueError(
                "This posterior is a stack of several, as `vmap` returns. Map over it, as in "
                "`jax.vmap(lambda posterior: posterior.update(x_new, y_new))(stack)`."
            )
        earlier = None if isinstance(solver, Deferred) else solver
        old = solver.y if isinstance(solver, Deferred) else solver.labels(regression, budget)
        y, joined = stacked(old, self.y), self._joined(regression, budget.limit)
        inputs = joined.source.resident_bytes(budget.limit)
        if earlier is not None and not earlier.is_exact:
            inputs += earlier.resident_bytes()
        budget = budget._replace(examples=y.shape[0], resident=inputs)
        return solving.solved(joined, y, table.successors(solver.name), budget, earlier)

    def _joined(self, regression: Regression, limit: int) -> Regression:
        """`regression` with these examples after its own. A store holds only the old kernel."""
        source, ridge = regression.source, regression.ridge
        train = _joined_sets(source, self.examples, limit)
        if self.noise is not None:
            counts = source.count, self.y.shape[0]
            noise = stacked(*map(_for_each, (ridge.noise, self.noise), counts))
            regression = regression.with_ridge(Ridge(ridge.diag_reg, ridge.absolute, noise))
        return regression.with_source(source.replace(train=train, out=None))


def stacked(first: Precise, second: Precise) -> Precise:
    """The rows of one after those of the other, with all the digits of each."""

    def rows(*parts: Array) -> Array:
        return host.namespace(parts).concatenate(parts)

    def low(x: Precise) -> Array:
        return x.low if isinstance(x, Double) else host.namespace(x).zeros_like(x)

    def of(first: Precise, second: Precise) -> Precise:
        high = rows(precision.rounded(first), precision.rounded(second))
        is_double = isinstance(first, Double) or isinstance(second, Double)
        return Double(high, rows(low(first), low(second))) if is_double else high

    return host.applied(of, first, second)


def _for_each(noise: Precise, count: int) -> Precise:
    return jax.tree.map(lambda x: host.namespace(x).broadcast_to(x, (count,)), host.near(noise))


def _joined_sets(source: Source, new: ExampleSet, limit: int) -> ExampleSet:
    """In the type and the place that `fit` would give the inputs."""
    parts = (source.train.x, source.train.paired), (new.x, new.paired)
    has_room = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(parts)) <= INPUT_SHARE * limit

    def rows(old: AnyArray, added: AnyArray) -> AnyArray:
        dtype = np.dtype(jnp.promote_types(old.dtype, added.dtype))
        if isinstance(old, Array) or (source.function is not None and dtype.kind == "f"):
            dtype = jax.dtypes.canonicalize_dtype(dtype)
        both = [arrays.in_memory(x) for x in (old, added)]
        if arrays.is_traced(both) or (isinstance(old, Array) and not host.serves(both)):
            return jnp.concatenate([jnp.asarray(x, dtype) for x in both], source.axis)
        whole = np.concatenate(host.fetched(both), source.axis, dtype=dtype, casting="unsafe")
        return host.placed(whole) if isinstance(old, Array) and has_room else whole

    return ExampleSet(*jax.tree.map(placement.in_one_piece, jax.tree.map(rows, *parts)))


def _require_alike(new: object, old: object, axis: int, name: str) -> None:
    """Examples must be shaped like those of the training set, to lie in one array with them."""

    def form(tree: object) -> object:
        def one(x: AnyArray) -> str:
            return f"({', '.join('n' if a == axis else str(n) for a, n in enumerate(x.shape))})"

        return jax.tree.map(one, tree)

    if form(new) != form(old) or len({x.shape[axis] for x in jax.tree.leaves(new)}) != 1:
        raise ValueError(
            f"`{name}` has shape {jax.tree.map(np.shape, new)}, but must have shape {form(old)} "
            "for n examples, as in the training set. One example keeps that axis: `x[i : i + 1]`."
        )
