"""The time of an RNN's NTK over that of its input products, and of its first call by length.

    python benchmarks/recurrent.py

The products are x1[:, t] @ x2[:, t].T for each step t, summed in one compiled loop. The kernel goes
through `nb.batch` with its defaults. First calls are on few examples, so that they time compiling.
"""

import argparse
import functools
import statistics

import jax
import jax.numpy as jnp
import numpy as np
import timing

import ntkbatch as nb
from ntkbatch import stax

ACTIVATIONS = {"Relu": stax.Relu(), "Erf": stax.Erf()}
LENGTHS, FEW, RUNS = (10, 1000), 8, 5


def sequences(count, length, features):
    x = np.random.default_rng(0).standard_normal((2, count, length, features), np.float32)
    return jax.device_put(list(x))


def kernel(activation):
    network = stax.serial(stax.RNN(1, activation, 1.2, 1.0, 0.1), stax.Dense(1))
    return functools.partial(nb.batch(network.kernel_fn, progress=False), get="ntk")


@jax.jit
def products(x1, x2):
    def add(total, step):
        return total + jnp.matmul(step[0], step[1].T, precision="highest"), None

    steps = x1.swapaxes(0, 1), x2.swapaxes(0, 1)
    return jax.lax.scan(add, jnp.zeros((len(x1), len(x2)), x1.dtype), steps)[0]


def warm(call, *sets):
    timing.finished(call, *sets)
    return statistics.median(timing.seconds(call, *sets) for _ in range(RUNS))


def first_call(length, features):
    sets = sequences(FEW, length, features)
    timing.forget_programs()
    return timing.seconds(kernel(stax.Relu()), *sets)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--examples", type=int, default=1024, help="in each of the two sets")
    parser.add_argument("--length", type=int, default=32)
    parser.add_argument("--features", type=int, nargs="+", default=[16, 64, 256])
    options = parser.parse_args()

    print("| Activation | Features | Kernel | Products | Ratio |\n|---|---|---|---|---|")
    for features in options.features:
        sets = sequences(options.examples, options.length, features)
        floor = warm(products, *sets)
        for name, activation in ACTIVATIONS.items():
            ours = warm(kernel(activation), *sets)
            print(f"| {name} | {features} | {ours:.3f} s | {floor:.3f} s | {ours / floor:.1f} |")
    print("\n| Length | First call |\n|---|---|")
    for length in LENGTHS:
        print(f"| {length:,} | {first_call(length, options.features[0]):.2f} s |")


if __name__ == "__main__":
    main()
