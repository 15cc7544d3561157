"""JAX's dense decompositions, except that a CPU takes a stack of matrices one at a time.

JAX hands the matrices of a stack to the threads that run programs, and waits for them. When the
programs of several CPU devices all wait so, as under `pmap(vmap(...))`, no thread is left.

NumPy arrays go straight to the BLAS and LAPACK that JAX calls, so that nothing is compiled.
"""

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from ntkbatch._core import compat
from ntkbatch._core.types import AnyArray
from ntkbatch._predict.linalg import threads

_dot = functools.partial(jnp.matmul, precision="highest")


@overload
def matmul(a: Array, b: Array) -> Array: ...
@overload
def matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray: ...
def matmul(a: Any, b: Any) -> AnyArray:
    """Of two matrices. NumPy's own BLAS has other threads, which would spin against LAPACK's."""
    if not _are_numpy(a, b):
        return _dot(a, b)
    (first, flip_first), (second, flip_second) = _by_columns(b.T), _by_columns(a.T)
    gemm = scipy_linalg().get_blas_funcs("gemm", (a, b))
    with threads.for_work(a.size * b.shape[1]):
        return gemm(1, first, second, trans_a=flip_first, trans_b=flip_second).T


def add_product(total: np.ndarray, scale: float, a: object, b: object, **transposes: int) -> None:
    """total += scale a b, in float64 on the host."""
    assert total.flags.f_contiguous
    scipy_linalg().blas.dgemm(scale, a, b, 1, total, overwrite_c=1, **transposes)


def cholesky(matrix: Array) -> Array:
    """The lower factor, from the lower triangle."""
    return _cholesky_p.bind(matrix)[0]


def shifted_cholesky(matrix: Array, shift: Array) -> Array:
    """That of `matrix` with the vector `shift` added to its diagonal. NaN if there is none."""
    if not _are_numpy(matrix, shift):
        return cholesky(matrix + jnp.where(jnp.eye(len(matrix), dtype=bool), shift[:, None], 0))
    shifted = np.array(matrix, order="C")
    shifted[np.diag_indices(len(matrix))] += shift
    potrf = scipy_linalg().get_lapack_funcs("potrf", (shifted,))
    with threads.for_work(len(matrix) ** 3 / 6):
        upper, failure = potrf(shifted.T, overwrite_a=True)
    if failure:
        upper.fill(np.nan)
    return upper.T


def eigh(matrix: Array) -> tuple[Array, Array]:
    """The eigenvalues of a symmetric matrix, in rising order, and its eigenvectors."""
    if _are_numpy(matrix) and matrix.ndim == 2 and np.isfinite(matrix).all():
        with threads.for_work(2 * len(matrix) ** 3):
            return scipy_linalg().eigh((matrix + matrix.T).T / 2, overwrite_a=True, driver="evd")
    values, vectors = _eigh_p.bind((matrix + jnp.swapaxes(matrix, -1, -2)) / 2)
    return values, vectors


@overload
def solve_triangular(a: Array, b: Array, lower: bool, transposed: bool) -> Array: ...
@overload
def solve_triangular(a: np.ndarray, b: np.ndarray, lower: bool, transposed: bool) -> np.ndarray: ...
def solve_triangular(a: Any, b: Any, lower: bool, transposed: bool) -> AnyArray:
    """a⁻¹ b or a⁻ᵀ b, for the `lower` or the upper triangle of `a`."""
    if _are_numpy(a, b) and a.ndim == 2:
        (a, is_flipped), (b, on_right) = _by_columns(a), _by_columns(b)
        lower, transposed = lower != is_flipped, transposed != is_flipped
        trsv, trsm = scipy_linalg().get_blas_funcs(("trsv", "trsm"), (a, b))
        if (
            b.shape == (len(a), 1) and b.size and not on_right
        ):  # trsm would first repack the matrix.
            return trsv(a, b[:, 0], lower=lower, trans=transposed)[:, None]
        with threads.for_work(len(a) * b.size / 2):
            x = trsm(1, a, b, side=on_right, lower=lower, trans_a=transposed != on_right)
        return x.T if on_right else x
    dtype = jnp.result_type(a, b)
    operands = compat.vary_together((a.astype(dtype), b.astype(dtype)))
    return _solve_p.bind(*operands, lower=lower, transposed=transposed)[0]


def cho_solve(a: Array, b: Array, lower: bool) -> Array:
    """(a aᵀ)⁻¹ b if `a` is `lower`, and otherwise (aᵀ a)⁻¹ b."""
    return solve_triangular(a, solve_triangular(a, b, lower, not lower), lower, lower)


@functools.cache
def scipy_linalg() -> ModuleType:
    """Imported when it is first needed, as JAX does, since that takes a while."""
    return importlib.import_module("scipy.linalg")


def _are_numpy(*arrays: object) -> bool:
    return all(type(array) is np.ndarray for array in arrays)


def _by_columns(matrix: Array) -> tuple[Array, bool]:
    """The matrix or its transpose, whichever BLAS can read without a copy, and whether that."""
    return (matrix, False) if np.asarray(matrix).flags.f_contiguous else (matrix.T, True)


def _primitive(name: str, function: Callable[..., Sequence[Array]]) -> Primitive:
    """Of a function of matrices, which have the same leading axes."""
    primitive = Primitive(f"ntkbatch_{name}")
    primitive.multiple_results = True

    def in_turn(*stacks: Array, **params: bool) -> Sequence[Array]:
        if not (lead := stacks[0].shape[:-2]):
            return function(*stacks, **params)
        flat = [x.reshape(math.prod(lead), *x.shape[-2:]) for x in stacks]
        results = lax.map(lambda each: function(*each, **params), flat)
        return [x.reshape(*lead, *x.shape[1:]) for x in results]

    def shapes(*avals: jax.core.ShapedArray, **params: bool) -> Sequence[object]:
        return jax.make_jaxpr(functools.partial(function, **params))(*avals).out_avals

    def batched(
        operands: Sequence[Array], axes: Sequence[int | None], **params: bool
    ) -> tuple[Sequence[Array], list[int]]:
        if axes[0] is None and axes[-1] is not None:  # Further right sides for one matrix.
            b = jnp.moveaxis(operands[1], axes[-1], -1)
            columns = b.reshape(*b.shape[:-2], math.prod(b.shape[-2:]))
            return [primitive.bind(operands[0], columns, **params)[0].reshape(b.shape)], [
                b.ndim - 1
            ]
        results = primitive.bind(*jax.vmap(lambda *x: x, tuple(axes))(*operands), **params)
        return results, [0] * len(results)

    primitive.def_impl(in_turn)
    primitive.def_abstract_eval(shapes)
    compat.register_batching(primitive, batched)
    compat.allow_in_shard_map(primitive)
    mlir.register_lowering(primitive, mlir.lower_fun(function))
    mlir.register_lowering(primitive, mlir.lower_fun(in_turn), platform="cpu")
    return primitive


def _solve(a: Array, b: Array, *, lower: bool, transposed: bool) -> list[Array]:
    return [lax.linalg.triangular_solve(a, b, left_side=True, lower=lower, transpose_a=transposed)]


_cholesky_p = _primitive("cholesky", lambda a: [lax.linalg.cholesky(a, symmetrize_input=False)])
_eigh_p = _primitive("eigh", lambda a: list(jnp.linalg.eigh(a, symmetrize_input=False)))
_solve_p = _primitive("triangular_solve", _solve)


def cholesky_change(lower: Array, d_matrix: Array) -> Array:
    """dL = L Φ(L⁻¹ dA L⁻ᵀ), where Φ keeps the lower triangle and half the diagonal."""
    half = solve_triangular(lower, d_matrix.mT, True, False)
    whitened = solve_triangular(lower, half.mT, True, False)
    return _dot(lower, jnp.tril(whitened) + jnp.tril(whitened, -1)) / 2


def _cholesky_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[list[Array], ...]:
    lower = cholesky(primals[0])
    return [lower], [cholesky_change(lower, tangents[0])]


def _eigh_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[list[Array], ...]:
    values, vectors = _eigh_p.bind(primals[0])
    change = _dot(_dot(vectors.mT, tangents[0]), vectors)
    diagonal = jnp.broadcast_to(jnp.eye(values.shape[-1], dtype=bool), change.shape)
    gaps = jnp.where(diagonal, jnp.inf, values[..., None, :] - values[..., None])
    return [values, vectors], [jnp.diagonal(change, 0, -2, -1), _dot(vectors, change / gaps)]


def _solve_jvp(
    primals: Sequence[Array], tangents: Sequence[Array], *, lower: bool, transposed: bool
) -> tuple[list[Array], ...]:
    (a, b), (d_a, d_b) = primals, tangents
    x = solve_triangular(a, b, lower, transposed)
    if type(d_a) is not ad.Zero:
        d_a = jnp.tril(d_a) if lower else jnp.triu(d_a)
        moved = -_dot(d_a.mT if transposed else d_a, x)
        d_b = moved if type(d_b) is ad.Zero else d_b + moved
    return [x], [solve_triangular(a, d_b, lower, transposed)]


def _solve_transpose(
    cotangents: Sequence[Array], a: Array, _: object, *, lower: bool, transposed: bool
) -> list[Array | None]:
    if type(cotangents[0]) is ad.Zero:
        return [None, None]
    return [None, solve_triangular(a, cotangents[0], lower, not transposed)]


ad.primitive_jvps.update({_cholesky_p: _cholesky_jvp, _eigh_p: _eigh_jvp, _solve_p: _solve_jvp})
ad.primitive_transposes[_solve_p] = _solve_transpose
