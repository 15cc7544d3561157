"""A kernel's largest eigenvalues within the limit: what is held, and where products come from."""

import logging
import math
import operator
from collections.abc import Callable

import jax
import numpy as np

from ntkbatch._core import accuracy, compat
from ntkbatch._core.types import AnyArray
from ntkbatch._engine import lanczos, matvec
from ntkbatch._engine.analysis.tiled_call import Bound
from ntkbatch._engine.jobs import transfer
from ntkbatch._engine.lanczos import Eigenpairs, Subspace
from ntkbatch._engine.planning import planner
from ntkbatch._engine.tiler import Tiler
from ntkbatch._runtime import memory, processes
from ntkbatch._runtime.memory import MemoryBudgetError, format_bytes

logger = logging.getLogger("ntkbatch")
_HELD_SHARE = 0.5
"""Of the limit. The rest is for the kernel's tiles."""
_MOST_DENSE = 1024
_SPARE_VECTORS, _MOST_FREE_VECTORS, _MOST_BLOCKS = 24, 256, 10
_VECTOR_SECONDS = 1e-10
"""What a further vector adds to the time for one pair, on one core."""


def eigh(
    tiler: Tiler,
    args: tuple[object, ...],
    kwargs: dict[str, object],
    k: int,
    tolerance: float | None,
    max_passes: int,
) -> tuple[AnyArray, AnyArray]:
    """Of the kernel `tiler(*args, **kwargs)`. The other arguments are those of the user."""
    if compat.is_tracing():
        raise ValueError(
            "`eigh` cannot run under `jit`, `vmap` or `grad`. Call it outside. The derivative of "
            "the eigenvalue of a vector v is that of `v @ batched.matvec(x, None, v, get)`."
        )
    kernel = _Kernel(tiler, args, kwargs)
    count = _checked_count(k, kernel.side)
    if tolerance is None:
        tolerance = 1e-9 if kernel.dtype.itemsize > 4 else 1e-4
    if not 0 < tolerance < 1:
        raise ValueError(f"`tolerance` must lie between 0 and 1, but is {tolerance}.")
    if operator.index(max_passes) < 2:
        raise ValueError(f"`max_passes` must be at least 2, but is {max_passes}.")
    try:
        found = kernel.largest(count, tolerance, max_passes, int(_HELD_SHARE * kernel.limit))
    except MemoryBudgetError:
        found = kernel.largest(count, tolerance, max_passes, 0)
    logger.info("`eigh` multiplied the kernel %d times.", found.passes)
    if unsettled := np.count_nonzero(~(found.residuals <= tolerance)):
        accuracy.warn(
            f"{unsettled} of {count} eigenvalues have not converged in {found.passes} passes: "
            f"|K v - λ v| is up to {found.residuals.max():.1e} of λ, and the tolerance is "
            f"{tolerance:g}. Raise `max_passes`, or `memory_limit`, which saves passes."
        )
    for vector in found.vectors.T:
        vector *= np.sign(vector[np.abs(vector).argmax()])
    results = found.values.astype(kernel.dtype), found.vectors.reshape(*kernel.rows, count)
    if kernel.bound.tiled.job.untraceable:
        return results
    return jax.tree.map(
        jax.device_put if tiler.options.store_on_device else transfer.to_host, results
    )


def _checked_count(k: int, side: int) -> int:
    try:
        count = operator.index(k)
    except TypeError:
        hint = 'The order is `eigh(x, k, "ntk")`.'
        raise TypeError(f"`k` must be an integer, not {type(k).__name__}. {hint}") from None
    if not 1 <= count <= side:
        raise ValueError(f"`k` must be from 1 to {side:,}, the kernel's side, but is {count:,}.")
    return count


class _Kernel:
    """One symmetric kernel as a matrix. Any further axes, which come in pairs, are flattened."""

    def __init__(self, tiler: Tiler, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        self._tiler, self._call = tiler, (args, kwargs)
        self.bound = tiler.with_store(None).bind(args, kwargs)
        job = self.bound.tiled.job
        if len(job.outputs) != 1:
            raise ValueError(
                f"`eigh` needs one kernel, but the function returns {len(job.outputs)} arrays. "
                'Ask for one, as in `eigh(x, k, "ntk")`.'
            )
        (spec,) = job.outputs
        matvec.require_pairs(job, spec, self.bound.tiled.layout.sizes, "eigh")
        if spec.shape[::2] != spec.shape[1::2] or spec.dtype.kind == "c":
            raise ValueError(
                f"`eigh` needs a real symmetric kernel, but this is {spec.dtype} of shape "
                f"{spec.shape}."
            )
        self.rows, self.side = spec.shape[::2], math.prod(spec.shape[::2])
        self.dtype = np.dtype(np.float64 if spec.dtype.itemsize > 4 else np.float32)
        grid = planner.mesh_for_arrays(job, self.bound.operands)
        spans = tiler.out is not None or (grid is not None and grid.is_multi_process)
        self._is_shared = spans and jax.process_count() > 1
        limit, self._origin = memory.limit(tiler.options.memory_limit, (job.home,))
        if limit != tiler.options.memory_limit:  # Each new limit would be planned anew.
            limit -= limit % 2 ** max(limit.bit_length() - 3, 0)
        self.limit = processes.least(limit) if self._is_shared else limit

    def largest(self, count: int, tolerance: float, max_passes: int, room: int) -> Eigenpairs:
        """It holds no more than `room` bytes beside the tiles, or else the least that it can."""
        side, itemsize = self.side, self.dtype.itemsize
        dense, square = lanczos.dense_bytes(side, count, itemsize), side**2 * itemsize
        if side < (lanczos.LEAST_BLOCKS + 1) * count or (side <= _MOST_DENSE and dense <= room):
            self._require_room(dense, count)
            found = lanczos.dense(self._whole(self.limit), count)
            return found._replace(
                values=self._agreed(found.values), vectors=self._agreed(found.vectors)
            )
        subspace = self._subspace(count, room - square, is_computed=False)
        if square + subspace.peak_bytes(side, itemsize) <= room:
            times = self._held()
        else:
            subspace = self._subspace(count, room, is_computed=self._tiler.out is None)
            held = subspace.peak_bytes(side, itemsize)
            # A triangle's product holds the block, two halves of the result, and their sum.
            self._require_room(held + 4 * side * subspace.width * itemsize, count)
            times = (self._computed if self._tiler.out is None else self._stored)(self.limit - held)
        return lanczos.largest(
            lambda block: _finite(times(block)),
            *(side, self.dtype, count, subspace, tolerance, max_passes, self._agreed),
        )

    def _subspace(self, count: int, room: int, is_computed: bool) -> Subspace:
        """Wider blocks need fewer passes, and cost little beside a slow kernel."""
        seconds = is_computed and self.bound.tiled.job.traits.pair_seconds
        free = min(int((seconds or 0) / _VECTOR_SECONDS), _MOST_FREE_VECTORS)
        free = processes.least(free) if self._is_shared else free
        spare, blocks = max(count // 2, _SPARE_VECTORS, free), _MOST_BLOCKS
        while True:
            subspace = Subspace(count + spare, blocks)
            fits = subspace.peak_bytes(self.side, self.dtype.itemsize) <= room
            if fits and (blocks + 1) * subspace.width <= self.side:
                return subspace
            if blocks > _MOST_BLOCKS // 2 or (not spare and blocks > lanczos.LEAST_BLOCKS):
                blocks -= 1
            elif spare:
                spare = spare * 3 // 4
            else:
                return subspace

    def _require_room(self, needed: int, count: int) -> None:
        if needed > self.limit:
            raise MemoryBudgetError(
                f"{count:,} eigenvectors of a kernel with {self.side:,} rows need "
                f"{format_bytes(needed)}, but {self._origin} allows {format_bytes(self.limit)}. "
                "Raise `memory_limit`, or ask for fewer.",
                needed,
                self.limit,
            )

    def _limited(self, limit: int) -> tuple[Tiler, Bound]:
        tiler = self._tiler.with_options(memory_limit=limit)
        return tiler, tiler.bind(*self._call)

    def _whole(self, limit: int) -> np.ndarray:
        tiler, bound = self._limited(limit)
        (kernel,) = jax.tree.leaves(tiler.run(bound))
        kernel = transfer.to_numpy(kernel)
        order = *range(0, kernel.ndim, 2), *range(1, kernel.ndim, 2)
        matrix = kernel.transpose(order).reshape(self.side, self.side)
        return _finite(matrix.astype(self.dtype, copy=False))

    def _held(self) -> Callable[[np.ndarray], np.ndarray]:
        return self._whole(self.limit).__matmul__

    def _computed(self, limit: int) -> Callable[[np.ndarray], np.ndarray]:
        bound = self._limited(limit)[1]

        def times(block: np.ndarray) -> np.ndarray:
            (product,) = matvec.products(bound, block.reshape(*self.rows, -1), [True])
            return transfer.to_numpy(product).reshape(block.shape)

        return times

    def _stored(self, limit: int) -> Callable[[np.ndarray], np.ndarray]:
        tiler, bound = self._limited(limit)
        (stored,) = jax.tree.leaves(tiler.run(bound))

        def times(block: np.ndarray) -> np.ndarray:
            v, is_symmetric = block.reshape(*self.rows, -1), bound.tiled.job.triangle
            return matvec.stored_product(stored, v, is_symmetric).reshape(block.shape)

        return times

    def _agreed(self, value: np.ndarray) -> np.ndarray:
        """Process 0's, since processors of different kinds may round differently."""
        return processes.gathered(value)[0].copy() if self._is_shared else value


def _finite(array: np.ndarray) -> np.ndarray:
    if not (np.isfinite(array.min()) and np.isfinite(array.max())):
        raise accuracy.NonFiniteError(
            "The kernel has non-finite entries (NaN or infinity). Check the inputs. If they are "
            "finite, it overflowed: scale them down, or enable `jax_enable_x64`."
        )
    return array
