"""The stored float64 outputs of neural-tangents for `networks.py`, and checks against them."""

import pathlib

import numpy as np
from support.agreement import TOLERANCE, assert_close
from support.compiling import unoptimized
from support.networks import NETWORKS

from ntkbatch import stax
from ntkbatch._core.kernel import FIELDS, MATRICES

with np.load(pathlib.Path(__file__).parents[1] / "oracle" / "layers.npz") as archive:
    STORED = dict(archive)


def is_everyday(name, dtype, backend):
    """Whether tests/layers checks this. tests/live checks the rest, which is slow to compile."""
    if backend in ("native", "cuda") or name in ("dense", "activations"):
        return True
    return dtype == "float64" and (backend == "reference" or name in ("flat", "pooled"))


def assert_agrees(name, dtype, backend):
    case = NETWORKS[name]
    # XLA compiles a program for each set's variances, and one more for the pairs.
    get = ("nngp", "ntk") if (backend, dtype) == ("xla", "float32") else FIELDS
    with unoptimized():
        kernel = case.build(stax).kernel_fn(*case.inputs(), get, backend=backend, **case.options)
    for field, value in kernel._asdict().items():
        expected = STORED.get(f"{name}/{field}")
        if field in MATRICES:
            assert value.dtype == dtype
            assert_close(value, expected, TOLERANCE[dtype])
        else:
            assert np.array_equal(value, expected), field
