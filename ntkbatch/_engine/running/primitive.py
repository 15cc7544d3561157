"""The primitive through which a job learns of the transforms around it.

Each rule binds the primitive again, to a derived job. Nothing is planned until the last of them
is run or lowered, when the length of every mapped axis is known.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ntkbatch._core import compat, symbolic
from ntkbatch._core.selection import drop, merge, pick
from ntkbatch._engine.jobs import derived, transfer
from ntkbatch._engine.jobs.job import Job
from ntkbatch._engine.loops import mesh, symbolic_sizes
from ntkbatch._engine.planning import planner
from ntkbatch._engine.running import execution

_tiled = Primitive("ntkbatch_tiled")
_tiled.multiple_results = True


def bind(job: Job, operands: Sequence[Any]) -> list[Any]:
    """`job` as one operation of whatever program is being traced."""
    values = [transfer.read(x, port) for port, x in zip(job.inputs, operands, strict=True)]
    per_device = compat.is_per_device()
    grid = None if per_device else mesh.requested_mesh(job.options, job.home)
    needs_devices = grid is not None and not compat.has_ambient_mesh()

    def bound(*values: Any) -> list[Any]:
        # `jit` takes its devices from the shardings that it sees, and none inside a primitive.
        anchor = jnp.zeros((), bool)
        if grid is not None and needs_devices:
            anchor = jax.lax.with_sharding_constraint(anchor, NamedSharding(grid, PartitionSpec()))
        return _tiled.bind(anchor, *values, job=job, grid=grid, per_device=per_device)

    explicit = compat.explicit_mesh(values)
    if explicit is None:
        return bound(*values)
    # Tiles cut across shards, which arrays with explicitly sharded types do not allow.
    spread = None if grid is None or job.is_empty else mesh.Spread.of(job, grid)
    shardings = [mesh.moved_to(explicit, spread and spread.sharding(p)) for p in job.outputs]
    return jax.sharding.auto_axes(bound, out_sharding=shardings)(*values)


def _run(anchor: Any, *operands: Any, job: Job, **_: Any) -> list[Any]:
    return execution.execute(job, operands)


def _types(*avals: Any, job: Job, **_: Any) -> list[Any]:
    return [compat.shaped_array(port.shape, port.dtype, port.varying) for port in job.outputs]


def _batch(
    operands: Sequence[Any], axes: Sequence[int | None], *, job: Job, **params: Any
) -> tuple[list[Any], list[Any]]:
    values = [
        operand if axis is None else jnp.moveaxis(operand, axis, 0)
        for operand, axis in zip(operands, axes, strict=True)
    ]
    which = tuple(axis is not None for axis in axes)
    size = pick(which, values)[0].shape[0]
    anchor = values[0].any() if which[0] else values[0]
    if not any(which[1:]):
        return _tiled.bind(anchor, *values[1:], job=job, **params), [None] * len(job.outputs)
    results = _tiled.bind(anchor, *values[1:], job=derived.mapped(job, size, which[1:]), **params)
    return results, [0] * len(results)


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, job: Job, **params: Any
) -> tuple[list[Any], list[Any]]:
    results = _tiled.bind(*primals, job=derived.primal(job), **params)
    which = tuple(
        type(tangent) is not ad.Zero and port.is_inexact
        for port, tangent in zip(job.inputs, tangents[1:], strict=True)
    )
    inexact = [port.is_inexact and any(which) for port in job.outputs]
    moving = []
    if any(inexact):
        chosen = pick(which, tangents[1:])
        moving = _tiled.bind(*primals, *chosen, job=derived.tangent(job, which), **params)
    still = [ad.Zero(compat.type_of(r).to_tangent_aval()) for r in drop(inexact, results)]
    return results, merge(inexact, moving, still)


def _transpose(
    cotangents: Sequence[Any], anchor: Any, *operands: Any, job: Job, **params: Any
) -> list[Any]:
    linear = tuple(map(ad.is_undefined_primal, operands))
    used = tuple(type(cotangent) is not ad.Zero for cotangent in cotangents)
    if not any(used):
        return [None] * (1 + len(operands))
    values = [*drop(linear, operands), *pick(used, cotangents)]
    results = _tiled.bind(anchor, *values, job=derived.transposed(job, linear, used), **params)
    return [None, *merge(linear, results, [None] * len(operands))]


def _lower(context: Any, *values: Any, job: Job, grid: Mesh | None, per_device: bool) -> Any:
    def program(anchor: Any, *operands: Any) -> list[Any]:
        if job.is_empty:
            return [port.zeros() for port in job.outputs]
        devices = None if compat.is_per_device() else grid
        if compat.is_exported(context):
            return _exported(job, devices, operands)
        device = jax.local_devices(backend=context.module_context.platforms[0])[0]
        prepared = planner.for_program(job, device, devices)
        spread = prepared.programs.spread
        several = per_device or getattr(context.module_context.axis_context, "num_devices", 1) != 1
        report = execution.reporter(job, prepared) if spread or not several else None
        return prepared.programs.loop(prepared.tile)(*operands, report=report)

    wide = any(port.dtype == np.float64 for port in (*job.inputs, *job.outputs))
    with (compat.lowering_in_x64 if wide else contextlib.nullcontext)(context) as inner:
        return mlir.lower_fun(program)(inner, *values)


def _exported(job: Job, grid: Mesh | None, operands: Sequence[Any]) -> list[Any]:
    """The loop for another process to run: it reports to no bar, and its sizes may be open."""
    if not symbolic.any_in(job.sizes):
        prepared = planner.for_export(job, grid)
        return prepared.programs.loop(prepared.tile)(*operands)
    if grid is not None and grid.size > 1:
        raise ValueError(
            "A batched function with symbolic sizes runs on one device. Leave out `mesh` and "
            "`device_count`, or export it for fixed sizes."
        )
    if symbolic_sizes.is_whole(job):
        return symbolic_sizes.run_whole(job, operands)
    return symbolic_sizes.run(job, planner.for_export(job, None).tile, operands)


_tiled.def_impl(_run)
_tiled.def_abstract_eval(_types)
compat.register_batching(_tiled, _batch)
ad.primitive_jvps[_tiled] = _jvp
ad.primitive_transposes[_tiled] = _transpose
mlir.register_lowering(_tiled, _lower)
compat.allow_in_shard_map(_tiled)
