"""What a bug report should say about the installation and the machine."""

import os
import platform
from collections.abc import Callable

import jax

from ntkbatch._backends.cuda import gpu
from ntkbatch._backends.native import library
from ntkbatch._runtime import memory
from ntkbatch._runtime.devices import core_count
from ntkbatch._version import VERSION

_PACKAGES = ("jaxlib", "numpy", "scipy", "zarr", "flax", "equinox", "keras", "tensorflow")
_VARIABLES = ("JAX_", "XLA_", "NTKBATCH_")


def print_environment_info() -> None:
    """Prints versions, devices, free memory and the native library's state, for a bug report.

    It starts JAX's backend, and reports a failure to do so instead of raising it.

    Returns:
        None. The report goes to standard output, a line for each subject.

    Example:
        >>> nb.print_environment_info()  # doctest: +ELLIPSIS
        ntkbatch ...
        python ...
        jax ...
    """
    x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]
    variables = [f"{k}={v}" for k, v in sorted(os.environ.items()) if k.startswith(_VARIABLES)]
    rows = {
        "ntkbatch": VERSION,
        "python": f"{platform.python_version()} on {platform.platform()}",
        "jax": f"{jax.__version__}, x64 {'on' if x64 else 'off'}",
        **_installed(),
        "devices": _or_failure(_devices),
        "host": f"{core_count()} cores, {memory.format_bytes(memory.free_on_host())} free",
        "native": _or_failure(library.state),
        "cuda": _or_failure(gpu.state),
        "variables": " ".join(variables) or "none",
    }
    width = max(map(len, rows))
    print("\n".join(f"{name:{width}}  {value}" for name, value in rows.items()))


def _installed() -> dict[str, str]:
    """Versions by the packages' records, so that none of them is imported."""
    from importlib import metadata  # Slow to import.

    packages = {name: next(iter(metadata.distributions(name=name)), None) for name in _PACKAGES}
    return {name: package.version for name, package in packages.items() if package}


def _or_failure(describe: Callable[[], str]) -> str:
    try:
        return describe()
    except Exception as error:  # JAX has no one type for a backend that does not start.
        return f"failed: {error!r}"


def _devices() -> str:
    local = tuple(jax.local_devices())
    free = memory.format_bytes(memory.free_on(local))
    text = f"{len(local)} x {local[0].device_kind}, {free} free on each"
    if jax.process_count() > 1:
        text += f"; {jax.device_count()} in {jax.process_count()} processes"
    return text
