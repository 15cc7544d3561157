"""Comparing kernels, and finding the backends that can compute them."""

import jax
import numpy as np

from ntkbatch._backends import dispatch

TOLERANCE = {"float32": 1e-5, "float64": 1e-9}


def assert_close(found, expected, tolerance=None, scale=None):
    """Equal trees of finite arrays. Each entry may be off by `tolerance` times its own scale.

    `scale` is for entries that are differences of larger numbers, and gives the size of those.
    """
    if not all(isinstance(tree, np.ndarray | jax.Array) for tree in (found, expected)):
        if jax.tree.structure(found) == jax.tree.structure(expected):
            for pair in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
                assert_close(*map(np.asarray, pair), tolerance, scale)
            return
        assert any(hasattr(tree, "shape") for tree in (found, expected)), "The trees differ."
    found, expected = np.asarray(found), np.asarray(expected)
    assert found.shape == expected.shape
    if tolerance is None:
        tolerance = 1e-10 if found.dtype == np.float64 else 1e-5
    found, expected = (x.astype(np.result_type(x, float)) for x in (found, expected))
    assert np.isfinite(found).all()
    scales = np.maximum(np.abs(expected), entry_scales(expected) if scale is None else scale)
    errors = np.abs(found - expected)
    if not (errors <= tolerance * scales).all():
        shares = errors / np.maximum(scales, np.finfo(float).tiny)
        worst = np.unravel_index(np.argmax(shares), shares.shape)
        raise AssertionError(
            f"Entry {tuple(map(int, worst))} is {found[worst]} for {expected[worst]}: off by "
            f"{shares[worst]:.1e} of its scale, {scales[worst]:.3g}, and {tolerance:.1e} passes."
        )


def entry_scales(array):
    """The size that each entry's row and column give it, however its own terms cancel.

    For a kernel that is about sqrt(K[i, i] K[j, j]), so a small example is held to its own size.
    For a vector it is the entry itself.
    """
    sizes = np.abs(array)
    largest = scales = sizes.max(initial=0)
    for axis in range(array.ndim if largest else 0):
        others = tuple(other for other in range(array.ndim) if other != axis)
        scales = scales * (sizes.max(others, keepdims=True) / largest)
    return scales


def serving(kernel_fn, *args, **options):
    """The backends that can serve this call here. The reference rules always can."""
    found = ["reference"]
    for backend in reversed(dispatch.BACKENDS):
        try:
            kernel_fn._traits(*args, backend=backend, **options)
        except ValueError as error:
            if "cannot serve" not in str(error):
                raise
        else:
            found.append(backend)
    return found
