"""Time, memory and compiles on a training set that grows by one example in each round.

    python benchmarks/active_learning.py [CASE ...]

Each case runs in a process of its own. Memory is the growth of the resident set from before the
first fit to its highest after any round, in a process that has compiled one unrelated program.
"""

import statistics
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import psutil

import ntkbatch as nb
from ntkbatch import stax

START, ROUNDS, POOL, FEATURES = 100, 100, 1000, 10
RANDOM = np.random.default_rng(0)


def mlp():
    hidden = [stax.Dense(512, 1.5, 0.1), stax.Relu()] * 3
    return stax.serial(*hidden, stax.Dense(1, 1.5, 0.1)).kernel_fn


def cnn():
    hidden = [stax.Conv(64, (3, 3), padding="SAME", W_std=1.5, b_std=0.1), stax.Relu()] * 3
    return stax.serial(*hidden, stax.Flatten(), stax.Dense(1, 1.5, 0.1)).kernel_fn


def data(count, *shape):
    x = RANDOM.standard_normal((count, *shape)).astype(np.float32)
    return x, np.sin(x.reshape(count, -1)[:, :1])


def learning(get, updates):
    """Each round takes the point of the pool whose variance is largest."""
    kernel_fn, (x, y), (pool, labels) = mlp(), data(START, FEATURES), data(POOL, FEATURES)
    posterior = nb.predict.fit(kernel_fn, x, y, get)
    while True:
        best = [np.asarray(posterior.variance(pool)).argmax()]
        x, y = np.concatenate([x, pool[best]]), np.concatenate([y, labels[best]])
        if updates:
            posterior = posterior.update(pool[best], labels[best])
        else:
            posterior = nb.predict.fit(kernel_fn, x, y, get)
        pool, labels = np.delete(pool, best, 0), np.delete(labels, best, 0)
        yield posterior.mean(pool)


def descent():
    x, y = data(START + ROUNDS, FEATURES)
    kernel = np.asarray(mlp()(x, None, "ntk"))
    for n in range(START, START + ROUNDS):
        loss = lambda f, y: jnp.mean((f - y) ** 2) / 2  # noqa: E731
        yield nb.predict.gradient_descent(loss, kernel[:n, :n], y[:n])(100.0)


def seconds(call):
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def median(call, repeats=7):
    call()
    return statistics.median(seconds(call) for _ in range(repeats))


def rounds(name, steps):
    jax.jit(jnp.sin)(1.0)
    compiles, process, times, sizes = [], psutil.Process(), [], []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: "backend_compile" in event and compiles.append(len(times))
    )
    before = process.memory_info().rss
    for _ in range(ROUNDS):
        times.append(seconds(lambda: next(steps)))
        sizes.append((process.memory_info().rss - before) / 2**20)
    warm = [t for index, t in enumerate(times) if index not in compiles]
    print(
        f"{name:16} {1e3 * statistics.median(times):5.1f} ms a round ({1e3 * max(warm):.1f} for "
        f"the slowest that compiles nothing), {max(sizes):.0f} MiB ({sizes[0]:.0f} in the first "
        f"round), {len(compiles)} compiles in {len(set(compiles))} of {ROUNDS} rounds"
    )


def second_variance():
    for name, kernel_fn, count, shape in (
        ("MLP, 10 features", mlp(), 2000, (10,)),
        ("MLP, 784 features", mlp(), 2000, (784,)),
        ("CNN, 8 x 8 x 3", cnn(), 2000, (8, 8, 3)),
    ):
        posterior = nb.predict.fit(kernel_fn, *data(count, *shape), "ntk", diag_reg=1e-2)
        for points in (10, 200):
            z = data(points, *shape)[0]
            mean, variance = (
                median(lambda f=f, z=z: f(z)) for f in (posterior.mean, posterior.variance)
            )
            print(
                f"{name:18} {count} examples, {points:3} points: a further variance takes "
                f"{1e3 * variance:.1f} ms, {variance / mean:.1f} times the mean"
            )


def one_update():
    kernel_fn, (x, y) = mlp(), data(4001, FEATURES)
    posterior = nb.predict.fit(kernel_fn, x[:-1], y[:-1])
    update = median(lambda: posterior.update(x[-1:], y[-1:]), 3)
    fit = median(lambda: nb.predict.fit(kernel_fn, x, y), 3)
    print(f"One more than 4,000 examples: update {1e3 * update:.0f} ms, fit {1e3 * fit:.0f} ms")


CASES = {
    "update-ntk": lambda name: rounds(name, learning("ntk", updates=True)),
    "update-nngp": lambda name: rounds(name, learning("nngp", updates=True)),
    "refit-ntk": lambda name: rounds(name, learning("ntk", updates=False)),
    "refit-nngp": lambda name: rounds(name, learning("nngp", updates=False)),
    "descent": lambda name: rounds(name, descent()),
    "variance": lambda _: second_variance(),
    "large": lambda _: one_update(),
}

if __name__ == "__main__":
    if len(sys.argv) == 2:
        CASES[sys.argv[1]](sys.argv[1])
    else:
        for case in sys.argv[1:] or CASES:
            subprocess.run([sys.executable, __file__, case], check=True)
