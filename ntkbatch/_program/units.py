"""Units that keep kernels far from overflow and underflow, between inputs and outputs that fit.

Weights, rectifiers, pools and sums are homogeneous, so a kernel may be held as K / 4^unit if their
coefficients are changed to match. That is scalar work, done before a backend runs, and exact: every
factor is a power of two. The unit follows estimates of the variances, and is 0 while they are
ordinary.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ntkbatch._core.hints import stored, vary_like
from ntkbatch._core.types import Shape
from ntkbatch._program import ops, structure
from ntkbatch._program.ops import Program

# As shares of the type's largest exponent: variances that need no unit, and the largest allowed.
_ORDINARY, _LARGEST = 1 / 4, 7 / 8


class Scale(NamedTuple):
    """What is known of a kernel's size. It carries no derivative."""

    levels: Array
    """log2 of the largest example's variance, of the smallest's, and of the largest NTK.

    Where it cannot be known, the large ones are estimated low and the small one high, so that a
    change of unit never takes a kernel further from 1 than it was.
    """
    unit: Array

    @classmethod
    def ordinary(cls, dtype: Any) -> "Scale":
        return cls(jnp.zeros(3, dtype), jnp.zeros((), dtype))

    @classmethod
    def suiting(cls, levels: Array) -> "Scale":
        top = jnp.finfo(levels.dtype).maxexp
        large, small, ntk = levels = stored(levels)
        least, most = large - _ORDINARY * top, small + _ORDINARY * top
        shift = jnp.where(least > most, (least + most) / 2, jnp.clip(0, least, most))
        shift = jnp.where(jnp.isfinite(shift), shift, 0)  # A blank input.
        shift = jnp.fmax(shift, jnp.maximum(large, ntk) - _LARGEST * top)
        return cls(levels, stored(jnp.round(shift / 2)))


def squared(program: Program) -> Program:
    """`program` for a call that needs no units."""

    def square(op: ops.Op) -> ops.Op:
        if isinstance(op, ops.Sum):
            return ops.Sum(tuple(map(squared, op.branches)))
        return op.squared() if isinstance(op, ops.Weights) else op

    return tuple(map(square, program))


def of_inputs(x1: Array, x2: Array | None) -> tuple[Scale, Any]:
    """The scale of the examples, and those in its unit. Blank and bad examples don't count."""
    sets = jax.tree.leaves(lax.stop_gradient((x1, x2)))
    peaks = jnp.concatenate([jnp.max(jnp.abs(x), range(1, x.ndim), initial=0) for x in sets])
    levels = _level(peaks)
    counts = jnp.isfinite(levels)
    large = jnp.max(jnp.where(counts, levels, -np.inf), initial=-np.inf)
    small = jnp.minimum(jnp.min(jnp.where(counts, levels, np.inf), initial=np.inf), large)
    scale = Scale.suiting(jnp.stack([large, small, jnp.full_like(large, -np.inf)]))
    return scale, jax.tree.map(lambda x: x * _power(-scale.unit), (x1, x2))


def rescaled(program: Program, scale: Scale, spatial: Shape, ntk: bool) -> tuple[Program, Scale]:
    """`program` for an input of this scale, and the scale of its output."""
    result: list[ops.Op] = []
    for op in program:
        changed, scale = step(op, scale, spatial, ntk)
        result.append(changed)
        spatial = structure.spatial_after((op,), spatial)
    return tuple(result), scale


def step(op: ops.Op, scale: Scale, spatial: Shape, ntk: bool) -> tuple[ops.Op, Scale]:
    """The same for one operation."""
    match op:
        case ops.Affine():
            return _affine(op, scale, spatial, ntk)
        case ops.ABRelu():
            gain = jnp.logaddexp2(*(_level(_like(scale, slope)) for slope in (op.a, op.b))) - 1
            return op, scale._replace(levels=scale.levels + gain)
        case ops.Erf():
            return _erf(op, scale)
        case ops.Pointwise() if op.rule._power == 0:
            return op, Scale.ordinary(scale.unit.dtype)
        case ops.Pointwise() if op.rule._power is not None:
            return op, Scale(op.rule._power * scale.levels, op.rule._power * scale.unit)
        case ops.Pointwise():
            gain = times(_like(scale, op.gain), 2 * scale.unit)
            return ops.Pointwise(op.rule, gain), Scale.ordinary(scale.unit.dtype)
        case ops.Sum():
            branches = [rescaled(branch, scale, spatial, ntk) for branch in op.branches]
            total = of_sum([own for _, own in branches])
            return ops.Sum(tuple(_joining(*branch, total) for branch in branches)), total
        case ops.Loop():
            scale, body = lax.scan(
                lambda scale, body: vary_like(rescaled(body, scale, spatial, ntk)[::-1], scale),
                vary_like(scale, (scale, op.body)),
                op.body,
                op.count,
            )
            return ops.Loop(body, op.count), scale
        case ops.AvgPool() | ops.GlobalAvgPool() | ops.Flatten():
            return op, scale
    raise NotImplementedError(f"{type(op).__name__} has no rule for its units.")


def of_sum(parts: Sequence[Scale]) -> Scale:
    levels = parts[0].levels
    for part in parts[1:]:
        levels = jnp.logaddexp2(levels, part.levels)
    return Scale.suiting(levels)


def conversion(scale: Scale, unit: Any) -> ops.Affine:
    """The operation that puts kernels of this scale in another unit."""
    zero = jnp.zeros_like(scale.unit)
    return ops.Affine(_finite_on(scale, times(zero + 1, 2 * (scale.unit - unit))), zero, zero, zero)


def times(value: Array, exponent: Array) -> Array:
    """value 2^exponent, in two steps, since the factor may not fit where the product does."""
    half = jnp.floor(exponent / 2)
    return value * _power(half) * _power(exponent - half)


def _joining(branch: Program, own: Scale, total: Scale) -> Program:
    """`branch` with its output in the unit of the sum."""
    last = conversion(own, total.unit)
    if branch and isinstance(branch[-1], ops.Affine):
        return (*branch[:-1], jax.tree.map(lambda c: c * last.w_var, branch[-1]))
    return (*branch, last)


def _affine(op: ops.Affine, scale: Scale, spatial: Shape, ntk: bool) -> tuple[ops.Op, Scale]:
    roots = isinstance(op, ops.Weights)
    given = jnp.stack([_like(scale, c) for c in (op.w_var, op.b_var, op.ntk_gain, op.ntk_bias)])
    weight, bias, gain, ntk_bias = _level(given) / (1 if roots else 2)
    loss = _padding_loss(op.window, spatial)
    levels = scale.levels + np.array([loss, 0, loss], given.dtype)
    added = jnp.logaddexp2(levels[0] + gain, ntk_bias) if ntk else _like(scale, -np.inf)
    after = Scale.suiting(jnp.logaddexp2(levels + weight, jnp.stack([bias, bias, added])))

    shifts = scale.unit * np.array([1, 0, 1, 0], given.dtype) - after.unit
    found = times(given, shifts) ** 2 if roots else times(given, 2 * shifts)
    found = stored(_finite_on(scale, found))
    return ops.Affine(found[0], found[1], found[2], found[3], op.window), after


def _erf(op: ops.Erf, scale: Scale) -> tuple[ops.Op, Scale]:
    a, b, c = (_like(scale, value) for value in (op.a, op.b, op.c))
    gain = _level(a) + jnp.minimum(_level(b), -scale.levels[np.array([0, 1, 0])])
    offset = _level(c) + np.array([0, 0, -np.inf], c.dtype)
    after = Scale.suiting(jnp.logaddexp2(scale.levels + gain, offset))
    # Where erf is linear to far below rounding, b can grow and a shrink by any one factor.
    linear = -4 * jnp.finfo(a.dtype).nmant
    boost = jnp.floor((linear - _level(b) - scale.levels[0]) / 2)
    boost = jnp.where(jnp.isfinite(boost), jnp.maximum(boost, 0), 0)
    shifts = -boost - after.unit, boost + scale.unit, -after.unit
    return ops.Erf(*map(times, (a, b, c), shifts)), after


def _padding_loss(window: ops.Window | None, spatial: Shape) -> float:
    """log2 of the least share of the variance that zero padding keeps, layer after layer."""
    if window is None or window.padding != "SAME":
        return 0.0
    share = 1.0
    for i, length in enumerate(spatial):
        before, after = window.margins(i, length)
        # A lopsided window moves the variance off the edge; a centred one only spreads it.
        offsets = range(-before, after + 1) if before == after else [0]
        share *= sum(max(length - abs(offset), 0) for offset in offsets) / length / window.shape[i]
    return math.log2(share)


def _level(root: Array) -> Array:
    """log2 of the square."""
    return 2 * jnp.log2(jnp.abs(lax.stop_gradient(root)))


def _like(scale: Scale, value: Any) -> Array:
    return jnp.asarray(value, scale.unit.dtype)


def _finite_on(scale: Scale, factor: Array) -> Array:
    """Times a blank kernel any factor gives 0, but one that has overflowed would give NaN."""
    return jnp.where(jnp.isinf(factor) & jnp.isinf(scale.levels[1]), 0, factor)


def _power(exponent: Array) -> Array:
    """2^exponent exactly, or the nearest normal power of two."""
    info = jnp.finfo(exponent.dtype)
    biased = jnp.clip(exponent, info.minexp, info.maxexp - 1) + (info.maxexp - 1)
    return lax.bitcast_convert_type(biased.astype(f"int{info.bits}") << info.nmant, exponent.dtype)
