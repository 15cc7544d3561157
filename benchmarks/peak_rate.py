"""The share of the cores' peak arithmetic rate that each native kernel reaches, in float32.

    python benchmarks/peak_rate.py

The peak is that of a loop of independent multiply-adds on every core, compiled for this machine.
Work is counted from the kernels' formulas: a multiply-add is two operations, and an addition,
product, quotient or root is one. Comparisons, per-example work, input products of images and
pooling count as nothing. A kernel's rate is the median of several runs.
"""

import concurrent.futures
import ctypes
import functools
import pathlib
import subprocess
import tempfile

import jax
import numpy as np
import timing
from workloads import WORKLOADS

from ntkbatch import stax
from ntkbatch._backends.native import library
from ntkbatch._runtime.devices import core_count

_RUNS, _TURNS = 5, 20_000_000
_CHAINS = 12  # as many as EACH lists
_PROBE = """
#define EACH(f) f(0) f(1) f(2) f(3) f(4) f(5) f(6) f(7) f(8) f(9) f(10) f(11)
#define START(i) Vector sum##i = total + seed * i;
#define TURN(i) sum##i = sum##i * seed + seed;
#define END(i) total += sum##i;
typedef float Vector __attribute__((vector_size(4 * LANES)));
extern "C" float probe(long turns, float seed) {
  Vector total = {};
  EACH(START)
  while (turns--) { EACH(TURN) }
  EACH(END)
  return total[0];
}
"""

# Operations for one entry in one layer: a 3x3 Conv with its activation, or a Dense with its.
# A first Erf takes 13 more than those after it, since it reads the distance between the patches.
_CONV_RELU, _CONV_ERF, _DENSE_RELU, _DENSE_ERF = 54, 51, 47, 69
# name: (entries of an image, or pairs of them, summed over the layers) x operations + the matmul
_OPERATIONS = {
    "dense": 8 * _DENSE_RELU + 2 * 784,
    "dense_erf": 8 * _DENSE_ERF + 2 * 784,
    "flat": 21 * 32**2 * _CONV_RELU,
    "flat_erf": 32**2 * (21 * _CONV_ERF + 13),
    "pooled": 21 * 32**4 * _CONV_RELU,
    "myrtle5": (2 * 32**4 + 16**4 + 8**4) * _CONV_RELU,
}
_SIZES = {"flat": (64, 128), "flat_erf": (64, 128), "pooled": (2, 16), "myrtle5": (16, 16)}


def compile_probe(folder):
    path, lanes = pathlib.Path(folder, "probe.so"), library.lanes(np.dtype("float32"))
    command = ["c++", "-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
    command += [f"-DLANES={lanes}", "-xc++", "-", "-o", path]
    subprocess.run(command, input=_PROBE, text=True, check=True)
    return ctypes.CDLL(str(path)).probe


def peak(probe):
    """Operations per second: the best that any core reaches while all run, times the cores."""

    def on_one_core(_):
        arguments = ctypes.c_long(_TURNS), ctypes.c_float(0.5)
        return min(timing.seconds(probe, *arguments) for _ in range(_RUNS))

    cores = core_count()
    with concurrent.futures.ThreadPoolExecutor(cores) as threads:
        seconds = min(threads.map(on_one_core, range(cores)))
    return cores * 2 * _TURNS * _CHAINS * library.lanes(np.dtype("float32")) / seconds


def rate(name):
    workload = WORKLOADS[name]
    n1, n2 = _SIZES.get(name, workload.size)
    sets = jax.device_put(workload.inputs(n1, n2))
    call = jax.jit(functools.partial(workload.network(stax).kernel_fn, get="ntk", backend="native"))
    timing.finished(call, *sets)
    seconds = np.median([timing.seconds(call, *sets) for _ in range(_RUNS)])
    return n1 * n2 * _OPERATIONS[name] / seconds


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        probe = compile_probe(folder)
        # In turn, so that one disturbed moment cannot lower the peak.
        measured = {name: (peak(probe), rate(name)) for name in _OPERATIONS}
    best = max(top for top, _ in measured.values())
    instructions = library.require().instruction_sets[library.instruction_set()]
    print(f"Peak: {best / 1e9:.0f} GFLOP/s on {core_count()} cores with {instructions}.\n")
    print("| Workload | GFLOP/s | Share of peak |\n|---|---|---|")
    for name, (_, reached) in measured.items():
        print(f"| `{name}` | {reached / 1e9:.0f} | {reached / best:.0%} |")
