"""Layers that sum or average over positions or do away with them."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from ntkbatch._core import arguments, covariance
from ntkbatch._core.types import Scalar, Shape
from ntkbatch._network import masks, windows
from ntkbatch._network.layer import Params
from ntkbatch._network.requirements import Bool, Diagonal, Requirements
from ntkbatch._network.state import UNEVEN, Changes, KernelState, Keywords, spatial_diagonal
from ntkbatch._network.unary import Axial, Unary
from ntkbatch._program import ops


class Pool(Axial):
    """A linear map P of the positions, the same in every channel: K' = P K P^T, and T likewise.

    If K is zero off its diagonal, the diagonal of K' is that of K under P's squared entries.
    """

    _reads_mask = _is_homogeneous = _keeps_means = True
    _averages: bool


class WindowPool(Pool):
    window_shape: Shape
    strides: Shape | None
    padding: str
    normalize_edges: bool = False

    def _window(self) -> ops.Window:
        strides = self.strides or (1,) * len(self.window_shape)
        return ops.Window(self.window_shape, strides, self.padding)

    def _requirements(self) -> Requirements:
        # A window that wraps around may meet one position twice.
        reads = Bool.NO if self.padding == "CIRCULAR" else Bool.MAYBE
        return Requirements(self.batch_axis, self.channel_axis, Diagonal(reads, Bool.NO))

    def _shape(self, shape: Shape, who: str) -> Shape:
        axes = self._spatial_axes(len(shape))
        places = windows.output_sizes(self._window(), tuple(shape[axis] for axis in axes), who)
        sizes = dict(zip(axes, places, strict=True))
        return tuple(sizes.get(axis, size) for axis, size in enumerate(shape))

    def _slide(self, x: Array, i: int, axis: int, power: int = 1) -> Array:
        window = self._window()
        total = windows.window_sum(x, window, i, [axis])
        if not self._averages:
            return total
        return total / windows.divisor(x, window, i, axis, self.normalize_edges) ** power

    def _run(
        self, params: Params, x: Array, mask: Array | None, options: Keywords, who: str
    ) -> Array:
        self._shape(x.shape, who)
        x = x.astype(jnp.result_type(x, 1.0))
        for i, axis in enumerate(self._spatial_axes(x.ndim)):
            x = self._slide(x, i, axis)
        return x

    def _mask(self, mask: Array, shape: Shape) -> Array:
        return windows.centres(mask, self._window(), self._spatial_axes(mask.ndim))

    def _rule(self, k: KernelState) -> KernelState:
        group = 1 if k.diagonal_spatial else 2
        count = group * len(k.spatial)

        def pool(matrix: Array) -> Array:
            for i in range(count):
                matrix = self._slide(matrix, i // group, matrix.ndim - count + i, 2 // group)
            return matrix

        return k.map(pool)

    def _lower(self, k: KernelState) -> ops.Program:
        mean = ops.AvgPool(self._window(), self.normalize_edges and self.padding == "SAME")
        taps = float(math.prod(self.window_shape))
        return (mean,) if self._averages else (mean, ops.scaling(taps))


class AvgPool(WindowPool):
    """The mean over a sliding window.

    Args:
        window_shape: The window's size along each spatial axis.
        strides: The step along each. None means 1, not the window's size.
        padding: "VALID", "SAME" (zeros) or "CIRCULAR".
        normalize_edges: Under "SAME", whether to leave the padded zeros out of the divisor.
        batch_axis: The axis that counts examples.
        channel_axis: The axis that counts channels.

    Returns:
        A layer with no params.

    Example:
        >>> x = np.array([[[1.0], [2.0], [6.0]]])  # One example, three positions, one channel.
        >>> print(stax.AvgPool((2,)).apply_fn((), x).ravel())
        [1.5 4. ]
    """

    _averages = True

    def __init__(
        self,
        window_shape: Sequence[int],
        strides: Sequence[int] | None = None,
        padding: str | windows.Padding = "VALID",
        normalize_edges: bool = False,
        batch_axis: int = 0,
        channel_axis: int = -1,
    ) -> None:
        self._set(**windows.window_arguments("window_shape", window_shape, strides, padding))
        self._set(normalize_edges=bool(normalize_edges))
        self._set_axes(batch_axis, channel_axis)


class SumPool(WindowPool):
    """The sum over a sliding window. The arguments are `AvgPool`'s.

    Returns:
        A layer with no params.

    Example:
        >>> x = np.array([[[1.0], [2.0], [6.0]]])  # One example, three positions, one channel.
        >>> print(stax.SumPool((2,)).apply_fn((), x).ravel())
        [3. 8.]
    """

    _averages = False

    def __init__(
        self,
        window_shape: Sequence[int],
        strides: Sequence[int] | None = None,
        padding: str | windows.Padding = "VALID",
        batch_axis: int = 0,
        channel_axis: int = -1,
    ) -> None:
        self._set(**windows.window_arguments("window_shape", window_shape, strides, padding))
        self._set_axes(batch_axis, channel_axis)


class GlobalPool(Pool):
    def __init__(self, batch_axis: int = 0, channel_axis: int = -1) -> None:
        self._set_axes(batch_axis, channel_axis)

    def _requirements(self) -> Requirements:
        diagonal = Diagonal(Bool.MAYBE, Bool.YES)
        return Requirements(self.batch_axis, self.channel_axis, diagonal, keeps_axes=False)

    def _shape(self, shape: Shape, who: str) -> Shape:
        spatial = self._spatial_axes(len(shape))
        return tuple(size for axis, size in enumerate(shape) if axis not in spatial)

    def _run(
        self, params: Params, x: Array, mask: Array | None, options: Keywords, who: str
    ) -> Array:
        axes = self._spatial_axes(x.ndim)
        return masks.visible_mean(x, mask, axes) if self._averages else x.sum(axes)

    def _mask(self, mask: Array, shape: Shape) -> Array:
        return mask.all(self._spatial_axes(mask.ndim))

    def _describe(self, k: KernelState, who: str) -> Changes:
        batch_axis = int(k.batch_axis > k.channel_axis)
        return {"batch_axis": batch_axis, "channel_axis": 1 - batch_axis, "diagonal_spatial": False}

    def _rule(self, k: KernelState) -> KernelState:
        axes = covariance.spatial_axes(k)
        count = len(axes) * (1 if k.diagonal_spatial else 2)
        hidden = k.mask1, k.mask1 if k.mask2 is None else k.mask2
        changes = {}
        for m in covariance.matrices(k):
            value = _mean_of_last(m.value, count)
            factor: Scalar = float(math.prod(m.value.shape[value.ndim :]))
            for side, which in enumerate(m.sets if self._averages else ()):
                if hidden[which] is None:
                    factor /= math.prod((k.shape1, k.shape2)[which][axis] for axis in axes)
                else:
                    visible = jnp.sum(~hidden[which], axes, value.dtype, keepdims=True)
                    visible = covariance.on_side(m, side, jnp.maximum(visible, 1), k.channel_axis)
                    factor /= visible.reshape(visible.shape[: value.ndim])
            changes[m.name] = value * factor
        return k.replace(**changes)


class GlobalAvgPool(GlobalPool):
    """The mean over all visible positions: K' is the mean of K over all pairs of them.

    Returns:
        A layer with no params, whose output has no spatial axes.

    Example:
        >>> x = np.array([[[1.0], [2.0], [6.0]]])  # One example, three positions, one channel.
        >>> print(stax.GlobalAvgPool().apply_fn((), x).ravel())
        [3.]
    """

    _averages = True

    def _lower(self, k: KernelState) -> ops.Op:
        return ops.GlobalAvgPool()


class GlobalSumPool(GlobalPool):
    """The sum over all positions: K' is the sum of K over all pairs of them.

    Returns:
        A layer with no params, whose output has no spatial axes.

    Example:
        >>> x = np.array([[[1.0], [2.0], [6.0]]])  # One example, three positions, one channel.
        >>> print(stax.GlobalSumPool().apply_fn((), x).ravel())
        [9.]
    """

    _averages = False

    def _lower(self, k: KernelState) -> ops.Program:
        return ops.GlobalAvgPool(skips_hidden=False), ops.scaling(float(math.prod(k.spatial)))


class Flatten(Unary):
    """Makes every position a channel: K' is the mean of K over pairs of equal positions.

    The output is not Gaussian, since its channels differ in variance.

    Args:
        batch_axis: The input's axis that counts examples.
        batch_axis_out: The output's: 0 or 1.

    Returns:
        A layer with no params, whose output has two axes.

    Example:
        >>> stax.Flatten().init_fn(jax.random.key(0), (-1, 8, 8, 3))[0]
        (-1, 192)
    """

    _is_homogeneous = _keeps_means = True
    batch_axis: int
    batch_axis_out: int

    def __init__(self, batch_axis: int = 0, batch_axis_out: int = 0) -> None:
        out = arguments.integer("batch_axis_out", batch_axis_out)
        if not -2 <= out < 2:
            raise ValueError(f"`batch_axis_out` must be 0 or 1, but is {out}.")
        self._set(batch_axis=arguments.integer("batch_axis", batch_axis), batch_axis_out=out % 2)

    def _requirements(self) -> Requirements:
        return Requirements(self.batch_axis, None, Diagonal(Bool.YES, Bool.YES), keeps_axes=False)

    def _shape(self, shape: Shape, who: str) -> Shape:
        others = list(shape)
        n = others.pop(self.batch_axis)
        return (math.prod(others), n) if self.batch_axis_out else (n, math.prod(others))

    def _forward(self, params: Params, x: Array) -> Array:
        return jnp.moveaxis(x, self.batch_axis, -self.batch_axis_out).reshape(
            self._shape(x.shape, "Flatten")
        )

    def _mask(self, mask: Array, shape: Shape) -> Array:
        return self._forward((), jnp.broadcast_to(mask, shape))

    def _describe(self, k: KernelState, who: str) -> Changes:
        k.require_square(who)
        return {
            "weights": k.weights | {UNEVEN} if k.spatial else k.weights,
            "batch_axis": self.batch_axis_out,
            "channel_axis": 1 - self.batch_axis_out,
            "diagonal_spatial": False,
            "is_gaussian": False,
            "origin": who,
        }

    def _rule(self, k: KernelState) -> KernelState:
        count = len(k.spatial)
        if not k.diagonal_spatial:
            k = k.map(lambda matrix: spatial_diagonal(matrix, count))
        return k.map(lambda matrix: _mean_of_last(matrix, count))

    def _means(self, k: KernelState) -> tuple[Array, ...]:
        # Without a mask to match, the channels of a position can go on sharing their entry.
        return tuple(
            self._forward((), mean if mask is None else jnp.broadcast_to(mean, shape))
            for (mean, mask), shape in zip(k.each_set(), (k.shape1, k.shape2), strict=True)
        )

    def _lower(self, k: KernelState) -> ops.Op:
        return ops.Flatten()


def _mean_of_last(matrix: Array, count: int) -> Array:
    # One axis at a time: a single float32 sum over a million entries loses three digits.
    for _ in range(count):
        matrix = matrix.mean(-1)
    return matrix
