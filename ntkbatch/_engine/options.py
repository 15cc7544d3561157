"""The options of `batch`, checked and in one spelling."""

import dataclasses
import operator
from typing import Self

import jax
import numpy as np

from ntkbatch._core.spelling import suggestion
from ntkbatch._runtime.memory import parse_bytes

WHOLE = "whole"
JIT_OF_BATCH = "jit-of-batch"
JIT_BEFORE_BATCH = "jit-before-batch"
BATCH_ONLY = "batch-only"
HOST_LOOPS = (JIT_BEFORE_BATCH, BATCH_ONLY)
_STRATEGIES = ("auto", WHOLE, JIT_OF_BATCH, *HOST_LOOPS)


@dataclasses.dataclass(frozen=True)
class BatchOptions:
    batch_size: int
    device_count: int
    store_on_device: bool
    memory_limit: int | None
    strategy: str
    mesh: jax.sharding.Mesh | None
    to_disk: bool
    progress: bool | None
    """None shows a bar once a call has taken a few seconds."""

    @classmethod
    def checked(
        cls,
        batch_size: object,
        device_count: object,
        store_on_device: object,
        memory_limit: object,
        strategy: object,
        mesh: object,
        to_disk: bool,
        progress: object,
    ) -> Self:
        if mesh is not None and not isinstance(mesh, jax.sharding.Mesh):
            raise TypeError(
                f"`mesh` must be a jax.sharding.Mesh, not {type(mesh).__name__}. Make one with "
                '`jax.make_mesh((jax.device_count(),), ("tiles",))`.'
            )
        options = cls(
            _count("batch_size", batch_size, 0, "0 lets the scheduler choose"),
            _count("device_count", device_count, -1, "-1 uses every local device"),
            _flag("store_on_device", store_on_device, "True or False"),
            None if memory_limit is None else parse_bytes(memory_limit),
            _strategy(strategy),
            mesh,
            to_disk,
            None
            if isinstance(progress, str) and progress.strip().lower() == "auto"
            else _flag("progress", progress, 'True, False or "auto"'),
        )
        if mesh is not None and options.device_count not in (-1, mesh.size):
            raise ValueError(
                f"device_count={device_count} contradicts a mesh of {mesh.size} devices. Give "
                "only one of the two."
            )
        if to_disk and options.strategy in (WHOLE, JIT_OF_BATCH):
            raise ValueError(
                f"`out=` writes tiles as they finish, which strategy={strategy!r} cannot do. "
                f'Use "auto" or "{JIT_BEFORE_BATCH}".'
            )
        return options


def _count(name: str, value: object, least: int, hint: str) -> int:
    try:
        count = operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"`{name}` must be an integer, not {value!r}; {hint}.") from None
    if count < least:
        raise ValueError(f"`{name}` must be at least {least}, not {count}; {hint}.")
    return count


def _flag(name: str, value: object, choices: str) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise ValueError(f"`{name}` must be {choices}, not {value!r}.")
    return bool(value)


def _strategy(name: object) -> str:
    spelling = "-".join(str(name).lower().replace("_", " ").split())
    if spelling in _STRATEGIES:
        return spelling
    raise ValueError(f"{name!r} is not a strategy. {suggestion(spelling, _STRATEGIES)}")
