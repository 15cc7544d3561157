"""Test accuracy against time, from the results of the benchmark."""

import matplotlib.pyplot as plt
from matplotlib.ticker import FixedLocator, NullLocator, PercentFormatter

TITLES = {"mnist": "MNIST", "fashion": "Fashion-MNIST"}
CURVES = {
    "features": ("Myrtle-5 features, by rank", "rank", "#0b62a4"),
    "mlp": ("Exact MLP kernel, by images", "images", "#777777"),
    "exact": ("Exact Myrtle-5 kernel, by images", "images", "#c8553d"),
}


def seconds(result):
    """Of fitting, and of predicting 10,000 images at the measured rate."""
    return result["fit_seconds"] + result["test_seconds"] * 10_000 / result["tests"]


def draw(results, path):
    """A panel for each data set that has every curve."""
    measured = {(result["data"], result["method"]) for result in results}
    names = [name for name in TITLES if all((name, method) in measured for method in CURVES)]
    if not names:
        return
    figure, panels = plt.subplots(
        1, len(names), figsize=(7 * len(names), 4.5), squeeze=False, layout="constrained"
    )
    for name, panel in zip(names, panels[0], strict=True):
        for method, (label, size, color) in CURVES.items():
            runs = [r for r in results if (r["data"], r["method"]) == (name, method)]
            if method == "features":
                runs = [r for r in runs if r["images"] == max(r["images"] for r in runs)]
            latest = sorted({run[size]: run for run in runs}.items())
            points = [(seconds(run), run["accuracy"]) for _, run in latest]
            panel.plot(*zip(*points, strict=True), "o-", color=color, label=label)
            for (count, _), point in zip(latest, points, strict=True):
                place = {"xytext": (4, -12), "textcoords": "offset points"}
                panel.annotate(f"{count:,}", point, color=color, fontsize=8, **place)
        panel.set(xscale="log", yscale="logit", title=TITLES[name], ylabel="Test accuracy")
        panel.margins(0.08)
        panel.set_xlabel("Seconds to fit, and to predict 10,000 images")
        panel.yaxis.set_major_locator(FixedLocator([0.3, 0.5, 0.8, 0.9, 0.95, 0.98, 0.99]))
        panel.yaxis.set_minor_locator(NullLocator())
        panel.yaxis.set_major_formatter(PercentFormatter(1, 0))
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0, 0].legend(frameon=False)
    figure.savefig(path, dpi=130)
