"""A job's tiles as a loop on the host, which reads, computes and hands on one tile at a time."""

import collections
import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from ntkbatch._core.types import AnyArray, Device, Shape
from ntkbatch._engine.jobs import tiling, transfer
from ntkbatch._engine.jobs.job import COLUMNS, ROWS, BlockSpec, Job, Tile
from ntkbatch._engine.jobs.transfer import Operand
from ntkbatch._engine.options import BATCH_ONLY
from ntkbatch._engine.planning.planner import Prepared
from ntkbatch._runtime.memory import MemoryBudgetError, is_exhaustion

Region = tuple[range, ...]
"""A box of entries: one range along each of a job's dimensions."""
_ALIGNMENT = 64


def whole(job: Job) -> Region:
    return tuple(map(range, job.sizes))


def cut(job: Job, region: Region, tile: Tile) -> Iterator[Region]:
    """`region` in pieces no larger than `tile`, without those below a triangle's diagonal."""
    rows, columns, *values = (
        [span[start : start + side] for start in range(0, len(span), side)]
        for span, side in zip(region, tile, strict=True)
    )
    for *rest, row, column in itertools.product(*values, rows, columns):
        if not (job.triangle and column.start < row.start):
            yield (row, column, *rest)


def area(region: Region) -> int:
    return math.prod(map(len, region))


def _within(piece: Region, starts: Sequence[int]) -> list[slice]:
    """Where `piece` lies in a box that begins at `starts`."""
    return [slice(p.start - start, p.stop - start) for p, start in zip(piece, starts, strict=True)]


class Canvas:
    """Host arrays that cover a region of a job's outputs, filled tile by tile."""

    def __init__(self, job: Job, region: Region) -> None:
        self._job, self._region = job, region
        sides = [len(span) for span in region]
        self.arrays = [_aligned_zeros(spec.block_shape(sides), spec.dtype) for spec in job.outputs]
        self.missing = area(region)

    def paint(self, piece: Region, blocks: Sequence[np.ndarray]) -> None:
        job, region = self._job, self._region
        spans = _within(piece, [span.start for span in region])
        image = [spans[COLUMNS], spans[ROWS], *spans[2:]]
        on_diagonal = piece[ROWS] == piece[COLUMNS]
        reflects = job.triangle and region[ROWS] == region[COLUMNS] and not on_diagonal
        for spec, array, block in zip(job.outputs, self.arrays, blocks, strict=True):
            if _speaks_for(job, spec, piece):
                if spec.is_sum:
                    block = block + array[spec.window(spans)]
                if spec.mirror and on_diagonal:
                    block = block / 2 + block.transpose(spec.mirror) / 2
                array[spec.window(spans)] = block
                if spec.mirror and reflects:
                    array[spec.window(image)] = block.transpose(spec.mirror)
        self.missing -= area(piece) * (2 if reflects else 1)


def _speaks_for(job: Job, spec: BlockSpec, piece: Region) -> bool:
    """Of the pieces that share a block which counts once, whether this is the one that counts."""
    leads = [part.start == 0 for part in piece]
    if job.triangle:
        leads[COLUMNS] = piece[ROWS] == piece[COLUMNS]
    dims = zip(leads, spec.axes, spec.once, strict=True)
    return all(lead for lead, axis, once in dims if axis is None and once)


def _aligned_zeros(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """JAX's CPU backend adopts an array so aligned without copying it."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


class _Launch(NamedTuple):
    """A tile that is being computed, for the sake of a piece of it."""

    piece: Region
    starts: Sequence[int] = ()
    results: Sequence[AnyArray] = ()


class Stream:
    """Computes regions in turn on the local devices, shrinking its tile if memory runs out."""

    def __init__(self, job: Job, prepared: Prepared, operands: Sequence[Operand]) -> None:
        self._job, self._prepared, self._tile = job, prepared, prepared.tile
        self._operands = [_sliceable(job, operand) for operand in operands]
        self._devices = itertools.cycle(prepared.devices)
        self._blocks: dict[tuple[int, Device], tuple[transfer.Window, AnyArray]] = {}

    def run(self, regions: Iterable[Region]) -> Iterator[tuple[Region, list[np.ndarray]]]:
        """Yields pieces that together cover `regions`, each with its block of every output."""
        waiting = iter(regions)
        pieces: Iterator[Region] = iter(())
        flight: collections.deque[_Launch] = collections.deque()
        heap = self._prepared.heap()
        depth = len(self._prepared.devices) - 1 + self._prepared.queues
        while True:
            piece = next(pieces, None)
            if piece is None and (region := next(waiting, None)) is not None:
                pieces = cut(self._job, region, self._tile)
                continue
            if piece is None and not flight:
                return
            try:
                if piece is not None:
                    heap.trim()
                    flight.append(_Launch(piece))  # So that it is tried again if it fails to start.
                    flight[-1] = self._launch(piece)
                if piece is not None and len(flight) <= depth:
                    continue
                blocks = self._fetch(flight[0])
            except (MemoryError, jax.errors.JaxRuntimeError) as error:
                self._tile = smaller_tile(self._job, self._tile, error)
                self._blocks.clear()
                waiting = itertools.chain([launch.piece for launch in flight], pieces, waiting)
                pieces = iter(())
                flight.clear()
                continue
            yield flight.popleft().piece, blocks

    def _launch(self, piece: Region) -> _Launch:
        """Starts a full tile that covers `piece`, so that one compiled shape serves."""
        job, tile, device = self._job, self._tile, next(self._devices)
        starts = [
            min(part.start, size - side)
            for part, size, side in zip(piece, job.sizes, tile, strict=True)
        ]
        spans = [slice(start, start + side) for start, side in zip(starts, tile, strict=True)]
        blocks = [
            self._masked(i, spec, spans, piece)
            if any(spec.once)
            else self._block(i, spec, spans, device)
            for i, spec in enumerate(job.inputs)
        ]
        origin = np.array(starts[:2], np.int32)
        if self._prepared.plan.strategy == BATCH_ONLY:
            return _Launch(piece, starts, job.compute(origin, *blocks))
        program = self._prepared.programs.one_tile(tile, device)
        return _Launch(piece, starts, program(origin, *blocks))

    def _block(self, index: int, spec: BlockSpec, spans: list[slice], device: Device) -> AnyArray:
        window = spec.window(spans) if spec.shape else ...
        last_window, block = self._blocks.pop((index, device), (None, None))
        if block is None or window != last_window:
            del block  # Before the next is made.
            block = transfer.read(self._operands[index], spec, window)
            if not self._job.untraceable:
                block = jax.device_put(block, device)
        self._blocks[index, device] = window, block
        return block

    def _masked(self, index: int, spec: BlockSpec, spans: list[slice], piece: Region) -> np.ndarray:
        """A block that counts once: zero wherever the tile reaches beyond its piece."""
        block = np.zeros(spec.block_shape(self._tile), spec.dtype)
        if _speaks_for(self._job, spec, piece):
            inside = spec.window([slice(part.start, part.stop) for part in piece])
            place = spec.window(_within(piece, [span.start for span in spans]))
            block[place] = transfer.read(self._operands[index], spec, inside)
        return block

    def _fetch(self, launch: _Launch) -> list[np.ndarray]:
        spans = _within(launch.piece, launch.starts)
        return [
            np.asarray(block)[spec.window(spans)]
            for spec, block in zip(self._job.outputs, launch.results, strict=True)
        ]


def smaller_tile(job: Job, tile: Tile, error: Exception) -> Tile:
    """The tile to go on with after `error`, which is raised again unless memory ran out."""
    if not is_exhaustion(error):
        raise error
    pairs = math.prod(tile)
    smaller = [t for t in tiling.ladder(job, tile) if 2 * math.prod(t) <= pairs + 1]
    if not smaller or pairs == 1:
        raise MemoryBudgetError(
            "The device ran out of memory even for the smallest tile. Free what else is on "
            "it, or use smaller examples."
        ) from error
    logging.getLogger("ntkbatch").warning(
        "The device ran out of memory; going on with tiles of %s.", smaller[-1]
    )
    return smaller[-1]


def _sliceable(job: Job, operand: Operand) -> Operand:
    """NumPy slices a CPU array in place, and far sooner than JAX dispatches a slice.

    An array that lies on several devices is gathered once, and not for each tile.
    """
    if not isinstance(operand, jax.Array) or not isinstance(operand.dtype, np.dtype):
        return operand
    devices: set[Device] = operand.sharding.device_set
    in_place = next(iter(devices)).platform == "cpu" and operand.ndim and not job.untraceable
    return transfer.to_numpy(operand) if len(devices) > 1 or in_place else operand
