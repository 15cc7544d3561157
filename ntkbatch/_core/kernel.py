"""The covariances of a network's outputs, with what is needed to carry them through more layers."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from ntkbatch._core import covariance
from ntkbatch._core.covariance import DimensionNumbers, Entry
from ntkbatch._core.types import Scalar

_ARRAYS = ("nngp", "ntk", "cov1", "cov2", "x1_is_x2", "mask1", "mask2")


@dataclasses.dataclass(frozen=True)
class Kernel:
    """The NNGP and NTK of two sets of examples, x1 and x2.

    Spatial axes come in pairs, (H, H, W, W), or singly, (H, W), if `diagonal_spatial`. There is
    no channel axis.

    Attributes:
        nngp: Covariance of the outputs for x1 and x2, of shape (n1, n2, spatial axes).
        ntk: The NTK, shaped like `nngp`. A 0-d zero before the first layer with weights.
        cov1: Covariance within x1: (n1, spatial axes), with n1 twice unless `diagonal_batch`.
        cov2: The same for x2, or None if x2 was None.
        x1_is_x2: Whether the two sets are equal.
        is_gaussian: Whether the outputs are Gaussian, as they are after Dense or Conv.
        is_reversed: Whether the spatial axes are in reverse order. Layers return False.
        is_input: Always False; kept for neural-tangents' field order.
        diagonal_batch: Whether `cov1` and `cov2` hold each example with itself only.
        diagonal_spatial: Whether the matrices hold each position with itself only.
        shape1: Shape of the finite network's output for x1.
        shape2: The same for x2.
        batch_axis: The axis of those shapes that counts examples.
        channel_axis: The axis of those shapes that is taken to infinity.
        mask1: Which outputs for x1 are hidden, or None.
        mask2: The same for x2.

    Example:
        >>> k = stax.Dense(1).kernel_fn(np.ones((5, 3)), np.ones((4, 3)))
        >>> k.ntk.shape, k.cov1.shape, k.shape1
        ((5, 4), (5,), (5, 1))
    """

    nngp: Any
    ntk: Any
    cov1: Any
    cov2: Any
    x1_is_x2: Any
    is_gaussian: bool
    is_reversed: bool
    is_input: bool
    diagonal_batch: bool
    diagonal_spatial: bool
    shape1: tuple[int, ...]
    shape2: tuple[int, ...]
    batch_axis: int
    channel_axis: int
    mask1: Any = None
    mask2: Any = None

    def replace(self, **changes: object) -> Self:
        """A copy with the given fields changed.

        Returns:
            A new `Kernel`.

        Example:
            >>> k = stax.Dense(1).kernel_fn(np.array([[1.0], [2.0]]))
            >>> print(k.replace(ntk=2 * k.ntk).ntk[0])
            [2. 4.]
        """
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def asdict(self) -> dict[str, Any]:
        """The fields by name. Arrays are not copied.

        Returns:
            A dict from the name of each field to its value.

        Example:
            >>> k = stax.Dense(1).kernel_fn(np.array([[1.0], [2.0]]))
            >>> k.asdict()["shape1"]
            (2, 1)
        """
        return {name: getattr(self, name) for name in FIELDS}

    def astuple(self) -> tuple[Any, ...]:
        """The fields in the constructor's order.

        Returns:
            A tuple from which `Kernel(*fields)` builds it again.

        Example:
            >>> k = stax.Dense(1).kernel_fn(np.array([[1.0], [2.0]]))
            >>> nb.Kernel(*k.astuple()).shape1
            (2, 1)
        """
        return tuple(self.asdict().values())

    def slice(self, n1_slice: slice, n2_slice: slice) -> Self:
        """The kernel of `x1[n1_slice]` and `x2[n2_slice]`.

        Returns:
            A `Kernel` of fewer examples.

        Example:
            >>> k = stax.Dense(1).kernel_fn(np.array([[1.0], [2.0]]))
            >>> print(k.slice(slice(1, 2), slice(None)).nngp)
            [[2. 4.]]
        """
        rows = range(self.shape1[self.batch_axis])[n1_slice]
        columns = range(self.shape2[self.batch_axis])[n2_slice]

        def between(matrix: Array | None) -> Array | None:
            return matrix if matrix is None or not matrix.ndim else matrix[n1_slice, n2_slice]

        def within(cov: Array, part: slice) -> Array:
            return cov[part] if self.diagonal_batch else cov[part, part]

        def visible(mask: Array | None, part: slice) -> Array | None:
            if mask is None or mask.shape[self.batch_axis] == 1:
                return mask
            return mask[(slice(None),) * self.batch_axis + (part,)]

        return self.replace(
            nngp=between(self.nngp),
            ntk=between(self.ntk),
            cov1=within(self.cov1, n1_slice),
            cov2=within(self.cov1 if self.cov2 is None else self.cov2, n2_slice),
            x1_is_x2=self.x1_is_x2 & (rows == columns),
            shape1=covariance.with_size(self.shape1, self.batch_axis, len(rows)),
            shape2=covariance.with_size(self.shape2, self.batch_axis, len(columns)),
            mask1=visible(self.mask1, n1_slice),
            mask2=visible(self.mask1 if self.cov2 is None else self.mask2, n2_slice),
        )

    def transpose(self, axes: Sequence[int] | None = None) -> Self:
        """Permutes the spatial axes of the matrices: (1, 0) turns (H, H, W, W) into (W, W, H, H).

        Batch axes stay in front, and no other field changes. None leaves the order as it is.

        Returns:
            A `Kernel` whose matrices have their spatial axes in that order.

        Example:
            >>> k = stax.Identity().kernel_fn(np.ones((1, 2, 3, 1)))
            >>> k.transpose((1, 0)).nngp.shape
            (1, 1, 3, 3, 2, 2)
        """
        count = len(self.shape1) - 2
        order = tuple(range(count) if axes is None else axes)
        if sorted(order) != list(range(count)):
            raise ValueError(
                f"`axes` must be a permutation of the kernel's {count} spatial axes, counted "
                f"from 0, but is {order}."
            )
        if not self.diagonal_spatial:
            order = tuple(2 * axis + side for axis in order for side in (0, 1))

        def permute(matrix: Array | None) -> Array | None:
            if matrix is None or not matrix.ndim:
                return matrix
            lead = matrix.ndim - len(order)
            return matrix.transpose(*range(lead), *(lead + axis for axis in order))

        return self.replace(**{name: permute(getattr(self, name)) for name in MATRICES})

    def reverse(self) -> Self:
        """Reverses the order of the spatial axes, and toggles `is_reversed`.

        Returns:
            A `Kernel` that describes the same outputs.

        Example:
            >>> k = stax.Identity().kernel_fn(np.ones((1, 2, 3, 1)))
            >>> k.reverse().nngp.shape, k.reverse().is_reversed
            ((1, 1, 3, 3, 2, 2), True)
        """
        order = range(len(self.shape1) - 2)[::-1]
        return self.transpose(order).replace(is_reversed=not self.is_reversed)

    def mask(self, mask1: Array | None, mask2: Array | None) -> Self:
        """Hides outputs: their covariances become zero. Masks have the rank of the outputs.

        Returns:
            A `Kernel` that holds the masks.

        Example:
            >>> k = stax.Dense(1).kernel_fn(np.array([[1.0], [2.0]]))
            >>> hidden = np.array([[False], [True]])
            >>> print(k.mask(hidden, None).nngp)
            [[1. 0.]
             [0. 0.]]
        """
        for mask in (mask1, mask2):
            if mask is not None and mask.shape[self.channel_axis] != 1:
                raise NotImplementedError(
                    f"A mask of shape {mask.shape} hides single channels, which a kernel doesn't "
                    f"hold. Give it size 1 along axis {self.channel_axis}."
                )
        if self.is_reversed:
            return self.reverse().mask(mask1, mask2).reverse()
        k = self._for_both(mask1, mask2)
        return k.replace(**covariance.masked(k, mask1, mask2))

    def dot_general(
        self,
        other1: Array | None,
        other2: Array | None,
        is_lhs: bool,
        dimension_numbers: DimensionNumbers,
    ) -> Self:
        """The kernel of `lax.dot_general` of the outputs for x1 and x2 with a constant for each.

        `is_lhs` says whether the constant is the left operand. `other2=None` means `other1`.

        Returns:
            The `Kernel` of the product, with its shapes and axes.

        Example:
            >>> k = stax.Dense(1).kernel_fn(np.array([[1.0], [2.0]]))
            >>> print(k.dot_general(3.0, None, False, (((), ()), ((), ()))).nngp[0])
            [ 9. 18.]
        """
        if other1 is None and other2 is None:
            return self
        if other1 is None:
            raise NotImplementedError("`other1` is None and `other2` is not. Give both.")
        k = (self.reverse() if self.is_reversed else self)._for_both(other1, other2)
        first, second = jnp.asarray(other1), jnp.asarray(other1 if other2 is None else other2)
        product = covariance.Product.of(dimension_numbers, not is_lhs, len(k.shape1), first.ndim)
        layout = covariance.product_layout(k, product, first.shape, second.shape, "dot_general")
        return k.replace(**covariance.multiplied(k, product, first, second), **layout)

    def __getitem__(self, idx: Entry | tuple[Entry, ...]) -> Self:
        """The kernel of `outputs[idx]`."""
        k = self.reverse() if self.is_reversed else self
        entries = covariance.spelled_out(idx, len(k.shape1), "The Kernel")
        changes = covariance.index_layout(k, entries, "The index") | covariance.indexed(k, entries)
        for name, shape in (("mask1", k.shape1), ("mask2", k.shape2)):
            if (mask := getattr(k, name)) is not None:
                changes[name] = covariance.full_mask(mask, shape, k.channel_axis)[tuple(entries)]
        return k.replace(**changes)

    __iter__ = None  # Python would otherwise iterate by indexing.

    def __mul__(self, factor: Scalar) -> Self:
        """The kernel of the outputs times a scalar."""
        return self._changed(MATRICES, lambda matrix: factor**2 * matrix)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Scalar) -> Self:
        return self * (1 / divisor)

    def __add__(self, shift: Scalar) -> Self:
        """The kernel of outputs of mean zero, plus a scalar."""
        return self._changed(("nngp", "cov1", "cov2"), lambda matrix: matrix + shift**2)

    __sub__ = __add__

    def __neg__(self) -> Self:
        return self

    __pos__ = __neg__

    def _for_both(self, first: object, second: object) -> Self:
        """If x2 was None and the two sides are about to be treated apart, each needs its `cov`."""
        if self.cov2 is not None or second is None or second is first:
            return self
        return self.replace(cov2=self.cov1, mask2=self.mask1)

    def _changed(self, names: Sequence[str], change: Callable[[Array], Array]) -> Self:
        matrices = {name: getattr(self, name) for name in names}
        return self.replace(**{name: change(m) for name, m in matrices.items() if m is not None})


FIELDS = tuple(field.name for field in dataclasses.fields(Kernel))
MATRICES = ("nngp", "ntk", "cov1", "cov2")
_STATIC = tuple(name for name in FIELDS if name not in _ARRAYS)


def _flatten_with_keys(kernel: Kernel) -> tuple[list[tuple[Hashable, object]], Hashable]:
    children: list[tuple[Hashable, object]] = [
        (jax.tree_util.GetAttrKey(name), getattr(kernel, name)) for name in _ARRAYS
    ]
    return children, tuple(getattr(kernel, name) for name in _STATIC)


def _unflatten(static: Any, children: Iterable[Any]) -> Kernel:
    return Kernel(**dict(zip(_ARRAYS + _STATIC, (*children, *static), strict=True)))


jax.tree_util.register_pytree_with_keys(Kernel, _flatten_with_keys, _unflatten)
