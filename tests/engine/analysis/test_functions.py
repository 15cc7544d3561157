"""Any kernel function, with any arguments: tiled equals untiled, or it is an error."""

import functools
import gc
import math
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zarr
from support.agreement import assert_close
from support.kernels import examples, mlp, mlp_ntk, pooled_cnn, rbf

import ntkbatch as nb
from ntkbatch import stax

STRATEGIES = ["jit-of-batch", "jit-before-batch"]
X1, X2 = examples(7, 3), examples(5, 3, seed=1)


def tiled(function, size=3, **options):
    return nb.batch(function, size, **{"device_count": 1} | options)


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize(("n1", "n2"), [(7, 5), (10, None), (1, 8), (0, 8), (0, None)])
def test_sets_of_any_size(n1, n2, devices):
    x1, x2 = examples(n1, 3), n2 and examples(n2, 3, seed=1)
    with jax.default_device(jax.devices("cpu")[0]):
        batched = nb.batch(mlp().kernel_fn, 4, devices)
        assert_close(batched(x1, x2, "ntk"), mlp_ntk(x1, x2))
        plan = batched.plan(x1, x2, "ntk")
    assert max(plan.tile) <= 4
    assert plan.tile_count / devices <= math.ceil(n1 / 4) * math.ceil((n2 or n1) / 4)
    assert n1 == 0 or plan.tile == (min(n1, 4), 4)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda k: functools.partial(k, get="ntk"),
        lambda k: jax.jit(functools.partial(k, get="ntk")),
        lambda k: functools.partial(jax.jit(k, static_argnames="get"), get="ntk"),
    ],
)
def test_our_function_is_recognized_under_partial_and_jit(wrap):
    batched = tiled(wrap(mlp().kernel_fn))
    assert_close(batched(X1, None), mlp_ntk(X1))
    assert batched.plan(X1).triangle


def test_the_batched_function_goes_where_a_kernel_function_does():
    batched = tiled(mlp().kernel_fn)
    for call in (
        lambda: jax.jit(batched, static_argnums=2)(X1, X2, "ntk"),
        lambda: jax.jit(batched, static_argnames="get")(X1, X2, "ntk"),
        lambda: functools.partial(batched, get="ntk")(x1=X1, x2=X2),
        lambda: pickle.loads(pickle.dumps(batched))(X1, X2, "ntk"),
        lambda: tiled(batched, 4)(X1, X2, "ntk"),
    ):
        assert_close(call(), mlp_ntk(X1, X2))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("second", ["none", "copy", "other"])
def test_a_whole_kernel_with_spatial_axes(strategy, second):
    kernel_fn = stax.serial(stax.Conv(4, (2, 2), b_std=0.1), stax.Relu()).kernel_fn
    x1 = examples(5, 3, 4, 2)
    x2 = {"none": None, "copy": x1.copy(), "other": examples(4, 3, 4, 2, seed=1)}[second]
    assert_close(tiled(kernel_fn, 2, strategy=strategy)(x1, x2), kernel_fn(x1, x2))


def test_a_triangle_of_spatial_diagonals():
    kernel_fn, x = stax.Conv(4, (2, 2)).kernel_fn, examples(5, 3, 4, 2)
    actual = tiled(kernel_fn, 2)(x, None, "nngp", diagonal_spatial=True)
    assert_close(actual, kernel_fn(x, None, "nngp", diagonal_spatial=True))


@pytest.mark.parametrize("x2", [None, X2])
@pytest.mark.parametrize("get", [["ntk", "nngp"], "cov1", ("nngp", "shape1", "x1_is_x2"), "shape2"])
def test_every_form_of_get(get, x2):
    kernel_fn = mlp(1.3, 0.1).kernel_fn
    size = 0 if get == "shape2" else 3
    assert_close(tiled(kernel_fn, size)(X1, x2, get), kernel_fn(X1, x2, get))


@pytest.mark.parametrize("x2", [None, X2])
def test_variances_take_work_in_step_with_one_set(x2):
    assert tiled(mlp().kernel_fn).plan(X1, x2, "cov1").tile_count == 3


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("n2", [None, 4])
def test_a_kernel_as_input(strategy, n2):
    x1, x2 = examples(5, 3, 4, 2), n2 and examples(n2, 3, 4, 2, seed=1)
    kernel = stax.Conv(4, (2, 2), b_std=0.1).kernel_fn(x1, x2)
    rest = stax.serial(stax.Relu(), stax.GlobalAvgPool(), stax.Dense(1)).kernel_fn
    assert_close(tiled(rest, 2, strategy=strategy)(kernel), rest(kernel))


def test_trees_of_inputs_and_outputs():
    kernel_fn = stax.parallel(mlp(), mlp(2.0, 0.1)).kernel_fn
    x1 = [X1, examples(7, 2)]
    assert_close(tiled(kernel_fn)(x1, None, "ntk"), kernel_fn(x1, None, "ntk"))


def test_examples_on_another_axis():
    kernel_fn = stax.Dense(2, batch_axis=1, channel_axis=0).kernel_fn
    assert_close(tiled(kernel_fn)(X1.T, X2.T, "nngp"), X1 @ X2.T / 3)


def linear_ntk(x1, x2, get, params):
    """J Jᵀ of f(W, x) = x W, averaged over outputs, from an explicit Jacobian."""
    j1, j2 = (
        jax.jacobian(lambda w, x=x: x["inputs"] @ w)(params) for x in (x1, x1 if x2 is None else x2)
    )
    ntk = jnp.einsum("aoij,boij->ab", j1, j2, precision="highest") / params.shape[1]
    return dict.fromkeys(get, ntk)


def test_arguments_by_position_or_keyword():
    batched, x, params = tiled(linear_ntk), {"inputs": X1}, examples(3, 2)
    for result in (
        batched(x, None, ["ntk"], params),
        batched(x, None, ["ntk"], params=params),
        batched(x1=x, x2=x, get=["ntk"], params=params),
        batched(x, get=["ntk"], params=params),
    ):
        assert_close(result, {"ntk": X1 @ X1.T})


def test_the_sets_by_the_functions_own_names():
    assert_close(tiled(lambda a, b: rbf(a, b))(b=X2, a=X1), rbf(X1, X2))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_keyword_pairs_are_sliced_with_the_data_and_params_are_not(strategy):
    def weighted(x1, x2, *, weights, params):
        return jnp.outer(*weights) * rbf(x1, x2) * params[0].sum() + params[1].sum()

    options = {"weights": (X1[:, 0], X2[:, 1]), "params": (X1[:, 2], X2[:, 2])}
    assert_close(tiled(weighted, strategy=strategy)(X1, X2, **options), weighted(X1, X2, **options))


@pytest.mark.parametrize("x2", [None, X1[::-1]])
def test_a_result_for_each_example_takes_linear_work(x2):
    def diagonal(x1, x2):
        return (x1 * (x1 if x2 is None else x2)).sum(1)[:, None, None] * jnp.eye(3)[None]

    batched = tiled(diagonal)
    assert_close(batched(X1, x2), diagonal(X1, x2))
    assert batched.plan(X1, x2).tile_count == 3


@pytest.mark.parametrize("strategy", [*STRATEGIES, "batch-only"])
def test_a_function_that_adds_noise_on_the_diagonal(x64, strategy):
    def noisy(x1, x2):
        return rbf(x1, x2) + (1e-8 * jnp.eye(len(x1)) if x2 is None else 0)

    x = examples(7, 3)
    assert_close(tiled(noisy, strategy=strategy)(x, None), noisy(x, None), 1e-12)


@pytest.mark.parametrize("second", [None, "copy", "differs at the end", "shorter"])
def test_a_function_that_compares_the_sets_sees_the_whole_sets(second):
    def dropout(x1, x2):
        same = x2 is None or (x1.shape == x2.shape and jnp.all(x1 == x2))
        kernel = rbf(x1, x2)
        return kernel * (1 + same * jnp.eye(*kernel.shape))

    x1 = np.ones((5, 3), "float32")
    others = {"copy": x1.copy(), "differs at the end": np.r_[x1[:4], X2[:1]], "shorter": x1[:4]}
    x2 = others.get(second)
    assert_close(tiled(dropout, 2)(x1, x2), dropout(x1, x2))


def test_a_function_that_needs_both_sets_and_is_not_symmetric():
    def skewed(x1, x2):
        return rbf(x1, 2 * x2)

    assert_close(tiled(skewed)(X1, None), skewed(X1, X1))


def standardized(x):
    return (x - x.mean(0)[None]) / (x.std(0)[None] + 1e-3)


COUPLED = {
    "batch statistics": lambda a, b: rbf(standardized(a), standardized(b)),
    "a mean over one set": lambda a, b: rbf(a, b).mean(1),
    "a total": lambda a, b: rbf(a, b).sum(),
    "the number of examples": lambda a, b: rbf(a, b) / len(a),
    "position": lambda a, b: jnp.tril(rbf(a, b)),
    "a flattened result": lambda a, b: rbf(a, b).ravel(),
    "a set against itself": lambda a, b: (rbf(a, b), rbf(a, a)),
    "a captured row for each example": lambda a, b: rbf(a + X1, b),
}


@pytest.mark.parametrize("function", COUPLED.values(), ids=COUPLED)
def test_coupled_examples_are_computed_whole_or_refused(function):
    assert_close(nb.batch(function)(X1, X2), function(X1, X2))
    with pytest.raises(ValueError, match="cannot be computed in tiles, because"):
        tiled(function, 4)(X1, X2)


def test_coupling_is_found_in_the_branch_for_one_set_and_for_any_argument():
    def ridged(x1, x2):
        kernel = rbf(x1, x2) * (x1**2).sum(1)[:, None]
        return kernel + (x2 is None) * 0.1 * kernel.diagonal().mean() * jnp.eye(*kernel.shape)

    with pytest.raises(ValueError, match="coupled"):
        tiled(ridged)(X1, None)
    with pytest.raises(ValueError, match="coupled"):
        tiled(lambda a, b, c: rbf(a - c * a.mean(), b))(X1, X2, jnp.zeros(()))


@pytest.mark.parametrize("x2", [X1, X1[3:6]])
def test_a_numpy_function_that_compares_the_sets(x2):
    def noisy(a, b):
        return np.inner(a, b) + np.array_equal(a, b) * np.eye(len(a), len(b))

    assert_close(tiled(noisy)(X1, x2), noisy(X1, x2), 1e-6)


def test_numpy_code_that_jax_could_trace_keeps_its_precision():
    x = np.full((4, 3), 50_000)
    np.testing.assert_array_equal(tiled(lambda a, b: a @ b.T)(x, x), x @ x.T)


def test_nothing_stale_is_kept_from_an_earlier_call():
    class Settings:
        scale = 1.0

    settings, batched = Settings(), tiled(lambda a, b, settings: rbf(a, b, settings.scale))
    batched(X1, X2, settings)
    settings.scale = 2.0
    assert_close(batched(X1, X2, settings), rbf(X1, X2, 2.0))
    batched = tiled(lambda a, b, g: (np.inner(a, b), float(g)))
    assert [batched(X1, X2, np.float32(g))[1] for g in (1, 2)] == [1, 2]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_random_keys_shared_and_for_each_example(strategy):
    def noisy(x1, x2, rng, keys):
        first, second = (jax.vmap(jax.random.normal)(k) for k in keys)
        return rbf(x1, x2) * jax.random.normal(rng) + jnp.outer(first, second)

    key = jax.random.key(0)
    options = {"rng": key, "keys": (jax.random.split(key, 7), jax.random.split(key, 5))}
    assert_close(tiled(noisy, strategy=strategy)(X1, X2, **options), noisy(X1, X2, **options))


def test_several_kernels_as_input():
    kernels = stax.parallel(mlp(), mlp(2.0)).kernel_fn([X1, X1], [X2, X2])
    rest = stax.serial(stax.parallel(mlp(), mlp()), stax.FanInSum()).kernel_fn
    assert_close(tiled(rest)(kernels, None, "ntk"), rest(kernels, None, "ntk"))


def test_a_plan_from_shapes_alone():
    x = jax.ShapeDtypeStruct((7, 3), np.float32)
    for function, args in ((mlp().kernel_fn, ()), (mlp().kernel_fn, ("cov1",)), (np.inner, ())):
        assert tiled(function).plan(x, x, *args).tile[0] == 3


def test_with_jit_disabled():
    with jax.disable_jit():
        assert_close(tiled(rbf)(X1, X2), rbf(X1, X2))


def test_coupling_is_found_under_transforms_and_in_numpy():
    with pytest.raises(ValueError, match="coupled"):
        jax.vmap(lambda w: tiled(lambda a, b: rbf(a - a.mean(), b, w))(X1, X2))(jnp.ones(2))
    with pytest.raises(ValueError, match="coupled"):
        tiled(lambda a, b: np.dot(a - np.median(a), b.T))(X1, X2)
    with pytest.raises(nb.MemoryBudgetError, match="coupled"):
        nb.batch(COUPLED["batch statistics"], memory_limit="1MB")(*[examples(200, 100)] * 2)


class Convertible:
    def __array__(self, dtype=None, copy=None):
        return np.asarray(X1, dtype)


class Variable:
    def __jax_array__(self):
        return jnp.asarray(X1)


def memmap(path):
    np.save(path / "x.npy", X1)
    return np.load(path / "x.npy", mmap_mode="r")


KINDS = {
    "jax": lambda _: jnp.asarray(X1),
    "float64": lambda _: X1.astype(float),
    "big-endian": lambda _: X1.astype(">f4"),
    "long double": lambda _: X1.astype(np.longdouble),
    "column-major": lambda _: np.asfortranarray(X1),
    "strided": lambda _: np.repeat(X1, 2, 1)[:, ::2],
    "lists": lambda _: X1.tolist(),
    "__array__": lambda _: Convertible(),
    "__jax_array__": lambda _: Variable(),
    "memmap": memmap,
    "zarr": lambda path: zarr.create_array(path / "x", data=X1, chunks=(2, 3)),
}


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("kind", KINDS)
def test_arrays_of_every_kind(kind, strategy, tmp_path):
    batched = tiled(mlp().kernel_fn, strategy=strategy)
    assert_close(batched(KINDS[kind](tmp_path), X2, "ntk"), mlp_ntk(X1, X2))


@pytest.mark.parametrize("dtype", ["uint8", "int64", "bool", "float16", jnp.bfloat16])
def test_narrow_and_integer_dtypes(dtype):
    x = (abs(X1) * 50 + 1).astype(dtype)
    assert_close(tiled(mlp().kernel_fn)(x, None, "ntk"), mlp_ntk(x))


def test_integers_are_never_wrapped_around():
    with pytest.raises(OverflowError, match="floating point"):
        tiled(rbf)(np.full((4, 2), 2**40), None)


def test_an_input_on_disk_is_read_a_tile_at_a_time():
    reads = []

    class Stored:
        shape, dtype, chunks = X1.shape, X1.dtype, (1, 3)

        def __getitem__(self, window):
            reads.append(len(X1[window]))
            return X1[window]

        def __array__(self, dtype=None, copy=None):
            raise AssertionError("read whole")

    assert_close(tiled(mlp().kernel_fn)(Stored(), None, "ntk"), mlp_ntk(X1))
    assert max(reads) == 3


def test_a_new_w_std_reuses_the_plan():
    plans = [tiled(mlp(w).kernel_fn).plan(X1, X2, "ntk") for w in (1.0, 2.0)]
    assert plans[0] is plans[1]


def test_programs_are_freed_with_their_function():
    def plan_of(function, *args):
        batched = tiled(function)
        batched(X1, X2, *args)
        return weakref.ref(batched.plan(X1, X2, *args))

    foreign = plan_of(lambda a, b: rbf(a, b))
    ours = [plan_of(stax.Dense(width + 100).kernel_fn, "ntk") for width in range(6)]
    gc.collect()
    assert foreign() is None
    assert ours[0]() is None


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda k: nb.batch(k)(X1, examples(4, 2), "ntk"), ValueError, "shape"),
        (lambda k: nb.batch(k)(X1, X2, "ntkk"), KeyError, "ntk"),
        (lambda k: nb.batch(k)(X1, X2, gett="ntk"), TypeError, "get"),
        (lambda k: nb.batch(k)(), TypeError, "x1"),
        (lambda k: nb.batch(rbf)(1.0, 2.0), ValueError, "axis of examples"),
        (lambda k: nb.batch(rbf)([[1, 2], [3]], None), ValueError, "rectangular"),
        (lambda k: nb.batch(rbf)(X1, examples(4, 2)), (TypeError, ValueError), "broadcast"),
        (lambda k: nb.batch(pooled_cnn()), TypeError, "kernel_fn"),
        (lambda k: jax.jit(nb.batch(np.inner))(X1, X2), TypeError, "cannot be traced"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call(mlp().kernel_fn)
