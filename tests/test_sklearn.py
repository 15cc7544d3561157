"""The estimators for scikit-learn."""

import enum
import importlib
import pickle
import sys

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import estimator_checks_generator
from support.compiles import compiled
from support.compiling import unoptimized

import ntkbatch as nb
from ntkbatch import stax
from ntkbatch.sklearn import NeuralKernelClassifier, NeuralKernelRegressor

X, TEST, Y = (np.random.default_rng(n).normal(size=(n, 4)) for n in (31, 5, 32))
Y = Y[:31, :2]
EVERYDAY = "check_estimator_cloneable check_get_params_invariance check_set_params "
EVERYDAY += "check_no_attributes_set_in_init check_estimators_unfitted"
Side = enum.Enum("Side", "LEFT RIGHT")
thorough = pytest.mark.thorough


@pytest.fixture(autouse=True)
def _quickly():
    with unoptimized():
        yield


def checks():
    for model in (NeuralKernelRegressor(), NeuralKernelClassifier()):
        for estimator, check in estimator_checks_generator(model):
            name = check.func.__name__
            marks = () if name in EVERYDAY.split() else thorough
            yield pytest.param(estimator, check, marks=marks, id=f"{type(model).__name__}-{name}")


@pytest.mark.parametrize(("estimator", "check"), list(checks()))
def test_check_estimator(estimator, check, monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")  # Or one check skips itself.
    check(estimator)


def test_the_regressor_is_bayesian_linear_regression_at_depth_zero():
    model = NeuralKernelRegressor(0, 2.0, 0.5, "nngp", 0.1).fit(X, Y)
    train, cross, prior = (a @ b.T + 0.25 for a, b in ((X, X), (TEST, X), (TEST, TEST)))
    gain = cross @ np.linalg.inv(train + 0.1 * train.diagonal().mean() * np.eye(len(X)))
    mean, std = model.predict(TEST, return_std=True)
    np.testing.assert_allclose(mean, gain @ Y, atol=1e-4)
    expected = np.sqrt((prior - gain @ cross.T).diagonal())
    np.testing.assert_allclose(std, np.stack([expected] * 2, 1), 1e-3)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(model)).predict(TEST), mean, 1e-6)


@pytest.mark.parametrize(
    "classes",
    [
        np.array(["b", "c", "a"]),
        np.array([True, False]),
        np.array([-7, 2**40, 3]),
        np.array([b"x", b"y"]),
        np.array(["2020-01-01", "2021-01-01"], "datetime64[D]"),
        np.array([1, "one", None], object),
        np.array(list(Side)),
    ],
    ids=lambda classes: str(classes.dtype),
)
def test_labels_of_any_type_come_back(classes):
    labels = classes[np.arange(len(X)) % len(classes)]
    predicted = NeuralKernelClassifier().fit(X, labels).predict(X)
    assert predicted.dtype == labels.dtype and predicted.tolist() == labels.tolist()


@pytest.mark.parametrize("depths", [[3], pytest.param([1, 2, 3, 4, 5, 6], marks=thorough)])
def test_a_search_compiles_nothing_for_new_values_or_folds(depths):
    def search(folds, **grid):
        grid = {f"neuralkernelregressor__{k}": v for k, v in (grid | {"depth": depths}).items()}
        pipeline = make_pipeline(StandardScaler(), NeuralKernelRegressor())
        return GridSearchCV(pipeline, grid, cv=folds, error_score="raise").fit(X, Y[:, 0])

    search(2, diag_reg=[0.1])
    with compiled() as programs:
        found = search(3, W_std=[1, 1.7], b_std=[0.3], diag_reg=[0.01, 1.0])
    assert programs == []
    assert len(set(found.cv_results_["mean_test_score"])) == 4 * len(depths)


@thorough
def test_a_network_reads_images_from_rows_or_arrays():
    net = stax.serial(stax.Conv(1, (2, 2), padding="SAME"), stax.Relu(), stax.GlobalAvgPool())
    images, tests = X.reshape(-1, 2, 2, 1), TEST.reshape(-1, 2, 2, 1)
    expected = nb.predict.fit(net.kernel_fn, images, Y, diag_reg=0.1).mean(tests)
    for network in (net, tuple(net), net.kernel_fn):
        model = clone(NeuralKernelRegressor(network=network, diag_reg=0.1))
        np.testing.assert_allclose(model.fit(images, Y).predict(tests), expected, atol=1e-4)
    model.set_params(input_shape=(2, 2, 1))
    np.testing.assert_allclose(model.fit(X, Y).predict(TEST), expected, atol=1e-4)
    with pytest.raises(ValueError, match="input_shape="):
        model.set_params(input_shape=None).fit(X, Y)
    with pytest.raises(NotFittedError):
        model.predict(TEST)


def test_axes_in_another_order_are_refused():
    images = np.random.default_rng(0).normal(size=(31, 2, 2, 3))
    with pytest.raises(ValueError, match="transpose X first"):
        NeuralKernelRegressor(network=stax.Flatten(), input_shape=(3, 2, 2)).fit(images, Y)
    model = NeuralKernelRegressor(0).fit(images, Y)
    with pytest.raises(ValueError, match="one shape"):
        model.predict(images.swapaxes(2, 3))


@thorough
def test_sequences_padded_with_nan():
    net, options = stax.RNN(1, stax.Relu(), b_std=0.1), {"mask_constant": np.nan}
    x, tests = X.reshape(-1, 2, 2).copy(), TEST.reshape(-1, 2, 2).copy()
    x[::2, 1] = tests[0, 1] = np.nan
    train, cross = (np.array(net.kernel_fn(a, x, "ntk", **options), float) for a in (x, tests))
    expected = cross @ np.linalg.solve(train + 0.1 * train.diagonal().mean() * np.eye(len(x)), Y)
    model = NeuralKernelRegressor(network=net, diag_reg=0.1, fit_options=options).fit(x, Y)
    np.testing.assert_allclose(model.predict(tests), expected, atol=1e-4)
    tests[1, 0] = np.inf
    with pytest.raises(ValueError, match="inf"):
        model.predict(tests)


@thorough
def test_the_solver_and_the_limit_are_those_of_fit():
    model = NeuralKernelRegressor(diag_reg=0.1, solver="cg", fit_options={"tolerance": 1e-5})
    assert model.fit(X, Y).posterior_.solver == "cg"
    exact = NeuralKernelRegressor(diag_reg=0.1).fit(X, Y).predict(TEST)
    np.testing.assert_allclose(model.predict(TEST), exact, atol=1e-3)
    with pytest.raises(nb.MemoryBudgetError):
        NeuralKernelRegressor(memory_limit=100).fit(X, Y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depth": -1}, "at least 0"),
        ({"network": stax.Dense(1), "input_shape": (3, 3)}, "has 4 entries"),
        ({"network": [stax.Dense(1)]}, "`network` must be a layer"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        NeuralKernelRegressor(**options).fit(X, Y)


def test_without_scikit_learn_the_error_names_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "ntkbatch.sklearn")
    monkeypatch.setitem(sys.modules, "sklearn.utils.validation", None)
    with pytest.raises(ImportError, match='"sklearn" extra'):
        importlib.import_module("ntkbatch.sklearn")
