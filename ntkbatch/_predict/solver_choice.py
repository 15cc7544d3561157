"""Chooses the solver and shares the memory limit between its parts. It only decides."""

import bisect
from collections.abc import Callable
from typing import Any, NamedTuple

from ntkbatch._predict.solvers import cholesky, conjugate_gradients, nystrom
from ntkbatch._runtime.memory import MemoryBudgetError, format_bytes

CHOLESKY, CG = "cholesky", "cg"
# The rest is for the allocator, and for the libraries' packing buffers.
_USABLE_SHARE = 0.85
_TILE_SHARE, _USUAL_TILE_BYTES = 0.25, 2**28
INPUT_SHARE = 0.25
"""The inputs stay on the device if they take no more of the limit."""


class Problem(NamedTuple):
    examples: int
    columns: int
    itemsize: int
    limit: int
    """Bytes on one device."""
    limit_origin: str
    held: int = 0
    """Bytes of the training inputs that were copied to the device."""
    least_tile: int = 0
    """What the kernel function is known to need for one pair of examples."""


class Choice(NamedTuple):
    solver: str
    reason: str
    tile_bytes: int
    """The limit for computing kernels."""
    lean: bool = False
    """Whether there is no room to factorize in a wider type than the kernel's."""
    doubles: bool = False
    """Whether there is room to factorize a float64 kernel, as a NumPy function may give."""
    rank: int = 0
    block_bytes: int = 0
    """What the preconditioner asks for at once, beside `tile_bytes`."""


def with_room_for_tiles(attempt: Callable[[Problem], Any], problem: Problem) -> Any:
    """`attempt(problem)`, and again with a larger share for tiles if not even one pair fits."""
    while True:
        try:
            return attempt(problem)
        except MemoryBudgetError as error:
            needed, rest = error.needed_bytes, problem.limit - error.allowed_bytes
            if rest <= 0 or not needed:
                raise
            if needed <= problem.least_tile or needed > problem.limit:
                raise MemoryBudgetError(
                    f"The kernel of one pair of examples needs {format_bytes(needed)}, beside the "
                    f"inputs and the solver, but {problem.limit_origin} allows "
                    f"{format_bytes(problem.limit)} for all. Raise `memory_limit`.",
                    needed + rest,
                    problem.limit,
                ) from error
            problem = problem._replace(least_tile=needed + needed // 16)


def choose(problem: Problem, asked: str) -> Choice:
    count, columns, itemsize, limit, origin, held, _ = problem
    direct, roomy, double = (
        held + cholesky.peak_bytes(count, size, lean) + 6 * 8 * count * columns
        for size, lean in ((itemsize, True), (itemsize, False), (8, False))
    )
    fits = direct <= _USABLE_SHARE * limit
    needs = f"Cholesky needs {format_bytes(direct)} for {count:,} examples"
    if asked == CHOLESKY and not fits:
        raise MemoryBudgetError(
            f"{needs}, and some slack, but {origin} allows {format_bytes(limit)}. Raise "
            '`memory_limit`, or use solver="auto".',
            int(direct / _USABLE_SHARE) + 1,
            limit,
        )
    if fits and asked != CG:
        lean, doubles = roomy > _USABLE_SHARE * limit, double <= _USABLE_SHARE * limit
        return Choice(CHOLESKY, f"{needs}, which {origin} allows.", limit - held, lean, doubles)
    why = f"{CG!r} was asked for." if asked == CG else f"{needs}, more than {origin} allows."
    return _iterative(problem, why)


def _iterative(problem: Problem, why: str) -> Choice:
    count, columns, itemsize, limit, origin, held, least_tile = problem
    tile_bytes = max(min(int(_TILE_SHARE * limit), _USUAL_TILE_BYTES), least_tile)

    def needed(rank: int) -> int:
        vectors = conjugate_gradients.VECTORS * count * columns * itemsize
        return held + tile_bytes + vectors + nystrom.peak_bytes(count, rank, itemsize)

    ranks = range(1, nystrom.best_rank(count) + 1)
    rank = bisect.bisect_right(ranks, limit, key=needed)
    if not rank:
        least = max(int((needed(1) - tile_bytes) / (1 - _TILE_SHARE)) + 1, needed(1))
        raise MemoryBudgetError(
            f"Conjugate gradients need {format_bytes(least)} for {count:,} examples and "
            f"{columns:,} outputs, but {origin} allows {format_bytes(limit)}. Raise "
            "`memory_limit`, or fit fewer outputs at once.",
            least,
            limit,
        )
    # A large model's kernel is slow in small tiles.
    tile_bytes = max(tile_bytes, (limit - needed(rank)) // 2)
    block_bytes = nystrom.block_bytes(count, rank, itemsize)
    return Choice(CG, why, tile_bytes, rank=rank, block_bytes=block_bytes)
