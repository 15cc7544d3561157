"""The native backend, called directly on a program."""

import jax
import numpy as np

from ntkbatch._backends.native.backend import NativeBackend
from ntkbatch._backends.protocol import Workload
from ntkbatch._program import structure

BACKEND = NativeBackend()


def _as_lowered(program, *sets):
    if not structure.flattens_first(program):
        return sets
    return jax.tree.map(lambda x: x.reshape(len(x), np.prod(x.shape[1:])), sets)


def kernels(program, x1, x2, **options):
    return BACKEND.kernels(program, *_as_lowered(program, x1, x2), **options)


def variances(program, x, **options):
    return BACKEND.variances(program, *_as_lowered(program, x), **options)


def obstacle(program, shape, dtype):
    return BACKEND.obstacle(program, Workload(shape, np.dtype(dtype), "cpu", True))
