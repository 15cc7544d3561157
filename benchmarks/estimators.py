"""Our estimators beside scikit-ntk, on scikit-learn's digits: `make bench-sklearn`.

Both use the NTK of a Relu network without biases, and the same ridge. Examples have unit norm, so
that the kernels are proportional and the two sides predict alike. scikit-ntk works in float64.
"""

import time

import numpy as np
from sklearn.datasets import load_digits
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import normalize
from skntk import NeuralTangentKernel

from ntkbatch.sklearn import NeuralKernelRegressor

DEPTH, TRAIN, RIDGES = 3, 1400, (1e-3, 1e-2)


def timed(call):
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def main():
    x, labels = load_digits(return_X_y=True)
    x, y = normalize(x), np.eye(10)[labels] - 0.1
    kernel = NeuralTangentKernel(DEPTH, bias=0.0, bias_bounds="fixed")
    alphas = [ridge * kernel(x[:1]).item() for ridge in RIDGES]  # Ours is relative to the diagonal.
    theirs = GaussianProcessRegressor(kernel, alpha=alphas[0], optimizer=None)
    ours = NeuralKernelRegressor(DEPTH, b_std=None, diag_reg=RIDGES[0])
    sides = {"ntkbatch": (ours, {"diag_reg": RIDGES}), "scikit-ntk": (theirs, {"alpha": alphas})}
    predictions = []
    print(f"{'':12}{'first fit':>10}{'next fit':>10}{'search':>10}{'accuracy':>10}")
    for name, (model, grid) in sides.items():

        def once(model=model):
            return model.fit(x[:TRAIN], y[:TRAIN]).predict(x[TRAIN:])

        (first, predicted), (again, _) = timed(once), timed(once)
        search = GridSearchCV(model, grid, cv=3, refit=False, error_score="raise")
        searching, _ = timed(lambda search=search: search.fit(x[:TRAIN], y[:TRAIN]))
        accuracy = np.mean(predicted.argmax(1) == labels[TRAIN:])
        print(f"{name:12}{first:9.3f}s{again:9.3f}s{searching:9.3f}s{accuracy:10.1%}")
        predictions.append(predicted)
    print(f"The predictions differ by at most {np.abs(np.subtract(*predictions)).max():.1e}.")


if __name__ == "__main__":
    main()
