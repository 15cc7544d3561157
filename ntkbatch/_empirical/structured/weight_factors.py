"""The derivatives of matrix products, convolutions and look-ups in their weights, as factors."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from ntkbatch._empirical.structured import terms
from ntkbatch._empirical.structured.tape import Slot, Step
from ntkbatch._empirical.structured.terms import Outer
from ntkbatch._jaxpr.links import others

Factors = tuple[Array, Array, int, terms.Frame]
"""The inputs, cotangents, width and frame of an `Outer`."""


def factored(
    step: Step, cotangents: Array, scale: terms.Scale, link: Sequence[int | None] | None
) -> Outer | None:
    """The term for the weights of `step`, or None if it has no such form.

    `cotangents` is (O, n, *result), with one example's part of the result. `link` gives the axes
    of examples of the operands, if they have any.
    """
    position = next(i for i, operand in enumerate(step.operands) if isinstance(operand, Slot))
    rule = _RULES.get((step.name, position))
    # Real weights see the real part of a complex product, which is no product of real parts.
    if rule is None or len(step.slots) > 1 or jnp.iscomplexobj(cotangents):
        return None
    axis = None if link is None else link[1 - position]
    other = terms.by_example(jnp.asarray(step.operands[1 - position]), axis, cotangents.shape[1])
    factors = rule(step, other, cotangents, position)
    return None if factors is None else Outer(*factors[:2], scale, *factors[2:])


def _shifted(by: int, *groups: Sequence[int]) -> list[list[int]]:
    return [[axis + by for axis in group] for group in groups]


def _dot(step: Step, inputs: Array, cotangents: Array, own: int) -> Factors:
    summed, batch = step.params["dimension_numbers"]
    shape, other = step.shapes[own], 1 - own
    free = [others(len(step.shapes[i]), (*summed[i], *batch[i])) for i in (0, 1)]
    start, middle = len(batch[0]), len(batch[0]) + len(free[0])
    placed = range(start, middle), range(middle, cotangents.ndim - 2)
    inputs = terms.merged(inputs, [0], *_shifted(1, batch[other], free[other], summed[other]))
    groups = _shifted(2, range(start), placed[other], placed[own])
    frame = terms.frame_of(shape, [*batch[own], *free[own], *summed[own]])
    return inputs, terms.merged(cotangents, [0], [1], *groups), inputs.shape[-1], frame


def _convolution(step: Step, inputs: Array, cotangents: Array, own: int) -> Factors | None:
    params, shape = step.params, step.shapes[own]
    if params["batch_group_count"] != 1:
        return None
    into, filters, out = params["dimension_numbers"]
    groups, rank = params["feature_group_count"], len(shape) - 2
    # (n, batch, *spatial, channels), and (O, n, batch, *spatial, channels).
    inputs = inputs.transpose(0, *(1 + axis for axis in (into[0], *into[2:], into[1])))
    cotangents = cotangents.transpose(0, 1, *(2 + axis for axis in (out[0], *out[2:], out[1])))
    margins = [
        (low, high, dilation - 1)
        for (low, high), dilation in zip(params["padding"], params["lhs_dilation"], strict=True)
    ]
    none = (0, 0, 0)
    patches = lax.pad(inputs, jnp.zeros((), inputs.dtype), [none, none, *margins, none])
    for index in reversed(range(rank)):  # Each puts its offsets before those of the later axes.
        stride, dilation = params["window_strides"][index], params["rhs_dilation"][index]
        span = (cotangents.shape[3 + index] - 1) * stride + 1
        starts = range(0, shape[filters[2 + index]] * dilation, dilation)
        windows = [lax.slice_in_dim(patches, s, s + span, stride, 2 + index) for s in starts]
        patches = jnp.stack(windows, 2 + rank)
    count, positions = inputs.shape[0], math.prod(cotangents.shape[2:-1])
    offsets = math.prod(shape[axis] for axis in filters[2:])
    patches = patches.reshape(count, positions, offsets, groups, shape[filters[1]])
    patches = terms.merged(patches, [0], [3], [1], [2, 4])
    columns = shape[filters[0]] // groups
    cotangents = cotangents.reshape(*cotangents.shape[:2], positions, groups, columns)
    frame = terms.frame_of(shape, [filters[0], *filters[2:], filters[1]])
    return patches, jnp.swapaxes(cotangents, 2, 3), patches.shape[-1], frame


def _lookup(step: Step, indices: Array, cotangents: Array, own: int) -> Factors | None:
    numbers, sizes = step.params["dimension_numbers"], step.params["slice_sizes"]
    shape = step.shapes[own]
    chosen = [axis for axis, size in enumerate(shape) if sizes[axis] != size]
    width = math.prod(shape[axis] for axis in chosen)
    simple = all(sizes[axis] == 1 and axis in numbers.start_index_map for axis in chosen)
    if numbers.operand_batching_dims or not simple or width >= 2**31:
        return None
    indices = indices.reshape(indices.shape[0], math.prod(indices.shape[1:-1]), indices.shape[-1])
    if indices.dtype.itemsize < 4:
        indices = indices.astype(jnp.int32)
    ids, valid = jnp.zeros(indices.shape[:2], jnp.int32), jnp.ones(indices.shape[:2], bool)
    for position, axis in enumerate(numbers.start_index_map):
        start = jnp.clip(indices[..., position], 0, shape[axis] - sizes[axis])
        valid &= start == indices[..., position]
        if axis in chosen:
            ids += start.astype(jnp.int32) * math.prod(shape[a] for a in chosen if a > axis)
    positions = others(cotangents.ndim - 2, numbers.offset_dims)
    cotangents = terms.merged(
        cotangents, [0], [1], [], *_shifted(2, positions, numbers.offset_dims)
    )
    if step.params["mode"] != lax.GatherScatterMode.CLIP:  # As in JAX, a miss has no gradient.
        cotangents = jnp.where(valid[None, :, None, :, None], cotangents, 0)
    return ids, cotangents, width, terms.frame_of(shape, [*others(len(shape), chosen), *chosen])


_RULES = {
    ("conv_general_dilated", 1): _convolution,
    ("dot_general", 0): _dot,
    ("dot_general", 1): _dot,
    ("gather", 0): _lookup,
}
