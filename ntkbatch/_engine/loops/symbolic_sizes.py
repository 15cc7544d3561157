"""A job with symbolic sizes, which `jax.export` leaves open until the program is called.

The tile is planned for large sizes. A set that turns out smaller than a side of the tile gets a
narrower tile, min(n, side), or is padded if the function takes fixed sizes only.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from ntkbatch._core import compat, symbolic
from ntkbatch._core.types import AnyArray
from ntkbatch._engine.jobs.job import BlockSpec, Job, Tile
from ntkbatch._engine.loops.loop import Loop
from ntkbatch._engine.options import WHOLE

# The longest side of a tile along examples, and along a mapped axis.
_LONGEST = 4096, 32


def is_whole(job: Job) -> bool:
    """Whether the job must run in one piece, however large that turns out."""
    if not symbolic.any_in(job.sizes):
        return False
    return job.options.strategy == WHOLE or bool(job.obstacle and symbolic.any_in(job.sizes[:2]))


def stand_in(job: Job) -> tuple[Job, Tile]:
    """`job` at sizes to plan for, and its largest tile."""
    sizes, largest = [], []
    for dim, size in enumerate(job.sizes):
        alike = job.sizes[:2] if job.square and dim < 2 else [size]
        most = min(map(symbolic.most, alike))
        longest = _LONGEST[dim >= 2] if symbolic.any_in(alike) else most
        sizes.append(min(most, 2 * longest))
        largest.append(min(most, longest))

    def resized(specs: Sequence[BlockSpec]) -> tuple[BlockSpec, ...]:
        return tuple(require_fixed(spec.block(sizes)) for spec in specs)

    live = () if symbolic.any_in(job.sizes) else job.live
    inputs, outputs = resized(job.inputs), resized(job.outputs)
    fixed = dataclasses.replace(job, sizes=tuple(sizes), live=live, inputs=inputs, outputs=outputs)
    return fixed, tuple(largest)


def require_fixed(block: BlockSpec) -> BlockSpec:
    if symbolic.any_in(block.shape):
        raise ValueError(
            "In a batched function only the numbers of examples may be symbolic, but a tile would "
            f"take an array of shape {block.shape}. Give its other axes their sizes."
        )
    return block


def narrowed(job: Job, tile: Tile) -> Tile:
    return tuple(map(symbolic.least, job.sizes, tile))


def run_whole(job: Job, operands: Sequence[jax.Array]) -> list[jax.Array]:
    if job.options.strategy != WHOLE and (job.options.batch_size or job.options.memory_limit):
        raise ValueError(
            "With a symbolic number of examples, only tiles can keep to `batch_size` or "
            f"`memory_limit`, but the kernel function cannot be tiled, because {job.obstacle}. "
            "Leave both out to export it whole."
        )
    return Loop.alone(job, job.sizes).run(*operands)


def run(job: Job, tile: Tile, operands: Sequence[jax.Array]) -> list[jax.Array]:
    narrow = narrowed(job, tile)
    # Sets of unlike sizes share no grid. If they turn out equal, a square tile cuts them alike.
    job = dataclasses.replace(job, square=job.square and job.sizes[0] == job.sizes[1])
    loop = jax.jit(lambda *arrays: Loop.alone(job, narrow).run(*arrays))
    try:  # Some operations refuse a symbolic size only when they are lowered.
        with compat.outside_transforms():
            jax.export.export(loop)(*(spec.spec() for spec in job.inputs))
    except Exception:
        return Loop.alone(_padded(job, tile, narrow), narrow).run(*operands)
    return loop(*operands)


def _padded(job: Job, tile: Tile, narrow: Tile) -> Job:
    """`job` for blocks of the narrow tile, which it widens by repeating their last example.

    What counts once, such as a cotangent, is widened with zeros, so the copies add to no sum.
    """

    def widened(spec: BlockSpec, block: AnyArray) -> AnyArray:
        for axis, once, side, real in zip(spec.axes, spec.once, tile, narrow, strict=True):
            if axis is not None and side != real:
                index, count = lax.iota(jnp.int32, side), symbolic.value(real)
                block = jnp.take(block, jnp.minimum(index, count - 1), axis, mode="clip")
                if once:
                    keep = lax.broadcast_in_dim(index < count, block.shape, (axis,))
                    block = jnp.where(keep, block, jnp.zeros((), block.dtype))
        return block

    def compute(origin: AnyArray, *blocks: AnyArray) -> list[AnyArray]:
        results = zip(
            job.outputs, job.compute(origin, *map(widened, job.inputs, blocks)), strict=True
        )
        return [symbolic.leading(block, spec.block_shape(narrow)) for spec, block in results]

    return dataclasses.replace(job, compute=compute)
