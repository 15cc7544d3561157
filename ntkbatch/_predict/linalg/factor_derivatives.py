"""What comes from a Cholesky factor, with derivatives that fit in the factorization's own memory.

The factor L is that of A = K + diag(shift). A derivative through L takes four more matrices of its
type, so each result here has a rule of its own. The rules read L, whose derivative then gives
those of higher order.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ntkbatch._predict.linalg import lapack


def solve(kernel: Array, shift: Array, lower: Array, y: Array) -> Array:
    """A⁻¹ y."""
    fixed = lax.stop_gradient(lower)
    return lax.custom_linear_solve(
        lambda v: jnp.matmul(kernel, v, precision="highest") + shift[:, None] * v,
        y,
        lambda _, b: lapack.cho_solve(fixed, b, lower=True),
        symmetric=True,
    )


@jax.custom_jvp
def log_determinant(kernel: Array, shift: Array, lower: Array) -> Array:
    return 2 * jnp.log(jnp.diagonal(lower)).sum()


@log_determinant.defjvp
def _log_determinant_jvp(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    """tr(A⁻¹ dA)."""
    lower, (d_kernel, d_shift, _) = primals[2], tangents
    inverse = lapack.cho_solve(lower, jnp.eye(len(lower), dtype=lower.dtype), lower=True)
    change = (inverse * d_kernel).sum() + (jnp.diagonal(inverse) * d_shift).sum()
    return log_determinant.fun(*primals), change


@jax.custom_jvp
def single(kernel: Array, shift: Array, lower: Array) -> Array:
    """L, with its derivative in float32: for a factor that is rounded to that type anyway."""
    return lower


@single.defjvp
def _single_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    lower, (d_kernel, d_shift) = primals[2], (x.astype(np.float32) for x in tangents[:2])
    d_matrix = d_kernel + jnp.where(jnp.eye(len(lower), dtype=bool), d_shift[:, None], 0)
    return lower, lapack.cholesky_change(lower.astype(np.float32), d_matrix).astype(lower.dtype)
