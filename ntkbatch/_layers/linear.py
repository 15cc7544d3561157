"""Fixed linear maps P of the outputs, the same in every channel: K' = P K P^T, and T likewise."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ntkbatch._core import arguments, covariance
from ntkbatch._core.arguments import Constant
from ntkbatch._core.covariance import DimensionNumbers, Entry
from ntkbatch._core.types import AnyArray, Shape
from ntkbatch._network.layer import Params
from ntkbatch._network.requirements import ALL_PAIRS, Diagonal, Requirements
from ntkbatch._network.state import Changes, KernelState, Keywords
from ntkbatch._network.unary import Axial
from ntkbatch._program import ops


class DotGeneral(Axial):
    """`lax.dot_general` of the input and a constant array, which is a leaf of the network.

    Args:
        lhs: The constant, if it is the left operand.
        rhs: The constant, if it is the right operand. With neither, this is the identity.
        dimension_numbers: As for `lax.dot_general`. A kernel cannot have the channel axis here,
            and no layer can follow a sum over the batch axis.
        precision: For the finite network.
        batch_axis: The input's axis that counts examples.
        channel_axis: The input's axis that counts channels.

    Returns:
        A layer with no params.

    Example:
        >>> print(stax.DotGeneral(rhs=3.0).apply_fn((), np.array([[1.0, 2.0]])))
        [[3. 6.]]
    """

    _children = ("lhs", "rhs")
    lhs: Constant | None
    rhs: Constant | None
    dimension_numbers: DimensionNumbers
    precision: lax.PrecisionLike

    def __init__(
        self,
        *,
        lhs: object = None,
        rhs: object = None,
        dimension_numbers: DimensionNumbers = (((), ()), ((), ())),
        precision: lax.PrecisionLike = None,
        batch_axis: int = 0,
        channel_axis: int = -1,
    ) -> None:
        if lhs is not None and rhs is not None:
            raise ValueError("DotGeneral's input is one operand. Give `lhs` or `rhs`, not both.")
        try:
            (a, b), (c, d) = (
                [arguments.integers("dimension_numbers", axes) for axes in pair]
                for pair in dimension_numbers
            )
            valid = len(a) == len(b) and len(c) == len(d) and min((0, *a, *b, *c, *d)) == 0
        except (TypeError, ValueError):
            valid = False
        if not valid:
            raise ValueError(
                "`dimension_numbers` must be ((lhs_contracting, rhs_contracting), (lhs_batch, "
                f"rhs_batch)), with axes counted from 0, but is {dimension_numbers!r}."
            )
        self._set(
            lhs=None if lhs is None else Constant("lhs", lhs),
            rhs=None if rhs is None else Constant("rhs", rhs),
            dimension_numbers=((a, b), (c, d)),
            precision=precision,
        )
        self._set_axes(batch_axis, channel_axis)

    @property
    def _constant(self) -> Any:
        return self.rhs if self.lhs is None else self.lhs

    def _product(self, ndim: int) -> covariance.Product:
        on_left, other = self.lhs is None, len(self._constant.shape)
        return covariance.Product.of(self.dimension_numbers, on_left, ndim, other)

    def _requirements(self) -> Requirements:
        summed = set(self.dimension_numbers[0][self.lhs is not None] if self._constant else ())
        # A negative batch axis may be any of them.
        batch = self.batch_axis in summed or (self.batch_axis < 0 and bool(summed))
        diagonal = ALL_PAIRS if summed - {self.batch_axis} else Diagonal()
        return Requirements(self.batch_axis, self.channel_axis, diagonal, False, full_batch=batch)

    def _shape(self, shape: Shape, who: str) -> Shape:
        if self._constant is None:
            return shape
        product, other = self._product(len(shape)), self._constant.shape
        for own, axis in (product.contracted | product.shared).items():
            if own >= len(shape) or axis >= len(other) or shape[own] not in (-1, other[axis]):
                raise TypeError(
                    f"{who} pairs axis {own} of its input, of shape {shape}, with axis "
                    f"{axis} of its constant, of shape {other}. Change `dimension_numbers` or the "
                    "constant, so that their sizes agree."
                )
        return product.shape(shape, other)

    def _dot(self, x: Array, other: AnyArray | float) -> Array:
        dtype = jnp.result_type(x, other, 1.0)
        x, other = x.astype(dtype), jnp.asarray(other, dtype)
        lhs, rhs = (x, other) if self.lhs is None else (other, x)
        return lax.dot_general(
            lhs, rhs, dimension_numbers=self.dimension_numbers, precision=self.precision
        )

    def _run(
        self, params: Params, x: Array, mask: Array | None, options: Keywords, who: str
    ) -> Array:
        self._shape(x.shape, who)
        return x if self._constant is None else self._dot(x, self._constant.value)

    def _mask(self, mask: Array, shape: Shape) -> Array:
        """An output is hidden if no visible input has a part in it."""
        if self._constant is None:
            return mask
        product = self._product(len(shape))
        if self.channel_axis % len(shape) in product.contracted | product.shared:
            mask = jnp.broadcast_to(mask, shape)
        reach = jnp.asarray(self._constant.value != 0, jnp.float32)
        return self._dot((~mask).astype(jnp.float32), reach) == 0

    def _describe(self, k: KernelState, who: str) -> Changes:
        if self._constant is None:
            return {}
        product, other = self._product(len(k.shape1)), self._constant.shape
        layout = covariance.product_layout(k, product, other, other, who)
        if k.batch_axis in product.contracted | product.shared:
            k.context.obstacle = f"{who} has a constant for each example"
        return layout | ({"origin": who} if layout["batch_axis"] is None else {})

    def _rule(self, k: KernelState) -> KernelState:
        if self._constant is None:
            return k
        product, other = self._product(len(k.shape1)), jnp.asarray(self._constant.value)
        result = k.replace(**covariance.multiplied(k, product, other, other))
        if k.batch_axis in product.contracted:
            return result.replace(same=None)
        if k.batch_axis in product.shared:
            return result.replace(same=k.same & jnp.eye(k.same.shape[0], dtype=bool))
        return result

    def _lower(self, k: KernelState) -> ops.Program | str:
        if self._constant is None:
            return ()
        if self._constant.shape:
            return "has a fused form only for a scalar"
        return (ops.scaling(self._constant.value),)


class _Slice:
    """`Slice[1:, ..., 0]` is that index, for `Index`.

    Example:
        >>> stax.Slice[1:, 0]
        (slice(1, None, None), 0)
    """

    def __getitem__(self, idx: object) -> object:
        return idx

    def __repr__(self) -> str:
        return "Slice"


Slice = _Slice()


class Index(Axial):
    """`inputs[idx]`, as in NumPy.

    Args:
        idx: Such as `Slice[:, 0, ::2]`. For a kernel, it leaves the channel axis whole, gives the
            batch axis no plain integer, and has one list of integers at most.
        batch_axis: The input's axis that counts examples.
        channel_axis: The input's axis that counts channels.

    Returns:
        A layer with no params.

    Example:
        >>> x = np.array([[[1.0], [2.0], [6.0]]])  # One example, three positions, one channel.
        >>> print(stax.Index(stax.Slice[:, ::2]).apply_fn((), x).ravel())
        [1. 6.]
    """

    entries: tuple[Hashable, ...]
    """`idx`, made hashable."""

    def __init__(self, idx: object, batch_axis: int = 0, channel_axis: int = -1) -> None:
        self._set(entries=tuple(map(_frozen, idx if isinstance(idx, tuple) else (idx,))))
        self._set_axes(batch_axis, channel_axis)

    @property
    def idx(self) -> tuple[Entry, ...]:
        return tuple(map(_thawed, self.entries))

    def _requirements(self) -> Requirements:
        # A list may name one position twice, which correlates two positions of the output.
        lists = any(isinstance(entry, np.ndarray) for entry in self.idx)
        return Requirements(
            self.batch_axis, self.channel_axis, Diagonal() if lists else None, False
        )

    def _shape(self, shape: Shape, who: str) -> Shape:
        entries = covariance.spelled_out(self.idx, len(shape), who)
        own = [entry for entry in entries if entry is not None]
        if any(n < 0 and not covariance.is_whole(e) for n, e in zip(shape, own, strict=True)):
            raise ValueError(
                f"{who} indexes an axis whose size is not given in {shape}. Give init_fn that size."
            )
        try:
            small, large = (
                covariance.indexed_shape(tuple(size if n < 0 else n for n in shape), entries)
                for size in (1, 2)
            )
        except IndexError as error:
            raise IndexError(
                f"{who} cannot index its input, of shape {shape}: {error}. Change `idx`."
            ) from None
        return tuple(a if a == b else -1 for a, b in zip(small, large, strict=True))

    def _forward(self, params: Params, x: Array) -> Array:
        self._shape(x.shape, "Index")  # JAX would clamp an integer that is out of range.
        return x[self.idx]

    def _mask(self, mask: Array, shape: Shape) -> Array:
        entries = covariance.spelled_out(self.idx, len(shape), "Index")
        if not covariance.is_whole([e for e in entries if e is not None][self.channel_axis]):
            mask = jnp.broadcast_to(mask, shape)
        return mask[self.idx]

    def _examples(self, k: KernelState, who: str) -> tuple[list[Entry], Entry]:
        entries = covariance.spelled_out(self.idx, len(k.shape1), who)
        return entries, [entry for entry in entries if entry is not None][k.batch_axis]

    def _describe(self, k: KernelState, who: str) -> Changes:
        entries, examples = self._examples(k, who)
        if not covariance.is_whole(examples):
            k.context.obstacle = f"{who} indexes the batch axis"
        return covariance.index_layout(k, entries, who)

    def _rule(self, k: KernelState) -> KernelState:
        entries, examples = self._examples(k, k.who)
        return k.replace(**covariance.indexed(k, entries), same=k.same[examples][:, examples])


def _frozen(entry: object) -> Hashable:
    if entry is None or entry is ...:
        return entry
    if isinstance(entry, slice):
        parts = entry.start, entry.stop, entry.step
        return "slice", tuple(n if n is None else arguments.integer("idx", n) for n in parts)
    if not isinstance(entry, jax.core.Tracer):
        array = np.asarray(entry)
        array = np.flatnonzero(array) if array.dtype == bool and array.ndim == 1 else array
        if array.dtype.kind in "iu":
            return ("array", array.shape, tuple(array.flat)) if array.ndim else int(array)
    raise TypeError(
        f"`idx` may hold slices, integers, lists of them, None and `...`, but holds {entry!r}."
    )


def _thawed(entry: Any) -> Entry:
    if not isinstance(entry, tuple):
        return entry
    return (
        slice(*entry[1]) if entry[0] == "slice" else np.array(entry[2], np.int32).reshape(entry[1])
    )


class ImageResize(Axial):
    """`jax.image.resize`.

    Args:
        shape: The output's size along every axis, with -1 for those that keep theirs. For a
            kernel, the channel axis must have -1.
        method: "nearest", "linear", "cubic", or any other of `jax.image.ResizeMethod`.
        antialias: Whether to widen the filter when shrinking.
        precision: For the finite network.
        batch_axis: The axis that counts examples.
        channel_axis: The axis that counts channels.

    Returns:
        A layer with no params.

    Example:
        >>> stax.ImageResize((-1, 4, 4, -1), "linear").init_fn(jax.random.key(0), (-1, 8, 8, 3))[0]
        (-1, 4, 4, 3)
    """

    shape: Shape
    method: str | jax.image.ResizeMethod
    antialias: bool
    precision: lax.PrecisionLike

    def __init__(
        self,
        shape: Sequence[int],
        method: str | jax.image.ResizeMethod,
        antialias: bool = True,
        precision: lax.PrecisionLike = lax.Precision.HIGHEST,
        batch_axis: int = 0,
        channel_axis: int = -1,
    ) -> None:
        sizes = arguments.integers("shape", shape)
        if any(size < 1 and size != -1 for size in sizes):
            raise ValueError(f"`shape` must hold positive sizes and -1, but is {sizes}.")
        if not isinstance(method, jax.image.ResizeMethod):
            try:
                jax.image.ResizeMethod.from_string(method.lower())
            except (ValueError, AttributeError):
                raise ValueError(
                    f"{method!r} is not a resize method. Use 'nearest', 'linear', 'cubic', "
                    "'lanczos3' or 'lanczos5'."
                ) from None
            method = method.lower()
        self._set(shape=sizes, method=method, antialias=bool(antialias), precision=precision)
        self._set_axes(batch_axis, channel_axis)

    def _resized_axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.shape) if size != -1]

    def _requirements(self) -> Requirements:
        ndim, resized = len(self.shape), self._resized_axes()
        spatial = set(resized) & set(self._spatial_axes(ndim))
        return Requirements(
            self.batch_axis,
            self.channel_axis,
            ALL_PAIRS if spatial else Diagonal(),
            full_batch=self.batch_axis % ndim in resized,
        )

    def _shape(self, shape: Shape, who: str) -> Shape:
        if len(shape) != len(self.shape):
            raise ValueError(
                f"{who} has shape={self.shape}, but its input's is {shape}. Give it an entry for "
                "every axis, with -1 for those that keep their size."
            )
        return tuple(old if new == -1 else new for old, new in zip(shape, self.shape, strict=True))

    def _forward(self, params: Params, x: Array) -> Array:
        shape = self._shape(x.shape, "ImageResize")
        return jax.image.resize(x, shape, self.method, self.antialias, self.precision)

    def _weights(self, old: int, new: int, dtype: np.dtype) -> Array:
        """The resizing of one axis as a matrix, (new, old)."""
        return jax.image.resize(jnp.eye(old, dtype=dtype), (new, old), self.method, self.antialias)

    def _mask(self, mask: Array, shape: Shape) -> Array:
        """An output is hidden if no visible input has a part in it."""
        visible, dtype = ~mask, jnp.result_type(float)
        for axis in self._resized_axes():
            if mask.shape[axis] == shape[axis]:
                reach = self._weights(shape[axis], self.shape[axis], dtype) != 0
                visible = _along(reach.astype(dtype), visible.astype(dtype), axis) > 0
        return ~visible

    def _describe(self, k: KernelState, who: str) -> Changes:
        if self.shape[k.channel_axis] != -1:
            raise ValueError(
                f"{who} resizes the channel axis, which is infinite in a kernel. Set "
                f"`shape[{k.channel_axis}]` to -1."
            )
        if self.shape[k.batch_axis] != -1:
            k.context.obstacle = f"{who} resizes the batch axis"
        return {}

    def _rule(self, k: KernelState) -> KernelState:
        for axis in self._resized_axes():

            def resize(matrix: Array, own: int, size: int = self.shape[axis]) -> Array:
                return _along(self._weights(matrix.shape[own], size, matrix.dtype), matrix, own)

            k = k.replace(**covariance.along(k, axis, resize))
        return k if self.shape[k.batch_axis] == -1 else k.with_examples_mixed()


def _along(weights: Array, x: Array, axis: int) -> Array:
    product = jnp.tensordot(weights, x, (1, axis), precision=lax.Precision.HIGHEST)
    return jnp.moveaxis(product, 0, axis)
