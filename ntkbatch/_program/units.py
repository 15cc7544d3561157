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
from jax.typing import ArrayLike, DTypeLike

from ntkbatch._core.hints import stored, vary_like
from ntkbatch._core.types import AnyArray, Shape
from ntkbatch._program import ops, structure, unit_table
from ntkbatch._program.ops import Program
from ntkbatch._program.unit_table import CONSTANTS, INPUT, LEVEL, Change, Step, Value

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


def squared(program: Program) -> Program:
    """A lowered network, for a call that needs no units."""

    def convert(op: ops.Op) -> ops.Op:
        match op:
            case ops.Sum():
                return ops.Sum(tuple(map(squared, op.branches)))
            case ops.Readout():
                return ops.Readout(squared(op.tail))
        return op.squared() if isinstance(op, ops.Weights) else op

    return tuple(map(convert, program))


def with_conversions(program: Program) -> Program:
    """A lowered network in which each branch and each tail ends in weights, to convert its unit."""

    def converted(branch: Program) -> Program:
        ends_well = branch and isinstance(branch[-1], ops.Weights)
        return with_conversions(branch if ends_well else (*branch, ops.scaling(1.0)))

    def convert(op: ops.Op) -> ops.Op:
        match op:
            case ops.Sum():
                return ops.Sum(tuple(map(converted, op.branches)))
            case ops.Readout():  # A step of its own, whose coefficient fits if the result does.
                return ops.Readout(with_conversions((*op.tail, ops.scaling(1.0))))
        return op

    return tuple(map(convert, program))


def are_needed(program: Program) -> bool:
    """Whether a program for a backend still holds the roots of its coefficients."""
    return bool(program) and isinstance(program[-1], ops.Weights)


def plain(
    program: Program, x1: Array, x2: Array | None, ntk: bool
) -> tuple[Program, Array, Array | None]:
    """A program and inputs with the same result, that need no units."""
    if not are_needed(program):
        return program, x1, x2
    scale, x1, x2 = of_inputs(x1, x2, structure.mask_channels(program))
    return rescaled(program, scale, x1.shape[1:-1], ntk, True)[0], x1, x2


def of_inputs(x1: Array, x2: Array | None, masks: int = 0) -> tuple[Scale, Array, Array | None]:
    """The scale of the examples, and those in its unit. Blank and bad examples don't count.

    Nor do the last `masks` channels, which stay as they are.
    """
    channels = x1.shape[-1] - masks
    sets = [x[..., :channels] for x in jax.tree.leaves(lax.stop_gradient((x1, x2)))]
    peaks = jnp.concatenate([jnp.max(jnp.abs(x), range(1, x.ndim), initial=0) for x in sets])
    counts = (peaks > 0) & (peaks < np.inf)
    bounds = jnp.where(counts, peaks, 0), jnp.where(counts, peaks, np.inf)
    starts = tuple(np.array(start, peaks.dtype) for start in (0, np.inf))
    large, small = lax.reduce(
        bounds, starts, lambda a, b: (lax.max(a[0], b[0]), lax.min(a[1], b[1])), (0,)
    )
    roots = jnp.where(_IS_NTK, 0, jnp.where(_IS_LARGE, large, jnp.minimum(small, large)))
    levels = _level(roots)
    scale = Scale(levels, _suiting(levels))
    factor = _power(-scale.unit)
    if masks:
        factor = jnp.where(np.arange(channels + masks) < channels, factor, 1)[
            (None,) * (x1.ndim - 1)
        ]
    return scale, x1 * factor, None if x2 is None else x2 * factor


def rescaled(
    program: Program, scale: Scale, spatial: Shape, ntk: bool, plain_output: bool = False
) -> tuple[Program, Scale]:
    """A program `with_conversions`, for an input of this scale; and the scale of its output."""
    ledger = Ledger(1, ntk)
    _, output = ledger.through(program, ledger.table.inputs[0], spatial)
    if plain_output:
        ledger.table.redirect(output, unit_table.ORDINARY)
    ledger.settle([scale])
    program, _ = ledger.through(program, ledger.table.inputs[0], spatial)
    return program, ledger.scale(output)


class Ledger:
    """Finds all of a network's units in one loop, whose size doesn't grow with the network's.

    The network is taken through it twice: to write the table, and after `settle` for the answers.
    """

    def __init__(self, inputs: int, ntk: bool) -> None:
        self._blank = functools.partial(unit_table.Table, inputs, ntk)
        self.table = self._blank()
        self._leaves: list[ArrayLike] = []
        self._count = len(CONSTANTS)
        self._answers: tuple[Array, Array, Array] | None = None

    def through(self, program: Program, k: Value, spatial: Shape) -> tuple[Program, Value]:
        """`program` with its coefficients changed to suit the units, and its output."""
        leaves, tree = jax.tree.flatten(program)
        places = []
        for leaf in leaves:
            places.append(self._count + np.arange(np.size(leaf)).reshape(np.shape(leaf)))
            self._count += np.size(leaf)
        self._leaves += leaves
        output = self.table.chain(jax.tree.unflatten(tree, places), k, spatial)
        if self._answers is None:
            return program, output
        for i, place in enumerate(places):
            first = int(place.min())
            if first in self.table.changes:  # Any other constant stays one, with no derivative.
                part = lax.slice(self._answers[0], (first,), (first + place.size,))
                leaves[i] = part.reshape(place.shape)
        return _as_variances(jax.tree.unflatten(tree, leaves)), output

    def unit(self, k: Value) -> Array | int:
        if self._answers is None or k.unit == unit_table.ORDINARY:
            return 0
        return k.unit_power * self._answers[2][k.unit]

    def scale(self, k: Value) -> Scale:
        assert self._answers is not None
        return Scale(self._answers[1][k.row], k.unit_power * self._answers[2][k.unit])

    def settle(self, inputs: Sequence[Scale]) -> None:
        dtype = inputs[0].unit.dtype
        parts = (lax.convert_element_type(leaf, dtype).reshape(-1) for leaf in self._leaves)
        values = lax.concatenate([np.array(CONSTANTS, dtype), *parts], 0)
        table, self.table = self.table, self._blank()
        table.steps = table.steps or [Step(unit_table.ORDINARY)]  # A loop needs a step.
        self._answers = _evaluated(*table.arrays(self._count), values, inputs)
        self._count = len(CONSTANTS)


def _evaluated(
    step_rows: np.ndarray, change_rows: np.ndarray, values: Array, inputs: Sequence[Scale]
) -> tuple[Array, Array, Array]:
    """The changed coefficients, and the levels and the unit of each row."""
    steps, changes, dtype = Step(*step_rows.T), Change(*change_rows.T), values.dtype
    own, logs = Step(*step_rows[changes.step].T), _level(values)
    levels = _levels(steps, logs, [scale.levels for scale in inputs])
    units = _suiting(levels)
    for row, scale in enumerate(inputs, INPUT):
        units = jnp.where(np.arange(len(levels)) == row, scale.unit, units)
    exponents = _at(units, own.unit_in) * np.asarray(own.unit_power * changes.of_input, dtype)
    exponents += _at(units, own.unit_out) * np.asarray(changes.of_output, dtype)
    if np.any(steps.saturates):
        inner = _inner(own, logs) + _at(levels[:, 0], own.source)
        boost = jnp.floor((-4 * jnp.finfo(dtype).nmant - inner) / 2)
        boost = jnp.where((boost > 0) & (boost < np.inf), boost, 0)
        exponents += boost * np.asarray(changes.of_boost, dtype)
    values = times(values, exponents)
    squares = jnp.where(changes.squared == 1, values, 0) ** 2
    # Times a blank kernel any factor gives 0, but one that has overflowed would give NaN.
    useless = (squares == np.inf) & (_at(levels[:, 1], own.source) == -np.inf)
    values = jnp.where(useless, 0, jnp.where(changes.squared == 1, squares, values))
    return stored(values), levels, units


def times(value: Array, exponent: Array) -> Array:
    """value 2^exponent, in two steps, since the factor may not fit where the product does."""
    half = jnp.floor(exponent / 2)
    return value * _power(half) * _power(exponent - half)


def _as_variances(program: Program) -> Program:
    """`program`, whose `Weights` have been squared in place."""

    def convert(op: ops.Op) -> ops.Op:
        return ops.Affine(**vars(op)) if isinstance(op, ops.Weights) else op

    return jax.tree.map(convert, program, is_leaf=lambda op: isinstance(op, ops.Weights))


def _levels(steps: Step, logs: Array, inputs: Sequence[Array]) -> Array:
    """A row for each of the table's, from the levels of the coefficients and of the inputs."""
    dtype, count, first_step = logs.dtype, np.size(steps.source), INPUT + len(inputs)
    places = steps.slope1, steps.slope2, steps.inner, steps.bias, steps.ntk_gain, steps.ntk_bias
    terms = _at(logs, np.stack(places, 1))
    if np.any(steps.saturates < 0):
        terms = terms.at[:, 2].set(_inner(steps, logs))
    constants = np.stack([steps.shift, steps.saturates, steps.power, steps.loss], 1).astype(dtype)

    # Unsigned indices, which cannot count from the end, take fewer steps to compile.
    rows = np.stack([steps.source, steps.addend, first_step + np.arange(count)], 1).astype(
        np.uint32
    )

    def advance(levels: Array, step: tuple[AnyArray, ...]) -> tuple[Array, None]:
        slope1, slope2, inner, bias, ntk_gain, ntk_bias = jnp.unstack(step[0])
        shift, saturates, power, loss = jnp.unstack(step[1])
        *read, written = jnp.unstack(step[2])
        source, addend = (lax.dynamic_index_in_dim(levels, row, keepdims=False) for row in read)
        source = power * source + jnp.where(_IS_LARGE, loss / LEVEL, 0)
        large, outer = source[0], _total([slope1, slope2]) + shift
        most = jnp.where(saturates != 0, outer - jnp.where(_IS_LARGE, large, source), np.inf)
        added = jnp.where(_IS_NTK, ntk_bias, bias), jnp.where(_IS_NTK, large + ntk_gain, -np.inf)
        total = _total([source + jnp.fmin(outer + inner, most), addend, *added])
        return lax.dynamic_update_index_in_dim(levels, total, written, 0), None

    numbers = np.arange(first_step + count)[:, None]
    start = np.where(numbers == unit_table.BLANK, -np.inf, np.zeros(3)).astype(dtype)
    levels = jnp.asarray(start)
    for number, given in enumerate(inputs, INPUT):
        levels = jnp.where(numbers == number, given[None], levels)
    return lax.scan(advance, vary_like(levels, (levels, terms)), (terms, constants, rows))[0]


def _inner(steps: Step, logs: Array) -> Array:
    """The level of each inner gain. That of 1 / 0 is finite, so that it keeps a blank blank."""
    inner = _at(logs, steps.inner)
    if not np.any(steps.saturates < 0):
        return inner
    return jnp.where(steps.saturates < 0, jnp.minimum(-inner, LEVEL), inner)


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
