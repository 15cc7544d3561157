"""Hidden entries, as in padded sequences. A mask is True where an entry is hidden.

It has the rank of the array that it hides parts of. Its channel axis has size 1 once a layer has
mixed the channels.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array


@dataclasses.dataclass(frozen=True)
class MaskedArray:
    """What `apply_fn` returns when given `mask_constant`.

    Attributes:
        masked_value: The outputs. The next layer, and `unmask_fn`, read hidden ones as zeros.
        mask: True where an output is hidden. It broadcasts against `masked_value`.
    """

    masked_value: Any
    mask: Any

    def replace(self, **changes: Any) -> Self:
        """A copy with the given fields changed."""
        return dataclasses.replace(self, **changes)

    def asdict(self) -> dict[str, Any]:
        """The fields by name."""
        return {"masked_value": self.masked_value, "mask": self.mask}

    def astuple(self) -> tuple[Any, Any]:
        """The fields in the constructor's order."""
        return self.masked_value, self.mask


jax.tree_util.register_pytree_with_keys(
    MaskedArray,
    lambda x: ([(jax.tree_util.GetAttrKey(name), v) for name, v in x.asdict().items()], None),
    lambda _, children: MaskedArray(*children),
)


def is_masked(value: Any) -> bool:
    return isinstance(value, MaskedArray)


def unmask_fn(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `fn` to return, for each `MaskedArray`, a plain array with zeros where it is hidden."""

    @functools.wraps(fn)
    def unmasked(*args: Any, **kwargs: Any) -> Any:
        outputs = fn(*args, **kwargs)
        return jax.tree.map(lambda x: split(x, None)[0], outputs, is_leaf=is_masked)

    return unmasked


def split(x: Any, constant: Any) -> tuple[Any, Any]:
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


def _equal(x: Any, constant: Any) -> Array:
    """Compares in the narrower float type: 0.1 is meant to find 0.1 in either precision."""
    types = [jnp.result_type(a) for a in (x, constant)]
    if not all(jnp.issubdtype(dtype, jnp.floating) for dtype in types):
        return x == constant
    dtype = min(types, key=lambda dtype: dtype.itemsize)
    return jnp.asarray(x, dtype) == jnp.asarray(constant, dtype)


def join(x: Any, mask: Any) -> Any:
    """Undoes `split`."""
    if mask is None:
        return x
    if isinstance(x, list | tuple):
        masks = mask if isinstance(mask, list | tuple) else [mask] * len(x)
        parts = [join(*part) for part in zip(x, masks, strict=True)]
        return parts if isinstance(x, list) else tuple(parts)
    return MaskedArray(x, mask)


def visible_mean(x: Array, mask: Array | None, axes: Any, keepdims: bool = False) -> Array:
    """The mean of the entries that are not hidden, or 0 if all are. Hidden ones must be 0."""
    if mask is None:
        return x.mean(axes, keepdims=keepdims)
    count = jnp.sum(~jnp.broadcast_to(mask, x.shape), axes, keepdims=keepdims)
    total = x.sum(axes, keepdims=keepdims)
    return total / jnp.maximum(count, 1).astype(jnp.result_type(total, 1.0))
