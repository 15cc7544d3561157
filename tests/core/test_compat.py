"""Everything in `compat.py`, through real use. CI runs this on each minor version of JAX."""

import functools
import types

import jax
import jax.export
import jax.extend.backend
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from support.agreement import assert_close
from support.compiling import unoptimized
from support.kernels import examples, mlp, mlp_ntk

import ntkbatch as nb
from ntkbatch._core import compat

X, Z = examples(4, 3), examples(6, 3, seed=1)
KERNEL_FN = mlp().kernel_fn
SET_MESH = getattr(jax, "set_mesh", None) or getattr(jax.sharding, "use_mesh", None)
AXIS_TYPES = ["Auto", "Explicit"] if jax.__version_info__ >= (0, 6) else ["Auto"]
SPLIT = PartitionSpec("data")


@pytest.fixture(autouse=True)
def compile_quickly():
    with unoptimized():
        yield


def two_devices(kind=None):
    options = {"axis_types": (getattr(jax.sharding.AxisType, kind),)} if kind else {}
    return Mesh(np.array(jax.devices()[:2]), ("data",), **options)


def shard_map(function):
    """With JAX's check of which values differ between devices, as users have it."""
    if hasattr(jax, "shard_map"):
        return jax.shard_map(function, mesh=two_devices(), in_specs=SPLIT, out_specs=SPLIT)
    from jax.experimental.shard_map import shard_map

    return shard_map(function, two_devices(), SPLIT, SPLIT)


def inner(x1, x2):
    return x1 @ x2.T


def test_our_primitives_under_vmap_and_grad():
    def total(W_std):
        return nb.batch(mlp(W_std).kernel_fn, 2, 1)(X, Z, "ntk").sum()

    scales, whole = np.float32([1, 2]), mlp_ntk(X, Z).sum()
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(total)))(scales)
    assert_close(values, scales**4 * whole)
    assert_close(slopes, 4 * scales**3 * whole)


def test_a_result_that_nothing_reads_and_an_axis_that_nothing_follows():
    scaled = jax.vmap(lambda scale: scale * KERNEL_FN(jnp.asarray(X), Z, ("nngp", "ntk")).ntk)
    assert_close(jax.jit(scaled)(np.float32([1, 2]))[1], 2 * mlp_ntk(X, Z))


def test_tiles_on_two_devices_and_a_result_on_the_host():
    batched = nb.batch(KERNEL_FN, 2, mesh=two_devices(), store_on_device=False)
    assert_close(batched(X, Z, "ntk"), mlp_ntk(X, Z))
    assert compat.on_device(jax.devices()[1]).device_set == {jax.devices()[1]}


@pytest.mark.parametrize("outer", ["pmap", "shard_map"])
def test_inside_a_map_over_devices(outer):
    def rows(x):
        assert compat.is_per_device()
        own = nb.batch(lambda a, b: inner(a, b), 1)(x, Z)
        return nb.batch(KERNEL_FN, 1)(x, Z, "ntk"), own

    if outer == "pmap":
        results = [np.reshape(k, (4, 6)) for k in jax.pmap(rows)(X.reshape(2, 2, 3))]
    else:
        results = jax.jit(shard_map(rows))(X)
    assert_close(results[0], mlp_ntk(X, Z))
    assert_close(results[1], inner(X, Z), scale=inner(abs(X), abs(Z)))
    assert not compat.is_per_device()


@pytest.mark.skipif(SET_MESH is None, reason="This JAX has no ambient mesh.")
@pytest.mark.parametrize("kind", AXIS_TYPES)
def test_under_an_ambient_mesh(kind):
    mesh, batched = two_devices(kind), nb.batch(KERNEL_FN, 2)
    with SET_MESH(mesh):
        assert compat.ambient_mesh() == mesh
        with compat.outside_transforms():
            assert compat.ambient_mesh() is None
        assert_close(nb.batch(KERNEL_FN)(np.ones((4, 3)), None, "ntk"), np.ones((4, 4)))
        x = jax.device_put(X, NamedSharding(mesh, SPLIT))
        assert_close(batched(x, Z, "ntk") + jnp.zeros(()), mlp_ntk(X, Z))
        assert_close(jax.jit(lambda x: batched(x, Z, "ntk"))(x), mlp_ntk(X, Z))


@pytest.mark.skipif(len(AXIS_TYPES) < 2, reason="This JAX has no explicit axes.")
def test_a_gradient_of_a_users_function_on_an_explicit_mesh():
    mesh, batched = two_devices("Explicit"), nb.batch(lambda a, b: inner(a, b), 2)
    with SET_MESH(mesh):
        x = compat.reshard(jnp.asarray(X), NamedSharding(mesh, SPLIT))
        slopes = jax.jit(jax.grad(lambda x: batched(x, Z).sum()))(x)
    assert_close(slopes, np.tile(Z.sum(0), (4, 1)), scale=abs(Z).sum())


def test_a_sweep_over_two_axes():
    kernels = nb.sweep(mlp, {"W_std": [1.0, 2.0], "depth": [1]}, X, Z, device_count=1)
    assert_close(kernels[1, 0], 16 * mlp_ntk(X, Z))


def test_an_export_in_float64_with_open_sizes(tmp_path):
    nb.export(nb.batch(KERNEL_FN, 2), tmp_path / "k", X, X, get="ntk", compute_dtype="float64")
    program = jax.export.deserialize(bytearray((tmp_path / "k").read_bytes()))
    assert_close(program.call(X, Z), mlp_ntk(X, Z))
    with pytest.raises(compat.InconclusiveDimensionOperation):
        bool(jax.export.symbolic_shape("n")[0] > 2)


def test_the_jaxpr_of_a_finite_network_with_a_loop():
    def model(w, x):
        return jax.lax.scan(lambda h, _: (2 * h, None), jax.nn.relu(x) @ w, length=2)[0]

    ntk_fn = nb.empirical_ntk_fn(model, implementation=3)
    positive = functools.partial(np.maximum, 0)
    assert_close(nb.batch(ntk_fn, 2, 1)(X, Z, X.T), 16 * inner(positive(X), positive(Z)))
    (loop,) = jax.make_jaxpr(lambda x: jax.lax.scan(lambda h, y: (h + x, y), x, x))(X).eqns
    assert compat.scan_counts(loop.params) == (1, 1)


def test_what_a_trace_is_told():
    def inside(x):
        assert compat.is_tracing()
        assert compat.type_of(x).shape == X.shape
        with compat.outside_transforms():
            assert not compat.is_tracing()
            return float(jnp.ones(2).sum())

    assert jax.jit(inside)(X) == 2
    before = compat.tracing_context()
    with compat.enable_x64(True):
        assert compat.tracing_context() != before


@pytest.mark.parametrize(
    ("backends", "expected"),
    [(["cpu"], ("cuda", "rocm")), (["cpu", "cuda"], ("cuda",)), (["rocm"], ("rocm",))],
)
def test_a_gpu_is_exported_for_by_its_kind(monkeypatch, backends, expected):
    gpu = types.SimpleNamespace(platform="gpu")
    monkeypatch.setattr(jax.extend.backend, "backends", lambda: dict.fromkeys(backends))
    assert compat.export_platforms([gpu.platform, "CPU", "cpu"]) == (*expected, "cpu")
