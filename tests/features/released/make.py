"""Stores a map of each kind in the current format, in a new folder that is never changed:

python tests/features/released/make.py tests/features/released/<format>
"""

import pathlib
import pickle
import sys

import numpy as np

import ntkbatch as nb
from ntkbatch import stax

conv = stax.Conv(4, (2,), padding="SAME", W_std=1.4, b_std=0.1)
block = stax.FanOut(2), stax.parallel(stax.serial(stax.Erf(), conv), stax.Identity())
NETWORKS = {
    "patches": stax.serial(
        *(conv, *block, stax.FanInSum(), stax.LayerNorm(), stax.Relu()),
        *(stax.AvgPool((2,), (2,)), conv, stax.Flatten(), stax.Dense(4), stax.LayerNorm()),
    ),
    "examples": stax.serial(stax.Flatten(), stax.Dense(4), stax.Relu(), stax.Dense(1)),
}

folder = pathlib.Path(sys.argv[1])
folder.mkdir()
x = np.random.default_rng(0).normal(size=(8, 4, 1)).astype(np.float32)
stored = {"x": x[:3] + np.float32(0.25)}
for name, network in NETWORKS.items():
    phi = nb.feature_map(network.kernel_fn, x, "ntk", rank=4)
    phi.save(folder / f"{name}.npz")
    stored[name] = np.asarray(phi(stored["x"]))
(folder / "examples.pickle").write_bytes(pickle.dumps(phi))
np.savez(folder / "stored.npz", **stored)
