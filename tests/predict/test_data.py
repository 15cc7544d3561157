"""What predictors take as data, that they own it, and that their errors' advice works."""

import functools

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from support import regression
from support.agreement import assert_close
from support.kernels import examples, mlp, mlp_ntk, rbf

import ntkbatch as nb
from ntkbatch import predict, stax

X, Y, Z = examples(8, 5), examples(8, 2, seed=1), examples(6, 5, seed=2)
K, CROSS, NOISE = mlp_ntk(X).astype("f"), mlp_ntk(Z, X).astype("f"), np.linspace(0, 1, 8, dtype="f")
RIDGE = {"diag_reg": 0.1, "diag_reg_absolute_scale": True}
NTK, ensemble = mlp().kernel_fn, predict.gradient_descent_mse_ensemble
GRAPHS = stax.serial(stax.Dense(1), stax.Aggregate(), stax.Flatten()).kernel_fn


def loss(outputs, labels):
    return ((outputs - labels) ** 2).mean() / 2


def scaled(x1, x2, get, params):
    return params["scale"] * rbf(x1, x2)


def mean_of(posterior):
    return lambda: posterior.mean(Z)


def with_graphs(make, use):
    def build(c):
        x, graphs = X[..., None], examples(8, 5, 5)
        made = make(GRAPHS, c(x), c(Y), pattern=(c(graphs), None), **RIDGE)
        return functools.partial(use, made, x, pattern=(graphs, graphs))

    return build


# Each builds a predictor from data that pass through `c`, and returns a call of it.
PREDICTORS = {
    "fit": lambda c: mean_of(predict.fit(NTK, c(X), c(Y), noise=c(NOISE[:, None]))),
    "own function": lambda c: mean_of(predict.fit(rbf, c(X), c(Y), None)),
    "ensemble": lambda c: functools.partial(ensemble(NTK, c(X), c(Y)), None, Z, "ntk"),
    "inference": lambda c: functools.partial(predict.gp_inference(c(K), c(Y)), "ntk", CROSS),
    "descent": lambda c: functools.partial(predict.gradient_descent_mse(c(K), c(Y)), 3.0),
    "ode": lambda c: functools.partial(predict.gradient_descent(loss, c(K), c(Y)), 3.0),
}
WITH_KEYWORDS = {
    "params": lambda c: mean_of(predict.fit(scaled, X, Y, "nngp", params={"scale": c(NOISE[2])})),
    "partial": lambda c: mean_of(
        predict.fit(functools.partial(rbf, scale=c(NOISE[2])), X, Y, None)
    ),
    "rate": lambda c: functools.partial(predict.gradient_descent_mse(K, Y, c(NOISE[2])), 3.0),
    "pattern": with_graphs(ensemble, lambda f, x, **pattern: f(None, x, "ntk", **pattern)),
}


def aligned(array):
    """A copy that JAX can use in place."""
    memory = np.empty(array.nbytes + 64, np.uint8)
    start = -memory.ctypes.data % 64
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.parametrize("name", PREDICTORS | WITH_KEYWORDS)
def test_changing_the_data_afterwards_changes_nothing(name):
    build, given = (PREDICTORS | WITH_KEYWORDS)[name], []
    call = build(lambda array: given.append(aligned(array)) or given[-1])
    for array in given:
        array[...] = 7
    assert_close(call(), build(np.array)(), 1e-30)


def test_inputs_on_disk_are_read_if_they_take_a_small_part_of_the_limit(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "float32", (8, 20_000))
    x[:] = examples(*x.shape)
    kept, left = (ensemble(nb.batch(NTK, memory_limit=f"{n}MiB"), x, Y) for n in (3, 2))
    assert [type(f.__getstate__()["x_train"]) for f in (kept, left)] == [np.ndarray, np.memmap]


def test_the_training_inputs_need_no_pattern_of_their_own():
    x, graphs = X[..., None], examples(8, 5, 5)
    predict_fn = ensemble(GRAPHS, x, Y, pattern=(graphs, graphs), **RIDGE)
    assert_close(predict_fn(None, x, "ntk"), predict_fn(None, x, "ntk", pattern=(graphs, graphs)))


@pytest.mark.parametrize(
    "convert",
    [
        lambda a: a.astype(">f4"),
        pytest.param(lambda a: pd.DataFrame(a).astype({0: "Float32"}), marks=pytest.mark.thorough),
        pytest.param(scipy.sparse.csr_matrix, marks=pytest.mark.thorough),
        list,
    ],
    ids=["big-endian", "data frame", "sparse", "rows"],
)
def test_any_form_of_data_gives_the_result_of_the_plain_array(convert):
    for build in PREDICTORS.values():
        assert_close(build(convert)(), build(np.array)())
    for posterior in (predict.fit(NTK, X, Y), predict.fit(rbf, X, Y, None)):
        assert_close(posterior.mean(convert(Z)), posterior.mean(Z))
    assert_close(predict.gp_inference(K, Y)("ntk", convert(CROSS)), PREDICTORS["inference"](list)())
    for score in (predict.log_marginal_likelihood, predict.leave_one_out_error):
        given = score(convert(K), convert(Y), noise=convert(NOISE[:, None]))
        assert_close(given, score(K, Y, noise=NOISE))
    assert_close(predict.max_learning_rate(convert(K)), predict.max_learning_rate(K))


def test_a_list_of_sets_is_several_inputs_to_a_function_of_ones_own():
    def summed(a, b):
        return sum(map(mlp_ntk, a, b or a)) / 2

    posterior = predict.fit(summed, [X[:2], X[:2]], Y[:2], None, **RIDGE)
    assert_close(posterior.mean([Z, Z]), regression.posterior("ntk", X[:2], Y[:2], Z, 0.1)[0])


CLASSES = np.array(["cat", "dog"] * 4)
TWINS, INDEFINITE = np.ones((8, 8), "f"), K - np.eye(8, dtype="f")
BOTH, IMAGES = ("nngp", "ntk"), (stax.Dense(1), stax.Relu())
MOVING = predict.gradient_descent(lambda f, y: jax.numpy.exp(-f).sum(), np.eye(2), np.ones(2))


def fit(kernel_fn=NTK, x=X, y=Y, *args, **options):
    return predict.fit(kernel_fn, x, y, *args, **options).weights


def covariance(get, train, cross):
    kernels = NTK(X, None, train), NTK(Z, X, cross), NTK(Z, None, BOTH)
    return predict.gp_inference(kernels[0], Y)(get, *kernels[1:])


def saved(posterior):
    posterior.save("posterior.npz")
    return "posterior.npz"


def stack():
    return jax.tree.map(lambda leaf: np.stack([leaf] * 2), predict.fit(NTK, X, Y))


# The advice in a message, a call that gets it, and calls that follow it.
ADVICE = {
    r"`y` .* text.*np.asarray\(y\)\[:, None\] == np.unique\(y\).*get_dummies": (
        lambda: fit(y=CLASSES),
        lambda: fit(y=np.asarray(CLASSES)[:, None] == np.unique(CLASSES)),
        lambda: fit(y=pd.get_dummies(CLASSES)),
    ),
    r"lambda x1, x2, get: f\(x1, x2\).*get=\"nngp\".*fit\(f, x, y, None\)": (
        lambda: ensemble(rbf, X, Y),
        lambda: ensemble(lambda x1, x2, get: rbf(x1, x2), X, Y)(None, Z, "nngp"),
        lambda: fit(rbf, X, Y, None),
    ),
    r"^`learning_rate` must be one number, but has shape \(6, 8\).*`k_test_train`.*vmap`.$": (
        lambda: predict.gradient_descent_mse(K, Y, abs(CROSS)),
        lambda: predict.gradient_descent_mse(K, Y)(1.0, 0.0, 0.0, k_test_train=abs(CROSS)),
        lambda: jax.vmap(lambda rate: predict.gradient_descent_mse(K, Y, rate)(1.0))(NOISE[1:]),
    ),
    "np.real": (lambda: fit(y=Y + 0j), lambda: fit(y=np.real(Y + 0j))),
    "Use get=None": (lambda: fit(rbf), lambda: fit(rbf, X, Y, None)),
    'name one: get="ntk"': (lambda: fit(get=None), lambda: fit(get="ntk")),
    "Fit each in turn": (lambda: fit(get=BOTH), lambda: [fit(get=get) for get in BOTH]),
    "Give `fit` the same one": (
        lambda: fit(functools.partial(NTK, get="nngp")),
        lambda: fit(functools.partial(NTK, get="nngp"), get="nngp"),
    ),
    "`noise=` for one for each": (lambda: fit(diag_reg=NOISE), lambda: fit(noise=NOISE)),
    "one at a time": (lambda: fit(noise=Y**2), lambda: fit(y=Y[:, 0], noise=Y[:, 0] ** 2)),
    "End the network with Flatten": (
        lambda: fit(stax.serial(*IMAGES).kernel_fn, X[..., None]),
        lambda: fit(stax.serial(*IMAGES, stax.Flatten()).kernel_fn, X[..., None]),
    ),
    "Raise `memory_limit`": (lambda: fit(memory_limit=999), lambda: fit(memory_limit="1MiB")),
    'Fit with solver="cholesky"': (
        lambda: predict.fit(NTK, X, Y, solver="cg").leave_one_out_error(),
        lambda: predict.fit(NTK, X, Y, solver="cholesky").leave_one_out_error(),
    ),
    "Ask for it by name": (
        lambda: predict.leave_one_out_error(NTK(X, None, BOTH), Y),
        lambda: predict.leave_one_out_error(NTK(X, None, get="nngp"), Y),
    ),
    "get=\\('nngp', 'ntk'\\), or use get=\"ntkgp\"": (
        lambda: covariance("ntk", "ntk", "ntk"),
        lambda: covariance("ntk", BOTH, BOTH),
        lambda: covariance("ntkgp", "ntk", "ntk"),
    ),
    "list in `trace_axes` the axes": (
        lambda: predict.gp_inference(K, Y.T),
        lambda: predict.gp_inference(K, Y.T, trace_axes=0)("ntk", CROSS),
    ),
    "or 0.0, for at least one": (
        lambda: predict.gradient_descent_mse(K, Y)(1.0, None),
        lambda: predict.gradient_descent_mse(K, Y)(1.0, 0.0),
    ),
    "jitter.*Raise `diag_reg`": (
        lambda: predict.gp_inference(TWINS, Y)("ntk", CROSS),
        lambda: predict.gp_inference(TWINS, Y, 0.1)("ntk", CROSS),
    ),
    "positive semi-definite.*raise `diag_reg`": (
        lambda: predict.gp_inference(INDEFINITE, Y)("ntk", CROSS),
        lambda: predict.gp_inference(INDEFINITE, Y, 1.0, True)("ntk", CROSS),
    ),
    "digits are noise. Raise `diag_reg`": (
        lambda: predict.fit(NTK, X, Y, diag_reg=0).variance(X),
        lambda: predict.fit(NTK, X, Y, diag_reg=0.1).variance(X),
    ),
    "Give a finite `t`": (MOVING, lambda: MOVING(10.0)),
    r"load\(path, kernel_fn=\.\.\.\)": (
        lambda: predict.load(saved(predict.fit(rbf, X, Y, None))),
        lambda: predict.load("posterior.npz", kernel_fn=rbf).weights,
    ),
    r"jax.tree.map\(lambda leaf: leaf\[i\], posterior\)": (
        lambda: saved(stack()),
        lambda: predict.load(saved(jax.tree.map(lambda leaf: leaf[1], stack()))).mean(Z),
    ),
}


@pytest.mark.parametrize("advice", ADVICE, ids=range(len(ADVICE)))
def test_the_advice_of_an_error_works(advice, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mistake, *remedies = ADVICE[advice]
    with pytest.raises(Exception, match=advice):  # Warnings too are errors here.
        mistake()
    for remedy in remedies:
        leaves = jax.tree.leaves(remedy())
        assert leaves and all(np.isfinite(leaf).all() for leaf in leaves)


@pytest.mark.parametrize("xp", [np, jax.numpy], ids=["NumPy", "JAX"])
def test_a_function_that_has_changed_since_training_is_refused(xp):
    settings = {"scale": 1.0, "note": "first"}

    def kernel(a, b, get=None, own=settings):
        return xp.exp(own["scale"] * xp.asarray(a) @ xp.asarray(a if b is None else b).T / 10)

    predict_fn = ensemble(kernel, X, Y, **RIDGE)
    bound = functools.partial(kernel, own={"scale": 1.0})
    kept, *stale = [predict.fit(f, X, Y, None, **RIDGE).mean for f in (bound, kernel)]
    stale.append(lambda z: predict_fn(None, z, "nngp"))
    expected = kernel(Z, X) @ np.linalg.solve(kernel(X, X) + 0.1 * np.eye(8), Y)
    for settings["note"] in ("first", "second"):
        for mean in stale:
            assert_close(mean(Z), expected, 1e-4)
    settings["scale"] = 2.0
    assert_close(kept(Z), expected, 1e-4)
    for mean in stale:
        with pytest.raises(ValueError, match="has changed since this predictor was trained"):
            mean(Z)


def test_a_saved_posterior_keeps_the_mask_of_bfloat16_inputs(tmp_path):
    x = X[..., None].copy()
    x[0, 0] = -999
    network = stax.serial(stax.Dense(1), stax.Relu(), stax.GlobalAvgPool(), stax.Dense(1))
    narrow = x.astype(jax.numpy.bfloat16)
    posterior = predict.fit(network.kernel_fn, narrow, Y, mask_constant=-999.0, **RIDGE)
    posterior.save(tmp_path / "p.npz")
    assert_close(predict.load(tmp_path / "p.npz").mean(Z[..., None]), posterior.mean(Z[..., None]))


def test_a_function_that_changes_under_a_transform_is_refused():
    def scores(y):
        fitted = [predict.fit(lambda a, b: rbf(a, b, g), X, y, None) for g in (1.0, 2.0)]  # noqa: B023
        return [posterior.log_marginal_likelihood() for posterior in fitted]

    with pytest.raises(ValueError, match="has changed since this predictor was trained"):
        jax.eval_shape(scores, Y)
