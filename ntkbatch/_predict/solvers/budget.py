"""The memory that a solver may use, and what it is for."""

from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar

from ntkbatch._predict.kernels.source import Source
from ntkbatch._runtime import memory, processes
from ntkbatch._runtime.devices import default_device
from ntkbatch._runtime.memory import MemoryBudgetError, format_bytes

FACTORING_SHARE = 0.85
"""Of the limit. The rest is for the allocator, and for the libraries' packing buffers."""
_Result = TypeVar("_Result")


class Budget(NamedTuple):
    examples: int
    columns: int
    itemsize: int
    limit: int
    """Bytes on one device."""
    limit_origin: str
    resident: int = 0
    """Bytes that are on the device already, and count against the limit."""
    least_tile: int = 0
    """What the kernel function is known to need for one pair of examples."""
    rank: int = 0
    """The most features, for the solver that has them."""

    @classmethod
    def of(cls, source: Source, columns: int = 1) -> Self:
        limit, origin = memory.limit(source.options.memory_limit, (default_device(),))
        if limit != source.options.memory_limit:
            # Free memory moves all the time, and each new limit is planned and compiled anew.
            limit -= limit % 2 ** max(limit.bit_length() - 3, 0)
        limit = processes.least(limit) if source.is_shared else limit
        return cls(source.count, columns, source.itemsize, limit, origin)


def with_room_for_tiles(attempt: Callable[[Budget], _Result], budget: Budget) -> _Result:
    """`attempt(budget)`, and again with a larger share for tiles if not even one pair fits."""
    while True:
        try:
            return attempt(budget)
        except MemoryBudgetError as error:
            needed, rest = error.needed_bytes, budget.limit - error.allowed_bytes
            if rest <= 0 or not needed:
                raise
            if needed <= budget.least_tile or needed > budget.limit:
                raise MemoryBudgetError(
                    f"The kernel of one pair of examples needs {format_bytes(needed)}, beside the "
                    f"inputs and the solver, but {budget.limit_origin} allows "
                    f"{format_bytes(budget.limit)} for all. Raise `memory_limit`.",
                    needed + rest,
                    budget.limit,
                ) from error
            budget = budget._replace(least_tile=needed + needed // 16)
