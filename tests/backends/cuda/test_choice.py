"""When the CUDA kernels are taken, and what is said when they are not."""

import dataclasses
import functools
import types
from unittest import mock

import jax
import numpy as np
import pytest
from support.agreement import assert_close
from support.programs import GLOBAL, PROGRAMS, conv, pool

from ntkbatch import stax
from ntkbatch._backends import dispatch
from ntkbatch._backends.cuda import backend, gpu, trial
from ntkbatch._backends.protocol import Workload

FIND = gpu.find.__wrapped__


def chosen(program, shape, asked="auto"):
    workload = Workload(shape, np.dtype("float32"), jax.default_backend(), True)
    return dispatch.choose(program, workload, asked, {}).backend.name


@pytest.fixture
def passed(monkeypatch):
    """As a new process on a GPU will find things, once the tests have passed on one."""
    monkeypatch.setattr(backend, "HAS_PASSED_ON_A_GPU", True)
    monkeypatch.setattr(backend, "_trusted", functools.cache(backend._trusted.__wrapped__))
    monkeypatch.setattr(trial, "failure", functools.cache(trial.failure.__wrapped__))
    monkeypatch.setattr(dispatch.BACKENDS["native"], "is_automatic", lambda platform: False)


def test_it_is_automatic_only_after_it_has_passed_on_a_gpu(passed, monkeypatch):
    assert chosen(*PROGRAMS["pooled"]) == "cuda"
    assert chosen(*PROGRAMS["dense"]) == "xla"
    monkeypatch.setattr(backend, "HAS_PASSED_ON_A_GPU", False)
    assert chosen(*PROGRAMS["pooled"]) == "xla"
    assert chosen(*PROGRAMS["pooled"], "cuda") == "cuda"


@pytest.mark.parametrize("factor", [1.001, np.nan])
def test_wrong_values_in_the_check_leave_it_to_xla(passed, monkeypatch, factor):
    reference = trial._reference
    monkeypatch.setattr(trial, "_reference", lambda x: factor * reference(x))
    with pytest.warns(UserWarning, match="failed their check.*XLA runs in their place"):
        assert chosen(*PROGRAMS["pooled"]) == "xla"
    assert chosen(*PROGRAMS["flat"]) == "xla"
    with pytest.raises(ValueError, match="failed their check"):
        chosen(*PROGRAMS["pooled"], "cuda")


def test_kernels_that_do_not_load_leave_it_to_xla(passed, monkeypatch):
    broken = dataclasses.replace(gpu.find(), build=lambda variant: b"no kernels")
    monkeypatch.setattr(gpu, "find", lambda: broken)
    with pytest.warns(UserWarning, match="cuLibraryLoadData gave"):
        assert chosen(*PROGRAMS["pooled"]) == "xla"


def test_a_gpu_that_cannot_be_served_is_worth_a_warning(passed, monkeypatch):
    monkeypatch.setattr(gpu, "find", lambda: gpu.NO_GPU)
    assert not backend.CudaBackend().is_automatic("gpu")
    monkeypatch.setattr(gpu, "find", lambda: "NVRTC was not found.")
    assert not backend.CudaBackend().is_automatic("cpu")
    with pytest.warns(UserWarning, match="NVRTC was not found. XLA runs in their place"):
        assert not backend.CudaBackend().is_automatic("gpu")


def test_the_check_runs_inside_a_transform(passed):
    assert jax.vmap(jax.jit(lambda x: x * (chosen(*PROGRAMS["flat"]) == "cuda")))(np.ones(1)) == 1


def test_without_a_gpu(monkeypatch):
    devices = jax.local_devices
    monkeypatch.setattr(gpu, "find", FIND)
    monkeypatch.setattr(
        jax, "local_devices", lambda backend=None: devices(backend=backend and "no")
    )
    kernel_fn, x = stax.serial(stax.Conv(1, (1,)), stax.Flatten()).kernel_fn, np.ones((1, 13, 1))
    with pytest.raises(ValueError, match=r'No GPU was found.*Pass backend="auto"'):
        kernel_fn(x, None, "nngp", backend="cuda")
    monkeypatch.setattr(jax, "local_devices", devices)
    assert_close(kernel_fn(x, None, "nngp", backend="auto"), np.ones((1, 1)))


@pytest.mark.parametrize(
    ("capabilities", "words"), [(["7.0"], "sm_75 or later"), (["8.0", "9.0"], "one generation")]
)
def test_gpus_that_are_declined(monkeypatch, capabilities, words):
    devices = [types.SimpleNamespace(compute_capability=each) for each in capabilities]
    monkeypatch.setattr(jax, "local_devices", lambda backend: devices)
    assert words in FIND()


@pytest.mark.parametrize("version", [11080, 12040, 13000])
def test_the_driver_decides_the_compiler(monkeypatch, version):
    def tell(pointer):
        pointer._obj.value = version

    devices = [
        types.SimpleNamespace(compute_capability="12.0", local_hardware_id=i) for i in (2, 3)
    ]
    monkeypatch.setattr(jax, "local_devices", lambda backend: devices)
    monkeypatch.setattr(gpu, "ctypes", mock.Mock(CDLL=lambda name: {"cuDriverGetVersion": tell}))
    monkeypatch.setattr(gpu, "nvrtc", compilers := mock.Mock(OLDEST_CUDA=12))
    monkeypatch.setattr(gpu.compat.ffi, "register_ffi_target", mock.Mock())
    found = FIND()
    if version < 12000:
        assert "a driver for CUDA 12 or later" in found
        return
    assert found.ordinals == (2, 3)
    found.build(variant := gpu.Variant(0, 1, 0))
    compilers.load.assert_called_once_with(version // 1000)
    compilers.build.assert_called_once_with(compilers.load.return_value, variant.macros, 120)


@pytest.mark.parametrize(
    ("program", "shape", "words"),
    [
        (*PROGRAMS["dense"], "no convolution or pool"),
        ((conv((3, 3, 3)), GLOBAL), (4, 4, 4, 1), "CUDA kernels take up to two spatial axes"),
        ((conv((3,)), pool((2,)), GLOBAL), (20_000, 1), "16,384 positions"),
    ],
)
def test_networks_that_are_declined(program, shape, words):
    with pytest.raises(ValueError, match=words):
        chosen(program, shape, "cuda")
