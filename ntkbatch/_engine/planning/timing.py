"""How long a job should take with a given tile. Good for ranking tiles, and little more."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from ntkbatch._core.division import ceil_div
from ntkbatch._core.types import Device
from ntkbatch._engine.jobs import tiling
from ntkbatch._engine.jobs.job import COLUMNS, ROWS, Job, Tile
from ntkbatch._engine.planning.estimate import Cost
from ntkbatch._runtime.devices import core_count

DAY = 86_400
_COMPILE_PER_EQUATION = 2e-3
_HOST_STEP, _DISK_STEP = 2e-4, 3e-3
# A longer tile would hold up the progress bar, Ctrl-C and the saving of work.
_LONGEST_TILE, _ALWAYS_ALLOWED_PAIRS = 2.0, 32 * 32
_LARGEST_CHUNK = 2**24
# Of tiles this close to the fastest, the smallest wins: memory is not spent on nothing.
_AS_FAST = 1.03


class Machine(NamedTuple):
    """Rough rates of one device, per second."""

    elements: float
    flops: float
    bandwidth: float
    launches: float
    cache_bytes: float
    """Scratch beyond this gains nothing; on a CPU every operation then waits for main memory."""
    cores: float

    @classmethod
    def of(cls, device: Device, sharing: int = 1) -> "Machine":
        if device.platform != "cpu":
            return cls(3e12, 5e13, 2.5e11, 5e5, 2**30, 0)
        cores = core_count() / sharing
        return cls(4e9 * cores, 1e11 * cores, 4e9, 2e6, 2**23, cores)


@dataclasses.dataclass(frozen=True)
class TimeModel:
    job: Job
    machine: Machine
    devices: int
    shards: Tile
    on_host: bool
    fit_model: Callable[[], Callable[[Tile], Cost]]

    @functools.cached_property
    def _model(self) -> Callable[[Tile], Cost]:
        return self.fit_model()

    @property
    def _blocked(self) -> bool:
        traits = self.job.traits
        return bool(self.machine.cores and traits.blocked and traits.pair_seconds)

    def fastest(self, tiles: list[Tile]) -> int:
        """The index of the best of `tiles`, memory aside."""
        if len(tiles) == 1:
            return 0
        times = [self.seconds(tile) if self._is_allowed(tile) else math.inf for tile in tiles]
        if self.job.options.batch_size and times[-1] <= min(times) + 1e-3:
            return len(tiles) - 1
        if tiles[-1] == self.job.sizes and times[-1] <= min(times) * _AS_FAST + 1e-3:
            return len(tiles) - 1
        return next(i for i, time in enumerate(times) if time <= min(times) * _AS_FAST)

    def _is_allowed(self, tile: Tile) -> bool:
        if self.job.options.to_disk and self._output_bytes(tile) > _LARGEST_CHUNK:
            return math.prod(tile) == 1
        if math.prod(tile) <= _ALWAYS_ALLOWED_PAIRS:
            return True
        # A block that leaves the cache before it is added into the result is written twice.
        copied = tile != self.job.sizes and not self.job.sums
        if copied and self._output_bytes(tile) > self.machine.cache_bytes / 2:
            return False
        return self._tile_seconds(tile) <= _LONGEST_TILE

    def seconds(self, tile: Tile) -> float:
        """The whole job, with what the tile adds to compile time."""
        job = self.job
        step = self._tile_seconds(tile)
        if tile != job.sizes or self.on_host:  # Blocks are copied in, and added into the result.
            moved = sum(
                spec.block_bytes(tile) for spec in job.inputs if spec.axes[:2] != (None,) * 2
            )
            moved += self._output_bytes(tile) * (2 if job.triangle else 1)
            cached = 4 if moved <= self.machine.cache_bytes / 2 and not self.on_host else 1
            step += moved / (cached * self.machine.bandwidth) + 20 / self.machine.launches
        if self.on_host:
            step += _DISK_STEP if job.options.to_disk else _HOST_STEP
        steps = ceil_div(tiling.tile_count(job, tile, self.shards), self.devices)
        if self._blocked:
            return steps * step
        # A function that loops over examples in Python has a program that grows with the tile.
        growth = self._model(tile).equations - self._model((1,) * len(tile)).equations
        return steps * step + _COMPILE_PER_EQUATION * growth * (growth > self._slack)

    @functools.cached_property
    def _slack(self) -> float:
        return self._model((1, 1)).equations

    def _tile_seconds(self, tile: Tile) -> float:
        job, machine = self.job, self.machine
        rows, columns, values = tile[ROWS], tile[COLUMNS], math.prod(tile[2:])
        if self._blocked:
            lanes = job.traits.lanes
            pairs = min(rows, columns) * ceil_div(max(rows, columns), lanes) * lanes
            if job.triangle and tile[:2] == job.sizes[:2]:
                pairs = (pairs + rows) // 2
            work = values * (pairs + rows + columns) * (job.traits.pair_seconds or 0)
            return work / machine.cores + 100 / machine.launches
        cost = self._model(tile)
        spill = min(1 + 0.5 * math.log2(max(cost.scratch / machine.cache_bytes, 1)), 3)
        return (
            spill * cost.elements / machine.elements
            + cost.flops / machine.flops * (1 + 32 / min(rows, columns))
            + cost.launches / machine.launches
        )

    def _output_bytes(self, tile: Tile) -> int:
        return sum(spec.block_bytes(tile) for spec in self.job.outputs)
