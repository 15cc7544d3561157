"""The measurements as Markdown tables, JSON and a plot."""

import json
import platform
from pathlib import Path

import jax
from matplotlib.figure import Figure

from ntkbatch._runtime.devices import core_count

BACKENDS = {"native": "Native", "xla": "XLA"}


def machine():
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    return {
        "processor": names[0] if names else platform.machine(),
        "cores": core_count(),
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
    }


def markdown(results):
    parts = ["{processor}, {cores} cores; jax {jax} on {device}.".format(**results["machine"])]
    if rows := results["workloads"]:
        peers = {row["peer"] for row in rows if "peer" in row}
        parts.append(
            f"NT is {peers.pop()}, at the best tile tried. Its first call is its compile time plus "
            "its time per entry for as many entries as ours."
            if peers
            else "Set NTKBATCH_PEER_PYTHON to compare with neural-tangents (NT)."
        )
        header = "Workload", "Backend", "Size", "ms per entry", "NT, ms", "NT's tile", "Speed-up"
        header += "First call, s", "NT's, s", "Difference"
        parts.append(table(header, map(_workload_cells, rows)))
    if rows := results["ratios"]:
        cells = {}
        for row in rows:
            cells.setdefault((row["ratio"], row["workload"]), {})[row["backend"]] = row["value"]
        lines = [
            (ratio, f"`{name}`", *(number(values.get(backend)) for backend in BACKENDS))
            for (ratio, name), values in cells.items()
        ]
        parts.append(table(("Ratio of times", "Workload", *BACKENDS.values()), lines))
    return "\n\n".join(parts) + "\n"


def _workload_cells(row):
    compared = "peer" in row
    return (
        f"`{row['workload']}`",
        BACKENDS[row["backend"]],
        "x".join(map(str, row["size"])),
        number(row["entry_seconds"] * 1e3),
        number(row["peer_entry_seconds"] * 1e3) if compared else "",
        "x".join(map(str, row.get("peer_tile", ()))),
        f"{number(row['speedup'])}x" if compared else "",
        number(row["first_call_seconds"]),
        number(row.get("peer_first_call_seconds")),
        f"{row['difference']:.0e}" if compared else "",
    )


def number(value):
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(header, lines):
    return "\n".join(
        f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *lines)
    )


def plot(rows, path):
    names = list(dict.fromkeys(row["workload"] for row in rows))
    figure = Figure(figsize=(7, 1.2 + 0.45 * len(names)), layout="constrained")
    axes = figure.subplots()
    for offset, (backend, label) in zip((-0.2, 0.2), BACKENDS.items(), strict=True):
        own = [row for row in rows if row["backend"] == backend]
        places = [names.index(row["workload"]) + offset for row in own]
        if not own:
            continue
        bars = axes.barh(places, [row["speedup"] for row in own], 0.38, label=label)
        axes.bar_label(bars, [f"{number(row['speedup'])}x" for row in own], padding=3, fontsize=8)
    axes.set(xscale="log", xlabel="Speed-up over neural-tangents, float32")
    axes.set_xlim(min(1, *(row["speedup"] / 2 for row in rows)), 2 * axes.get_xlim()[1])
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=130)


def write(results, directory):
    """Writes speed.md, speed.json and, if there was a peer, speed.png. Returns the Markdown."""
    results = {"machine": machine(), **results}
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "speed.json").write_text(json.dumps(results, indent=1) + "\n")
    (directory / "speed.md").write_text(text := markdown(results))
    if compared := [row for row in results["workloads"] if "peer" in row]:
        plot(compared, directory / "speed.png")
    return text
