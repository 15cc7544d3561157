"""`batch`: a kernel function that computes in tiles, within a memory limit."""

import os
import pathlib
from collections.abc import Callable

import jax
import numpy as np

from ntkbatch._core import arrays, compat
from ntkbatch._core.types import AnyArray, PyTree
from ntkbatch._engine import eigh, matvec
from ntkbatch._engine.disk import store
from ntkbatch._engine.options import BatchOptions
from ntkbatch._engine.planning import planner
from ntkbatch._engine.planning.plan import Plan
from ntkbatch._engine.running import execution
from ntkbatch._engine.tiler import Tiler


def batch(
    kernel_fn: Callable[..., object],
    batch_size: int = 0,
    device_count: int = -1,
    store_on_device: bool = True,
    *,
    memory_limit: int | float | str | None = None,
    strategy: str = "auto",
    mesh: jax.sharding.Mesh | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool | str = "auto",
) -> "BatchedKernel":
    """Returns `kernel_fn` computed in tiles, which a scheduler chooses from measured memory.

    It composes with `jit`, `vmap`, `pmap` and `grad`, and keeps to the limit under them.

    Args:
        kernel_fn: Any `f(x1, x2, *args, **kwargs)` in which an entry of the result depends on its
            own two examples alone. A keyword given as `(for_x1, for_x2)` is sliced with the data.
        batch_size: An upper bound on the side of a tile. 0 leaves it to the scheduler.
        device_count: How many local devices to use: -1 for all, 0 or 1 for one.
        store_on_device: If false, the result is an array on the CPU and does not count against
            the limit.
        memory_limit: Bytes, or text such as "2GiB", for all that the call allocates on each
            device, scratch and result. By default, three quarters of what is free.
        strategy: "auto", "whole", "jit-of-batch", "jit-before-batch" or "batch-only".
        mesh: Devices to spread tiles and mapped values over, on one machine or several.
        out: The path of a Zarr store to write tiles to. The same call again resumes.
        progress: Whether to show a bar. "auto" does once a call has taken a few seconds.

    Returns:
        A function with the arguments and the values of `kernel_fn`, and the methods `plan`,
        `matvec` and `eigh`.

    Raises:
        MemoryBudgetError: From the returned function, if not even one pair of examples fits.

    Example:
        >>> _, _, kernel_fn = stax.serial(stax.Dense(512), stax.Relu(), stax.Dense(1))
        >>> batched = nb.batch(kernel_fn, memory_limit="64MiB")
        >>> batched(jnp.ones((5, 3)), jnp.ones((4, 3)), "ntk").shape
        (5, 4)
    """
    if not callable(kernel_fn):
        hint = "Pass the network's `kernel_fn`, the last of its three functions."
        raise TypeError(f"`batch` needs a function, not {type(kernel_fn).__name__}. {hint}")
    options = BatchOptions.checked(
        batch_size,
        device_count,
        store_on_device,
        memory_limit,
        strategy,
        mesh,
        out is not None,
        progress,
    )
    return BatchedKernel(kernel_fn, options, None if out is None else store.checked_path(out))


class BatchedKernel:
    """What `batch` returns. Call it as you would the kernel function."""

    def __init__(
        self, kernel_fn: Callable[..., object], options: BatchOptions, out: pathlib.Path | None
    ) -> None:
        self.__wrapped__ = kernel_fn
        self.__name__ = getattr(kernel_fn, "__name__", "kernel_fn")
        self._tiler = Tiler(kernel_fn, options, out)

    def __call__(self, *args: object, **kwargs: object) -> PyTree:
        return self._tiler(*args, **kwargs)

    def matvec(self, x1: object, x2: object, v: object, *args: object, **kwargs: object) -> PyTree:
        """The kernel times `v`, without ever holding the kernel. It is differentiable.

        Args:
            x1: The first set of examples.
            x2: The second set. None means the first again.
            v: An array of shape (n2, ...). For a kernel with further axes in pairs, such as
                (n1, n2, a, a), of shape (n2, a, ...).
            *args: With `kwargs`, what else the kernel function takes, such as `get`.

        Returns:
            An array of shape (n1, ...), or one for each kernel that was asked for.

        Example:
            >>> batched, x = nb.batch(lambda a, b: a @ b.T), jnp.ones((3, 2))
            >>> batched.matvec(x, x, jnp.ones(3)).tolist()
            [6.0, 6.0, 6.0]
        """
        bound = self._tiler.with_store(None).bind((x1, x2, *args), kwargs)
        layout = bound.tiled.layout
        v = arrays.as_examples(v, "v", one_input=True)
        if not arrays.is_array(v):
            raise TypeError(f"`v` must be an array, but is {type(v).__name__}.")
        return layout.assemble(matvec.products(bound, v, [True] * len(layout.ports)), None)

    def eigh(
        self,
        x: object,
        k: int,
        *args: object,
        tolerance: float | None = None,
        max_passes: int = 100,
        **kwargs: object,
    ) -> tuple[AnyArray, AnyArray]:
        """The `k` largest eigenvalues of the kernel of `x`, and their eigenvectors.

        It keeps to the memory limit, which need not have room for the kernel. It cannot run under
        `jit`, `vmap` or `grad`.

        Args:
            x: The examples.
            k: How many eigenvalues, from 1 to the kernel's side.
            *args: With `kwargs`, what else the kernel function takes, such as `get`.
            tolerance: It stops when the length of each K v - λ v is below this share of λ, or is
                down to rounding. By default 1e-4, or for a float64 kernel 1e-9.
            max_passes: The most products with the kernel that it may take.

        Returns:
            The eigenvalues in falling order, of shape (k,), and their orthonormal eigenvectors as
            columns, of shape (n, k). For a kernel of shape (n, n, a, a) those are (n, a, k).

        Raises:
            MemoryBudgetError: If about a dozen arrays like the eigenvectors do not fit.

        Warns:
            AccuracyWarning: If it has not converged after `max_passes`.

        Example:
            >>> x = jnp.diag(jnp.array([1.0, 3.0, 2.0]))
            >>> values, vectors = nb.batch(lambda a, b: a @ b.T).eigh(x, 2)
            >>> values.tolist(), vectors.shape
            ([9.0, 4.0], (3, 2))
        """
        return eigh.eigh(self._tiler, (x, None, *args), kwargs, k, tolerance, max_passes)

    def plan(self, *args: object, **kwargs: object) -> Plan:
        """How the call with these arguments would run, without computing the kernel.

        Arrays may be given as `jax.ShapeDtypeStruct`, and then count as on the host. This plans
        for the call alone: the plan for a call under `vmap` or `grad` is made later, and
        goes to the logger "ntkbatch".

        Returns:
            The `Plan`: its strategy, its tile, and the memory that it takes.

        Example:
            >>> x = jax.ShapeDtypeStruct((100, 3), "float32")
            >>> nb.batch(stax.Dense(1).kernel_fn, 10, device_count=1).plan(x, None, "ntk").tile
            (10, 10)
        """
        args, kwargs = jax.tree.map(_stand_in, (args, kwargs))
        bound = self._tiler.bind(args, kwargs, runs=False)
        with compat.outside_transforms():
            prepared = planner.for_arrays(bound.tiled.job, bound.operands)
        if not self._tiler.options.store_on_device and self._tiler.out is None:
            execution.require_host_room(bound.tiled.job)
        return prepared.plan

    def __repr__(self) -> str:
        return f"batch({self.__wrapped__!r})"


def tiler_of(kernel_fn: Callable[..., object]) -> Tiler:
    """What runs a batched function, or any other with the defaults of `batch`."""
    return (kernel_fn if isinstance(kernel_fn, BatchedKernel) else batch(kernel_fn))._tiler


def _stand_in(value: object) -> object:
    """For a `ShapeDtypeStruct`, an array that takes no memory."""
    if not isinstance(value, jax.ShapeDtypeStruct):
        return value
    return np.broadcast_to(np.ones((), value.dtype), value.shape)
