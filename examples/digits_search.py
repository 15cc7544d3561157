"""Searches W_std, depth and the ridge for a pooled CNN, within a memory limit.

The task is to classify scikit-learn's digits, each set at a random place in a larger, noisy image.
They are from the UCI "Optical Recognition of Handwritten Digits" data set, by E. Alpaydin and
C. Kaynak.
"""

import threading
import time

import matplotlib.pyplot as plt
import numpy as np
import psutil
from sklearn.datasets import load_digits

import ntkbatch as nb
from ntkbatch import stax

GRID = {"W_std": [0.25, 0.5, 0.75, 1.0, 1.5, 2.5], "depth": [1, 2, 3, 4, 6, 8]}
RIDGES = [1e-4, 1e-3, 1e-2, 1e-1]
TRAIN, VALIDATION, TEST = 160, 120, 200
SIDE, NOISE = 10, 0.1
MEMORY_LIMIT = "64MiB"
PLOT = "digits_search.png"


def network(W_std, depth):
    block = [stax.Conv(64, (3, 3), padding="SAME", W_std=W_std, b_std=0.1), stax.Relu()]
    return stax.serial(*block * depth, stax.GlobalAvgPool(), stax.Dense(10, W_std, 0.1))


def data():
    """Images and one-hot labels: to train on, to validate and to test."""
    digits, rng = load_digits(), np.random.default_rng(0)
    order = rng.permutation(len(digits.target))[: TRAIN + VALIDATION + TEST]
    x = NOISE * rng.standard_normal((len(order), SIDE, SIDE, 1))
    for image, digit in zip(x, digits.images[order], strict=True):
        row, column = rng.integers(SIDE - 7, size=2)
        image[row : row + 8, column : column + 8, 0] += digit / 16
    y, ends = np.eye(10)[digits.target[order]] - 0.1, [TRAIN, TRAIN + VALIDATION]
    return zip(np.split(x, ends), np.split(y, ends), strict=True)


def with_peak_memory(function):
    """The function's result, and how far the process's resident memory rose while it ran."""
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch():
        while not done.wait(0.01):
            samples.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        result = function()
    finally:
        done.set()
        watcher.join()
    return result, max(*samples, process.memory_info().rss) - samples[0]


def plot(found):
    accuracy = 100 * found.scores.max(-1).T
    figure, axes = plt.subplots(figsize=(6.4, 4.6), layout="constrained")
    image = axes.imshow(accuracy, origin="lower", aspect="auto")
    for (row, column), value in np.ndenumerate(accuracy):
        shade = "black" if image.norm(value) > 0.6 else "white"
        axes.text(column, row, f"{value:.0f}", ha="center", va="center", color=shade)
    best = [values.index(found.best[name]) for name, values in GRID.items()]
    axes.plot(*best, "o", markersize=28, fillstyle="none", color="red", markeredgewidth=2)
    axes.set_xticks(range(len(GRID["W_std"])), GRID["W_std"])
    axes.set_yticks(range(len(GRID["depth"])), GRID["depth"])
    axes.set(xlabel="W_std", ylabel="depth", title="NTK of a pooled CNN on shifted digits")
    figure.colorbar(image, label="validation accuracy at the best ridge (%)")
    figure.savefig(PLOT, dpi=130)


def main():
    (x, y), validation, (x_test, y_test) = data()

    def search():
        options = {"diag_reg": RIDGES, "validation": validation, "memory_limit": MEMORY_LIMIT}
        return nb.predict.search(network, GRID, x, y, "ntk", score="accuracy", **options)

    deepest = nb.batch(network(1.0, GRID["depth"][-1]).kernel_fn, memory_limit=MEMORY_LIMIT)
    print(f"The deepest network alone: {deepest.plan(x, None, 'ntk')}\n")
    started = time.perf_counter()
    found, growth = with_peak_memory(search)
    print(f"{found.scores.size} scores in {time.perf_counter() - started:.1f} s. {found.reason}")
    print(f"Peak memory: {growth / 2**20:.0f} MiB more than before, the compiler's included.")

    accuracy = np.mean(found.posterior.mean(x_test).argmax(1) == y_test.argmax(1))
    print(f"\nValidation accuracy runs from {found.scores.min():.1%} to {found.best_score:.1%}.")
    print(f"The best is {found.best}, with {accuracy:.1%} on {TEST} further images.")
    plot(found)
    print(f"Saved {PLOT}.")


if __name__ == "__main__":
    main()
