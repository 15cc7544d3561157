"""The way into the CUDA kernels, for the primitive that the native kernels use."""

from collections.abc import Sequence

import numpy as np
from jax import Array

from ntkbatch._backends.cuda import gpu
from ntkbatch._backends.native.ffi_call import Blank
from ntkbatch._backends.native.schedule import Schedule
from ntkbatch._core import compat


def on_gpu(
    schedule: Schedule, job: tuple[int, ...], results: list[Blank], *operands: Array
) -> Sequence[Array]:
    """An `ffi_call.Handler`. It compiles the kernels at their first use."""
    _, x1, x2 = operands
    integers = np.concatenate([np.array([0, 0, *job], np.int32), schedule.integers])
    if isinstance(found := gpu.find(), str):
        raise gpu.CudaError(found)
    gpu.prepare(found, integers, x1.dtype)
    scratch = Blank((gpu.scratch_bytes(integers, x1.dtype, len(x1), len(x2)),), np.uint8)
    call = compat.ffi.ffi_call(gpu.TARGET, [*results, scratch])
    # The kernels read the operand, and the host the attribute.
    return call(integers, *operands, schedule=integers)
