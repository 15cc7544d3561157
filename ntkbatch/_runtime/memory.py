"""Amounts of memory: reading and printing them, and finding how much is free."""

import math
import numbers
import pathlib
import re
from collections.abc import Iterator

import psutil

from ntkbatch._core.types import Device

_SAFE_SHARE = 0.75
_PREFIXES = "kmgtpe"
_AMOUNT = re.compile(r"(\d[\d_]*\.?\d*(?:e[+-]?\d+)?|\.\d+)\s*(?:([kmgtpe])(i?))?(?:b|bytes?)?")
_CGROUP_ROOT = pathlib.Path("/sys/fs/cgroup")
_OWN_CGROUPS = pathlib.Path("/proc/self/cgroup")


class MemoryBudgetError(MemoryError):
    """Nothing fits. Raised before any large allocation.

    Attributes:
        needed_bytes: The least memory with which the call could run.
        allowed_bytes: The memory that it was allowed.

    Example:
        >>> kernel_fn = stax.serial(stax.Dense(1), stax.Relu(), stax.Dense(1)).kernel_fn
        >>> batched = nb.batch(kernel_fn, device_count=1, memory_limit="1MiB")
        >>> try:
        ...     batched(jnp.ones((1000, 3)), None, "ntk")
        ... except nb.MemoryBudgetError as error:
        ...     print(error.needed_bytes >= 4 * 1000**2, error.allowed_bytes)
        True 1048576
    """

    def __init__(self, message: str, needed_bytes: int = 0, allowed_bytes: int = 0) -> None:
        super().__init__(message)
        self.needed_bytes = needed_bytes
        self.allowed_bytes = allowed_bytes


def parse_bytes(amount: object) -> int:
    """Bytes in a number, or in text such as "2GiB" (powers of 1024) or "500 mb" (of 1000)."""
    advice = 'Give a positive number of bytes, or text such as "2GiB" or "500 MB".'
    if isinstance(amount, str):
        match = _AMOUNT.fullmatch(amount.strip().lower())
        if not match:
            raise ValueError(f"memory_limit={amount!r} is not an amount of memory. {advice}")
        number, prefix, binary = match.groups()
        power = _PREFIXES.index(prefix) + 1 if prefix else 0
        count = float(number) * (1024 if binary else 1000) ** power
    elif isinstance(amount, numbers.Real) and not isinstance(amount, bool):
        count = float(amount)
    else:
        raise TypeError(f"memory_limit={amount!r} is not an amount of memory. {advice}")
    if not 1 <= count < math.inf:
        raise ValueError(f"memory_limit={amount!r} is out of range. {advice}")
    return int(count)


def format_bytes(count: float) -> str:
    power = min(int(math.log2(max(count, 1))) // 10, len(_PREFIXES))
    if power == 0:
        return f"{count:.0f} B"
    value = count / 1024**power
    digits = f"{value:.0f}" if value >= 100 else f"{value:.3g}"
    return f"{digits} {_PREFIXES[power - 1].upper()}iB"


def limit(asked: int | None, devices: tuple[Device, ...]) -> tuple[int, str]:
    """The bytes that a call may take on each device, and what sets them."""
    free = free_on(devices)
    if asked is None:
        return int(_SAFE_SHARE * free), f"the default limit ({_SAFE_SHARE:.0%} of free memory)"
    return (asked, "`memory_limit`") if asked <= free else (free, "free memory")


def free_on_host() -> int:
    """Bytes of RAM that this process can still take."""
    return max(0, min([psutil.virtual_memory().available, *_cgroup_room()]))


def free_on(devices: tuple[Device, ...]) -> int:
    """Bytes that each of these local devices can still take."""
    if devices[0].platform == "cpu":
        return free_on_host() // len(devices)  # Virtual CPU devices share the RAM.
    stats = [device.memory_stats() or {} for device in devices]
    rooms = [s["bytes_limit"] - s.get("bytes_in_use", 0) for s in stats if "bytes_limit" in s]
    return min(rooms) if rooms else free_on_host() // len(devices)


def _cgroup_room() -> Iterator[int]:
    """The room under each control group above this process: containers and Slurm set these."""
    try:
        lines = _OWN_CGROUPS.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root, names = _CGROUP_ROOT, ("memory.max", "memory.current", "inactive_file")
        elif "memory" in controllers.split(","):
            root = _CGROUP_ROOT / "memory"
            names = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
        else:
            continue
        group = pathlib.PurePosixPath(path.lstrip("/"))
        for folder in (root / level for level in (group, *group.parents)):
            try:
                limit, used = (int((folder / name).read_text()) for name in names[:2])
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            except (OSError, ValueError):  # No such level, or a limit of "max".
                continue
            yield limit - used + int(stats.get(names[2], 0))
