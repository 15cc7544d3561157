"""What a program's classes and static fields say: its shapes, its work and its repeats."""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ntkbatch._core.types import AnyArray, Shape
from ntkbatch._program import ops
from ntkbatch._program.ops import Loop, Op, Program


def walk(program: Program, tails: bool = True) -> Iterator[Op]:
    """Every operation, at any depth of nesting. `tails` includes those of readouts."""
    for op in program:
        yield op
        if isinstance(op, ops.Sum):
            for branch in op.branches:
                yield from walk(branch)
        elif isinstance(op, Loop):
            yield from walk(op.body, tails)
        elif isinstance(op, ops.Readout) and tails:
            yield from walk(op.tail)


def readouts(program: Program) -> int:
    """How many results it gives beside its own."""
    return sum(
        op.count * readouts(op.body) if isinstance(op, Loop) else isinstance(op, ops.Readout)
        for op in program
    )


def pools(program: Program, tails: bool = True) -> bool:
    """Whether `program` reads the covariance of two different positions."""
    return any(isinstance(op, ops.AvgPool | ops.GlobalAvgPool) for op in walk(program, tails))


def mask_channels(program: Program) -> int:
    """How many of the input's last channels hold the factors of masks."""
    return max((op.channel + 1 for op in walk(program) if isinstance(op, ops.Mask)), default=0)


def drops(program: Program) -> bool:
    return any(isinstance(op, ops.Dropout) for op in walk(program))


def between_sets(program: Program, equal: ArrayLike) -> Program:
    """`program` for two sets, which its Dropouts are told are `equal` as a whole or not."""

    def told(op: object) -> object:
        if not isinstance(op, ops.Dropout):
            return op
        return op._replace(one_set=jnp.where(equal, op.one_set, 0))

    return jax.tree.map(told, program, is_leaf=lambda op: isinstance(op, ops.Dropout))


def flattens_first(program: Program) -> bool:
    """Whether only linear maps of single positions precede Flatten, which commutes with those."""
    for op in program:
        if not (isinstance(op, ops.Dropout) or (isinstance(op, ops.Affine) and op.window is None)):
            return isinstance(op, ops.Flatten)
    return False


def dilates(program: Program) -> bool:
    """Whether any of its windows skips positions."""
    windows = [op.window for op in walk(program) if isinstance(op, ops.Affine) and op.window]
    return any(w.span(i) > side for w in windows for i, side in enumerate(w.shape))


def tables(program: Program) -> tuple[bytes, ...]:
    """What its compiled activations read. Those follow a user's function, if that changes."""
    forms = (op.rule._compiled for op in walk(program) if isinstance(op, ops.Pointwise))
    return tuple(form.data for form in forms if not isinstance(form, str) and form.data)


def last_pool(program: Program) -> int:
    """The index of the last operation that pools, or -1."""
    return next((i for i in reversed(range(len(program))) if pools(program[i : i + 1])), -1)


def activates_after_pool(program: Program) -> bool:
    """Whether an activation, or a `Normalize`, may read variances that a pool has made."""
    pooled, readers = False, ops.ABRelu | ops.Erf | ops.Pointwise | ops.Normalize
    for op in program:
        activates = any(isinstance(o, readers) for o in walk((op,)))
        pooled = pooled or pools((op,), tails=False)
        if pooled and activates:
            return True
    return any(activates_after_pool(op.tail) for op in walk(program) if isinstance(op, ops.Readout))


def spatial_after(program: Program, spatial: Shape) -> Shape:
    """The spatial shape that `program` makes of `spatial`."""
    for op in program:
        if isinstance(op, ops.Affine | ops.AvgPool) and op.window is not None:
            spatial = tuple(op.window.places(i, length) for i, length in enumerate(spatial))
        elif isinstance(op, ops.Flatten | ops.GlobalAvgPool):
            spatial = ()
        elif isinstance(op, ops.Sum):
            spatial = spatial_after(op.branches[0], spatial)
    return spatial


def entries_visited(program: Program, spatial: Shape, full: bool = False) -> int:
    """For one pair of examples, the kernel's entries summed over the operations that read them."""
    count, last = 0, last_pool(program)
    for index, op in enumerate(program):
        both = full or index <= last
        if isinstance(op, ops.Sum):
            count += sum(entries_visited(branch, spatial, both) for branch in op.branches)
        elif isinstance(op, Loop):
            count += op.count * entries_visited(op.body, spatial, both)
        elif isinstance(op, ops.Readout):
            count += entries_visited(op.tail, spatial)
        else:
            count += math.prod(spatial) ** (2 if both else 1)
        spatial = spatial_after((op,), spatial)
    return count


def fold(program: Program, spatial: Shape, dtype: np.dtype) -> Program:
    """`program` with its repeats as `Loop`s and its coefficients as arrays of `dtype`."""
    if any(isinstance(op, Loop) for op in walk(program)):
        return program
    kinds: dict[object, int] = {}
    codes = [kinds.setdefault(jax.tree.structure(op), len(kinds)) for op in program]
    folded: list[Op] = []
    start = 0
    while start < len(program):
        op = program[start]
        # A loop that starts at an activation carries one array fewer: the activation reads the
        # gap, not the NNGP.
        period, count = (1, 1) if _precedes_relu(program, start) else _repeat(codes, start)
        block = program[start : start + period]
        if count > 1 and spatial_after(block, spatial) == spatial:
            copies = [program[start + i * period :][:period] for i in range(count)]
            body = jax.tree.map(lambda *values: _stack(values, dtype), *copies)
            folded.append(Loop(fold(body, spatial, dtype), count))
            start += period * count
            continue
        if isinstance(op, ops.Sum):
            folded.append(ops.Sum(tuple(fold(branch, spatial, dtype) for branch in op.branches)))
        elif isinstance(op, ops.Readout):
            folded.append(ops.Readout(fold(op.tail, spatial, dtype)))
        else:
            folded.append(jax.tree.map(lambda value: _cast(value, dtype), op))
        spatial = spatial_after((op,), spatial)
        start += 1
    return tuple(folded)


def _precedes_relu(program: Program, index: int) -> bool:
    return (
        isinstance(program[index], ops.Affine)
        and index + 1 < len(program)
        and isinstance(program[index + 1], ops.ABRelu)
    )


def _repeat(codes: list[int], start: int) -> tuple[int, int]:
    """The period and count of the repeat at `start` that saves the most operations."""
    best, saved = (1, 1), 0
    remaining = len(codes) - start
    for period in range(1, remaining // 2 + 1):
        if remaining - period <= saved:
            break
        matched = 0
        while period + matched < remaining and (
            codes[start + matched] == codes[start + period + matched]
        ):
            matched += 1
        if matched // period * period > saved:
            best, saved = (period, matched // period + 1), matched // period * period
    return best


def _cast(value: ArrayLike, dtype: np.dtype) -> AnyArray:
    return (jnp if isinstance(value, jax.Array) else np).asarray(value, dtype)


def _stack(values: tuple[ArrayLike, ...], dtype: np.dtype) -> AnyArray:
    """Stacks along a new last axis, so that the axes of enclosing loops stay in front."""
    numpy = jnp if any(isinstance(value, jax.Array) for value in values) else np
    return numpy.moveaxis(numpy.asarray(values, dtype), 0, -1)
