"""Compiles the CUDA source with NVRTC, NVIDIA's compiler as a library."""

import ctypes
import functools
import importlib.util
import os
import pathlib
from collections.abc import Iterator, Sequence
from ctypes import byref, c_char_p, c_size_t, c_void_p
from typing import NamedTuple

SOURCE = pathlib.Path(__file__).with_name("src") / "kernels.cu"
# As on a CPU: only the multiply-adds written as such are fused, and subnormal numbers are zero.
OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=true")
OLDEST_CUDA = 12
_TOOLKIT = "/usr/local/cuda"


class CudaError(RuntimeError):
    """The kernels cannot be compiled or loaded here. The message says why."""


class Binary(NamedTuple):
    cubin: bytes
    log: str
    """Each kernel's registers and spills."""


@functools.cache
def load(driver_major: int) -> ctypes.CDLL:
    """The newest NVRTC whose code a driver for this major version of CUDA loads.

    A driver loads code from any minor version, but not from a later major one, which another
    package may have installed beside JAX's.
    """
    for major in range(driver_major, OLDEST_CUDA - 1, -1):
        for path in _places(f"libnvrtc.so.{major}"):
            try:
                if path.is_absolute():  # NVRTC opens this one by its name alone.
                    for builtins in path.parent.glob(f"libnvrtc-builtins.so.{major}.*"):
                        ctypes.CDLL(str(builtins))
                return ctypes.CDLL(str(path))
            except OSError:
                continue
    raise CudaError(
        "NVRTC, which compiles the CUDA kernels, was not found for this driver. Run "
        '`pip install "ntkbatch[cuda]"`, or `pip install nvidia-cuda-nvrtc-cu12`.'
    )


def _places(name: str) -> Iterator[pathlib.Path]:
    """Where pip puts a library of CUDA, then the system's search path, then the toolkit's."""
    packages = importlib.util.find_spec("nvidia")
    for folder in (packages and packages.submodule_search_locations) or ():
        yield from sorted(pathlib.Path(folder).glob(f"*/lib/{name}"))
    yield pathlib.Path(name)
    for toolkit in filter(None, [*map(os.environ.get, ("CUDA_HOME", "CUDA_ROOT")), _TOOLKIT]):
        yield pathlib.Path(toolkit, "lib64", name)


def version(nvrtc: ctypes.CDLL) -> str:
    major, minor = ctypes.c_int(), ctypes.c_int()
    nvrtc.nvrtcVersion(byref(major), byref(minor))
    return f"{major.value}.{minor.value}"


def build(nvrtc: ctypes.CDLL, macros: Sequence[str], capability: int) -> Binary:
    """`macros` are options such as "-DA=1". `capability` is 75 for sm_75."""
    program = c_void_p()
    options = [*OPTIONS, *macros, f"--gpu-architecture=sm_{capability}", f"-I{SOURCE.parent}"]
    options += ["--device-as-default-execution-space", "--ptxas-options=-v"]

    def fetched(name: str) -> bytes:
        size = c_size_t()
        getattr(nvrtc, f"nvrtcGet{name}Size")(program, byref(size))
        content = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{name}")(program, content)
        return content.raw

    nvrtc.nvrtcCreateProgram(byref(program), SOURCE.read_bytes(), bytes(SOURCE), 0, None, None)
    try:
        words = (c_char_p * len(options))(*map(str.encode, options))
        failed = nvrtc.nvrtcCompileProgram(program, len(words), words)
        log = fetched("ProgramLog").decode(errors="replace").strip("\0\n")
        if failed:
            raise CudaError(
                f"NVRTC {version(nvrtc)} did not compile the CUDA kernels for sm_{capability}. "
                f'Install a newer one, or pass backend="xla". It said: {log}'
            )
        return Binary(fetched("CUBIN"), log)
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))
