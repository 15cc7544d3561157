"""What limits the accuracy of features, by leave-one-out error on training images alone.

It is a small model of the largest run. As there, each column has seven images and one landmark of
the last activation.
"""

from unittest import mock

import jax
import numpy as np
import runs

import ntkbatch as nb
from ntkbatch._features import feature_map
from ntkbatch._features.widths import Widths

IMAGES, RANK = 7500, 1024
RIDGES = 1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3


def left_out(folder, last=1, inner=1, x64=False, get="nngp", centred=False):
    """For each ridge, the mean squared error and the accuracy. `last` and `inner` scale work."""

    class Split(Widths):
        effort, tolerance = inner * Widths(RANK).effort, Widths(inner * RANK).tolerance

        def last_landmarks(self, columns, examples):
            return columns

    jax.config.update("jax_enable_x64", x64)
    x, y = runs.data(folder, IMAGES, 0)[:2]
    if centred:
        x = x - x.mean()
    with mock.patch.object(feature_map, "Widths", Split):
        phi = nb.feature_map(runs.NETWORKS["myrtle5"], x, get, rank=last * RANK)
    features = np.asarray(phi(x), float)
    values, vectors = np.linalg.eigh(features.T @ features)
    rotated, scores = features @ vectors, {}
    for ridge in RIDGES:
        scaled = rotated / (values + ridge * values.sum() / len(x))
        leverages = (scaled * rotated).sum(1, keepdims=True)
        errors = (y - scaled @ (rotated.T @ y)) / (1 - leverages)
        is_right = (y - errors).argmax(1) == y.argmax(1)
        scores[f"{ridge:.0e}"] = np.mean(errors**2), is_right.mean()
    return scores
