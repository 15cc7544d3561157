"""NTK regression on all of Fashion-MNIST (Xiao et al. 2017) within 2 GiB.

It reads the four files of the data set from the folder that is given, by default where Debian's
package dataset-fashion-mnist puts them, and exits with 1 if a target is missed.
"""

import pathlib
import sys
import time

import images
import jax
import numpy as np

import ntkbatch as nb
from ntkbatch import stax

sys.path.insert(0, str(pathlib.Path(__file__).with_name("engine")))
from harness import MIB, growth, header, row

LIMIT, TOLERANCE, PART = 2048 * MIB, 1e-3, 10_000
LAYER = stax.Dense(512, 2**0.5, 0.05)
KERNEL_FN = stax.serial(*[LAYER, stax.Relu()] * 3, stax.Dense(10, 2**0.5, 0.05)).kernel_fn


def run(x, y, x_test, test_labels, solver):
    """Fits and predicts. The memory includes the compiler's, which the limit does not cover."""
    found = {}

    def work():
        started = time.perf_counter()
        posterior = nb.predict.fit(
            KERNEL_FN, x, y, solver=solver, memory_limit=LIMIT, tolerance=TOLERANCE
        )
        jax.block_until_ready(posterior)
        found.update(seconds=time.perf_counter() - started, posterior=posterior)
        found.update(labels=np.asarray(posterior.mean(x_test)).argmax(1))

    peak, posterior = growth(work), found["posterior"]
    row(
        f"{len(x):,}",
        posterior.solver,
        f"{found['seconds']:.0f} s",
        posterior.passes or "",
        "" if posterior.residual is None else f"{posterior.residual:.1e}",
        f"{peak / MIB:,.0f} MiB",
        f"{np.mean(found['labels'] == test_labels):.2%}",
    )
    return found["labels"], posterior.converged and peak <= LIMIT and found["seconds"] < 1800


def main(folder=images.FASHION):
    x, y, *test = images.load(folder, None, None, "standardized")
    header("Images", "Solver", "Fit", "Passes", "Residual", "Peak memory", "Test accuracy")
    direct, iterative = (run(x[:PART], y[:PART], *test, name) for name in ("cholesky", "cg"))
    whole = run(x, y, *test, "auto")
    agreement = np.mean(direct[0] == iterative[0])
    print(f"\nOn {PART:,} images the two solvers agree on {agreement:.2%} of the test labels.")
    return agreement >= 0.999 and direct[1] and iterative[1] and whole[1]


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
