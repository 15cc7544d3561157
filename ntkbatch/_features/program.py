"""The program of a network that features can serve, or an error that names the layer in the way."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from ntkbatch import stax
from ntkbatch._core.types import Shape
from ntkbatch._network import inputs
from ntkbatch._network.kernel_fn import KernelFn
from ntkbatch._network.options import KernelOptions
from ntkbatch._network.state import KernelState
from ntkbatch._program import ops, units

_ACTIVATIONS = ops.ABRelu, ops.Erf, ops.Pointwise
_LINEAR = ops.Affine, ops.AvgPool, ops.GlobalAvgPool, ops.Flatten


class Lowered(NamedTuple):
    program: ops.Program
    batch_axis: int
    channel_axis: int
    """Its place once the batch axis is first."""


def lower(kernel_fn: KernelFn, shape: Shape, get: str) -> Lowered:
    """For examples of this shape, which includes their batch axis."""
    layer = kernel_fn.layer
    options = KernelOptions.checked(layer, get, {}).outline()
    source = state = inputs.describe(jax.ShapeDtypeStruct(shape, np.float32), None, options)  # type: ignore[arg-type]
    assert isinstance(source, KernelState)
    for step, place in layer._chain(""):
        if step._requirements().foreign:
            raise _refusal(f"{step._at(place)} holds a kernel rule of your own, with no features")
        state = step._kernel(state, place)
        for k in jax.tree.leaves(state):
            if isinstance(k.program, str):
                clause = k.program.replace("is fused", "has features")
                raise _refusal(re.sub("(has (no )?)(a )?fused form", r"\1features", clause))
    if not isinstance(state, KernelState) or state.spatial:
        raise ValueError(
            "Features need a network with one output that has no spatial axes. End it with "
            "Flatten or GlobalAvgPool, and join its branches with FanInSum."
        )
    assert not isinstance(state.program, str)
    for op in walk(state.program):
        if not isinstance(op, (*_ACTIVATIONS, *_LINEAR, ops.Normalize)):
            raise _refusal(f"{source.context.origins.get(op, type(op).__name__)} has no features")
    batch, channel = source.batch_axis or 0, source.channel_axis
    return Lowered(units.squared(state.program), batch, channel + (channel < batch))


def _refusal(clause: str) -> NotImplementedError:
    return NotImplementedError(
        f"{clause}. A feature map serves Dense, Conv, pools, Flatten, residual sums, LayerNorm and "
        "the activations. Leave that layer out, or use the exact kernel."
    )


def walk(program: ops.Program) -> Iterator[ops.Op]:
    """The operations in the order in which they run, with sums opened."""
    for op in program:
        if isinstance(op, ops.Sum):
            for branch in op.branches:
                yield from walk(branch)
        else:
            yield op


def is_activation(op: ops.Op) -> bool:
    return isinstance(op, _ACTIVATIONS)


def formula(op: ops.Op) -> ops.Op:
    """An activation as `ABRelu` or `Pointwise`."""
    return ops.Pointwise(stax.Erf(op.a, op.b, op.c)) if isinstance(op, ops.Erf) else op  # type: ignore[arg-type]


def pools(program: ops.Program) -> bool:
    return any(isinstance(op, ops.AvgPool | ops.GlobalAvgPool) for op in walk(program))


def split_readout(program: ops.Program, get: str) -> tuple[ops.Program, np.ndarray, ops.Program]:
    """The operations before the last linear ones, two weights, and a program for the rest.

    The kernel that is asked for is the NNGP that the rest makes of `weights` . (K, T). So from
    there on one set of features does for both.
    """
    of_nngp, of_ntk = (0.0, 1.0) if get == "ntk" else (1.0, 0.0)
    rest = list[ops.Op]()
    while program and isinstance(op := program[-1], _LINEAR):
        if isinstance(op, ops.Affine):
            w, b, gain, bias = (float(c) for c in (op.w_var, op.b_var, op.ntk_gain, op.ntk_bias))  # type: ignore[arg-type]
            op = ops.Affine(1.0, of_nngp * b + of_ntk * bias, 0.0, 0.0, op.window)
            of_nngp, of_ntk = of_nngp * w + of_ntk * gain, of_ntk * w
        program, rest = program[:-1], [op, *rest]
    return program, np.array([of_nngp, of_ntk]), tuple(rest)
