"""Taylor expansions of a network in its parameters."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ntkbatch._core import arguments, arrays
from ntkbatch._empirical.mixed import Mixed
from ntkbatch._empirical.models import Model
from ntkbatch._empirical.problem import full_precision


def linearize(f: Any, params: Any) -> Callable[..., Any]:
    """Returns `f_lin(new_params, *args, **kwargs)`, which gives f + J (new_params - params).

    This is `taylor_expand(f, params, 1)`. Its NTK is that of `f` at `params`, wherever it is taken
    (Lee et al. 2019, "Wide Neural Networks of Any Depth Evolve as Linear Models").
    """
    return taylor_expand(f, params, 1)


def taylor_expand(f: Any, params: Any, degree: int) -> Callable[..., Any]:
    """Returns `f_taylor(new_params, *args, **kwargs)`, the Taylor polynomial of `f` about `params`.

    With g(t) = f(params + t (new_params - params)), it gives the sum of g^(k)(0) / k! for k up to
    `degree`. No Jacobian is formed, but each degree multiplies the work by two or three.

    Args:
        f: A function `f(params, *args, **kwargs)`, or a model of Flax, Equinox or Keras. Outputs
            that are not floating-point, such as masks, are those at `params`.
        params: Where to expand. Leaves that are no parameters, such as strings or a model's batch
            statistics, are read from `new_params`.
        degree: The highest power, at least 0.
    """
    degree = arguments.integer("degree", degree)
    if degree < 0:
        raise ValueError(f"`degree` must be at least 0, but is {degree}.")
    model = Model(f)
    caller, own = model.read()
    # `Mixed` reads a Keras variable now. Kept as it is, the centre would move with the training.
    centre = Mixed(caller.complete(params, own.tree())).tree()
    structure: Any
    olds, structure = jax.tree.flatten(centre)
    described = caller.describe(centre)
    if olds and not any(map(_is_numeric, olds)):
        raise TypeError(
            f"`params` holds no array, only {type(olds[0]).__name__}. Pass a pytree of arrays."
        )

    def f_taylor(new_params: Any, *args: Any, **kwargs: Any) -> Any:
        caller, own = model.read()
        tree = caller.complete(new_params, own.tree())
        found: Any
        news, found = jax.tree.flatten(tree)
        if found != structure:
            raise ValueError(
                f"The expansion is about parameters of the structure {structure}, but got {found}."
            )
        if caller.describe(tree) != described:
            raise ValueError("Other parameters are trainable than when the expansion was taken.")
        steps = {
            index: step
            for index, (name, counts) in enumerate(described)
            if counts and (step := _step(name, olds[index], news[index])) is not None
        }

        def outputs(moving: dict[int, Any]) -> Any:
            leaves = [moving.get(index, leaf) for index, leaf in enumerate(news)]
            return caller.apply(structure.unflatten(leaves), args, kwargs)

        start = {index: _cast(olds[index], step) for index, step in steps.items()}
        with full_precision():
            return _polynomial(outputs, start, steps, degree)

    return f_taylor


def _step(name: str, old: Any, new: Any) -> Any:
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


def _is_numeric(value: Any) -> bool:
    return arrays.is_array(value) or isinstance(value, numbers.Number)


def _is_inexact(value: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(value), jnp.inexact)


def _cast(value: Any, like: Any) -> Any:
    if not arrays.is_array(value):
        return jnp.full_like(like, value)
    return jnp.asarray(arrays.as_array(value), like.dtype)


def _polynomial(function: Callable[[Any], Any], start: Any, step: Any, degree: int) -> Any:
    structures: list[Any] = []

    def value(point: Any) -> tuple[list[dict[int, Any]], dict[int, Any]]:
        leaves, structure = jax.tree.flatten(function(point))
        structures.append(structure)
        smooth = {index: y for index, y in enumerate(leaves) if _is_inexact(y)}
        return [smooth], {index: y for index, y in enumerate(leaves) if index not in smooth}

    def with_next(derivatives: Any, point: Any) -> Any:
        terms, slopes, rest = jax.jvp(derivatives, (point,), (step,), has_aux=True)
        return [*terms, slopes[-1]], rest

    derivatives: Any = value
    for _ in range(degree):
        derivatives = functools.partial(with_next, derivatives)
    terms, found = derivatives(start)
    for index, first in terms[0].items():
        higher = (terms[k][index] * (1 / math.factorial(k)) for k in range(degree, 0, -1))
        found[index] = first + sum(higher)
    return structures[0].unflatten([found[index] for index in range(len(found))])
