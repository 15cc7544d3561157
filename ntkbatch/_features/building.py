"""From a kernel function and some examples to the steps of a map, and their measured error."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import numpy as np

from ntkbatch._core.types import AnyArray
from ntkbatch._engine.batch import batch
from ntkbatch._features import landmarks, patches, program, sample, steps, tiling
from ntkbatch._features.steps import Features, Steps
from ntkbatch._features.widths import Widths
from ntkbatch._network.kernel_fn import KernelFn

_HELD_OUT = 32, 512
"""The fewest and the most examples on which the error is measured, if there are enough."""
_MEASURING_SECONDS = 1.0
_BLOCK_POSITIONS, _PAGE_BYTES, _CACHE_BYTES = 4096, 2**22, 2**28


@dataclasses.dataclass
class Problem:
    """What a map is built from. Sets of examples are indices, and are read when needed."""

    kernel_fn: KernelFn
    x: AnyArray
    get: str
    widths: Widths
    rng: np.random.Generator
    dtype: np.dtype
    memory_limit: int | None

    def __post_init__(self) -> None:
        self.lowered = program.lower(self.kernel_fn, self.x.shape, self.get)
        self.axis = self.lowered.batch_axis
        self.example_shape = tuple(int(n) for n in np.delete(self.x.shape, self.axis))

    def solved(self) -> tuple[Steps, float]:
        """The steps and their error."""
        if (count := self.x.shape[self.axis]) < 2:
            raise ValueError(
                f"`x` has {count} examples, but a feature map needs some for its landmarks and "
                "others to measure its error. Pass at least 2."
            )
        held = min(self._affordable(), max(count // 4, 1))
        order = self.rng.choice(count, min(count, held + 8 * self.widths.rank + 8192), False)
        unseen, seen = self._take(order[:held]), order[held:]
        # Without pools an exact entry is cheap, and whole examples are the best landmarks.
        build = self._from_patches if program.pools(self.lowered.program) else self._from_examples
        found = build(seen)
        error = self._error(found, unseen)
        if build == self._from_examples and len(seen) < self.widths.rank:
            found = build(order)  # There is room for them all, and more landmarks can only help.
        return found, error

    def _from_examples(self, index: np.ndarray) -> Steps:
        rank = self.widths.rank
        index = index[: min(self.widths.candidates(rank), 2 * rank + 512)]
        size = math.prod(self.example_shape)
        self._spare(landmarks.peak_bytes(len(index), size, rank, self.dtype))
        points = self._take(index)
        block = min(len(points), 64)
        starts = range(0, len(points), block)
        diagonals = [np.diagonal(self._exact(_cyclic(points, start, block))) for start in starts]
        chosen = landmarks.choose(
            lambda drawn: self._exact(points, points[drawn]),
            np.concatenate(diagonals)[: len(points)],
            rank,
            self.rng,
        )
        whiten = landmarks.whitening(own := self._exact(points := points[chosen]))
        common = jax.device_put(landmarks.common_part(own, whiten))
        return (
            steps.Compare(self.kernel_fn, jax.device_put(points), self.get, self.axis),
            steps.Whiten(jax.device_put(whiten), None, False, *common),
        )

    def _from_patches(self, index: np.ndarray) -> Steps:
        rank, size = self.widths.rank, math.prod(self.example_shape)
        positions = size // self.example_shape[self.lowered.channel_axis - 1]
        # The last activation needs the most, and what is known of that is checked before any work.
        candidates = min(self.widths.candidates(rank), len(index) * positions)
        spare = self._spare(landmarks.peak_bytes(candidates, 0, rank, self.dtype))
        # A block's features, of two kinds, are held before and after a step.
        widest = 4 * self.dtype.itemsize * self.widths.landmarks(positions)
        block = max(min(_BLOCK_POSITIONS, spare // 4 // widest) // positions, 1)
        block = min(block, len(index), 256)
        page = block * max(_PAGE_BYTES // (block * size * self.dtype.itemsize), 1)
        cache = sample.Cache(min(spare // 4, _CACHE_BYTES))

        def block_at(i: int) -> Features:
            first, offset = divmod(i * block, page)
            part = index[first * page : (first + 1) * page]
            pages = cache.get(first, lambda: Features(self._take(part)))  # type: ignore[arg-type]
            return Features(_cyclic(pages.nngp, offset, block))  # type: ignore[arg-type]

        outline = Features(jax.ShapeDtypeStruct((block, *self.example_shape), self.dtype))  # type: ignore[arg-type]
        first = steps.Read(self.lowered.channel_axis, self.get == "ntk")
        builder = patches.Builder(self.widths, len(index), cache, self.dtype, self.rng, self._spare)
        run = functools.partial(tiling.run, free=spare // 2, limit=self.memory_limit)
        try:
            draft = patches.Draft((), outline, block_at, run).then(first)
            return builder.network(draft, self.lowered.program, self.get)
        finally:
            cache.shrink(0)

    def _spare(self, needed: int) -> int:
        what = f"Building a feature map of rank {self.widths.rank:,}"
        return tiling.room(self.memory_limit, needed, what, "Lower `rank`")

    def _affordable(self) -> int:
        example = jax.ShapeDtypeStruct(self.x.shape, self.dtype)
        seconds = self.kernel_fn._traits(example, None, self.get).pair_seconds
        count = (2 * _MEASURING_SECONDS / seconds) ** 0.5 if seconds else 0
        return int(np.clip(32 * (count // 32), *_HELD_OUT))

    def _error(self, found: Steps, unseen: np.ndarray) -> float:
        exact = self._exact(unseen).astype(float)
        features = tiling.features(found, unseen, 0, self.dtype, self.memory_limit)
        rows, unit = sample.checked(features).astype(float), np.abs(exact).max() or 1.0
        difference, size = (np.linalg.norm(k / unit) for k in (rows @ rows.T - exact, exact))
        return float(difference / size if size else difference)

    def _exact(self, x1: np.ndarray, x2: np.ndarray | None = None) -> np.ndarray:
        sets = jax.tree.map(lambda a: np.moveaxis(a, 0, self.axis), (x1, x2))
        return sample.checked(self._tiled(*sets, self.get))

    @property
    def _tiled(self) -> Callable[..., AnyArray]:
        return batch(self.kernel_fn, device_count=1, memory_limit=self.memory_limit)

    def _take(self, index: np.ndarray) -> np.ndarray:
        return sample.take(self.x, index, self.axis, self.dtype)


def _cyclic(array: np.ndarray, start: int, count: int) -> np.ndarray:
    """Blocks of one size compile once."""
    return array[np.arange(start, start + count) % len(array)]
