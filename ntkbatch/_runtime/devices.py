"""Finding where data will be computed, and what can be done there."""

import operator
import os

import jax

from ntkbatch._core.types import Device


def default_device() -> Device:
    """The device on which JAX computes with data that is committed to none."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)[0]
    return chosen


def device_of(*arrays: object) -> Device:
    """The device that the first committed array among `arrays` is on, or else the default one."""
    for array in arrays:
        if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer):
            continue
        if getattr(array, "committed", False):
            return min(array.sharding.addressable_devices, key=operator.attrgetter("id"))
    return default_device()


def has_float64(platform: str) -> bool:
    """Whether devices of this platform compute in float64. A TPU only emulates a part of it."""
    return platform.lower() not in ("tpu", "metal")


def has_cpu_backend() -> bool:
    """Whether JAX can put arrays and callbacks on the host. Not under `JAX_PLATFORMS=cuda`."""
    try:
        return bool(jax.local_devices(backend="cpu"))
    except RuntimeError:
        return False


def core_count() -> int:
    """How many cores this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
