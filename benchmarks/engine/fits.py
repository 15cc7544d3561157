"""`vmap` around a fit keeps to the limit for 1,000 values, and is no slower than a loop."""

import time

import jax
import jax.numpy as jnp
import numpy as np
from harness import MIB, dense, growth, header, in_subprocess, medians, row

import ntkbatch as nb

LIMIT, EXAMPLES, VALUES, TIMED_VALUES = 24 * MIB, 500, 1000, 16
MIXES = [
    ("mean", "vmap"),
    ("mean", "vmap(grad)"),
    ("mean", "grad(vmap)"),
    ("variance", "vmap"),
    ("likelihood", "vmap(grad)"),
    ("leave-one-out", "jit(vmap)"),
    ("mean by cg", "vmap"),
    ("ensemble", "vmap"),
    ("ensemble in time", "jit(vmap)"),
]
MODES = {
    "vmap": jax.vmap,
    "jit(vmap)": lambda f: jax.jit(jax.vmap(f)),
    "vmap(grad)": lambda f: jax.vmap(jax.grad(f)),
    "grad(vmap)": lambda f: jax.grad(lambda ws: jax.vmap(f)(ws).sum()),
}


def score(name):
    """One number as a function of W_std."""
    x, z = np.split(np.random.default_rng(0).standard_normal((EXAMPLES + 100, 10), "f"), [EXAMPLES])
    y, options = np.sin(x[:, :2]), {"memory_limit": LIMIT, "progress": False}

    def fit(w, solver="cholesky"):
        return nb.predict.fit(dense(w, 3).kernel_fn, x, y, diag_reg=1e-3, solver=solver, **options)

    def ensemble(w, t):
        kernel_fn = nb.batch(dense(w, 3).kernel_fn, **options)
        return nb.predict.gradient_descent_mse_ensemble(kernel_fn, x, y, diag_reg=1e-3)(t, z, "ntk")

    function = {
        "mean": lambda w: fit(w).mean(z),
        "variance": lambda w: fit(w).variance(z),
        "likelihood": lambda w: fit(w).log_marginal_likelihood(),
        "leave-one-out": lambda w: fit(w).leave_one_out_error(),
        "mean by cg": lambda w: fit(w, "cg").mean(z),
        "ensemble": lambda w: ensemble(w, None),
        "ensemble in time": lambda w: ensemble(w, 1e4),
    }[name]
    return lambda w: jnp.mean(function(w) ** 2)


def measure(name, mode, values=VALUES):
    one, ws = score(name), jnp.linspace(1, 2, values)
    mapped, each = MODES[mode](one), jax.grad(one) if "grad" in mode else one
    few = ws[:: max(values // TIMED_VALUES, 1)][:TIMED_VALUES]
    ways = [lambda: mapped(few), lambda: [each(w) for w in few.tolist()]]
    started = time.perf_counter()
    jax.block_until_ready(ways[0]())
    first = time.perf_counter() - started
    jax.block_until_ready(ways[1]())
    in_vmap, in_loop = medians(ways, 3)
    analysis = jax.jit(mapped).lower(ws).compile().memory_analysis()
    jax.block_until_ready(mapped(ws))  # The limit does not cover the compiler.
    compiled = analysis.temp_size_in_bytes + analysis.output_size_in_bytes
    return compiled, growth(lambda: mapped(ws)), in_vmap / in_loop, first - in_vmap


def main():
    header("Result", "Mode", "Limit", "Compiled", "Real (MiB)", "Time over a loop's", "Compile (s)")
    met = True
    for name, mode in MIXES:
        compiled, real, ratio, compiling = in_subprocess(measure, name, mode)
        met &= max(compiled, real) <= LIMIT and ratio <= 1.1
        sizes = f"{compiled / MIB:.1f}", f"{real / MIB:.1f}"
        row(name, mode, LIMIT // MIB, *sizes, f"{ratio:.2f}", f"{compiling:.1f}")
    return met
