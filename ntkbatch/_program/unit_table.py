"""How the size of a kernel moves through a program, as a table that a short loop evaluates.

A kernel's size is three levels: log2 of the largest example's variance, of the smallest's, and of
the largest NTK. Where they cannot be known, the large ones are estimated low and the small one
high, so that a change of unit never takes a kernel further from 1 than it was.

`units.py` evaluates the table in JAX, and the native backend in C++.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ntkbatch._core.types import Shape
from ntkbatch._program import ops, structure
from ntkbatch._program.ops import Program

# The coefficients are one vector that starts with 0 and 1, so that each is its own place.
CONSTANTS = ZERO, ONE = 0, 1
# The rows of levels that are given, with one more for each further input. Each step adds one.
BLANK, ORDINARY, INPUT = range(3)
LEVEL = 2**16
"""Constant levels are integers, in parts of this size."""
_PEAK_EXCESS = 10 * LEVEL
"""An input's levels are those of its largest entries, and may be about this far above its variance.

That is harmless, except that every power multiplies it. So the first power takes it off.
"""


class Step(NamedTuple):
    """Adds up, as variances, a gain times `source`, `addend`, and a bias. Rows and places."""

    source: int
    addend: int = BLANK
    power: int = 1
    """The source's levels are first multiplied by this."""
    slope1: int = ONE
    slope2: int = ZERO
    inner: int = ONE
    """The gain is (slope1^2 + slope2^2) inner^2, times 2^`shift`."""
    shift: int = 0
    saturates: int = 0
    """If not 0, inner^2 times the variance counts as 1 at most. With -1 it is 1 / inner^2."""
    loss: int = 0
    """What is added to the two large levels, to keep them low: after padding, or a power."""
    bias: int = ZERO
    ntk_gain: int = ZERO
    ntk_bias: int = ZERO
    unit_in: int = ORDINARY
    unit_power: int = 1
    """The source is held in this multiple of the unit that suits the row `unit_in`."""
    unit_out: int = ORDINARY


class Change(NamedTuple):
    """A coefficient is multiplied by 2 to these multiples of its step's units, and then squared."""

    step: int = 0
    of_input: int = 0
    of_output: int = 0
    of_boost: int = 0
    """Where a saturating function is linear, its inner scale can grow and its outer one shrink."""
    squared: bool = False


class Value(NamedTuple):
    """A kernel: the row of its levels, and its unit as in `Step`."""

    row: int
    unit: int
    unit_power: int = 1


PLAIN = Value(ORDINARY, ORDINARY)
"""A kernel of true values, of whose size nothing is known."""


class Table:
    """Written by taking programs through it whose leaves are their places among the coefficients.

    Every branch of a sum, and every tail of a readout, must end in `Weights`.
    """

    def __init__(self, inputs: int, ntk: bool) -> None:
        self.inputs = [Value(row, row) for row in range(INPUT, INPUT + inputs)]
        self.steps: list[Step] = []
        self.changes: dict[int, Change] = {}
        self._first_step, self._ntk = INPUT + inputs, ntk
        self._from_peaks = {k.row for k in self.inputs}

    def arrays(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """A row for each `Step`, and one for the `Change` of each of `count` coefficients."""
        changes = [self.changes.get(place, Change()) for place in range(count)]
        return np.array(self.steps, np.int32), np.array(changes, np.int32)

    def chain(
        self, program: Program, k: Value, spatial: Shape, turn: tuple[int, ...] = ()
    ) -> Value:
        """`turn` counts the passes of the loops around `program`."""
        for op in program:
            k = self._apply(op, k, spatial, turn)
            spatial = structure.spatial_after((op,), spatial)
        return k

    def total(self, parts: Sequence[Value]) -> Value:
        return functools.reduce(lambda a, b: self._add(Step(a.row, addend=b.row), a), parts)

    def redirect(self, k: Value, unit: int) -> None:
        """Makes the `Weights` that gave `k` give it in another row's unit."""
        index = k.row - self._first_step
        self.steps[index] = self.steps[index]._replace(unit_out=unit)

    def _apply(self, op: ops.Op, k: Value, spatial: Shape, turn: tuple[int, ...]) -> Value:
        def at(*leaves: object) -> list[int]:
            return [int(np.asarray(leaf)[turn]) for leaf in leaves]

        match op:
            case ops.Weights():
                w, b, gain, bias = at(op.w_var, op.b_var, op.ntk_gain, op.ntk_bias)
                factor, term = Change(0, 1, -1, 0, True), Change(0, 0, -1, 0, True)
                step = Step(k.row, slope1=w, loss=_padding_loss(op.window, spatial), bias=b)
                step = step._replace(ntk_gain=gain, ntk_bias=bias) if self._ntk else step
                return self._add(step, k, {w: factor, gain: factor, b: term, bias: term})
            case ops.ABRelu():
                a, b = at(op.a, op.b)
                return k._replace(row=self._add(Step(k.row, slope1=a, slope2=b, shift=-1), k).row)
            case ops.Erf():
                a, b, c = at(op.a, op.b, op.c)
                changes = {a: Change(0, 0, -1, -1), b: Change(0, 1, 0, 1), c: Change(0, 0, -1)}
                return self._add(Step(k.row, slope1=a, inner=b, saturates=1, bias=c), k, changes)
            case ops.Normalize():
                floor, gain = at(op.floor, op.gain)
                changes = {gain: Change(0, 0, -1, -1), floor: Change(0, -1, 0, -1)}
                return self._add(Step(k.row, slope1=gain, inner=floor, saturates=-1), k, changes)
            case ops.Pointwise() if op.rule._power:
                power = op.rule._power
                excess = _PEAK_EXCESS * (power > 1 and k.row in self._from_peaks)
                row = self._add(Step(k.row, power=power, loss=-power * excess), k).row
                return Value(row, k.unit, k.unit_power * power)
            case ops.Pointwise():  # It is given true values, unless any scale is the same to it.
                (gain,) = at(op.gain)
                return self._add(Step(ORDINARY), k, {gain: Change(0, 2 * (op.rule._power is None))})
            case ops.Sum():
                parts = [self.chain(branch, k, spatial, turn) for branch in op.branches]
                total = self.total(parts)
                for part in parts:
                    self.redirect(part, total.unit)
                return total
            case ops.Readout():
                self.redirect(self.chain(op.tail, k, spatial, turn), ORDINARY)
                return k
            case ops.Loop():
                for index in range(op.count):
                    k = self.chain(op.body, k, spatial, (*turn, index))
                return k
            case ops.AvgPool() | ops.GlobalAvgPool() | ops.Flatten() | ops.Mask() | ops.Dropout():
                return k
        raise NotImplementedError(f"{type(op).__name__} has no rule for its units.")

    def _add(self, step: Step, k: Value, changes: dict[int, Change] | None = None) -> Value:
        """A step on `k`, whose output is in the unit that suits it."""
        row = self._first_step + len(self.steps)
        if step.power == 1 and self._from_peaks & {step.source, step.addend}:
            self._from_peaks.add(row)
        for place, change in (changes or {}).items():
            self.changes[place] = change._replace(step=len(self.steps))
        self.steps.append(step._replace(unit_in=k.unit, unit_power=k.unit_power, unit_out=row))
        return Value(row, row)


def _padding_loss(window: ops.Window | None, spatial: Shape) -> int:
    """The level of the least share of the variance that zero padding keeps, layer after layer."""
    if window is None or not window.pads_with_zeros:
        return 0
    share = 1.0
    for i, length in enumerate(spatial):
        before, after = window.margins(i, length)
        # A lopsided window moves the variance off the edge; a centred one only spreads it.
        offsets = range(-before, after + 1, window.taps(i).step) if before == after else [0]
        kept = sum(max(length - abs(offset), 0) for offset in offsets)
        share *= max(kept, 1) / length / window.shape[i]  # A dilated one may miss the input.
    return math.floor(LEVEL * math.log2(share))
