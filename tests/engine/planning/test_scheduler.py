"""Why each strategy is picked, what a plan says, and what happens when nothing fits."""

import dataclasses
import logging
import pickle

import jax
import numpy as np
import pytest
from support.agreement import assert_close
from support.compiling import usual_buffers
from support.kernels import examples, mlp, mlp_ntk, pooled_cnn, rbf

import ntkbatch as nb
from ntkbatch import stax
from ntkbatch._engine.planning import programs
from ntkbatch._engine.planning.library_scratch import library_scratch

STRATEGIES = ["whole", "jit-of-batch", "jit-before-batch", "batch-only"]


@pytest.fixture(autouse=True)
def measure_what_users_get(compile_quickly):
    with usual_buffers():
        yield


def batch(function, **options):
    return nb.batch(function, device_count=1, **options)


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_strategy_can_be_forced(strategy, dtype):
    x, batched = examples(9, 3), batch(mlp().kernel_fn, batch_size=4, strategy=strategy)
    kernel = batched(x, None, "ntk")
    assert batched.plan(x, None, "ntk").strategy == strategy
    assert isinstance(kernel, jax.Array)
    assert kernel.dtype == dtype
    assert_close(kernel, mlp_ntk(x))


def test_what_fits_is_computed_whole():
    plan = batch(mlp().kernel_fn).plan(examples(20, 3), examples(10, 3), "ntk")
    assert (plan.strategy, plan.tile, plan.tile_count) == ("whole", (20, 10), 1)


def test_scratch_that_does_not_fit_gets_a_compiled_loop():
    x, batched = examples(100, 256), batch(rbf, memory_limit="512KiB")
    plan = batched.plan(x, x)
    assert plan.strategy == "jit-of-batch"
    assert plan.scratch_bytes + plan.result_bytes <= plan.peak_bytes <= plan.memory_limit == 2**19
    assert "`memory_limit`" in plan.reason
    assert "KiB of scratch" in plan.reason
    assert_close(batched(x, x), rbf(x, x))


def test_a_result_too_large_for_the_device_is_streamed_to_the_host():
    x = examples(800, 3)
    batched = batch(mlp().kernel_fn, memory_limit="1MiB", store_on_device=False)
    plan, kernel = batched.plan(x, None, "ntk"), batched(x, None, "ntk")
    assert plan.strategy == "jit-before-batch"
    assert plan.peak_bytes <= 2**20 < plan.result_bytes
    assert [device.platform for device in kernel.devices()] == ["cpu"]
    assert_close(kernel, mlp_ntk(x))
    with pytest.raises(nb.MemoryBudgetError, match="store_on_device=False"):
        batch(mlp().kernel_fn, memory_limit="1MiB")(x, None, "ntk")


def test_a_sweep_too_large_for_the_device_is_streamed_too():
    x, ws = examples(200, 3), np.linspace(1, 2, 8, dtype="float32")
    options = {"memory_limit": "1MiB", "store_on_device": False}
    kernels = jax.vmap(lambda w: batch(mlp(w).kernel_fn, **options)(x, None, "ntk"))(ws)
    assert_close(kernels, np.multiply.outer(ws**4, mlp_ntk(x)))


def test_host_inputs_too_large_for_the_device_are_streamed():
    x, batched = examples(64, 8192), batch(mlp().kernel_fn, memory_limit="1500KiB")
    assert batched.plan(x, x[:5], "ntk").strategy == "jit-before-batch"
    assert_close(batched(x, x[:5], "ntk"), mlp_ntk(x, x[:5]))


def test_a_numpy_function_runs_uncompiled_in_its_own_precision():
    def gaussian(x1, x2):
        return np.exp(-np.square(np.subtract(x1[:, None], x2[None])).mean(-1))

    x, batched = examples(150, 100).astype(float), batch(gaussian, memory_limit="2MiB")
    plan = batched.plan(x, None)
    assert (plan.strategy, plan.backend) == ("batch-only", "python")
    assert 2 * 800 * plan.tile[0] * plan.tile[1] <= plan.peak_bytes <= 2 * 2**20
    assert_close(batched(x, None), gaussian(x, x), 1e-14)
    assert batched(x[:0], x).shape == (0, 150)
    with pytest.raises(ValueError, match="cannot be traced"):
        batch(gaussian, strategy="whole")(x, x)


def test_the_limit_holds_where_xla_reports_no_memory(monkeypatch):
    monkeypatch.setattr(jax.stages.Compiled, "memory_analysis", lambda self: None)
    plan = batch(rbf, memory_limit="1MiB").plan(shaped(100, 256), shaped(100, 256))
    assert 4 * 256 * plan.tile[0] * plan.tile[1] <= plan.scratch_bytes <= 2**20


def test_scratch_hidden_in_a_library_call_is_counted():
    text = """
%fused (a: f32[8]) -> f32[8] {
  %a = f32[8000]{0} parameter(0)
  %wide = f32[8,100]{1,0} subtract(%a, %a)
  ROOT %sum = f32[8]{0} reduce(%wide)
}
  %call = f32[8]{0} fusion(%a), kind=kCustom, calls=%fused, backend_config={"kind":"__ynn_fusion"}
"""
    assert library_scratch(text) == 3200
    assert library_scratch(text.replace("kCustom", "kLoop")) == 0


def test_ten_times_the_examples_take_the_same_scratch():
    batched = batch(rbf, memory_limit="1GiB")
    with jax.default_device(jax.devices("cpu")[0]):
        small, large = (batched.plan(shaped(n, 64), shaped(n, 64)) for n in (1024, 10240))
    assert large.scratch_bytes <= small.scratch_bytes


def test_a_triangle_is_about_half_the_work():
    batched, x = batch(pooled_cnn().kernel_fn), shaped(2048, 32, 32, 3)
    with jax.default_device(jax.devices("cpu")[0]):
        half, full = (batched.plan(x, x2, "ntk") for x2 in (None, x))
    assert half.triangle
    assert not full.triangle
    assert half.tile_count * np.prod(half.tile) < 2048**2 / 1.8


@pytest.mark.parametrize("x2", [None, examples(9, 3, seed=1)])
def test_exhaustion_shrinks_the_tile_and_keeps_what_is_done(monkeypatch, caplog, x2):
    x, batched = examples(16, 3), batch(mlp().kernel_fn, batch_size=8, strategy="jit-before-batch")
    batched.plan(x, x2, "ntk")
    compiled, launched = programs.Programs.one_tile, []

    def failing(self, tile, device):
        def run(origin, *blocks):
            if len(launched) >= 2 and tile[0] * tile[1] > 16:
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
            launched.append(tuple(origin))
            return compiled(self, tile, device)(origin, *blocks)

        return run

    monkeypatch.setattr(programs.Programs, "one_tile", failing)
    with caplog.at_level(logging.WARNING, "ntkbatch"):
        assert_close(batched(x, x2, "ntk"), mlp_ntk(x, x2))
    assert launched.count((0, 0)) == 1
    assert "ran out of memory" in caplog.text


def test_a_limit_too_small_for_one_pair():
    x = examples(4, 16, 16, 1)
    with pytest.raises(nb.MemoryBudgetError, match=r"One pair.*Raise `memory_limit`") as caught:
        batch(pooled_cnn().kernel_fn, memory_limit="6KiB")(x, None, "ntk")
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.needed_bytes > error.allowed_bytes == 6144
    enough = batch(pooled_cnn().kernel_fn, memory_limit=error.needed_bytes)
    assert enough.plan(x, None, "ntk").peak_bytes <= error.needed_bytes


@pytest.mark.parametrize("on_device", [True, False])
def test_an_impossible_result_is_refused_from_shapes_alone(on_device):
    kernel_fn = stax.serial(stax.Conv(8, (3, 3), padding="SAME"), stax.Relu()).kernel_fn
    x = np.broadcast_to(np.float32(1), (10000, 32, 32, 3))
    with pytest.raises(nb.MemoryBudgetError, match=r"381 TiB.*Flatten or GlobalAvgPool"):
        batch(kernel_fn, store_on_device=on_device)(x, None, "ntk")


def test_a_plan_prints_for_terminals_and_notebooks():
    plan = batch(mlp().kernel_fn, batch_size=4).plan(shaped(9, 3), None, "ntk", backend="reference")
    for text in (str(plan), plan._repr_html_()):
        assert all(part in text for part in ("jit-of-batch", "4 x 4", "reference", "one triangle"))
    assert "&lt;b&gt;" in dataclasses.replace(plan, reason="<b>")._repr_html_()
