"""Runs a job on concrete arrays, as its plan says."""

import itertools
import time
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Sharding

from ntkbatch._core import compat
from ntkbatch._core.types import AnyArray
from ntkbatch._engine.jobs import transfer
from ntkbatch._engine.jobs.job import Job
from ntkbatch._engine.jobs.transfer import Operand
from ntkbatch._engine.loops import mesh
from ntkbatch._engine.loops.loop import Loop
from ntkbatch._engine.options import HOST_LOOPS, WHOLE
from ntkbatch._engine.planning import planner, refusals
from ntkbatch._engine.planning.planner import Prepared
from ntkbatch._engine.running import stream
from ntkbatch._runtime import devices, memory, processes, progress

_SEGMENT_SECONDS = 0.3
_SMALL = 1024


def execute(job: Job, operands: Sequence[Operand], anchor: object = None) -> list[AnyArray]:
    """The outputs of `job`. Under a transform, `anchor` is an array made on the caller's mesh."""
    if job.is_empty:
        return [np.zeros(p.shape, p.dtype) if job.untraceable else p.zeros() for p in job.outputs]
    ambient = mesh.context_mesh([anchor, *operands])
    to_host = not job.options.store_on_device and not job.sums
    with compat.outside_transforms():
        prepared, results = _run(job, operands, to_host)
        if job.untraceable:
            return list(results)
        if not to_host:
            shardings = prepared.programs.output_shardings
            if ambient is not None:  # Under `jax.set_mesh`, arrays on any other mesh are unusable.
                shardings = [mesh.moved_to(ambient, sharding) for sharding in shardings]
            return list(map(transfer.placed, results, shardings))
    return list(map(transfer.to_host, results))


def _run(
    job: Job, operands: Sequence[Operand], to_host: bool
) -> tuple[Prepared, Sequence[AnyArray]]:
    """A compiled loop that runs out of memory starts again with a smaller tile."""
    largest = None
    while True:
        prepared = planner.for_arrays(job, operands, largest)
        planned, streams = prepared.programs.job, prepared.plan.strategy in HOST_LOOPS
        if to_host or streams:
            require_host_room(job)
        if streams:
            return prepared, _streamed(planned, prepared, operands)
        try:
            return prepared, _rolled(planned, prepared, operands)
        except (MemoryError, jax.errors.JaxRuntimeError) as error:
            if prepared.shared or job.options.strategy == WHOLE:  # Other processes would go on.
                raise
            largest = stream.smaller_tile(planned, prepared.tile, error)


def require_host_room(job: Job) -> None:
    if job.result_bytes > 2**26 and job.result_bytes > (room := memory.free_on_host()):
        raise memory.MemoryBudgetError(
            f"The result would take {memory.format_bytes(job.result_bytes)}, but the host has "
            f"{memory.format_bytes(room)} free. {refusals.advice_for_result(job)}",
            job.result_bytes,
            room,
        )


def reporter(job: Job, prepared: Prepared) -> progress.Report | None:
    """What reports progress from inside a compiled loop, if it is likely to be wanted."""
    show = job.options.progress
    if show is False or (show is None and prepared.seconds < progress.QUIET_SECONDS / 4):
        return None
    if not devices.has_cpu_backend():  # JAX hands a callback its arguments there.
        return None
    return progress.reporter(prepared.plan.tile_count, show)


def _rolled(job: Job, prepared: Prepared, operands: Sequence[Operand]) -> list[jax.Array]:
    programs, tile = prepared.programs, prepared.tile
    placed = _staged(job, prepared, operands)
    if not programs.is_resumable(tile):
        if programs.sharded is None and tile == job.sizes:
            with progress.Progress(1, job.options.progress or False) as bar:
                results = programs.rolled(tile)(*placed)
                bar.advance()
        else:
            key = "reporter", tile, programs.sharded and programs.sharded.mesh
            if key not in job.memo:
                job.memo[key] = reporter(job, prepared)
            results = programs.rolled(tile, job.memo[key])(*placed)
        # A device may report that it is out of memory only to one who waits.
        return jax.block_until_ready(results) if prepared.is_large else results
    # The loop runs in segments of a moment each, between which Ctrl-C and the bar get their turn.
    advance, steps = programs.rolled(tile), int(Loop.alone(job, tile).steps)
    heap, totals = prepared.heap(), programs.zeros()
    done, stride = 0, max(1, int(steps * min(1, 0.1 * _SEGMENT_SECONDS / prepared.seconds)))
    with progress.Progress(steps, job.options.progress) as bar:
        while done < steps:
            heap.trim()
            last, started = min(steps, done + stride), time.monotonic()
            totals = jax.block_until_ready(advance(totals, np.int32(done), np.int32(last), *placed))
            speedup = _SEGMENT_SECONDS / max(time.monotonic() - started, 1e-6)
            done, stride = last, max(1, int(stride * min(speedup, 32)))
            bar.move_to(done)
    return totals


def _staged(job: Job, prepared: Prepared, operands: Sequence[Operand]) -> list[Operand]:
    """The operands where the program expects them. An array that appears twice moves once."""
    moved: dict[tuple[int, Sharding], jax.Array] = {}
    staged = []
    shardings = prepared.programs.input_shardings
    for spec, sharding, operand in zip(job.inputs, shardings, operands, strict=True):
        # A compiled call moves small host values sooner than `device_put` does.
        small = type(operand) is float or (
            isinstance(operand, np.ndarray | np.generic)
            and operand.size <= _SMALL
            and operand.dtype == spec.dtype
        )
        if prepared.shared or not small:
            key = id(operand), sharding
            if key not in moved:
                moved[key] = transfer.placed(transfer.read(operand, spec), sharding)
            operand = moved[key]
        staged.append(operand)
    return staged


def _streamed(job: Job, prepared: Prepared, operands: Sequence[Operand]) -> list[np.ndarray]:
    canvas = stream.Canvas(job, stream.whole(job))
    first, step = (jax.process_index(), jax.process_count()) if prepared.shared else (0, 1)
    count = prepared.plan.tile_count
    regions = itertools.islice(stream.cut(job, stream.whole(job), prepared.tile), first, None, step)
    total = canvas.missing
    with progress.Progress(count, job.options.progress) as bar:
        for piece, blocks in stream.Stream(job, prepared, operands).run(regions):
            canvas.paint(piece, blocks)
            bar.move_to(min(count, count * step * (total - canvas.missing) // total))
        bar.move_to(count)
    if prepared.shared:
        for spec, array in zip(job.outputs, canvas.arrays, strict=True):
            if spec.is_sum:
                array[...] = processes.gathered(array).sum(0)
            else:
                processes.merge_shares(array)
    return canvas.arrays
