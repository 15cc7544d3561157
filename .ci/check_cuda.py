"""Compiles the CUDA kernels as a user's process does, and fails if a common float32 one spills.

A process compiles only a network's own activations. One variant has them all, to show that each
formula compiles; it may spill.
"""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

from ntkbatch._backends.cuda import gpu, nvrtc
from ntkbatch._backends.native import library

NEWEST_CUDA = 13
COMMON = "Erf", "Gelu", "Tanh", "Silu"
EVERY_ACTIVATION = 2**32 - 1
KERNEL = (
    r"properties for (\w+)\n\D*(\d+) bytes stack frame, (\d+) bytes spill stores.*\n"
    r".*?Used (\d+) registers"
)
# For a larger stack the driver takes memory at the launch, outside XLA's pool and our limit.
STACK_BYTES = 1024


def spills(capability, activation, is_double, ntk):
    listed = {name: 1 << place for place, name in enumerate(library.require().activations)}
    variant = gpu.Variant(
        is_double, ntk, {"Relu": 0, "all": EVERY_ACTIVATION, **listed}[activation]
    )
    log = nvrtc.build(nvrtc.load(NEWEST_CUDA), variant.macros, capability).log
    kernels = {name: [*map(int, counts)] for name, *counts in re.findall(KERNEL, log)}
    assert set(kernels) == set(gpu.KERNELS) and "warning" not in log, log
    assert all(stack <= STACK_BYTES for stack, _, _ in kernels.values()), log
    hot = {name: kernels[name][1:] for name in ("run_strips", "run_cells")}
    cells = (f"{name} {used} registers, {spilt} bytes spilt" for name, (spilt, used) in hot.items())
    print(f"sm_{capability} {activation} {' '.join(variant.macros[:2])}: {'; '.join(cells)}")
    return not is_double and activation != "all" and any(spilt for spilt, _ in hot.values())


if __name__ == "__main__":
    print(f"NVRTC {nvrtc.version(nvrtc.load(NEWEST_CUDA))}")
    cases = [(75, "all", 0, 1), (75, "Relu", 1, 1), (90, "Relu", 1, 1), (75, "Relu", 0, 0)]
    cases += [(75, "Relu", 0, 1), (90, "Relu", 0, 1), *((75, name, 0, 1) for name in COMMON)]
    with ThreadPoolExecutor(2) as threads:
        if any(list(threads.map(spills, *zip(*cases, strict=True)))):
            sys.exit("A float32 kernel spills registers.")
