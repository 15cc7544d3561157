"""Which compiler is taken, where several are installed."""

import ctypes
import importlib.util
import pathlib
import types

import pytest

from ntkbatch._backends.cuda import nvrtc

CU11, CU12 = (f"nvidia/cuda_nvrtc/lib/libnvrtc.so.{version}" for version in ("11.2", "12"))
CU13, TOOLKIT = "nvidia/cu13/lib/libnvrtc.so.13", "toolkit/lib64/libnvrtc.so.12"


@pytest.fixture
def taken(tmp_path, monkeypatch):
    """The file that is loaded, on a machine that has only these."""

    def opened(name):
        if not pathlib.Path(name).is_relative_to(tmp_path) or not pathlib.Path(name).exists():
            raise OSError(name)
        return str(pathlib.Path(name).relative_to(tmp_path))

    def load(files, driver_major):
        for file in files:
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file).touch()
        packages = types.SimpleNamespace(submodule_search_locations=[tmp_path / "nvidia"])
        with monkeypatch.context() as patch:
            patch.setattr(importlib.util, "find_spec", lambda name: packages)
            patch.setattr(ctypes, "CDLL", opened)
            patch.setenv("CUDA_HOME", str(tmp_path / "toolkit"))
            return nvrtc.load.__wrapped__(driver_major)

    return load


@pytest.mark.parametrize(
    ("files", "driver_major", "expected"),
    [
        ([CU11, CU12, CU13, TOOLKIT], 12, CU12),
        ([CU12, CU13], 13, CU13),
        ([CU12], 13, CU12),
        ([CU13, TOOLKIT], 12, TOOLKIT),
    ],
)
def test_the_newest_that_the_driver_can_follow(taken, files, driver_major, expected):
    assert taken(files, driver_major) == expected


def test_none_that_fits(taken):
    with pytest.raises(nvrtc.CudaError, match=r"pip install.*ntkbatch\[cuda\]"):
        taken([CU11, CU13], 12)
