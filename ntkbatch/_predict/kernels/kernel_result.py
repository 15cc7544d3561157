"""What a `kernel_fn` returns: one kernel, taken from it by name and checked."""

from typing import Any

from ntkbatch._core import arrays
from ntkbatch._core.types import Shape


def field(kernels: object, name: str, argument: str) -> object:
    """A kernel from anything with `nngp` or `ntk`. A bare array serves for either."""
    if not any(hasattr(kernels, known) for known in ("nngp", "ntk")):
        return kernels
    if getattr(kernels, name, None) is None:
        raise AttributeError(f"`{argument}` has no `{name}`. Compute it with get=('nngp', 'ntk').")
    return getattr(kernels, name)


def kernel_in(result: object, name: str | None) -> Any:
    """The kernel `name` in a result, or its number in a result that holds those."""
    kernel = result if name is None else field(result, name, "kernel_fn(x1, x2, get)")
    if arrays.is_array(kernel) or isinstance(kernel, int):
        return kernel
    if name is None:
        raise ValueError('With get=None, `kernel_fn(x1, x2)` must return an array. Try get="ntk".')
    raise ValueError(
        f"`kernel_fn` must return one kernel, but returned {type(result).__name__}. End the "
        "network with a single output."
    )


def require_matrix(shape: Shape) -> None:
    if len(shape) != 2:
        raise ValueError(
            f"`fit` needs one number for each pair of examples, but the kernel has shape "
            f"{shape}. End the network with Flatten or GlobalAvgPool, or use `trace_axes`."
        )
