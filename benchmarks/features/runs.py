"""One measurement on MNIST or Fashion-MNIST. Each is meant for a process of its own."""

import resource
import tempfile
import time

import fashion
import images
import jax
import numpy as np
import workloads
import zarr
from harness import MIB, growth

import ntkbatch as nb
from ntkbatch import stax

LIMIT = 2048 * MIB
NETWORKS = {
    "myrtle5": workloads.myrtle(2, 1, 1)(stax).kernel_fn,
    "resnet": workloads.resnet("GlobalAvgPool")(stax).kernel_fn,
}


def accuracy(method, folder, count, tests, rank, get, pixels, on_disk):
    """Fits and predicts. Times and memory include compiling."""
    x, y, x_test, test_labels = images.load(folder, count, tests, pixels)
    if method != "mlp":
        x, x_test = images.padded(x), images.padded(x_test)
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
        elif posterior.passes:
            found.update(passes=int(posterior.passes), residual=float(posterior.residual))

    with tempfile.TemporaryDirectory() as store:
        if on_disk:
            x = zarr.create_array(store, data=x, chunks=(256, *x.shape[1:]))
        found["growth_mib"] = growth(work) / MIB
    found["process_mib"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return found


def error(network, folder, count, rank, get):
    """That of a map alone, and its speed."""
    x, started = images.padded(images.load(folder, count, 0, "scaled")[0]), time.perf_counter()
    phi = nb.feature_map(NETWORKS[network], x, get, rank=rank, memory_limit=LIMIT)
    built, some = time.perf_counter() - started, x[:256]
    phi(some)
    started = time.perf_counter()
    phi(some)
    each = (time.perf_counter() - started) / len(some)
    return {"get": get, "error": phi.error, "build_seconds": built, "image_seconds": each}
