"""Values and memory under JAX's transforms, for our functions and for a user's closures."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec
from support.agreement import assert_close
from support.compiling import usual_buffers
from support.devices import at_least
from support.kernels import examples, logged_plans, mlp, mlp_ntk, pooled_cnn, program_bytes, rbf

import ntkbatch as nb


def ours(wrap, w, x1, x2):
    return wrap(mlp(w, 0.1).kernel_fn)(x1, x2, "ntk")


def captured(wrap, w, x1, x2):
    return wrap(lambda a, b: rbf(a, b, w))(x1, x2)


def argument(wrap, w, x1, x2):
    return wrap(rbf)(x1, x2, scale=w)


def loss(f):
    def scalar(*args):
        kernel = f(*args)
        return (jnp.sin(kernel) * jnp.arange(kernel.size).reshape(kernel.shape)).mean()

    return scalar


def scanned(f):
    return lambda ws: jax.lax.scan(lambda c, w: (c + w, f(w + c)), 0.0, ws)[1]


WS = np.array([0.7, 1.0, 1.3])
OVER_W = {
    "jit": lambda f: jax.jit(f)(WS[0]),
    "vmap": lambda f: jax.vmap(f)(WS),
    "vmap(vmap)": lambda f: jax.vmap(jax.vmap(f))(np.outer(WS[:2], WS)),
    "vmap(jit)": lambda f: jax.vmap(jax.jit(f))(WS),
    "scan": lambda f: scanned(f)(WS),
    "grad": lambda f: jax.grad(loss(f))(WS[0]),
    "jacfwd": lambda f: jax.jit(jax.jacfwd(f))(WS[0]),
    "hessian": lambda f: jax.jit(jax.hessian(loss(f)))(WS[0]),
    "grad(grad)": lambda f: jax.jit(jax.grad(jax.grad(loss(f))))(WS[0]),
    "vmap(grad)": lambda f: jax.jit(jax.vmap(jax.grad(loss(f))))(WS),
    "grad(vmap(jit))": lambda f: jax.grad(loss(jax.vmap(jax.jit(f))))(WS),
    "grad(scan)": lambda f: jax.jit(jax.grad(loss(scanned(f))))(WS),
    "grad(checkpoint)": lambda f: jax.jit(jax.grad(loss(jax.checkpoint(f))))(WS[0]),
    "pmap(grad)": lambda f: jax.pmap(jax.grad(loss(f)), backend="cpu")(WS),
}


def tiled(function):
    return nb.batch(function, batch_size=3, device_count=1)


def untiled(function):
    return function


@pytest.mark.parametrize("transform", OVER_W)
@pytest.mark.parametrize(("kernel", "n2"), [(ours, None), (captured, 5)])
def test_transforms_of_a_hyperparameter(x64, transform, kernel, n2):
    x1, x2 = examples(7, 3), n2 and examples(n2, 3, seed=1)
    with jax.default_device(jax.devices("cpu")[0] if "pmap" in transform else None):
        actual = OVER_W[transform](lambda w: kernel(tiled, w, x1, x2))
        expected = OVER_W[transform](jax.jit(lambda w: kernel(untiled, w, x1, x2)))
    assert_close(actual, expected)


@pytest.mark.parametrize("kernel", [ours, argument])
@pytest.mark.parametrize("n2", [None, 4])
def test_transforms_of_the_data(x64, kernel, n2):
    xs, x2 = examples(2, 5, 2), n2 and examples(n2, 2, seed=1)

    def derivatives(wrap):
        def f(x1, x2):
            return kernel(wrap, 1.1, x1, x2)

        return jax.jit(
            lambda: (
                jax.vmap(jax.grad(loss(f), (0, 1)), (1, None))(xs.swapaxes(0, 1), x2),
                jax.jacrev(f)(xs[0], x2),
            )
        )()

    assert_close(derivatives(tiled), derivatives(untiled))


def test_a_gradient_loses_nothing_in_the_sum_over_tiles():
    def slope(scale, x):
        batched = nb.batch(lambda a, b, s: s * a * b.T, 1, 1)
        return jax.grad(lambda s: batched(x, x, s).sum())(scale)

    assert slope(jnp.bfloat16(1), jnp.ones((32, 1), jnp.bfloat16)) == 1024
    assert_close(slope(jnp.float32(1), jnp.full((300, 1), 0.1)), np.float32(900), 1e-6)


def test_overlapping_tiles_never_pair_an_example_with_itself_unannounced():
    def laplace(x1, x2):
        squares = ((x1[:, None] - (x1 if x2 is None else x2)[None]) ** 2).sum(-1)
        eye = jnp.eye(*squares.shape) * (x2 is None)
        return jnp.exp(-jnp.sqrt(squares + eye) * (1 - eye))

    gradients = [jax.grad(loss(f))(examples(7, 3), None) for f in (tiled(laplace), laplace)]
    assert_close(*gradients)


@pytest.fixture
def checking_leaks():
    with jax.checking_leaks():
        yield


def test_a_sweep_follows_the_closed_form(checking_leaks):
    x, ws = examples(9, 3), jnp.array([0.5, 1.0, 2.0])

    def ntk(w):
        return tiled(mlp(w).kernel_fn)(x, None, "ntk")

    values, slopes = jax.vmap(lambda w: jax.jvp(ntk, (w,), (jnp.ones(()),)))(ws)
    assert_close(values, np.multiply.outer(np.array(ws) ** 4, mlp_ntk(x)))
    assert_close(slopes, np.multiply.outer(4 * np.array(ws) ** 3, mlp_ntk(x)))


def test_a_closure_leaks_no_tracer(checking_leaks):
    x = examples(5, 2)
    actual = jax.vmap(jax.jit(lambda w: captured(tiled, w, x, None)))(WS)
    assert_close(actual, np.stack([rbf(x, None, float(w)) for w in WS]))


def test_a_closure_is_read_when_it_is_called_not_when_it_is_compiled():
    x = examples(5, 2)

    @jax.jit
    def both(x):
        results = []
        for w in (1.0, 2.0):
            results.append(tiled(lambda a, b: w * a @ b.T)(x, x))  # noqa: B023
        return results

    assert_close(both(x), [x @ x.T, 2 * x @ x.T], 2e-3)


MAPPED_BY = {
    "vmap": lambda f: jax.vmap(f),
    "vmap(jit)": lambda f: jax.vmap(jax.jit(f)),
    "vmap(vmap)": lambda f: lambda ws: jax.vmap(jax.vmap(f))(ws.reshape(4, -1)),
    "vmap(grad)": lambda f: jax.vmap(jax.grad(lambda w: (f(w) ** 2).sum())),
    "grad(vmap)": lambda f: jax.grad(lambda ws: (jax.vmap(f)(ws) ** 2).sum()),
    "jacfwd": lambda f: jax.jacfwd(lambda ws: f(ws.mean())),
    "hessian": lambda f: jax.hessian(lambda ws: (f(ws.mean()) ** 2).sum()),
    "grad(scan)": lambda f: jax.grad(lambda ws: scanned(f)(ws).sum()),
}


@pytest.mark.parametrize("transform", MAPPED_BY)
def test_memory_of_a_closure_stays_within_the_limit(transform):
    x, limit = examples(64, 512), 4 * 2**20

    def kernel(wrap):
        return lambda w: captured(wrap, w, x, x[:48])

    limited = kernel(lambda f: nb.batch(f, memory_limit=limit))
    assert program_bytes(MAPPED_BY[transform](limited), jnp.ones(32)) <= limit


def test_both_passes_of_a_gradient_share_the_limit():
    def loss(w, x):
        return (nb.batch(mlp(w).kernel_fn, memory_limit="40MiB")(x, x + 1, "ntk") ** 2).sum()

    gradients = jax.vmap(jax.grad(loss), (0, None))
    assert program_bytes(gradients, jnp.ones(4), examples(1000, 3)) <= 40 * 2**20


def test_the_closure_above_would_not_fit_untiled():
    x = examples(64, 512)
    assert program_bytes(jax.vmap(lambda w: rbf(x, x[:48], w)), jnp.ones(32)) > 100 * 2**20


@pytest.mark.parametrize("transform", ["vmap", "vmap(grad)"])
def test_memory_of_the_main_job_stays_within_the_limit(transform):
    def ntk(w, x):
        return nb.batch(pooled_cnn(w).kernel_fn, memory_limit="64MiB")(x, None, "ntk")

    def job(ws, x):
        return MAPPED_BY[transform](lambda w: ntk(w, x))(ws)

    with logged_plans() as plans:
        used = program_bytes(job, jnp.linspace(0.5, 2.5, 64), examples(256, 8, 8, 1))
    assert used <= 64 * 2**20
    assert all(plan.triangle and plan.mapped[0][1] == 64 for plan in plans)
    assert max(plan.peak_bytes for plan in plans) <= 64 * 2**20


@usual_buffers()
def test_the_program_does_not_grow_with_the_number_of_tiles():
    batched = nb.batch(pooled_cnn(depth=1).kernel_fn, batch_size=4)
    gradient = jax.jit(jax.grad(lambda x1, x2: batched(x1, x2, "ntk").sum()))
    lines, scratch = [], []
    for n2 in (16, 64):
        lowered = gradient.lower(examples(8, 4, 4, 1), examples(n2, 4, 4, 1))
        lines.append(sum("constant" not in line for line in lowered.as_text().splitlines()))
        scratch.append(lowered.compile().memory_analysis().temp_size_in_bytes - 4 * 8 * n2)
    assert lines[0] == lines[1]
    assert scratch[1] <= scratch[0] + 256  # Beside the cotangent; buffers are aligned.


def shard_map(function, in_specs, out_specs):
    mesh = Mesh(np.array(at_least(2)[:2]), ("i",))
    if hasattr(jax, "shard_map"):
        return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs)
    from jax.experimental.shard_map import shard_map

    return shard_map(function, mesh, in_specs, out_specs)


@pytest.mark.parametrize("kernel", [ours, captured])
def test_inside_shard_map_it_stays_on_its_device(x64, kernel):
    x, ws, split = examples(10, 3), WS[:2], PartitionSpec("i")

    def outputs(wrap):
        over_w = shard_map(jax.vmap(lambda w: kernel(wrap, w, x, None)), split, split)
        over_x = shard_map(lambda w, a: kernel(wrap, w, a, x), (PartitionSpec(), split), split)
        return jax.jit(
            lambda: (
                over_w(ws),
                jax.grad(loss(over_w))(ws),
                jax.grad(loss(over_x), (0, 1))(ws[0], x),
            )
        )()

    with jax.default_device(at_least(2)[0]), logged_plans() as plans:
        actual = outputs(lambda f: nb.batch(f, batch_size=3, device_count=2))
        expected = jax.jit(
            lambda: (
                (over_w := jax.vmap(lambda w: kernel(untiled, w, x, None)))(ws),
                jax.grad(loss(over_w))(ws),
                jax.grad(loss(lambda w, a: kernel(untiled, w, a, x)), (0, 1))(ws[0], x),
            )
        )()
    assert_close(actual, expected)
    assert {plan.device_count for plan in plans} == {1}


@pytest.mark.parametrize("outer", ["pmap", "shard_map"])
@usual_buffers()
def test_inside_a_device_map_it_keeps_its_memory_bound(outer):
    x, limit, split = examples(64, 512), 2 * 2**20, PartitionSpec("i")
    local = jax.vmap(lambda w: captured(lambda f: nb.batch(f, memory_limit=limit), w, x, x))
    device = at_least(2)[0]
    with jax.default_device(device):
        if outer == "pmap":
            lowered = jax.pmap(local, backend=device.platform).lower(np.ones((2, 16), "float32"))
        else:
            lowered = jax.jit(shard_map(local, split, split)).lower(np.ones(32, "float32"))
    analysis = lowered.compile().memory_analysis()
    assert analysis.temp_size_in_bytes + analysis.output_size_in_bytes <= limit
