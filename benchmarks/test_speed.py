"""Each workload on each backend, against neural-tangents at its best tile."""

import functools
import os
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest
import timing
from workloads import W_STDS, WORKLOADS

# The peer's own float32 is off by up to about 4e-4 on pooled networks.
AGREEMENT = 2e-3


@pytest.fixture(scope="module")
def peer(tmp_path_factory):
    """From a workload's name to what `peer.py` measured, or None without a peer."""
    python = os.environ.get("NTKBATCH_PEER_PYTHON")

    @functools.cache
    def measure(name):
        if not python:
            return None
        result = tmp_path_factory.mktemp("peer") / "result.npz"
        script = Path(__file__).with_name("peer.py")
        subprocess.run([python, "-W", "ignore", script, name, result], check=True)
        with np.load(result) as fields:
            return dict(fields)

    return measure


@pytest.mark.parametrize("backend", ["native", "xla"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_workload(benchmark, peer, record, name, backend):
    workload = WORKLOADS[name]
    n1, n2 = workload.size
    x1, x2 = jax.device_put(workload.inputs(n1, n2))
    entries = n1 * n2 * (len(W_STDS) if workload.task == "sweep" else 1)

    # An earlier benchmark may have compiled this network, and the first call is to include that.
    timing.forget_programs()
    call = timing.function(workload, backend)
    first = timing.seconds(call, x1, x2)
    values = benchmark.pedantic(timing.finished, (call, x1, x2), rounds=5 if first < 2 else 3)
    row = {
        "workload": name,
        "backend": backend,
        "size": [n1, n2],
        "entry_seconds": benchmark.stats["median"] / entries,
        "first_call_seconds": first,
    }
    if workload.task == "gradient":
        memory = call.lower(x1, x2).compile().memory_analysis()
        row["peak_bytes"] = memory.temp_size_in_bytes + memory.output_size_in_bytes
        assert row["peak_bytes"] <= timing.GRADIENT_LIMIT

    if theirs := peer(name):
        ours = on_tile(workload, call, values, theirs["tile"])
        entry_seconds = float(theirs["entry_seconds"])
        row |= {
            "peer": str(theirs["versions"]),
            "peer_tile": theirs["tile"].tolist(),
            "peer_tiles_tried": dict(zip(map(str, workload.tiles), theirs["tried"], strict=True)),
            "peer_entry_seconds": entry_seconds,
            "peer_first_call_seconds": float(theirs["compile_seconds"]) + entry_seconds * entries,
            "speedup": entry_seconds / row["entry_seconds"],
            "difference": difference(ours, theirs["values"]),
        }
        assert row["difference"] < AGREEMENT
    record("workloads", row)


def on_tile(workload, call, values, tile):
    """Our values for the examples of the peer's tile, in parts laid out as the peer's are."""
    if workload.task == "kernel":
        return [values[: tile[0], : tile[1]]]
    values = call(*workload.inputs(*tile[:2]))
    return [values[: tile[2]]] if workload.task == "sweep" else jax.tree.leaves(values)


def difference(parts, theirs):
    """The largest difference, relative to the largest entry of its part."""
    theirs = np.split(theirs, np.cumsum([part.size for part in parts])[:-1])
    return float(
        np.max(
            [abs(np.ravel(a) - b).max() / abs(b).max() for a, b in zip(parts, theirs, strict=True)]
        )
    )
