"""A quick check of the CUDA kernels on the user's own GPU, before they are trusted with a call."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from ntkbatch._backends.cuda.call import on_gpu
from ntkbatch._backends.cuda.gpu import Gpu
from ntkbatch._backends.native import ffi_call
from ntkbatch._program import ops

_TOLERANCE = 2e-5


@functools.cache
def failure(gpu: Gpu) -> str | None:
    """A sentence on how the kernels failed, or None."""
    try:
        # A new thread is outside whatever transform, mesh and device the caller is in.
        with ThreadPoolExecutor(1) as thread:
            error = thread.submit(_error, gpu).result()
    except (RuntimeError, ValueError) as fault:  # JAX raises either for a handler's fault.
        return f"The CUDA kernels failed their check on this GPU. {fault}"
    if not error <= _TOLERANCE:
        return f"The CUDA kernels failed their check on this GPU, with an error of {error:.0e}."
    return None


def _error(gpu: Gpu) -> float:
    """The largest relative error, on a network that takes every kind of launch."""
    affine, relu = (2.0, 0.0, 2.0, 0.0), ops.ABRelu(0.0, 1.0)
    conv = ops.Affine(*affine, ops.Window((3, 3), (1, 1), "SAME"))
    pool = ops.AvgPool(ops.Window((2, 2), (2, 2), "VALID"))
    program = conv, relu, conv, relu, pool, conv, relu, ops.GlobalAvgPool(), ops.Affine(*affine)
    x = np.random.default_rng(0).random((4, 6, 4, 2), np.float32) - 0.25
    x[3] = 2 * x[0]  # A pair that is computed again in float64.
    run = jax.jit(lambda x: ffi_call.kernels(on_gpu, program, x, None, ntk=True))
    return float(np.abs(np.array(run(jax.device_put(x, gpu.device))) / _reference(x) - 1).max())


def _reference(x: np.ndarray) -> np.ndarray:
    """That network's NNGP and NTK by their definitions (Arora et al. 2019), in float64."""
    k = np.einsum("aijc,bklc->abijkl", x, x, dtype=float) / x.shape[-1]
    both = np.stack([k, 0 * k])
    for layer in range(3):
        n, m = both.shape[-2:]
        padded = np.pad(both, [(0, 0)] * 3 + [(1, 1)] * 4)
        taps = (
            padded[..., i : i + n, j : j + m, i : i + n, j : j + m] for i, j in np.ndindex(3, 3)
        )
        k, t = 2 * np.mean(list(taps), axis=0)
        roots = np.sqrt(np.einsum("aaijij->aij", k))
        scale = np.einsum("aij,bkl->abijkl", roots, roots)
        angle = np.arccos(np.clip(k / scale, -1, 1))
        slope = (np.pi - angle) / (2 * np.pi)
        both = np.stack([scale * np.sin(angle) / (2 * np.pi) + k * slope, (t + k) * slope])
        if layer == 1:
            both = both.reshape(*both.shape[:3], *(n // 2, 2, m // 2, 2) * 2).mean((4, 6, 8, 10))
    k, t = 2 * both.mean((3, 4, 5, 6))
    return np.stack([k, t + k])
