"""Convolutions that are transposed, or that have other weights at each position."""

import jax.numpy as jnp
from jax import Array, lax

from ntkbatch._core.types import Shape
from ntkbatch._layers.affine import Conv
from ntkbatch._network import windows
from ntkbatch._network.requirements import Bool, Diagonal, Requirements
from ntkbatch._network.state import Changes, KernelState, at_equal_positions
from ntkbatch._program import ops


class ConvTranspose(Conv):
    """A transposed convolution: `Conv`'s rule, on an input with `strides - 1` zeros put between
    its positions. The arguments are `Conv`'s, with no `dilation` and no "CAUSAL" padding.

    An output is hidden if any input that reaches it, other than by wrapping around, is.

    Returns:
        A layer whose params are `(W, b)`, as `Conv`'s are.

    Example:
        >>> stax.ConvTranspose(4, (3,), (2,), "SAME").init_fn(jax.random.key(0), (-1, 8, 3))[0]
        (-1, 16, 4)
    """

    def _check_window(self) -> None:
        if self.padding == "CAUSAL" or any(apart > 1 for apart in self.dilation or ()):
            raise ValueError(
                "ConvTranspose takes neither a `dilation` nor padding='CAUSAL'. Leave them out, or "
                "give them to a Conv after it."
            )

    def _places(self, spatial: Shape, who: str) -> Shape:
        window = self._window()
        windows.output_sizes(window._replace(padding="SAME"), spatial, who)  # Checks the rank.
        return tuple(windows.transposed_size(window, i, size) for i, size in enumerate(spatial))

    def _product(self, W: Array, x: Array) -> Array:
        layouts = self._layouts()
        if self.padding != "CIRCULAR":
            return lax.conv_transpose(
                x, W, self._strides(), self.padding, dimension_numbers=layouts
            )
        for i, axis in enumerate(self._source_axes()):
            x = windows.dilate(x, self._window(), i, axis)
        ones = (1,) * len(self.filter_shape)
        return lax.conv_general_dilated(x, W, ones, "VALID", dimension_numbers=layouts)

    def _slide(self, matrix: Array, i: int, axes: range) -> Array:
        return _transposed_mean(matrix, self._window(), i, axes)

    def _slide_mask(self, mask: Array) -> Array:
        reached, window = mask.astype(jnp.float32), self._window()
        window = window._replace(padding="SAME") if self.padding == "CIRCULAR" else window
        for i, axis in enumerate(self._source_axes()):
            reached = _transposed_mean(reached, window, i, range(axis, axis + 1))
        return reached > 0

    def _lower(self, k: KernelState) -> ops.Op | str:
        return "has no fused form"


def _transposed_mean(x: Array, window: ops.Window, i: int, axes: range) -> Array:
    for axis in axes:
        x = windows.dilate(x, window, i, axis)
    plain = ops.Window(window.shape, (1,) * len(window.shape), "VALID")
    return windows.window_sum(x, plain, i, axes) / window.shape[i]


class ConvLocal(Conv):
    """A convolution with its own weights and biases at each position (Novak et al.,
    arXiv:1810.05148). The arguments are `Conv`'s, but `s[1]` doesn't widen the output.

    Equal positions follow `Conv`'s rule, and unequal ones are independent.

    Returns:
        A layer whose params are `(W, b)`, each with axes for the output's positions.

    Example:
        >>> stax.ConvLocal(4, (3,)).init_fn(jax.random.key(0), (-1, 8, 3))[0]
        (-1, 6, 4)
    """

    def _requirements(self) -> Requirements:
        return super()._requirements()._replace(diagonal=Diagonal(Bool.YES, Bool.MAYBE))

    def _width(self, declared: int) -> int:
        return declared

    def _param_shapes(self, shape: Shape) -> tuple[Shape, Shape]:
        _, weights, target = self._layouts()
        sizes = dict(zip(target, self._shape(shape, "ConvLocal"), strict=True))
        sizes |= {"N": 1, "I": self._fan_in(shape), "O": self.out_chan}
        return tuple(sizes[c] for c in weights), tuple(sizes[c] for c in target)

    def _product(self, W: Array, x: Array) -> Array:
        x, padding = self._padded(x)
        return lax.conv_general_dilated_local(
            x, W, self._strides(), padding, self.filter_shape, None, self.dilation, self._layouts()
        )

    def _describe(self, k: KernelState, who: str) -> Changes:
        k.require_square(who)
        return super()._describe(k, who)

    def _rule(self, k: KernelState) -> KernelState:
        k = super()._rule(k)
        if k.diagonal_spatial:
            return k
        return k.map(lambda m: jnp.where(at_equal_positions(m, len(k.spatial)), m, 0))

    def _lower(self, k: KernelState) -> ops.Op | str:
        return "has no fused form"
