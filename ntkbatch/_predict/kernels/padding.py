"""Sets of examples filled up to one of a few sizes, so that a set that grows compiles rarely.

The filling repeats the set's own examples, and its rows and columns are cut from the result.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import numpy as np
from jax import Array

from ntkbatch._core import arrays, compat
from ntkbatch._core.division import ceil_div
from ntkbatch._core.types import AnyArray
from ntkbatch._engine.analysis.tiled_call import Bound
from ntkbatch._engine.jobs.job import Job
from ntkbatch._engine.planning import estimate
from ntkbatch._engine.planning.timing import Machine
from ntkbatch._predict.kernels.example_set import ExampleSet
from ntkbatch._predict.numerics import host, placement, precision

_LADDERS = ((1, 64), (4, 1), (32, 1))
"""How many sizes there are for each doubling, and the least. The first that is cheap is used."""
_CHEAP_SECONDS = 5e-3
_MOST_BYTES, _LIMIT_SHARE = 2**26, 1 / 8
"""What the filled sets and their kernel may take. Beside a larger kernel a program is small."""
_SAMPLE_TILE = (8, 8)

Sets: TypeAlias = tuple[ExampleSet, ExampleSet | None]


def capacity(count: int, steps: int = 1, least: int = 1) -> int:
    """The first size that holds `count`, with so many `steps` from one power of two to the next."""
    step = max(2 ** max(count.bit_length() - 1, 0) // steps, 1)
    return max(ceil_div(count, step) * step, least)


def has_room(needed: float, limit: int | None) -> bool:
    return needed <= min(_MOST_BYTES, _LIMIT_SHARE * (limit or math.inf))


def steady(limit: int) -> int:
    """At most 3% less. What is left for tiles moves with a set, and each limit compiles anew."""
    return limit - limit % 2 ** max(limit.bit_length() - 6, 0)


def with_rows(array: AnyArray, size: int, axis: int = 0) -> np.ndarray:
    """`array` with its rows repeated until it has `size` of them."""
    return np.take(np.asarray(array), np.arange(size) % array.shape[axis], axis)


def with_zeros(array: AnyArray, size: int, axis: int = 0) -> Array:
    shape = list(array.shape)
    shape[axis] = size - shape[axis]
    return precision.put(np.concatenate([array, np.zeros(shape, array.dtype)], axis))


def cut(result: AnyArray, counts: Sequence[int], bound: Bound, on_host: bool) -> AnyArray:
    """A result of the call, whole and with the true numbers of examples on its first axes.

    If `on_host`, it may be a view in NumPy.
    """
    result = placement.whole(result)
    if tuple(counts) == tuple(bound.tiled.layout.sizes[: len(counts)]) or compat.is_tracing():
        return result
    view = np.asarray(result)[tuple(map(slice, counts))]
    return view if on_host else precision.put(view.copy())


def is_pairwise(job: Job) -> bool:
    """Whether entry (i, j) of each kernel depends on example i, on example j, and on no other."""
    return job.obstacle is None and all(spec.axes == (0, 1) for spec in job.outputs)


def bind(
    call: Callable[[ExampleSet, ExampleSet | None], Bound],
    sets: Sets,
    axis: int,
    limit: int | None,
    is_network: bool,
) -> Bound | None:
    """`call` on the filled sets, or None where filling would be wrong, dear or of no use."""
    given = [each for each in sets if each is not None]
    rows = [jax.tree.leaves((each.x, each.paired)) for each in given]
    counts = [each.size(axis) for each in given]
    if (
        not host.serves(rows)
        or not all(counts)
        or any(map(arrays.is_stored, jax.tree.leaves(rows)))
    ):
        return None
    row_bytes = [sum(x.nbytes for x in leaves) / n for leaves, n in zip(rows, counts, strict=True)]
    seconds, compares = 0.0, False

    def sizes_on(ladder: tuple[int, int]) -> list[int]:
        sizes = [capacity(count, *ladder) for count in counts]
        # Sets of different sizes must not come to look like one set.
        sizes[0] += (compares or not is_network) and len(set(sizes)) < len(set(counts))
        return sizes

    def chosen() -> list[int] | None:
        for ladder in _LADDERS:
            sizes = sizes_on(ladder)
            pairs, copied = sizes[0] * sizes[-1], np.dot(sizes, row_bytes)
            wasted = (pairs - counts[0] * counts[-1]) * seconds
            is_cheap = wasted <= _CHEAP_SECONDS or ladder == _LADDERS[-1]
            if is_cheap and has_room(4 * pairs + copied, limit):
                return sizes
        return None

    # Whatever is wrong with the call is raised by that on the true sets, with their shapes.
    with contextlib.suppress(Exception):
        if (first := chosen()) is None:
            return None
        bound = call(*_filled(sets, first, axis))
        job = bound.tiled.job
        if job.untraceable or not is_pairwise(job):
            return None
        seconds, compares = pair_seconds(job), job.traits.compares_sets
        if (sizes := chosen()) == first:
            return bound
        if sizes is not None and sizes != counts:
            bound = call(*_filled(sets, sizes, axis))
            return bound if is_pairwise(bound.tiled.job) else None
    return None


def _filled(sets: Sets, sizes: Sequence[int], axis: int) -> Sets:
    """An array that is in both sets stays one array, as a user's function can ask."""
    made: dict[int, np.ndarray] = {}

    def filled(examples: ExampleSet, size: int) -> ExampleSet:
        def rows(array: np.ndarray) -> np.ndarray:
            if id(array) not in made:
                made[id(array)] = with_rows(np.asarray(array), size, axis)
            return made[id(array)]

        if size == examples.size(axis):
            return examples
        return ExampleSet(
            jax.tree.map(rows, examples.x), jax.tree.map(rows, examples.paired), examples.rng
        )

    return filled(sets[0], sizes[0]), None if sets[1] is None else filled(sets[1], sizes[-1])


def pair_seconds(job: Job) -> float:
    """Roughly what the kernel of one pair takes."""
    machine = Machine.of(job.home)
    if job.traits.pair_seconds is not None and machine.cores:
        return job.traits.pair_seconds / machine.cores
    if "pair_seconds" not in job.memo:
        tile = tuple(map(min, _SAMPLE_TILE, job.sizes))
        cost = estimate.cost_of(estimate.jaxpr_of(job, tile))
        seconds = cost.elements / machine.elements + cost.flops / machine.flops
        job.memo["pair_seconds"] = seconds / math.prod(tile)
    return job.memo["pair_seconds"]
