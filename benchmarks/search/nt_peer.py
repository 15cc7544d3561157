"""The study in neural-tangents, in that library's own environment.

    python nt_peer.py FOLDER IMAGES RESULT.npz

Each depth is one compiled function of the weights and biases, which computes the two kernels once
for all ridges.
"""

import functools
import pathlib
import sys

import jax
import numpy as np
import task

sys.path.insert(0, str(pathlib.Path(__file__).parents[1]))
from peer import load

nt = load()


@functools.partial(jax.jit, static_argnames="depth")
def predictions(x, y, x_val, **point):
    _, _, kernel_fn = task.network(nt.stax, **point)
    train, cross = kernel_fn(x, None, "ntk"), kernel_fn(x_val, x, "ntk")
    return [nt.predict.gp_inference(train, y, ridge)("ntk", cross) for ridge in task.RIDGES]


x, y, x_val, y_val = task.data(sys.argv[1], int(sys.argv[2]))
arrays = jax.device_put((x, y, x_val))
result = task.timed(
    lambda: [
        task.accuracy(y_val, np.asarray(mean))
        for point in task.POINTS
        for mean in predictions(*arrays, **point)
    ]
)
np.savez(sys.argv[3], **result)
