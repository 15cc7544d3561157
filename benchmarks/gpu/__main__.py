"""The backends against each other on one GPU, then prediction, empirical kernels and export.

All is in float32, and warm times are medians. It exits with 1 if a row failed.
"""

import argparse
import functools
import os
import pathlib
import sys

sys.path.insert(1, str(pathlib.Path(__file__).resolve().parents[1]))
import measurements
from engine.harness import header, row
from worker import Worker

# The numbers of examples are for a card that moves this many bytes in a second. On another they
# shrink with the root of its rate, so that a kernel takes as long.
BANDWIDTH = 4e12
FUSED = {
    "pooled": 48,
    "myrtle5": 128,
    "flat": 1024,
    "dense": 16384,
    "resnet_pooled": 64,
    "resnet_flat": 1024,
}
REFERENCE = {"dense": 16384, "flat": 512, "pooled": 16, "myrtle5": 32}
TASKS = {
    "fit-cholesky": (functools.partial(measurements.fit, "cholesky"), 16384),
    "empirical-mlp": (functools.partial(measurements.empirical, "mlp"), 1024),
    "export-flat": (functools.partial(measurements.export, "flat"), 512),
    "fit-cg": (functools.partial(measurements.fit, "cg"), 16384),
    "empirical-resnet": (functools.partial(measurements.empirical, "resnet"), 128),
    "ensemble": (measurements.ensemble, 4096),
    "search": (measurements.search, 2048),
}
CIFAR_ENTRIES = 60_000 * 60_001 // 2


class Benchmark:
    def __init__(self, worker, names, bandwidth, rehearsal):
        self.worker, self.names, self.rehearsal = worker, names, rehearsal
        self.scale = min(bandwidth / BANDWIDTH, 1) ** 0.5
        self.compiled = "native" if rehearsal else "cuda"
        self.kernel = functools.cache(self._kernel)

    def chosen(self, table):
        return {name: value for name, value in table.items() if name in self.names}

    def count(self, most):
        if self.rehearsal:
            return max(2, most // 512)
        return 8 * max(1, round(most * self.scale / 8))

    def _kernel(self, name, backend):
        count = self.count((REFERENCE if backend == "reference" else FUSED)[name])
        example = (6, 6, 3) if self.rehearsal and name.endswith("pooled") else None
        return self.worker(measurements.kernel, name, backend, count, example)

    def compare(self, names, fast, slow):
        columns = "examples", "ms per entry", "first call, s", "error"
        header("Workload", *(f"{b}: {column}" for b in (fast, slow) for column in columns), "Ratio")
        for name in names:
            pair = [
                "left to XLA"
                if (name, backend) == ("dense", self.compiled)
                else self.kernel(name, backend)
                for backend in (fast, slow)
            ]
            is_complete = not any(isinstance(found, str) for found in pair)
            ratio = f"{pair[1].per_entry / pair[0].per_entry:.1f}x" if is_complete else ""
            row(f"`{name}`", *cells(pair[0], True), *cells(pair[1], True), ratio)

    def project(self):
        print(f"\nMyrtle-5 on all of CIFAR-10, {CIFAR_ENTRIES:.2g} entries, at the rates above:")
        for backend in (self.compiled, "xla"):
            found = self.kernel("myrtle5", backend)
            if not isinstance(found, str):
                unit = "hours" if self.rehearsal else "GPU-hours"
                print(f"- {backend}: {CIFAR_ENTRIES * found.per_entry / 3600:,.2f} {unit}")

    def run(self):
        if fused := self.chosen(FUSED):
            self.worker.allow(0.55 if self.chosen(TASKS) else 0.8)
            self.compare(fused, self.compiled, "xla")
        if "myrtle5" in fused:
            self.project()
        reference = self.chosen(REFERENCE)
        if tasks := self.chosen(TASKS):
            self.worker.allow(0.7 if reference else 1)
            header("Task", "Examples", "Seconds", "First call, s", "Error")
            for name, (function, most) in tasks.items():
                row(f"`{name}`", *cells(self.worker(function, self.count(most)), False))
        if reference:
            self.worker.allow(1)
            self.compare(reference, "xla", "reference")


def cells(found, per_entry):
    if isinstance(found, str):
        return found, "", "", ""
    time = 1e3 * found.per_entry if per_entry else found.warm
    return found.count, f"{time:.3g}", f"{found.first:.1f}", f"{found.error:.0e}"


def main():
    known = [*FUSED, *TASKS]
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(known)}; by default all")
    parser.add_argument("--seconds", type=float, default=570)
    parser.add_argument("--cpu", action="store_true", help="rehearse on the CPU, at tiny sizes")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(known):
        parser.error(f"no such row: {', '.join(unknown)}. Choose from {', '.join(known)}.")
    os.environ["JAX_PLATFORMS"] = "cpu" if options.cpu else "cuda,cpu"
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]

    worker = Worker(options.seconds)
    try:
        if isinstance(card := worker(measurements.card), str):
            return f"The device could not be measured ({card})."
        name, version, bandwidth = card
        print(f"{name}, {bandwidth / 1e9:,.0f} GB/s, jax {version}. Errors are against float64.")
        if options.cpu:
            print('This is a rehearsal at tiny sizes, with "native" in the place of "cuda".')
        Benchmark(worker, options.rows or known, bandwidth, options.cpu).run()
    finally:
        worker.stop()
    return worker.failures > 0


if __name__ == "__main__":
    sys.exit(main())
