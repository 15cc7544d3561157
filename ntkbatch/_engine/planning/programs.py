"""The compiled programs that run a job, and the memory that each takes."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.sharding import Sharding
from jax.stages import Compiled, Wrapped

from ntkbatch._core import compat
from ntkbatch._core.types import Device
from ntkbatch._engine.jobs import meshless, tiling, transfer
from ntkbatch._engine.jobs.job import BlockSpec, Job, Tile
from ntkbatch._engine.jobs.transfer import Operand
from ntkbatch._engine.loops.loop import Loop
from ntkbatch._engine.loops.mesh import ShardedLoop
from ntkbatch._engine.options import BATCH_ONLY, HOST_LOOPS
from ntkbatch._engine.planning import estimate
from ntkbatch._engine.planning.estimate import Cost
from ntkbatch._engine.planning.library_scratch import library_scratch
from ntkbatch._runtime import memory
from ntkbatch._runtime.memory import is_exhaustion
from ntkbatch._runtime.progress import Report

_ORIGIN = np.zeros(2, np.int32)
_SAMPLED_PAIRS = (1, 16, 256)


class _ClosesOverMesh(ValueError):
    pass


class Programs:
    """Compiles a job for one device or one mesh. This is the scheduler's `Profiler`."""

    def __init__(self, job: Job, device: Device, sharded: ShardedLoop | None = None) -> None:
        self.job, self.device, self.sharded = job, device, sharded
        self._estimates: dict[Tile, Cost] = {}
        self._compiled: dict[tuple[Tile, Device | Report | None], Compiled] = {}

    def sharding(self, spec: BlockSpec) -> Sharding:
        return self.sharded.sharding(spec) if self.sharded else compat.on_device(self.device)

    @functools.cached_property
    def input_shardings(self) -> list[Sharding]:
        return list(map(self.sharding, self.job.inputs))

    @functools.cached_property
    def output_shardings(self) -> list[Sharding]:
        return list(map(self.sharding, self.job.outputs))

    def estimate(self, tile: Tile) -> Cost:
        if tile not in self._estimates:
            self._estimates[tile] = self._cost(tile)
        return self._estimates[tile]

    def _cost(self, tile: Tile) -> Cost:
        return estimate.cost_of(estimate.jaxpr_of(self.job, tile))

    def model(self) -> Callable[[Tile], Cost]:
        tiles = tiling.ladder(self.job, self.job.sizes)
        chosen = {tiles[-1]}
        if math.prod(tiles[-1][:2]) > _SAMPLED_PAIRS[1]:  # Or there is little to choose from.
            chosen = {
                next((tile for tile in tiles if math.prod(tile) >= pairs), tiles[-1])
                for pairs in _SAMPLED_PAIRS
            }
        return estimate.fit({tile: self.estimate(tile) for tile in sorted(chosen)})

    def measure(self, tile: Tile, strategy: str) -> int | None:
        job, on_host = self.job, strategy in HOST_LOOPS
        # A host loop holds a tile's inputs, and its results until the next tile's are there.
        blocks = [spec for spec in job.inputs if any(axis is not None for axis in spec.axes)]
        moved = on_host * sum(p.block_bytes(tile) for p in (*blocks, *job.outputs, *job.outputs))
        try:
            program = None if strategy == BATCH_ONLY else self._program(tile, on_host)
        except jax.errors.JaxRuntimeError as error:
            if is_exhaustion(error):  # A TPU's compiler places buffers; a GPU's runs trials.
                return None
            raise
        analysis = None if program is None else program.memory_analysis()
        if program is None or analysis is None:
            return int(self.estimate(tile).scratch) + moved
        unseen = library_scratch(program.as_text() or "") if self.device.platform == "cpu" else 0
        return analysis.temp_size_in_bytes + unseen + moved

    def _program(self, tile: Tile, on_host: bool) -> Compiled | None:
        per_device = compat.is_per_device()
        try:
            with compat.outside_transforms():
                return self.one_tile(tile, self.device) if on_host else self.rolled(tile)
        except _ClosesOverMesh:  # It may yet run, as a part of the caller's program on that mesh.
            return None
        except Exception:
            if per_device:  # The function names an axis of the enclosing `shard_map`.
                return None
            raise

    def _compile(self, function: Wrapped, tile: Tile, *args: object) -> Compiled:
        try:
            return function.lower(*args).compile()
        except (TypeError, ValueError, NotImplementedError) as error:
            if not meshless.has_mesh(estimate.jaxpr_of(self.job, tile)):
                raise
            raise _ClosesOverMesh(
                "The kernel function closes over an array that lies on an explicit mesh, and "
                "could not be moved to the devices of a tile. "
                "Pass the array as an argument: `batched(x1, x2, array)`."
            ) from error

    def one_tile(self, tile: Tile, device: Device) -> Compiled:
        """`job.compute` compiled for one tile."""
        if (tile, device) not in self._compiled:
            sharding = compat.on_device(device)
            specs = [spec.spec(tile, sharding) for spec in self.job.inputs]
            function = jax.jit(functools.partial(self.job.compute), out_shardings=sharding)
            self._compiled[tile, device] = self._compile(function, tile, _ORIGIN, *specs)
        return self._compiled[tile, device]

    def loop(self, tile: Tile) -> Callable[..., list[jax.Array]]:
        """The whole job as a function of its operands and a `report`, to be traced."""
        if self.sharded is None:
            return Loop.alone(self.job, tile).run
        return functools.partial(self.sharded.run, tile)

    def is_resumable(self, tile: Tile) -> bool:
        """Whether `rolled` is `Loop.advance`, which runs any range of tiles, or the whole job."""
        return self.sharded is None and tile != self.job.sizes and not self.job.sums

    def rolled(self, tile: Tile, report: Report | None = None) -> Compiled:
        if (tile, report) in self._compiled:
            return self._compiled[tile, report]
        job, loop = self.job, Loop.alone(self.job, tile)
        args: list[object] = [spec.spec(None, self.sharding(spec)) for spec in job.inputs]
        shardings = self.output_shardings
        if self.is_resumable(tile):
            totals = [spec.spec(None, self.sharding(spec)) for spec in job.outputs]
            _ = self.zeros  # Compiled now, so that running compiles nothing.
            args = [totals, np.int32(0), np.int32(0), *args]
            function = jax.jit(
                lambda *args: loop.advance(*args), out_shardings=shardings, donate_argnums=0
            )
        else:
            run = loop.run
            if self.sharded is not None:
                run = functools.partial(self.sharded.with_private_axes().run, tile)
            function = jax.jit(functools.partial(run, report=report), out_shardings=shardings)
        self._compiled[tile, report] = self._compile(function, tile, *args)
        return self._compiled[tile, report]

    @functools.cached_property
    def zeros(self) -> Compiled:
        """Makes the outputs that a resumable loop starts from."""
        specs = self.job.outputs
        shardings = self.output_shardings
        zeros = jax.jit(lambda: [spec.zeros() for spec in specs], out_shardings=shardings)
        return zeros.lower().compile()

    def keep_only(self, tile: Tile) -> None:
        self._compiled = {key: value for key, value in self._compiled.items() if key[0] == tile}


class ExportedPrograms(Programs):
    """Measures the loop as `jax.export` lowers it, which is on the portable path."""

    def _program(self, tile: Tile, on_host: bool) -> Compiled | None:
        job, sharded, run = self.job, self.sharded, self.loop(tile)
        specs = [
            spec.spec(None, sharded.sharding(spec) if sharded else None) for spec in job.inputs
        ]
        # If this fails, so will the export itself, unless its caller allowed what this does not.
        with contextlib.suppress(Exception), compat.outside_transforms():
            platforms = compat.export_platforms([self.device.platform])
            exported = jax.export.export(jax.jit(run), platforms=platforms)(*specs)
            return jax.jit(exported.call).lower(*specs).compile()
        return None


class PythonPrograms(Programs):
    """For a function that cannot be traced: costs are found by running it on real examples."""

    def __init__(self, job: Job, device: Device, operands: Sequence[Operand], limit: int) -> None:
        """Runs ever larger tiles, until one has a few hundred pairs or might pass `limit`."""
        super().__init__(job, device)
        samples: dict[Tile, Cost] = {}
        for tile in [] if job.is_empty else tiling.ladder(job, job.sizes):
            if samples:
                last = next(reversed(samples))
                expected = samples[last].scratch * math.prod(tile) / math.prod(last)
                if math.prod(last) >= _SAMPLED_PAIRS[-1] or expected > limit:
                    break
            samples[tile] = self._run(tile, operands)
        self._samples = samples
        self._estimates.update(samples)

    def model(self) -> Callable[[Tile], Cost]:
        return estimate.fit(self._samples)

    def _cost(self, tile: Tile) -> Cost:
        return self.model()(tile)

    def measure(self, tile: Tile, strategy: str) -> int:
        moved = sum(spec.block_bytes(tile) for spec in (*self.job.inputs, *self.job.outputs))
        return int(self.estimate(tile).scratch) + moved

    def _run(self, tile: Tile, operands: Sequence[Operand]) -> Cost:
        spans = [slice(0, side) for side in tile]
        blocks = [
            transfer.read(operand, spec, spec.window(spans))
            for spec, operand in zip(self.job.inputs, operands, strict=True)
        ]
        peak = memory.numpy_peak(lambda: self.job.compute(_ORIGIN, *blocks))
        return Cost(peak, peak, 0, 200, 0)
