"""Stores everything in `support/released.py` with the installed release, in a new folder:

    PYTHONPATH=tests python tests/released/make.py tests/released/<version>

A folder is never made again, and never changed.
"""

import pathlib
import pickle
import sys

import jax
import numpy as np
import zarr
from support import released

folder = pathlib.Path(sys.argv[1])
folder.mkdir()
expected = {}


def expect(name, results):
    for index, leaf in enumerate(jax.tree.leaves(results)):
        expected[f"{name}/{index}"] = np.asarray(leaf)


for name, case in released.PICKLES.items():
    made = case.make()
    (folder / f"{name}.pickle").write_bytes(pickle.dumps(made))
    expect(f"{name}.pickle", case.use(made))

for name, case in released.POSTERIORS.items():
    made = case.make()
    made.save(folder / f"{name}.npz")
    expect(f"{name}.npz", case.use(made))

for name, write in released.STORES.items():
    path = folder / f"{name}.zarr"
    expect(path.name, write(path))
    if name.startswith("unfinished"):  # As a killed writer leaves it.
        for chunk in path.glob("c/**/1/1"):
            if chunk.is_file():
                chunk.unlink()
        attributes = zarr.open(path, mode="r+").attrs
        attributes["ntkbatch"] = attributes["ntkbatch"] | {"complete": False}

released.export(folder / "export.jax")
program = jax.export.deserialize(bytearray((folder / "export.jax").read_bytes()))
expect("export.jax", program.call(released.Z, released.X))
np.savez_compressed(folder / "expected.npz", **expected)
