"""The networks and inputs of the speed table, written for either library's `stax`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

CIFAR = (32, 32, 3)
W_STDS = np.linspace(0.5, 2.5, 64, dtype="float32")


class Workload(NamedTuple):
    network: Callable
    """From `stax` and `W_std` to the network."""
    example: tuple[int, ...]
    size: tuple[int, int]
    """The numbers of examples in the two sets."""
    tiles: tuple[tuple[int, ...], ...]
    """The tiles to try for neural-tangents. In a sweep, the third side counts values of W_std."""
    task: str = "kernel"

    def inputs(self, n1, n2):
        """Standard normal examples. A smaller set is the start of a larger one."""
        return tuple(
            np.random.RandomState(seed).normal(size=(n, *self.example)).astype("float32")
            for seed, n in enumerate((n1, n2))
        )


def _conv(stax, W_std, stride=1):
    return stax.Conv(16, (3, 3), (stride, stride), "SAME", W_std, 0.05)


def mlp(activation, depth=8):
    def network(stax, W_std=1.4):
        hidden = [stax.Dense(512, W_std, 0.05), getattr(stax, activation)()] * depth
        return stax.serial(*hidden, stax.Dense(1, W_std, 0.05))

    return network


def cnn(activation, readout, depth=21, dense=False):
    def network(stax, W_std=1.4):
        hidden = [_conv(stax, W_std), getattr(stax, activation)()] * depth
        tail = [stax.Dense(1, W_std, 0.05)] if dense else []
        return stax.serial(*hidden, getattr(stax, readout)(), *tail)

    return network


def myrtle(*stages):
    """Shankar et al. (2020), "Neural kernels without tangents"."""

    def network(stax, W_std=1.4):
        pool, layers = stax.AvgPool((2, 2), (2, 2)), []
        for depth in stages:
            layers += [*[_conv(stax, W_std), stax.Relu()] * depth, pool]
        return stax.serial(*layers, pool, pool, stax.Flatten(), stax.Dense(1, W_std, 0.05))

    return network


def resnet(readout):
    """Three groups of two blocks. The second and third start with a stride of 2."""

    def network(stax, W_std=1.4):
        def block(stride):
            main = stax.Relu(), _conv(stax, W_std, stride), stax.Relu(), _conv(stax, W_std)
            shortcut = stax.Identity() if stride == 1 else _conv(stax, W_std, stride)
            branches = stax.parallel(stax.serial(*main), shortcut)
            return stax.serial(stax.FanOut(2), branches, stax.FanInSum())

        blocks = map(block, (1, 1, 2, 1, 2, 1))
        tail = stax.Relu(), getattr(stax, readout)(), stax.Dense(1, W_std, 0.05)
        return stax.serial(_conv(stax, W_std), *blocks, *tail)

    return network


_DENSE_TILES = ((256, 256), (512, 512), (1024, 1024), (4096, 4096))
_FLAT_TILES = ((8, 8), (16, 16), (40, 40))
_POOLED_TILES = ((2, 2), (4, 4))
_SMALL_CNN = cnn("Relu", "GlobalAvgPool", 3, dense=True)

WORKLOADS = {
    "dense": Workload(mlp("Relu"), (784,), (4096, 4096), _DENSE_TILES),
    "flat": Workload(cnn("Relu", "Flatten"), CIFAR, (256, 256), _FLAT_TILES),
    "pooled": Workload(cnn("Relu", "GlobalAvgPool"), CIFAR, (16, 16), ((1, 1), (3, 3))),
    "myrtle5": Workload(myrtle(2, 1, 1), CIFAR, (32, 32), _POOLED_TILES),
    "myrtle10": Workload(myrtle(3, 3, 3), CIFAR, (32, 32), _POOLED_TILES),
    "resnet_flat": Workload(resnet("Flatten"), CIFAR, (256, 256), _FLAT_TILES),
    "resnet_pooled": Workload(resnet("GlobalAvgPool"), CIFAR, (16, 16), ((1, 1), (3, 3))),
    "dense_erf": Workload(mlp("Erf"), (784,), (4096, 4096), _DENSE_TILES),
    "flat_erf": Workload(cnn("Erf", "Flatten"), CIFAR, (256, 256), _FLAT_TILES),
    "sweep": Workload(
        _SMALL_CNN, (8, 8, 1), (64, 64), ((8, 8, 1), (8, 32, 1), (32, 32, 1), (8, 8, 8)), "sweep"
    ),
    "gradient": Workload(
        _SMALL_CNN, (16, 16, 3), (10, 100), ((2, 4), (5, 10), (10, 10)), "gradient"
    ),
}

# For comparisons of a backend with itself, which need many examples of each kind of network.
FAMILIES = {
    "dense": WORKLOADS["dense"],
    "flat": WORKLOADS["flat"]._replace(size=(128, 128)),
    "small_pooled": Workload(_SMALL_CNN, (8, 8, 1), (192, 192), ()),
}
