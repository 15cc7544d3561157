"""Myrtle-5 on all of MNIST and Fashion-MNIST by features, within 2 GiB, beside the exact kernels.

Every run is appended to a JSON file, from which the plot is drawn. With no part named, it runs the
table, and exits with 1 if a target is missed.

    table     MNIST at two sizes and two ranks, and Fashion-MNIST
    curves    the further points of the plot
    errors    the error and the speed of maps for Myrtle-5 and a residual network
    ablation  which setting limits the accuracy, on training images alone; it takes only --data
    features, exact, mlp    that method, at each of --rank and --images
    plot      only draws
"""

import argparse
import itertools
import json
import os
import pathlib
import subprocess
import sys

sys.path.insert(1, str(pathlib.Path(__file__).parents[1]))
sys.path.insert(1, str(pathlib.Path(__file__).parents[1] / "engine"))
from harness import header, row
from images import FASHION, PIXELS
from plot import draw

HERE = pathlib.Path(__file__).parent
ALL, RANK, HIGH_RANK = 60_000, 2048, 8192
MYRTLE_PIXELS = {"mnist": "scaled", "fashion": "whitened"}
"""Whitening raised the leave-one-out accuracy on Fashion-MNIST in `ablation`."""


def measured(module, function, *args, **keywords):
    """In a new process, so that compiling counts and no memory is left over."""
    code = (
        f"import json, sys; sys.path[:0] = {sys.path[:3]!r}; import {module}; "
        f"print(json.dumps({module}.{function}(*{args!r}, **{keywords!r})))"
    )
    output = subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE).stdout
    return json.loads(output.splitlines()[-1])


def stored(options):
    return json.loads(options.results.read_text()) if options.results.exists() else []


def kept(options, result):
    results = [*stored(options), result | {"cores": len(os.sched_getaffinity(0))}]
    options.results.write_text("[\n" + ",\n".join(map(json.dumps, results)) + "\n]\n")
    return result


def folder_of(options, data):
    if (folder := getattr(options, data)) is None or not os.path.isdir(folder):
        sys.exit(f"Give the folder of the four idx files with --{data}, or leave it out of --data.")
    return folder


def usual_pixels(method, data):
    return "standardized" if method == "mlp" else MYRTLE_PIXELS[data]


def is_usual(result):
    """Whether it is a run with the settings that the plot shows."""
    method = result["method"]
    usual = usual_pixels(method, result["data"]), "ntk" if method == "mlp" else "nngp"
    return (result.get("pixels"), result["get"]) == usual


def run(options, method, data, images, rank=None, on_disk=False):
    # An exact Myrtle-5 prediction costs a row of the kernel, so fewer images are tested.
    tests = options.tests or (500 if method == "exact" else 10_000)
    result = {"data": data, "method": method, "images": images, "tests": tests, "rank": rank}
    pixels = options.pixels or usual_pixels(method, data)
    result |= (given := {"pixels": pixels, "on_disk": on_disk})
    folder = folder_of(options, data)
    result |= measured(
        "runs", "accuracy", method, folder, images, tests, rank, options.get, **given
    )
    row(
        *(data, method, f"{images:,}", f"{rank:,}" if rank else ""),
        *(f"{result[name]:.0f} s" for name in ("fit_seconds", "test_seconds")),
        f"{result['growth_mib']:,.0f} MiB",
        f"{result['error']:.2%}" if rank else "",
        f"{result['accuracy']:.2%}",
    )
    return kept(options, result)


def heading():
    header(*["Data", "Method", "Images", "Rank", "Fit", "Predict", "Memory", "Error", "Accuracy"])


def table(options):
    heading()
    (images,), (rank, high) = options.images or [ALL], options.rank or [RANK, HIGH_RANK]
    targets, runs = {}, []
    if "mnist" in options.data:
        # `fit` copies images that are in memory, so those that show its own growth are on disk.
        sizes = (images // 10, rank, True), (images, rank, True), (images, high)
        tenth, whole, best = runs = [run(options, "features", "mnist", *size) for size in sizes]
        seconds = whole["fit_seconds"] + whole["test_seconds"]
        targets = {
            "MNIST: 98.8% in 10 minutes": whole["accuracy"] >= 0.988 and seconds <= 600,
            "Ten times the images: at most 11 times the time, and a tenth more memory": (
                whole["fit_seconds"] <= 11 * tenth["fit_seconds"]
                and whole["growth_mib"] <= 1.1 * tenth["growth_mib"]
            ),
            "MNIST: 99.2%": max(whole["accuracy"], best["accuracy"]) >= 0.992,
        }
    if "fashion" in options.data:
        runs.append(run(options, "features", "fashion", images, high))
        targets["Fashion-MNIST: above 90.6%"] = runs[-1]["accuracy"] > 0.906
    targets["Within 2 GiB"] = all(result["growth_mib"] <= 2048 for result in runs)
    print("", *(f"{'Met' if met else 'MISSED'}: {text}" for text, met in targets.items()), sep="\n")
    return all(targets.values())


def curves(options):
    heading()
    for data in options.data:
        for rank in options.rank or (128, 512):
            run(options, "features", data, max(options.images or [ALL]), rank)
        for images in options.images or (2000, 10_000, ALL):
            run(options, "mlp", data, images)
        for images in (10, 30, 100):
            run(options, "exact", data, images)
    return True


def errors(options):
    header("Data", "Network", "Kernel", "Rank", "Error", "Building", "An image")
    cases = options.data, options.network, options.rank or (128, 512, RANK)
    worst, images = 0, max(options.images or [ALL])
    for data, network, rank in itertools.product(*cases):
        folder = folder_of(options, data)
        result = measured("runs", "error", network, folder, images, rank, options.get)
        kept(options, {"data": data, "method": "map", "network": network, "rank": rank} | result)
        times = f"{result['build_seconds']:.0f} s", f"{1000 * result['image_seconds']:.1f} ms"
        row(data, network, options.get, f"{rank:,}", f"{result['error']:.2%}", *times)
        worst = max(worst, result["error"] * (rank >= RANK))
    return worst <= 0.015


def ablation(options):
    changes = {
        "None": {},
        "4 times the rank, at the same inner work": {"last": 4},
        "4 times the inner layers' work": {"inner": 4},
        "float64": {"x64": True},
        "The NTK": {"get": "ntk"},
        "Whitened images": {"pixels": "whitened"},
    }
    header("Data", "Change", "Squared error", "Accuracy", "Ridge", "Errors by ridge")
    for data, (label, change) in itertools.product(options.data, changes.items()):
        scores = measured("ablation", "left_out", folder_of(options, data), **change)
        error, accuracy = scores[ridge := min(scores, key=scores.get)]
        others = ", ".join(f"{name}: {score[0]:.4f}" for name, score in scores.items())
        row(data, label, f"{error:.5f}", f"{accuracy:.2%}", ridge, others)
    return True


def one_method(options):
    heading()
    ranks = (options.rank or [RANK]) if options.part == "features" else [None]
    sizes = options.images or [100 if options.part == "exact" else ALL]
    for case in itertools.product(options.data, sizes, ranks):
        run(options, options.part, *case, options.on_disk)
    return True


def main():
    parts = {"table": table, "curves": curves, "errors": errors, "ablation": ablation}
    parts |= dict.fromkeys(("features", "exact", "mlp"), one_method) | {"plot": lambda _: True}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("part", nargs="?", default="table", choices=parts)
    add("--mnist", help="the folder of MNIST's four idx files")
    add("--fashion", default=FASHION, help="that of Fashion-MNIST")
    add("--data", nargs="+", default=["mnist", "fashion"], choices=["mnist", "fashion"])
    add("--rank", nargs="+", type=int, help="for the table, two: the usual and the highest")
    add("--images", nargs="+", type=int, help="how many to train on")
    add("--tests", type=int, help="how many to test on")
    add("--pixels", choices=PIXELS, help="how images are prepared where accuracy is tested")
    add("--on-disk", action="store_true", help="for one method: train from a Zarr array")
    add("--get", default="nngp", choices=["nngp", "ntk"], help="which kernel of the network")
    add("--network", nargs="+", default=["myrtle5", "resnet"], help="for `errors`")
    add("--results", type=pathlib.Path, default=HERE / "results.json")
    add("--plot", type=pathlib.Path, default=HERE.parents[1] / "docs/features.png")
    options = parser.parse_args()
    for data in options.data if options.part != "plot" else ():
        folder_of(options, data)  # Now, and not after an hour on the other data set.
    met = parts[options.part](options)
    draw(list(filter(is_usual, stored(options))), options.plot)
    return met


if __name__ == "__main__":
    sys.exit(not main())
