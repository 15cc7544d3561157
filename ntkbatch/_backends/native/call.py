"""The way into the C++ on a CPU."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from ntkbatch._backends.native import library
from ntkbatch._backends.native.ffi_call import Blank
from ntkbatch._backends.native.schedule import Schedule
from ntkbatch._core import compat
from ntkbatch._core.types import AnyArray
from ntkbatch._runtime.devices import core_count


class OnCpu(NamedTuple):
    """A `Handler`. Operands after the third ask for the backward pass; see `src/handler.cc`."""

    instruction_set: int
    cores: int

    @classmethod
    def here(cls) -> "OnCpu":
        return cls(library.instruction_set(), core_count())

    def __call__(
        self, steps: Schedule, job: tuple[int, ...], results: list[Blank], *operands: AnyArray
    ) -> Sequence[Array]:
        coefficients, x1, x2, *backward = operands
        integers = np.concatenate([np.array([*self, *job], np.int32), steps.integers])
        units = steps.unit_table(ntk=bool(job[-1]))
        flags = x1.dtype.itemsize == 8, bool(backward)
        sizes = *coefficients.shape, x1.shape[0], *x2.shape
        scratch_bytes = library.require().functions.ntkbatch_scratch_bytes(
            integers.ctypes.data, units.ctypes.data, *flags, *sizes
        )
        # The scratch is a result, so that XLA allocates it and counts it in `memory_analysis`.
        blanks = [*results, Blank((scratch_bytes,), np.uint8)]
        call = compat.ffi.ffi_call(library.TARGET, blanks, vmap_method="sequential")
        return call(integers, coefficients, x1, x2, units, *backward)
