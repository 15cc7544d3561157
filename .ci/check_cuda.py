"""Compiles the CUDA kernels as a user's process does, and fails if a float32 one spills."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

from ntkbatch._backends.cuda import gpu, nvrtc

NEWEST_CUDA = 13
EVERY_ACTIVATION = 2**32 - 1
KERNEL = (
    r"properties for (\w+)\n\D*(\d+) bytes stack frame, (\d+) bytes spill stores.*\n"
    r".*?Used (\d+) registers"
)
# For a larger stack the driver takes memory at the launch, outside XLA's pool and our limit.
STACK_BYTES = 1024


def spills(capability, variant):
    log = nvrtc.build(nvrtc.load(NEWEST_CUDA), variant.macros, capability).log
    kernels = {name: [*map(int, counts)] for name, *counts in re.findall(KERNEL, log)}
    assert set(kernels) == set(gpu.KERNELS) and "warning" not in log, log
    assert all(stack <= STACK_BYTES for stack, _, _ in kernels.values()), log
    hot = {name: kernels[name][1:] for name in ("run_strips", "run_cells")}
    cells = (f"{name} {used} registers, {spilt} bytes spilt" for name, (spilt, used) in hot.items())
    print(f"sm_{capability} {' '.join(variant.macros)}: {'; '.join(cells)}")
    return not variant.is_double and any(spilt for spilt, _ in hot.values())


if __name__ == "__main__":
    print(f"NVRTC {nvrtc.version(nvrtc.load(NEWEST_CUDA))}")
    variants = [(0, 1, 0), (0, 0, 0), (0, 1, EVERY_ACTIVATION), (0, 0, EVERY_ACTIVATION), (1, 1, 0)]
    cases = [(capability, gpu.Variant(*each)) for capability in (75, 90) for each in variants]
    with ThreadPoolExecutor(2) as threads:
        if any(list(threads.map(spills, *zip(*cases, strict=True)))):
            sys.exit("A float32 kernel spills registers.")
