"""A kernel times a vector, as a job that multiplies each tile and keeps none."""

import dataclasses
import itertools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ntkbatch._core import compat
from ntkbatch._core.selection import pick
from ntkbatch._core.types import AnyArray
from ntkbatch._engine.analysis.tiled_call import Bound
from ntkbatch._engine.jobs import transfer
from ntkbatch._engine.jobs.job import BlockSpec, Job
from ntkbatch._engine.running import execution, primitive
from ntkbatch._runtime import processes


def products(bound: Bound, v: transfer.Sliceable, wanted: Sequence[bool]) -> list[AnyArray]:
    """K v for each of the call's outputs that is `wanted`."""
    job, vector = bound.tiled.job, transfer.describe(v)
    if job.untraceable and isinstance(v, np.ndarray):
        vector = dataclasses.replace(vector, dtype=v.dtype)
    key = "matvec", vector, tuple(wanted)
    if key not in job.memo:
        for spec in pick(wanted, job.outputs):
            _check(job, spec, vector, bound.tiled.layout.sizes)
        job.memo[key] = _contracted(job, vector, wanted)
    run = primitive.bind if bound.traced else execution.execute
    if not job.triangle:
        return run(job.memo[key], [*bound.operands, v])
    halves = run(job.memo[key], [*bound.operands, v, v, np.True_])
    return [upper + lower for upper, lower in zip(halves[::2], halves[1::2], strict=True)]


def stored_product(stored: Any, v: np.ndarray, is_symmetric: bool) -> np.ndarray:
    """K v for a square Zarr array, whose chunks the processes share out."""
    side, axes = max(stored.chunks[:2]), list(range(stored.ndim // 2))
    spans = [slice(start, start + side) for start in range(0, len(v), side)]
    pairs = itertools.combinations_with_replacement(spans, 2)
    blocks = pairs if is_symmetric else itertools.product(spans, spans)
    total = np.zeros(v.shape)
    for rows, columns in itertools.islice(blocks, jax.process_index(), None, jax.process_count()):
        block = stored[rows, columns]
        total[rows] += np.tensordot(block, v[columns], ([2 * a + 1 for a in axes], axes))
        if is_symmetric and rows != columns:
            total[columns] += np.tensordot(block, v[rows], ([2 * a for a in axes], axes))
    return processes.gathered(total).sum(0) if jax.process_count() > 1 else total


def require_pairs(job: Job, kernel: BlockSpec, sizes: Sequence[int], caller: str) -> None:
    shape = kernel.shape
    pairwise = shape[:2] == tuple(sizes) if job.obstacle else kernel.axes == (0, 1)
    paired = len(shape) % 2 == 0 and not (job.traits.diagonal_spatial and len(shape) > 2)
    if not (pairwise and paired):
        raise ValueError(
            f"`{caller}` needs a kernel of shape (n1, n2), or with further axes in pairs, but "
            f'this result has shape {shape}. Ask for get="ntk" or "nngp", with no diagonal axes.'
        )


def _check(job: Job, kernel: BlockSpec, vector: BlockSpec, sizes: Sequence[int]) -> None:
    require_pairs(job, kernel, sizes, "matvec")
    shape = kernel.shape
    if vector.shape[: len(shape) // 2] != shape[1::2]:
        raise ValueError(
            f"`v` has shape {vector.shape}, but a kernel of shape {shape} needs one that starts "
            f"with {shape[1::2]}. Give it a row for each example of the second set."
        )


def _contracted(job: Job, vector: BlockSpec, wanted: Sequence[bool]) -> Job:
    """In a triangle, tile (i, j) also adds its transpose times v[i] into the rows j."""
    count, kernels = len(job.inputs), pick(wanted, job.outputs)
    varying = vector.varying.union(*(spec.varying for spec in kernels))
    module: ModuleType = np if job.untraceable else jnp
    options = {} if job.untraceable else {"precision": "highest"}

    def following(dim: int, spec: BlockSpec) -> BlockSpec:
        axes = (None, None) if job.obstacle else ((0, None), (None, 0))[dim]
        return dataclasses.replace(spec, axes=axes, once=(dim == 0, dim == 1))

    def result(kernel: BlockSpec) -> BlockSpec:
        dtype = np.dtype(module.result_type(kernel.dtype, vector.dtype, np.float32))
        shape = *kernel.shape[::2], *vector.shape[len(kernel.shape) // 2 :]
        return BlockSpec(shape, dtype, varying=varying)

    def times(kernel: AnyArray, v: AnyArray, side: int, dtype: np.dtype) -> AnyArray:
        kernel, v = (module.asarray(array, dtype) for array in (kernel, v))
        axes = list(range(side, kernel.ndim, 2)), list(range(kernel.ndim // 2))
        return module.tensordot(kernel, v, axes, **options)

    results = list(map(result, kernels))
    x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]

    def compute(origin: AnyArray, *blocks: AnyArray) -> list[AnyArray]:
        tiles, terms = pick(wanted, job.compute(origin, *blocks[:count])), []
        with compat.enable_x64(x64):
            for tile, spec in zip(tiles, results, strict=True):
                terms.append(times(tile, blocks[count], 1, spec.dtype))
                if job.triangle:
                    mirrored = times(tile, blocks[count + 1], 0, spec.dtype)
                    terms.append(jnp.where(blocks[count + 2], jnp.zeros((), spec.dtype), mirrored))
        return [compat.vary(block, varying) for block in terms]

    inputs = [following(1, vector)]
    if job.triangle:  # A flag that counts once in each row is true on the diagonal alone.
        inputs += [following(0, vector), BlockSpec((), np.dtype(bool), once=(False, True))]
    return dataclasses.replace(
        job,
        compute=compute,
        inputs=(*job.inputs, *inputs),
        outputs=tuple(following(dim, spec) for spec in results for dim in range(1 + job.triangle)),
    )
