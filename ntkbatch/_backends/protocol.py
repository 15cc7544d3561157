"""What a backend is: it says whether it can run a program, and at what cost, and runs it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from jax import Array

from ntkbatch._core.types import Shape
from ntkbatch._program.ops import Program


class Workload(NamedTuple):
    """What a program is to be run on, whatever the numbers of examples."""

    example_shape: Shape
    """(*spatial, channels)."""
    dtype: np.dtype
    platform: str
    ntk: bool
    """Whether the NTK is wanted beside the NNGP."""


class Speed(NamedTuple):
    """A rough cost, by which the scheduler ranks tiles."""

    pair_seconds: float
    """The time for one pair of examples on one CPU core."""
    lanes: int
    """Tile sides that are multiples of this waste no vector lanes."""


class Cotangents(NamedTuple):
    """What a backward pass starts from."""

    results: Sequence[Array | None]
    """One for each array that the call gave, or None for zeros."""
    moving: Sequence[bool]
    """For each leaf of the call's arguments, whether its gradient is wanted."""


class BackwardPass(Protocol):
    """The gradients of a backend's calls: one for each leaf of their arguments that is `moving`."""

    cost: float
    """Its rough time, over that of the values."""

    def kernels(
        self, program: Program, x1: Array, x2: Array | None, given: Cotangents
    ) -> list[Array]: ...

    def variances(self, program: Program, x: Array, given: Cotangents) -> list[Array]: ...


class Backend(Protocol):
    """Runs programs whose output has no spatial axes, on inputs (examples, *spatial, channels).

    Inputs and coefficients may be traced, by `jit`, `vmap` or `shard_map`. A program that ends in
    `ops.Weights` is one whose kernels may overflow on the way; `units.plain` makes it ordinary.
    """

    name: str
    """What `backend=` calls it."""
    portable: bool
    """Whether it is plain JAX. If not, the XLA backend gives its derivatives and its exports."""
    backward: BackwardPass | None
    """If there is one, it gives the first derivatives in reverse mode instead."""

    def is_automatic(self, platform: str) -> bool:
        """Whether `backend="auto"` considers it on such a device."""

    def obstacle(self, program: Program, workload: Workload) -> str | None:
        """Why it cannot run `program`, as a sentence, or None if it can."""

    def speed(self, program: Program, workload: Workload) -> Speed:
        """The cost of a program that it can run."""

    def kernels(
        self, program: Program, x1: Array, x2: Array | None, *, ntk: bool, platform: str
    ) -> tuple[Array, Array | None]:
        """The NNGP and, if `ntk`, the NTK, each (n1, n2). `x2=None` means `x1`.

        If the program has readouts, they lie along a leading axis, with its own result last.
        """

    def variances(self, program: Program, x: Array, *, platform: str) -> Array:
        """The NNGP of each example with itself, (n,), for a program with no readouts."""
