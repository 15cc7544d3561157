"""The fused XLA path on the default device, against the layer-by-layer rules on the same device.

    python benchmarks/accelerator.py

neural-tangents does not import on current JAX, so there is no figure for it here.
"""

import jax
import numpy as np
import timing
from workloads import WORKLOADS

import ntkbatch as nb
from ntkbatch import stax

# The numbers of examples for the fused path and for the reference rules.
SIZES = {"dense": (16384, 16384), "flat": (1024, 512), "pooled": (48, 16), "myrtle5": (128, 32)}


def measure(workload, backend, count):
    sets = jax.device_put(workload.inputs(count, count))
    call = timing.function(workload, backend)
    corner = np.asarray(call(*sets)[:2, :2])
    return np.median([timing.seconds(call, *sets) for _ in range(3)]) / count**2, corner


def exact_corner(workload):
    with jax.default_device(jax.devices("cpu")[0]):
        batched = nb.batch(workload.network(stax).kernel_fn)
        return np.asarray(batched(*workload.inputs(2, 2), "ntk", compute_dtype="float64"))


if __name__ == "__main__":
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}\n")
    print("| Workload | Fused (ms per entry) | Reference rules | Ratio | Error against float64 |")
    print("|---|---|---|---|---|")
    for name, (many, few) in SIZES.items():
        workload = WORKLOADS[name]
        fused, corner = measure(workload, "xla", many)
        plain, _ = measure(workload, "reference", few)
        error = abs(corner / exact_corner(workload) - 1).max()
        cells = f"{1e3 * fused:.2g} | {1e3 * plain:.2g} | {plain / fused:.1f}x | {error:.0e}"
        print(f"| `{name}` | {cells} |", flush=True)
