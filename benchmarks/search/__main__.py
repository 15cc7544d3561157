"""`search` against a loop over `fit`, and against neural-tangents (NT)."""

import argparse
import functools
import pathlib
import subprocess
import tempfile

import numpy as np
import task

import ntkbatch as nb
from ntkbatch import stax

network = functools.partial(task.network, stax)


def searched(x, y, *validation):
    options = {"diag_reg": task.RIDGES, "validation": validation, "score": "accuracy"}
    return nb.predict.search(network, task.GRID, x, y, "ntk", progress=False, **options).scores


def looped(x, y, x_val, y_val):
    def score(point, ridge):
        posterior = nb.predict.fit(network(**point).kernel_fn, x, y, "ntk", diag_reg=ridge)
        return task.accuracy(y_val, np.asarray(posterior.mean(x_val)))

    return [score(point, ridge) for point in task.POINTS for ridge in task.RIDGES]


def by_peer(python, folder, count):
    with tempfile.TemporaryDirectory() as scratch:
        script, result = pathlib.Path(__file__).with_name("nt_peer.py"), f"{scratch}/result.npz"
        subprocess.run([python, "-W", "ignore", script, folder, str(count), result], check=True)
        with np.load(result) as fields:
            return dict(fields)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("images", nargs="*", type=int, default=[1000], help="sizes of training set")
parser.add_argument("--folder", default="/usr/share/datasets/fashion-mnist")
parser.add_argument("--nt", help="a Python that has neural-tangents")
options = parser.parse_args()

print("| Images | Way | Seconds | Over `search` | First run, s | Best accuracy | Difference |")
print("|---" * 7 + "|")
for count in options.images:
    data = task.data(options.folder, count)
    ways = {"`search`": searched, "A loop over `fit`": looped}
    results = {name: task.timed(functools.partial(way, *data)) for name, way in ways.items()}
    if options.nt:
        results["NT"] = by_peer(options.nt, options.folder, count)
    ours = results["`search`"]
    for name, result in results.items():
        cells = (
            f"{count:,}",
            name,
            f"{result['warm']:.2f}",
            f"{result['warm'] / ours['warm']:.1f}x",
            f"{result['first']:.1f}",
            f"{result['scores'].max():.1%}",
            f"{abs(result['scores'] - ours['scores']).max():.1%}",
        )
        print(f"| {' | '.join(cells)} |", flush=True)
