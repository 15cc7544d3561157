"""Every layer against the stored names, signatures and float64 outputs of neural-tangents."""

import pathlib

import jax
import numpy as np
import pytest
from support import catalogue, signatures
from support.compiling import unoptimized

from ntkbatch import stax

with np.load(pathlib.Path(__file__).parents[1] / "oracle" / "catalogue.npz") as archive:
    STORED = dict(archive)


def test_names_and_signatures():
    ours, theirs = signatures.of(stax), signatures.stored()
    assert set(ours) == set(stax.__all__)
    assert set(ours) - set(theirs) == {"Elu", "RNN", "Silu", "Softplus", "Tanh"}
    convolutions = ("Conv", "ConvLocal", "ConvTranspose")
    added = dict.fromkeys(convolutions, ", keyword dilation=None, keyword trainable=True") | {
        "Dense": ", keyword trainable=True",
        "GlobalSelfAttention": ", keyword causal=False",
        "Padding": ", CAUSAL=CAUSAL",
    }
    assert all(ours[name] == theirs[name] + added.get(name, "") for name in theirs)


@pytest.mark.parametrize("name", catalogue.EVERYDAY)
def test_kernel_and_finite_network(name, x64):
    expected = {key.split("/")[1]: v for key, v in STORED.items() if key.startswith(f"{name}/")}
    with jax.threefry_partitionable(True), unoptimized():
        catalogue.assert_same_results(catalogue.EVERYDAY[name].results(stax), expected)
