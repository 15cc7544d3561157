"""A kernel function's inputs: checking them, and describing them for a dry run."""

import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from ntkbatch._core import arrays, covariance, symbolic
from ntkbatch._core.kernel import FIELDS, MATRICES, Kernel
from ntkbatch._core.types import AnyArray, Shape, TreeDef
from ntkbatch._network.options import KernelOptions
from ntkbatch._network.state import RAW, Context, Draw, KernelState, States

Examples: TypeAlias = AnyArray | Kernel | Sequence["Examples"]
"""A set of examples, or the kernel of two, for each input of a network."""


def is_kernel(value: object) -> TypeGuard[Kernel]:
    return isinstance(value, Kernel)


def adopted(tree: object) -> object:
    """`tree` with our `Kernel` in place of any other that has the same fields."""
    if isinstance(tree, list | tuple) and tree and not isinstance(tree[0], numbers.Number):
        parts = [adopted(part) for part in tree]
        return parts if isinstance(tree, list) else tuple(parts)
    if not is_kernel(tree) and all(hasattr(tree, name) for name in FIELDS):
        return Kernel(**{name: getattr(tree, name) for name in FIELDS})
    return tree


def leaves(tree: object) -> list[Any]:
    """The arrays or kernels in nested lists and tuples."""
    return jax.tree.leaves(tree, is_leaf=is_kernel)


def checked(x1: object, x2: object, one_input: bool) -> tuple[Examples, Examples | None]:
    """The inputs as matching trees of arrays, or a tree of kernels and None."""
    if isinstance(x2, str) or (isinstance(x2, list | tuple) and x2 and isinstance(x2[0], str)):
        raise TypeError(f"`x2` is {x2!r}. `get` comes third: write `kernel_fn(x1, None, {x2!r})`.")
    x1, x2 = adopted(x1), arrays.second_set(x2)
    if not leaves(x1):
        raise TypeError(f"`x1` must be an array, a Kernel, or a list of either, but is {x1!r}.")
    if any(map(is_kernel, leaves((x1, x2)))):
        if x2 is not None or not all(map(is_kernel, leaves(x1))):
            raise TypeError(
                "A Kernel holds both sets of examples. Pass only Kernels as `x1`, with `x2=None`."
            )
        return checked_set(x1, "x1"), None
    first = checked_set(arrays.as_examples(x1, "x1", one_input), "x1")
    if x2 is None:
        return first, None
    second = checked_set(arrays.as_examples(x2, "x2", one_input), "x2")
    nesting: TreeDef = jax.tree.structure(first)
    if nesting != jax.tree.structure(second):
        raise TypeError(
            f"`x1` and `x2` must be nested alike, but are {jax.tree.structure(first)} and "
            f"{jax.tree.structure(second)}."
        )
    return first, second


def checked_set(tree: Any, name: str) -> Examples:
    if isinstance(tree, list | tuple):
        parts = [checked_set(part, name) for part in tree]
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


def describe(x1: Examples, x2: Examples | None, options: KernelOptions) -> States:
    """The dry state of each input."""
    given, structure = jax.tree.flatten(x1, is_leaf=is_kernel)
    context = Context(options.keywords)
    if is_kernel(given[0]):
        # One that is not Gaussian may well be a function of another.
        draws = [Draw(f"input {i}") for i in range(len(given))]
        shared = Draw("the input Kernels", certain=False)
        states = [
            describe_kernel(k, options.diagonal_batch, options.diagonal_spatial).replace(
                weights=frozenset([draw, shared] if k.is_gaussian else draws)
            )
            for k, draw in zip(given, draws, strict=True)
        ]
        if any(k.batch_axis and k.mask1 is not None for k in given):
            context.obstacle = "the Kernel's masks do not count examples on their first axis"
    else:
        pairs = zip(given, given if x2 is None else leaves(x2), strict=True)
        states = [_describe_arrays(a.shape, b.shape, options) for a, b in pairs]
        if len(states) > 1:
            states = [k.replace(program="the network has several inputs") for k in states]
    return jax.tree.unflatten(structure, [k.replace(context=context) for k in states])


def _describe_arrays(shape1: Shape, shape2: Shape, options: KernelOptions) -> KernelState:
    needs = options.requirements
    diagonal_batch, diagonal_spatial = options.diagonal_batch, options.diagonal_spatial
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
        skips = needs.skips_hidden and options.keywords["mask_constant"] is not None
        diagonal_spatial = bool(needs.diagonal) and example1 == example2 and not skips
    return KernelState(
        **dict.fromkeys((*MATRICES, "x1_is_x2")),  # type: ignore[arg-type]
        is_gaussian=False,
        is_reversed=False,
        is_input=False,
        diagonal_batch=not needs.full_batch if diagonal_batch is None else diagonal_batch,
        diagonal_spatial=diagonal_spatial and not options.cuts_diagonal,
        shape1=tuple(shape1),
        shape2=tuple(shape2),
        batch_axis=batch,
        channel_axis=channel,
        weights=frozenset([RAW]),
        has_means=True,
        is_fixed=True,
        overrides_axes=needs.overrides_axes,
        program=() if example1 == example2 else "x1 and x2 have different spatial sizes",
    )


def describe_kernel(
    k: Kernel,
    diagonal_batch: bool | None = None,
    diagonal_spatial: bool | None = None,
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


def check_whole_positions(
    who: str, sources: States, data: Sequence[object], constant: object
) -> None:
    """Refuses concrete inputs that hide some channels of a position and not others."""
    if not isinstance(constant, float):
        return
    for given in data:
        for k, x in zip(leaves(sources), leaves(given), strict=False):
            if isinstance(x, jax.core.Tracer) or is_kernel(x):
                continue
            x = np.asarray(x)
            mask = np.isnan(x) if np.isnan(constant) else x == constant
            if (mask.any(k.channel_axis) != mask.all(k.channel_axis)).any():
                raise NotImplementedError(
                    f"{who} gets positions at which `mask_constant` hides some channels and not "
                    "others, which a kernel cannot describe. Hide whole positions, or put a "
                    "Dense before it."
                )
