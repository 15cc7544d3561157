"""`sweep`: the kernels of a family of networks, over a grid of hyperparameters."""

import contextlib
import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ntkbatch._core import accuracy, arrays, compat, wide
from ntkbatch._core.spelling import check_near_misses
from ntkbatch._core.traits import KernelFunction, takes_one_input
from ntkbatch._core.types import AnyArray, PyTree, Shape
from ntkbatch._engine import family, troubles
from ntkbatch._engine.analysis.tiled_call import Bound
from ntkbatch._engine.batch import batch, tiler_of
from ntkbatch._engine.disk import writing
from ntkbatch._engine.family import AnyKernelFn
from ntkbatch._engine.grid import Grid, GridLike
from ntkbatch._engine.jobs import derived, transfer
from ntkbatch._engine.jobs.job import Job
from ntkbatch._engine.loops import mesh
from ntkbatch._engine.planning import planner
from ntkbatch._engine.results import Placer, Results
from ntkbatch._engine.running import execution
from ntkbatch._engine.tiler import Tiler
from ntkbatch._runtime import devices, memory, processes
from ntkbatch._runtime.progress import Progress

# With `reduce`, kernels are held for a few points at a time: at most this share of the limit.
_KEPT_SHARE, _MOST_KEPT_BYTES = 0.25, 2**28
_BATCH_OPTIONS = list(inspect.signature(batch).parameters)[1:]


def sweep(
    make_network: Callable[..., object],
    grid: GridLike,
    x1: object,
    x2: object = None,
    get: str | Sequence[str] | None = "ntk",
    *,
    reduce: Callable[..., object] | None = None,
    **batch_options: Any,
) -> PyTree:
    """Computes the kernel of `make_network(**point)` at every point of a grid.

    Networks that differ only in hyperparameters are computed together, as by `jax.vmap` around
    `batch`, and networks that start alike share their start.

    Args:
        make_network: Returns a network, or its `kernel_fn`, for the keywords of one point.
        grid: For each keyword, its values, of which all combinations are computed. Or a list of
            points, each a dict of keywords.
        x1: The first set of examples.
        x2: The second set. None means the first again.
        get: Which kernels, as for `kernel_fn`.
        reduce: Maps one point's kernel to something small, such as a score. The kernels are then
            never all held. If it warns that a float32 kernel is too coarse, it is called again in
            float64.
        **batch_options: Any keyword of `batch`. Others, such as `compute_dtype`, `mask_constant`
            and `pattern`, go to `kernel_fn`.

    Returns:
        The kernels, or what `reduce` gives, with one leading axis for each key of `grid`, or one
        for a list of points.

    Warns:
        AccuracyWarning: Naming the points that overflow or that `reduce` cannot solve. What it
            gives is NaN there.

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
    points = Grid.checked(grid)
    functions = points.functions(make_network)
    options = {name: batch_options.pop(name) for name in _BATCH_OPTIONS if name in batch_options}
    check_near_misses("sweep", batch_options, (*_BATCH_OPTIONS, "reduce"))
    first = tiler_of(batch(functions[0], **options))
    one_input = takes_one_input(first.function)
    args = arrays.as_examples(x1, "x1", one_input), arrays.as_examples(x2, "x2", one_input), get
    call = _Sweep(points, functions, first, args, batch_options)
    if first.out is not None:
        if reduce is not None:
            raise ValueError("`out=` keeps every kernel and `reduce` none. Give one of the two.")
        return writing.write(first.out, points.axes, list(map(call.bound, range(len(functions)))))
    if reduce is None:
        return _unflattened(call.kernels(), points.shape)
    results = call.rolled(reduce) if compat.is_tracing() else call.reduced(reduce)
    return _unflattened(results.stacked(), points.shape)


@dataclasses.dataclass(frozen=True)
class _Sweep:
    grid: Grid
    functions: list[AnyKernelFn]
    tiler: Tiler
    args: tuple[object, ...]
    """x1, x2 and `get`."""
    keywords: dict[str, object]

    def bound(self, index: int) -> Bound:
        return self.tiler.with_function(self.functions[index]).bind(self.args, self.keywords)

    def kernels(self) -> PyTree:
        """Those of all points, along one axis."""
        count, call = len(self.functions), (self.args, self.keywords)
        if self._can_map and len(family.parts(self.functions, count, *call)) == 1:
            kernels = family.kernels(self.tiler, self.functions, self.args, self.keywords)
        else:
            places = [] if compat.is_tracing() else _places(self.bound(0), count)
            results = Results(count)
            self._in_parts(results.add_one, results.add)
            kernels = results.stacked(places)
        if not compat.is_tracing() and not _is_finite(kernels) and self._has_finite_inputs:
            kernels = jax.tree.map(_free_to_cut, kernels)
            spoilt = (i for i in range(count) if not _is_finite(_at(i, kernels)))
            troubles.tell([(self.grid.label(index), troubles.OVERFLOW) for index in spoilt])
        return kernels

    def reduced(self, reduce: Callable[..., object]) -> Results:
        """`reduce` of each point's kernel, or NaN where that fails."""
        results, outcomes = Results(len(self.functions)), {}

        def add_one(index: int, kernel: PyTree) -> None:
            outcomes[index] = self._reduce_into(results, index, kernel, reduce)

        def add(part: list[int], kernels: PyTree) -> None:
            kernels = jax.tree.map(_free_to_cut, kernels)
            for position, index in enumerate(part):
                add_one(index, _at(position, kernels))

        self._in_parts(add_one, add)
        if results.is_empty:  # The cause is then no point's own.
            assert outcomes[0].error is not None
            raise outcomes[0].error
        labels = {self.grid.label(i): outcomes[i].messages for i in sorted(outcomes)}
        troubles.tell([(label, text) for label, messages in labels.items() for text in messages])
        return results

    def rolled(self, reduce: Callable[..., object]) -> Results:
        """The same under a transform: a loop over the points of each structure."""
        results, tiler = Results(len(self.functions)), self.tiler.with_options(progress=False)

        def score(function: AnyKernelFn) -> object:
            return reduce(tiler.with_function(function)(*self.args, **self.keywords))

        for group in family.groups(self.functions):
            if len(group) == 1:
                results.add_one(group[0], score(self.functions[group[0]]))
                continue
            stack = family.Stack.of([self.functions[index] for index in group])
            # The checkpoint keeps `grad` from saving every point's kernel.
            each = jax.checkpoint(lambda values, stack=stack: score(stack.rebuild(values)))
            results.add(group, lax.map(each, jax.tree.map(jnp.asarray, stack.columns)))
        return results

    def _in_parts(
        self, add_one: Callable[[int, PyTree], None], add: Callable[[list[int], PyTree], None]
    ) -> None:
        """Hands over the kernels of a few points at a time, before the next are made."""
        most = self._points_at_once() if self._can_map else 1
        parts = family.parts(self.functions, most, self.args, self.keywords)
        # One bar is enough.
        tiler = self.tiler.with_options(progress=False) if len(parts) > 1 else self.tiler
        shows = not compat.is_tracing() and self.tiler.options.progress
        with Progress(len(self.functions), shows, "point") as bar:
            for part in parts:
                chosen = [self.functions[index] for index in part]
                if len(part) == 1:
                    add_one(part[0], tiler.with_function(chosen[0])(*self.args, **self.keywords))
                else:
                    add(part, family.kernels(tiler, chosen, self.args, self.keywords))
                bar.advance(len(part))

    def _reduce_into(
        self, results: Results, index: int, kernel: PyTree, reduce: Callable[..., object]
    ) -> troubles.Outcome:
        if not _is_finite(kernel) and self._has_finite_inputs:
            return _overflowed(results, index, kernel, reduce)
        widens, value = self._can_widen(index), None
        with troubles.watched(widens) as outcome:
            value = jax.block_until_ready(reduce(kernel))
        is_coarse = bool(outcome.doubts) or isinstance(outcome.error, np.linalg.LinAlgError)
        if widens and not processes.least(not is_coarse):
            tiler = self.tiler.with_function(self.functions[index]).with_options(progress=False)
            try:
                with compat.enable_x64(True), troubles.watched() as again:
                    value = reduce(tiler(*self.args, **self.keywords, compute_dtype="float64"))
                    value = jax.tree.map(_narrowed, value)
                outcome = again
            except (memory.MemoryBudgetError, TypeError):
                pass  # No room, or `reduce` needs float32. The first result and warning stand.
        if outcome.error is None:
            results.add_one(index, value)
        return outcome

    def _can_widen(self, index: int) -> bool:
        tiler = self.tiler.with_function(self.functions[index])
        is_free = "compute_dtype" not in tiler.keywords | self.keywords
        is_there = wide.is_needed(np.float64) and devices.has_float64(self._job.home.platform)
        is_ours = isinstance(tiler.function, KernelFunction) and tiler.function._takes_compute_dtype
        return is_free and is_there and is_ours

    def _points_at_once(self) -> int:
        limit, _ = memory.limit(self._job.options.memory_limit, (self._job.home,))
        room = int(min(_KEPT_SHARE * limit, _MOST_KEPT_BYTES))
        return max(room // max(self._job.result_bytes, 1), 1)

    @functools.cached_property
    def _job(self) -> Job:
        return self.bound(0).tiled.job

    @property
    def _can_map(self) -> bool:
        return family.can_map(self.functions[0], self.args)

    @functools.cached_property
    def _has_finite_inputs(self) -> bool:
        """But for those that are masked."""
        is_masked = (self.tiler.keywords | self.keywords).get("mask_constant") is not None
        return is_masked or _is_finite(self.args[:2])


def _overflowed(
    results: Results, index: int, kernel: PyTree, reduce: Callable[..., object]
) -> troubles.Outcome:
    """`reduce` still gives the form of the result, and may be asking whether it is finite."""
    with troubles.watched() as outcome, np.errstate(all="ignore"), contextlib.suppress(ValueError):
        results.add_void(index, reduce(kernel))
    outcome.error = accuracy.NonFiniteError(troubles.OVERFLOW)
    return outcome


def _is_finite(tree: PyTree) -> bool:
    """By the least and the greatest entry, which takes no copy."""

    def is_finite(leaf: AnyArray) -> bool:
        if arrays.is_stored(leaf):
            return all(is_finite(leaf[w]) for w in transfer.slabs(leaf.shape, leaf.dtype.itemsize))
        return bool(np.isfinite([leaf.min(initial=0), leaf.max(initial=0)]).all())

    leaves = filter(arrays.is_array, jax.tree.leaves(tree))
    return all(is_finite(leaf) for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating))


def _narrowed(leaf: object) -> object:
    """Under `enable_x64`: in the type that it would have without."""
    if not isinstance(leaf, jax.Array):
        return leaf
    values = transfer.to_numpy(leaf)
    with compat.enable_x64(False):
        return jnp.asarray(values)


def _at(position: int, kernels: PyTree) -> PyTree:
    return jax.tree.map(operator.itemgetter(position), kernels)


def _places(bound: Bound, count: int) -> list[Placer]:
    """What puts the kernels of `count` points in place. Raises if they would not fit there."""
    one = bound.tiled.job
    job = derived.mapped(one, count, (False,) * len(one.inputs))
    execution.require_host_room(job)
    if not job.options.store_on_device:
        return [transfer.to_host] * len(job.outputs)
    shardings = planner.result_shardings(job, bound.operands)
    if (ambient := mesh.context_mesh(bound.operands)) is not None:
        shardings = [mesh.moved_to(ambient, sharding) for sharding in shardings]
    return [functools.partial(transfer.placed, sharding=sharding) for sharding in shardings]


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
