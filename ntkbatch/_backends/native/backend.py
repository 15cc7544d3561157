"""The C++ kernels as a `Backend`."""

import math

import numpy as np
from jax import Array

from ntkbatch._backends.native import ffi_call, library, schedule
from ntkbatch._backends.native.steps import UnsupportedError
from ntkbatch._backends.protocol import Speed, Workload
from ntkbatch._program import structure
from ntkbatch._program.ops import Program
from ntkbatch._runtime.devices import core_count

# For one vector of pairs on one core, roughly.
_CELL_SECONDS = {True: 6e-9, False: 3e-9}
_PRODUCT_SECONDS = 0.2e-9


class NativeBackend:
    name = "native"
    portable = False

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
        if x2 is None:
            results = self._run(program, schedule.TRIANGLE, ntk, x1)
        else:
            results = self._run(program, schedule.RECTANGLE, ntk, x1, x2)
        if not structure.readouts(program):
            results = [result[0] for result in results]
        return results[0], results[1] if ntk else None

    def variances(self, program: Program, x: Array, *, platform: str = "cpu") -> Array:
        return self._run(program, schedule.VARIANCES, False, x)[0][0, 0]

    def _run(self, program: Program, job: int, ntk: bool, *inputs: Array) -> list[Array]:
        shape, dtype = inputs[0].shape[1:], inputs[0].dtype
        if (inputs[-1].shape[1:], inputs[-1].dtype) != (shape, dtype):
            raise ValueError(
                f"x1 has {dtype} examples of shape {shape}, and x2 {inputs[-1].dtype} examples of "
                f"shape {inputs[-1].shape[1:]}. Give both one shape and one dtype."
            )
        if obstacle := self.obstacle(program, Workload(shape, dtype, "cpu", ntk)):
            raise ValueError(obstacle)
        steps = schedule.find(program, shape)
        request = ffi_call.Request(library.instruction_set(), core_count(), job, True, ntk)
        flat = (x.reshape(x.shape[0], math.prod(shape)) for x in inputs)
        return ffi_call.call(steps, request, steps.coefficients(program, dtype), *flat)
