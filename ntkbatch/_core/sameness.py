"""Finding identical examples by value, so that their entries are exact in any tile.

The NTK of a Relu network has a cusp at identical inputs: a rounding error e in their correlation
becomes an error sqrt(e) in the kernel. So such entries are copied from the variances.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from ntkbatch._core import compat, symbolic

_SALTS = (0x9E3779B9, 0x7F4A7C15)


def fingerprint(x: Array) -> tuple[Array, Array]:
    """A 64-bit hash of the last axis of a float array, as two uint32 arrays.

    Integer sums are exact, so the hash doesn't depend on the order in which they are taken.
    """
    words = as_words(x)
    place = lax.broadcasted_iota(jnp.uint32, (1,) * (x.ndim - 1) + words.shape[-1:], x.ndim - 1)
    low, high = (
        mix(words ^ mix(place + np.uint32(salt))).sum(-1, dtype=jnp.uint32) for salt in _SALTS
    )
    return low, high


def as_words(x: Array) -> Array:
    """The bits of a float array as uint32, along its last axis. -0.0 counts as 0.0."""
    x = lax.stop_gradient(x)
    x = jnp.where(x == 0, 0, x)
    if x.dtype.itemsize == 8 and symbolic.any_in(x.shape):  # A bitcast may then add no axis.
        bits = lax.bitcast_convert_type(x, jnp.uint64)
        words = jnp.stack([bits, bits >> 32], -1).astype(jnp.uint32)
    else:
        words = lax.bitcast_convert_type(x, jnp.uint32)
    return words.reshape(*x.shape[:-1], x.shape[-1] * x.dtype.itemsize // 4)


def mix(h: Array) -> Array:
    """A bijection on uint32 in which every bit affects every other: MurmurHash3's finalizer."""
    h = (h ^ (h >> 16)) * np.uint32(0x85EBCA6B)
    h = (h ^ (h >> 13)) * np.uint32(0xC2B2AE35)
    return h ^ (h >> 16)


def same_examples(x1: Array, x2: Array | None) -> Array:
    """Whether `x1[i]` equals `x2[j]`, as an (n1, n2) array, in O(n d + n1 n2) time."""

    def rows(x: Array) -> tuple[Array, Array]:
        return fingerprint(x.reshape(x.shape[0], int(np.prod(x.shape[1:]))))

    first = rows(x1)
    second = first if x2 is None else rows(x2)
    return (first[0][:, None] == second[0][None]) & (first[1][:, None] == second[1][None])


def same_set(a: Array, b: Array) -> Array:
    """Whether arrays whose shapes `may_equal` are equal, to the rounding of float64. NaN is NaN."""
    fit, a, b = symbolic.common(a, b)
    if a.dtype == b.dtype and a.dtype.kind in "iu":
        return fit & jnp.all(a == b)
    near = jnp.abs(a * 1.0 - b * 1.0) < 1e-12 * jnp.minimum(jnp.abs(a * 1.0), 1)
    return fit & jnp.all((a == b) | (jnp.isnan(a) & jnp.isnan(b)) | near)


def pin(x: Array, value: Array) -> Array:
    """`value`, with the derivatives of `x`, of which it is a better rounded copy."""
    return _pin_p.bind(*compat.vary_together(jnp.broadcast_arrays(x, value)))


def _pin_batched(operands: Sequence[Array], axes: Sequence[int | None]) -> tuple[Array, int]:
    pairs = zip(operands, axes, strict=True)
    return pin(
        *(jnp.expand_dims(a, 0) if i is None else jnp.moveaxis(a, i, 0) for a, i in pairs)
    ), 0


# Not `custom_jvp`: reverse mode drops such rules inside a `scan`, and second derivatives would
# then follow `value`, silently.
_pin_p = Primitive("ntkbatch_pin")
_pin_p.def_impl(lambda x, value: value)
_pin_p.def_abstract_eval(lambda x, value: value)
mlir.register_lowering(_pin_p, lambda context, x, value: [value])
ad.primitive_jvps[_pin_p] = lambda primals, tangents: (pin(*primals), tangents[0])
compat.register_batching(_pin_p, _pin_batched)
compat.allow_in_shard_map(_pin_p)
