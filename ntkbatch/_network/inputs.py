"""A kernel function's inputs: checking them, and their own kernel, K = x1 . x2 / channels."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ntkbatch._core import arrays, covariance, sameness, symbolic
from ntkbatch._core.kernel import FIELDS, MATRICES, Kernel
from ntkbatch._network.requirements import Requirements
from ntkbatch._network.state import PERHAPS, RAW, Context, KernelState, Shape, spread


def is_kernel(value: Any) -> bool:
    return isinstance(value, Kernel)


def adopted(tree: Any) -> Any:
    """`tree` with our `Kernel` in place of any other that has the same fields."""
    if isinstance(tree, list | tuple) and tree and not isinstance(tree[0], numbers.Number):
        parts = [adopted(part) for part in tree]
        return parts if isinstance(tree, list) else tuple(parts)
    if not is_kernel(tree) and all(hasattr(tree, name) for name in FIELDS):
        return Kernel(**{name: getattr(tree, name) for name in FIELDS})
    return tree


def leaves(tree: Any) -> list[Any]:
    """The arrays or kernels in nested lists and tuples."""
    return jax.tree.leaves(tree, is_leaf=is_kernel)


def checked(x1: Any, x2: Any, one_input: bool) -> tuple[Any, Any]:
    """The inputs as matching trees of arrays, or a tree of kernels and None."""
    if isinstance(x2, str) or (isinstance(x2, list | tuple) and x2 and isinstance(x2[0], str)):
        raise TypeError(f"`x2` is {x2!r}. `get` comes third: write `kernel_fn(x1, None, {x2!r})`.")
    x1 = adopted(x1)
    if not leaves(x1):
        raise TypeError(f"`x1` must be an array, a Kernel, or a list of either, but is {x1!r}.")
    if any(map(is_kernel, leaves((x1, x2)))):
        if x2 is not None or not all(map(is_kernel, leaves(x1))):
            raise TypeError(
                "A Kernel holds both sets of examples. Pass only Kernels as `x1`, with `x2=None`."
            )
        return _nested(x1, "x1"), None
    x1 = _nested(arrays.as_examples(x1, "x1", one_input), "x1")
    if x2 is None:
        return x1, None
    x2 = _nested(arrays.as_examples(x2, "x2", one_input), "x2")
    nesting: Any = jax.tree.structure(x1)
    if nesting != jax.tree.structure(x2):
        raise TypeError(
            f"`x1` and `x2` must be nested alike, but are {jax.tree.structure(x1)} and "
            f"{jax.tree.structure(x2)}."
        )
    return x1, x2


def _nested(tree: Any, name: str) -> Any:
    if isinstance(tree, list | tuple):
        parts = [_nested(part, name) for part in tree]
        return parts if isinstance(tree, list) else tuple(parts)
    if is_kernel(tree):
        return tree
    if not hasattr(tree, "dtype"):
        raise TypeError(
            f"`{name}` holds a {type(tree).__name__}. Pass an array, or a list or tuple of arrays."
        )
    if jnp.issubdtype(tree.dtype, jnp.complexfloating):
        raise TypeError(
            f"`{name}` is complex, and kernels are defined for real inputs. Stack its real and "
            "imaginary parts on the channel axis."
        )
    if len(tree.shape) < 2:
        raise ValueError(
            f"`{name}` has shape {tree.shape}, but needs a batch and a channel axis. Use "
            f"`{name}[:, None]` for scalar examples, or `{name}[None]` for a single example."
        )
    return tree


def describe(
    x1: Any,
    x2: Any,
    needs: Requirements,
    diagonal_batch: Any,
    diagonal_spatial: Any,
    context: Context,
) -> Any:
    """The dry `KernelState` of each input."""
    found, structure = jax.tree.flatten(x1, is_leaf=is_kernel)
    if is_kernel(found[0]):
        states = [describe_kernel(k, diagonal_batch, diagonal_spatial) for k in found]
        # One that is not Gaussian may well be a function of another.
        names = [f"input {i}" for i in range(len(states))]
        states = [
            k.replace(
                weights=frozenset([name, f"{PERHAPS}the input Kernels"] if k.is_gaussian else names)
            )
            for k, name in zip(states, names, strict=True)
        ]
        if any(k.batch_axis and k.mask1 is not None for k in found):
            context.obstacle = "the Kernel's masks do not count examples on their first axis"
    else:
        states = [
            _describe_arrays(a.shape, b.shape, needs, diagonal_batch, diagonal_spatial)
            for a, b in zip(found, found if x2 is None else leaves(x2), strict=True)
        ]
        if len(states) > 1:
            states = [k.replace(program="the network has several inputs") for k in states]
        if context.keywords.get("mask_constant") is not None:
            states = [k.replace(program="the inputs are masked") for k in states]
    return jax.tree.unflatten(structure, [k.replace(context=context) for k in states])


def _describe_arrays(
    shape1: Shape, shape2: Shape, needs: Requirements, diagonal_batch: Any, diagonal_spatial: Any
) -> KernelState:
    ndim = len(shape1)
    batch, channel = needs.batch_axis or 0, needs.channel_axis
    if channel is None:
        channel = -2 if batch % ndim == ndim - 1 else -1
    if not (-ndim <= batch < ndim and -ndim <= channel < ndim) or (batch - channel) % ndim == 0:
        raise ValueError(
            f"The network takes batch_axis={batch} and channel_axis={channel}, which are not two "
            f"axes of an input of shape {shape1}. Change the layers' axes or the input's shape."
        )
    batch, channel = batch % ndim, channel % ndim
    example1, example2 = (shape[:batch] + shape[batch + 1 :] for shape in (shape1, shape2))
    if symbolic.any_in(example1 + example2):
        raise ValueError(
            f"Only the number of examples, axis {batch}, may be symbolic, but the inputs have "
            f"shapes {shape1} and {shape2}. Give every other axis its size."
        )
    resized = len(shape2) == ndim and shape1[channel] == shape2[channel] and not diagonal_spatial
    if example1 != example2 and not resized:
        raise ValueError(
            f"`x1` and `x2` have different feature shapes, {example1} and {example2}: their "
            f"shapes, {shape1} and {shape2}, must agree in rank and in the channel axis, "
            f"{channel}, and under `diagonal_spatial` in the spatial axes. Reshape or pad one to "
            "match the other."
        )
    for example in (example1, example2):
        if 0 in example:
            raise ValueError(f"Examples of shape {example} have no features. Check their axes.")
    if diagonal_spatial is None:
        diagonal_spatial = bool(needs.diagonal) and example1 == example2
    return KernelState(
        **dict.fromkeys((*MATRICES, "x1_is_x2")),  # type: ignore[arg-type]
        is_gaussian=False,
        is_reversed=False,
        is_input=False,
        diagonal_batch=not needs.full_batch if diagonal_batch is None else diagonal_batch,
        diagonal_spatial=diagonal_spatial,
        shape1=tuple(shape1),
        shape2=tuple(shape2),
        batch_axis=batch,
        channel_axis=channel,
        weights=frozenset([RAW]),
        program=() if example1 == example2 else "x1 and x2 have different spatial sizes",
    )


def describe_kernel(
    k: Kernel,
    diagonal_batch: Any = None,
    diagonal_spatial: Any = None,
    source: str = "The input Kernel",
) -> KernelState:
    """The dry `KernelState` of a Kernel. Raises if its fields contradict each other."""
    for name, asked in (("diagonal_batch", diagonal_batch), ("diagonal_spatial", diagonal_spatial)):
        if asked is not None and asked != getattr(k, name):
            raise ValueError(
                f"`{name}={asked}` contradicts the Kernel given as input. Leave it out here, and "
                "pass it to the call that made the Kernel."
            )
    if k.nngp is None or k.cov1 is None or k.batch_axis is None or len(k.nngp.shape) < 2:
        raise ValueError(f"{source} needs `nngp`, `cov1` and a batch axis. Make it with get=None.")
    batch, channel = k.batch_axis % len(k.shape1), k.channel_axis % len(k.shape1)
    n1, n2 = k.nngp.shape[:2]
    state = KernelState(**k.asdict()).replace(
        **dict.fromkeys((*MATRICES, "x1_is_x2", "mask1", "mask2")),
        shape1=covariance.with_size(k.shape1, batch, n1),
        shape2=covariance.with_size(k.shape2, batch, n2),
        batch_axis=batch,
        channel_axis=channel,
        is_reversed=False,
        program="the input is a Kernel",
    )
    axes = covariance.spatial_axes(state)[:: -1 if k.is_reversed else 1]
    group = 1 if k.diagonal_spatial else 2
    lead = 1 if k.diagonal_batch else 2
    wanted = {"nngp": (n1, n2), "ntk": (n1, n2), "cov1": (n1,) * lead, "cov2": (n2,) * lead}
    for name, shape in wanted.items():
        sides = {"cov1": (k.shape1,) * 2, "cov2": (k.shape2,) * 2}.get(name, (k.shape1, k.shape2))
        tail = tuple(side[axis] for axis in axes for side in sides[:group])
        matrix = k.cov1 if name == "cov2" and k.cov2 is None else getattr(k, name)
        if name == "ntk" and (matrix is None or not np.shape(matrix)):
            continue
        if matrix.shape != shape + tail:
            raise ValueError(
                f"{source}'s `{name}` has shape {matrix.shape}, but its other fields "
                f"imply {shape + tail}. Take parts of a Kernel with its `slice` method."
            )
    return state


def channels_last(x: Array, k: KernelState) -> Array:
    """`x` laid out as (examples, *spatial, channels)."""
    return jnp.moveaxis(x, (k.batch_axis, k.channel_axis), (0, -1))


def equal_sets(x1: Array, x2: Array | None) -> Array:
    """A Kernel's `x1_is_x2`."""
    if x2 is None or not symbolic.may_equal(x1.shape, x2.shape):
        return jnp.asarray(x2 is None)
    return sameness.same_set(x1, x2)


def compared_as_a_whole(states: Any) -> Any:
    """Two sets are equal only if they are so in every input, and in what is hidden."""
    equal = jnp.asarray(True)
    for k in leaves(states):
        equal &= k.x1_is_x2
        if k.mask2 is not None and symbolic.may_equal(k.mask1.shape, k.mask2.shape):
            equal &= jnp.all(jnp.equal(*symbolic.common(k.mask1, k.mask2)[1:]))
    return jax.tree.map(lambda k: k.replace(x1_is_x2=equal), states)


def alike(a: Any, b: Any) -> Array:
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
    """Fills in the dry `k` with the kernel of the inputs, which have their channels last."""
    spatial = not k.diagonal_spatial
    return k.replace(
        nngp=_gram(x1, x1 if x2 is None else x2, True, spatial),
        ntk=jnp.zeros((), x1.dtype) if ntk else None,
        cov1=_gram(x1, x1, not k.diagonal_batch, spatial),
        cov2=None if x2 is None else _gram(x2, x2, not k.diagonal_batch, spatial),
        same=alike(x1, x1 if x2 is None else x2),
    )


def from_kernel(k: KernelState, given: Kernel, dtype: Any, ntk: bool) -> KernelState:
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
