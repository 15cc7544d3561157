"""Checks on the caller's own examples that an entry of a kernel depends on its two examples alone.

Each set is computed in long strips, beside two examples of the other. Some entries of each strip
are then computed singly, and must agree to within their own rounding. So every example takes part,
and the work grows with the sets, not with their product.
"""

import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from ntkbatch._engine.analysis.call import Call
from ntkbatch._engine.analysis.call_shapes import CallShapes
from ntkbatch._engine.analysis.layout import NotTileable
from ntkbatch._engine.analysis.samples import Evaluator, ExamplePool
from ntkbatch._engine.analysis.separability import Reading
from ntkbatch._engine.jobs.job import COLUMNS, ROWS, Tile
from ntkbatch._engine.options import BatchOptions

_COUPLED = (
    "its examples are coupled: an entry of the result changes with the other examples in the "
    "call, or with their number or order, as it does with batch statistics or a random mask"
)
_CENTRED = (
    "its examples are coupled: it subtracts their mean, and while they are traced it cannot be "
    "seen whether that cancels"
)
# A strip may take a quarter of the limit, up to this.
_MOST_BYTES = 2**26
# Strips may be this long whatever `batch_size` says, and the block on the diagonal this wide.
_SHORTEST, _DIAGONAL = 32, 4
# An entry may differ by some units in its last place, and by a multiple of how far it moves when
# the data are rounded otherwise. That is never taken for more than a share of the largest entry.
_ULPS, _JITTERS, _SPREADS, _MOST_NOISE = 16, 8, 4, 1 / 32

Entry = tuple[int, int]


class SpotCheck:
    """It keeps its programs from call to call, but never its verdict."""

    def __init__(self, shapes: CallShapes, reading: Reading, options: BatchOptions) -> None:
        self._shapes, self._reading = shapes, reading
        self._outputs = list(shapes.layout.ports.values())
        self._room = min((options.memory_limit or math.inf) / 4, _MOST_BYTES)
        bounded = options.batch_size and not reading.uses_count
        self._longest = max(options.batch_size, _SHORTEST) if bounded else math.inf
        self._lengths: dict[Tile, int] = {}
        self._evaluator = Evaluator(shapes)

    def compares_sets(self, call: Call) -> bool:
        """Whether the function asks if x1 is x2. Raises `NotTileable` if it couples examples."""
        pool = ExamplePool.of(self._shapes, call.operands)
        if pool.is_invented and self._reading.centres:
            raise NotTileable(_CENTRED)
        with np.errstate(all="ignore"), self._evaluator.session():
            try:
                return self._check(pool)
            except Evaluator.Unavailable:
                warnings.warn(
                    "Inside a `shard_map` over several machines, `batch` cannot check that the "
                    "kernel function treats examples independently. Call it once outside to have "
                    "that checked.",
                    stacklevel=2,
                )
                return False

    def _check(self, pool: ExamplePool) -> bool:
        shapes = self._shapes
        plain = shapes.zipped and shapes.has_one_set
        for dim in (ROWS,) if shapes.zipped else (ROWS, COLUMNS):
            for strip, entries in self._strips(pool, dim, plain):
                self._require(strip, plain, entries)
        twins = None if shapes.zipped else pool.twins(_DIAGONAL)
        if twins is None:
            return False
        # As a single pair, an example and its copy are two equal sets. In other shapes they aren't.
        first = twins.take([0], [0])
        compares = not any(
            self._agree(first, False, [(0, 0)], wider) for wider in (([0], [0, 0]), ([0, 0], [0]))
        )
        side = twins.counts[ROWS]
        near = [(i, j) for i in range(side) for j in range(side) if abs(i - j) < 2]
        if compares:
            self._require(twins, False, near, on_diagonal=True)
        if shapes.has_one_set and self._reading.one_set_differs:
            own = pool.take(range(side), range(side)) if not pool.is_invented else twins
            self._require(own, True, near, on_diagonal=True)
        return compares

    def _strips(
        self, pool: ExamplePool, dim: int, one_set: bool
    ) -> Iterator[tuple[ExamplePool, list[Entry]]]:
        """Strips that cover one set, each with the entries that a coupling would move most."""
        count, others = pool.counts[dim], pool.counts[1 - dim]
        if count < 2:
            return

        def strip(start: int, length: int) -> ExamplePool:
            width = min(others, 2 if length > 2 else 1)  # A square could pass for one set.
            first = min(start * others // count, others - width)
            spans = range(start, start + length), range(first, first + width)
            return pool.take(spans[dim], spans[1 - dim])

        if (dim, count) not in self._lengths:
            self._lengths[dim, count] = self._length(functools.partial(strip, 0), count, one_set)
        length = self._lengths[dim, count]
        for start in range(0, count, length):
            part = strip(min(start, count - length), length)
            order = np.argsort(part.magnitudes(dim), kind="stable").tolist()
            picks = {order[0], order[length // 2], order[-1], length - 1}
            partners = range(1 if start or self._shapes.zipped else part.counts[1 - dim])
            yield part, [(i, j) if dim == ROWS else (j, i) for i in picks for j in partners]

    def _length(self, strip: Callable[[int], ExamplePool], count: int, one_set: bool) -> int:
        """The longest strip that fits, even if the function's memory grows with its square."""
        most, length, trial = int(min(count, self._longest)), 2, min(count, 4)
        while length < most:
            try:
                needed = self._evaluator.scratch_bytes(strip(trial), one_set)
            except Exception:  # It may insist on small tiles.
                break
            if needed > self._room:
                break
            length = trial
            trial = min(most, int(trial * math.sqrt(self._room / max(needed, 1))))
            if trial < min(most, 1.5 * length):
                break
        return length

    def _require(
        self, pool: ExamplePool, one_set: bool, entries: list[Entry], on_diagonal: bool = False
    ) -> None:
        if not self._agree(pool, one_set, entries, on_diagonal=on_diagonal):
            raise NotTileable(_COUPLED)

    def _agree(
        self,
        pool: ExamplePool,
        one_set: bool,
        entries: list[Entry],
        picks: tuple[list[int], list[int]] | None = None,
        on_diagonal: bool = False,
    ) -> bool:
        """Whether entries of `pool`, or of its `picks`, are what they are when computed singly."""
        evaluate = self._evaluator

        def single(pool: ExamplePool, i: int, j: int) -> list[np.ndarray]:
            pair = pool.take([i], [j])
            if self._shapes.zipped or picks or (on_diagonal and i == j):
                return evaluate(pair, one_set)
            return evaluate(pool.take([i], [j, j]) if pair.is_one_set else pair, False)

        def at(results: Sequence[np.ndarray], i: int, j: int) -> list[np.ndarray]:
            spans = slice(i, i + 1), slice(j, j + 1)
            return [x[spec.window(spans)] for spec, x in zip(self._outputs, results, strict=True)]

        def together(pool: ExamplePool) -> list[np.ndarray]:
            return evaluate(pool.take(*picks) if picks else pool, one_set)

        def compared(pool: ExamplePool, results: Sequence[np.ndarray]) -> np.ndarray:
            """The entries as computed together, and as computed singly."""
            rows = (
                [x for i, j in entries for x in at(results, i, j)],
                [x for i, j in entries for x in at(single(pool, i, j), 0, 0)],
            )
            return np.array([np.concatenate([x.astype(complex).ravel() for x in r]) for r in rows])

        results = together(pool)
        largest, axes = np.abs(results[0].astype(complex)), self._outputs[0].axes
        if largest.size and not picks:
            index = np.unravel_index(largest.argmax(), largest.shape)
            rows, columns = (0 if axis is None else int(index[axis]) for axis in axes)
            entries = list({*entries, (rows, columns)})
        sizes = [x.size for x in at(results, 0, 0)] * len(entries)
        eps = np.repeat([_eps(x.dtype) for x in results] * len(entries), sizes)
        scale = np.repeat(list(map(_largest, results)) * len(entries), sizes)
        values = compared(pool, results)
        gap, spread = _distance(*values), np.zeros(values.shape)
        excess = gap - _ULPS * eps * np.nan_to_num(np.abs(values[0]), posinf=0)
        if not (excess > 0).any():
            return True
        # What is left is all that can be said of code in a lower precision, or on integers.
        loose = np.maximum(3 * np.sqrt(eps), 1e-6 * (eps > 0)) * scale
        if (_distance(values, compared(pool, together(pool))) > loose).any():
            return False  # It draws random numbers.
        for seed in range(_JITTERS):
            moved = pool.jittered(seed, eps.max())
            spread = np.maximum(spread, _distance(values, compared(moved, together(moved))))
            noise = np.minimum(_SPREADS * spread.sum(0), _MOST_NOISE * scale) * (eps > 0)
            if (excess <= noise).all():
                return True
        return bool((excess <= np.where(noise > 0, noise, loose)).all())


def _distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Zero between infinities or NaNs of one kind, and infinite between them and numbers."""
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, 0, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf))


def _eps(dtype: np.dtype) -> float:
    return float(jnp.finfo(dtype).eps) if jnp.issubdtype(dtype, jnp.inexact) else 0.0


def _largest(array: np.ndarray) -> float:
    sizes = np.abs(array.astype(complex))
    return float(sizes[np.isfinite(sizes)].max(initial=0))
