"""What the scheduler says when nothing fits."""

from ntkbatch._engine.jobs import tiling
from ntkbatch._engine.jobs.job import Job, Tile
from ntkbatch._engine.options import WHOLE
from ntkbatch._engine.planning.resources import Resources
from ntkbatch._runtime.memory import MemoryBudgetError, format_bytes


def advice_for_result(job: Job) -> str:
    if job.outputs and max(len(spec.shape) for spec in job.outputs) > len(job.sizes) + 1:
        return (
            "The result has axes beyond the two of examples: end the network with Flatten or "
            "GlobalAvgPool, so that each pair of examples gives one number."
        )
    if job.transforms:
        return (
            "Raise `memory_limit`, map over fewer values at once, or keep only a score for each "
            "with `sweep(..., reduce=...)`."
        )
    return (
        "Raise `memory_limit`, or send the result to the host with `store_on_device=False`, or "
        "to disk with `out=`."
    )


def result_too_large(job: Job, resources: Resources, resident: int) -> MemoryBudgetError:
    rest = resident - resources.result_bytes
    beside = f", and inputs or cotangents {format_bytes(rest)}" if rest > resident / 20 else ""
    return MemoryBudgetError(
        f"The result would take {format_bytes(resources.result_bytes)} on a device{beside}, but "
        f"{resources.limit_origin} allows {format_bytes(resources.limit)}. "
        f"{advice_for_result(job)}",
        resident,
        resources.limit,
    )


def no_tile_fits(
    job: Job, resources: Resources, strategy: str, tile: Tile, resident: int, scratch: int | None
) -> MemoryBudgetError:
    """For the smallest `tile`. No `scratch` means that the compiler found it too large."""
    if scratch is None:
        advice = 'use strategy="auto"' if strategy == WHOLE else "use smaller examples"
        return MemoryBudgetError(
            f"The device has too little memory to compile a tile of {tiling.name(tile)}. Free "
            f"what else is on it, or {advice}.",
            resources.limit + 1,
            resources.limit,
        )
    needed = resident + scratch
    advice = f"Raise `memory_limit` to at least {format_bytes(1.01 * needed)}"
    if job.obstacle:
        what, advice = "The whole call", f"{advice}. It cannot be tiled, because {job.obstacle}."
    elif strategy == WHOLE:
        what, advice = "The whole call", f'{advice}, or use strategy="auto".'
    else:
        what = "One pair of examples" if tile[:2] == (1, 1) else f"A tile of {tiling.name(tile)}"
        advice += ", or use smaller examples."
    return MemoryBudgetError(
        f"{what} needs {format_bytes(needed)} ({format_bytes(scratch)} of scratch and "
        f"{format_bytes(resident)} for the result and inputs), but {resources.limit_origin} allows "
        f"{format_bytes(resources.limit)}. {advice}",
        needed,
        resources.limit,
    )
