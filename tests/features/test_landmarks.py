"""The linear algebra of landmarks, against NumPy's dense routines."""

import numpy as np
import pytest

from ntkbatch._features import landmarks


def test_pivots_find_every_cluster_and_no_duplicate():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(40, 60))[np.r_[np.zeros(900, int), np.arange(40)]]
    kernel = points @ points.T
    chosen = landmarks.choose(lambda index: kernel[:, index], np.diag(kernel), 300, rng)
    rows = kernel[:, chosen] @ landmarks.whitening(kernel[np.ix_(chosen, chosen)])
    assert len(chosen) == 40
    np.testing.assert_allclose(rows @ rows.T, kernel, atol=1e-9)


def test_whitening_a_singular_kernel_magnifies_no_rounding():
    points = np.random.default_rng(0).normal(size=(50, 5)).astype(np.float32)
    points[0] = 0
    kernel = points @ points.T
    rows = kernel @ landmarks.whitening(kernel)
    np.testing.assert_allclose(rows @ rows.T, kernel, atol=1e-3)


@pytest.mark.parametrize("shape", [(2000, 20), (20, 50)])
def test_principal_directions_are_the_top_singular_vectors(shape):
    rows = np.random.default_rng(0).normal(size=shape) * 0.8 ** np.arange(shape[1])
    found, expected = landmarks.principal(rows, 5), np.linalg.svd(rows, False)[2][:5]
    np.testing.assert_allclose(found @ found.T, expected.T @ expected, atol=1e-9)
