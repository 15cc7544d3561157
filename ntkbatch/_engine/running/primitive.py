"""The primitive through which a job learns of the transforms around it.

Each rule binds the primitive again, to a derived job. Nothing is planned until the last of them
is run or lowered, when the length of every mapped axis is known.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from ntkbatch._core import compat, symbolic
from ntkbatch._core.selection import drop, merge, pick
from ntkbatch._core.types import AnyArray
from ntkbatch._engine.jobs import derived, transfer
from ntkbatch._engine.jobs.job import Job
from ntkbatch._engine.jobs.transfer import Operand
from ntkbatch._engine.loops import mesh, symbolic_sizes
from ntkbatch._engine.planning import planner
from ntkbatch._engine.running import execution

Tangent: TypeAlias = jax.Array | ad.Zero
_tiled = Primitive("ntkbatch_tiled")
_tiled.multiple_results = True


def bind(job: Job, operands: Sequence[Operand]) -> list[AnyArray]:
    """`job` as one operation of whatever program is being traced."""
    values = [transfer.read(x, spec) for spec, x in zip(job.inputs, operands, strict=True)]
    if not compat.has_ambient_mesh():  # Or JAX would not differentiate them outside `jit`.
        values = list(map(transfer.with_auto_axes, values))
    per_device = compat.is_per_device()
    grid = None if per_device else mesh.requested_mesh(job.options, job.home)
    needs_devices = grid is not None and not compat.has_ambient_mesh()

    def bound(*values: AnyArray) -> list[AnyArray]:
        # `jit` takes its devices from the shardings that it sees, and none inside a primitive.
        anchor = jnp.zeros((), bool)
        if grid is not None and needs_devices:
            anchor = jax.lax.with_sharding_constraint(anchor, NamedSharding(grid, PartitionSpec()))
        return _tiled.bind(anchor, *values, job=job, grid=grid, per_device=per_device)

    explicit = compat.explicit_mesh(values)
    if explicit is None:
        return bound(*values)
    # Tiles cut across shards, which arrays with explicitly sharded types do not allow.
    sharded = None if grid is None or job.is_empty else mesh.ShardedLoop.of(job, grid)
    shardings = [
        mesh.moved_to(explicit, sharded.sharding(p) if sharded else None) for p in job.outputs
    ]
    values = [_on_mesh(value, explicit) for value in values]
    results: list[AnyArray] = []

    def remembered(*values: AnyArray) -> list[AnyArray]:
        results.extend(bound(*values))
        return results

    try:
        return compat.auto_axes(remembered, shardings)(*values)
    except Exception:
        if not results:
            raise
    # An enclosing `vmap` is sharded along one of these mesh axes, which JAX tells in no other way.
    return compat.auto_axes(lambda: results, mesh.moved_to(explicit, None))()


def _on_mesh(value: AnyArray, explicit: AbstractMesh) -> AnyArray:
    """Outside `jit`, a tangent that lies on no mesh would get a cotangent on the wrong one."""
    if not isinstance(value, jax.core.Tracer):
        return value
    return compat.reshard(value, NamedSharding(explicit, compat.type_of(value).sharding.spec))


def _run(anchor: jax.Array, *operands: Operand, job: Job, **_: object) -> list[AnyArray]:
    return execution.execute(job, operands, anchor)


def _types(*avals: object, job: Job, **_: object) -> list[jax.core.ShapedArray]:
    return [compat.shaped_array(spec.shape, spec.dtype, spec.varying) for spec in job.outputs]


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], *, job: Job, **params: object
) -> tuple[list[jax.Array], list[int | None]]:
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
    primals: Sequence[jax.Array], tangents: Sequence[Tangent], *, job: Job, **params: object
) -> tuple[list[jax.Array], list[Tangent]]:
    results = _tiled.bind(*primals, job=derived.primal(job), **params)
    which = tuple(
        type(tangent) is not ad.Zero and spec.is_inexact
        for spec, tangent in zip(job.inputs, tangents[1:], strict=True)
    )
    inexact = [spec.is_inexact and any(which) for spec in job.outputs]
    moving = []
    if any(inexact):
        chosen = pick(which, tangents[1:])
        moving = _tiled.bind(*primals, *chosen, job=derived.tangent(job, which), **params)
    still = [ad.Zero(compat.type_of(r).to_tangent_aval()) for r in drop(inexact, results)]
    return results, merge(inexact, moving, still)


def _transpose(
    cotangents: Sequence[Tangent],
    anchor: jax.Array,
    *operands: jax.Array | ad.UndefinedPrimal,
    job: Job,
    **params: object,
) -> list[jax.Array | None]:
    linear = tuple(map(ad.is_undefined_primal, operands))
    used = tuple(type(cotangent) is not ad.Zero for cotangent in cotangents)
    if not any(used):
        return [None] * (1 + len(operands))
    values = [*drop(linear, operands), *pick(used, cotangents)]
    results = _tiled.bind(anchor, *values, job=derived.transposed(job, linear, used), **params)
    return [None, *merge(linear, results, [None] * len(operands))]


def _lower(context: Any, *values: object, job: Job, grid: Mesh | None, per_device: bool) -> Any:
    def program(anchor: jax.Array, *operands: jax.Array) -> list[jax.Array]:
        if job.is_empty:
            return [spec.zeros() for spec in job.outputs]
        devices = None if compat.is_per_device() else grid
        if compat.is_exported(context):
            return _exported(job, devices, operands)
        device = jax.local_devices(backend=context.module_context.platforms[0])[0]
        prepared = planner.for_program(job, device, devices)
        sharded = prepared.programs.sharded
        several = per_device or getattr(context.module_context.axis_context, "num_devices", 1) != 1
        report = execution.reporter(job, prepared) if sharded or not several else None
        return prepared.programs.loop(prepared.tile)(*operands, report=report)

    wide = any(spec.dtype == np.float64 for spec in (*job.inputs, *job.outputs))
    with (compat.lowering_in_x64 if wide else contextlib.nullcontext)(context) as inner:
        return mlir.lower_fun(program)(inner, *values)


def _exported(job: Job, grid: Mesh | None, operands: Sequence[jax.Array]) -> list[jax.Array]:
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
