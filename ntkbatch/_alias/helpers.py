"""Private helpers of neural-tangents that users' own layers call. Only the alias offers them."""

import math
from collections.abc import Callable, Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from ntkbatch._network.state import spatial_diagonal, spread


def get_req(f: object, default: Mapping[str, object] | None = None) -> Mapping[str, object] | None:
    """What a `kernel_fn` requires of its input."""
    return getattr(f, "input_req", default)


def get_diagonal(cov: Array | None, diagonal_batch: bool, diagonal_spatial: bool) -> Array | None:
    """The variances, (n, *spatial), in `cov1` or `cov2`."""
    if cov is None:
        return None
    each = cov if diagonal_batch else jnp.moveaxis(jnp.diagonal(cov), -1, 0)
    return each if diagonal_spatial else spatial_diagonal(each, (each.ndim - 1) // 2)


def get_diagonal_outer_prods(
    cov1: Array,
    cov2: Array | None,
    diagonal_batch: bool,
    diagonal_spatial: bool,
    operation: Callable[[Array, Array], Array],
    axis: Sequence[int] = (),
    mask1: Array | None = None,
    mask2: Array | None = None,
) -> tuple[Array, Array, Array]:
    """`operation` of the two variances of each entry of `cov1`, of `nngp` and of `cov2`."""
    if np.size(axis):  # Masks count only in a mean over it.
        raise NotImplementedError(
            "ntkbatch's get_diagonal_outer_prods takes no `axis`. Average the result of "
            "`get_diagonal` yourself, or use `stax.LayerNorm`."
        )

    def paired(first: Array, second: Array, batch: bool) -> Array:
        q1, q2 = (get_diagonal(cov, diagonal_batch, diagonal_spatial) for cov in (first, second))
        assert q1 is not None and q2 is not None
        return operation(*spread(q1, q2, batch=batch, spatial=not diagonal_spatial))

    cov2, full = cov1 if cov2 is None else cov2, not diagonal_batch
    return paired(cov1, cov1, full), paired(cov1, cov2, True), paired(cov2, cov2, full)


def zip_axes(x: Array, start_axis: int = 0, end_axis: int | None = None) -> Array:
    """Turns the axes (H, W, H, W) into (H, H, W, W)."""
    return x.transpose(np.argsort(_by_side(x.ndim, start_axis, end_axis)).tolist())


def unzip_axes(x: Array, start_axis: int = 0, end_axis: int | None = None) -> Array:
    """Turns the axes (H, H, W, W) into (H, W, H, W)."""
    return x.transpose(_by_side(x.ndim, start_axis, end_axis))


def make_2d(x: Array | None, start_axis: int = 0, end_axis: int | None = None) -> Array | None:
    """Turns the axes (H, H, W, W) into (H W, H W)."""
    if x is None:
        return None
    start, end, _ = slice(start_axis, end_axis).indices(x.ndim)
    sides = (math.prod(x.shape[start + side : end : 2]) for side in (0, 1))
    return unzip_axes(x, start, end).reshape(*x.shape[:start], *sides, *x.shape[end:])


def _by_side(ndim: int, start_axis: int, end_axis: int | None) -> list[int]:
    start, end, _ = slice(start_axis, end_axis).indices(ndim)
    if (end - start) % 2:
        raise ValueError(f"Axes {start} to {end} do not come in pairs. Give an even number.")
    return [*range(start), *range(start, end, 2), *range(start + 1, end, 2), *range(end, ndim)]
