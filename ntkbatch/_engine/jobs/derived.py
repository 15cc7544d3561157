"""The jobs that batching, differentiating or transposing a job gives.

The tile of each is chosen afresh. That is why memory stays bounded under any mixture of transforms.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence

import jax

from ntkbatch._core.selection import drop, merge, pick, substitute
from ntkbatch._core.traits import Traits
from ntkbatch._core.types import AnyArray
from ntkbatch._engine.jobs.job import BlockSpec, Job, tile_of


def _memoized(derive: Callable[..., Job]) -> Callable[..., Job]:
    """Equal requests give the same job, and so reuse its compiled programs."""

    @functools.wraps(derive)
    def cached(job: Job, *args: Hashable) -> Job:
        key = (derive.__name__, *args)
        if key not in job.memo:
            job.memo[key] = derive(job, *args)
        return job.memo[key]

    return cached


@_memoized
def mapped(job: Job, size: int, which: tuple[bool, ...]) -> Job:
    """`job` for each of `size` values along the leading axis of the inputs in `which`."""
    in_axes = (None, *(0 if is_mapped else None for is_mapped in which))
    return dataclasses.replace(
        job,
        compute=jax.vmap(job.compute, in_axes),
        sizes=(*job.sizes, size),
        inputs=tuple(
            spec.mapped(size if is_mapped else None, once=False)
            for spec, is_mapped in zip(job.inputs, which, strict=True)
        ),
        outputs=tuple(spec.mapped(size, once=True) for spec in job.outputs),
        transforms=(*job.transforms, "vmap"),
        live=tuple((part * (size if any(which[:n]) else 1), n) for part, n in job.live),
    )


@_memoized
def without_triangle(job: Job) -> Job:
    """`job` with every tile computed."""

    def plain(specs: tuple[BlockSpec, ...]) -> tuple[BlockSpec, ...]:
        return tuple(dataclasses.replace(spec, mirror=None) for spec in specs)

    return dataclasses.replace(
        job, triangle=False, inputs=plain(job.inputs), outputs=plain(job.outputs)
    )


@_memoized
def primal(job: Job) -> Job:
    """`job` itself, leaving room for the derivative that is computed beside it."""
    return dataclasses.replace(
        job,
        transforms=(*job.transforms, "primal"),
        live=(*job.live, (job.result_bytes + job.live_bytes, len(job.inputs))),
    )


@_memoized
def tangent(job: Job, which: tuple[bool, ...]) -> Job:
    """Maps the inputs, then tangents of those in `which`, to tangents of the inexact outputs."""
    count, compute = len(job.inputs), job.compute
    inexact = [spec.is_inexact for spec in job.outputs]

    def tangents(origin: AnyArray, *blocks: AnyArray) -> Sequence[AnyArray]:
        primals = blocks[:count]

        def of_chosen(*chosen: AnyArray) -> list[AnyArray]:
            return pick(inexact, compute(origin, *substitute(which, chosen, primals)))

        return jax.jvp(of_chosen, pick(which, primals), list(blocks[count:]))[1]

    return dataclasses.replace(
        job,
        compute=tangents,
        inputs=(*job.inputs, *pick(which, job.inputs)),
        outputs=tuple(pick(inexact, job.outputs)),
        traits=_derivative_traits(job.traits),
        transforms=(*job.transforms, "jvp"),
        live=(*job.live, (job.result_bytes, count), (job.live_bytes, count + sum(which))),
    )


@_memoized
def transposed(job: Job, linear: tuple[bool, ...], used: tuple[bool, ...]) -> Job:
    """Maps the other inputs, then cotangents of the `used` outputs, to those of `linear` inputs.

    Each tile recomputes what it needs, so nothing is saved from the forward pass.
    """
    compute, fixed_specs = job.compute, drop(linear, job.inputs)
    linear_specs, used_specs = pick(linear, job.inputs), pick(used, job.outputs)
    sizes = job.sizes

    def cotangents(origin: AnyArray, *blocks: AnyArray) -> Sequence[AnyArray]:
        fixed, given = blocks[: len(fixed_specs)], blocks[len(fixed_specs) :]
        tile = tile_of((*fixed_specs, *used_specs), blocks, sizes)

        def of_linear(*values: AnyArray) -> list[AnyArray]:
            return pick(used, compute(origin, *merge(linear, values, fixed)))

        examples = [spec.zeros(tile) for spec in linear_specs]
        return list(jax.linear_transpose(of_linear, *examples)(list(given)))

    return dataclasses.replace(
        job,
        compute=jax.jit(cotangents),  # So that planning and running share one trace.
        inputs=(*fixed_specs, *used_specs),
        outputs=tuple(dataclasses.replace(spec, weak_type=False) for spec in linear_specs),
        traits=job.traits.transposed or job.traits,
        transforms=(*job.transforms, "transpose"),
        live=(
            *((part, len(drop(linear[:n], job.inputs[:n]))) for part, n in job.live),
            (sum(spec.nbytes for spec in used_specs), len(fixed_specs) + len(used_specs)),
        ),
    )


def _derivative_traits(traits: Traits) -> Traits:
    backward = None
    if traits.backward_cost is not None:
        seconds = traits.pair_seconds and traits.pair_seconds * traits.backward_cost
        backward = traits._replace(pair_seconds=seconds, backward_cost=None)
    return traits.made_portable(
        "Forward and higher derivatives" if backward else "Derivatives"
    )._replace(pair_seconds=None, lanes=1, blocked=False, backward_cost=None, transposed=backward)
