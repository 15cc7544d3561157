"""The study that both libraries run: MLPs on Fashion-MNIST (Xiao et al. 2017)."""

import gzip
import itertools
import pathlib
import statistics
import time

import numpy as np

GRID = {"W_std": [1.0, 1.4, 1.8], "b_std": [0.05, 0.5], "depth": [1, 2, 4, 8]}
RIDGES = [1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0]
POINTS = [dict(zip(GRID, values, strict=True)) for values in itertools.product(*GRID.values())]


def network(stax, W_std, b_std, depth):
    hidden = [stax.Dense(512, W_std, b_std), stax.Relu()] * depth
    return stax.serial(*hidden, stax.Dense(10, W_std, b_std))


def data(folder, count):
    """So many images to train on, and half as many to validate."""

    def content(name, header):
        raw = gzip.decompress(pathlib.Path(folder, f"t10k-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(raw, np.uint8, offset=header)

    x = content("images-idx3", 16).reshape(-1, 784).astype(np.float32)
    x, y = (x - x.mean(0)) / x.std(), np.eye(10, dtype=np.float32)[content("labels-idx1", 8)] - 0.1
    return x[:count], y[:count], x[-count // 2 :], y[-count // 2 :]


def accuracy(labels, predictions):
    return np.mean(np.argmax(predictions, 1) == labels.argmax(1))


def timed(run):
    """The scores, the seconds of the first run, and the median of three more."""
    seconds = []
    for _ in range(4):
        started = time.perf_counter()
        scores = np.reshape(run(), (len(POINTS), len(RIDGES)))
        seconds.append(time.perf_counter() - started)
    return {"scores": scores, "first": seconds[0], "warm": statistics.median(seconds[1:])}
