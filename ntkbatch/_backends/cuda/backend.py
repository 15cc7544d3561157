"""The CUDA kernels as a `Backend`."""

import functools
import warnings

import numpy as np
from jax import Array

from ntkbatch._backends.cuda import gpu, trial
from ntkbatch._backends.cuda.call import on_gpu
from ntkbatch._backends.native import ffi_call, schedule
from ntkbatch._backends.native.steps import UnsupportedError
from ntkbatch._backends.protocol import BackwardPass, Speed, Workload
from ntkbatch._program import structure, units
from ntkbatch._program.ops import Program

HAS_PASSED_ON_A_GPU = False
"""Whether `make test-gpu` has passed on a real one. Until then only `backend="cuda"` takes them."""

# One CPU core's time for what they do to a cell, roughly.
_CELL_SECONDS = {True: 4e-10, False: 2e-10}
_LONGEST_POOLED_SIDE = 2**14


class CudaBackend:
    name = "cuda"
    portable = False
    backward: BackwardPass | None = None

    def is_automatic(self, platform: str) -> bool:
        if not HAS_PASSED_ON_A_GPU or (found := gpu.find()) == gpu.NO_GPU:
            return False
        served = "gpu" if isinstance(found, str) else found.device.platform
        return platform == served and _trusted(found)

    def obstacle(self, program: Program, workload: Workload) -> str | None:
        if isinstance(found := gpu.find(), str):
            return found
        if workload.platform != found.device.platform:
            return f"The CUDA kernels run on GPUs, and the device is a {workload.platform.upper()}."
        if workload.dtype not in (np.float32, np.float64):
            return f"The CUDA kernels compute in float32 or float64, not {workload.dtype}."
        try:
            work = schedule.find(program, workload.example_shape)
        except UnsupportedError as error:
            return str(error).replace("native kernels", "CUDA kernels")
        if work.dense:
            return "The CUDA kernels leave a network with no convolution or pool to XLA's products."
        if structure.dilates(program):
            return "The CUDA kernels have no dilated convolution."
        if structure.pools(program) and max(work.spatial) > _LONGEST_POOLED_SIDE:
            return f"The CUDA kernels pool axes of up to {_LONGEST_POOLED_SIDE:,} positions."
        return trial.failure(found)

    def speed(self, program: Program, workload: Workload) -> Speed:
        cells = schedule.find(program, workload.example_shape).cells
        return Speed(cells * _CELL_SECONDS[workload.ntk] * workload.dtype.itemsize / 4, 1)

    def kernels(
        self, program: Program, x1: Array, x2: Array | None, *, ntk: bool, platform: str = "gpu"
    ) -> tuple[Array, Array | None]:
        return ffi_call.kernels(on_gpu, *units.plain(program, x1, x2, ntk), ntk)

    def variances(self, program: Program, x: Array, *, platform: str = "gpu") -> Array:
        return ffi_call.variances(on_gpu, *units.plain(program, x, None, False)[:2])


@functools.cache
def _trusted(found: gpu.Gpu | str) -> bool:
    """Warns once if not."""
    if failure := found if isinstance(found, str) else trial.failure(found):
        warnings.warn(f"{failure} XLA runs in their place, more slowly.", stacklevel=2)
    return not failure
