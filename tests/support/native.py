"""The native backend, called directly on a program."""

import numpy as np

from ntkbatch._backends.native.backend import NativeBackend
from ntkbatch._backends.protocol import Workload

BACKEND = NativeBackend()
kernels, variances = BACKEND.kernels, BACKEND.variances


def obstacle(program, shape, dtype):
    return BACKEND.obstacle(program, Workload(shape, np.dtype(dtype), "cpu", True))
