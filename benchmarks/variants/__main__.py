"""What another activation, a further layer or a gradient costs, over the same network with Relu.

    python benchmarks/variants [--nt PYTHON]

Every call is the NTK in float32, through `nb.batch` under `jit`. A variant and its Relu network are
timed in turn, and a ratio is that of their medians. Prints Markdown.
"""

import argparse
import functools
import json
import pathlib
import statistics
import subprocess
import sys
import time
import warnings

import jax
import numpy as np
from networks import B_STD, EXAMPLES, VARIANTS

import ntkbatch as nb
from ntkbatch import stax

sys.path.append(str(pathlib.Path(__file__).parents[1]))
import timing
from report import number, table
from workloads import WORKLOADS

SIZES = {"dense": (2048, 2048), "flat": (256, 256), "pooled": (16, 32)}
FLATTEN_SIZE, MYRTLE_SIZE = (512, 512), (10, 16)


def batched(network, backend="auto"):
    return functools.partial(nb.batch(network.kernel_fn, progress=False), backend=backend)


def compiled(function, arguments):
    """A call with no arguments, and the seconds that tracing and compiling it took."""
    start = time.perf_counter()
    program = jax.jit(function).lower(*arguments).compile()
    return functools.partial(program, *arguments), time.perf_counter() - start


def medians(calls, rounds):
    for call in calls:
        timing.finished(call)
    times = [[timing.seconds(call) for call in calls] for _ in range(rounds)]
    return [statistics.median(each) for each in zip(*times, strict=True)]


def ours(kind, names, options):
    """For each variant: its ratio to Relu, its seconds per entry, and its seconds to compile."""
    size = [max(1, n // options.shrink) for n in SIZES[kind]]

    def prepared(name):
        variant = VARIANTS[name]
        return compiled(variant.function(stax, kind, batched), variant.arguments(kind, *size))

    relu, rows = prepared("Relu"), {}
    for name in names:
        call, compile_seconds = relu if name == "Relu" else prepared(name)
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(call())):
            sys.exit(f"{name} is not finite on the {kind} network.")
        own, usual = medians([call, relu[0]], options.rounds)
        rows[name] = own / usual, own / np.prod(size), compile_seconds
    return rows


def theirs(kind, names, python):
    script = pathlib.Path(__file__).with_name("nt_peer.py")
    command = [python, "-W", "ignore", script, kind, *names]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()
    return dict(zip(names, map(json.loads, lines), strict=True))


def variant_tables(options):
    names = [name for name in VARIANTS if not options.only or name in options.only]
    own = {kind: ours(kind, names, options) for kind in options.kinds}
    peer = {kind: theirs(kind, names, options.nt) for kind in options.nt_kinds if options.nt}

    header = ["Time over Relu's", *(f"`{kind}`" for kind in own)]
    header += [f"`{kind}`, µs per entry" for kind in own]
    header += [f"NT `{kind}`, µs" for kind in peer]
    lines = [
        [name]
        + [f"{number(rows[name][0])}x" for rows in own.values()]
        + [number(rows[name][1] * 1e6) for rows in own.values()]
        + [number(rows[name][0] * 1e6) for rows in peer.values()]
        for name in names
    ]
    yield table(header, lines)
    if peer:
        yield "NT runs one small tile. It takes Tanh, Softplus, Silu and Elu by quadrature."

    header = ["Seconds to compile", *(f"`{kind}`" for kind in own), *(f"NT `{k}`" for k in peer)]
    lines = [
        [name, *(number(rows[name][-1]) for rows in (*own.values(), *peer.values()))]
        for name in names
        if name == "Relu" or VARIANTS[name].moving
    ]
    yield table(header, lines)


def myrtle_line():
    workload = WORKLOADS["myrtle10"]

    def total(x1, x2, W_std):
        return batched(workload.network(stax, W_std))(x1, x2, "ntk").sum()

    timing.forget_programs()
    arguments = *workload.inputs(*MYRTLE_SIZE), np.float32(1.4)
    _, seconds = compiled(jax.value_and_grad(total, (0, 2)), arguments)
    return f"The value and gradient of `myrtle10`, in x1 and W_std, compile in {number(seconds)} s."


def flatten_table(options):
    relu = VARIANTS["Relu"]
    mlp = relu.network(stax, "dense", relu.W_std, B_STD)
    vectors = relu.arguments("dense", *(max(1, n // options.shrink) for n in FLATTEN_SIZE))[:2]
    images = [x.reshape(-1, 28, 28, 1) for x in vectors]

    def call(network, sets, backend, with_gradient):
        def ntk(x1, x2):
            return batched(network, backend)(x1, x2, "ntk")

        gradient = jax.value_and_grad(lambda *xs: ntk(*xs).sum(), (0, 1))
        return compiled(gradient if with_gradient else ntk, sets)[0]

    def ratio(*how):
        calls = call(stax.serial(stax.Flatten(), mlp), images, *how), call(mlp, vectors, *how)
        return f"{number(np.divide(*medians(calls, 3 * options.rounds)))}x"

    lines = [(f"`{b}`", ratio(b, False), ratio(b, True)) for b in options.backends]
    return table(("Flatten and an MLP, over reshaped inputs", "Value", "With gradient"), lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = {"nargs": "+", "choices": EXAMPLES}
    parser.add_argument("--nt", help="a Python that has neural-tangents")
    parser.add_argument("--nt-kinds", **kinds, default=["dense"], help="the networks that NT runs")
    parser.add_argument("--kinds", **kinds, default=list(EXAMPLES), help="the networks that we run")
    parser.add_argument("--only", nargs="+", choices=VARIANTS, metavar="VARIANT")
    parser.add_argument("--backends", nargs="*", default=["native", "xla"], help="for Flatten")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--shrink", type=int, default=1, help="divides the sizes of our sets")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*Hermite")
    for part in variant_tables(options):
        print(part, end="\n\n", flush=True)
    print(myrtle_line(), end="\n\n", flush=True)
    print(flatten_table(options))


if __name__ == "__main__":
    main()
