"""The state before the first layer: K = x1 . x2 / channels, or a Kernel that is given."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ntkbatch._core import covariance, sameness, symbolic
from ntkbatch._core.kernel import MATRICES, Kernel
from ntkbatch._network.state import KernelState, States, spread


def channels_last(x: Array, k: KernelState) -> Array:
    """`x` laid out as (examples, *spatial, channels)."""
    return jnp.moveaxis(x, (k.batch_axis, k.channel_axis), (0, -1))


def equal_sets(x1: Array, x2: Array | None) -> Array:
    """A Kernel's `x1_is_x2`."""
    if x2 is None or not symbolic.may_equal(x1.shape, x2.shape):
        return jnp.asarray(x2 is None)
    return sameness.same_set(x1, x2)


def equal_masks(mask1: Array | None, mask2: Array | None) -> Array | bool:
    """False if two sets that may be equal hide different entries."""
    if mask1 is None or mask2 is None or not symbolic.may_equal(mask1.shape, mask2.shape):
        return True
    return jnp.all(jnp.equal(*symbolic.common(mask1, mask2)[1:]))


def compared_as_a_whole(states: States) -> States:
    """Two sets are equal only if they are so in every input, and in what is hidden."""
    equal = jnp.asarray(True)
    for k in jax.tree.leaves(states):
        equal &= k.x1_is_x2 & equal_masks(k.mask1, k.mask2)
    return jax.tree.map(lambda k: k.replace(x1_is_x2=equal), states)


def alike(a: Array, b: Array) -> Array:
    """Whether `a[i]` equals `b[j]`, (n1, n2), for arrays of any type and shape."""
    if a.shape[1:] != b.shape[1:]:
        return jnp.zeros((a.shape[0], b.shape[0]), bool)
    return sameness.same_examples(*(x.astype(jnp.result_type(x, jnp.float32)) for x in (a, b)))


def with_masks(k: KernelState, mask1: Array | None, mask2: Array | None) -> KernelState:
    """Gives `k` its masks: both or neither, unless x2 is None."""
    if mask1 is None and mask2 is None:
        return k.replace(mask1=None, mask2=None)
    if k.cov2 is None:
        return k.replace(mask1=mask1, mask2=None)
    blank = np.zeros((1,) * len(k.shape1), bool)
    first, second = (
        covariance.full_mask(blank if mask is None else mask, shape, k.channel_axis)
        for mask, shape in ((mask1, k.shape1), (mask2, k.shape2))
    )
    return k.replace(mask1=first, mask2=second)


def from_arrays(k: KernelState, x1: Array, x2: Array | None, ntk: bool) -> KernelState:
    """Fills in the dry `k` with the kernel of the inputs, which have their channels last.

    Images that are given as vectors get one position, which holds the mean over all of them.
    """
    spatial = not k.diagonal_spatial
    k = k.replace(
        nngp=_gram(x1, x1 if x2 is None else x2, True, spatial),
        ntk=jnp.zeros((), x1.dtype) if ntk else None,
        cov1=_gram(x1, x1, not k.diagonal_batch, spatial),
        cov2=None if x2 is None else _gram(x2, x2, not k.diagonal_batch, spatial),
        same=alike(x1, x1 if x2 is None else x2),
    )
    missing = (1,) * (len(k.shape1) - x1.ndim) * (1 + spatial)
    return k.map(lambda matrix: matrix.reshape(*matrix.shape, *missing))


def as_means(k: KernelState, x1: Array, x2: Array | None) -> tuple[Array, ...]:
    """The inputs, which have their channels last and may be flattened, as the `means` of `k`."""
    order = [k.batch_axis, *covariance.spatial_axes(k), k.channel_axis]
    return tuple(
        x.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
        for x, shape in ((x1, k.shape1), (x1 if x2 is None else x2, k.shape2))
    )


def from_kernel(k: KernelState, given: Kernel, dtype: np.dtype, ntk: bool) -> KernelState:
    """Fills in the dry `k` with the matrices of a Kernel given as input."""
    given = given.reverse() if given.is_reversed else given
    given = given if ntk else given.replace(ntk=None)
    matrices = {name: getattr(given, name) for name in MATRICES}
    k = k.replace(
        **{name: jnp.asarray(m, dtype) for name, m in matrices.items() if m is not None},
        x1_is_x2=given.x1_is_x2,
    )
    k = with_masks(k, given.mask1, given.mask2)
    if not k.is_square:
        return k.replace(same=jnp.zeros(k.nngp.shape[:2], bool))
    # E[(u - v)^2] = 0 only for identical outputs, and the call that made the Kernel pinned those.
    first = k.of_each_example(k.cov1)
    second = first if k.cov2 is None else k.of_each_example(k.cov2)
    equal = (k.nngp == first[:, None]) & (k.nngp == second[None])
    return parted_by_masks(k.replace(same=equal.all(range(2, equal.ndim))))


def parted_by_masks(k: KernelState) -> KernelState:
    """Examples with equal values but unequal masks are not identical: a bias tells them apart."""
    if k.mask1 is None:
        return k
    first, second = (
        channels_last(covariance.full_mask(mask, shape, k.channel_axis), k).all(-1)
        for mask, shape in (
            (k.mask1, k.shape1),
            (k.mask1 if k.mask2 is None else k.mask2, k.shape2),
        )
    )
    return k.replace(same=k.same & alike(first, second))


def _gram(a: Array, b: Array, batch: bool, spatial: bool) -> Array:
    """The mean over channels of a b. `batch` and `spatial` say which axes come in pairs."""
    channel = 2 * a.ndim
    paired = (batch,) + (spatial,) * (a.ndim - 2)
    left = [2 * axis for axis in range(len(paired))]
    right = [2 * axis + pair for axis, pair in enumerate(paired)]
    labels = sorted({*left, *right})
    total = jnp.einsum(
        a, [*left, channel], b, [*right, channel], labels, precision=lax.Precision.HIGHEST
    )
    # A matrix product rounds differently from place to place, so equal vectors copy their norm.
    (low1, low2), (high1, high2), (norm1, norm2) = (
        spread(first, second, batch=batch, spatial=spatial)
        for first, second in zip(_summary(a), _summary(b), strict=True)
    )
    exact = jnp.where((low1 == low2) & (high1 == high2), jnp.maximum(norm1, norm2), total)
    return sameness.pin(total, exact) / a.shape[-1]


def _summary(x: Array) -> tuple[Array, Array, Array]:
    return *sameness.fingerprint(x), jnp.sum(x * x, -1)
