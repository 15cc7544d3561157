"""The empirical NTK against neural-tangents and `torch.func`, in one run, with values compared.

Times are medians, and both sides of a ratio compute the same entries.

python benchmarks/empirical --nt PYTHON --torch PYTHON [mlp] [resnet] [embedding]
"""

import argparse
import functools
import pathlib
import subprocess
import tempfile
import time

import jax
import networks
import numpy as np

import ntkbatch as nb

HERE = pathlib.Path(__file__).parent
WORKLOADS = "mlp", "resnet", "embedding"
# In float32 a Relu whose input is within rounding of zero may open in one library and not another.
TOLERANCE = 1e-3


def report(work):
    """Times the whole kernel, with no flag but `trace_axes=()`. Returns its function."""
    ntk_fn = nb.empirical_ntk_fn(functools.partial(work.network, networks.JaxOps()), ())
    arguments = jax.device_put((work.x1, work.x2, work.params))
    batched = nb.batch(ntk_fn)
    for label, function in ((f"ntkbatch, jax {jax.__version__}", ntk_fn), ("batched", batched)):
        start = time.perf_counter()
        function(*arguments).block_until_ready()
        first = time.perf_counter() - start
        seconds, _ = networks.timed(functools.partial(function, *arguments))
        print(f"  {label}: {seconds:.3g} s (first call {first:.2g} s)")
    plan = batched.plan(*arguments)
    print(f"    tiles of {plan.tile}, with {plan.scratch_bytes / 2**20:.3g} MiB of scratch")
    return ntk_fn


def compare(python, script, name, work, ntk_fn):
    """Each of a peer's methods against ntkbatch on the same examples, however few it can take."""
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder) / "peer.npz"
        subprocess.run([python, HERE / script, name, path], check=True)
        peer = dict(np.load(path))
    print(f"  {peer['versions']}")
    for method, peer_seconds in zip(peer["methods"], peer["seconds"], strict=True):
        rows, columns = peer[method].shape[:2]
        arguments = jax.device_put((work.x1[:rows], work.x2[:columns], work.params))
        seconds, values = networks.timed(functools.partial(ntk_fn, *arguments))
        difference = np.abs(values - peer[method]).max() / np.abs(values).max()
        print(
            f"    {method} on {rows} x {columns}: {peer_seconds:.3g} s against {seconds:.3g} s, "
            f"{peer_seconds / seconds:.3g}x; values differ by {difference:.1g} of the largest"
        )
        if not difference < TOLERANCE:
            raise SystemExit(f"The kernels of {name} disagree.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nt", action="append", default=[], help="a Python with neural-tangents")
    parser.add_argument("--torch", help="a Python with PyTorch")
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; by default all")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(unknown)}")
    peers = [(python, "nt_peer.py") for python in options.nt] + [(options.torch, "torch_peer.py")]
    for name in options.workloads or WORKLOADS:
        print(name)
        work = networks.workload(name)
        ntk_fn = report(work)
        for python, script in peers:
            if python and name != "embedding":  # Its Jacobian would take 61 GiB.
                compare(python, script, name, work, ntk_fn)
