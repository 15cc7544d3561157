"""A strided convolution as one of stride 1, whose transpose is several times faster on a CPU.

XLA transposes a stride by putting zeros between the entries, and then multiplies those too.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from ntkbatch._core.division import ceil_div
from ntkbatch._core.types import Shape
from ntkbatch._jaxpr.equations import Params


def is_plain_and_strided(params: Params) -> bool:
    rest = *params["lhs_dilation"], *params["rhs_dilation"]
    groups = params["feature_group_count"], params["batch_group_count"]
    return max(params["window_strides"], default=1) > 1 and max(*rest, *groups) == 1


def convolve(x: Array, filters: Array, params: Params, result: Shape) -> Array:
    """Moves the positions within each stride into the channels, of the input and filters alike."""
    into, own, out = params["dimension_numbers"]
    strides, rank = params["window_strides"], x.ndim - 2
    windows = [filters.shape[axis] for axis in own[2:]]
    taps = list(map(ceil_div, windows, strides))
    phases = list(map(min, windows, strides))

    def folded(array: Array, spec: Sequence[int], lows: list[int], lengths: list[int]) -> Array:
        array = array.transpose(spec[0], *spec[2:], spec[1])
        spatial = zip(lows, lengths, strides, array.shape[1:], strict=False)
        margins = [(low, n * stride - low - size, 0) for low, n, stride, size in spatial]
        array = lax.pad(array, jnp.zeros((), array.dtype), [(0, 0, 0), *margins, (0, 0, 0)])
        first, channels = array.shape[0], array.shape[-1]
        pairs = [size for pair in zip(lengths, strides, strict=True) for size in pair]
        array = array.reshape(first, *pairs, channels)
        for index, count in enumerate(phases):  # A window narrower than the stride skips some.
            array = lax.slice_in_dim(array, 0, count, axis=2 + 2 * index)
        array = array.transpose(0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), 2 * rank + 1)
        return array.reshape(first, *lengths, math.prod(phases) * channels)

    lengths = [result[axis] + count - 1 for axis, count in zip(out[2:], taps, strict=True)]
    last = (0, rank + 1, *range(1, rank + 1))
    return lax.conv_general_dilated(
        folded(x, into, [low for low, _ in params["padding"]], lengths),
        folded(filters, own, [0] * rank, taps),
        (1,) * rank,
        "VALID",
        dimension_numbers=lax.ConvDimensionNumbers(last, last, out),
        precision=params["precision"],
        preferred_element_type=params["preferred_element_type"],
    )
