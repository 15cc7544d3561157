"""Rewrites a program for inputs with hidden positions.

A window hides an output if it has a hidden anchor, so the mask at any step is a slice of the
input's. Hidden entries need to be zero only where a step mixes positions, and a `Mask` goes before
each such step. Its factors are found once for each example, and travel as a channel of the input.
"""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ntkbatch._core.types import Shape
from ntkbatch._program import ops
from ntkbatch._program.ops import Program

View = tuple[range, ...]
"""Along each axis, the positions of the input whose mask a step's positions have."""


class Plane(NamedTuple):
    """A factor for each position of a step: 0 if it is hidden, and else (all / visible)^`power`."""

    views: frozenset[View]
    """One for each branch that has been added. A position is visible if it is so in any."""
    has_positions: bool = True
    """If not, there is one factor, which is 0 if all positions are hidden."""
    power: float = 0

    def visible(self, shown: Array) -> Array:
        """From the input's visible positions, (n, *spatial), those of the step, (n, P)."""
        parts = []
        for view in self.views:
            part = shown[(slice(None), *(slice(r.start, r.stop, r.step) for r in view))]
            part = part.reshape(shown.shape[0], math.prod(map(len, view)))
            parts.append(part if self.has_positions else part.any(1, keepdims=True))
        return functools.reduce(jnp.logical_or, parts)

    def factors(self, shown: Array, dtype: np.dtype) -> Array:
        factors = self.visible(shown).astype(dtype)
        if not self.power:
            return factors
        count = jnp.maximum(factors.sum(1, keepdims=True), 1)
        return factors * (factors.shape[1] / count) ** self.power

    def after(self, window: ops.Window) -> "Plane":
        views = (
            tuple(axis[window.anchors(i, len(axis))] for i, axis in enumerate(view))
            for view in self.views
        )
        return self._replace(views=frozenset(views))


class Masks(NamedTuple):
    """What a masked program needs beside its inputs."""

    planes: tuple[Plane, ...]
    """The channels that its `Mask`s read."""
    outputs: tuple[Plane, ...]
    """For each result, the examples that count. It leaves those of the others to be zeroed."""

    def attached(self, x: Array, shown: Array) -> Array:
        """The input of the program, from the examples and their visible positions."""
        channels = [x]
        for plane in self.planes:
            factors = plane.factors(shown, x.dtype)
            spare = math.prod(x.shape[1:-1]) - factors.shape[1]
            factors = lax.pad(factors, np.zeros((), x.dtype), [(0, 0, 0), (0, spare, 0)])
            channels.append(factors.reshape(*x.shape[:-1], 1))
        return jnp.concatenate(channels, -1)

    def hidden_examples(self, shown: Array) -> Array:
        """(results, n)."""
        hidden = {plane: ~plane.visible(shown)[:, 0] for plane in dict.fromkeys(self.outputs)}
        return jnp.stack([hidden[plane] for plane in self.outputs])


def with_masks(program: Program, spatial: Shape) -> tuple[Program, Masks]:
    """`program`, which has no loops, for inputs whose hidden entries are zeros."""
    writer = _Writer()
    start = Plane(frozenset([tuple(map(range, spatial))]), bool(spatial))
    program, end, _ = writer.chain(program, start, zeroed=True)
    return program, Masks(tuple(writer.planes), (*writer.outputs, end))


class _Writer:
    def __init__(self) -> None:
        self.planes: dict[Plane, int] = {}
        self.outputs: list[Plane] = []

    def mask(self, plane: Plane, power: float = 0) -> ops.Mask:
        return ops.Mask(self.planes.setdefault(plane._replace(power=power), len(self.planes)))

    def chain(self, program: Program, plane: Plane, zeroed: bool) -> tuple[Program, Plane, bool]:
        """`zeroed` says whether the hidden entries are zeros, before and after."""
        written: list[ops.Op] = []
        for op in program:
            if isinstance(op, ops.Readout):
                tail, end, _ = self.chain(op.tail, plane, zeroed)
                written.append(ops.Readout(tail))
                self.outputs.append(end)
                continue
            if isinstance(op, ops.Sum):
                op, plane = self._sum(op, plane, zeroed)
                written.append(op)
            elif plane.has_positions:
                steps, plane = self._step(op, plane, zeroed)
                written += steps
            else:
                written.append(op)
            zeroed &= isinstance(op, ops.Dropout)
        return tuple(written), plane, zeroed

    def _step(self, op: ops.Op, plane: Plane, zeroed: bool) -> tuple[Program, Plane]:
        mixes, after = False, plane
        match op:
            case ops.GlobalAvgPool() if op.skips_hidden:
                return (self.mask(plane, 1), op), plane._replace(has_positions=False)
            case ops.Normalize() if op.over_positions:  # Its mean is then over the visible ones.
                return (self.mask(plane, 0.5), op, self.mask(plane, -0.5)), plane
            case ops.Flatten() | ops.GlobalAvgPool():
                mixes, after = True, plane._replace(has_positions=False)
            case ops.Affine() | ops.AvgPool() if op.window is not None:
                mixes, after = math.prod(op.window.shape) > 1, plane.after(op.window)
        return ((self.mask(plane), op) if mixes and not zeroed else (op,)), after

    def _sum(self, op: ops.Sum, plane: Plane, zeroed: bool) -> tuple[ops.Sum, Plane]:
        ends = [self.chain(branch, plane, zeroed) for branch in op.branches]
        total = ends[0][1]._replace(views=frozenset().union(*(end.views for _, end, _ in ends)))
        branches = (
            branch if end == total or zeroed else (*branch, self.mask(end))
            for branch, end, zeroed in ends
        )
        return ops.Sum(tuple(branches)), total
