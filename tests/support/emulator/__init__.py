"""A GPU for `backend="cuda"` on a machine that has none: the same source, run on the CPU."""

import contextlib
import ctypes
import functools
import hashlib
import os
import pathlib
import subprocess
import tempfile
from unittest import mock

import jax

from ntkbatch._backends.cuda import gpu, nvrtc
from ntkbatch._backends.native import library
from ntkbatch._core import compat

HERE, BACKENDS = pathlib.Path(__file__).parent, nvrtc.SOURCE.parents[2]
FLAGS = ["-std=c++17", "-O1", "-ffp-contract=off", "-fno-strict-aliasing", "-Wall", "-Wextra"]
FLAGS += ["-shared", "-fPIC", "-fvisibility=hidden", "-U_FORTIFY_SOURCE", f"-I{BACKENDS}"]
IS_SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "")
if IS_SANITIZED:
    FLAGS += ["-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    FLAGS += ["-DNTKBATCH_SANITIZE", "-Og"]
_PLAIN = os.environ | {"LD_PRELOAD": ""}  # The compiler itself is far slower under the sanitizer.


@functools.cache
def built(*arguments):
    """The path of a shared library, which is kept until a source changes."""
    sources = sorted([*BACKENDS.glob("*/src/**/*"), *HERE.glob("*.*[hc]")])
    options = [word for word in (*FLAGS, *arguments) if "/" not in word]
    digest = hashlib.sha256(b"".join([*map(str.encode, options), *map(_read, sources)]))
    path = HERE.parents[2] / "build" / "emulator" / f"{digest.hexdigest()[:16]}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            subprocess.run(
                ["g++", *FLAGS, *arguments, "-o", f"{folder}/a.so"], check=True, env=_PLAIN
            )
            os.replace(f"{folder}/a.so", path)
    return path


def _read(path):
    return path.read_bytes() if path.is_file() else b""


def _build(variant):
    # One build serves most networks. Instrumented, it is slow enough to spare rectifiers the wait.
    common = 3 if variant.listed or not IS_SANITIZED else 0  # Erf and Gelu
    macros = variant._replace(listed=2**32 - 1 if variant.listed > 3 else common).macros
    return bytes(built(*macros, "-include", f"{HERE}/device.h", "-xc++", str(nvrtc.SOURCE)))


@functools.cache
def _emulated():
    driver = ctypes.CDLL(built(f"{HERE}/driver.cc"), ctypes.RTLD_GLOBAL)
    real = ctypes.cast(library.require().functions.ntkbatch_cuda_handler, ctypes.c_void_p)
    ctypes.c_void_p.in_dll(driver, "real_handler").value = real.value
    device = jax.local_devices(backend="cpu")[0]
    handler = compat.ffi.pycapsule(driver.emulated_handler)
    compat.ffi.register_ffi_target(gpu.TARGET, handler, platform="cpu")
    return gpu.Gpu(device, (0,), driver, "g++, emulated", _build)


@contextlib.contextmanager
def a_gpu():
    """The real one if JAX computes on one, and otherwise the emulator."""
    if jax.default_backend() == "gpu":
        yield
        return
    with mock.patch.object(gpu, "find", _emulated):
        yield
