"""`fit`, by either solver, against regression written out in NumPy."""

import functools
import pickle

import jax
import numpy as np
import pytest
import scipy.stats
from support import regression
from support.agreement import assert_close
from support.kernels import examples, logged_plans, mlp, mlp_ntk, program_bytes

import ntkbatch as nb
from ntkbatch import predict, stax
from ntkbatch._predict.linalg import factor, nystrom
from ntkbatch._predict.ridge import Ridge
from ntkbatch._predict.solvers import conjugate_gradients, table
from ntkbatch._predict.solvers.budget import Budget
from ntkbatch._predict.solvers.protocol import MemoryNeed, Solver
from ntkbatch._runtime import memory

X, Y, Z = examples(12, 5), examples(12, 2, seed=1), examples(6, 5, seed=2)
NOISE = np.linspace(0, 0.2, 12)
RIDGE = {"diag_reg": 0.1, "diag_reg_absolute_scale": True, "tolerance": 1e-5}
MANY, LABELS = examples(700, 5), examples(700, 2, seed=1)


@pytest.mark.parametrize("solver", ["cholesky", "cg"])
@pytest.mark.parametrize("get", ["ntk", "nngp", "ntkgp"])
def test_means_and_variances(get, solver):
    posterior = predict.fit(mlp().kernel_fn, X, Y, get, solver=solver, noise=NOISE, **RIDGE)
    mean, covariance = regression.posterior(get, X, Y, Z, 0.1 + NOISE)
    assert (posterior.solver, posterior.jitter, posterior.converged) == (solver, 0, True)
    assert_close(posterior.mean(Z), mean, 1e-4)
    assert_close(posterior.variance(Z), np.diagonal(covariance), 1e-4)


def test_a_small_limit_brings_conjugate_gradients_and_holds_no_kernel():
    with logged_plans() as plans:
        posterior = predict.fit(mlp().kernel_fn, MANY, LABELS, diag_reg=0.01, memory_limit="1MiB")
    assert posterior.solver == "cg" and "Cholesky needs 5.69 MiB" in posterior.reason
    assert max(plan.peak_bytes for plan in plans) < 2**20
    kernel = mlp_ntk(MANY)
    shift = 0.01 * np.diagonal(kernel).mean()
    residuals = LABELS - (kernel + shift * np.eye(700)) @ np.asarray(posterior.weights)
    residual = (np.linalg.norm(residuals, axis=0) / np.linalg.norm(LABELS, axis=0)).max()
    assert residual < 1e-3 and posterior.residual == pytest.approx(residual, rel=0.1)
    assert 3 < posterior.passes < 100


def test_variances_come_a_few_points_at_a_time(monkeypatch):
    monkeypatch.setattr("ntkbatch._predict.solvers.cholesky._MOST_POINTS", 4)
    posterior = predict.fit(mlp().kernel_fn, X, Y, **RIDGE)
    expected = np.diagonal(regression.posterior("ntk", X, Y, Z[:5], 0.1)[1])
    assert_close(posterior.variance(Z[:5]), expected, 1e-4)
    assert_close(jax.jit(predict.Posterior.variance)(posterior, Z[:5]), expected, 1e-4)


def test_a_limit_with_no_room_for_float64_still_allows_cholesky():
    posterior = predict.fit(mlp().kernel_fn, MANY, LABELS, memory_limit="8MiB", **RIDGE)
    assert posterior.solver == "cholesky"
    with logged_plans() as plans:
        mean = posterior.mean(Z)
    assert_close(mean, regression.posterior("ntk", MANY, LABELS, Z, 0.1)[0], 1e-3)
    assert plans[0].memory_limit < 2**23 - 4 * 700**2


def test_on_a_mesh_and_from_a_store_that_batch_wrote(tmp_path):
    kernel_fn, expected = mlp().kernel_fn, regression.posterior("ntk", X, Y, Z, 0.1)[0]
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:3]), ("tiles",))
    nb.batch(kernel_fn, 5, out=tmp_path / "ntk.zarr")(X, None, "ntk")
    for solver in ("cholesky", "cg"):
        with logged_plans() as plans:
            posterior = predict.fit(kernel_fn, X, Y, solver=solver, mesh=mesh, **RIDGE)
        assert plans[-1].device_count == 3
        assert_close(posterior.mean(Z), expected, 1e-4)
        with logged_plans() as plans:
            posterior = predict.fit(
                kernel_fn, X, Y, solver=solver, out=tmp_path / "ntk.zarr", **RIDGE
            )
        assert not plans
        assert_close(posterior.mean(Z), expected, 1e-4)
    assert jax.eval_shape(posterior.variance, Z).shape == (6,)  # Without the store.


def test_moving_free_memory_is_no_reason_to_plan_again(monkeypatch):
    kernel_fn, runs = mlp().kernel_fn, []
    for free in (2**33 + 10**7, 2**33 + 2 * 10**7):
        monkeypatch.setattr(memory, "free_on_host", lambda free=free: free)
        with logged_plans() as plans:
            predict.fit(kernel_fn, X, Y, **RIDGE).variance(Z)
        runs.append(plans)
    assert runs[0] and all(a is b for a, b in zip(*runs, strict=True))


def test_a_float64_kernel_is_rounded_if_only_float32_fits(monkeypatch):
    def linear(a, b):
        return np.einsum("ik,jk->ij", np.asarray(a, float), a if b is None else b)

    def factorize(kernel, *args, original=factor.factorize):
        sizes.append(sum(part.nbytes for part in jax.tree.leaves(kernel)))
        return original(kernel, *args)

    sizes = []
    monkeypatch.setattr(factor, "factorize", factorize)
    predict.fit(linear, MANY, LABELS, None, memory_limit="8MiB", diag_reg=1)
    assert sizes == [4 * 700**2]


def test_tiles_get_more_than_their_share_if_one_pair_needs_it():
    layers = stax.Conv(1, (3,)), stax.Relu(), stax.GlobalAvgPool()
    kernel_fn = nb.batch(stax.serial(*layers).kernel_fn, 1, 1)
    x, y, options = examples(3, 200)[..., None], Y[:3], {"solver": "cg", "backend": "xla", **RIDGE}
    pair = kernel_fn.plan(x, None, "ntk", backend="xla").peak_bytes
    posterior = predict.fit(kernel_fn, x, y, memory_limit=2 * pair, **options)
    kernel = np.asarray(kernel_fn(x, None, "ntk", backend="xla"))
    assert_close(posterior.weights, np.linalg.solve(kernel + 0.1 * np.eye(3), y), 1e-4)
    with pytest.raises(nb.MemoryBudgetError, match=memory.format_bytes(pair // 2)):
        predict.fit(kernel_fn, x, y, memory_limit=pair // 2, **options)


@pytest.mark.thorough
def test_conjugate_gradients_under_grad_alone_on_several_devices():
    slope = jax.grad(
        lambda w: predict.fit(mlp(w).kernel_fn, X, Y, solver="cg", **RIDGE).weights[0, 0]
    )
    expected = regression.slope(
        lambda w: np.linalg.solve(w**4 * mlp_ntk(X) + 0.1 * np.eye(12), Y), 1
    )
    assert slope(1.0) == pytest.approx(expected[0, 0], 1e-3)


@pytest.mark.parametrize("solver", [pytest.param("cholesky", marks=pytest.mark.thorough), "cg"])
def test_inside_jit_grad_and_vmap(solver):
    def total(w):
        return predict.fit(mlp(w).kernel_fn, X, Y, solver=solver, **RIDGE).mean(Z).sum()

    def expected(w):
        return regression.posterior("ntk", X, Y, Z, 0.1 / w**4)[0].sum()

    ws = np.array([0.75, 1.0])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(total)))(ws)
    assert_close(values, np.array([expected(w) for w in ws]), 1e-4)
    assert_close(slopes, np.array([regression.slope(expected, w) for w in ws]), 1e-3)


def test_a_posterior_is_a_pytree_that_does_not_retrace():
    traces = []

    @jax.jit
    def moments(posterior, z):
        traces.append(None)
        return posterior.mean(z), posterior.variance(z)

    for w in (1.0, 2.0):
        mean, covariance = regression.posterior("nngp", X, Y[:, 0], Z, 0.1 / w**4)
        posterior = predict.fit(mlp(w).kernel_fn, X, Y[:, 0], "nngp", **RIDGE)
        assert_close(moments(posterior, Z), (mean, w**4 * np.diagonal(covariance)), 1e-4)
    assert len(traces) == 1


def test_a_failure_to_converge_is_reported():
    with pytest.warns(predict.AccuracyWarning, match="did not converge: after 3 passes"):
        posterior = predict.fit(mlp().kernel_fn, MANY, LABELS, memory_limit="1MiB", max_passes=3)
    assert not posterior.converged and posterior.residual > 1e-3


def test_conjugate_gradients_show_progress(capsys):
    predict.fit(mlp().kernel_fn, X, Y, solver="cg", progress=True, **RIDGE)
    assert "100/100" in capsys.readouterr().err


@pytest.mark.parametrize("solver", ["cholesky", "cg"])
def test_a_numpy_kernel_and_inputs_on_disk(solver, tmp_path):
    np.save(tmp_path / "x.npy", X)
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    posterior = predict.fit(mlp_ntk, x, Y, None, solver=solver, **RIDGE)
    mean, covariance = regression.posterior("ntkgp", X, Y, Z, 0.1)
    assert_close(posterior.mean(Z), mean.astype(np.float32), 1e-4)
    assert_close(posterior.variance(Z), np.diagonal(covariance), 1e-4)


def scores(w):
    matrix = w**4 * mlp_ntk(X) + np.diag(0.1 + NOISE)
    likelihood = scipy.stats.multivariate_normal(cov=matrix).logpdf(Y.T).sum()
    others = [np.delete(np.arange(len(X)), i) for i in range(len(X))]
    guesses = [
        matrix[i, rest] @ np.linalg.solve(matrix[np.ix_(rest, rest)], Y[rest])
        for i, rest in enumerate(others)
    ]
    return np.array([likelihood, np.mean((Y - guesses) ** 2)])


def test_the_scores_and_their_derivatives_as_the_reduce_of_a_sweep():
    ridge = {"diag_reg": 0.1, "diag_reg_absolute_scale": True, "noise": NOISE}

    def both(kernel):
        functions = predict.log_marginal_likelihood, predict.leave_one_out_error
        return jax.numpy.stack([function(kernel, Y, **ridge) for function in functions])

    def swept(ws):
        return nb.sweep(mlp, {"W_std": ws}, X, reduce=both)

    ws = np.float32([1, 1.5])
    np.testing.assert_allclose(swept(ws), [scores(1), scores(1.5)], rtol=1e-5)
    slopes = jax.jit(jax.jacrev(lambda ws: swept(ws).sum(0)))(ws)
    np.testing.assert_allclose(slopes.T, [regression.slope(scores, w) for w in (1, 1.5)], rtol=1e-3)
    posterior = predict.fit(mlp().kernel_fn, X, Y, **ridge)
    found = posterior.log_marginal_likelihood(), posterior.leave_one_out_error()
    np.testing.assert_allclose(found, scores(1), rtol=1e-5)


def test_cholesky_takes_no_more_than_the_choice_counts():
    side = 1500
    kernel, y = (jax.ShapeDtypeStruct((side, n), np.float32) for n in (side, 1))
    for lean in (True, False):
        attempt = functools.partial(factor._attempt, epsilon=1e-7, widen=not lean)
        taken = program_bytes(attempt, kernel, y, Ridge.checked(0.1, False), np.float32(0))
        assert 0.7 < (4 * side**2 + taken) / factor.peak_bytes(side, 4, lean) < 1.02


def test_the_choice_for_a_large_problem_keeps_to_the_limit():
    budget = Budget(60_000, 10, 4, 2**31, "`memory_limit`", resident=60_000 * 784 * 4)
    rank, tile_bytes = conjugate_gradients.shares(budget)
    assert table.choose(table.candidates("auto"), budget)[0].name == "cg" and rank > 2000
    assert budget.resident + tile_bytes + nystrom.peak_bytes(60_000, rank, 4) < 2**31


def test_a_new_solver_is_a_class_and_a_line_in_the_table(monkeypatch, tmp_path):
    class Inverse(Solver):
        name, is_exact, _children = "inverse", False, ("weights", "jitter", "inverse", "diagonal")

        @classmethod
        def cost(cls, budget):
            return MemoryNeed(0, "An inverse needs nothing", "")

        @classmethod
        def fit(cls, regression, y, budget, repair):
            kernel = regression.source.train_kernels((regression.kernel,))[regression.kernel]
            diagonal = np.diagonal(kernel)
            inverse = np.linalg.inv(kernel + 0.125 * np.eye(len(kernel)))
            return cls(weights=inverse @ y, jitter=0.0, inverse=inverse, diagonal=diagonal)

        def variances(self, regression, test, budget):
            def of(block):
                return block.variances(self.inverse @ block.cross, self.diagonal)

            return regression.variances(of, test, 100, budget.limit)

    monkeypatch.setitem(table.SOLVERS, Inverse.name, Inverse)
    assert Inverse not in table.candidates("auto")
    fitted = predict.fit(mlp().kernel_fn, X, Y, solver="inverse", **RIDGE | {"diag_reg": 0.125})
    fitted.save(tmp_path / "inverse.npz")
    mean, covariance = regression.posterior("ntk", X, Y, Z, 0.125)
    for posterior in (predict.load(tmp_path / "inverse.npz"), pickle.loads(pickle.dumps(fitted))):
        assert posterior.solver == "inverse"
        assert_close(
            (posterior.mean(Z), posterior.variance(Z)), (mean, covariance.diagonal()), 1e-4
        )
    monkeypatch.undo()
    with pytest.raises(ValueError, match=r"solver 'inverse'\. Upgrade"):
        predict.load(tmp_path / "inverse.npz")


def test_a_stack_of_posteriors_is_pickled_whole():
    posterior = predict.fit(mlp().kernel_fn, X, Y, noise=NOISE)
    stack = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), posterior)
    second = jax.tree.map(lambda leaf: leaf[1], pickle.loads(pickle.dumps(stack)))
    assert_close(second.mean(Z), posterior.mean(Z))


IMAGES = stax.serial(stax.Conv(1, (2,)), stax.Relu()).kernel_fn


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"y": Y[:5]}, ValueError, "5 labels, but `x` has 12"),
        ({"y": Y * np.nan}, ValueError, "`y` has non-finite"),
        ({"x": X * np.inf}, ValueError, "`x` has non-finite"),
        ({"get": "nkt"}, KeyError, "Did you mean 'ntk'"),
        ({"get": None}, ValueError, "name one"),
        ({"kernel_fn": functools.partial(IMAGES, get="nngp")}, ValueError, "bound to it"),
        ({"kernel_fn": mlp_ntk}, TypeError, "Use get=None"),
        ({"kernel_fn": nb.empirical_ntk_fn(np.dot)}, TypeError, "Use get=None"),
        ({"y": {"labels": Y}}, TypeError, "`y` must hold numbers"),
        ({"solver": "cholseky"}, ValueError, "Did you mean 'cholesky'"),
        ({"noise": np.ones(3)}, ValueError, "each of the 12 examples"),
        ({"noise": -NOISE}, ValueError, "`noise` must be finite and not negative"),
        ({"tolerance": 0}, ValueError, "`tolerance` must"),
        ({"diag_regs": 1}, TypeError, "no keyword 'diag_regs'"),
        ({"solver": "cholesky", "memory_limit": 3000}, nb.MemoryBudgetError, 'solver="auto"'),
        ({"memory_limit": 1000}, nb.MemoryBudgetError, "Conjugate gradients need"),
        ({"kernel_fn": IMAGES, "x": X[..., None]}, ValueError, "Flatten or GlobalAvgPool"),
    ],
)
def test_misuse_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        predict.fit(**{"kernel_fn": mlp().kernel_fn, "x": X, "y": Y} | changes)


def test_the_scores_need_the_direct_solver():
    with pytest.raises(ValueError, match="needs the direct solver"):
        predict.fit(mlp().kernel_fn, X, Y, solver="cg", **RIDGE).log_marginal_likelihood()
