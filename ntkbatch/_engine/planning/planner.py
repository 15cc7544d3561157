"""Gathers what the scheduler needs to know about a job's surroundings, and asks it."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, Sharding

from ntkbatch._core import arrays, symbolic
from ntkbatch._core.types import Device
from ntkbatch._engine.jobs import tiling
from ntkbatch._engine.jobs.derived import without_triangle
from ntkbatch._engine.jobs.job import ROWS, BlockSpec, Job, Tile
from ntkbatch._engine.jobs.transfer import Operand
from ntkbatch._engine.loops import mesh, symbolic_sizes
from ntkbatch._engine.options import WHOLE
from ntkbatch._engine.planning import refusals, scheduler, timing
from ntkbatch._engine.planning.plan import Plan
from ntkbatch._engine.planning.programs import ExportedPrograms, Programs, PythonPrograms
from ntkbatch._engine.planning.resources import Resources
from ntkbatch._runtime import memory, processes

logger = logging.getLogger("ntkbatch")
# Computing every tile takes up to twice the time of a triangle, which is worth a try from here on.
_SLOW_TRIANGLE = 1.5


@dataclasses.dataclass(frozen=True)
class Prepared:
    plan: Plan
    tile: Tile
    programs: Programs
    devices: tuple[Device, ...]
    """The devices of this process that take part."""
    seconds: float
    shared: bool
    """Whether other processes take part."""

    @property
    def is_large(self) -> bool:
        """Whether it is worth some time to see that memory does not run out."""
        return self.plan.peak_bytes >= 2**26

    @property
    def queues(self) -> bool:
        """Whether a host loop has room to start a tile while the one before it is running."""
        spare = self.plan.memory_limit - self.plan.peak_bytes
        return self.devices[0].platform != "cpu" or spare >= 4 * self.plan.scratch_bytes

    def heap(self) -> memory.Heap:
        """For a loop that is about to start. It leaves room for the tiles that are under way."""
        plan = self.plan
        room = plan.memory_limit - plan.peak_bytes + plan.scratch_bytes
        spare = int(scheduler.USABLE_SHARE * room) - (1 + self.queues) * plan.scratch_bytes
        result = 0 if self.programs.job.options.to_disk else plan.result_bytes
        return memory.Heap(self.devices[0], result + spare * len(self.devices))


def for_arrays(job: Job, operands: Sequence[Operand], largest: Tile | None = None) -> Prepared:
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


def for_program(job: Job, device: Device, devices: Mesh | None) -> Prepared:
    """The plan for `job` as a part of a larger compiled program."""
    return _logged(job, _prepare(job, device, devices, None, None), True)


def for_export(job: Job, devices: Mesh | None) -> Prepared:
    """The plan for `job` in an exported program. A result of symbolic size is outside the limit."""
    job = dataclasses.replace(job, traits=job.traits.made_portable("Exports"))
    fixed, longest = symbolic_sizes.stand_in(job)
    largest = longest if symbolic.any_in(job.sizes) else None
    return _logged(job, _prepare(fixed, job.home, devices, None, largest, exported=True), True)


def result_shardings(job: Job, operands: Sequence[Operand]) -> list[Sharding]:
    """Where the outputs of `job` belong. Raises if they alone are over the limit."""
    grid = mesh_for_arrays(job, operands)
    sharded = None if grid is None or job.is_empty else mesh.ShardedLoop.of(job, grid)
    devices = (job.home,) if grid is None else tuple(grid.local_devices)
    resources = _resources(job, devices, sharded, None, None)
    if resources.result_bytes > resources.limit:
        raise refusals.result_too_large(job, resources, resources.result_bytes)
    return Programs(job, job.home, sharded).output_shardings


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
    times = timing.TimeModel(job, timing.Machine.of(job.home), 1, (1, 1), False, lambda: model)
    limit, _ = memory.limit(job.options.memory_limit, (job.home,))
    chosen: list[Tile] = []
    for tile in reversed(tiles[: times.fastest(tiles) + 1]):
        # The same tiles under every limit, so that more memory never leaves fewer to choose from.
        step = 3 if len(chosen) < 3 or job.options.memory_limit else 12
        if not chosen or math.prod(tile) * step <= math.prod(chosen[-1]):
            chosen.append(tile)
    return sorted({tiles[0], *(t for t in chosen if model(t).scratch <= 4 * limit)}, key=math.prod)


def _prepare(
    job: Job,
    device: Device,
    grid: Mesh | None,
    operands: Sequence[Operand] | None,
    largest: Tile | None,
    exported: bool = False,
) -> Prepared:
    splits = grid is not None and grid.size > 1 and not job.is_empty
    sharded = mesh.ShardedLoop.of(job, grid) if grid is not None and splits else None
    devices = (device,) if grid is None else tuple(grid.local_devices)
    resources = _resources(job, devices, sharded, operands, largest)
    if job.untraceable:
        assert operands is not None
        programs: Programs = PythonPrograms(job, devices[0], operands, resources.limit)
    else:
        programs = (ExportedPrograms if exported else Programs)(job, devices[0], sharded)
    if exported:  # Only a stand-in for symbolic sizes has a `largest` tile.
        counted = 0 if largest else resources.result_bytes
        resources = dataclasses.replace(resources, exported=True, result_bytes=counted)
    if grid is not None and grid.is_multi_process:  # Every process must build the same program.
        resources = dataclasses.replace(
            resources,
            limit=processes.least(resources.limit),
            machine=timing.Machine(*map(processes.least, resources.machine)),
        )

    def every_tile() -> Prepared:
        return _prepare(without_triangle(job), device, grid, operands, largest, exported)

    # Exchanging mirror images takes room for more shards, and computing them does not.
    mirrors = any(spec.mirror for spec in (*job.inputs, *job.outputs))
    exchanges = mirrors and sharded is not None and sharded.shards[ROWS] > 1
    try:
        decision = scheduler.schedule(job, resources, programs)
    except memory.MemoryBudgetError:
        if not exchanges:
            raise
        return every_tile()
    if exchanges and decision.slowdown > _SLOW_TRIANGLE:
        with contextlib.suppress(memory.MemoryBudgetError):
            if (plain := every_tile()).seconds < decision.seconds:
                return plain
    programs.keep_only(decision.tile)
    shared = grid is not None and grid.is_multi_process
    return Prepared(decision.plan, decision.tile, programs, devices, decision.seconds, shared)


def _resources(
    job: Job,
    devices: tuple[Device, ...],
    sharded: mesh.ShardedLoop | None,
    operands: Sequence[Operand] | None,
    largest: Tile | None,
) -> Resources:
    def on_device(spec: BlockSpec) -> int:
        return sharded.bytes_per_device(spec) if sharded else spec.nbytes

    staged, shared = {}, 0
    for spec, operand in zip(job.inputs, operands or (), strict=False):
        if not any(spec.once) and (sharded or _place_of(operand) != "device"):
            staged[id(operand), spec.axes if sharded else None] = on_device(spec)
            shared += spec.nbytes * all(axis is None for axis in spec.axes)
    return Resources(
        *memory.limit(job.options.memory_limit, devices),
        machine=timing.Machine.of(devices[0], len(devices)),
        devices=sharded.mesh.size if sharded else 1,
        shards=sharded.shards if sharded else (1,) * len(job.sizes),
        result_bytes=sum(map(on_device, job.outputs)),
        staged_bytes=sum(staged.values()),
        shared_bytes=shared,
        stored=any(map(arrays.is_stored, operands or ())),
        traced=operands is None,
        largest=largest,
    )


def mesh_for_arrays(job: Job, operands: Sequence[Operand]) -> Mesh | None:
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


def _place_of(operand: Operand) -> str:
    if isinstance(operand, float | jax.Array):
        return "device"
    return "disk" if arrays.is_stored(operand) else "host"


def _still_fits(prepared: Prepared) -> bool:
    if not prepared.is_large or prepared.shared:
        return True
    return memory.has_room(prepared.plan.peak_bytes, prepared.devices)


def _logged(job: Job, prepared: Prepared, transformed: bool) -> Prepared:
    level = logging.INFO if transformed else logging.DEBUG
    under = f" under {', '.join(job.transforms)}" if job.transforms else ""
    logger.log(level, "Batched call%s. %s", under, prepared.plan, extra={"plan": prepared.plan})
    return prepared
