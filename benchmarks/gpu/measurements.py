"""What is timed on the default device. Each result is checked against float64 on the CPU."""

import contextlib
import functools
import pathlib
import statistics
import tempfile
import time
from typing import NamedTuple

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import timing
from empirical import networks
from workloads import WORKLOADS, mlp

import ntkbatch as nb
from ntkbatch import stax
from ntkbatch._core import compat

# A call is timed three times, and up to nine while less than this many seconds are spent.
PATIENCE = 1.0
RIDGE = 0.1
ENDS = np.array([0, -1])
DENSE = WORKLOADS["dense"]


class Measurement(NamedTuple):
    count: int
    """The examples in each set."""
    first: float
    """The seconds of the first call, with its planning and compiling."""
    warm: float
    error: float

    @property
    def per_entry(self):
        return self.warm / self.count**2


def measured(count, call, error_of):
    started = time.perf_counter()
    result = timing.finished(call)
    first, times = time.perf_counter() - started, []
    while len(times) < 3 or (len(times) < 9 and sum(times) < PATIENCE):
        times.append(timing.seconds(call))
    return Measurement(count, first, statistics.median(times), float(error_of(result)))


@contextlib.contextmanager
def in_float64():
    with jax.default_device(jax.devices("cpu")[0]), compat.enable_x64(True):
        yield


def exact_ntk(network, x1, x2):
    with in_float64():
        return np.asarray(nb.batch(network.kernel_fn, progress=False)(x1, x2, "ntk"))


def corner_error(network, sets, kernel):
    """The largest relative error of the kernel's four corners."""
    exact = exact_ntk(network, *(x[ENDS] for x in sets))
    return abs(np.asarray(kernel[ENDS][:, ENDS]) / exact - 1).max()


def difference(found, exact):
    return abs(np.asarray(found) - exact).max() / abs(exact).max()


def card():
    """The device's name, JAX's version, and the bytes that it reads and writes in a second."""
    device = jax.devices()[0]
    x = jnp.ones(2**20 if device.platform == "cpu" else 2**28, np.float32)
    negate = jax.jit(jnp.negative)
    seconds = statistics.median(timing.seconds(negate, x) for _ in range(9))
    return device.device_kind, jax.__version__, 2 * x.nbytes / seconds


def kernel(name, backend, count, example=None):
    workload = WORKLOADS[name]._replace(example=example or WORKLOADS[name].example)
    sets = workload.inputs(count, count)
    call = functools.partial(timing.function(workload, backend), *jax.device_put(sets))
    return measured(count, call, functools.partial(corner_error, workload.network(stax), sets))


def regression(count):
    """Examples of `dense` with ten labels each, and a test set of a quarter of the size."""
    x, z = DENSE.inputs(count, max(count // 4, 1))
    return x, np.sin(x[:, :10]), z, np.sin(z[:, :10])


def fit(solver, count):
    """The error is the residual of the first equations."""
    (x, y, z, _), network = regression(count), DENSE.network(stax)
    options = {"diag_reg": RIDGE, "diag_reg_absolute_scale": True, "progress": False}

    def call():
        posterior = nb.predict.fit(network.kernel_fn, x, y, solver=solver, **options)
        return posterior.weights, posterior.mean(z)

    def error_of(result):
        weights = np.asarray(result[0], float)
        return difference(exact_ntk(network, x[:8], x) @ weights + RIDGE * weights[:8], y[:8])

    return measured(count, call, error_of)


def ensemble(count):
    """At a finite time, which takes the kernel's eigenvectors."""
    (x, y, z, _), network = regression(count), DENSE.network(stax)

    def call():
        predict_fn = nb.predict.gradient_descent_mse_ensemble(
            network.kernel_fn, x, y, diag_reg=RIDGE, diag_reg_absolute_scale=True
        )
        return predict_fn(float(y.size), z, "ntk")

    def error_of(mean):
        values, vectors = np.linalg.eigh(exact_ntk(network, x, None) + RIDGE * np.eye(count))
        weights = vectors * (-np.expm1(-values) / values) @ (vectors.T @ y)
        return difference(mean, exact_ntk(network, z, x) @ weights)

    return measured(count, call, error_of)


def search(count):
    """Six networks at three ridges. The error is that of the best score."""
    x, y, z, y_z = regression(count)
    grid = {"W_std": [1.0, 1.4, 1.8], "depth": [2, 8]}
    options = {"diag_reg": [0.01, 0.1, 1.0], "diag_reg_absolute_scale": True, "progress": False}

    def network(W_std, depth):
        return mlp("Relu", depth)(stax, W_std)

    def error_of(found):
        best = network(found.best["W_std"], found.best["depth"])
        train = exact_ntk(best, x, None) + found.best["diag_reg"] * np.eye(count)
        mean = exact_ntk(best, z, x) @ np.linalg.solve(train, y)
        return difference(found.best_score, np.mean((mean - y_z) ** 2))

    call = functools.partial(nb.predict.search, network, grid, x, y, validation=(z, y_z), **options)
    return measured(count, call, error_of)


def empirical(name, count):
    """The error is against the product of the first examples' Jacobians."""
    work = networks.workload(name)
    f = functools.partial(work.network, networks.JaxOps())
    sets = [np.resize(x, (count, *x.shape[1:])) for x in (work.x1, work.x2)]
    ntk_fn = nb.batch(nb.empirical_ntk_fn(f, ()), progress=False)

    @jax.jit
    def product(params, x1, x2):
        first, second = (jax.tree.leaves(jax.jacrev(f)(params, x)) for x in (x1, x2))
        return sum(
            a.reshape(10, -1) @ b.reshape(10, -1).T for a, b in zip(first, second, strict=True)
        )

    def error_of(ntk):
        with in_float64():
            arguments = jax.tree.map(np.float64, (work.params, work.x1[:1], work.x2[:1]))
            exact = np.asarray(product(*arguments))
        return difference(ntk[0, 0], exact)

    call = functools.partial(ntk_fn, *jax.device_put((*sets, work.params)))
    return measured(count, call, error_of)


def export(name, count):
    """The program that is read back from the file, at another size than its examples had."""
    sets, network = WORKLOADS[name].inputs(count, count), WORKLOADS[name].network(stax)
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "kernel.jax")
        nb.export(nb.batch(network.kernel_fn), path, *(x[:1] for x in sets), get="ntk")
        program = jax.export.deserialize(bytearray(path.read_bytes()))
    call = functools.partial(jax.jit(program.call), *jax.device_put(sets))
    return measured(count, call, functools.partial(corner_error, network, sets))
