"""Tiles and mapped values over several virtual CPU devices."""

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from support.agreement import assert_close
from support.devices import at_least
from support.kernels import examples, logged_plans, mlp, mlp_ntk, rbf

import ntkbatch as nb
from ntkbatch import stax
from ntkbatch._engine.batch import tiler_of
from ntkbatch._engine.loops.loop import Loop


@pytest.fixture(autouse=True)
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def mesh_of(*shape):
    return Mesh(np.reshape(jax.devices("cpu")[: np.prod(shape)], shape), ("a", "b")[: len(shape)])


def shard_shapes(array):
    return {shard.data.shape for shard in array.addressable_shards}


@pytest.mark.parametrize(
    ("devices", "n1", "n2"), [(2, 9, None), (3, 10, 7), (4, 13, None), (8, 5, 3)]
)
def test_values_and_gradients_for_any_sizes(x64, devices, n1, n2):
    x1, x2 = examples(n1, 3), n2 and examples(n2, 3, seed=1)

    def results(wrap):
        def loss(w, x1, x2):
            kernel = wrap(mlp(w, 0.1).kernel_fn)(x1, x2, "ntk")
            return (jnp.sin(kernel) * np.arange(n1)[:, None]).sum(), kernel

        return jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(1.2, x1, x2)

    with jax.default_device(at_least(devices)[0]), logged_plans() as plans:
        assert_close(results(lambda f: nb.batch(f, 2, devices)), results(lambda f: f))
    assert {plan.device_count for plan in plans} == {devices}


@pytest.mark.parametrize("strategy", ["auto", "jit-before-batch"])
def test_by_default_the_result_is_sharded_over_every_device(strategy):
    x = examples(24, 3)
    kernel = nb.batch(mlp().kernel_fn, 6, strategy=strategy)(x, None, "ntk")
    assert shard_shapes(kernel) == {(3, 24)}
    assert_close(kernel, mlp_ntk(x))


def test_a_size_that_does_not_divide_is_sharded_as_far_as_it_can_be():
    kernel = nb.batch(mlp().kernel_fn, device_count=4)(examples(10, 3), None, "ntk")
    assert shard_shapes(kernel) == {(5, 10)}


def test_data_committed_to_one_device_stay_there():
    device = jax.devices("cpu")[3]
    assert nb.batch(rbf, 2)(jax.device_put(examples(5, 3), device), None).devices() == {device}


def test_a_two_axis_mesh_splits_the_sweep_and_the_rows():
    x, ws = examples(12, 3), np.float32([0.5, 1, 1.5, 2])
    kernels = nb.sweep(mlp, {"W_std": ws}, x, mesh=mesh_of(2, 3), batch_size=3)
    assert shard_shapes(kernels) == {(2, 4, 12)}
    assert_close(kernels, np.multiply.outer(ws**4, mlp_ntk(x)))


def test_a_two_axis_mesh_splits_rows_and_columns_of_a_whole_kernel():
    kernel_fn, x1, x2 = mlp().kernel_fn, examples(6, 3), examples(8, 3, seed=1)
    kernel = nb.batch(kernel_fn, 2, mesh=mesh_of(2, 2))(x1, x2)
    assert shard_shapes(kernel.ntk) == {(3, 4)}
    assert_close(kernel, kernel_fn(x1, x2))


@pytest.mark.parametrize("ambient", [False, True])
def test_jaxs_default_kind_of_mesh_with_sharded_data(ambient):
    mesh = jax.make_mesh((4,), ("a",), devices=jax.devices("cpu")[:4])
    x = jax.device_put(examples(12, 3), NamedSharding(mesh, PartitionSpec("a")))
    context = jax.set_mesh(mesh) if ambient and hasattr(jax, "set_mesh") else mesh
    with context if ambient else jax.default_device(jax.devices("cpu")[0]):
        batched = nb.batch(mlp().kernel_fn, 2, mesh=mesh)
        results = [2 * batched(x, None, "ntk"), jax.jit(lambda x: 2 * batched(x, None, "ntk"))(x)]
    for result in results:
        assert shard_shapes(result) == {(3, 12)}
        assert_close(result, 2 * mlp_ntk(x))


@pytest.mark.parametrize("devices", [2, 3, 4, 8])
def test_the_triangles_work_is_balanced(devices):
    job = tiler_of(mlp().kernel_fn).bind((examples(96, 3), None, "ntk"), {}).tiled.job
    steps = [int(Loop(job, (2, 2), (devices, 1), (d, 0)).steps) for d in range(devices)]
    assert sum(steps) == 48 * 49 // 2
    assert max(steps) <= 1.05 * min(steps)


def test_a_gradient_with_fewer_examples_than_devices():
    x = examples(4, 3)
    slope = jax.grad(lambda w: nb.batch(mlp(w).kernel_fn, 2, 8)(x, None, "ntk").sum())(1.0)
    assert_close(slope, 4 * mlp_ntk(x).sum())


def test_without_room_to_exchange_mirror_images_every_tile_is_computed():
    x, batched = examples(512, 3), nb.batch(mlp().kernel_fn, 0, 2, memory_limit="1MiB")
    with logged_plans() as plans:
        assert_close(jax.jit(batched, static_argnums=2)(x, None, "ntk"), mlp_ntk(x))
    assert [(plan.triangle, plan.device_count) for plan in plans] == [(False, 2)]


def test_pmap_around_the_default_batch_uses_one_device_for_each_call():
    xs, batched = examples(2, 6, 3), nb.batch(mlp().kernel_fn, 4)
    with logged_plans() as plans:
        kernels = jax.pmap(lambda x: batched(x, None, "ntk"), backend="cpu")(xs)
    assert [plan.device_count for plan in plans] == [1]
    assert_close(kernels, np.stack([mlp_ntk(x) for x in xs]))


def test_init_fn_makes_sharded_parameters():
    init_fn, key = stax.Dense(8).init_fn, jax.random.key(0)
    sharding = NamedSharding(mesh_of(4), PartitionSpec(None, "a"))
    weights = jax.jit(lambda key: init_fn(key, (-1, 3))[1][0], out_shardings=sharding)(key)
    assert shard_shapes(weights) == {(3, 2)}
    assert_close(weights, init_fn(key, (-1, 3))[1][0])


WS = np.array([0.8, 1.0, 1.1])
TRANSFORMS = {
    "none": lambda f: f(1.1),
    "jit": lambda f: jax.jit(f)(1.1),
    "vmap": lambda f: jax.vmap(f)(WS),
    "grad": lambda f: jax.grad(lambda w: (f(w) ** 2).sum())(1.1),
    "jit(vmap(jacfwd))": lambda f: jax.jit(jax.vmap(jax.jacfwd(f)))(WS),
    "jit(grad(vmap))": lambda f: jax.jit(jax.grad(lambda ws: (jax.vmap(f)(ws) ** 2).sum()))(WS),
}


def assert_tiled_equals_whole(n1, n2, size, strategy, devices, transform, foreign):
    x1, x2 = examples(n1, 3), n2 and examples(n2, 3, seed=1)
    whole = mlp_ntk(x1, x2)

    def tiled(w):
        kernel_fn = mlp(w).kernel_fn
        function = (lambda *args: kernel_fn(*args)) if foreign else kernel_fn
        return nb.batch(function, size, strategy=strategy, mesh=mesh_of(*devices))(x1, x2, "ntk")

    assert_close(TRANSFORMS[transform](tiled), TRANSFORMS[transform](lambda w: w**4 * whole))


@pytest.mark.parametrize(
    "case",
    [
        (11, None, 2, "batch-only", (3,), "none", True),
        (5, 13, 4, "jit-of-batch", (2, 3), "jit", True),
        (7, None, 3, "jit-before-batch", (2, 2), "vmap", False),
        (1, 9, 5, "whole", (4,), "vmap", True),
        (6, 7, 3, "jit-before-batch", (2,), "grad", False),
        (13, None, 1, "auto", (8,), "jit(vmap(jacfwd))", False),
        (9, None, 2, "jit-of-batch", (2, 3), "jit(grad(vmap))", False),
    ],
    ids=str,
)
def test_tiled_equals_whole(x64, case):
    assert_tiled_equals_whole(*case)


@pytest.mark.thorough
@hypothesis.settings(max_examples=30)
@hypothesis.given(
    n1=st.integers(1, 13),
    n2=st.none() | st.integers(1, 13),
    size=st.integers(1, 5),
    strategy=st.sampled_from(["auto", "jit-of-batch", "whole", "jit-before-batch", "batch-only"]),
    devices=st.sampled_from([(1,), (2,), (3,), (4,), (8,), (2, 2), (2, 3)]),
    transform=st.sampled_from(list(TRANSFORMS)),
    foreign=st.booleans(),
)
def test_tiled_equals_whole_at_random(x64, **case):
    assert_tiled_equals_whole(**case)
