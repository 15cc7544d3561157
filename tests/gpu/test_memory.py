"""The memory limit, by the account of the device's own allocator."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.agreement import assert_close
from support.kernels import examples, mlp, mlp_ntk, pooled_cnn

import ntkbatch as nb
from ntkbatch._core import compat

pytestmark = pytest.mark.thorough
LIMIT = 128 * 2**20
NETWORK = pooled_cnn(depth=2)
IMAGES = examples(48, 16, 16, 3)  # A layer's kernel between all of them takes 576 MiB.
ENDS = np.array([0, -1])


def statistic(name):
    return jax.devices()[0].memory_stats()[name]


@pytest.fixture(autouse=True)
def needs_statistics():
    if not jax.devices()[0].memory_stats():
        pytest.skip("This device keeps no account of its memory.")


def ballast(total):
    """Arrays that bring the memory in use up to `total` bytes."""
    whole, rest = divmod(max(total - statistic("bytes_in_use"), 0), 2**28)
    return jax.block_until_ready([jnp.zeros(n, np.uint8) for n in [*[2**28] * whole, rest]])


def within_the_limit(function):
    """Its result. The first call is not measured: XLA takes memory to tune what it compiles."""
    jax.block_until_ready(function())
    held = ballast(statistic("peak_bytes_in_use"))  # The peak cannot be reset.
    before = statistic("bytes_in_use")
    result = jax.block_until_ready(function())
    assert 0 < statistic("peak_bytes_in_use") - before <= LIMIT
    del held
    return result


def batch(function, **options):
    return nb.batch(function, device_count=1, **{"memory_limit": LIMIT} | options)


def assert_right_at_the_corners(kernel):
    with jax.default_device(jax.devices("cpu")[0]), compat.enable_x64(True):
        exact = NETWORK.kernel_fn(IMAGES[ENDS], None, "ntk", backend="reference")
    assert_close(np.asarray(kernel)[np.ix_(ENDS, ENDS)], exact)


def test_mapped_gradients():
    x, ws = examples(1024, 5), np.float32([1, 2, 1.5, 0.5])

    def total(w, x):
        return batch(mlp(w).kernel_fn)(x, None, "ntk").sum()

    slopes = jax.jit(jax.vmap(jax.grad(total), (0, None)))
    assert_close(within_the_limit(lambda: slopes(ws, x)), 4 * ws**3 * mlp_ntk(x).sum(), 1e-4)


def test_a_result_of_twice_the_limit_goes_to_the_host():
    x, batched = examples(8192, 5), batch(mlp().kernel_fn, store_on_device=False)
    kernel = within_the_limit(lambda: batched(x, None, "ntk"))
    assert [device.platform for device in kernel.devices()] == ["cpu"]
    assert_close(np.asarray(kernel)[::511, ::97], mlp_ntk(x[::511], x[::97]))


@pytest.mark.parametrize(("count", "solver"), [(2048, "cholesky"), (8192, "cg")])
def test_fit_chooses_a_solver_that_keeps_to_it(count, solver):
    x, batched = examples(count, 5), batch(mlp().kernel_fn)
    y, ridge = 2 + np.sin(x[:, 0]), {"diag_reg": 1.0, "diag_reg_absolute_scale": True}
    posterior = within_the_limit(lambda: nb.predict.fit(batched, x, y, tolerance=1e-4, **ridge))
    weights = np.asarray(posterior.weights, float)
    assert posterior.solver == solver
    assert_close(mlp_ntk(x[:20], x) @ weights + weights[:20], y[:20], 1e-3)


@pytest.mark.parametrize("backend", ["xla", "reference", "cuda"])
def test_a_pooled_kernel(backend):
    batched = batch(NETWORK.kernel_fn)
    kernel = within_the_limit(lambda: batched(IMAGES, None, "ntk", backend=backend))
    assert_right_at_the_corners(kernel)


def test_the_default_limit_is_what_is_free(caplog):
    """It comes last, as it leaves a peak under which nothing more can be measured."""
    batched = batch(NETWORK.kernel_fn, memory_limit=None)
    held = ballast(statistic("bytes_limit") - 4 * LIMIT)
    assert batched.plan(IMAGES, None, "ntk", backend="reference").peak_bytes <= 4 * LIMIT
    assert_right_at_the_corners(batched(IMAGES, None, "ntk", backend="reference"))
    assert "ran out of memory" not in caplog.text
    del held
