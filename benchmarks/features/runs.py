"""One measurement on MNIST or Fashion-MNIST. Each is meant for a process of its own."""

import gzip
import pathlib
import resource
import sys
import time

import jax
import numpy as np

import ntkbatch as nb
from ntkbatch import stax

sys.path.append(str(pathlib.Path(__file__).parents[1]))
sys.path.append(str(pathlib.Path(__file__).parents[1] / "engine"))
import fashion
import workloads
from harness import MIB, growth

LIMIT = 2048 * MIB
NETWORKS = {
    "myrtle5": workloads.myrtle(2, 1, 1)(stax).kernel_fn,
    "resnet": workloads.resnet("GlobalAvgPool")(stax).kernel_fn,
}


def read(folder, part):
    """Images and classes, from idx files that may be gzipped."""

    def content(name, header):
        path = pathlib.Path(folder, f"{part}-{name}-ubyte")
        packed = path.with_name(f"{path.name}.gz")
        raw = path.read_bytes() if path.exists() else gzip.decompress(packed.read_bytes())
        return np.frombuffer(raw, np.uint8, offset=header)

    return content("images-idx3", 16).reshape(-1, 28, 28, 1), content("labels-idx1", 8)


def data(folder, images, tests, flat=False):
    """Scaled by the training images' statistics. Myrtle's pools need them padded to 32x32."""
    (x, labels), (x_test, test_labels) = read(folder, "train"), read(folder, "t10k")
    x, x_test = x[:images], x_test[:tests]
    if flat:
        mean, std = x.mean(0, dtype=np.float32), np.float32(x.std())
        x, x_test = (((a - mean) / std).reshape(len(a), -1) for a in (x, x_test))
    else:
        x, x_test = (np.pad(a, [(0, 0), (2, 2), (2, 2), (0, 0)]) for a in (x, x_test))
        std = np.float32(x[:5000].std())
        x, x_test = x / std, x_test / std
    y = np.eye(10, dtype=np.float32)[labels[:images]] - np.float32(0.1)
    return x, y, x_test, test_labels[:tests]


def accuracy(method, folder, images, tests, rank, get):
    """Fits and predicts. Times and memory include compiling."""
    x, y, x_test, test_labels = data(folder, images, tests, flat=method == "mlp")
    kernel_fn, get, options = {
        "features": (NETWORKS["myrtle5"], get, {"solver": "features", "rank": rank}),
        "exact": (NETWORKS["myrtle5"], get, {"diag_reg": 1e-5}),
        "mlp": (fashion.KERNEL_FN, "ntk", {"tolerance": fashion.TOLERANCE}),
    }[method]
    found = {"get": get}

    def work():
        started = time.perf_counter()
        posterior = nb.predict.fit(kernel_fn, x, y, get, memory_limit=LIMIT, **options)
        jax.block_until_ready(posterior)
        found["fit_seconds"] = time.perf_counter() - started
        labels = np.asarray(posterior.mean(x_test)).argmax(1)
        found["test_seconds"] = time.perf_counter() - started - found["fit_seconds"]
        found["accuracy"] = float(np.mean(labels == test_labels))
        if method == "features":
            found.update(error=posterior.feature_map.error, diag_reg=float(posterior.diag_reg))

    found["growth_mib"] = growth(work) / MIB
    found["process_mib"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return found


def error(network, folder, images, rank, get):
    """That of a map alone, and its speed."""
    x, started = data(folder, images, 0)[0], time.perf_counter()
    phi = nb.feature_map(NETWORKS[network], x, get, rank=rank, memory_limit=LIMIT)
    built, some = time.perf_counter() - started, x[:256]
    phi(some)
    started = time.perf_counter()
    phi(some)
    each = (time.perf_counter() - started) / len(some)
    return {"get": get, "error": phi.error, "build_seconds": built, "image_seconds": each}
