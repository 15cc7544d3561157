"""What GPUs and TPUs do and a CPU does not, played by fakes."""

import logging
import types

import jax
import numpy as np
import pytest
from support.agreement import assert_close
from support.kernels import examples, mlp, mlp_ntk

import ntkbatch as nb
from ntkbatch._engine.planning.programs import Programs
from ntkbatch._runtime import devices, memory, progress

X = examples(16, 3)
EXHAUSTED = "RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm."


def batch(**options):
    """A function of one's own, so that no other test has planned it."""
    return nb.batch(lambda x1, x2: x1 @ x2.T + 100, device_count=1, **options)


def fail_to_compile(monkeypatch, most_pairs, message=EXHAUSTED):
    usual = Programs._compile

    def compile_small(self, function, tile, *args):
        if tile[0] * tile[1] > most_pairs:
            raise jax.errors.JaxRuntimeError(message)
        return usual(self, function, tile, *args)

    monkeypatch.setattr(Programs, "_compile", compile_small)


def fail_to_run(monkeypatch, most_pairs, message=EXHAUSTED):
    usual = Programs._compile

    class Failing:
        def __init__(self, compiled):
            self.memory_analysis, self.as_text = compiled.memory_analysis, compiled.as_text

        def __call__(self, *args):
            raise jax.errors.JaxRuntimeError(message)

    def compile_failing(self, function, tile, *args):
        compiled = usual(self, function, tile, *args)
        return Failing(compiled) if tile[0] * tile[1] > most_pairs else compiled

    monkeypatch.setattr(Programs, "_compile", compile_failing)


@pytest.mark.parametrize("strategy", ["auto", "jit-before-batch"])
def test_a_tile_too_large_to_compile_gives_way_to_a_smaller(monkeypatch, strategy):
    fail_to_compile(monkeypatch, 64)
    batched = batch(strategy=strategy)
    assert 16 <= np.prod(batched.plan(X, X).tile) <= 64
    assert_close(batched(X, X), X @ X.T + 100)


def test_a_compiled_loop_that_runs_out_starts_again_with_a_smaller_tile(monkeypatch, caplog):
    fail_to_run(monkeypatch, 64)
    with caplog.at_level(logging.WARNING, "ntkbatch"):
        assert_close(batch()(X, X), X @ X.T + 100)
    assert "ran out of memory" in caplog.text


@pytest.mark.parametrize("fail", [fail_to_compile, fail_to_run])
def test_exhaustion_at_every_size_is_a_refusal(monkeypatch, fail):
    fail(monkeypatch, 0)
    with pytest.raises(nb.MemoryBudgetError, match="Free what else is on it"):
        batch()(X[:2], X[:2])


@pytest.mark.parametrize("fail", [fail_to_compile, fail_to_run])
def test_other_failures_are_not_retried(monkeypatch, fail):
    fail(monkeypatch, 64, "INTERNAL: Something else.")
    with pytest.raises(jax.errors.JaxRuntimeError, match="Something else"):
        batch()(X, X)


def fake(platform, stats):
    return (types.SimpleNamespace(platform=platform, memory_stats=lambda: stats),)


def test_a_gpu_without_statistics_is_not_given_the_hosts_memory(monkeypatch):
    monkeypatch.setattr(memory, "free_on_host", lambda: 2**40)
    silent, usual = fake("gpu", None), fake("gpu", {"bytes_limit": 2**34, "bytes_in_use": 2**33})
    default, origin = memory.limit(None, silent)
    assert default == 3 * 2**30
    assert "does not report" in origin
    assert memory.limit(2**35, silent)[0] == 2**35
    assert memory.has_room(2**35, silent)
    assert memory.limit(2**35, usual)[0] == 2**33
    assert not memory.has_room(2**35, usual)
    assert memory.free_on(fake("METAL", None)) == 2**40


@pytest.mark.parametrize(
    ("platform", "expected"), [("cpu", True), ("gpu", True), ("tpu", False), ("METAL", False)]
)
def test_which_platforms_have_float64(platform, expected):
    assert devices.has_float64(platform) == expected


@pytest.fixture
def no_cpu_backend(monkeypatch):
    """As under `JAX_PLATFORMS=cuda`, for whoever asks only whether there is one."""

    def local_devices(backend=None):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu. Available backends are ['cuda']")
        return jax.local_devices(backend=backend)

    fake_jax = types.SimpleNamespace(**{**vars(jax), "local_devices": local_devices})
    monkeypatch.setattr(devices, "jax", fake_jax)
    assert not devices.has_cpu_backend()


def test_without_a_cpu_backend_results_for_the_host_are_numpy_arrays(no_cpu_backend):
    kernel = batch(store_on_device=False)(X, X)
    assert type(kernel) is np.ndarray
    assert_close(kernel, X @ X.T + 100)
    grid = {"W_std": [2.0], "b_std": [None, 0.0]}
    kernels = nb.sweep(mlp, grid, X, device_count=1, store_on_device=False)
    assert type(kernels) is np.ndarray
    assert_close(kernels, np.multiply.outer([[16, 16]], mlp_ntk(X)))


def test_without_a_cpu_backend_a_compiled_loop_has_no_callback(no_cpu_backend, monkeypatch):
    monkeypatch.setattr(progress, "reporter", None)
    assert_close(jax.jit(batch(batch_size=8, progress=True))(X, X), X @ X.T + 100)
