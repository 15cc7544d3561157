"""Finds and loads the compiled library, and picks the instruction set."""

import ctypes
import functools
import importlib
import logging
import os
import pathlib
from typing import NamedTuple

import jax
import numpy as np

from ntkbatch._core import compat

TARGET = "ntkbatch_kernels"
_INTERFACE = 8
_REINSTALL = "install ntkbatch again (`pip install --force-reinstall --no-deps --no-cache-dir ...`)"


class Activation(NamedTuple):
    """An activation as the C++ knows it."""

    code: int
    parameters: int
    columns: int
    """How many values it keeps for each position of each example."""
    sensitivity: int
    degree: int = 0
    data: bytes = b""


TO_COVARIANCE, TO_DISTANCE, TO_ANGLE = range(3)
LINEAR, RECTIFIER = Activation(0, 0, 0, TO_COVARIANCE), Activation(1, 2, 1, TO_ANGLE)


class Library(NamedTuple):
    """The loaded library."""

    path: str
    functions: ctypes.CDLL
    instruction_sets: tuple[str, ...]
    """Those that this processor runs, fastest first."""
    activations: dict[str, Activation]
    """Those of `src/activations.h`, by name."""


def _find(name: str) -> pathlib.Path | None:
    # An editable install keeps what was built apart from the sources, on the package's path.
    folders = importlib.import_module("ntkbatch._backends.native").__path__
    return next((path for folder in folders if (path := pathlib.Path(folder, name)).exists()), None)


def _open() -> Library | str:
    path = os.environ.get("NTKBATCH_NATIVE_LIBRARY") or _find("libntkbatch.so")
    if path is None:
        log = _find("build_failure.txt")
        if log is None:
            return "The native library is not built. Run `pip install .` in ntkbatch's sources."
        fault = log.read_text(errors="replace").partition("\n")[0]
        return (
            f"The native library was not built, because {fault} at installation (see {log}). "
            f"Install GCC or Clang, then {_REINSTALL}."
        )
    try:
        functions = ctypes.CDLL(os.fspath(path))
        interface = functions.ntkbatch_interface()
    except (OSError, AttributeError) as error:
        return f"The native library does not load ({error}). To rebuild it, {_REINSTALL}."
    if interface != _INTERFACE:
        return f"The native library {path} is from another version. To rebuild it, {_REINSTALL}."

    functions.ntkbatch_instruction_set.restype = ctypes.c_char_p
    functions.ntkbatch_scratch_bytes.restype = ctypes.c_int64
    pointers, flags, sizes = [ctypes.c_void_p] * 2, [ctypes.c_int] * 2, [ctypes.c_int64] * 5
    functions.ntkbatch_scratch_bytes.argtypes = [*pointers, *flags, *sizes]
    names: list[str] = []
    while name := functions.ntkbatch_instruction_set(len(names)):
        names.append(name.decode())
    return Library(os.fspath(path), functions, tuple(names), _activations(functions))


opened = functools.cache(_open)
"""The library, or a sentence on why there is none."""


@functools.cache
def load() -> Library | str:
    """The same, once XLA has accepted its handler for CPUs."""
    if isinstance(library := _open(), str):
        return library
    try:
        # Registered before the backend starts, a handler that XLA refuses would stop it starting.
        jax.local_devices(backend="cpu")
        handler = compat.ffi.pycapsule(library.functions.ntkbatch_handler)
        compat.ffi.register_ffi_target(TARGET, handler, platform="cpu")
    except (RuntimeError, ValueError) as error:
        return (
            f"JAX {jax.__version__} does not accept the native library ({error}). Enable JAX's "
            "CPU platform if it is off, or else upgrade ntkbatch."
        )
    return library


def _activations(functions: ctypes.CDLL) -> dict[str, Activation]:
    describe = functions.ntkbatch_activation
    describe.restype = ctypes.c_char_p
    counts = (ctypes.c_int * 3)()
    listed: dict[str, Activation] = {}
    while name := describe(len(listed), counts):
        parameters, columns, sensitivity = counts
        code = RECTIFIER.code + 1 + len(listed)
        # Like a rectifier, each also keeps the root of its input's variance.
        listed[name.decode()] = Activation(code, parameters, 1 + columns, sensitivity)
    return listed


@functools.cache
def announce_absence() -> None:
    """If there is no library, says so, once in a process."""
    if isinstance(reason := load(), str):
        message = "ntkbatch runs on XLA alone, which is slower on a CPU. %s"
        logging.getLogger("ntkbatch").warning(message, reason)


def state() -> str:
    """The library's path and instruction sets, or why there is none."""
    library = load()
    if isinstance(library, str):
        return library
    return f"{library.path} ({', '.join(library.instruction_sets)})"


def require() -> Library:
    library = opened()
    if isinstance(library, str):
        raise RuntimeError(library)
    return library


def instruction_set() -> int:
    """The place in `Library.instruction_sets` of the one to use."""
    available = require().instruction_sets
    name = os.environ.get("NTKBATCH_INSTRUCTION_SET") or available[0]
    if name not in available:
        raise ValueError(
            f"NTKBATCH_INSTRUCTION_SET is {name!r}, which this processor or build does not run. "
            f"Unset it, or choose from {', '.join(available)}."
        )
    return available.index(name)


def lanes(dtype: np.dtype) -> int:
    """How many pairs of examples one vector holds."""
    return int(require().functions.ntkbatch_lanes(instruction_set(), dtype.itemsize == 8))
