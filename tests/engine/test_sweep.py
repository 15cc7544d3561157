import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.datasets import load_digits
from support.agreement import assert_close
from support.kernels import examples, logged_plans, mlp, mlp_ntk, pooled_cnn

import ntkbatch as nb
from ntkbatch import stax
from ntkbatch._core import compat

X, X2 = examples(7, 3), examples(4, 3, seed=1)


def sweep(*args, **options):
    return nb.sweep(*args, device_count=1, **options)


def looped(grid, x2=None, get="ntk"):
    (name1, values1), (name2, values2) = grid.items()
    rows = [[mlp(**{name1: a, name2: b}).kernel_fn(X, x2, get) for b in values2] for a in values1]
    return np.array(rows)


def test_a_sweep_over_real_images_equals_a_plain_loop():
    x, ws = load_digits().images[:40, :, :, None] / 16, np.linspace(0.5, 2.5, 6)
    with logged_plans() as plans:
        kernels = sweep(pooled_cnn, {"W_std": ws}, x, batch_size=16, memory_limit="64MiB")
    assert [plan.mapped[0][1] for plan in plans] == [6]
    for w, kernel in zip(ws, kernels, strict=True):
        assert_close(kernel, pooled_cnn(w).kernel_fn(x, None, "ntk"))


@pytest.mark.parametrize(
    "grid",
    [
        {"W_std": jnp.array([1.0, 2.0]), "b_std": (0, 0.1, 0.2)},
        {"W_std": [1.0, 2.0, 3.0], "depth": np.arange(1, 3)},
        {"b_std": [None, 0.5], "W_std": [1.5]},
    ],
)
def test_one_leading_axis_for_each_key(grid):
    kernels = sweep(mlp, grid, X, X2, ("nngp", "ntk"), batch_size=4)
    assert_close(kernels.nngp, looped(grid, X2, "nngp"))
    assert_close(kernels.ntk, looped(grid, X2))


def test_reduce_may_use_numpy_and_never_holds_every_kernel():
    x, ws = examples(200, 3), np.linspace(1, 2, 20)

    def score(kernel):
        return {"trace": np.trace(np.asarray(kernel))}

    with logged_plans() as plans:
        scores = sweep(mlp, {"W_std": ws}, x, reduce=score, memory_limit="2MiB")
    assert max(plan.result_bytes for plan in plans) <= 2**19
    assert_close(scores, {"trace": ws**4 * np.trace(mlp_ntk(x))})


@pytest.mark.parametrize("reduce", [None, jnp.sum])
def test_a_sweep_is_differentiable_in_its_grid(reduce):
    ws = jnp.array([1.0, 2.0, 3.0])
    slopes = jax.jit(jax.grad(lambda ws: sweep(mlp, {"W_std": ws}, X, reduce=reduce).sum()))(ws)
    assert_close(slopes, 4 * np.array(ws) ** 3 * mlp_ntk(X).sum())


def test_several_structures_keep_to_the_limit_and_the_mesh():
    grid, x = {"W_std": np.ones(8), "depth": [1, 2]}, examples(256, 3)
    with pytest.raises(nb.MemoryBudgetError, match="4 MiB"):
        sweep(mlp, grid, x, memory_limit="3MiB")
    with jax.default_device(jax.devices("cpu")[0]):
        kernels = nb.sweep(mlp, grid, x, memory_limit="3MiB", device_count=2, backend="xla")
    assert {shard.data.nbytes for shard in kernels.addressable_shards} == {2**21}


def test_a_family_of_plain_triples():
    def network(scale):
        return None, None, lambda a, b, get: scale * mlp().kernel_fn(a, b, get)

    assert_close(sweep(network, {"scale": [1, 2]}, X), np.multiply.outer([1, 2], mlp_ntk(X)))


@pytest.mark.parametrize(
    ("grid", "options", "message"),
    [
        ([1.0, 2.0], {}, "must map keywords"),
        ({"W_std": 1.0}, {}, "sequence of values"),
        ({"W_std": []}, {}, "is empty"),
        ({"W_sdt": [1.0]}, {}, "W_sdt"),
        ({"W_std": [1.0]}, {"memory_limt": 10}, "Did you mean 'memory_limit'"),
        ({"W_std": [1.0]}, {"out": "k.zarr", "reduce": jnp.sum}, "one of the two"),
    ],
)
def test_bad_sweeps(grid, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sweep(mlp, grid, X, **options)


def test_a_list_of_points_gives_one_axis(tmp_path):
    points = [{"W_std": 1.5, "depth": np.int64(2)}, {"depth": 1, "W_std": jnp.array(0.5)}]
    expected = np.array([mlp(1.5, depth=2).kernel_fn(X, None, "ntk"), 0.5**4 * mlp_ntk(X)])
    assert_close(sweep(mlp, points, X), expected)
    assert_close(sweep(mlp, points, X, out=tmp_path / "k.zarr")[...], expected)


def test_other_keywords_go_to_the_kernel_function():
    def network(W_std):
        return stax.serial(stax.Dense(4, W_std), stax.Aggregate(), stax.GlobalAvgPool())

    x, graphs = examples(5, 3, 2), examples(5, 3, 3, seed=1)
    x[0, 1] = -1
    keywords = {"pattern": (graphs, graphs), "mask_constant": -1}
    unit = network(1.0).kernel_fn(x, None, "ntk", **keywords)
    kernels = sweep(network, {"W_std": [1.0, 2.0]}, x, batch_size=3, **keywords)
    assert_close(kernels, np.multiply.outer([1, 4], unit))
    with pytest.raises(TypeError, match="Did you mean 'mask_constant'"):
        sweep(mlp, {"W_std": [1.0]}, X, mask_const=0)


OVERFLOWING = {"W_std": [1.0, 1e12, 2.0]}
NAMED = r"At \(W_std=1e\+12\): .*overflowed"


def test_a_point_that_overflows_is_named_and_the_others_are_kept():
    def score(kernel):
        return nb.predict.leave_one_out_error(kernel, X[:, 0])

    def others(kernel):
        return {"hits": (kernel.argmax(1) == 0).sum(), "is_finite": jnp.isfinite(kernel).all()}

    with pytest.warns(nb.predict.AccuracyWarning, match=NAMED):
        scores = sweep(mlp, OVERFLOWING, X, reduce=score)
    assert np.allclose(scores, np.array([1, np.nan, 1]) * score(mlp_ntk(X)), 1e-3, equal_nan=True)
    with pytest.warns(nb.predict.AccuracyWarning, match=NAMED):
        results = sweep(mlp, OVERFLOWING, X, reduce=others)
    assert np.isnan(results["hits"]).tolist() == [False, True, False]
    assert results["is_finite"].tolist() == [True, False, True]
    with pytest.warns(nb.predict.AccuracyWarning, match=NAMED):
        assert_close(sweep(mlp, OVERFLOWING, X)[0], mlp_ntk(X))


def test_a_point_that_cannot_be_solved_gives_nan_but_a_fault_of_all_is_raised():
    def volume(kernel):
        return np.linalg.cholesky(np.asarray(kernel) - 1e-3 * np.eye(7)).trace()

    with pytest.warns(nb.predict.AccuracyWarning, match=r"At \(W_std=0.01\): The result is NaN"):
        volumes = sweep(mlp, {"W_std": [0.01, 2.0]}, X, reduce=volume)
    assert np.isnan(volumes[0]) and np.isclose(volumes[1], volume(16 * mlp_ntk(X)), 1e-4)
    with pytest.raises(ValueError, match="`y` has non-finite"):
        sweep(
            mlp,
            {"W_std": [1.0, 2.0]},
            X,
            reduce=lambda k: nb.predict.leave_one_out_error(k, X * np.nan),
        )


def test_reduce_predicts_as_fit_does_from_a_nearly_singular_kernel():
    x, y = examples(18, 5), examples(12, 2, seed=1)

    def mean(kernel):
        return nb.predict.gp_inference(kernel[:12, :12], y)("ntk", kernel[12:, :12])

    means = sweep(mlp, {"W_std": [0.3, 1.5], "b_std": [0.3], "depth": [8]}, x, reduce=mean)
    assert means.dtype == np.float32
    for w, actual in zip([0.3, 1.5], means[:, 0, 0], strict=True):
        with compat.enable_x64(True):
            kernel = np.asarray(mlp(w, 0.3, 8).kernel_fn(x, None, "ntk"))
        assert np.allclose(actual, kernel[12:, :12] @ np.linalg.solve(kernel[:12, :12], y), 0, 2e-3)
