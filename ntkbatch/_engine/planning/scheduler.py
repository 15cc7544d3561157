"""Chooses a strategy and a tile: memory first, expected time second.

It only decides. Costs come from the `Profiler` that it is handed, and it runs nothing.
"""

import bisect
import contextlib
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
from ntkbatch._engine.planning import refusals, timing
from ntkbatch._engine.planning.estimate import Cost
from ntkbatch._engine.planning.plan import Plan
from ntkbatch._engine.planning.resources import Resources
from ntkbatch._runtime.memory import MemoryBudgetError, format_bytes

# The rest is for what no measurement sees: the allocator's rounding, a library's packing buffers.
USABLE_SHARE = 0.8
# The least gain in speed for which another program is compiled. It can be forgone twice, for the
# tile and for the strategy, so more memory is never expected to take over 1.2 ** 2 times as long.
_WORTHWHILE = 1.2
# How far an estimate may be too high, once it is corrected by the measurement of another tile.
_DOUBT = 1.25
_SAME_SCRATCH = 1.05
_SMALL_SCRATCH, _AMPLE = 2**25, 32
_MOST_TILES = 2**31 - 1


class Profiler(Protocol):
    def estimate(self, tile: Tile) -> Cost:
        """Cheap and rough."""

    def model(self) -> Callable[[Tile], Cost]:
        """`estimate` for any tile, fitted to a few small ones."""

    def measure(self, tile: Tile, strategy: str) -> int | None:
        """The real program's scratch in bytes, or None if it is too large to compile."""


class Decision(NamedTuple):
    plan: Plan
    tile: Tile
    seconds: float
    slowdown: float = 1.0
    """How many times as long it takes as it would with no limit."""


def schedule(job: Job, resources: Resources, profiler: Profiler) -> Decision:
    if job.is_empty:
        nothing = (0,) * len(job.sizes)
        return Decision(
            _plan(job, resources, WHOLE, nothing, 0, 0, 0, "A set is empty."), nothing, 0
        )
    _require_tileable(job)
    strategy, why = _strategy(job, resources)
    if strategy in HOST_LOOPS or not _may_stream_instead(job, resources):
        return _fit(job, resources, profiler, strategy, why)
    try:
        compiled = _fit(job, resources, profiler, strategy, why)
    except MemoryBudgetError as error:
        why = (
            f"One compiled program would need {format_bytes(error.needed_bytes)} on the device, "
            "so a host loop streams the tiles."
        )
        return _fit(job, resources, profiler, JIT_BEFORE_BATCH, why)
    if compiled.slowdown <= _WORTHWHILE:
        return compiled
    tiles, times = _candidates(job, resources, profiler, JIT_BEFORE_BATCH)
    if compiled.seconds <= _WORTHWHILE * times.seconds(tiles[-1]):
        return compiled
    why = (
        f"One compiled program would have room only for tiles of {tiling.name(compiled.tile)}, "
        "so a host loop streams larger ones."
    )
    with contextlib.suppress(MemoryBudgetError):
        streamed = _fit(job, resources, profiler, JIT_BEFORE_BATCH, why)
        if streamed.seconds < compiled.seconds:
            return streamed
    return compiled


def _may_stream_instead(job: Job, resources: Resources) -> bool:
    """Whether a host loop is allowed, and could leave more room for tiles than a compiled one."""
    host, compiled = (_resident_bytes(job, resources, way) for way in (JIT_BEFORE_BATCH, WHOLE))
    frees = host < compiled or resources.devices > 1
    return frees and job.options.strategy == "auto" and _can_stream(job, resources)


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


def _candidates(
    job: Job, resources: Resources, profiler: Profiler, strategy: str
) -> tuple[list[Tile], timing.TimeModel]:
    """Tiles up to the best, memory aside, each larger and faster than the one before."""
    on_host = strategy in HOST_LOOPS
    shards = (1,) * len(job.sizes) if on_host else resources.shards
    largest = resources.largest or tiling.local_sizes(job, shards)
    tiles = [largest] if strategy == WHOLE else tiling.ladder(job, largest)
    tiles = [t for t in tiles if tiling.tile_count(job, t, shards) <= _MOST_TILES] or tiles[-1:]
    times = timing.TimeModel(
        job, resources.machine, resources.devices, shards, on_host, profiler.model
    )
    *smaller, best = tiles[: times.fastest(tiles) + 1]
    faster: list[Tile] = []
    for tile in smaller:
        if not faster or times.seconds(tile) < times.seconds(faster[-1]):
            faster.append(tile)
    return [*faster, best], times


def _fit(job: Job, resources: Resources, profiler: Profiler, strategy: str, why: str) -> Decision:
    resident = _resident_bytes(job, resources, strategy)
    if resident > resources.limit:
        raise refusals.result_too_large(job, resources, resident)
    tiles, times = _candidates(job, resources, profiler, strategy)
    # Each derivative doubles the jobs in a program, and XLA may give each a scratch of its own.
    passes = 2 ** sum(name in ("primal", "jvp") for name in job.transforms)
    room = (resources.limit - resident) // passes
    usable = _usable_bytes(job, resources, strategy, room)
    # Under `jit` a measurement is a second compile, not worth making far below the limit.
    tile, scratch = tiles[-1], int(profiler.estimate(tiles[-1]).scratch)
    ample = scratch <= _SMALL_SCRATCH and _AMPLE * (scratch + resources.result_bytes) <= usable
    if not (guessed := resources.traced and ample and not resources.exported):
        tile, measured = _search(tiles, usable, profiler, strategy, times.seconds)
        if measured is None or resident + measured > resources.limit:
            raise refusals.no_tile_fits(job, resources, strategy, tile, resident, measured)
        if usable < measured and _SAME_SCRATCH * measured <= USABLE_SHARE * room:
            # Not even the least tile leaves the slack. If its scratch is nearly all fixed, as for
            # one vector of large images, larger tiles take no more risk.
            least, second = (profiler.estimate(t).scratch for t in (tiles * 2)[:2])
            if len(tiles) > 1 and second - least <= (_SAME_SCRATCH - 1) * measured:
                usable = _SAME_SCRATCH * measured
                tile, measured = _search(tiles, usable, profiler, strategy, times.seconds)
        assert measured is not None
        scratch = measured
    count = tiling.tile_count(job, tile, times.shards)
    if job.options.strategy != JIT_OF_BATCH and not times.on_host and count <= resources.devices:
        strategy = WHOLE if tile == tiling.local_sizes(job, times.shards) else strategy
    seconds = times.seconds(tile)
    slowdown = seconds / times.seconds(tiles[-1]) if seconds else 1.0  # An empty set takes none.
    if strategy == WHOLE:
        verdict = "It all fits at once"
    elif slowdown > _WORTHWHILE:
        verdict = f"The limit sets the tile ({tiling.name(tiles[-1])} would be faster)"
    elif tile != tiles[-1]:
        verdict = "Larger tiles would be little faster"
    elif max(tile[:2]) == job.options.batch_size:
        verdict = "`batch_size` sets the tile"
    else:
        verdict = "Larger tiles would be no faster"
    reason = (
        f"{why} {verdict}: {tiling.name(tile)} takes {'about ' * guessed}{format_bytes(scratch)} "
        f"of scratch, of the {format_bytes(room)} that {resources.limit_origin} leaves"
        f"{f' for each of {passes} passes' * (passes > 1)}. "
        f"Expected time: about {float(f'{seconds:.1g}'):g} s. {job.traits.reason}"
    )
    if seconds >= timing.DAY:
        reason += f" {job.traits.shortcut}"
    if job.obstacle:
        reason += f" It cannot be cut into tiles, because {job.obstacle}."
    plan = _plan(job, resources, strategy, tile, count, resident, scratch, reason.strip())
    return Decision(plan, tile, seconds, slowdown)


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


def _usable_bytes(job: Job, resources: Resources, strategy: str, room: int) -> float:
    """The scratch to aim for. A CPU may allocate it anew just before it frees the last copy."""
    runs_once = resources.traced or resources.devices > 1 or job.sums or strategy == WHOLE
    if not resources.machine.cores or (runs_once and strategy not in HOST_LOOPS):
        return USABLE_SHARE * room
    return USABLE_SHARE * room / 2


def _search(
    tiles: list[Tile],
    usable: float,
    profiler: Profiler,
    strategy: str,
    seconds: Callable[[Tile], float],
) -> tuple[Tile, int | None]:
    """A tile nearly as fast as the last that fits, or else the first tile, with its scratch.

    A measurement costs a compile, so estimates pick the tile, and each measurement corrects them.
    The compile of the tile that wins is the one that runs.
    """
    measured: dict[int, int | None] = {}
    fits, too_large, ratio, offset = -1, len(tiles), 1.0, math.inf

    def last_within(budget: float) -> int:
        """What a measurement has beyond its estimate may grow with the tile, or be fixed."""

        def exceeds(index: int) -> bool:
            estimate = profiler.estimate(tiles[index]).scratch
            return min(ratio * estimate, estimate + offset) > budget

        if not exceeds(too_large - 1):
            return too_large - 1
        return bisect.bisect_left(range(too_large - 1), True, fits + 1, key=exceeds) - 1

    while fits + 1 < too_large:
        if fits >= 0:
            hope = last_within(_DOUBT * usable)
            if seconds(tiles[fits]) <= _WORTHWHILE * seconds(tiles[hope]):
                break
        index = max(last_within(usable), fits + 1)
        scratch = measured[index] = profiler.measure(tiles[index], strategy)
        estimate = max(profiler.estimate(tiles[index]).scratch, 1)
        if scratch is not None and scratch <= usable:
            fits, ratio, offset = index, scratch / estimate, max(scratch - estimate, 0)
        else:
            too_large = index
            if fits < 0:  # If estimates keep failing, descend faster.
                ratio = (scratch or 2 * usable) / estimate * 2 ** (len(measured) - 1)
    return tiles[max(fits, 0)], measured[max(fits, 0)]
