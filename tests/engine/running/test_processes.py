"""Real processes: two on `jax.distributed` over loopback, and one that is killed."""

import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
import zarr
from support.agreement import assert_close
from support.kernels import examples, mlp, mlp_ntk

import ntkbatch as nb

PRELUDE = """
import os, sys
import jax, numpy as np, ntkbatch as nb
from ntkbatch._engine.disk import writing
from support import compiling
from support.agreement import assert_close
from support.kernels import *
compiling.prepare(device_count=2)
(quickly := compiling.unoptimized()).__enter__()
x, kernel_fn, folder = examples(14, 3), mlp().kernel_fn, sys.argv[1]
save, saved = writing._save, []
"""
CLUSTER = """
address, rank = sys.argv[2], int(sys.argv[3])
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.distributed.initialize(
    address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
)
from jax.experimental.multihost_utils import process_allgather
mesh = jax.sharding.Mesh(np.array(jax.devices()), ("tiles",))
limit = ("8MiB", "16MiB")[rank]

kernel = nb.batch(kernel_fn, 2, mesh=mesh, memory_limit=limit)(x[:12], None, "ntk")
assert [shard.data.shape for shard in kernel.addressable_shards] == [(3, 12)] * 2
assert_close(process_allgather(kernel, tiled=True), mlp_ntk(x[:12]))

for strategy in ("auto", "jit-before-batch"):
    batched = nb.batch(kernel_fn, 3, mesh=mesh, store_on_device=False, strategy=strategy)
    assert_close(batched(x, x[:5], "ntk"), mlp_ntk(x, x[:5]))

total = lambda w: nb.batch(mlp(w).kernel_fn, 2, mesh=mesh)(x, None, "ntk").sum()
assert_close(np.asarray(jax.jit(jax.grad(total))(1.0)), 4 * mlp_ntk(x).sum())

writing._save = lambda *args: saved.append(save(*args))
nb.batch(kernel_fn, 4, out=folder + "/resumed.zarr")(x, None, "ntk")
assert len(saved) == 3, saved
nb.sweep(mlp, {"W_std": [1.0, 2.0]}, x, out=folder + "/sweep.zarr", batch_size=4)
assert len(saved) == 3 + 10, saved
nb.batch(kernel_fn, mesh=mesh, out=folder + "/single.zarr")(x, None, "ntk")
assert len(saved) == 14 - rank, saved

explicit = jax.make_mesh((4,), ("tiles",))
rows = jax.sharding.NamedSharding(explicit, jax.sharding.PartitionSpec("tiles"))
stored = nb.batch(kernel_fn, out=folder + "/rows.zarr")(jax.device_put(x[:12], rows), None, "ntk")
assert_close(stored[...], mlp_ntk(x[:12]))

y = examples(14, 2, seed=1)
streamed = nb.batch(kernel_fn, 3, mesh=mesh, strategy="jit-before-batch", store_on_device=False)
assert_close(streamed.matvec(x, None, y, "ntk"), mlp_ntk(x) @ y)
assert_close(streamed.eigh(x, 2, "ntk")[0], np.linalg.eigvalsh(mlp_ntk(x))[:-3:-1])
options = dict(diag_reg=1, diag_reg_absolute_scale=True, solver="cg", tolerance=1e-5)
for where in ({"out": folder + "/resumed.zarr"}, {"mesh": mesh, "memory_limit": limit}):
    posterior = nb.predict.fit(kernel_fn, x, y, **options, **where)
    assert_close(posterior.weights, np.linalg.solve(mlp_ntk(x) + np.eye(14), y), 1e-4)
options |= dict(solver="features", rank=16, mesh=mesh)
approximate = nb.predict.fit(kernel_fn, x, y, **options)
assert_close(approximate.mean(x), posterior.mean(x), 1e-3, 1)
assert_close(approximate.variance(x[:5] + 1), posterior.variance(x[:5] + 1), 1e-2)
del options["diag_reg"]
ridges = [nb.predict.fit(kernel_fn, x, x, **options | {"mesh": m}).diag_reg for m in (mesh, None)]
assert_close(*ridges, 1e-4)

grid, ridged = {"W_std": [1.0, 2.0]}, dict(diag_reg=[1.0], diag_reg_absolute_scale=True, mesh=mesh)
inverses = [np.linalg.inv(w**4 * mlp_ntk(x) + np.eye(14)) for w in grid["W_std"]]
found = nb.predict.search(mlp, grid, x, y, out=folder + "/search", **ridged)
left_out = [np.mean((a @ y / a.diagonal()[:, None]) ** 2) for a in inverses]
assert_close(found.scores[:, 0], np.array(left_out), 1e-4)
found = nb.predict.search(mlp, grid, x, y, validation=(x, y), **ridged)
assert_close(found.scores[:, 0], np.array([np.mean((a @ y) ** 2) for a in inverses]), 1e-4)

posterior.save(f"{folder}/posterior{rank}.npz")
np.save(f"{folder}/mean{rank}.npy", posterior.mean(x[:5] + 1))
"""
KILLED = """
def dying(*args):
    if len(saved) == 4:
        os.kill(os.getpid(), 9)
    saved.append(save(*args))
writing._save = dying
nb.batch(kernel_fn, 4, out=folder + "/resumed.zarr")(x, None, "ntk")
"""


def start(script, *args):
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "XLA_FLAGS": "",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, "-c", PRELUDE + script, *map(str, args)]
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)


def finish(*processes):
    try:
        return [(process.communicate(timeout=240)[1], process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.fixture
def killed(tmp_path):
    """A store with 4 of its 10 chunks, left by `kill -9`."""
    [(errors, code)] = finish(start(KILLED, tmp_path))
    assert code == -signal.SIGKILL, errors
    assert not zarr.open(tmp_path / "resumed.zarr", mode="r").attrs["ntkbatch"]["complete"]
    return tmp_path / "resumed.zarr"


def test_two_processes_share_the_work_and_finish_what_one_began(tmp_path, killed):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    for errors, code in finish(*(start(CLUSTER, tmp_path, address, rank) for rank in (0, 1))):
        assert code == 0, errors
    x = examples(14, 3)
    assert zarr.open(killed, mode="r").attrs["ntkbatch"]["complete"]
    assert_close(nb.batch(mlp().kernel_fn, out=killed)(x, None, "ntk")[...], mlp_ntk(x))
    swept = zarr.open(tmp_path / "sweep.zarr", mode="r")[...]
    assert_close(swept, np.multiply.outer([1, 16], mlp_ntk(x)))
    for rank in (0, 1):
        loaded = nb.predict.load(tmp_path / f"posterior{rank}.npz")
        assert_close(loaded.mean(x[:5] + 1), np.load(tmp_path / f"mean{rank}.npy"), 1e-6)
