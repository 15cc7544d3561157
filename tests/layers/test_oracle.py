"""Agreement with the stored float64 outputs of neural-tangents."""

import jax
import pytest
from support.agreement import assert_close, serving
from support.compiling import unoptimized
from support.networks import NETWORKS
from support.oracle import STORED, assert_agrees, is_everyday

from ntkbatch import stax


@pytest.mark.parametrize("name", NETWORKS)
def test_kernel_on_every_backend(name, dtype):
    case = NETWORKS[name]
    backends = serving(case.build(stax).kernel_fn, *case.inputs(), **case.options)
    assert ("xla" in backends) == case.fused
    for backend in backends:
        if is_everyday(name, dtype, backend):
            assert_agrees(name, dtype, backend)


@pytest.mark.parametrize("name", NETWORKS)
def test_finite_network_from_the_same_key(name, x64):
    init_fn, apply_fn, _ = NETWORKS[name].build(stax)
    x, _ = NETWORKS[name].inputs()

    with jax.threefry_partitionable(True), unoptimized():
        shape, params = init_fn(jax.random.PRNGKey(0), x.shape)
        assert shape == STORED[f"{name}/outputs"].shape
        assert_close(jax.jit(apply_fn)(params, x), STORED[f"{name}/outputs"], 1e-9)
