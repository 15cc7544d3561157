"""Executes the notebooks, at reduced sizes unless told otherwise.

A notebook fails on an error, on an `AccuracyWarning`, if a plot is missing, or if its results
contradict its text.
"""

import argparse
import base64
import dataclasses
import pathlib
import sys
import tempfile
import time

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from traitlets.config import Config

FOLDER = pathlib.Path(__file__).parent


@dataclasses.dataclass(frozen=True)
class Check:
    plots: int
    reduced: dict[str, object]
    """Values that replace those of the cell tagged "parameters"."""
    claims: list[str]
    """What the text says, as expressions in the notebook's variables. They hold at both sizes."""


CHECKS = {
    "1_quick_start": Check(
        2,
        {"WIDTH": 128, "NETWORKS": 32},
        ["mean_gap < 0.15", "covered > 0.8"],
    ),
    "2_sweeps": Check(
        3,
        {"IMAGES": 96, "VALUES": 4, "DEPTHS": [1, 3], "LENGTHS": [2, 64], "LIMIT_MIB": 2},
        [
            "found.best_score > found.scores[0, -1].max() + 0.2",
            "jax.local_device_count() > 1",
            "np.allclose(errors, [score(k) for k in by_vmap], rtol=1e-3)",
            "errors[0] > 2 * errors[-1]",
            "np.nanmax(memory['vmap of nb.batch (xla)']) <= LIMIT_MIB",
            "np.isnan(memory['vmap of nb.batch (xla)'][-1])",
            "memory['nb.sweep with reduce (auto)'][-1] < LIMIT_MIB",
            "memory['plain vmap (auto)'][-1] > LIMIT_MIB",
        ],
    ),
    "3_phase_diagram": Check(
        2,
        {"TRAIN": 100, "TEST": 50, "DEPTHS": [10, 100], "W_COUNT": 16, "B_COUNT": 4},
        [
            # In each row, the deepest network is at its best beside the critical line.
            "np.allclose(w_stds[accuracy[-1].argmax(1)], "
            "np.interp(b_stds, b_critical, w_critical), rtol=0, atol=0.25)",
            "np.mean(accuracy[-1] > 0.5) < np.mean(accuracy[0] > 0.5) / 2",
            "correlation[-1, :, 0].min() > 0.9999 and correlation[-1, :, -1].max() < 0.99",
        ],
    ),
    "4_myrtle_on_disk": Check(
        2,
        {"TRAIN": 512, "TEST": 200, "CHUNK": 32},
        [
            "job.exitcode < 0 and np.isnan(partial).any() and np.isfinite(whole).all()",
            "0 < len(before) - 1 <= len(kept) < len(after)",
            "accuracy > 0.95",
        ],
    ),
    "5_empirical_ntk": Check(
        2,
        {"IMAGES": 6, "WIDTHS": [8, 128]},
        ["-0.7 < slope < -0.3"],
    ),
    "6_distillation": Check(
        2,
        {"TRAIN": 400, "TEST": 200, "BATCH": 32, "STEPS": 40},
        ["accuracies[-1] > accuracies[0] + 0.1", "np.mean(losses[-10:]) < np.mean(losses[:10])"],
    ),
}


def prepared(path: pathlib.Path, full: bool) -> nbformat.NotebookNode:
    check, notebook = CHECKS[path.stem], nbformat.read(path, as_version=4)
    if any(cell.get("outputs") for cell in notebook.cells):
        sys.exit(f"{path.name} was saved with outputs. Clear them.")
    if not full:
        (sizes,) = (c for c in notebook.cells if "parameters" in c.metadata.get("tags", ()))
        for name, value in check.reduced.items():
            sizes.source += f"\ndel {name}\n{name} = {value!r}"  # `del` fails on a stale name.
    claims = "\n".join(f"assert {claim}" for claim in check.claims)
    notebook.cells.append(nbformat.v4.new_code_cell(claims))
    return notebook


def run(path: pathlib.Path, full: bool, save: pathlib.Path | None) -> None:
    notebook = prepared(path, full)
    with tempfile.TemporaryDirectory() as folder:
        sockets = Config(KernelManager={"transport": "ipc", "ip": f"{folder}/kernel"})
        try:
            NotebookClient(notebook, timeout=600, config=sockets).execute(cwd=folder)
        except CellExecutionError as error:
            sys.exit(f"{path.name} failed. {error}")
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    plots = [out.data["image/png"] for out in outputs if "image/png" in out.get("data", ())]
    if save:
        save.mkdir(parents=True, exist_ok=True)
        nbformat.write(notebook, save / path.name)
        for number, plot in enumerate(plots, 1):
            (save / f"{path.stem}-{number}.png").write_bytes(base64.b64decode(plot))
    # Read from the output, since a warning that a compiled program issues cannot be raised.
    printed = "".join(output.get("text", "") for output in outputs)
    if "AccuracyWarning" in printed:
        sys.exit(f"{path.name} gave an AccuracyWarning:\n{printed}")
    if len(plots) != CHECKS[path.stem].plots:
        sys.exit(f"{path.name} drew {len(plots)} of its {CHECKS[path.stem].plots} plots.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=pathlib.Path, help="all, by default")
    parser.add_argument("--full", action="store_true", help="keep the notebooks' own sizes")
    parser.add_argument("--save", type=pathlib.Path, help="a folder for the results and plots")
    options = parser.parse_args()
    for path in options.notebooks or sorted(FOLDER.glob("*.ipynb")):
        started = time.perf_counter()
        run(path, options.full, options.save)
        print(f"{path.name}: {time.perf_counter() - started:.0f} s", flush=True)


if __name__ == "__main__":
    main()
