"""Gathers what the scheduler needs to know about a job's surroundings, and asks it."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from ntkbatch._core import arrays, symbolic
from ntkbatch._engine.jobs import tiling
from ntkbatch._engine.jobs.derived import without_triangle
from ntkbatch._engine.jobs.job import ROWS, Job, Tile
from ntkbatch._engine.loops import mesh, symbolic_sizes
from ntkbatch._engine.options import WHOLE
from ntkbatch._engine.planning import scheduler, timing
from ntkbatch._engine.planning.plan import Plan
from ntkbatch._engine.planning.programs import ExportedPrograms, Programs, PythonPrograms
from ntkbatch._runtime import memory, processes

logger = logging.getLogger("ntkbatch")
# A cached plan larger than this is checked against free memory before it runs again.
_WORTH_RECHECKING = 2**26


@dataclasses.dataclass(frozen=True)
class Prepared:
    plan: Plan
    tile: Tile
    programs: Programs
    devices: tuple[Any, ...]
    """The devices of this process that take part."""
    seconds: float
    shared: bool
    """Whether other processes take part."""


def for_arrays(job: Job, operands: Sequence[Any], largest: Tile | None = None) -> Prepared:
    """The plan for running `job` now, on concrete operands."""
    devices = mesh_for_arrays(job, operands)
    if devices is not None and job.options.to_disk:  # Each process writes chunks of its own.
        devices = mesh.mesh_of(devices.local_devices)
    places = tuple(map(_place_of, operands))
    key = "arrays", devices, places, largest
    prepared = job.memo.get(key)
    if prepared is None or not _still_fits(prepared):
        prepared = job.memo[key] = _prepare(job, job.home, devices, operands, largest)
    return _logged(job, prepared, bool(job.transforms))


def for_program(job: Job, device: Any, devices: Mesh | None) -> Prepared:
    """The plan for `job` as a part of a larger compiled program."""
    return _logged(job, _prepare(job, device, devices, None, None), True)


def for_export(job: Job, devices: Mesh | None) -> Prepared:
    """The plan for `job` in an exported program. A result of symbolic size is outside the limit."""
    job = dataclasses.replace(job, traits=job.traits.made_portable("Exports"))
    fixed, longest = symbolic_sizes.stand_in(job)
    largest = longest if symbolic.any_in(job.sizes) else None
    return _logged(job, _prepare(fixed, job.home, devices, None, largest, exported=True), True)


def result_shardings(job: Job, operands: Sequence[Any]) -> list[Any]:
    """Where the outputs of `job` belong. Raises if they alone are over the limit."""
    grid = mesh_for_arrays(job, operands)
    spread = None if grid is None or job.is_empty else mesh.Spread.of(job, grid)
    devices = (job.home,) if grid is None else tuple(grid.local_devices)
    where = _situation(job, devices, spread, None, None)
    if where.result_bytes > where.limit:
        raise scheduler.too_large(job, where, where.result_bytes)
    return list(map(Programs(job, job.home, spread).sharding, job.outputs))


def tiles_to_trace(job: Job) -> list[Tile]:
    """A few tiles, from a little above the likely choice down to one pair."""
    if symbolic_sizes.is_whole(job):
        return [job.sizes]
    job, largest = symbolic_sizes.stand_in(job)
    tiles = tiling.ladder(job, largest)
    if job.options.strategy == WHOLE:
        asked = mesh.requested_mesh(job.options, job.home)
        return sorted({*tiles, job.sizes}, key=math.prod) if asked else [job.sizes]
    model = Programs(job, job.home).model()
    clock = timing.Clock(job, timing.Machine.of(job.home), 1, (1, 1), False, lambda: model)
    limit, _ = memory.limit(job.options.memory_limit, (job.home,))
    likely = [t for t in tiles[: clock.fastest(tiles) + 1] if model(t).scratch <= 4 * limit]
    chosen: list[Tile] = []
    for tile in reversed(likely):
        if not chosen or math.prod(tile) * (3 if len(chosen) < 3 else 12) <= math.prod(chosen[-1]):
            chosen.append(tile)
    return sorted({tiles[0], *chosen}, key=math.prod)


def _prepare(
    job: Job,
    device: Any,
    grid: Mesh | None,
    operands: Sequence[Any] | None,
    largest: Tile | None,
    exported: bool = False,
) -> Prepared:
    splits = grid is not None and grid.size > 1 and not job.is_empty
    spread = mesh.Spread.of(job, grid) if grid is not None and splits else None
    devices = (device,) if grid is None else tuple(grid.local_devices)
    if job.untraceable:
        assert operands is not None
        programs: Programs = PythonPrograms(job, devices[0], operands)
    else:
        programs = (ExportedPrograms if exported else Programs)(job, devices[0], spread)
    where = _situation(job, devices, spread, operands, largest)
    if exported:  # Only a stand-in for symbolic sizes has a `largest` tile.
        counted = 0 if largest else where.result_bytes
        where = dataclasses.replace(where, exported=True, result_bytes=counted)
    if grid is not None and grid.is_multi_process:  # Every process must build the same program.
        where = dataclasses.replace(
            where,
            limit=processes.least(where.limit),
            machine=timing.Machine(*map(processes.least, where.machine)),
        )
    try:
        plan, tile, seconds = scheduler.schedule(job, where, programs)
    except memory.MemoryBudgetError:
        mirrors = any(port.mirror for port in (*job.inputs, *job.outputs))
        if not (spread and mirrors and spread.shards[ROWS] > 1):
            raise
        # Exchanging mirror images takes room for more shards, and computing them does not.
        return _prepare(without_triangle(job), device, grid, operands, largest, exported)
    programs.keep_only(tile)
    if isinstance(programs, PythonPrograms):
        programs.operands = ()
    return Prepared(
        plan, tile, programs, devices, seconds, grid is not None and grid.is_multi_process
    )


def _situation(
    job: Job,
    devices: tuple[Any, ...],
    spread: mesh.Spread | None,
    operands: Sequence[Any] | None,
    largest: Tile | None,
) -> scheduler.Situation:
    def on_device(port: Any) -> int:
        return spread.bytes_per_device(port) if spread else port.nbytes

    staged, shared = {}, 0
    for port, operand in zip(job.inputs, operands or (), strict=False):
        if not any(port.once) and (spread or _place_of(operand) != "device"):
            staged[id(operand), port.axes if spread else None] = on_device(port)
            shared += port.nbytes * all(axis is None for axis in port.axes)
    return scheduler.Situation(
        *memory.limit(job.options.memory_limit, devices),
        machine=timing.Machine.of(devices[0], len(devices)),
        devices=spread.mesh.size if spread else 1,
        shards=spread.shards if spread else (1,) * len(job.sizes),
        result_bytes=sum(map(on_device, job.outputs)),
        staged_bytes=sum(staged.values()),
        shared_bytes=shared,
        stored=any(map(arrays.is_stored, operands or ())),
        traced=operands is None,
        largest=largest,
    )


def mesh_for_arrays(job: Job, operands: Sequence[Any]) -> Mesh | None:
    """By default every local device, unless the data are committed to a device or a mesh."""
    asked = mesh.requested_mesh(job.options, job.home)
    if asked is not None and not (job.untraceable and not asked.is_multi_process):
        return asked
    if job.options.device_count != -1 or job.pinned or job.untraceable:
        return None
    for operand in operands:
        sharding = getattr(operand, "sharding", None)
        if isinstance(sharding, NamedSharding) and sharding.num_devices > 1:
            return mesh.mesh_of(np.ravel(sharding.mesh.devices))  # type: ignore[arg-type]
    devices = jax.local_devices(backend=job.home.platform)
    splits = not job.obstacle or len(job.sizes) > 2
    return mesh.mesh_of(devices) if len(devices) > 1 and splits else None


def _place_of(operand: Any) -> str:
    if isinstance(operand, float | jax.Array):
        return "device"
    return "disk" if arrays.is_stored(operand) else "host"


def _still_fits(prepared: Prepared) -> bool:
    peak = prepared.plan.peak_bytes
    return peak < _WORTH_RECHECKING or prepared.shared or peak <= memory.free_on(prepared.devices)


def _logged(job: Job, prepared: Prepared, transformed: bool) -> Prepared:
    level = logging.INFO if transformed else logging.DEBUG
    under = f" under {', '.join(job.transforms)}" if job.transforms else ""
    logger.log(level, "Batched call%s. %s", under, prepared.plan, extra={"plan": prepared.plan})
    return prepared
