"""Fills a store with the chunks that it lacks, shared out between the processes."""

import contextlib
import itertools
import math
import pathlib
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from ntkbatch._core import compat
from ntkbatch._core.types import PyTree
from ntkbatch._engine.analysis.tiled_call import Bound
from ntkbatch._engine.disk import chunks, lock
from ntkbatch._engine.disk.fingerprint import Fingerprint
from ntkbatch._engine.disk.store import Chunk, Point, Record, Store
from ntkbatch._engine.jobs import transfer
from ntkbatch._engine.jobs.job import COLUMNS, ROWS, BlockSpec, Job
from ntkbatch._engine.planning import planner
from ntkbatch._engine.running.stream import Canvas, Region
from ntkbatch._runtime import processes
from ntkbatch._runtime.progress import Progress

if TYPE_CHECKING:
    from zarr import Array

# Tiles are gathered into larger chunks rather than make more files than this.
_MOST_FILES, _LARGEST_GATHERED_CHUNK = 2**15, 2**22


def write(path: pathlib.Path, axes: dict[str, list[object]], bounds: Sequence[Bound]) -> PyTree:
    """Stores the result of each of `bounds` at its point of a grid, and returns lazy arrays."""
    with compat.outside_transforms():
        local = transfer.addressable([bound.operands for bound in bounds])
        bounds = [b._replace(operands=each) for b, each in zip(bounds, local, strict=True)]
        specs, grid = _specs(bounds), tuple(map(len, axes.values()))
        store = Store(path, grid, specs, Fingerprint.of(bounds, list(specs), grid), labels(axes))
        calls = dict(zip(np.ndindex(grid), bounds, strict=True))
        with processes.together(path):
            record = store.record()
        # A finished store is only read, so any number of calls may have it open.
        finished = processes.least(record is not None and record.complete and not store.lacking())
        missing = _missing(store, calls) if finished else None
        if missing != []:
            with contextlib.ExitStack() as stack:
                with processes.together(path):
                    if record is None:
                        store.require_room(sum(bound.tiled.job.result_bytes for bound in bounds))
                    chunk = _new_chunk(bounds) if record is None else record.chunk
                    if jax.process_index() == 0:
                        stack.enter_context(lock.writing(path))
                        store.create(chunk)
                _complete(store, calls, missing or _missing(store, calls))
            processes.barrier()
        return bounds[0].tiled.layout.assemble(store.arrays("r"), None)


def _record(store: Store) -> Record:
    """That of a store which the first process has made."""
    record = store.record()
    if record is None:
        raise _not_shared(store.path)
    return record


def _not_shared(path: pathlib.Path) -> OSError:
    return OSError(
        f"Files that were written are missing from {path}. Every process must see the same "
        "folder: put it on a shared file system, and run the call again."
    )


def _missing(store: Store, calls: dict[Point, Bound]) -> list[chunks.Place]:
    """The chunks that are absent or damaged. Each process reads a share of the others."""
    with processes.together(store.path):
        record = _record(store)
        places = chunks.places(calls, record.chunk)
        share = slice(jax.process_index(), None, jax.process_count())
        sound = np.zeros(len(places), bool)
        sound[share] = chunks.check(store, record, calls, places[share])
    processes.merge_shares(sound)
    return list(itertools.compress(places, ~sound))


def _complete(store: Store, calls: dict[Point, Bound], missing: list[chunks.Place]) -> None:
    leads = jax.process_index() == 0
    with processes.together(store.path):
        record = _record(store)
    with processes.together(store.path):
        if leads:
            store.update(complete=False)
    # Not `together`: a process that fails must not wait hours for the others to finish.
    metadata = store.metadata()
    try:
        _fill(store, calls, record.chunk, missing[jax.process_index() :: jax.process_count()])
        processes.barrier()
    finally:
        if leads and record.format > 1 and store.metadata() == metadata:
            _forget_changing(store, record, list(calls.values()))
    with processes.together(store.path):
        if not all(chunks.is_written(store, calls[p], p, r, record.chunk) for p, r in missing):
            raise _not_shared(store.path)
    if leads:
        store.remove_leftovers()
        store.update(complete=True)


def _forget_changing(store: Store, record: Record, bounds: Sequence[Bound]) -> None:
    """Drops from the record what only the tiles, and not the samples, showed to be no constant."""
    still = store.fingerprint.without_changing(bounds).constants
    changing = store.fingerprint.constants.keys() - still.keys()
    kept = {key: text for key, text in record.fingerprint.constants.items() if key not in changing}
    with contextlib.suppress(OSError):  # A full disk has an error of its own on the way.
        store.update(constants=kept)


def labels(axes: dict[str, list[object]]) -> dict[str, list[object]]:
    """The values of a grid, for JSON."""
    return {name: list(map(_label, values)) for name, values in axes.items()}


def _label(value: object) -> object:
    if isinstance(value, dict):  # A point that was listed.
        return {str(name): _label(item) for name, item in value.items()}
    value = value.item() if isinstance(value, np.generic) else value
    plain = value is None or isinstance(value, str | int)
    return value if plain or (isinstance(value, float) and math.isfinite(value)) else str(value)


def _specs(bounds: Sequence[Bound]) -> dict[str, BlockSpec]:
    def describe(bound: Bound) -> dict[str, BlockSpec]:
        job, paths = bound.tiled.job, bound.tiled.layout.ports
        if job.obstacle:
            raise ValueError(
                "`out=` writes tiles, but the kernel function cannot be computed in tiles, because "
                f"{job.obstacle}."
            )
        if bound.tiled.layout.has_flag or any(None in spec.axes for spec in job.outputs):
            raise ValueError(
                "`out=` stores only results with an entry for each pair of examples. Ask for "
                'those by name, as in get="ntk" or get=("nngp", "ntk").'
            )
        if any(spec.dtype.kind not in "fc" for spec in job.outputs):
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
            name: BlockSpec(spec.shape, spec.dtype, spec.axes)
            for name, spec in zip(names, job.outputs, strict=True)
        }

    specs = describe(bounds[0])
    if any(describe(bound) != specs for bound in bounds):
        raise ValueError("The networks of this sweep give kernels of different shapes.")
    return specs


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


def _fill(store: Store, calls: dict[Point, Bound], chunk: Chunk, share: list[chunks.Place]) -> None:
    metadata, arrays = store.metadata(), store.arrays("r+")
    show = next(iter(calls.values())).tiled.job.options.progress
    with Progress(len(share), show, "chunk") as bar:
        for point, group in itertools.groupby(share, key=lambda place: place[0]):
            regions = [region for _, region in group]
            for region, canvas in chunks.computed(calls[point], chunk, regions):
                if store.metadata() != metadata:  # The lock went with the folder.
                    raise ValueError(
                        f"{store.path} was deleted or replaced while this call wrote to it. Give "
                        "each call a path of its own, and run this one again."
                    )
                _save(store.path, arrays, point, calls[point].tiled.job, region, canvas)
                bar.advance()


def _save(
    path: pathlib.Path,
    arrays: list["Array"],
    point: Point,
    job: Job,
    region: Region,
    canvas: Canvas,
) -> None:
    try:
        for spec, array, block in zip(job.outputs, arrays, canvas.arrays, strict=True):
            array[chunks.selection(spec, point, region)] = block
            if spec.mirror and region[ROWS] != region[COLUMNS]:
                array[chunks.selection(spec, point, region[::-1])] = block.transpose(spec.mirror)
    except OSError as error:
        error.add_note(f"The finished chunks are safe in {path}. Run the same call to resume.")
        raise
