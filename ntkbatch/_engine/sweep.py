"""`sweep`: the kernels of a family of networks, over a grid of hyperparameters."""

import dataclasses
import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ntkbatch._core import arrays, compat
from ntkbatch._core.spelling import check_keywords
from ntkbatch._core.traits import takes_one_input
from ntkbatch._core.types import AnyArray, PyTree, Shape, TreeDef
from ntkbatch._engine import family
from ntkbatch._engine.batch import batch, tiler_of
from ntkbatch._engine.disk import writing
from ntkbatch._engine.family import KernelFn
from ntkbatch._engine.jobs import derived, transfer
from ntkbatch._engine.loops import mesh
from ntkbatch._engine.planning import planner
from ntkbatch._engine.running import execution
from ntkbatch._engine.tiler import Tiler
from ntkbatch._runtime import memory
from ntkbatch._runtime.progress import Progress

# With `reduce`, kernels are held for a few points at a time: at most this share of the limit.
_KEPT_SHARE, _MOST_KEPT_BYTES = 0.25, 2**28
_KERNEL_OPTIONS = ("backend", "compute_dtype")
_KEYWORDS = (*list(inspect.signature(batch).parameters)[1:], "reduce", "get", *_KERNEL_OPTIONS)
Placer: TypeAlias = Callable[[AnyArray], AnyArray]
Arguments: TypeAlias = tuple[object, ...]
"""What every point's kernel function is called with: x1, x2 and `get`."""


def sweep(
    make_network: Callable[..., object],
    grid: Mapping[str, Iterable[object]],
    x1: object,
    x2: object = None,
    get: str | Sequence[str] | None = "ntk",
    *,
    reduce: Callable[..., object] | None = None,
    **batch_options: Any,
) -> PyTree:
    """Computes the kernel of `make_network(**point)` at every point of a grid.

    Networks that differ only in hyperparameters are computed together, as by `jax.vmap` around
    `batch`. Each different structure, such as another depth, costs one compile.

    Args:
        make_network: Returns a network, or its `kernel_fn`, for the keywords of one point.
        grid: For each keyword, its values. All combinations are computed.
        x1: The first set of examples.
        x2: The second set. None means the first again.
        get: Which kernels, as for `kernel_fn`.
        reduce: Maps one point's kernel to something small, such as a score. The kernels are then
            never all held.
        **batch_options: Any keyword of `batch`, and `kernel_fn`'s `backend` and `compute_dtype`.

    Returns:
        The kernels, or what `reduce` gives, with one leading axis for each key of `grid`.

    Example:
        >>> def network(W_std, depth):
        ...     return stax.serial(*[stax.Dense(512, W_std), stax.Relu()] * depth, stax.Dense(1))
        >>> grid = {"W_std": [1.0, 1.5, 2.0], "depth": [1]}
        >>> x = np.ones((4, 3))
        >>> nb.sweep(network, grid, x, device_count=1).shape
        (3, 1, 4, 4)
        >>> print(nb.sweep(network, grid, x, reduce=jnp.trace, device_count=1)[:, 0].round(2))
        [ 4.  9. 16.]
    """
    axes = _axes(grid)
    shape = tuple(map(len, axes.values()))
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    functions = [_kernel_fn(make_network(**point)) for point in points]
    check_keywords("sweep", batch_options, _KEYWORDS)
    added = {name: batch_options.pop(name) for name in _KERNEL_OPTIONS if name in batch_options}
    first = dataclasses.replace(tiler_of(batch(functions[0], **batch_options)), added=added)
    one_input = takes_one_input(first.function)
    args = arrays.as_examples(x1, "x1", one_input), arrays.as_examples(x2, "x2", one_input), get
    if first.out is not None:
        if reduce is not None:
            raise ValueError("`out=` keeps every kernel and `reduce` none. Give one of the two.")
        bounds = [first.with_function(function).bind(args, {}) for function in functions]
        return writing.write(first.out, axes, bounds)
    is_one_part = reduce is None and len(family.parts(functions, len(functions))) == 1
    if is_one_part and family.can_map(functions[0], args):
        return _unflattened(family.kernels(first, functions, args, {}), shape)
    places = [] if reduce or compat.is_tracing() else _places(first, args, len(functions))
    return _unflattened(_in_parts(first, functions, args, reduce).result(places), shape)


def _axes(grid: Mapping[str, Iterable[object]]) -> dict[str, list[object]]:
    example = '{"W_std": [1.0, 1.5]}'
    if not isinstance(grid, Mapping) or not grid:
        raise TypeError(f"`grid` must map keywords to their values, as in {example}.")
    axes = {}
    for name, values in grid.items():
        if isinstance(values, jax.Array) and isinstance(values, jax.core.Tracer):
            values = transfer.unsharded(values)
        elif arrays.is_array(values):
            values = np.asarray(values).tolist()  # Python numbers, which can also be depths.
        if isinstance(values, str) or not np.iterable(values):
            raise TypeError(f"grid[{name!r}] must be a sequence of values, as in {example}.")
        axes[name] = list(values)
        if not axes[name]:
            raise ValueError(f"grid[{name!r}] is empty. Give it at least one value.")
    return axes


def _kernel_fn(network: Any) -> KernelFn:
    if callable(network):
        return network
    try:
        _, _, kernel_fn = network
    except (TypeError, ValueError):
        raise TypeError(
            f"`make_network` must return a network or a `kernel_fn`, not {type(network).__name__}."
        ) from None
    return kernel_fn


def _places(batched: Tiler, args: Arguments, count: int) -> list[Placer]:
    """What puts the kernels of `count` points in place. Raises if they would not fit there."""
    bound = batched.bind(args, {})
    one = bound.tiled.job
    job = derived.mapped(one, count, (False,) * len(one.inputs))
    execution.require_host_room(job)
    if not job.options.store_on_device:
        return [transfer.to_host] * len(job.outputs)
    shardings = planner.result_shardings(job, bound.operands)
    if (ambient := mesh.context_mesh(bound.operands)) is not None:
        shardings = [mesh.moved_to(ambient, sharding) for sharding in shardings]
    return [functools.partial(transfer.placed, sharding=sharding) for sharding in shardings]


def _in_parts(
    first: Tiler,
    functions: Sequence[KernelFn],
    args: Arguments,
    reduce: Callable[..., object] | None,
) -> "_Results":
    """A few points at a time, each part reduced or set in its place before the next is made."""
    results = _Results(len(functions))
    if reduce is not None and compat.is_tracing():
        for group in family.groups(functions):
            _add_rolled(results, first, {i: functions[i] for i in group}, args, reduce)
        return results
    most = _points_at_once(first, args) if family.can_map(functions[0], args) else 1
    parts = family.parts(functions, most)
    batched = first.with_options(progress=False) if len(parts) > 1 else first  # One bar is enough.
    with Progress(
        len(functions), not compat.is_tracing() and first.options.progress, "point"
    ) as bar:
        for part in parts:
            _add_part(results, batched, {i: functions[i] for i in part}, args, reduce)
            bar.advance(len(part))
    return results


def _add_part(
    results: "_Results",
    batched: Tiler,
    functions: dict[int, KernelFn],
    args: Arguments,
    reduce: Callable[..., object] | None,
) -> None:
    if len(functions) == 1:
        ((index, function),) = functions.items()
        kernel = batched.with_function(function)(*args)
        results.add_one(index, kernel if reduce is None else reduce(kernel))
        return
    kernels = family.kernels(batched, list(functions.values()), args, {})
    if reduce is None:
        results.add(list(functions), kernels)
        return
    kernels = jax.tree.map(_free_to_cut, kernels)
    for position, index in enumerate(functions):
        results.add_one(index, reduce(jax.tree.map(operator.itemgetter(position), kernels)))


def _add_rolled(
    results: "_Results",
    batched: Tiler,
    functions: dict[int, KernelFn],
    args: Arguments,
    reduce: Callable[..., object],
) -> None:
    """Under a transform. The checkpoint keeps `grad` from saving every point's kernel."""
    if len(functions) == 1:
        return _add_part(results, batched, functions, args, reduce)
    stack, batched = family.Stack.of(list(functions.values())), batched.with_options(progress=False)

    @jax.checkpoint
    def score(values: Sequence[jax.Array]) -> object:
        return reduce(batched.with_function(stack.rebuild(values))(*args))

    results.add(list(functions), lax.map(score, jax.tree.map(jnp.asarray, stack.columns)))


def _points_at_once(batched: Tiler, args: Arguments) -> int:
    job = batched.bind(args, {}).tiled.job
    limit, _ = memory.limit(job.options.memory_limit, (job.home,))
    room = int(min(_KEPT_SHARE * limit, _MOST_KEPT_BYTES))
    return max(room // max(job.result_bytes, 1), 1)


class _Results:
    """The results of all points, in the order of the grid, along one leading axis."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._treedef: TreeDef | None = None
        self._totals: list[AnyArray] = []

    def add_one(self, index: int, result: object) -> None:
        def expand(leaf: object) -> AnyArray:
            return (leaf if isinstance(leaf, jax.Array) else np.asarray(leaf))[None]

        self.add([index], jax.tree.map(expand, result))

    def add(self, indices: list[int], results: object) -> None:
        leaves, treedef = jax.tree.flatten(results)
        if self._treedef is None:
            self._treedef = treedef
            self._totals = [np.zeros((self._count, *x.shape[1:]), x.dtype) for x in leaves]
        shapes = [[x.shape[1:] for x in group] for group in (self._totals, leaves)]
        if treedef != self._treedef or shapes[0] != shapes[1]:
            raise ValueError(
                f"The points of this sweep give results of different forms: {shapes[0]} and "
                f"{shapes[1]}. Ask for kernels by name with `get`, or bring them to one shape "
                "with `reduce`."
            )
        for position, (total, leaf) in enumerate(zip(self._totals, leaves, strict=True)):
            if isinstance(leaf, jax.core.Tracer) or isinstance(total, jax.Array):
                total = jnp.asarray(total).at[np.array(indices)].set(transfer.unsharded(leaf))
            else:
                total = total.astype(np.result_type(total, leaf.dtype), copy=False)
                total[indices] = transfer.to_numpy(leaf)
            self._totals[position] = total

    def result(self, places: Sequence[Placer]) -> object:
        def finish(total: AnyArray, place: Placer) -> AnyArray:
            if isinstance(total, jax.Array) or transfer.describe(total).dtype != total.dtype:
                return total  # NumPy results keep a precision that JAX would cut.
            return place(total)

        if len(places) != len(self._totals):
            places = [jnp.asarray] * len(self._totals)
        assert self._treedef is not None
        return self._treedef.unflatten(map(finish, self._totals, places))


def _free_to_cut(points: AnyArray) -> AnyArray:
    """An explicit mesh axis would forbid indexing or reshaping the axis of points."""
    return transfer.unsharded(points, 1) if isinstance(points, jax.Array) else points


def _unflattened(results: object, shape: Shape) -> object:
    def reshape(leaf: AnyArray) -> AnyArray:
        if len(shape) == 1:
            return leaf
        leaf = _free_to_cut(leaf)
        if not isinstance(leaf, jax.Array) or compat.is_tracing():
            return leaf.reshape(*shape, *leaf.shape[1:])
        return compat.reshaped_in_place(leaf, (*shape, *leaf.shape[1:]))

    return jax.tree.map(reshape, results)
