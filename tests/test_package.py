"""What importing the package does, and what it says about itself."""

import functools
import os
import pathlib
import subprocess
import sys
import tomllib

import jax
import numpy as np

import ntkbatch as nb
from ntkbatch._backends.native import library

IMPORT = """
import logging, os, sys, warnings
import jax

def settings():
    return dict(jax.config.values), dict(os.environ), warnings.filters[:], logging.root.handlers[:]

before, known = settings(), set(sys.modules)
import ntkbatch
assert settings() == before

added = {name.partition(".")[0] for name in sys.modules.keys() - known}
allowed = {"jax", "jaxlib", "ntkbatch", "numpy", "psutil", *sys.stdlib_module_names}
assert not [name for name in added - allowed if "cython" not in name], added - allowed

# A backend reads this when it starts, and never again.
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=3"
assert jax.device_count("cpu") == 3
"""


def test_importing_starts_nothing_changes_nothing_and_loads_no_extra():
    subprocess.run([sys.executable, "-c", IMPORT], env=os.environ | {"XLA_FLAGS": ""}, check=True)


def test_the_version_and_the_typing_marker():
    project = tomllib.loads((pathlib.Path(__file__).parents[1] / "pyproject.toml").read_text())
    assert nb.__version__ == project["project"]["version"]
    assert pathlib.Path(nb.__file__).with_name("py.typed").exists()


def report(capsys):
    nb.print_environment_info()
    return dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())


def test_the_report(capsys):
    rows = report(capsys)
    assert (rows["ntkbatch"], rows["numpy"]) == (nb.__version__, np.__version__)
    assert rows["jax"] == f"{jax.__version__}, x64 off"
    assert rows["devices"].startswith("8 x cpu, ")
    assert rows["host"].endswith("iB free")
    assert rows["native"].endswith("baseline)")
    assert "XLA_FLAGS=" in rows["variables"]


def test_the_report_outlives_a_broken_backend(capsys, monkeypatch):
    def fail():
        raise RuntimeError("no driver")

    monkeypatch.setattr(jax, "local_devices", fail)
    assert "no driver" in report(capsys)["devices"]


def test_a_missing_library_is_announced_once(capsys, caplog, monkeypatch):
    monkeypatch.setattr(library, "load", lambda: "It is not built.")
    once = functools.cache(library.announce_absence.__wrapped__)
    monkeypatch.setattr(library, "announce_absence", once)
    kernel_fn = nb.stax.Dense(1234).kernel_fn
    for n in (2, 3):
        shape = jax.ShapeDtypeStruct((n, 5), np.float32)
        assert jax.eval_shape(lambda x: kernel_fn(x, None, "ntk"), shape).shape == (n, n)
    (message,) = caplog.messages
    assert message.endswith("slower on a CPU. It is not built.")
    assert report(capsys)["native"] == "It is not built."
