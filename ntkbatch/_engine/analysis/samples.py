"""Some of a call's examples, and the user's function evaluated on them outside any transform."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from ntkbatch._core import compat
from ntkbatch._core.types import AnyArray
from ntkbatch._engine.analysis.call import Role
from ntkbatch._engine.analysis.call_shapes import CallShapes
from ntkbatch._engine.jobs import transfer
from ntkbatch._engine.jobs.hoisting import Traced
from ntkbatch._engine.jobs.job import ROWS, BlockSpec, Tile, tile_of
from ntkbatch._engine.loops import symbolic_sizes
from ntkbatch._engine.planning import estimate
from ntkbatch._runtime import memory

# Invented examples differ in scale, so that no statistic is the same for all.
_SCALES = 1.0, 4.0, 1.5, 2.0, 3.0


@dataclasses.dataclass(frozen=True)
class ExamplePool:
    """Operands for the function, of which those that follow examples are on the host or on disk."""

    shapes: CallShapes
    operands: list[Any]
    is_invented: bool
    in_jax: tuple[bool, ...]
    """Which of them the caller gave as JAX's arrays."""

    @classmethod
    def of(cls, shapes: CallShapes, operands: Sequence[object]) -> Self:
        """The caller's own, unless examples are traced or are only shapes."""
        values, roles = list(map(_known, operands)), shapes.form.roles
        invented = any(x is None for x, r in zip(values, roles, strict=True) if r != Role.SHARED)
        rng, pool = np.random.default_rng(0), []
        with compat.outside_transforms():
            for spec, role, value in zip(shapes.inputs, roles, values, strict=True):
                if value is None or (invented and role != Role.SHARED):
                    value = _invented(spec, rng)
                elif role == Role.SHARED and not shapes.untraceable:
                    value = _on_one_device(transfer.read(value, spec))
                elif isinstance(value, jax.Array) and isinstance(value.dtype, np.dtype):
                    value = np.asarray(value)
                pool.append(value)
        return cls(shapes, pool, invented, tuple(isinstance(x, jax.Array) for x in operands))

    @property
    def counts(self) -> Tile:
        return tile_of(self.shapes.inputs, self.operands, (1, 1))

    @property
    def is_one_set(self) -> bool:
        """Whether the rows equal the columns."""
        first, second = self.shapes.form.sets(self.operands)
        pairs = zip(first, second, strict=False)
        return all(isinstance(a, np.ndarray) and np.array_equal(a, b) for a, b in pairs)

    def take(self, rows: Sequence[int], columns: Sequence[int]) -> Self:
        """These examples, in memory. They are a run of neighbours, or copies of one."""

        def part(spec: BlockSpec, operand: AnyArray) -> AnyArray:
            if spec.axes == (None, None):
                return operand
            spans = [slice(picks[0], picks[-1] + 1) for picks in (rows, columns)]
            block = transfer.read(operand, spec, spec.window(spans))
            for axis, picks in zip(spec.axes, (rows, columns), strict=True):
                if axis is not None and block.shape[axis] < len(picks):
                    join = jnp if isinstance(block, jax.Array) else np
                    block = join.concatenate([block] * len(picks), axis)
            return block

        return self._mapped(part)

    def twins(self, most: int) -> Self | None:
        """The first rows, as rows and as columns. None if the sets are of different kinds."""
        form, count = self.shapes.form, min(most, self.counts[ROWS])
        if form.from_kernel:  # Its entries between the sets cannot be copied from one of them.
            return self.take(range(count), range(count)) if form.alone else None
        operands = self.take(range(count), [0] * count).operands
        sides = [form.with_role(role, range(len(operands))) for role in (Role.ROWS, Role.COLUMNS)]
        kinds = [[(operands[i].shape, operands[i].dtype) for i in side] for side in sides]
        if kinds[0] != kinds[1]:
            return None
        for i, j in zip(*sides, strict=True):
            operands[j] = operands[i].copy() if isinstance(operands[i], np.ndarray) else operands[i]
        return dataclasses.replace(self, operands=operands)

    def magnitudes(self, dim: int) -> np.ndarray:
        """A size for each example of one set."""
        total = np.zeros(self.counts[dim])
        for spec, x in zip(self.shapes.inputs, self.operands, strict=True):
            if (axis := spec.axes[dim]) is not None and isinstance(x, np.ndarray):
                others = tuple(other for other in range(x.ndim) if other != axis)
                total += np.abs(x).max(others, initial=0).astype(float)
        return total

    def jittered(self, seed: int, eps: float) -> Self:
        """With features moved by the rounding error of their sum. Equal examples stay equal."""

        def move(spec: BlockSpec, x: AnyArray) -> AnyArray:
            if spec.axes == (None, None) or not spec.is_inexact:
                return x
            shape, rng = spec.block_shape((1, 1)), np.random.default_rng(seed)
            step = max(eps, float(jnp.finfo(x.dtype).eps)) * max(2, math.prod(shape) ** 0.5 / 8)
            return (x * (1 + step * (rng.uniform(-1, 1) + rng.uniform(-1, 1, shape)))).astype(
                x.dtype
            )

        return self._mapped(move)

    def _mapped(self, function: Callable[[BlockSpec, AnyArray], AnyArray]) -> Self:
        with compat.outside_transforms():
            operands = list(map(function, self.shapes.inputs, self.operands))
        return dataclasses.replace(self, operands=operands)


class Evaluator:
    """The function on pools, compiled for each size unless it cannot be traced."""

    class Unavailable(Exception):
        """This process cannot run the function by itself."""

    def __init__(self, shapes: CallShapes) -> None:
        self._shapes = shapes
        self._programs: dict[tuple[Tile, bool], Callable[..., Sequence[AnyArray]]] = {}
        self._captured: list[jax.Array] = []

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """Programs that hold values of a transform are not kept past this."""
        try:
            yield
        finally:
            if self._captured:
                self._programs, self._captured = {}, []

    def __call__(self, pool: ExamplePool, one_set: bool) -> list[np.ndarray]:
        key = pool.counts, one_set
        if self._shapes.untraceable:
            pairs = zip(pool.operands, pool.in_jax, strict=True)
            blocks = [jnp.asarray(x) if in_jax else x for x, in_jax in pairs]
            return list(map(np.asarray, self._shapes.compute(one_set, *blocks)))
        if key not in self._programs:
            self._programs[key] = self._compiled(*key)
        with compat.outside_transforms():
            return list(map(np.asarray, self._programs[key](pool.operands)))

    def scratch_bytes(self, pool: ExamplePool, one_set: bool) -> float:
        blocks = sum(
            spec.block_bytes(pool.counts)
            for spec in self._shapes.inputs
            if spec.axes != (None, None)
        )
        if self._shapes.untraceable:
            return 2 * blocks + memory.numpy_peak(lambda: self(pool, one_set))
        return 2 * blocks + estimate.cost_of(self._shapes.trace(pool.counts, one_set).jaxpr).scratch

    def _compiled(self, tile: Tile, one_set: bool) -> Callable[..., Sequence[AnyArray]]:
        specs = [spec.block(tile) for spec in self._shapes.inputs]
        traced = Traced(functools.partial(self._shapes.compute, one_set), specs, self._captured)
        extra = [transfer.describe(tracer) for tracer in self._captured]

        def evaluate(values: list[AnyArray], blocks: list[AnyArray]) -> list[jax.Array]:
            values, blocks = (
                [compat.vary(x, spec.varying) for spec, x in zip(own, xs, strict=True)]
                for own, xs in ((extra, values), (specs, blocks))
            )
            return traced(values, *blocks)

        varies = any(spec.varying for spec in (*specs, *extra))
        function = compat.in_like_shard_map(evaluate) if varies else evaluate
        if function is None:
            raise self.Unavailable
        known = list(map(_known, self._captured))
        with compat.outside_transforms():
            values = [
                _invented(spec, np.random.default_rng(i)) if x is None else _on_one_device(x)
                for i, (spec, x) in enumerate(zip(extra, known, strict=True))
            ]
        return functools.partial(jax.jit(function), values)


def _known(operand: object) -> Any:
    """The value of an operand, or None if this process does not have it."""
    if isinstance(operand, jax.core.Tracer):
        operand = None if compat.is_per_device() else operand.to_concrete_value()
    is_stand_in = isinstance(operand, np.ndarray) and operand.size > 1 and not any(operand.strides)
    return None if is_stand_in or not getattr(operand, "is_fully_addressable", True) else operand


def _on_one_device(value: AnyArray) -> AnyArray:
    spread = isinstance(value, jax.Array) and isinstance(value.sharding, jax.sharding.NamedSharding)
    return np.asarray(value) if spread and isinstance(value.dtype, np.dtype) else value


def _invented(spec: BlockSpec, rng: np.random.Generator) -> AnyArray:
    """Plausible values for a few examples, or for an argument whose value is not known yet."""
    shape = symbolic_sizes.require_fixed(spec.block((len(_SCALES),) * 2)).shape
    if jax.dtypes.issubdtype(spec.dtype, jax.dtypes.prng_key):
        return jax.random.split(jax.random.key(rng.integers(2**31)), shape)
    if not spec.is_inexact:
        return np.asarray(rng.integers(0, 2 if spec.dtype == bool else 4, shape)).astype(spec.dtype)
    if spec.axes == (None, None) and len(shape) > 1:  # Weights: centred, so that nothing saturates.
        values = rng.standard_normal(shape) / max(1, math.prod(shape[:-1])) ** 0.5
    elif None not in spec.axes:  # Covariances: below the variances.
        values = rng.uniform(0.01, 0.1, shape)
    else:  # Positive, for logarithms and roots.
        values = rng.uniform(0.2, 1, shape)
        if spec.axes != (None, None):
            lengths = [len(_SCALES) if axis in spec.axes else 1 for axis in range(len(shape))]
            values *= np.reshape(_SCALES, lengths)
    return np.asarray(values).astype(spec.dtype)
