"""Times the two methods that `torch.func` allows. Runs in PyTorch's own environment.

python torch_peer.py WORKLOAD RESULT.npz
"""

import functools
import sys

import networks
import torch
from torch import func

# The whole kernel, unless it would take minutes or tens of gigabytes.
TILES = {
    "mlp": {"JACOBIAN_CONTRACTION": (16, 16), "NTK_VECTOR_PRODUCTS": (128, 16)},
    "resnet": {"JACOBIAN_CONTRACTION": (32, 32), "NTK_VECTOR_PRODUCTS": (32, 2)},
}


class TorchOps:
    relu = staticmethod(torch.relu)

    def conv(self, x, kernel, stride):
        return torch.nn.functional.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2)

    def affine(self, x, scale, shift):
        return x * scale[:, None, None] + shift[:, None, None]

    def pool(self, x):
        return x.mean((2, 3))


def tensors(tree, order):
    """With the axes of images and filters in PyTorch's `order`."""
    if isinstance(tree, list):
        return [tensors(part, order) for part in tree]
    return torch.from_numpy(tree.transpose(order) if tree.ndim == 4 else tree).contiguous()


def leaves(tree):
    return [x for part in tree for x in leaves(part)] if isinstance(tree, list) else [tree]


def by_jacobians(f, params, x1, x2):
    rows = func.vmap(func.jacrev(lambda params, x: f(params, x[None])[0]), (None, 0))
    pairs = zip(leaves(rows(params, x1)), leaves(rows(params, x2)), strict=True)
    return sum(torch.einsum("apk,bqk->abpq", a.flatten(2), b.flatten(2)) for a, b in pairs)


def by_products(f, params, x1, x2):
    outputs, pull = func.vjp(lambda params: f(params, x2), params)
    units = torch.eye(outputs.numel()).reshape(-1, *outputs.shape)
    columns = func.vmap(lambda unit: func.jvp(lambda p: f(p, x1), (params,), pull(unit))[1])(units)
    return columns.reshape(*outputs.shape, len(x1), -1).permute(2, 0, 3, 1)


def measure(work, method, tile):
    f = functools.partial(work.network, TorchOps())
    compute = by_jacobians if method == "JACOBIAN_CONTRACTION" else by_products
    params = tensors(work.params, (3, 2, 0, 1))
    x1, x2 = tensors([work.x1[: tile[0]], work.x2[: tile[1]]], (0, 3, 1, 2))
    return networks.timed(lambda: compute(f, params, x1, x2))


if __name__ == "__main__":
    name, path = sys.argv[1:]
    work = networks.workload(name)
    trials = {method: measure(work, method, tile) for method, tile in TILES[name].items()}
    networks.save(path, trials, f"torch {torch.__version__}")
