"""The benchmark's networks, written once over the few operations that JAX and PyTorch both have."""

import itertools
import time
from typing import Any, NamedTuple

import numpy as np

# A program is timed at least this often, and again until this many seconds are spent.
REPEATS, PATIENCE = 3, 2.0


def mlp(ops, params, x):
    for w, b in params[:-1]:
        x = ops.relu(x @ w + b)
    return x @ params[-1][0] + params[-1][1]


def resnet(ops, params, x):
    """ResNet-8 for CIFAR, with a scale and a shift where inference has BatchNorm."""

    def convolve(layer, x, stride=1):
        return ops.affine(ops.conv(x, layer[0], stride), *layer[1:])

    x = ops.relu(convolve(params[0], x))
    for block in params[1:-1]:
        stride = 2 if len(block) == 3 else 1
        branch = convolve(block[1], ops.relu(convolve(block[0], x, stride)))
        x = ops.relu(branch + (convolve(block[2], x, stride) if stride == 2 else x))
    return ops.pool(x) @ params[-1][0] + params[-1][1]


def embedding(ops, params, ids):
    return mlp(ops, params[1:], params[0][ids].mean(1))


def clear_of_kinks(params, x):
    """The examples with no Relu input so near zero that float32 could give it either sign.

    One such Relu changes its example's entries in this MLP's kernel by about 2e-3.
    """
    hidden, margins = x.astype(float), []
    for w, b in params[:-1]:
        inputs = hidden @ w + b
        hidden = np.maximum(inputs, 0)
        margins.append(abs(inputs).min(1))
    return x[np.min(margins, 0) > 3e-5]


class Workload(NamedTuple):
    network: Any
    params: Any
    x1: np.ndarray
    x2: np.ndarray


def workload(name):
    rng = np.random.default_rng(0)

    def normal(*shape, std=1.0):
        return (std * rng.standard_normal(shape)).astype(np.float32)

    def dense(a, b):
        return [normal(a, b, std=(2 / a) ** 0.5), normal(b, std=0.1)]

    def conv(side, a, b):
        kernel = normal(side, side, a, b, std=(2 / (side * side * a)) ** 0.5)
        return [kernel, 1 + normal(b, std=0.1), normal(b, std=0.1)]

    if name == "mlp":
        widths = 784, 1024, 1024, 1024, 10
        params = list(itertools.starmap(dense, itertools.pairwise(widths)))
        x = clear_of_kinks(params, normal(320, 784))
        return Workload(mlp, params, x[:128], x[128:256])
    if name == "embedding":
        params = [normal(200_000, 64), dense(64, 64), dense(64, 10)]
        # Tokens follow Zipf's law, so that examples have some in common.
        ids = (rng.zipf(1.2, (2, 128, 32)) % 200_000).astype(np.int32)
        return Workload(embedding, params, *ids)
    blocks = [
        [conv(3, a, b), conv(3, b, b), *([conv(1, a, b)] if a != b else [])]
        for a, b in ((16, 16), (16, 32), (32, 64))
    ]
    params = [conv(3, 3, 16), *blocks, dense(64, 10)]
    return Workload(resnet, params, normal(32, 32, 32, 3), normal(32, 32, 32, 3))


class JaxOps:
    def __init__(self):
        import jax

        self.relu, self._lax = jax.nn.relu, jax.lax

    def conv(self, x, kernel, stride):
        margins, layout = [(len(kernel) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
        return self._lax.conv_general_dilated(
            x, kernel, (stride, stride), margins, dimension_numbers=layout
        )

    def affine(self, x, scale, shift):
        return x * scale + shift

    def pool(self, x):
        return x.mean((1, 2))


def timed(run):
    """The median time that `run` takes after its first call, and what it returns."""
    np.asarray(run())
    times = []
    while len(times) < REPEATS or sum(times) < PATIENCE:
        start = time.perf_counter()
        values = np.asarray(run())
        times.append(time.perf_counter() - start)
    return float(np.median(times)), values


def save(path, trials, versions):
    """`trials` maps a method's name to its seconds for one tile, and that tile of the kernel."""
    seconds, tiles = zip(*trials.values(), strict=True)
    kernels = dict(zip(trials, tiles, strict=True))
    np.savez(path, methods=list(trials), seconds=seconds, versions=versions, **kernels)
