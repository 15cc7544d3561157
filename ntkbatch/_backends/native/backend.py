"""The C++ kernels as a `Backend`."""

import numpy as np
from jax import Array

from ntkbatch._backends.native import ffi_call, library, schedule
from ntkbatch._backends.native.backward import NativeBackward
from ntkbatch._backends.native.call import OnCpu
from ntkbatch._backends.native.steps import UnsupportedError
from ntkbatch._backends.protocol import BackwardPass, Speed, Workload
from ntkbatch._program.ops import Program

# For one vector of pairs on one core, roughly.
_CELL_SECONDS = {True: 6e-9, False: 3e-9}
_PRODUCT_SECONDS = 0.2e-9


class NativeBackend:
    name = "native"
    portable = False
    backward: BackwardPass | None = NativeBackward()

    def is_automatic(self, platform: str) -> bool:
        return True

    def obstacle(self, program: Program, workload: Workload) -> str | None:
        if workload.platform != "cpu":
            device = workload.platform.upper()
            return f"The native kernels run on CPUs, and the device is a {device}."
        if workload.dtype not in (np.float32, np.float64):
            return f"The native kernels compute in float32 or float64, not {workload.dtype}."
        if isinstance(absence := library.load(), str):
            library.announce_absence()
            return absence
        try:
            schedule.find(program, workload.example_shape)
        except UnsupportedError as error:
            return str(error)
        return None

    def speed(self, program: Program, workload: Workload) -> Speed:
        work = schedule.find(program, workload.example_shape)
        seconds = work.cells * _CELL_SECONDS[workload.ntk] + work.products * _PRODUCT_SECONDS
        lanes = library.lanes(workload.dtype)
        return Speed(seconds / lanes, lanes)

    def kernels(
        self, program: Program, x1: Array, x2: Array | None, *, ntk: bool, platform: str = "cpu"
    ) -> tuple[Array, Array | None]:
        return ffi_call.kernels(self._handler(program, x1), program, x1, x2, ntk)

    def variances(self, program: Program, x: Array, *, platform: str = "cpu") -> Array:
        return ffi_call.variances(self._handler(program, x), program, x)

    def _handler(self, program: Program, x: Array) -> ffi_call.Handler:
        if obstacle := self.obstacle(program, Workload(x.shape[1:], x.dtype, "cpu", False)):
            raise ValueError(obstacle)
        return OnCpu.here()
