"""Finds the GPU and its driver, and loads kernels for it."""

import ctypes
import dataclasses
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_void_p
from typing import NamedTuple

import jax
import numpy as np

from ntkbatch._backends.cuda import nvrtc
from ntkbatch._backends.cuda.nvrtc import CudaError
from ntkbatch._backends.native import library
from ntkbatch._core import compat
from ntkbatch._core.types import Device

TARGET = "ntkbatch_cuda_kernels"
KERNELS = "prepare_call", "fill_tables", "choose_pairs", "run_strips", "run_cells", "write_results"
DRIVER_CALLS = (
    "cuLaunchKernel",
    "cuMemsetD8Async",
    "cuMemcpyDtoHAsync_v2",
    "cuStreamSynchronize",
    "cuGetErrorName",
    "cuStreamGetCtx",
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
)
NO_GPU = "No GPU was found: JAX has no CUDA device in this process."
_OLDEST = 75


class Variant(NamedTuple):
    """What `src/kernels.cu` is compiled for."""

    is_double: int
    ntk: int
    listed: int

    @property
    def macros(self) -> tuple[str, ...]:
        real = "double" if self.is_double else "float"
        settings = f"REAL={real}", f"NTK={self.ntk}", f"LISTED={self.listed}u"
        return tuple(f"-DNTKBATCH_{setting}" for setting in settings)


@dataclasses.dataclass(frozen=True)
class Gpu:
    """This process's GPUs, which are all of one kind."""

    device: Device
    """The first of them."""
    ordinals: tuple[int, ...]
    """The driver's number for each."""
    driver: ctypes.CDLL
    compiler: str
    build: Callable[[Variant], bytes]
    """Code that the driver loads."""


@functools.cache
def find() -> Gpu | str:
    """The GPUs, once XLA has accepted the handler for them; or a sentence on why there are none."""
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:
        return NO_GPU
    capability, *others = {int(device.compute_capability.replace(".", "")) for device in devices}
    if others:
        return "The CUDA kernels need all GPUs of a process to be of one generation."
    if capability < _OLDEST:
        return f"The CUDA kernels need sm_{_OLDEST} or later, and this GPU is sm_{capability}."
    if isinstance(native := library.opened(), str):
        return native
    try:
        driver, cuda = ctypes.CDLL("libcuda.so.1"), c_int()
        _ask(driver, "cuDriverGetVersion", byref(cuda))
        if (major := cuda.value // 1000) < nvrtc.OLDEST_CUDA:
            return f"The CUDA kernels need a driver for CUDA {nvrtc.OLDEST_CUDA} or later."
        compiler = nvrtc.load(major)
        handler = compat.ffi.pycapsule(native.functions.ntkbatch_cuda_handler)
        compat.ffi.register_ffi_target(TARGET, handler, platform="CUDA")
    except (OSError, RuntimeError, ValueError) as error:
        return f"The CUDA kernels cannot start. {error}"
    return Gpu(
        devices[0],
        tuple(device.local_hardware_id for device in devices),
        driver,
        f"NVRTC {nvrtc.version(compiler)}",
        lambda variant: nvrtc.build(compiler, variant.macros, capability).cubin,
    )


def state() -> str:
    """The GPU and the compiler, or why there are no CUDA kernels."""
    gpu = find()
    return gpu if isinstance(gpu, str) else f"{gpu.device.device_kind}, {gpu.compiler}"


def prepare(gpu: Gpu, schedule: np.ndarray, dtype: np.dtype) -> None:
    """Compiles and loads the kernels that a call launches, unless that has been done."""
    variants = np.zeros((4, len(Variant._fields)), np.uint32)
    count = library.require().functions.ntkbatch_cuda_variants(
        schedule.ctypes, dtype.itemsize == 8, variants.ctypes
    )
    with ThreadPoolExecutor(count) as threads:
        list(threads.map(lambda row: _load(gpu, Variant(*row)), variants[:count].tolist()))


def scratch_bytes(schedule: np.ndarray, dtype: np.dtype, n1: int, n2: int) -> int:
    measure = library.require().functions.ntkbatch_cuda_scratch_bytes
    measure.restype = ctypes.c_int64
    return int(measure(schedule.ctypes, dtype.itemsize == 8, *map(ctypes.c_int64, (n1, n2))))


@functools.cache
def _load(gpu: Gpu, variant: Variant) -> None:
    """A CUDA library belongs to no context, so one handle for each kernel serves every GPU."""
    driver, module = gpu.driver, c_void_p()
    _ask(driver, "cuLibraryLoadData", byref(module), gpu.build(variant), *(None, None, 0) * 2)
    kernels = [c_void_p() for _ in KERNELS]
    for kernel, name in zip(kernels, KERNELS, strict=True):
        _ask(driver, "cuLibraryGetKernel", byref(kernel), module, name.encode())
    for ordinal in gpu.ordinals:
        _upload(driver, kernels, ordinal)
    calls: Sequence[c_void_p] = [ctypes.cast(driver[name], c_void_p) for name in DRIVER_CALLS]
    pointers = (c_void_p * (len(calls) + len(kernels)))(*calls, *kernels)
    library.require().functions.ntkbatch_cuda_add(*variant, pointers)


def _upload(driver: ctypes.CDLL, kernels: Sequence[c_void_p], ordinal: int) -> None:
    """Puts kernels in a GPU's primary context, which is XLA's.

    Left to a first launch, that may wait for the GPU while a collective there waits for the launch.
    """
    device, context = c_int(), c_void_p()
    _ask(driver, "cuDeviceGet", byref(device), ordinal)
    _ask(driver, "cuDevicePrimaryCtxRetain", byref(context), device)
    _ask(driver, "cuCtxPushCurrent_v2", context)
    try:
        for kernel in kernels:
            _ask(driver, "cuKernelGetFunction", byref(c_void_p()), kernel)
    finally:
        driver.cuCtxPopCurrent_v2(byref(context))


def _ask(driver: ctypes.CDLL, function: str, *arguments: object) -> None:
    if error := driver[function](*arguments):
        name = ctypes.c_char_p()
        driver.cuGetErrorName(error, byref(name))
        reason = name.value.decode() if name.value else error
        raise CudaError(f"The CUDA driver did not load the kernels: {function} gave {reason}.")
