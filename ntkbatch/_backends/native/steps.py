"""Reads a program as stages of steps on numbered buffers, which is what the C++ interprets."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ntkbatch._program import ops

LINEAR, RELU, ERF = range(3)
POOL, MEAN_OF_ALL, MEAN_OF_DIAGONAL = range(3)
# A set of coefficients starts with these constants, so that each is its own place.
CONSTANTS = (0, 1)
_IDENTITY = (1, 0, 0, 0)
_MOST_BUFFERS = 64

Pair = tuple[int, ...]


class UnsupportedError(Exception):
    """The native kernels have no form for this program. The message says why."""


class Slide(NamedTuple):
    """A sliding window along one axis. Output i reads `size` inputs from i * stride - before."""

    inputs: int
    outputs: int
    size: int = 1
    stride: int = 1
    before: int = 0
    wraps: bool = False

    @property
    def pads(self) -> bool:
        return (self.outputs - 1) * self.stride + self.size > self.inputs


def slides(window: ops.Window | None, sizes: Pair) -> tuple[Slide, ...]:
    """A window along both axes. One-dimensional data are images of one row."""
    result = [Slide(n, n) for n in sizes]
    if window is None:
        return tuple(result)
    for axis in range(-len(window.shape), 0):
        n, size, stride = sizes[axis], window.shape[axis], window.strides[axis]
        before, after = window.margins(axis, n)
        wraps = window.padding == "CIRCULAR" and before + after > 0
        result[axis] = Slide(n, window.places(axis, n), size, stride, before, wraps)
    return tuple(result)


class Value(NamedTuple):
    """An image in a buffer, and the product of the strides since its stage began."""

    buffer: int
    sizes: Pair
    strides: Pair = (1, 1)


@dataclasses.dataclass
class Step:
    """target = activation(affine(window(source))), or source + addend."""

    source: Value
    target: int
    slides: tuple[Slide, ...]
    affine: tuple[int, ...] = _IDENTITY
    activation: int = LINEAR
    shape: tuple[int, ...] = (0, 0, 0)
    addend: int = -1


@dataclasses.dataclass
class Stage:
    """Steps that keep offsets apart, then a sink that mixes them."""

    sizes: Pair
    steps: list[Step]
    result: Value
    aligned: list[bool]
    """For each axis, whether the branches of every sum have the same stride."""
    sink: int = MEAN_OF_DIAGONAL
    pool: tuple[Slide, ...] = ()
    normalize_edges: bool = False


class Reader:
    """Walks a program whose leaves are their own indices."""

    def __init__(self, program: ops.Program, spatial: Pair) -> None:
        if len(spatial) > 2:
            raise UnsupportedError(
                f"The native kernels take up to two spatial axes, and the input has {len(spatial)}."
            )
        self.stages: list[Stage] = []
        self.buffers = 1
        self.leaves: dict[int, tuple[int, Pair]] = {}
        """For each leaf in the order of their places: its first place, and its shape."""
        self._places = len(CONSTANTS)
        self._spatial = bool(spatial)
        self._begin((1, 1, *spatial)[-2:])
        result = self._chain(self._unrolled(program), self.stages[0].result, top=True)
        self._end(result, MEAN_OF_DIAGONAL, None)
        if self._spatial:
            raise UnsupportedError("The native kernels need Flatten or GlobalAvgPool at the end.")

    def _unrolled(
        self, program: ops.Program, counts: Pair = (), turn: int = 0
    ) -> Iterator[tuple[Any, Pair, int]]:
        """Each operation, with the counts of the loops around it and which of their turns it is."""
        for op in program:
            if isinstance(op, ops.Loop):
                for i in range(op.count):
                    yield from self._unrolled(op.body, (*counts, op.count), turn * op.count + i)
            else:
                yield op, counts, turn

    def _locate(self, leaves: tuple[int, ...], counts: Pair, turn: int) -> tuple[int, ...]:
        for leaf in leaves:
            if leaf not in self.leaves:
                self.leaves[leaf] = (self._places, counts)
                self._places += math.prod(counts)
        return tuple(self.leaves[leaf][0] + turn for leaf in leaves)

    def _begin(self, sizes: Pair) -> Value:
        self._busy = {0}
        self.stages.append(Stage(sizes, [], Value(0, sizes), [True, True]))
        return self.stages[-1].result

    def _end(self, result: Value, sink: int, pool: ops.AvgPool | None) -> None:
        stage = self.stages[-1]
        stage.result, stage.sink = result, sink
        stage.pool = slides(pool.window if pool else None, result.sizes)
        stage.normalize_edges = bool(pool and pool.normalize_edges)

    def _fresh(self) -> int:
        buffer = next(i for i in itertools.count() if i not in self._busy)
        if buffer == _MOST_BUFFERS:
            raise UnsupportedError(
                f"The native kernels nest sums {_MOST_BUFFERS // 2} deep at most."
            )
        self._busy.add(buffer)
        self.buffers = max(self.buffers, buffer + 1)
        return buffer

    def _chain(self, operations: Iterator[tuple[Any, Pair, int]], value: Value, top: bool) -> Value:
        """Within a branch, the input's buffer is kept for the other branches."""
        kept = -1 if top else value.buffer
        open_step = None  # an affine step that the next activation can join
        for op, counts, turn in operations:
            previous, open_step = open_step, None
            if isinstance(op, ops.Affine):
                leaves: Any = (op.w_var, op.b_var, op.ntk_gain, op.ntk_bias)
                value = self._step(value, op.window, kept)
                open_step = self.stages[-1].steps[-1]
                open_step.affine = self._locate(leaves, counts, turn)
            elif isinstance(op, ops.ABRelu | ops.Erf):
                if previous is None:
                    value = self._step(value, None, kept)
                step = self.stages[-1].steps[-1]
                leaves = (op.a, op.b, op.c if isinstance(op, ops.Erf) else op.b)
                step.activation = ERF if isinstance(op, ops.Erf) else RELU
                step.shape = self._locate(leaves, counts, turn)
            elif isinstance(op, ops.Sum):
                branches = [self._unrolled(branch, counts, turn) for branch in op.branches]
                value = self._sum(branches, value, kept)
            elif not isinstance(op, ops.AvgPool | ops.GlobalAvgPool | ops.Flatten):
                name = type(op.rule if isinstance(op, ops.Pointwise) else op).__name__
                raise UnsupportedError(f"The native kernels have no rule for {name}.")
            elif self._spatial and not top:
                raise UnsupportedError(
                    f"The native kernels cannot run {type(op).__name__} inside a branch of a sum."
                )
            elif self._spatial:
                value = self._sink(op, value)
        return value

    def _sink(self, op: ops.Op, value: Value) -> Value:
        if isinstance(op, ops.AvgPool):
            self._end(value, POOL, op)
            return self._begin(tuple(slide.outputs for slide in self.stages[-1].pool))
        self._end(value, MEAN_OF_DIAGONAL if isinstance(op, ops.Flatten) else MEAN_OF_ALL, None)
        self._spatial = False
        return self._begin((1, 1))

    def _step(self, value: Value, window: ops.Window | None, kept: int) -> Value:
        along = slides(window, value.sizes)
        # Only the pointwise and the 3x3 SAME kernels can overwrite their input.
        in_place = {slide[2:] for slide in along} in ({(1, 1, 0, False)}, {(3, 1, 1, False)})
        target = value.buffer if in_place and value.buffer != kept else self._fresh()
        self._busy -= {value.buffer} - {kept, target}
        self.stages[-1].steps.append(Step(value, target, along))
        strides = tuple(a * slide.stride for a, slide in zip(value.strides, along, strict=True))
        return Value(target, tuple(slide.outputs for slide in along), strides)

    def _sum(self, branches: list[Any], value: Value, kept: int) -> Value:
        stage = self.stages[-1]
        total = self._chain(branches[0], value, top=False)
        for branch in branches[1:]:
            part = self._chain(branch, value, top=False)
            for axis in range(2):
                stage.aligned[axis] &= part.strides[axis] == total.strides[axis]
            spent = {total.buffer, part.buffer} - {value.buffer}
            target = min(spent) if spent else self._fresh()
            self._busy -= spent - {target}
            stage.steps.append(Step(total, target, slides(None, total.sizes), addend=part.buffer))
            total = total._replace(buffer=target)
        self._busy -= {value.buffer} - {kept, total.buffer}
        return total
