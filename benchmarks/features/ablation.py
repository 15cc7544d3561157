"""What limits the accuracy of features, by leave-one-out error on training images alone.

It is a small model of the largest run. As there, each column has seven images and one landmark of
the last activation.
"""

from unittest import mock

import images
import jax
import numpy as np
import runs

import ntkbatch as nb
from ntkbatch._features import feature_map
from ntkbatch._features.widths import Widths
from ntkbatch._predict.linalg.normal_equations import NormalEquations, RidgePath

IMAGES, RANK = 7500, 1024
RIDGES = 1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3


def left_out(folder, last=1, inner=1, x64=False, get="nngp", pixels="scaled"):
    """For each ridge, the mean squared error and the accuracy. `last` and `inner` scale work."""

    class Split(Widths):
        effort, tolerance = inner * Widths(RANK).effort, Widths(inner * RANK).tolerance

        def last_landmarks(self, columns, examples):
            return columns

    jax.config.update("jax_enable_x64", x64)
    x, y = images.load(folder, IMAGES, 0, pixels)[:2]
    x = images.padded(x)
    with mock.patch.object(feature_map, "Widths", Split):
        phi = nb.feature_map(runs.NETWORKS["myrtle5"], x, get, rank=last * RANK)
    features, equations = np.asarray(phi(x), float), NormalEquations.empty(phi.rank, y.shape[1])
    equations.add(features, y)
    path = RidgePath(equations, np.multiply(RIDGES, equations.gram.diagonal().sum() / len(x)))
    return {
        f"{ridge:.0e}": (np.mean(errors**2), np.mean((y - errors).argmax(1) == y.argmax(1)))
        for ridge, errors in zip(RIDGES, path.left_out_errors(features, y), strict=True)
    }
