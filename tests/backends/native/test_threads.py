"""The kernels finish whatever XLA's thread pool does with their helpers."""

import os
import subprocess
import sys

import pytest

# Two devices occupy both threads of the pool, so helpers pile up until its queues are full.
SCRIPT = """
import os

os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])

import jax
import numpy as np

import ntkbatch as nb
from ntkbatch import stax

os.sched_getaffinity = lambda _: range(16)
x = np.random.default_rng(0).random((256, 8, 8, 1))

def ntk(W_std):
    block = [stax.Conv(1, (3, 3), padding="SAME", W_std=W_std, b_std=0.05), stax.Relu()]
    kernel_fn = stax.serial(*block * 3, stax.GlobalAvgPool(), stax.Dense(1, W_std)).kernel_fn
    return nb.batch(kernel_fn, batch_size=16, progress=False)(x, None, "ntk", backend="native")

assert (np.asarray(jax.vmap(ntk)(np.linspace(1, 2, 24))) > 0).all()
"""


@pytest.mark.thorough
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs a pool of two threads")
def test_a_helper_that_the_pool_runs_on_the_spot():
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", SCRIPT], env=os.environ | flags, check=True, timeout=300)
