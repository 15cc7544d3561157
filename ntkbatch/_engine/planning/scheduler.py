"""Chooses a strategy and a tile: memory first, expected time second.

It only decides. Costs come from the `Profiler` that it is handed, and it runs nothing.
"""

import bisect
import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

from ntkbatch._engine.jobs import tiling
from ntkbatch._engine.jobs.job import COLUMNS, ROWS, Job, Tile
from ntkbatch._engine.options import (
    BATCH_ONLY,
    HOST_LOOPS,
    JIT_BEFORE_BATCH,
    JIT_OF_BATCH,
    WHOLE,
)
from ntkbatch._engine.planning import timing
from ntkbatch._engine.planning.estimate import Cost
from ntkbatch._engine.planning.plan import Plan
from ntkbatch._runtime.memory import MemoryBudgetError, format_bytes

# The rest is for what no measurement sees: the allocator's rounding, a library's packing buffers.
_USABLE_SHARE = 0.8
# The C library keeps freed blocks of up to 32 MiB for the thread that freed them.
_RETAINED_COPIES = 4
_MOST_RETAINED = _RETAINED_COPIES * 2**25
_SMALL_SCRATCH, _AMPLE = 2**25, 32
_MOST_TILES = 2**31 - 1


class Profiler(Protocol):
    def estimate(self, tile: Tile) -> Cost:
        """Cheap and rough."""

    def model(self) -> Callable[[Tile], Cost]:
        """`estimate` for any tile, fitted to a few small ones."""

    def measure(self, tile: Tile, strategy: str) -> int:
        """The bytes of scratch that the real program takes."""


@dataclasses.dataclass(frozen=True)
class Resources:
    """Where a job is about to run. Bytes are per device."""

    limit: int
    limit_origin: str
    machine: timing.Machine
    devices: int
    shards: Tile
    """Into how many pieces a compiled loop would split each dimension."""
    result_bytes: int
    staged_bytes: int = 0
    """Copies of inputs that a compiled loop would need on the device."""
    shared_bytes: int = 0
    """The part of those that a host loop needs too."""
    stored: bool = False
    traced: bool = False
    largest: Tile | None = None
    exported: bool = False
    """Estimates may then be of a native call, which the program will not hold."""


class Decision(NamedTuple):
    plan: Plan
    tile: Tile
    seconds: float


def schedule(job: Job, resources: Resources, profiler: Profiler) -> Decision:
    if job.is_empty:
        nothing = (0,) * len(job.sizes)
        return Decision(
            _plan(job, resources, WHOLE, nothing, 0, 0, 0, "A set is empty."), nothing, 0
        )
    _require_tileable(job)
    strategy, why = _strategy(job, resources)
    try:
        return _fit(job, resources, profiler, strategy, why)
    except MemoryBudgetError as error:
        streams = _can_stream(job, resources) and job.options.strategy == "auto"
        frees = _resident_bytes(job, resources, JIT_BEFORE_BATCH) < _resident_bytes(
            job, resources, WHOLE
        )
        if strategy in HOST_LOOPS or not streams or not (frees or resources.devices > 1):
            raise
        why = (
            f"One compiled program would need {format_bytes(error.needed_bytes)} on the device, "
            "so a host loop streams the tiles."
        )
    return _fit(job, resources, profiler, JIT_BEFORE_BATCH, why)


def _require_tileable(job: Job) -> None:
    bound = job.options.batch_size
    if job.obstacle and (job.options.to_disk or 0 < bound < max(job.sizes[:2])):
        asked = "`out=`" if job.options.to_disk else f"batch_size={bound}"
        raise ValueError(
            f"{asked} asks for tiles, but the kernel function cannot be computed in tiles, "
            f"because {job.obstacle}. Mend that, or leave out {asked} to compute it whole."
        )


def _can_stream(job: Job, resources: Resources) -> bool:
    return not resources.traced and not job.sums


def _strategy(job: Job, resources: Resources) -> tuple[str, str]:
    """A host loop, `WHOLE` if forced, or else `JIT_OF_BATCH`, which one tile turns into `WHOLE`."""
    asked = job.options.strategy
    if job.untraceable:
        if asked not in ("auto", BATCH_ONLY):
            raise ValueError(
                f"strategy={asked!r} compiles the kernel function, which cannot be traced "
                f'({job.untraceable}). Use "auto" or "{BATCH_ONLY}".'
            )
        return BATCH_ONLY, f"The function runs uncompiled ({job.untraceable})."
    if asked in HOST_LOOPS and not _can_stream(job, resources):
        return JIT_OF_BATCH, f"{asked!r} was asked for, but no host loop can run in this transform."
    if asked == WHOLE and 0 < job.options.batch_size < max(job.sizes[:2]):
        return WHOLE, f"{asked!r} was asked for, so `batch_size` does not apply."
    if asked != "auto":
        return asked, f"{asked!r} was asked for."
    if job.options.to_disk:
        return JIT_BEFORE_BATCH, "Tiles go to disk as they finish."
    if resources.stored and _can_stream(job, resources):
        return JIT_BEFORE_BATCH, "An input is on disk, and is read a tile at a time."
    return JIT_OF_BATCH, ""


def _resident_bytes(job: Job, resources: Resources, strategy: str) -> int:
    """What is on the device whatever the tile."""
    live = job.live_bytes // resources.devices
    if strategy not in HOST_LOOPS:
        return live + resources.staged_bytes + resources.result_bytes
    stays = job.options.store_on_device and not job.options.to_disk
    return live + resources.shared_bytes + stays * resources.result_bytes


def _fit(job: Job, resources: Resources, profiler: Profiler, strategy: str, why: str) -> Decision:
    on_host = strategy in HOST_LOOPS
    shards = (1,) * len(job.sizes) if on_host else resources.shards
    largest = resources.largest or tiling.local_sizes(job, shards)
    resident = _resident_bytes(job, resources, strategy)
    if resident > resources.limit:
        raise too_large(job, resources, resident)
    tiles = [largest] if strategy == WHOLE else tiling.ladder(job, largest)
    tiles = [t for t in tiles if tiling.tile_count(job, t, shards) <= _MOST_TILES] or tiles[-1:]
    times = timing.TimeModel(
        job, resources.machine, resources.devices, shards, on_host, profiler.model
    )
    fastest = times.fastest(tiles)
    # Each derivative doubles the jobs in a program, and XLA may give each a scratch of its own.
    jobs = 2 ** sum(name in ("primal", "jvp") for name in job.transforms)
    usable = _usable_bytes((resources.limit - resident) // jobs, resources, strategy)
    # Under `jit` a measurement is a second compile, not worth making far below the limit.
    index, scratch = fastest, int(profiler.estimate(tiles[fastest]).scratch)
    ample = scratch <= _SMALL_SCRATCH and _AMPLE * (scratch + resources.result_bytes) <= usable
    if not (guessed := resources.traced and ample and not resources.exported):
        index, scratch = _search(tiles[: fastest + 1], usable, profiler, strategy, times.seconds)
    tile = tiles[index]
    if resident + scratch > resources.limit:
        raise _no_tile_fits(job, resources, strategy, tile, resident, scratch)
    count = tiling.tile_count(job, tile, shards)
    if job.options.strategy != JIT_OF_BATCH and not on_host and tile == largest:
        strategy = WHOLE if count <= resources.devices else strategy
    if strategy == WHOLE:
        verdict = "It all fits at once"
    elif index < fastest:
        verdict = f"The limit sets the tile ({_name(tiles[fastest])} would be faster)"
    else:
        verdict = "Larger tiles would be no faster" if tile != tiles[-1] else "No tile is larger"
    rounded = float(f"{times.seconds(tile):.1g}")
    reason = (
        f"{why} {verdict}: {_name(tile)} takes {'about ' * guessed}{format_bytes(scratch)} of "
        f"scratch, of the {format_bytes(resources.limit - resident)} that {resources.limit_origin} "
        f"leaves. Expected time: about {rounded:g} s. {job.traits.reason}"
    )
    if job.obstacle:
        reason += f" It cannot be cut into tiles, because {job.obstacle}."
    plan = _plan(job, resources, strategy, tile, count, resident, scratch, reason.strip())
    return Decision(plan, tile, times.seconds(tile))


def _plan(
    job: Job,
    resources: Resources,
    strategy: str,
    tile: Tile,
    count: int,
    resident: int,
    scratch: int,
    reason: str,
) -> Plan:
    return Plan(
        strategy=strategy,
        tile=(tile[ROWS], tile[COLUMNS]),
        peak_bytes=resident + scratch,
        backend=job.traits.backend,
        reason=reason,
        memory_limit=resources.limit,
        scratch_bytes=scratch,
        result_bytes=job.result_bytes,
        tile_count=count,
        device_count=resources.devices,
        triangle=job.triangle and (tile[:2] != job.sizes[:2] or job.traits.blocked),
        mapped=tuple(zip(tile[:1:-1], job.sizes[:1:-1], strict=True)),
    )


def _usable_bytes(room: int, resources: Resources, strategy: str) -> float:
    """The scratch to aim for. Outside `jit` a loop allocates it again and again, on any thread."""
    if resources.traced or not resources.machine.cores or strategy == WHOLE:
        return _USABLE_SHARE * room
    return max(room / (1 + _RETAINED_COPIES), _USABLE_SHARE * room - _MOST_RETAINED)


def _search(
    tiles: list[Tile],
    usable: float,
    profiler: Profiler,
    strategy: str,
    seconds: Callable[[Tile], float],
) -> tuple[int, int]:
    """The last tile measured to fit, or else the first tile, with its scratch.

    A measurement costs a compile, so estimates pick the tile, and each measurement corrects them.
    The compile of the tile that wins is the one that runs.
    """
    ratio = 1.0
    fitting, too_large = None, len(tiles)

    def exceeds(index: int) -> bool:
        return ratio * profiler.estimate(tiles[index]).scratch > usable

    for attempt in range(len(tiles) + 1):
        first, index = 0 if fitting is None else fitting[0] + 1, too_large - 1
        if first <= index and exceeds(index):
            index = bisect.bisect_left(range(index), True, first, key=exceeds) - 1
        if fitting is not None and (
            index < first or seconds(tiles[fitting[0]]) - seconds(tiles[index]) < timing.COMPILE
        ):
            break
        index = max(index, 0)
        scratch = profiler.measure(tiles[index], strategy)
        ratio = scratch / max(profiler.estimate(tiles[index]).scratch, 1)
        if scratch <= usable:
            fitting = index, scratch
        elif index == 0:
            return 0, scratch
        else:
            too_large = index
            ratio *= 2**attempt  # If estimates keep failing, descend faster.
    assert fitting is not None
    return fitting


def _name(tile: Tile) -> str:
    values = math.prod(tile[2:])
    return f"{tile[ROWS]} x {tile[COLUMNS]}" + (f" for {values} values" if values > 1 else "")


def advice_for_result(job: Job) -> str:
    if job.outputs and max(len(spec.shape) for spec in job.outputs) > len(job.sizes) + 1:
        return (
            "The result has axes beyond the two of examples: end the network with Flatten or "
            "GlobalAvgPool, so that each pair of examples gives one number."
        )
    if job.transforms:
        return (
            "Raise `memory_limit`, map over fewer values at once, or keep only a score for each "
            "with `sweep(..., reduce=...)`."
        )
    return (
        "Raise `memory_limit`, or send the result to the host with `store_on_device=False`, or "
        "to disk with `out=`."
    )


def too_large(job: Job, resources: Resources, resident: int) -> MemoryBudgetError:
    rest = resident - resources.result_bytes
    beside = f", and inputs or cotangents {format_bytes(rest)}" if rest > resident / 20 else ""
    return MemoryBudgetError(
        f"The result would take {format_bytes(resources.result_bytes)} on a device{beside}, but "
        f"{resources.limit_origin} allows {format_bytes(resources.limit)}. "
        f"{advice_for_result(job)}",
        resident,
        resources.limit,
    )


def _no_tile_fits(
    job: Job, resources: Resources, strategy: str, tile: Tile, resident: int, scratch: int
) -> MemoryBudgetError:
    needed = resident + scratch
    advice = f"Raise `memory_limit` to at least {format_bytes(1.01 * needed)}"
    if job.obstacle:
        what, advice = "The whole call", f"{advice}. It cannot be tiled, because {job.obstacle}."
    elif strategy == WHOLE:
        what, advice = "The whole call", f'{advice}, or use strategy="auto".'
    else:
        what = "One pair of examples" if tile[:2] == (1, 1) else f"A tile of {_name(tile)}"
        advice += ", or use smaller examples."
    return MemoryBudgetError(
        f"{what} needs {format_bytes(needed)} ({format_bytes(scratch)} of scratch and "
        f"{format_bytes(resident)} for the result and inputs), but {resources.limit_origin} allows "
        f"{format_bytes(resources.limit)}. {advice}",
        needed,
        resources.limit,
    )
