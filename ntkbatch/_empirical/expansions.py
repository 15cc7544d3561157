"""Taylor expansions of a network in its parameters."""

import contextlib
import functools
import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ntkbatch._core import arguments, arrays
from ntkbatch._core.matmul import full_precision
from ntkbatch._core.types import PyTree, TreeDef
from ntkbatch._empirical.mixed import Mixed
from ntkbatch._empirical.models import Model

Leaves = dict[int, jax.Array]
"""Some leaves of a tree, by position."""
Terms = tuple[list[Leaves], Leaves]
"""Successive derivatives of the outputs that have any, and the other outputs."""


def linearize(f: object, params: PyTree) -> Callable[..., PyTree]:
    """Returns `f_lin(new_params, *args, **kwargs)`, which gives f + J (new_params - params).

    This is `taylor_expand(f, params, 1)`. Its NTK is that of `f` at `params`, wherever it is taken
    (Lee et al. 2019, "Wide Neural Networks of Any Depth Evolve as Linear Models").

    Returns:
        A function with the arguments and the outputs of `f`.

    Example:
        >>> f_lin = nb.linearize(lambda w, x: w**2 * x, 1.0)
        >>> float(f_lin(3.0, 2.0))
        10.0
    """
    return taylor_expand(f, params, 1)


def taylor_expand(f: object, params: PyTree, degree: int) -> Callable[..., PyTree]:
    """Returns `f_taylor(new_params, *args, **kwargs)`, the Taylor polynomial of `f` about `params`.

    With g(t) = f(params + t (new_params - params)), it gives the sum of g^(k)(0) / k! for k up to
    `degree`. No Jacobian is formed, but each degree multiplies the work by two or three.

    Args:
        f: A function `f(params, *args, **kwargs)`, or a model of Flax, Equinox or Keras. Outputs
            that are not floating-point, such as masks, are those at `params`.
        params: Where to expand. Leaves that are no parameters, such as strings or a model's batch
            statistics, are read from `new_params`.
        degree: The highest power, at least 0.

    Returns:
        A function with the arguments and the outputs of `f`.

    Example:
        >>> f_taylor = nb.taylor_expand(lambda w, x: jnp.exp(w) * x, 0.0, 2)
        >>> float(f_taylor(1.0, 2.0))
        5.0
    """
    degree = arguments.integer("degree", degree)
    if degree < 0:
        raise ValueError(f"`degree` must be at least 0, but is {degree}.")
    model = Model(f)
    caller, own = model.read()
    # A Keras variable or a NumPy array, kept as it is, would move the centre with the training.
    centre = arrays.copied(Mixed(caller.complete(params, own.tree()))).tree()
    structure: TreeDef
    olds, structure = jax.tree.flatten(centre)
    described = caller.describe(centre)
    if olds and not any(map(_is_numeric, olds)):
        raise TypeError(
            f"`params` holds no array, only {type(olds[0]).__name__}. Pass a pytree of arrays."
        )

    def f_taylor(new_params: PyTree, *args: object, **kwargs: object) -> object:
        caller, own = model.read()
        tree = caller.complete(new_params, own.tree())
        new_structure: TreeDef
        news, new_structure = jax.tree.flatten(tree)
        if new_structure != structure:
            raise ValueError(
                f"The expansion is about parameters of the structure {structure}, but got "
                f"{new_structure}."
            )
        if caller.describe(tree) != described:
            raise ValueError("Other parameters are trainable than when the expansion was taken.")
        steps = {
            index: step
            for index, (name, counts) in enumerate(described)
            if counts and (step := _step(name, olds[index], news[index])) is not None
        }

        def outputs(args: tuple[object, ...], kwargs: dict[str, object], moving: Leaves) -> object:
            leaves = [moving.get(index, leaf) for index, leaf in enumerate(news)]
            return caller.apply(structure.unflatten(leaves), args, kwargs)

        start = {index: _cast(olds[index], step) for index, step in steps.items()}
        errors = []
        for reading in _readings(args, kwargs):
            try:
                with full_precision():
                    return _polynomial(functools.partial(outputs, *reading), start, steps, degree)
            except Exception as error:
                errors.append(error)
        raise errors[0]

    return f_taylor


def _readings(
    args: tuple[object, ...], kwargs: dict[str, object]
) -> Iterator[tuple[tuple[object, ...], dict[str, object]]]:
    """The arguments with their data as arrays, then with a list as rows, then as they came."""

    def is_foreign(leaf: object) -> bool:
        plain = isinstance(leaf, jax.Array | np.generic) or (
            type(leaf) is np.ndarray and leaf.dtype.isnative
        )
        return not plain and (arrays.is_array(leaf) or hasattr(leaf, "toarray"))

    def converted(leaf: object) -> object:
        with contextlib.suppress(TypeError):  # A table with text, which `f` may read by itself.
            return arrays.as_data(leaf, "x") if is_foreign(leaf) else leaf
        return leaf

    converts = any(map(is_foreign, jax.tree.leaves((args, kwargs))))
    data, keywords = jax.tree.map(converted, (args, kwargs)) if converts else (args, kwargs)
    yield data, keywords
    if data and isinstance(data[0], list | tuple):
        with contextlib.suppress(TypeError, ValueError):
            yield (arrays.as_examples(data[0], "x", one_input=True), *data[1:]), keywords
    if converts:
        yield args, kwargs


def _step(name: str, old: Any, new: Any) -> jax.Array | None:
    """How far a leaf has moved, or None if it is not one to differentiate in."""
    if not (_is_numeric(old) and _is_numeric(new)):
        return None
    if type(old) is type(new) is float and old == new:  # It may be a setting that `if` reads.
        return None
    old, new = (arrays.as_array(x) if arrays.is_array(x) else x for x in (old, new))
    if np.shape(old) != np.shape(new):
        raise ValueError(
            f"The parameter {name!r} has shape {np.shape(new)}, but had {np.shape(old)} where the "
            "expansion was taken."
        )
    if _is_inexact(old) or _is_inexact(new):
        return jnp.subtract(new, old)
    concrete = not any(isinstance(x, jax.core.Tracer) for x in (old, new))
    if concrete and jnp.issubdtype(jnp.result_type(old), jnp.integer) and np.any(old != new):
        raise TypeError(
            f"The parameter {name!r} has changed, but holds integers, which have no derivative. "
            "Make it floating-point, or pass it to `f` as another argument."
        )
    return None


def _is_numeric(value: object) -> bool:
    return arrays.is_array(value) or isinstance(value, numbers.Number)


def _is_inexact(value: ArrayLike) -> bool:
    return jnp.issubdtype(jnp.result_type(value), jnp.inexact)


def _cast(value: ArrayLike, like: jax.Array) -> jax.Array:
    if not arrays.is_array(value):
        return jnp.full_like(like, value)
    return jnp.asarray(arrays.as_array(value), like.dtype)


def _polynomial(
    function: Callable[[Leaves], object], start: Leaves, step: Leaves, degree: int
) -> object:
    structures: list[TreeDef] = []

    def value(point: Leaves) -> Terms:
        leaves, structure = jax.tree.flatten(function(point))
        structures.append(structure)
        smooth = {index: y for index, y in enumerate(leaves) if _is_inexact(y)}
        return [smooth], {index: y for index, y in enumerate(leaves) if index not in smooth}

    def with_next(derivatives: Callable[[Leaves], Terms], point: Leaves) -> Terms:
        terms, slopes, rest = jax.jvp(derivatives, (point,), (step,), has_aux=True)
        return [*terms, slopes[-1]], rest

    derivatives: Callable[[Leaves], Terms] = value
    for _ in range(degree):
        derivatives = functools.partial(with_next, derivatives)
    terms, results = derivatives(start)
    for index, first in terms[0].items():
        higher = (terms[k][index] * (1 / math.factorial(k)) for k in range(degree, 0, -1))
        results[index] = first + sum(higher)
    return structures[0].unflatten([results[index] for index in range(len(results))])
