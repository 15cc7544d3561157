"""Sliding windows for the finite layers and the reference rules: checks, padding and sums."""

import enum
import math
import operator
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ntkbatch._core import arguments
from ntkbatch._core.types import Shape
from ntkbatch._program.ops import Window


class Padding(enum.Enum):
    """What a window sees beyond the edge: the other side, zeros, or it stays inside.

    `CAUSAL` puts all the zeros first, so that no output of a convolution reads a later position.

    Example:
        >>> stax.Conv(1, (3,), padding=stax.Padding.SAME)
        Conv(1, (3,), padding='SAME')
    """

    CIRCULAR = "CIRCULAR"
    SAME = "SAME"
    VALID = "VALID"
    CAUSAL = "CAUSAL"


def window_arguments(
    name: str, shape: object, strides: object, padding: object, *, may_be_causal: bool = False
) -> dict[str, object]:
    """A layer's three window arguments, checked. `name` is that of the first."""
    shape = arguments.sizes(name, shape)
    strides = steps("strides", strides, name, shape)
    padding = arguments.choice("padding", padding, Padding)
    if padding == "CAUSAL" and not may_be_causal:
        raise ValueError(
            "Only Conv and ConvLocal take padding='CAUSAL'. Use 'VALID', 'SAME' or 'CIRCULAR'."
        )
    return {name: shape, "strides": strides, "padding": padding}


def steps(name: str, values: object, shape_name: str, shape: Shape) -> Shape | None:
    """Strides or a dilation, checked: None, or a positive integer for each axis of a window."""
    if values is None:
        return None
    values = arguments.sizes(name, values)
    if len(values) != len(shape):
        raise ValueError(f"`{name}`, {values}, needs an entry for each of `{shape_name}`, {shape}.")
    return values


def output_sizes(window: Window, sizes: Shape, who: str) -> Shape:
    """How many places the window takes along each spatial axis."""
    if len(sizes) != len(window.shape):
        raise ValueError(
            f"{who} has the window {window.shape}, but its input's spatial axes are {sizes}. Give "
            "the window one entry for each, and the input a batch and a channel axis besides."
        )
    spans = tuple(map(window.span, range(len(sizes))))
    if window.padding == "VALID" and any(map(operator.gt, spans, sizes)):
        dilated = "" if spans == window.shape else f", dilated to {spans}"
        raise ValueError(
            f"{who} has the window {window.shape}{dilated}, which doesn't fit in its input's "
            f"spatial axes, {sizes}. Use a smaller window, a larger input, or padding='SAME'."
        )
    return tuple(window.places(i, size) for i, size in enumerate(sizes))


def pad(x: Array, window: Window, i: int, axes: Sequence[int]) -> Array:
    """Pads `axes` of `x` as the window's `i`-th axis needs."""
    widths = [window.margins(i, n) if a in axes else (0, 0) for a, n in enumerate(x.shape)]
    if not any(map(any, widths)):
        return x
    if window.padding == "CIRCULAR":
        return jnp.pad(x, widths, mode="wrap")
    return lax.pad(x, np.zeros((), x.dtype), [(*width, 0) for width in widths])


def centres(x: Array, window: Window, axes: Sequence[int]) -> Array:
    """The entry of `x` under the window's anchor, at each of its places."""
    for i, axis in enumerate(axes):
        anchors = window.anchors(i, x.shape[axis])
        x = lax.slice_in_dim(x, anchors.start, anchors.stop, anchors.step, axis)
    return x


def transposed_size(window: Window, i: int, size: int) -> int:
    overhang = max(window.shape[i] - window.strides[i], 0) if window.padding == "VALID" else 0
    return size * window.strides[i] + overhang


def dilate(x: Array, window: Window, i: int, axis: int) -> Array:
    """Spaces and pads one axis, so that a plain sliding window gives the transposed convolution."""
    side, stride = window.shape[i], window.strides[i]
    before = side - 1 if window.padding == "VALID" or stride >= side else (side + stride - 1) // 2
    size = x.shape[axis]
    after = transposed_size(window, i, size) + side - 1 - before - size * stride
    zero, untouched = np.zeros((), x.dtype), [(0, 0, 0)] * x.ndim

    def only(width: tuple[int, int, int]) -> list[tuple[int, int, int]]:
        return [*untouched[:axis], width, *untouched[axis + 1 :]]

    if window.padding != "CIRCULAR":
        return lax.pad(x, zero, only((before, after + stride - 1, stride - 1)))
    x = lax.pad(x, zero, only((0, stride - 1, stride - 1)))
    return jnp.pad(x, [width[:2] for width in only((before, after, 0))], mode="wrap")


def divisor(x: Array, window: Window, i: int, axis: int, normalize_edges: bool) -> int | np.ndarray:
    """The window's size, less the padded zeros if `normalize_edges`, along one axis of `x`."""
    if not (normalize_edges and window.padding == "SAME"):
        return window.shape[i]
    counts = window.taps_inside(i, x.shape[axis])
    return counts.reshape([-1 if a == axis else 1 for a in range(x.ndim)]).astype(x.dtype)


def window_sum(x: Array, window: Window, i: int, axes: Sequence[int]) -> Array:
    """The sum over the window's `i`-th axis, which slides along the adjacent `axes` in step."""
    # Not a sum of shifted slices: XLA fuses those across layers, and compiling takes minutes.
    stride, first, end = window.strides[i], axes[0], axes[-1] + 1
    limits = list(x.shape)
    for axis in axes:
        limits[axis] = (window.places(i, x.shape[axis]) - 1) * stride + 1
    x = pad(x, window, i, axes)
    # With axes of sizes m and n merged into one, a step along both is a step of n + 1.
    step = window.taps(i).step * (1 if len(axes) == 1 else x.shape[axes[-1]] + 1)
    parts = x.shape[:first], x.shape[first:end], x.shape[end:]
    total = lax.reduce_window(
        x.reshape([math.prod(part) for part in parts]),
        0.0,
        lax.add,
        window_dimensions=(1, window.shape[i], 1),
        window_strides=(1, 1, 1),
        padding=((0, 0), (0, (window.shape[i] - 1) * step), (0, 0)),
        window_dilation=(1, step, 1),
    )
    strides = [stride if axis in axes else 1 for axis in range(x.ndim)]
    return lax.slice(total.reshape(x.shape), (0,) * x.ndim, limits, strides)
