"""`search`, against regression written out in NumPy, and against a loop over `fit`."""

import json
import pathlib
import pickle
import shutil

import jax
import numpy as np
import pytest
import scipy.stats
from sklearn import metrics
from support import regression
from support.agreement import assert_close
from support.devices import at_least
from support.kernels import examples, logged_plans, mlp, mlp_ntk

import ntkbatch as nb
from ntkbatch import predict, stax
from ntkbatch._predict.linalg import shifts
from ntkbatch._predict.search.scoring import Score

X, Y, Z, Y_Z = examples(12, 5), examples(12, 2, seed=1), examples(6, 5, seed=2), examples(6, 2)
GRID, RIDGES = {"W_std": [0.5, 1.0, 2.0]}, [0.01, 0.1, 1.0]
ABSOLUTE = {"diag_reg": RIDGES, "diag_reg_absolute_scale": True}
FIXTURES = pathlib.Path(__file__).parent


def on_one_device(make):
    return lambda **point: nb.batch(make(**point).kernel_fn, device_count=1)


def search(grid=GRID, x=X, y=Y, make=mlp, **options):
    return predict.search(on_one_device(make), grid, x, y, **options)


def expected(score):
    """`score(shift)` at each point and ridge. The NTK of `mlp` is W_std⁴ times that at 1."""
    return np.array([[score(ridge / w**4) for ridge in RIDGES] for w in GRID["W_std"]])


def validated(shift, y=Y):
    return regression.posterior("ntk", X, y, Z, shift)[0]


def left_out(shift):
    others = ~np.eye(len(X), dtype=bool)
    return np.vstack([regression.posterior("ntk", X[k], Y[k], X[~k], shift)[0] for k in others])


@pytest.mark.parametrize("columns", [1, 3])
@pytest.mark.parametrize("side", [1, 16, 17, 48, 150])
def test_one_factorization_serves_every_shift(side, columns):
    a, y = examples(side, side // 3).astype(float), examples(side, columns).astype(float)
    noise = np.arange(side) % 2 * np.float64(side < 20)
    reduced = shifts.Reduced(a @ a.T, noise, y)
    assert not reduced.is_definite(-np.linalg.eigvalsh(a @ a.T + np.diag(noise))[0] - 1e-9)
    for shift in (1e-3, 2):
        inverse = np.linalg.inv(a @ a.T + np.diag(noise + shift))
        weights, log_determinant, diagonal = reduced.solve(shift, True)
        assert np.allclose(weights, inverse @ y, 1e-7, 1e-7) and reduced.is_definite(shift)
        assert np.allclose(diagonal, inverse.diagonal(), 1e-8)
        assert np.isclose(log_determinant, -np.linalg.slogdet(inverse)[1], 1e-8)


@pytest.mark.parametrize("solver", ["auto", "cg"])
def test_scores_on_a_validation_set(solver):
    found = search(validation=(Z, Y_Z), solver=solver, tolerance=1e-5, **ABSOLUTE)
    scores = expected(lambda shift: np.mean((validated(shift) - Y_Z) ** 2))
    assert_close(found.scores, scores, 1e-4)
    point, ridge = np.unravel_index(scores.argmin(), scores.shape)
    assert found.best == {"W_std": GRID["W_std"][point], "diag_reg": RIDGES[ridge]}
    assert found.best_score == found.scores.min()
    assert found.posterior.solver == {"auto": "cholesky"}.get(solver, solver)
    assert_close(found.posterior.mean(Z), validated(RIDGES[ridge] / found.best["W_std"] ** 4), 1e-4)


def test_leave_one_out_scores():
    errors = expected(lambda shift: np.mean((left_out(shift) - Y) ** 2))
    assert_close(search(**ABSOLUTE).scores, errors, 1e-4)
    hits = expected(lambda shift: np.mean(left_out(shift).argmax(1) == Y.argmax(1)))
    found = search(score=" Accuracy", **ABSOLUTE)
    assert np.array_equal(found.scores, hits) and found.best_score == hits.max()


def test_the_log_likelihood_with_noise_and_a_relative_ridge(caplog):
    noise, found = np.linspace(0, 0.2, 12), []
    for validation in (None, (Z, Y_Z)):
        found += [
            search(score="log-likelihood", diag_reg=RIDGES, noise=noise, validation=validation)
        ]
    assert "ignores `validation`" in caplog.text
    for (point, ridge), score in np.ndenumerate(found[0].scores):
        kernel = GRID["W_std"][point] ** 4 * mlp_ntk(X)
        covariance = kernel + np.diag(noise + RIDGES[ridge] * kernel.diagonal().mean())
        assert np.isclose(
            score, scipy.stats.multivariate_normal(cov=covariance).logpdf(Y.T).sum(), 1e-4
        )
    assert found[0].best_score == found[1].best_score == found[0].scores.max()


@pytest.mark.parametrize("classes", [(0, 1), (-1, 1)])
def test_the_accuracy_of_two_classes_in_one_column(classes):
    y, y_z = (np.take(classes, labels[:, 0] > 0) for labels in (Y, Y_Z))
    found = search(y=y, validation=(Z, y_z[:, None]), score="accuracy", **ABSOLUTE)
    middle = np.mean(classes)
    hits = expected(lambda shift: np.mean((validated(shift, y) > middle) == (y_z > middle)))
    assert np.array_equal(found.scores, hits)


@pytest.mark.parametrize(
    ("metric", "best"), [(metrics.r2_score, np.max), (metrics.mean_absolute_error, np.min)]
)
def test_a_metric_is_best_where_it_is_nearest_to_perfect(metric, best):
    found = search(validation=(Z, Y_Z), score=metric, **ABSOLUTE)
    assert_close(found.scores, expected(lambda shift: metric(Y_Z, validated(shift))), 1e-4)
    assert found.best_score == best(found.scores)


def missed_by_top(count):
    def error(labels, predictions):
        return np.mean((np.argsort(-predictions)[:, :count] != labels.argmax(1)[:, None]).all(1))

    return error


def test_losses_that_are_hard_to_tell_from_scores_or_from_each_other():
    def smape(labels, predictions):
        return np.mean(abs(labels - predictions) / (abs(labels) + abs(predictions)))

    classes = np.eye(5)[np.arange(60) % 5]
    cases = [(missed_by_top(k), classes) for k in (2, 3)]
    cases += [(smape, np.arange(4.0)), (metrics.mean_squared_error, np.ones(3))]
    scores = [Score.checked(loss, labels, labels) for loss, labels in cases]
    assert not any(score.higher_is_better for score in scores)
    assert scores[0].samples != scores[1].samples


def test_a_list_of_points_and_labelled_axes():
    grid = {"depth": [1, 2], "W_std": np.array([0.5, 2.0])}
    whole = search(grid, diag_reg=RIDGES).to_xarray()
    assert whole.dims == ("depth", "W_std", "diag_reg") and whole.name == "mse"
    points = [{"depth": np.int64(2), "W_std": 0.5}, {"W_std": 2.0, "depth": 1}]
    found = search(iter(points), diag_reg=0.1)
    assert found.scores.shape == (2, 1) and found.to_xarray().depth.values.tolist() == [2, 1]
    for point, score in zip(points, found.scores[:, 0], strict=True):
        fitted = predict.fit(on_one_device(mlp)(**point), X, Y, diag_reg=0.1)
        assert np.allclose(
            [whole.sel(point).sel(diag_reg=0.1), fitted.leave_one_out_error()], score, 1e-4
        )


def test_keywords_reach_the_kernel_and_the_posterior():
    def graph_network(W_std):
        layers = stax.Dense(4, W_std, 0.1), stax.Relu(), stax.Aggregate(), stax.GlobalAvgPool()
        return stax.serial(*layers, stax.Dense(1))

    x, graphs = examples(9, 3, 2), abs(examples(9, 3, 3, seed=1))
    x[::2, 0] = -1
    own, tested = (
        {"pattern": (graphs[:6],) * 2, "mask_constant": -1},
        {"pattern": (graphs[6:],) * 2},
    )
    options = {"diag_reg": 0.1, "validation": (x[6:], Y[6:9], tested)}
    found = search({"W_std": [0.5, 2.0]}, x[:6], Y[:6], graph_network, **options, **own)
    network = graph_network(found.best["W_std"])
    kernel = np.asarray(network.kernel_fn(x, None, "ntk", pattern=(graphs,) * 2, mask_constant=-1))
    train = kernel[:6, :6] + 0.1 * kernel.diagonal()[:6].mean() * np.eye(6)
    mean = kernel[6:, :6] @ np.linalg.solve(train, Y[:6])
    assert np.isclose(found.best_score, np.mean((mean - Y[6:9]) ** 2), 1e-4)
    assert_close(found.posterior.mean(x[6:], **tested), mean, 1e-4)


def test_a_family_of_kernels_in_numpy():
    def make(gamma):
        return lambda a, b: metrics.pairwise.rbf_kernel(a, b, gamma)

    found = predict.search(make, {"gamma": [0.1, 1.0]}, X, Y, None, validation=(Z, Y_Z), **ABSOLUTE)
    for (point, ridge), score in np.ndenumerate(found.scores):
        rbf = make([0.1, 1.0][point])
        mean = rbf(Z, X) @ np.linalg.solve(rbf(X, X) + RIDGES[ridge] * np.eye(12), Y)
        assert np.isclose(score, np.mean((mean - Y_Z) ** 2), 1e-4)


def test_a_kernel_that_float32_spoils_is_computed_again(request):
    grid, options = {"W_std": [0.3, 1.5], "b_std": [0.3], "depth": [8]}, {"diag_reg": [0, 0.1]}
    found = search(grid, validation=(Z, Y_Z), **options)
    request.getfixturevalue("x64")
    for (point, _, _, ridge), score in np.ndenumerate(found.scores):
        kernel = np.asarray(
            mlp(grid["W_std"][point], 0.3, 8).kernel_fn(np.vstack([X, Z]), None, "ntk")
        )
        train = kernel[:12, :12] + options["diag_reg"][ridge] * kernel.diagonal()[
            :12
        ].mean() * np.eye(12)
        assert np.isclose(
            score, np.mean((kernel[12:, :12] @ np.linalg.solve(train, Y) - Y_Z) ** 2), 1e-3
        )


def test_a_singular_kernel_gets_the_jitter_of_fit():
    twins = np.vstack([X[:-1], X[:1]])
    with pytest.warns(predict.AccuracyWarning, match=r"At \(W_std=1\): With diag_reg=0: .* jitter"):
        found = search({"W_std": [1.0]}, twins, diag_reg=[0, 0.1], validation=(Z, Y_Z))
    merged = np.vstack([(Y[:1] + Y[-1:]) / 2, Y[1:-1]])
    mean = regression.posterior("ntk", X[:-1], merged, Z, 0)[0]
    assert np.isclose(found.scores[0, 0], np.mean((mean - Y_Z) ** 2), 1e-3)


@pytest.mark.parametrize("solver", ["auto", "cg"])
def test_a_point_that_overflows_is_named_and_the_others_are_kept(solver):
    options = {"validation": (Z, Y_Z), "solver": solver, "diag_reg": 0.1}
    with pytest.warns(
        predict.AccuracyWarning, match=r"At \(W_std=1e\+12\).*NaN.*Likewise at \(W_std=1e\+13"
    ):
        found = search({"W_std": [1e12, 1.0, 1e13]}, **options)
    assert np.isnan(found.scores[:, 0]).tolist() == [True, False, True] and found.best["W_std"] == 1
    with (
        pytest.warns(predict.AccuracyWarning),
        pytest.raises(ValueError, match="Every score is NaN"),
    ):
        assert search({"W_std": [1e12]}, **options).best


def test_any_number_of_points_keeps_to_the_limit():
    x, y, limit = examples(200, 5), examples(200, 2, seed=1), 2 * 2**20
    with logged_plans() as plans:
        found = search({"W_std": np.linspace(1, 2, 40)}, x, y, diag_reg=0.1, memory_limit=limit)
    assert "factorized once" in found.reason and len(plans) > 5
    assert max(plan.peak_bytes for plan in plans) + shifts.peak_bytes(200, 2, True) < limit
    assert_close(
        found.scores,
        np.full((40, 1), predict.leave_one_out_error(mlp_ntk(x), y, diag_reg=0.1)),
        1e-4,
    )


def test_a_set_too_large_to_factor_needs_a_validation_set():
    x, y = examples(700, 5), examples(700, 2, seed=1)
    options = {"grid": {"W_std": [1.0]}, "x": x, "y": y, "diag_reg": 0.01, "memory_limit": "1MiB"}
    with pytest.raises(nb.MemoryBudgetError, match="pass `validation="):
        search(**options)
    found = search(validation=(Z, Y_Z), **options)
    mean = regression.posterior("ntk", x, y, Z, 0.01 * mlp_ntk(x).diagonal().mean())[0]
    assert "solved by `fit`" in found.reason
    assert np.isclose(found.best_score, np.mean((mean - Y_Z) ** 2), 1e-2)


def test_a_mesh_gives_the_scores_of_one_device():
    mesh = jax.make_mesh((2,), ("tiles",), devices=at_least(2)[:2])
    found = predict.search(mlp, GRID, X, Y, mesh=mesh, **ABSOLUTE)
    assert_close(found.scores, expected(lambda shift: np.mean((left_out(shift) - Y) ** 2)), 1e-4)


def test_the_result_owns_its_data_and_can_be_pickled():
    x, y = X.copy(), Y.copy()
    found = search(x=x, y=y, **ABSOLUTE)
    x *= 2
    y *= 2
    mean = validated(found.best["diag_reg"] / found.best["W_std"] ** 4)
    for each in (pickle.dumps(found), (FIXTURES / "search_result.pickle").read_bytes()):
        again = pickle.loads(each)
        assert again.best == found.best and np.allclose(again.scores, found.scores, 1e-4)
        assert_close(again.posterior.mean(Z), mean, 1e-4)


class Counted:
    """The mean squared error, and a Ctrl-C after so many calls."""

    def __init__(self, most=np.inf):
        self.calls, self.most = 0, most

    def __call__(self, labels, predictions):
        self.calls += 1
        if self.calls > self.most:
            raise KeyboardInterrupt
        return np.mean((labels - predictions) ** 2)


def test_an_interrupted_search_resumes(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        search(score=Counted(9), out=tmp_path / "study", **ABSOLUTE)
    errors = expected(lambda shift: np.mean((left_out(shift) - Y) ** 2))
    for folder in (
        tmp_path / "study",
        shutil.copytree(FIXTURES / "search_format_1", tmp_path / "old"),
    ):
        for points in (2, 0):
            score = Counted()
            assert_close(search(score=score, out=folder, **ABSOLUTE).scores, errors, 1e-4)
            assert score.calls == 5 + points * len(RIDGES)


@pytest.mark.parametrize(
    "change",
    [
        {"grid": {"W_std": [0.5, 1.0, 2.5]}},
        {"make": lambda W_std: mlp(W_std, 0.1)},
        {"x": X[::-1]},
        {"y": -Y},
        {"get": "nngp"},
        {"diag_reg": [0.01, 0.1, 2.0]},
        {"diag_reg_absolute_scale": False},
        {"noise": 0.1},
        {"validation": (X, Y)},
        {"score": metrics.mean_absolute_error},
        {"mask_constant": 0.0},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_folder_never_serves_another_search(change, tmp_path):
    folder = shutil.copytree(FIXTURES / "search_format_1", tmp_path / "study")
    with pytest.raises(ValueError, match="from a different search"):
        search(**ABSOLUTE | {"score": Counted(), "out": folder} | change)


def test_a_folder_knows_the_constants_of_a_users_kernel(tmp_path):
    def run(gamma):
        def make(scale):
            return lambda a, b: scale * metrics.pairwise.rbf_kernel(a, b, gamma)

        return predict.search(make, {"scale": [1.0]}, X, Y, None, out=tmp_path).scores

    assert run(0.5) == run(0.5)
    with pytest.raises(ValueError, match="from a different search"):
        run(0.6)


def test_a_damaged_or_foreign_folder_is_left_alone(tmp_path):
    text = (FIXTURES / "search_format_1" / "search.json").read_text()
    score = json.loads(text)["done"]["0"]["scores"][0]
    for name, content, message in [
        ("search.json", text.replace(score, "0.5"), "search.json is damaged"),
        ("search.json", "", "search.json is damaged"),
        ("search.json", text.replace('"format": 1', '"format": 2'), "later release"),
        ("notes.txt", "mine", "not a search"),
    ]:
        (tmp_path / name).write_text(content)
        with pytest.raises((ValueError, FileExistsError), match=message):
            search(score=Counted(), out=tmp_path, **ABSOLUTE)
        assert (tmp_path / name).read_text() == content
        (tmp_path / name).unlink()


@pytest.mark.parametrize(
    ("options", "message", "remedy"),
    [
        ({"grid": {"diag_reg": [0.1]}}, "not in `grid`", {"diag_reg": [0.1]}),
        ({"grid": [{"W_std": 1.0}, {"depth": 1}]}, "same keywords", {}),
        ({"diag_reg": [[0.1]]}, "one ridge or a list", {"diag_reg": 0.1}),
        ({"diag_reg": [0.1, -1]}, "not negative", {}),
        ({"score": "acuracy"}, "Did you mean 'accuracy'", {"score": "accuracy"}),
        ({"score": lambda a, b: a - b}, "one number", {"score": lambda a, b: np.mean(a - b)}),
        (
            {"y": np.arange(12) % 3, "score": "accuracy"},
            r"np.eye\(k\)\[y\]",
            {"y": np.eye(3)[np.arange(12) % 3], "score": "accuracy"},
        ),
        ({"validation": Z}, r"must be `\(x_val, y_val\)`", {"validation": (Z, Y_Z)}),
        ({"validation": (Z, Y_Z[:, 0])}, "code its labels as `y`", {}),
        ({"validation": (Z * np.nan, Y_Z)}, "non-finite", {}),
        ({"solver": "cg"}, 'need solver="cholesky"', {"solver": "cholesky"}),
        ({"memory_limt": "1GiB"}, "Did you mean 'memory_limit'", {"memory_limit": "1GiB"}),
        ({"out": 3}, "path of a folder", {}),
    ],
)
def test_errors_and_their_remedies(options, message, remedy):
    with pytest.raises((TypeError, ValueError), match=message):
        search(**options)
    assert np.isfinite(search(**remedy).scores).all()
