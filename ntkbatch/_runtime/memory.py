"""Amounts of memory: reading and printing them, and finding how much is free."""

import ctypes
import math
import numbers
import pathlib
import platform
import re
import tracemalloc
from collections.abc import Callable, Iterator

import psutil

from ntkbatch._core.types import Device

_SAFE_SHARE = 0.75
_ASSUMED_FREE = 2**32
_LEAST_TRIMMED = 2**20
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
    if not reports_free(devices):
        unknown = "the default limit of a device that does not report its memory"
        return (int(_SAFE_SHARE * free), unknown) if asked is None else (asked, "`memory_limit`")
    if asked is None:
        return int(_SAFE_SHARE * free), f"the default limit ({_SAFE_SHARE:.0%} of free memory)"
    return (asked, "`memory_limit`") if asked <= free else (free, "free memory")


def numpy_peak(function: Callable[[], object]) -> int:
    """The most bytes that a call holds at once in NumPy's arrays and Python's objects."""
    was_tracing = tracemalloc.is_tracing()
    tracemalloc.start()
    tracemalloc.reset_peak()
    before = tracemalloc.get_traced_memory()[0]
    try:
        function()
        return tracemalloc.get_traced_memory()[1] - before
    finally:
        if not was_tracing:
            tracemalloc.stop()


def free_on_host() -> int:
    """Bytes of RAM that this process can still take."""
    return max(0, min([psutil.virtual_memory().available, *_cgroup_room()]))


def free_on(devices: tuple[Device, ...]) -> int:
    """Bytes that each of these local devices can still take: a low guess, if they do not say."""
    if _shares_ram(devices[0]):
        return free_on_host() // len(devices)
    stats = [device.memory_stats() or {} for device in devices]
    return min(
        s["bytes_limit"] - s.get("bytes_in_use", 0) if s.get("bytes_limit") else _ASSUMED_FREE
        for s in stats
    )


def reports_free(devices: tuple[Device, ...]) -> bool:
    """Whether `free_on` is known. A GPU under the `platform` allocator keeps no statistics."""
    return all(_shares_ram(d) or (d.memory_stats() or {}).get("bytes_limit") for d in devices)


def has_room(needed: float, devices: tuple[Device, ...]) -> bool:
    """False only if `needed` bytes are known not to fit on each of these devices."""
    return not reports_free(devices) or needed <= free_on(devices)


def _shares_ram(device: Device) -> bool:
    return device.platform.lower() in ("cpu", "metal")


def is_exhaustion(error: Exception) -> bool:
    """Whether `error` says that memory ran out, while compiling or while running."""
    text = str(error).lower()
    return isinstance(error, MemoryError) or "resource_exhausted" in text or "out of memory" in text


class Heap:
    """Keeps the process from growing by more than `allowed_bytes` through what a loop has freed.

    glibc holds on to freed blocks of up to 32 MiB, and seldom reuses aligned ones such as XLA's. A
    loop that allocates its scratch again and again would come to hold about eight copies.
    """

    def __init__(self, device: Device, allowed_bytes: int) -> None:
        self._is_used = device.platform == "cpu" and platform.libc_ver()[0] == "glibc"
        self._process = psutil.Process()
        self._allowed = max(allowed_bytes, _LEAST_TRIMMED)
        self._ceiling = self._resident() + self._allowed

    def trim(self) -> None:
        """To be called before each allocation of the scratch."""
        if self._resident() > self._ceiling:
            ctypes.CDLL(None).malloc_trim(0)
            if (left := self._resident()) > self._ceiling + self._allowed:  # Not the loop's doing.
                self._ceiling = left + self._allowed

    def _resident(self) -> int:
        """Without the pages of files, such as an input that is read through a memory map."""
        if not self._is_used:
            return 0
        pages = self._process.memory_info()
        return pages.rss - pages.shared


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
