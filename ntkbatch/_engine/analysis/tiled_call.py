"""Turns a call into a job, and the job's outputs back into the call's result."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ntkbatch._core import compat, symbolic
from ntkbatch._core.types import AnyArray, Device
from ntkbatch._engine.analysis.call import Call, Flag, Value
from ntkbatch._engine.analysis.call_shapes import CallShapes
from ntkbatch._engine.analysis.layout import Layout, mirrored
from ntkbatch._engine.jobs import meshless, transfer
from ntkbatch._engine.jobs.hoisting import Traced
from ntkbatch._engine.jobs.job import COLUMNS, ORIGIN, ROWS, BlockSpec, Job, Tile, tile_of
from ntkbatch._engine.loops import symbolic_sizes
from ntkbatch._engine.options import BatchOptions
from ntkbatch._engine.planning import planner
from ntkbatch._runtime.devices import default_device, device_of

_FLAG = BlockSpec((), np.dtype(bool))


@dataclasses.dataclass(frozen=True)
class TiledCall:
    """Serves every call with the same structure, unless its function captured tracers."""

    job: Job
    layout: Layout
    compares: bool
    """The function asks whether x1 equals x2, so the answer for the whole sets is an operand."""
    ignored: int | None
    """The dimension that the result does not follow. One of its examples is enough."""

    def operands(
        self, call: Call, captured: list[jax.Array], runs: bool
    ) -> tuple[list[Any], Flag | None]:
        """The job's operands, and whether x1 is x2 if anything needs to know."""
        operands, same = call.operands, None
        if self.compares or self.layout.has_flag:
            same = _x1_is_x2(call) if runs else np.bool_(False)
        if self.ignored is not None:
            spans = [slice(0, 1) if dim == self.ignored else slice(None) for dim in (0, 1)]
            operands = [
                operand
                if spec.axes[self.ignored] is None
                else transfer.sliced(operand, spec.window(spans))
                for spec, operand in zip(self.job.inputs, operands, strict=False)
            ]
        return [*operands, *[same] * self.compares, *captured], same


class Bound(NamedTuple):
    """One call, ready to run."""

    call: Call
    tiled: TiledCall
    operands: list[Any]
    x1_is_x2: Flag | None
    traced: bool


def build(
    call: Call,
    shapes: CallShapes,
    options: BatchOptions,
    traced: bool,
    compares: bool,
    one_set_differs: bool,
) -> tuple[TiledCall, list[jax.Array]]:
    """`call` in tiles, and the tracers that its function closes over."""
    home = device_of(*call.operands)
    follows = [
        any(spec.axes[dim] is not None for spec in shapes.layout.ports.values()) for dim in (0, 1)
    ]
    narrows = not (shapes.obstacle or shapes.zipped or call.form.alone or call.form.from_kernel)
    ignored = follows.index(False) if narrows and not all(follows) and all(shapes.sizes) else None
    job = _job(shapes, options, home, call.is_pinned(), compares, one_set_differs, ignored)
    captured: list[jax.Array] = []
    if traced and not shapes.is_known:
        job = _traced_ahead(job, captured)
    elif compat.has_ambient_mesh() and not (shapes.is_known or shapes.untraceable):
        job = dataclasses.replace(job, compute=meshless.wrap(job.compute))
    return TiledCall(job, shapes.layout, compares, ignored), captured


def _job(
    shapes: CallShapes,
    options: BatchOptions,
    home: Device,
    pinned: bool,
    compares: bool,
    one_set_differs: bool,
    ignored: int | None,
) -> Job:
    form, (n1, n2) = shapes.form, shapes.sizes
    sizes = (1 if ignored == ROWS else n1, 1 if ignored == COLUMNS or shapes.zipped else n2)
    pairwise = not (shapes.obstacle or shapes.zipped) and sizes == shapes.sizes
    triangle = pairwise and form.symmetric and (shapes.is_known or shapes.traits.symmetric)
    # On the diagonal a user's function may do more than it does for two sets: add noise, say.
    differs = shapes.has_one_set and one_set_differs
    branches = pairwise and (compares or differs)
    alike = symbolic.may_equal([n1], [n2])
    square = triangle or (alike and (branches or (pairwise and form.from_kernel)))
    varying = frozenset().union(*(spec.varying for spec in shapes.inputs))
    outputs = [
        dataclasses.replace(spec, varying=varying, once=(True, True))
        for spec in shapes.layout.ports.values()
    ]
    inputs = [spec.block(sizes) for spec in shapes.inputs]
    if triangle:
        outputs = [mirrored(spec, shapes.traits.diagonal_spatial) for spec in outputs]
    count, x64 = len(inputs), jax.config.jax_enable_x64  # type: ignore[attr-defined]

    def compute(origin: AnyArray, *blocks: AnyArray) -> Sequence[AnyArray]:
        tile = tile_of(inputs, blocks, sizes)
        data = blocks[:count]

        def as_whole() -> Sequence[AnyArray]:
            return shapes.layout.blocks(shapes.invoke(data, shapes.has_one_set), tile)

        def as_part() -> Sequence[AnyArray]:
            if compares:
                return _as_different_sets(shapes, data, tile)
            diagonal = origin[ROWS] == origin[COLUMNS] if form.from_kernel else True
            return shapes.layout.blocks(shapes.invoke(data, False, diagonal), tile)

        with compat.enable_x64(x64), computing_on(home):
            if tile == sizes or shapes.zipped:
                results = as_whole()
            elif branches and square:
                on_diagonal = (origin[ROWS] == origin[COLUMNS]) & (blocks[-1] if compares else True)
                results = _either(on_diagonal, as_whole, as_part)
            else:
                results = as_part()
        return [compat.vary(block, varying) for block in results]

    return Job(
        compute,
        sizes,
        (*inputs, *[dataclasses.replace(_FLAG, varying=varying)] * compares),
        tuple(outputs),
        options,
        shapes.traits,
        home,
        pinned,
        square=square,
        triangle=triangle,
        obstacle=shapes.obstacle,
        untraceable=shapes.untraceable,
    )


def _either(condition: Flag, if_true: Callable[[], Value], if_false: Callable[[], Value]) -> Value:
    if isinstance(condition, jax.core.Tracer):
        return lax.cond(condition, if_true, if_false)
    return if_true() if condition else if_false()


def _as_different_sets(
    shapes: CallShapes, blocks: Sequence[AnyArray], tile: Tile
) -> Sequence[AnyArray]:
    """Adds columns, so that two blocks that happen to be equal are not taken for one set."""
    rows, columns = tile
    if symbolic.any_in(tile):
        raise compat.InconclusiveDimensionOperation("Blocks may turn out to have one shape.")
    width = columns + 1 if rows == columns else columns
    picks = np.minimum(np.arange(width), columns - 1)
    wider = [
        block if spec.axes[COLUMNS] is None else block.take(picks, spec.axes[COLUMNS])
        for spec, block in zip(shapes.inputs, blocks, strict=True)
    ]
    results = shapes.layout.blocks(shapes.invoke(wider, False, False), (rows, width))
    spans = slice(None), slice(0, columns)
    ports = shapes.layout.ports.values()
    return [block[spec.window(spans)] for spec, block in zip(ports, results, strict=True)]


def _traced_ahead(job: Job, captured: list[jax.Array]) -> Job:
    tiles = planner.tiles_to_trace(job) if all(job.sizes) else [job.sizes]

    def trace(tile: Tile) -> Traced:
        return Traced(job.compute, [ORIGIN, *(spec.block(tile) for spec in job.inputs)], captured)

    traces = {tile: trace(tile) for tile in tiles}
    for narrow in {symbolic_sizes.narrowed(job, tile) for tile in tiles} - traces.keys():
        with contextlib.suppress(Exception):  # Not every function takes symbolic sizes.
            traces[narrow] = trace(narrow)
    inputs, sizes, count = job.inputs, job.sizes, len(job.inputs)
    extra = [transfer.describe(tracer) for tracer in captured]
    varying = frozenset().union(*(spec.varying for spec in (*inputs, *extra)))

    def compute(origin: AnyArray, *blocks: AnyArray) -> Sequence[AnyArray]:
        results = traces[tile_of(inputs, blocks, sizes)](blocks[count:], origin, *blocks[:count])
        return [compat.vary(block, varying) for block in results]

    return dataclasses.replace(
        job,
        compute=compute,
        inputs=(*inputs, *extra),
        outputs=tuple(dataclasses.replace(spec, varying=varying) for spec in job.outputs),
        shapes=tuple(tiles),
    )


def _x1_is_x2(call: Call) -> Flag | None:
    if call.form.from_kernel:
        return call.form.kernels(call.operands)[0].x1_is_x2
    if call.form.alone:
        return jnp.asarray(True)
    return jnp.asarray(transfer.are_equal(*call.form.sets(call.operands)))


def computing_on(device: Device) -> contextlib.AbstractContextManager[object]:
    """Tracers have no device, so our functions choose their backend by the default one."""
    if device.platform == default_device().platform:
        return contextlib.nullcontext()
    return jax.default_device(device)
