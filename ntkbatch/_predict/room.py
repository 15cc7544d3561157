"""Whether a matrix fits in free memory, for the predictors that have no limit to keep to."""

from ntkbatch._runtime import memory
from ntkbatch._runtime.devices import default_device

_WORTH_CHECKING = 2**26


def has_room(needed: float) -> bool:
    return needed <= _WORTH_CHECKING or memory.has_room(needed, (default_device(),))


def require_room(needed: float, what: str, advice: str) -> None:
    if not has_room(needed):
        free = memory.free_on((default_device(),))
        raise memory.MemoryBudgetError(
            f"{what} needs {memory.format_bytes(needed)}, but {memory.format_bytes(free)} is "
            f"free. {advice}",
            int(needed),
            free,
        )
