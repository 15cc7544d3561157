"""Units that keep kernels far from overflow and underflow, between inputs and outputs that fit.

Weights, rectifiers, pools and sums are homogeneous, so a kernel may be held as K / 4^unit if their
coefficients are changed to match. That is scalar work, done before a program runs, and exact: every
factor is a power of two. The unit follows the levels of `unit_table.py`, and is 0 while they are
ordinary.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from ntkbatch._core.hints import stored, vary_like
from ntkbatch._core.types import AnyArray, Shape, TreeDef
from ntkbatch._program import ops, unit_table
from ntkbatch._program.ops import Program
from ntkbatch._program.unit_table import CONSTANTS, FIRST_STEP, INPUT, LEVEL, Change, Step

# As shares of the type's largest exponent: variances that need no unit, and the largest allowed.
_ORDINARY, _LARGEST = 1 / 4, 7 / 8
_IS_LARGE, _IS_NTK = np.array([True, False, True]), np.array([False, False, True])


class Scale(NamedTuple):
    """What is known of a kernel's size. It carries no derivative."""

    levels: Array
    unit: Array

    @classmethod
    def ordinary(cls, dtype: DTypeLike) -> "Scale":
        return cls(jnp.zeros(3, dtype), jnp.zeros((), dtype))

    @classmethod
    def of_sum(cls, parts: Sequence["Scale"]) -> "Scale":
        levels = stored(_total([part.levels for part in parts]))
        return cls(levels, _suiting(levels))


def squared(program: Program) -> Program:
    """A lowered network, for a call that needs no units."""
    return tuple(
        ops.Sum(tuple(map(squared, op.branches)))
        if isinstance(op, ops.Sum)
        else op.squared()
        if isinstance(op, ops.Weights)
        else op
        for op in program
    )


def with_conversions(program: Program) -> Program:
    """A lowered network in which each branch of a sum ends in weights, which convert its unit."""

    def converted(branch: Program) -> Program:
        ends_well = branch and isinstance(branch[-1], ops.Weights)
        return with_conversions(branch if ends_well else (*branch, ops.scaling(1.0)))

    return tuple(
        ops.Sum(tuple(map(converted, op.branches))) if isinstance(op, ops.Sum) else op
        for op in program
    )


def are_needed(program: Program) -> bool:
    """Whether a program for a backend still holds the roots of its coefficients."""
    return bool(program) and isinstance(program[-1], ops.Weights)


def plain(
    program: Program, x1: Array, x2: Array | None, ntk: bool
) -> tuple[Program, Array, Array | None]:
    """A program and inputs with the same result, that need no units."""
    if not are_needed(program):
        return program, x1, x2
    scale, x1, x2 = of_inputs(x1, x2)
    return rescaled(program, scale, x1.shape[1:-1], ntk, True)[0], x1, x2


def of_inputs(x1: Array, x2: Array | None) -> tuple[Scale, Array, Array | None]:
    """The scale of the examples, and those in its unit. Blank and bad examples don't count."""
    sets = jax.tree.leaves(lax.stop_gradient((x1, x2)))
    peaks = jnp.concatenate([jnp.max(jnp.abs(x), range(1, x.ndim), initial=0) for x in sets])
    counts = (peaks > 0) & (peaks < np.inf)
    bounds = jnp.where(counts, peaks, 0), jnp.where(counts, peaks, np.inf)
    starts = tuple(np.array(start, peaks.dtype) for start in (0, np.inf))
    large, small = lax.reduce(
        bounds, starts, lambda a, b: (lax.max(a[0], b[0]), lax.min(a[1], b[1])), (0,)
    )
    roots = jnp.where(_IS_NTK, 0, jnp.where(_IS_LARGE, large, jnp.minimum(small, large)))
    levels = stored(_level(roots))
    scale = Scale(levels, _suiting(levels))
    factor = _power(-scale.unit)
    return scale, x1 * factor, None if x2 is None else x2 * factor


@functools.partial(jax.jit, static_argnums=(2, 3, 4))  # Layers of one kind then share a trace.
def rescaled(
    program: Program, scale: Scale, spatial: Shape, ntk: bool, plain_output: bool = False
) -> tuple[Program, Scale]:
    """A program `with_conversions`, for an input of this scale; and the scale of its output."""
    tree: TreeDef
    leaves, tree = jax.tree.flatten(program)
    dtype = scale.unit.dtype
    edges = np.cumsum([len(CONSTANTS), *map(np.size, leaves)])
    places = [
        np.arange(start, end).reshape(np.shape(leaf))
        for start, end, leaf in zip(edges, edges[1:], leaves, strict=False)
    ]
    table = unit_table.table(tree.unflatten(places), edges[-1], spatial, ntk, plain_output)
    if not len(table.steps):
        return program, scale
    steps, changes = Step(*table.steps.T), Change(*table.changes.T)
    parts = (lax.convert_element_type(leaf, dtype).reshape(-1) for leaf in leaves)
    values = lax.concatenate([np.array(CONSTANTS, dtype), *parts], 0)

    logs = stored(_level(values))
    levels = _levels(steps, logs, scale.levels)
    units = stored(jnp.where(np.arange(len(levels)) == INPUT, scale.unit, _suiting(levels)))
    own = jax.tree.map(lambda column: column[changes.step], steps)
    exponents = _at(units, own.unit_in) * (own.unit_power * changes.of_input).astype(dtype)
    exponents += _at(units, own.unit_out) * np.asarray(changes.of_output, dtype)
    if np.any(steps.saturates):
        inner = _at(logs, own.inner) + _at(levels[:, 0], own.source)
        boost = jnp.floor((-4 * jnp.finfo(dtype).nmant - inner) / 2)
        boost = jnp.where((boost > 0) & (boost < np.inf), boost, 0)
        exponents += boost * np.asarray(changes.of_boost, dtype)
    values = times(values, exponents)
    squares = jnp.where(changes.squared == 1, values, 0) ** 2
    # Times a blank kernel any factor gives 0, but one that has overflowed would give NaN.
    useless = (squares == np.inf) & (_at(levels[:, 1], own.source) == -np.inf)
    values = stored(jnp.where(useless, 0, jnp.where(changes.squared == 1, squares, values)))

    def changed(leaf: Array, place: np.ndarray) -> Array:
        if not table.changes[place, 1:].any():
            return leaf  # A constant then stays one, and costs no derivative.
        return lax.slice(values, (place.min(),), (place.max() + 1,)).reshape(place.shape)

    row, unit, power = table.output
    result = tree.unflatten(map(changed, leaves, places))
    return _as_variances(result), Scale(levels[row], power * units[unit])


def times(value: Array, exponent: Array) -> Array:
    """value 2^exponent, in two steps, since the factor may not fit where the product does."""
    half = jnp.floor(exponent / 2)
    return value * _power(half) * _power(exponent - half)


def _as_variances(program: Program) -> Program:
    """`program`, whose `Weights` have been squared in place."""

    def convert(op: ops.Op) -> ops.Op:
        return ops.Affine(**vars(op)) if isinstance(op, ops.Weights) else op

    return jax.tree.map(convert, program, is_leaf=lambda op: isinstance(op, ops.Weights))


def _levels(steps: Step, logs: Array, given: Array) -> Array:
    """A row for each of the table's, from the levels of the coefficients and of the input."""
    dtype, count = logs.dtype, np.size(steps.source)
    places = steps.slope1, steps.slope2, steps.inner, steps.bias, steps.ntk_gain, steps.ntk_bias
    slope1, slope2, inner, bias, ntk_gain, ntk_bias = jnp.unstack(_at(logs, np.stack(places)))
    shift, loss = np.asarray(steps.shift, dtype), np.asarray(steps.loss, dtype) / LEVEL
    outer = _total([slope1, slope2]) + shift
    most = jnp.where(np.equal(steps.saturates, 1), outer, np.inf)
    power = np.asarray(steps.power, dtype)
    terms = stored(jnp.stack([outer + inner, most, bias, ntk_gain, ntk_bias, power, loss], 1))

    def advance(index: Array | int, levels: Array) -> Array:
        def row(array: AnyArray, at: Array | int) -> Array:
            return lax.dynamic_index_in_dim(array, at, keepdims=False)

        gain, most, bias, ntk_gain, ntk_bias, power, loss = jnp.unstack(row(terms, index))
        source, addend = (row(levels, r[index] if count == 1 else row(r, index)) for r in rows)
        source = power * source + jnp.where(_IS_LARGE, loss, 0)
        large = source[0]
        passed = source + jnp.fmin(gain, most - jnp.where(_IS_LARGE, large, source))
        added = jnp.where(_IS_NTK, ntk_bias, bias), jnp.where(_IS_NTK, large + ntk_gain, -np.inf)
        total = _total([passed, addend, *added])
        return lax.dynamic_update_index_in_dim(levels, total, FIRST_STEP + index, 0)

    rows = np.asarray(steps.source), np.asarray(steps.addend)
    start = np.zeros((FIRST_STEP + count, 3), dtype)
    start[unit_table.BLANK] = -np.inf
    levels = jnp.where(np.arange(len(start))[:, None] == INPUT, given[None], start)
    if count == 1:
        return stored(advance(0, levels))
    return lax.fori_loop(0, count, advance, vary_like(levels, (levels, terms)))


def _suiting(levels: Array) -> Array:
    """The unit for each row of levels."""
    top = jnp.finfo(levels.dtype).maxexp
    large, small, ntk = jnp.unstack(levels, axis=-1)
    least, most = large - _ORDINARY * top, small + _ORDINARY * top
    shift = jnp.where(least > most, (least + most) / 2, jnp.clip(0, least, most))
    shift = jnp.where(jnp.isfinite(shift), shift, 0)  # A blank input.
    return jnp.round(jnp.fmax(shift, jnp.maximum(large, ntk) - _LARGEST * top) / 2)


def _total(levels: Sequence[Array]) -> Array:
    """The level of a sum."""
    top = functools.reduce(lax.max, levels)
    top = jnp.where(jnp.isfinite(top), top, 0)
    return top + jnp.log2(functools.reduce(lax.add, (lax.exp2(x - top) for x in levels)))


def _at(vector: Array, places: np.ndarray | int) -> Array:
    return jnp.take(vector, places, mode="clip")


def _level(root: Array) -> Array:
    """log2 of the square."""
    return lax.log(lax.abs(lax.stop_gradient(root))) * (2 / math.log(2))


def _power(exponent: Array) -> Array:
    """2^exponent exactly, or the nearest normal power of two."""
    info = jnp.finfo(exponent.dtype)
    biased = jnp.clip(exponent, info.minexp, info.maxexp - 1) + (info.maxexp - 1)
    return lax.bitcast_convert_type(biased.astype(f"int{info.bits}") << info.nmant, exponent.dtype)
