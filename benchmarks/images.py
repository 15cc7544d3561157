"""MNIST and Fashion-MNIST from their idx files. Statistics are those of the training images."""

import gzip
import pathlib

import numpy as np

FASHION = "/usr/share/datasets/fashion-mnist"
"""Where Debian's package dataset-fashion-mnist puts the files."""


def read(folder, part):
    """Images as rows, and classes, from files that may be gzipped."""

    def content(name, header):
        path = pathlib.Path(folder, f"{part}-{name}-ubyte")
        packed = path.with_name(f"{path.name}.gz")
        raw = path.read_bytes() if path.exists() else gzip.decompress(packed.read_bytes())
        return np.frombuffer(raw, np.uint8, offset=header)

    return content("images-idx3", 16).reshape(-1, 784), content("labels-idx1", 8)


def scaled(x, x_test):
    std = np.float32(np.pad(x[:5000], [(0, 0), (0, 1024 - 784)]).std())  # Once they are padded.
    return x / std, x_test / std


def standardized(x, x_test):
    mean, std = x.mean(0, dtype=np.float32), np.float32(x.std())
    return (x - mean) / std, (x_test - mean) / std


def whitened(x, x_test):
    """The pixels' roots after ZCA, with a ridge of the mean variance. Norms are made equal."""

    def unit(rows):
        return rows / np.sqrt(np.mean(rows**2, 1, keepdims=True))

    x, x_test = (unit(np.sqrt(a, dtype=np.float32)) for a in (x, x_test))
    mean, (values, vectors) = x.mean(0), np.linalg.eigh(np.cov(x.T))
    matrix = (vectors / np.sqrt(values + values.mean()) @ vectors.T).astype(np.float32)
    return unit((x - mean) @ matrix), unit((x_test - mean) @ matrix)


PIXELS = {prepare.__name__: prepare for prepare in (scaled, standardized, whitened)}


def load(folder, count, tests, pixels):
    """Training images and their targets, and test images and their classes."""
    (x, labels), (x_test, test_labels) = read(folder, "train"), read(folder, "t10k")
    x, x_test = PIXELS[pixels](x[:count], x_test[:tests])
    y = np.eye(10, dtype=np.float32)[labels[:count]] - np.float32(0.1)
    return x, y, x_test, test_labels[:tests]


def padded(rows):
    """As 32x32x1, which Myrtle's pools need."""
    return np.pad(rows.reshape(-1, 28, 28, 1), [(0, 0), (2, 2), (2, 2), (0, 0)])
