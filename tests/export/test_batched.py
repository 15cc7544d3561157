"""Batched functions through `jax.export`: right at any size, and still in tiles."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import finite
from support.agreement import assert_close
from support.compiling import optimized, usual_buffers
from support.exporting import assert_portable, exported, like
from support.kernels import examples, logged_plans, mlp, mlp_ntk, pooled_cnn, rbf

import ntkbatch as nb
from ntkbatch import stax

X, Y = examples(11, 3), examples(10, 3, seed=1)
SIZES = [(1, 10), (11, 3)]


def gram(x1, x2):
    return jnp.tanh(x1 @ x2.T)


def fixed_gram(x1, x2):
    """Takes no symbolic size."""
    return gram(x1, x2).reshape(len(x1), len(x2))


def test_ours_below_a_tile_and_ragged():
    batched = nb.batch(mlp().kernel_fn, 4, progress=True)
    call = exported(lambda a, b: (batched(a, b, "ntk"), batched(a, None, "ntk")), X, Y)
    for n1, n2 in SIZES:
        assert_close(call(X[:n1], Y[:n2]), (mlp_ntk(X[:n1], Y[:n2]), mlp_ntk(X[:n1])))


def test_an_operation_that_refuses_a_symbolic_size_only_when_lowered():
    def grouped(x1, x2):
        each = jax.vmap(lambda a: jnp.convolve(a, a, "valid"))(x1)  # A group for each example.
        return each * x2[None, :, 0]

    expected = (X * X[:, ::-1]).sum(1)[:, None] * Y[:, 0]
    assert_close(exported(nb.batch(grouped, 4), X, Y)(X, Y), expected)


@pytest.mark.parametrize("function", [gram, fixed_gram])
def test_a_users_function_with_its_gradient_and_product(function):
    batched = nb.batch(function, 4)

    def results(a, b):
        slope = jax.grad(lambda a: batched(a, b).sum())(a)
        return batched(a, b), slope, batched.matvec(a, b, b[:, 0])

    call = exported(results, X, Y)
    for n1, n2 in SIZES:
        k, y = np.tanh(X[:n1] @ Y[:n2].T), Y[:n2]
        assert_close(call(X[:n1], y), (k, (1 - k**2) @ y, k @ y[:, 0]))


@pytest.mark.parametrize("function", [gram, functools.partial(stax.Dense(1).kernel_fn, get="ntk")])
def test_one_example_is_not_padded_to_a_tile(function):
    text = jax.jit(exported(nb.batch(function, 4), X, Y)).lower(X[:1], Y).compile().as_text()
    assert "f32[1,4]" in text
    assert "f32[4,4" not in text


def test_a_product_over_a_triangle():
    batched = nb.batch(mlp().kernel_fn, 4)
    call = exported(lambda x: batched.matvec(x, None, x[:, 0], "ntk"), X)
    for n in (2, 11):
        assert_close(call(X[:n]), mlp_ntk(X[:n]) @ X[:n, 0])


def test_an_open_sweep():
    def ntks(w):
        return jax.vmap(lambda w: nb.batch(mlp(w).kernel_fn, 4)(X, None, "ntk"))(w)

    w = np.linspace(1, 2, 37, dtype=np.float32)
    assert_close(exported(ntks, w)(w), np.multiply.outer(w**4, mlp_ntk(X)))


def test_whether_the_sets_are_equal_is_found_when_it_runs():
    net = stax.serial(stax.Dense(1), stax.Relu(), stax.Dropout(0.5), stax.Dense(1))
    x, batched = np.ones((5, 2), np.float32), nb.batch(net.kernel_fn, 2)
    call = exported(lambda a, b: (batched(a, b, "nngp"), batched(a, x, "nngp")), x, x)
    for n1, n2 in [(5, 5), (1, 1), (4, 5)]:
        expected = [(1 + (n1 == n) * np.eye(n1, n)) / 2 for n in (n2, 5)]
        assert_close(call(x[:n1], x[:n2]), tuple(expected))


@optimized()
@pytest.mark.parametrize("ours", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_scratch_keeps_to_the_limit_at_any_size(ours):
    function = functools.partial(pooled_cnn(depth=1).kernel_fn, get="ntk") if ours else rbf
    x = examples(1, 4, 4, 1) if ours else examples(1, 64)
    call = jax.jit(exported(nb.batch(function, memory_limit="1MiB"), x, x))
    for n1, n2 in [(1, 500_000), (30_001, 20_003)]:
        with usual_buffers():
            analysis = call.lower(like(x, n1), like(x, n2)).compile().memory_analysis()
        assert 0 < analysis.temp_size_in_bytes <= 2**20


def test_fixed_shapes_are_planned_for_the_portable_path():
    batched = nb.batch(pooled_cnn(depth=1).kernel_fn, memory_limit="1MiB", progress=True)
    spec = jax.ShapeDtypeStruct((100, 4, 4, 1), np.float32)
    with usual_buffers(), logged_plans() as plans:
        program = jax.export.export(jax.jit(lambda x: batched(x, None, "ntk")))(spec)
        analysis = jax.jit(program.call).lower(spec).compile().memory_analysis()
    assert_portable(program)
    assert plans[-1].backend == "xla"
    assert analysis.temp_size_in_bytes + analysis.output_size_in_bytes <= 2**20


def test_coupled_examples_are_exported_whole_or_not_at_all():
    def centred(x1, x2):
        return (x1 - x1.mean(0)[None]) @ x2.T

    assert_close(exported(nb.batch(centred), X, Y)(X, Y), centred(X, Y))
    with pytest.raises(ValueError, match="cannot be tiled, because its examples are coupled"):
        exported(nb.batch(centred, memory_limit="1GiB"), X, Y)


def test_what_cannot_be_left_open():
    with pytest.raises(ValueError, match="runs on one device"):
        exported(nb.batch(gram, device_count=2), X, Y)
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, d"), np.float32)
    with pytest.raises(ValueError, match="only the numbers of examples may be symbolic"):
        jax.export.export(jax.jit(nb.batch(gram)))(spec, spec)


@pytest.mark.parametrize("options", [{}, {"compute_dtype": "float64"}], ids=["single", "double"])
def test_a_posterior_mean(options):
    labels = np.sin(X[:, :2])
    batched = nb.batch(mlp().kernel_fn, 4)
    posterior = nb.predict.fit(batched, X, labels, diag_reg=0.1, **options)
    train = mlp_ntk(X)
    weights = np.linalg.solve(train + 0.1 * np.trace(train) / 11 * np.eye(11), labels)
    assert_close(exported(posterior.mean, Y)(Y), mlp_ntk(Y, X) @ weights)


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: nb.batch(f, 4)], ids=["whole", "batched"])
def test_an_empirical_kernel(wrap):
    weights = examples(3, 1, seed=2)
    kernel_fn = wrap(nb.empirical_ntk_fn(lambda w, x: jnp.sin(x @ w)))
    call = exported(lambda a, b: kernel_fn(a, b, weights), X, Y)
    first, second = (np.cos(x @ weights) * x for x in (X, Y[:3]))
    assert_close(call(X, Y[:3]), first @ second.T)


@pytest.mark.parametrize(
    "name", ["convolutions", pytest.param("embedding", marks=pytest.mark.thorough)]
)
def test_a_batched_empirical_kernel_below_at_and_above_a_tile(name):
    f, params, x, _ = finite.case(name, 5)
    x = x.astype(jax.dtypes.canonicalize_dtype(x.dtype))
    batched = nb.batch(nb.empirical_ntk_fn(f, (), implementation=3), 2)
    call, expected = (
        exported(lambda a: batched(a, None, params), x),
        finite.explicit_ntk(f, params, x, None),
    )
    for n in (1, 2, 5):
        assert_close(call(x[:n]), expected[:n, :n])
