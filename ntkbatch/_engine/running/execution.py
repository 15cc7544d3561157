"""Runs a job on concrete arrays, as its plan says."""

import itertools
import time
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax
from jax.sharding import Sharding

from ntkbatch._core import compat
from ntkbatch._core.types import AnyArray
from ntkbatch._engine.jobs import transfer
from ntkbatch._engine.jobs.job import Job
from ntkbatch._engine.jobs.transfer import Operand
from ntkbatch._engine.loops import mesh
from ntkbatch._engine.loops.loop import Loop
from ntkbatch._engine.options import HOST_LOOPS
from ntkbatch._engine.planning import planner, scheduler
from ntkbatch._engine.planning.planner import Prepared
from ntkbatch._engine.running import stream
from ntkbatch._runtime import memory, processes, progress

_SEGMENT_SECONDS = 0.3
_SMALL = 1024


def execute(job: Job, operands: Sequence[Operand]) -> list[AnyArray]:
    if job.is_empty:
        return [np.zeros(p.shape, p.dtype) if job.untraceable else p.zeros() for p in job.outputs]
    ambient = compat.ambient_mesh()
    with compat.outside_transforms():
        prepared = planner.for_arrays(job, operands)
        job = prepared.programs.job
        to_host = not job.options.store_on_device and not job.sums
        streams = prepared.plan.strategy in HOST_LOOPS
        if to_host or streams:
            require_host_room(job)
        run = _streamed if streams else _rolled
        results: list[AnyArray] = [*run(job, prepared, operands)]
        if job.untraceable:
            return results
        if to_host:
            return list(map(transfer.to_host, results))
        shardings = [prepared.programs.sharding(spec) for spec in job.outputs]
        if ambient is not None:  # Under `jax.set_mesh`, arrays on any other mesh are unusable.
            shardings = [mesh.moved_to(ambient, sharding) for sharding in shardings]
        return list(map(transfer.placed, results, shardings))


def require_host_room(job: Job) -> None:
    if job.result_bytes > 2**26 and job.result_bytes > (room := memory.free_on_host()):
        raise memory.MemoryBudgetError(
            f"The result would take {memory.format_bytes(job.result_bytes)}, but the host has "
            f"{memory.format_bytes(room)} free. {scheduler.advice_for_result(job)}",
            job.result_bytes,
            room,
        )


def reporter(job: Job, prepared: Prepared) -> progress.Report | None:
    """What reports progress from inside a compiled loop, if it is likely to be wanted."""
    show, sharded = job.options.progress, prepared.programs.sharded
    if show is False or (show is None and prepared.seconds < progress.QUIET_SECONDS / 4):
        return None

    def speaks() -> jax.Array | bool:
        return lax.axis_index(sharded.mesh.axis_names) == 0 if sharded else True

    return progress.reporter(prepared.plan.tile_count, show, speaks)


def _rolled(job: Job, prepared: Prepared, operands: Sequence[Operand]) -> list[jax.Array]:
    programs, tile = prepared.programs, prepared.tile
    placed = _staged(job, prepared, operands)
    if not programs.is_resumable(tile):
        if programs.sharded is None and tile == job.sizes:
            with progress.Progress(1, job.options.progress or False) as bar:
                results = programs.rolled(tile)(*placed)
                bar.advance()
            return results
        key = "reporter", tile, programs.sharded and programs.sharded.mesh
        if key not in job.memo:
            job.memo[key] = reporter(job, prepared)
        return programs.rolled(tile, job.memo[key])(*placed)
    # The loop runs in segments of a moment each, between which Ctrl-C and the bar get their turn.
    advance, steps = programs.rolled(tile), int(Loop.alone(job, tile).steps)
    totals = programs.zeros()
    done, stride = 0, max(1, int(steps * min(1, 0.1 * _SEGMENT_SECONDS / prepared.seconds)))
    with progress.Progress(steps, job.options.progress) as bar:
        while done < steps:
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
    for spec, operand in zip(job.inputs, operands, strict=True):
        # A compiled call moves small host values sooner than `device_put` does.
        small = type(operand) is float or (
            isinstance(operand, np.ndarray | np.generic)
            and operand.size <= _SMALL
            and operand.dtype == spec.dtype
        )
        if prepared.shared or not small:
            key = id(operand), prepared.programs.sharding(spec)
            if key not in moved:
                moved[key] = transfer.placed(transfer.read(operand, spec), key[1])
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
