"""The jobs that batching, differentiating or transposing a job gives.

The tile of each is chosen afresh. That is why memory stays bounded under any mixture of transforms.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from ntkbatch._core.selection import drop, merge, pick, substitute
from ntkbatch._core.traits import Traits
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
            port.mapped(size if is_mapped else None, once=False)
            for port, is_mapped in zip(job.inputs, which, strict=True)
        ),
        outputs=tuple(port.mapped(size, once=True) for port in job.outputs),
        transforms=(*job.transforms, "vmap"),
        held=tuple((part * (size if any(which[:n]) else 1), n) for part, n in job.held),
    )


@_memoized
def without_triangle(job: Job) -> Job:
    """`job` with every tile computed."""

    def plain(ports: tuple[BlockSpec, ...]) -> tuple[BlockSpec, ...]:
        return tuple(dataclasses.replace(port, mirror=None) for port in ports)

    return dataclasses.replace(
        job, triangle=False, inputs=plain(job.inputs), outputs=plain(job.outputs)
    )


@_memoized
def primal(job: Job) -> Job:
    """`job` itself, leaving room for the derivative that is computed beside it."""
    return dataclasses.replace(
        job,
        transforms=(*job.transforms, "primal"),
        held=(*job.held, (job.result_bytes + job.held_bytes, len(job.inputs))),
    )


@_memoized
def tangent(job: Job, which: tuple[bool, ...]) -> Job:
    """Maps the inputs, then tangents of those in `which`, to tangents of the inexact outputs."""
    count, compute = len(job.inputs), job.compute
    inexact = [port.is_inexact for port in job.outputs]

    def tangents(origin: Any, *blocks: Any) -> Sequence[Any]:
        primals = blocks[:count]

        def of_chosen(*chosen: Any) -> list[Any]:
            return pick(inexact, compute(origin, *substitute(which, chosen, primals)))

        return jax.jvp(of_chosen, pick(which, primals), list(blocks[count:]))[1]

    return dataclasses.replace(
        job,
        compute=tangents,
        inputs=(*job.inputs, *pick(which, job.inputs)),
        outputs=tuple(pick(inexact, job.outputs)),
        traits=_derivative_traits(job.traits),
        transforms=(*job.transforms, "jvp"),
        held=(*job.held, (job.result_bytes, count), (job.held_bytes, count + sum(which))),
    )


@_memoized
def transposed(job: Job, linear: tuple[bool, ...], used: tuple[bool, ...]) -> Job:
    """Maps the other inputs, then cotangents of the `used` outputs, to those of `linear` inputs.

    Each tile recomputes what it needs, so nothing is saved from the forward pass.
    """
    compute, fixed_ports = job.compute, drop(linear, job.inputs)
    linear_ports, used_ports = pick(linear, job.inputs), pick(used, job.outputs)
    sizes = job.sizes

    def cotangents(origin: Any, *blocks: Any) -> Sequence[Any]:
        fixed, given = blocks[: len(fixed_ports)], blocks[len(fixed_ports) :]
        tile = tile_of((*fixed_ports, *used_ports), blocks, sizes)

        def of_linear(*values: Any) -> list[Any]:
            return pick(used, compute(origin, *merge(linear, values, fixed)))

        examples = [port.zeros(tile) for port in linear_ports]
        return list(jax.linear_transpose(of_linear, *examples)(list(given)))

    return dataclasses.replace(
        job,
        compute=jax.jit(cotangents),  # So that planning and running share one trace.
        inputs=(*fixed_ports, *used_ports),
        outputs=tuple(dataclasses.replace(port, weak_type=False) for port in linear_ports),
        transforms=(*job.transforms, "transpose"),
        held=(
            *((part, len(drop(linear[:n], job.inputs[:n]))) for part, n in job.held),
            (sum(port.nbytes for port in used_ports), len(fixed_ports) + len(used_ports)),
        ),
    )


def _derivative_traits(traits: Traits) -> Traits:
    return traits.made_portable("Derivatives")._replace(pair_seconds=None, lanes=1, blocked=False)
