"""Compiles the CUDA source with NVRTC, NVIDIA's compiler as a library, which `jax[cuda]` brings."""

import ctypes
import ctypes.util
import functools
import importlib.util
import pathlib
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_size_t, c_void_p
from typing import NamedTuple

SOURCE = pathlib.Path(__file__).with_name("src") / "kernels.cu"
# As on a CPU: only the multiply-adds written as such are fused, and subnormal numbers are zero.
OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=true")


class CudaError(RuntimeError):
    """The kernels cannot be compiled or loaded here. The message says why."""


class Binary(NamedTuple):
    cubin: bytes
    log: str
    """Each kernel's registers and spills."""


@functools.cache
def load() -> ctypes.CDLL:
    """The one that pip installed beside JAX, or else the system's."""
    packages = importlib.util.find_spec("nvidia")
    folders = packages.submodule_search_locations if packages else None
    paths = (
        path for f in folders or () for path in sorted(pathlib.Path(f).glob("*/lib/libnvrtc.so.*"))
    )
    if path := next(paths, None):
        for builtins in path.parent.glob("libnvrtc-builtins.so.*"):  # It opens this by name.
            ctypes.CDLL(str(builtins))
    if name := str(path) if path else ctypes.util.find_library("nvrtc"):
        return ctypes.CDLL(name)
    raise CudaError(
        "NVRTC, which compiles the CUDA kernels, was not found. Run "
        '`pip install "ntkbatch[cuda]"`, or `pip install nvidia-cuda-nvrtc-cu12`.'
    )


def version() -> str:
    major, minor = ctypes.c_int(), ctypes.c_int()
    load().nvrtcVersion(byref(major), byref(minor))
    return f"{major.value}.{minor.value}"


def build(macros: Sequence[str], capability: int) -> Binary:
    """`macros` are options such as "-DA=1". `capability` is 75 for sm_75."""
    nvrtc, program = load(), c_void_p()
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
                f"NVRTC {version()} did not compile the CUDA kernels for sm_{capability}: {log}"
            )
        return Binary(fetched("CUBIN"), log)
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))
