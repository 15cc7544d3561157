"""Times the three methods of neural-tangents. Runs in that library's own environment.

python nt_peer.py WORKLOAD RESULT.npz
"""

import functools
import importlib
import sys
import types

import jax
import networks

# This subpackage needs TensorFlow, and the kernels do not.
sys.modules["neural_tangents.experimental"] = types.ModuleType("experimental")
nt = importlib.import_module("neural_tangents")

# The whole kernel, unless it would take minutes or tens of gigabytes.
TILES = {
    "mlp": {
        "JACOBIAN_CONTRACTION": (16, 16),
        "NTK_VECTOR_PRODUCTS": (128, 16),
        "STRUCTURED_DERIVATIVES": (128, 128),
    },
    "resnet": {
        "JACOBIAN_CONTRACTION": (32, 32),
        "NTK_VECTOR_PRODUCTS": (32, 2),
        "STRUCTURED_DERIVATIVES": (32, 32),
    },
}


def measure(work, method, tile):
    f = functools.partial(work.network, networks.JaxOps())
    ntk_fn = nt.empirical_ntk_fn(f, (), vmap_axes=0, implementation=nt.NtkImplementation[method])
    arguments = jax.device_put((work.x1[: tile[0]], work.x2[: tile[1]], work.params))
    compiled = jax.jit(ntk_fn).lower(*arguments).compile()
    return networks.timed(lambda: compiled(*arguments))


if __name__ == "__main__":
    name, path = sys.argv[1:]
    work = networks.workload(name)
    trials = {}
    for method, tile in TILES[name].items():
        try:
            trials[method] = measure(work, method, tile)
        except AttributeError as error:  # It uses internals that later versions of JAX moved.
            print(f"  neural-tangents cannot run {method} on jax {jax.__version__}: {error}")
    networks.save(path, trials, f"neural-tangents {nt.__version__}, jax {jax.__version__}")
