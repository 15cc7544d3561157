"""Real peak memory never passes the limit, and above 100 MiB the plan is within 20% of it."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
from harness import FUNCTIONS, MIB, examples, growth, header, in_subprocess, row

import ntkbatch as nb

# Function, examples in x1 and x2 (0 for None), values of W_std (0 for no sweep), limit, mode.
MIXES = [
    ("pooled", 256, 0, 64, 64, "vmap"),
    ("pooled", 48, 0, 8, 64, "vmap(grad)"),
    ("pooled, XLA", 96, 96, 4, 16, "vmap"),
    ("pooled, reference", 64, 64, 0, 16, "call"),
    ("flat", 1000, 500, 64, 160, "vmap"),
    ("dense", 6000, 0, 0, 160, "call"),
    ("dense", 8000, 6000, 0, 1024, "call"),
    ("dense", 1000, 1000, 32, 144, "vmap"),
    ("dense, XLA", 6000, 5000, 0, 128, "call"),
    ("shallow", 2000, 2000, 8, 400, "vmap(grad)"),
    ("shallow", 10000, 0, 0, 32, "to host"),
    ("very wide", 300, 0, 0, 32, "from host"),
    ("user's matmul", 7000, 7000, 0, 256, "call"),
    ("user's patches", 200, 200, 8, 16, "vmap"),
    ("user's patches", 128, 128, 0, 2048, "whole"),
    ("NumPy", 1500, 1500, 0, 32, "call"),
]


def measure(name, n1, n2, values, limit, mode):
    options = {
        "memory_limit": limit * MIB,
        "store_on_device": mode != "to host",
        "strategy": "whole" if mode == "whole" else "auto",
        "progress": False,
    }
    x1, x2 = examples(name, n1), examples(name, n2, 1) if n2 else None
    if mode == "from host":
        x1 = np.array(x1)
    if not values:
        batched = nb.batch(FUNCTIONS[name][0](1.5), **options)
        plan = batched.plan(x1, x2)
        on_host = 0 if options["store_on_device"] else plan.result_bytes
        return plan.strategy, plan.peak_bytes, growth(lambda: batched(x1, x2)) - on_host

    def kernel(w, x1, x2):
        return nb.batch(FUNCTIONS[name][0](w), **options)(x1, x2)

    plans, handler = [], logging.Handler()
    handler.emit = lambda record: plans.append(record.plan)
    logging.getLogger("ntkbatch").addHandler(handler)
    logging.getLogger("ntkbatch").setLevel(logging.INFO)
    mapped = kernel if mode == "vmap" else jax.grad(lambda *args: (kernel(*args) ** 2).sum())
    ws = jnp.linspace(1, 2, values)
    program = jax.jit(jax.vmap(mapped, (0, None, None))).lower(ws, x1, x2).compile()
    plan = max(plans, key=lambda plan: plan.peak_bytes)
    return plan.strategy, plan.peak_bytes, growth(lambda: program(ws, x1, x2))


def main():
    header("Function", "Sets", "Sweep", "Mode", "Strategy", "Limit", "Planned", "Real (MiB)")
    met = True
    for name, n1, n2, values, limit, mode in MIXES:
        strategy, planned, real = in_subprocess(measure, name, n1, n2, values, limit, mode)
        met &= real <= limit * MIB and (real <= 100 * MIB or abs(planned - real) <= 0.2 * real)
        sizes = f"{planned / MIB:.1f}", f"{real / MIB:.1f}"
        row(name, f"{n1} x {n2 or 'None'}", values or "", mode, strategy, limit, *sizes)
    return met
