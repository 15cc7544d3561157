"""Hidden entries, as in padded sequences. A mask is True where an entry is hidden.

It has the rank of the array that it hides parts of. Its channel axis has size 1 once a layer has
mixed the channels.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias, TypeGuard

import jax
import jax.numpy as jnp
from jax import Array


@dataclasses.dataclass(frozen=True)
class MaskedArray:
    """What `apply_fn` returns when given `mask_constant`.

    Attributes:
        masked_value: The outputs. The next layer, and `unmask_fn`, read hidden ones as zeros.
        mask: True where an output is hidden. It broadcasts against `masked_value`.

    Example:
        >>> print(stax.Relu().apply_fn((), np.array([[1.0, -9.0]]), mask_constant=-9.0).mask)
        [[False  True]]
    """

    masked_value: Any
    mask: Any

    def replace(self, **changes: Array) -> Self:
        """A copy with the given fields changed."""
        return dataclasses.replace(self, **changes)

    def asdict(self) -> dict[str, Array]:
        """The fields by name."""
        return {"masked_value": self.masked_value, "mask": self.mask}

    def astuple(self) -> tuple[Array, Array]:
        """The fields in the constructor's order."""
        return self.masked_value, self.mask


jax.tree_util.register_pytree_with_keys(
    MaskedArray,
    lambda x: ([(jax.tree_util.GetAttrKey(name), v) for name, v in x.asdict().items()], None),
    lambda _, children: MaskedArray(*children),
)


Inputs: TypeAlias = Array | MaskedArray | Sequence["Inputs"]
"""What passes between two finite layers."""


def is_masked(value: object) -> TypeGuard[MaskedArray]:
    return isinstance(value, MaskedArray)


def unmask_fn(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `fn` to return, for each `MaskedArray`, a plain array with zeros where it is hidden.

    Returns:
        A function that takes the arguments of `fn`.

    Example:
        >>> apply_fn = stax.unmask_fn(stax.Abs().apply_fn)
        >>> print(apply_fn((), np.array([[1.0, -9.0]]), mask_constant=-9.0))
        [[1. 0.]]
    """

    @functools.wraps(fn)
    def unmasked(*args: object, **kwargs: object) -> object:
        outputs = fn(*args, **kwargs)
        return jax.tree.map(lambda x: split(x, None)[0], outputs, is_leaf=is_masked)

    return unmasked


def split(x: Any, constant: float | Array | None) -> tuple[Any, Any]:
    """The values, with zeros for the hidden ones, and the mask or None; or lists of those."""
    if is_masked(x) and isinstance(x.masked_value, list | tuple):
        x = join(x.masked_value, x.mask)
    if isinstance(x, list | tuple):
        values, masks = zip(*(split(part, constant) for part in x), strict=True)
        return (list(values), list(masks)) if isinstance(x, list) else (values, masks)
    if is_masked(x):
        x, mask = x.astuple()
    elif constant is None:
        mask = None
    else:
        mask = jnp.where(jnp.isnan(constant), jnp.isnan(x), _equal(x, constant))
    return (x, None) if mask is None else (jnp.where(mask, jnp.zeros_like(x), x), mask)


def _equal(x: Array, constant: float | Array) -> Array:
    """Compares in the narrower float type: 0.1 is meant to find 0.1 in either precision."""
    types = [jnp.result_type(a) for a in (x, constant)]
    if not all(jnp.issubdtype(dtype, jnp.floating) for dtype in types):
        return x == constant
    dtype = min(types, key=lambda dtype: dtype.itemsize)
    return jnp.asarray(x, dtype) == jnp.asarray(constant, dtype)


def join(x: Any, mask: Any) -> Inputs:
    """Undoes `split`."""
    if mask is None:
        return x
    if isinstance(x, list | tuple):
        masks = mask if isinstance(mask, list | tuple) else [mask] * len(x)
        parts = [join(*part) for part in zip(x, masks, strict=True)]
        return parts if isinstance(x, list) else tuple(parts)
    return MaskedArray(x, mask)


def visible_mean(
    x: Array, mask: Array | None, axes: Sequence[int], keepdims: bool = False
) -> Array:
    """The mean of the entries that are not hidden, or 0 if all are. Hidden ones must be 0."""
    if mask is None:
        return x.mean(axes, keepdims=keepdims)
    count = jnp.sum(~jnp.broadcast_to(mask, x.shape), axes, keepdims=keepdims)
    total = x.sum(axes, keepdims=keepdims)
    return total / jnp.maximum(count, 1).astype(jnp.result_type(total, 1.0))
