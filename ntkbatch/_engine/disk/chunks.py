"""The chunks of a store: where they lie, computing them, and checking those that are there."""

import collections
import heapq
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ntkbatch._engine.analysis.tiled_call import Bound
from ntkbatch._engine.disk import fingerprint
from ntkbatch._engine.disk.store import Chunk, Point, Record, Store
from ntkbatch._engine.jobs.job import BlockSpec, Job
from ntkbatch._engine.planning import planner
from ntkbatch._engine.running import stream
from ntkbatch._engine.running.stream import Canvas, Region

if TYPE_CHECKING:
    from zarr import Array

Place = tuple[Point, Region]
_SPOTS = 4
# Of the largest entry. Other tiles round otherwise, much so in an ill-conditioned function.
# Format 1 has no constants to tell calls apart, so it must allow less.
_TOLERANCE, _TOLERANCE_IN_FORMAT_1 = 2e-2, 1e-4


def places(calls: dict[Point, Bound], chunk: Chunk) -> list[Place]:
    """All chunks, with one of a mirrored pair standing for both."""
    jobs = {point: bound.tiled.job for point, bound in calls.items()}
    return [(p, r) for p, job in jobs.items() for r in stream.cut(job, stream.whole(job), chunk)]


def is_written(store: Store, bound: Bound, point: Point, region: Region, chunk: Chunk) -> bool:
    return all(store.has(point, _index(each, chunk)) for each in _images(bound.tiled.job, region))


def selection(spec: BlockSpec, point: Point, region: Region) -> tuple[int | slice, ...]:
    return (*point, *spec.window([slice(span.start, span.stop) for span in region]))


def _images(job: Job, region: Region) -> list[Region]:
    return list(dict.fromkeys([region, region[::-1]])) if job.triangle else [region]


def _index(region: Region, chunk: Chunk) -> tuple[int, ...]:
    return tuple(span.start // side for span, side in zip(region, chunk, strict=True))


def computed(bound: Bound, chunk: Chunk, regions: list[Region]) -> Iterator[tuple[Region, Canvas]]:
    job = bound.tiled.job
    prepared = planner.for_arrays(job, bound.operands)
    if any(side % part for side, part in zip(chunk, prepared.tile, strict=True)):
        prepared = planner.for_arrays(job, bound.operands, largest=chunk)
    by_index = {_index(region, chunk): region for region in regions}
    canvases: dict[Region, Canvas] = {}
    for piece, blocks in stream.Stream(job, prepared, bound.operands).run(regions):
        region = by_index[_index(piece, chunk)]
        if region not in canvases:
            canvases[region] = Canvas(job, region)
        canvases[region].paint(piece, blocks)
        if not canvases[region].missing:
            yield region, canvases.pop(region)


class _Spot(NamedTuple):
    """A stored entry that is worth computing again, to see that it is this call's."""

    distance: float
    """From half of the largest sample. Entries of 0 or 1 are the same for too many functions."""
    output: int
    origin: tuple[int, ...]
    value: complex
    region: Region


def check(
    store: Store, record: Record, calls: dict[Point, Bound], share: Sequence[Place]
) -> list[bool]:
    """Which of these chunks are sound. Refuses a store in which they are another function's."""
    arrays, specs = store.arrays("r"), list(store.specs.values())
    rows = fingerprint.largest(store.fingerprint.values, 1).reshape(len(calls), -1)
    scales = dict(zip(calls, rows, strict=True))
    # Without checksums, zeros are the one damage that can be seen. They cost a chunk if true.
    doubts_zeros = record.format == 1 and os.access(store.path, os.W_OK)
    spots: dict[Point, list[_Spot]] = collections.defaultdict(list)

    def is_sound(point: Point, region: Region) -> bool:
        if not is_written(store, calls[point], point, region, record.chunk):
            return False
        for image in _images(calls[point].tiled.job, region)[::-1]:
            try:
                blocks = _read(arrays, specs, point, image)
            except (ValueError, TypeError):  # A wrong checksum, or a wrong length.
                return False
            if doubts_zeros and not all(block.any() for block in blocks):
                return False
        if store.fingerprint.constants:
            for output, (spec, block) in enumerate(zip(specs, blocks, strict=True)):
                if block.size:
                    spots[point].append(_spot(output, spec, block, region, scales[point][output]))
        return True

    sound = [is_sound(*place) for place in share]
    for point, candidates in spots.items():
        for spot in heapq.nsmallest(_SPOTS, candidates, key=lambda spot: spot.distance):
            bound, output = calls[point], spot.output
            again = fingerprint.entry(bound, spot.origin)[output]
            if not _agree(again, spot.value, scales[point][output], record, specs[output]):
                # One pair may just round otherwise than a tile does.
                [(_, canvas)] = computed(bound, record.chunk, [spot.region])
                block = _read(arrays, specs, point, spot.region)[output]
                if not _agree(canvas.arrays[output], block, 0, record, specs[output]):
                    raise store.refusal(f"another kernel function: entry {spot.origin} differs")
    return sound


def _read(
    arrays: list["Array"], specs: list[BlockSpec], point: Point, region: Region
) -> list[np.ndarray]:
    pairs = zip(arrays, specs, strict=True)
    return [np.asarray(array[selection(spec, point, region)]) for array, spec in pairs]


def _spot(output: int, spec: BlockSpec, block: np.ndarray, region: Region, scale: float) -> _Spot:
    axes = [axis for axis in spec.axes if axis is not None]
    pairs = np.moveaxis(block, axes, (0, 1))
    with np.errstate(all="ignore"):
        sums = pairs.sum(tuple(range(2, block.ndim)), np.result_type(block, np.float32))
        distances = np.nan_to_num(np.abs(np.abs(sums) - float(scale) / 2), nan=np.inf, copy=False)
    place = np.unravel_index(distances.argmin(), distances.shape)
    origin = tuple(span[index] for span, index in zip(region, place, strict=True))
    return _Spot(distances[place], output, origin, sums[place], region)


def _agree(
    new: np.ndarray | complex,
    stored: np.ndarray | complex,
    scale: float,
    record: Record,
    spec: BlockSpec,
) -> bool:
    tolerance = _TOLERANCE_IN_FORMAT_1 if record.format == 1 else _TOLERANCE
    tolerance = max(tolerance, 8 * float(np.finfo(spec.dtype).eps))
    scale = max(scale, float(fingerprint.largest(np.asarray(stored))))
    return np.allclose(new, stored, 0, tolerance * scale, equal_nan=True)
