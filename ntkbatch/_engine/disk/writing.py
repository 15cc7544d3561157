"""Fills a store with the chunks that it lacks, shared out between the processes."""

import itertools
import math
import pathlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ntkbatch._core import compat
from ntkbatch._engine.analysis.tiled_call import Bound
from ntkbatch._engine.disk.fingerprint import Fingerprint
from ntkbatch._engine.disk.store import Store
from ntkbatch._engine.jobs.job import COLUMNS, ROWS, BlockSpec, Job
from ntkbatch._engine.planning import planner
from ntkbatch._engine.running import stream
from ntkbatch._engine.running.stream import Canvas, Region
from ntkbatch._runtime import processes
from ntkbatch._runtime.progress import Progress

# Tiles are gathered into larger chunks rather than make more files than this.
_MOST_FILES, _LARGEST_GATHERED_CHUNK = 2**15, 2**22
Point = tuple[int, ...]
Chunk = tuple[int, int]


def write(path: pathlib.Path, axes: dict[str, list[Any]], bounds: Sequence[Bound]) -> Any:
    """Stores the result of each of `bounds` at its point of a grid, and returns lazy arrays."""
    with compat.outside_transforms():
        ports, grid = _ports(bounds), tuple(map(len, axes.values()))
        labels = {name: list(map(_label, values)) for name, values in axes.items()}
        store = Store(path, grid, ports, Fingerprint.of(bounds, list(ports), grid), labels)
        calls = dict(zip(np.ndindex(grid), bounds, strict=True))
        chunk = _open(store, bounds)
        missing = [(p, region) for p, b in calls.items() for region in _missing(store, p, b, chunk)]
        share = missing[jax.process_index() :: jax.process_count()]
        processes.barrier()  # Every process has now seen the same chunks missing.
        if missing:
            if jax.process_index() == 0:
                store.mark(complete=False)
            _fill(store, calls, chunk, share)
        processes.barrier()
        if any(any(_missing(store, point, bound, chunk)) for point, bound in calls.items()):
            raise OSError(
                f"Chunks that were written are missing from {path}. Every process must see the "
                "same folder: put it on a shared file system, and run the call again."
            )
        if jax.process_index() == 0:
            store.mark(complete=True)
        processes.barrier()
        return bounds[0].tiled.layout.assemble(store.arrays("r"), None)


def _label(value: Any) -> Any:
    """A value of a sweep's grid, for JSON."""
    value = value.item() if isinstance(value, np.generic) else value
    plain = value is None or isinstance(value, str | int)
    return value if plain or (isinstance(value, float) and math.isfinite(value)) else str(value)


def _ports(bounds: Sequence[Bound]) -> dict[str, BlockSpec]:
    def describe(bound: Bound) -> dict[str, BlockSpec]:
        job, paths = bound.tiled.job, bound.tiled.layout.ports
        if job.obstacle:
            raise ValueError(
                "`out=` writes tiles, but the kernel function cannot be computed in tiles, because "
                f"{job.obstacle}."
            )
        if bound.tiled.layout.has_flag or any(None in port.axes for port in job.outputs):
            raise ValueError(
                "`out=` stores only results with an entry for each pair of examples. Ask for "
                'those by name, as in get="ntk" or get=("nngp", "ntk").'
            )
        if any(port.dtype.kind not in "fc" for port in job.outputs):
            raise ValueError(
                "`out=` marks missing entries with NaN, so the kernel must be float16, float32, "
                "float64 or complex. Cast it in the kernel function."
            )
        names = ["-".join(re.findall(r"\w+", jax.tree_util.keystr(path))) for path in paths]
        if len(set(names)) < len(names) or ("" in names and list(paths) != [()]):
            raise ValueError(
                f"The parts of the result would be stored under the names {names}. Give them "
                "keys that differ in their letters or digits."
            )
        return {
            name: BlockSpec(port.shape, port.dtype, port.axes)
            for name, port in zip(names, job.outputs, strict=True)
        }

    ports = describe(bounds[0])
    if any(describe(bound) != ports for bound in bounds):
        raise ValueError("The networks of this sweep give kernels of different shapes.")
    return ports


def _open(store: Store, bounds: Sequence[Bound]) -> Chunk:
    """Refuses a path that holds anything else, before any process writes to it."""
    chunk = store.existing_chunk()
    if chunk is None:
        store.require_room(sum(bound.tiled.job.result_bytes for bound in bounds))
        chunk = _new_chunk(bounds)
    rows, columns = processes.gathered(np.array(chunk))[0].tolist()
    if jax.process_index() == 0:
        store.create((rows, columns))
    processes.barrier()
    return rows, columns


def _new_chunk(bounds: Sequence[Bound]) -> Chunk:
    job = bounds[0].tiled.job
    if job.is_empty:
        return 1, 1
    rows, columns = planner.for_arrays(job, bounds[0].operands).tile
    if any(bound.tiled.job.square for bound in bounds):
        rows = columns = max(rows, columns)
    while (
        len(bounds) * math.prod(job.sizes) > _MOST_FILES * rows * columns
        and 4 * sum(p.block_bytes((rows, columns)) for p in job.outputs) <= _LARGEST_GATHERED_CHUNK
        and (rows, columns) != job.sizes
    ):
        rows, columns = min(2 * rows, job.sizes[ROWS]), min(2 * columns, job.sizes[COLUMNS])
    return rows, columns


def _missing(store: Store, point: Point, bound: Bound, chunk: Chunk) -> Iterator[Region]:
    job = bound.tiled.job
    for region in stream.cut(job, stream.whole(job), chunk):
        index = _index(region, chunk)
        images = {index, index[::-1]} if job.triangle else {index}
        if not all(store.has(point, chunk, image) for image in images):
            yield region


def _index(region: Region, chunk: Chunk) -> tuple[int, ...]:
    return tuple(span.start // side for span, side in zip(region, chunk, strict=True))


def _fill(
    store: Store, calls: dict[Point, Bound], chunk: Chunk, share: list[tuple[Point, Region]]
) -> None:
    arrays = store.arrays("r+")
    show = next(iter(calls.values())).tiled.job.options.progress
    with Progress(len(share), show, "chunk") as bar:
        for point, group in itertools.groupby(share, key=lambda item: item[0]):
            regions = [region for _, region in group]
            for region, canvas in _computed(calls[point], chunk, regions):
                _save(store.path, arrays, point, calls[point].tiled.job, region, canvas)
                bar.advance()


def _computed(bound: Bound, chunk: Chunk, regions: list[Region]) -> Iterator[tuple[Region, Canvas]]:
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


def _save(
    path: pathlib.Path, arrays: list[Any], point: Point, job: Job, region: Region, canvas: Canvas
) -> None:
    spans = [slice(span.start, span.stop) for span in region]
    try:
        for port, array, block in zip(job.outputs, arrays, canvas.arrays, strict=True):
            array[(*point, *port.window(spans))] = block
            if port.mirror and region[ROWS] != region[COLUMNS]:
                array[(*point, *port.window(spans[::-1]))] = block.transpose(port.mirror)
    except OSError as error:
        error.add_note(f"The finished chunks are safe in {path}. Run the same call to resume.")
        raise
