"""Reads a program as stages of steps on numbered buffers, which is what the C++ interprets."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax

from ntkbatch._backends.native import library
from ntkbatch._core.types import Shape
from ntkbatch._program import ops
from ntkbatch._program.unit_table import CONSTANTS

POOL, MEAN_OF_ALL, MEAN_OF_DIAGONAL = range(3)
UNSCALED, NORM_EACH, NORM_ALL, MASK, DROPOUT = range(5)
_IDENTITY = (1, 0, 0, 0)
_MOST_BUFFERS = 64
_MOST_PARAMETERS = 8


class UnsupportedError(Exception):
    """The native kernels have no form for this program. The message says why."""


class Slide(NamedTuple):
    """A sliding window along one axis, as `src/call.h` describes it."""

    inputs: int
    outputs: int
    size: int = 1
    stride: int = 1
    before: int = 0
    wraps: bool = False
    dilation: int = 1

    @property
    def pads(self) -> bool:
        last = (self.outputs - 1) * self.stride + (self.size - 1) * self.dilation
        return self.before > 0 or last >= self.inputs


def slides(window: ops.Window | None, sizes: Shape) -> tuple[Slide, ...]:
    """A window along both axes. One-dimensional data are images of one row."""
    result = [Slide(n, n) for n in sizes]
    if window is None:
        return tuple(result)
    for axis in range(-len(window.shape), 0):
        n, size, stride = sizes[axis], window.shape[axis], window.strides[axis]
        before, after = window.margins(axis, n)
        wraps = window.padding == "CIRCULAR" and before + after > 0
        dilation = window.taps(axis).step
        result[axis] = Slide(n, window.places(axis, n), size, stride, before, wraps, dilation)
    return tuple(result)


class Value(NamedTuple):
    """An image in a buffer, and the product of the strides since its stage began."""

    buffer: int
    sizes: Shape
    strides: Shape = (1, 1)


@dataclasses.dataclass
class Step:
    """target = activation(gain affine(window(source))), source + addend, or a scaling of source."""

    source: Value
    target: int
    slides: tuple[Slide, ...]
    affine: tuple[int, ...] = _IDENTITY
    activation: library.Activation = library.LINEAR
    gain: int = 1
    parameters: tuple[int, ...] = (0,) * _MOST_PARAMETERS
    addend: int = -1
    scaling: int = UNSCALED
    mask: int = 0
    """Which of the input's masks has its factors."""

    @property
    def columns(self) -> int:
        """How many values it keeps for each position of each example."""
        return 2 if self.scaling else self.activation.columns


@dataclasses.dataclass
class Stage:
    """Steps that keep offsets apart, then a sink that mixes them.

    A readout ends a stage too. After the stages of its tail, another goes on from the same buffers.
    """

    sizes: Shape
    steps: list[Step]
    result: Value
    aligned: list[bool]
    """For each axis, whether the branches of every sum have the same stride."""
    output: int
    """The result of the program that it leads to."""
    joined: list[int]
    """The places of the stages that go on from each other's buffers, among them its own."""
    tail: int = 0
    """No other stage reads its steps from this one on."""
    sink: int = MEAN_OF_DIAGONAL
    pool: tuple[Slide, ...] = ()
    normalize_edges: bool = False


class Unrolled(NamedTuple):
    """An operation, the counts of the loops around it, and which of all their turns this is."""

    op: ops.Op
    counts: Shape
    turn: int


class Reader:
    """Walks a program whose leaves are their own indices."""

    def __init__(self, program: ops.Program, spatial: Shape) -> None:
        if len(spatial) > 2:
            raise UnsupportedError(
                f"The native kernels take up to two spatial axes, and the input has {len(spatial)}."
            )
        self.stages: list[Stage] = []
        self.buffers = 1
        self.outputs = 0
        self.leaves: dict[int, tuple[int, Shape]] = {}
        """For each leaf in the order of their places: its first place, and its shape."""
        self._places = len(CONSTANTS)
        self._busy: set[int] = set()
        self._spatial = bool(spatial)
        self._to_output(_unrolled(program), self._begin((1, 1, *spatial)[-2:]), kept=-1)

    def _to_output(self, operations: Iterator[Unrolled], value: Value, kept: int) -> None:
        self._end(self._chain(operations, value, kept, top=True), MEAN_OF_DIAGONAL, None)
        if self._spatial:
            raise UnsupportedError("The native kernels need Flatten or GlobalAvgPool at the end.")
        self.outputs += 1

    def _readout(self, tail: Iterator[Unrolled], value: Value) -> None:
        stage, busy, spatial = self.stages[-1], set(self._busy), self._spatial
        stage.tail = len(stage.steps)
        self._to_output(tail, value, kept=value.buffer)
        self._busy, self._spatial = busy, spatial
        stage.joined.append(len(self.stages))
        self.stages.append(Stage(stage.sizes, [], value, stage.aligned, self.outputs, stage.joined))

    def _locate(self, coefficients: object, counts: Shape, turn: int) -> tuple[int, ...]:
        """The places of a tree's leaves in a set of coefficients."""
        leaves = jax.tree.leaves(coefficients)
        for leaf in leaves:
            if leaf not in self.leaves:
                self.leaves[leaf] = (self._places, counts)
                self._places += math.prod(counts)
        return tuple(self.leaves[leaf][0] + turn for leaf in leaves)

    def _begin(self, sizes: Shape) -> Value:
        self._busy = {0}
        value, joined = Value(0, sizes), [len(self.stages)]
        self.stages.append(Stage(sizes, [], value, [True, True], self.outputs, joined))
        return value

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

    def _chain(self, operations: Iterator[Unrolled], value: Value, kept: int, top: bool) -> Value:
        """The buffer `kept` is not overwritten: other branches read it, or what follows a tail."""
        open_step = None  # an affine step that the next activation can join
        for op, counts, turn in operations:
            previous, open_step = open_step, None
            if isinstance(op, ops.Affine):
                value = self._step(value, op.window, kept)
                open_step = self.stages[-1].steps[-1]
                open_step.affine = self._locate(op, counts, turn)
            elif isinstance(op, ops.ABRelu | ops.Erf | ops.Pointwise):
                if previous is None:
                    value = self._step(value, None, kept)
                self._activate(op, counts, turn)
            elif isinstance(op, ops.Normalize | ops.Mask | ops.Dropout):
                value = self._step(value, None, kept)
                self._scale(op, counts, turn)
            elif isinstance(op, ops.Sum):
                branches = [_unrolled(branch, counts, turn) for branch in op.branches]
                value = self._sum(branches, value, kept)
            elif isinstance(op, ops.Readout):
                self._readout(_unrolled(op.tail, counts, turn), value)
            elif not isinstance(op, ops.AvgPool | ops.GlobalAvgPool | ops.Flatten):
                raise _no_rule(op)
            elif self._spatial and not top:
                raise UnsupportedError(
                    f"The native kernels cannot run {type(op).__name__} inside a branch of a sum."
                )
            elif self._spatial:
                value = self._sink(op, value)
        return value

    def _activate(self, op: ops.Op, counts: Shape, turn: int) -> None:
        """Ends the last step with an activation."""
        step = self.stages[-1].steps[-1]
        rule: ops.Op | ops.Formula = op
        if isinstance(op, ops.Pointwise):
            (step.gain,), rule = self._locate(op.gain, counts, turn), op.rule
        places = self._locate(rule, counts, turn)
        step.activation = _activation(rule, len(places))
        step.parameters = places + step.parameters[len(places) :]

    def _scale(self, op: ops.Normalize | ops.Mask | ops.Dropout, counts: Shape, turn: int) -> None:
        """Makes the last step, which does nothing yet, a scaling."""
        step, places = self.stages[-1].steps[-1], self._locate(op, counts, turn)
        step.parameters = places + step.parameters[len(places) :]
        if isinstance(op, ops.Normalize):
            step.scaling = NORM_ALL if op.over_positions else NORM_EACH
        elif isinstance(op, ops.Mask):
            step.scaling, step.mask = MASK, op.channel
        else:
            step.scaling = DROPOUT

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
        in_place = {slide[2:] for slide in along} in ({(1, 1, 0, False, 1)}, {(3, 1, 1, False, 1)})
        target = value.buffer if in_place and value.buffer != kept else self._fresh()
        self._busy -= {value.buffer} - {kept, target}
        self.stages[-1].steps.append(Step(value, target, along))
        strides = tuple(a * slide.stride for a, slide in zip(value.strides, along, strict=True))
        return Value(target, tuple(slide.outputs for slide in along), strides)

    def _sum(self, branches: list[Iterator[Unrolled]], value: Value, kept: int) -> Value:
        stage = self.stages[-1]
        total = self._chain(branches[0], value, value.buffer, top=False)
        for branch in branches[1:]:
            part = self._chain(branch, value, value.buffer, top=False)
            for axis in range(2):
                stage.aligned[axis] &= part.strides[axis] == total.strides[axis]
            spent = {total.buffer, part.buffer} - {value.buffer}
            target = min(spent) if spent else self._fresh()
            self._busy -= spent - {target}
            stage.steps.append(Step(total, target, slides(None, total.sizes), addend=part.buffer))
            total = total._replace(buffer=target)
        self._busy -= {value.buffer} - {kept, total.buffer}
        return total


def _unrolled(program: ops.Program, counts: Shape = (), turn: int = 0) -> Iterator[Unrolled]:
    for op in program:
        if isinstance(op, ops.Loop):
            for i in range(op.count):
                yield from _unrolled(op.body, (*counts, op.count), turn * op.count + i)
        else:
            yield Unrolled(op, counts, turn)


def _activation(rule: ops.Op | ops.Formula, parameters: int) -> library.Activation:
    if isinstance(rule, ops.ABRelu):
        return library.RECTIFIER
    # A user's subclass of one of the package's may have another formula.
    if not type(rule).__module__.startswith("ntkbatch."):
        raise _no_rule(rule)
    compiled = ops.Compiled(type(rule).__name__) if isinstance(rule, ops.Op) else rule._compiled
    if isinstance(compiled, str):
        raise UnsupportedError(
            f"The native kernels have no rule for {type(rule).__name__}, which {compiled}."
        )
    listed = library.require().activations.get(compiled.name)
    if listed is None:
        raise _no_rule(rule)
    if parameters > listed.parameters:
        raise UnsupportedError(
            f"The native kernels take a {type(rule).__name__} of up to {listed.parameters} "
            f"coefficients, and this one has {parameters}."
        )
    columns = listed.columns + compiled.columns
    return listed._replace(columns=columns, degree=compiled.degree, data=compiled.data)


def _no_rule(rule: object) -> UnsupportedError:
    return UnsupportedError(f"The native kernels have no rule for {type(rule).__name__}.")
