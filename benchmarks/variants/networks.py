"""Three Relu networks with one thing changed at a time, written for either library's `stax`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

EXAMPLES = {"dense": (784,), "flat": (16, 16, 3), "pooled": (16, 16, 3)}
B_STD, HIDDEN, DEG = 0.05, 100.0, 20


class Variant(NamedTuple):
    layers: Callable = lambda stax: [stax.Relu()]
    """What follows each hidden Dense or Conv."""
    W_std: float = 1.4
    masked: bool = False
    moving: tuple[int, ...] = ()
    """The arguments of `function` in which the gradient is taken."""

    def network(self, stax, kind, W_std, b_std):
        last = stax.Dense(1, W_std, b_std)
        if kind == "dense":
            return stax.serial(*[stax.Dense(512, W_std, b_std), *self.layers(stax)] * 8, last)
        block = [stax.Conv(16, (3, 3), (1, 1), "SAME", W_std, b_std), *self.layers(stax)]
        readout = stax.Flatten() if kind == "flat" else stax.GlobalAvgPool()
        return stax.serial(*block * 4, readout, last)

    def function(self, stax, kind, wrap=lambda network: network[2]):
        """Of (x1, x2, W_std, b_std). `wrap` gives a network's kernel function."""
        keywords = {"mask_constant": HIDDEN} if self.masked else {}

        def ntk(x1, x2, *stds):
            return wrap(self.network(stax, kind, *stds))(x1, x2, "ntk", **keywords)

        if self.moving:
            return jax.value_and_grad(lambda *args: ntk(*args).sum(), self.moving)
        return ntk

    def arguments(self, kind, n1, n2):
        """A smaller set is the start of a larger one. A mask hides a sixth of the positions."""
        sets = [
            np.random.RandomState(seed).normal(size=(n, *EXAMPLES[kind])).astype("float32")
            for seed, n in enumerate((n1, n2))
        ]
        if self.masked:
            sets = [np.where((x if kind == "dense" else x[..., :1]) > 1, HIDDEN, x) for x in sets]
        return jax.device_put((*sets, np.float32(self.W_std), np.float32(B_STD)))


def _with(name, *args, W_std=1.4):
    return Variant(lambda stax: [getattr(stax, name)(*args)], W_std)


def _or_numerical(name, function):
    """neural-tangents has no such layer, so its users take the quadrature."""

    def layers(stax):
        has_it = hasattr(stax, name)
        return [getattr(stax, name)() if has_it else stax.ElementwiseNumerical(function, DEG)]

    return Variant(layers)


VARIANTS = {
    "Relu": Variant(),
    "LeakyRelu": _with("LeakyRelu", 0.1),
    **{name: _with(name) for name in ("Erf", "Gelu", "Sin", "Rbf", "Gaussian", "Gabor", "Sign")},
    "Exp": _with("Exp", 0.5, 0.3),
    "ExpNormalized": _with("ExpNormalized"),
    # With larger weights the variance of a power overflows.
    **{name: _with(name, 2, W_std=0.5) for name in ("Monomial", "RectifiedMonomial", "Hermite")},
    "Polynomial": _with("Polynomial", [0.1, 1.0, 0.3], W_std=0.5),
    "Tanh": _or_numerical("Tanh", jax.nn.tanh),
    "Softplus": _or_numerical("Softplus", jax.nn.softplus),
    "Silu": _or_numerical("Silu", jax.nn.silu),
    "Elu": _or_numerical("Elu", jax.nn.elu),
    "ElementwiseNumerical": _with("ElementwiseNumerical", jax.nn.silu, DEG),
    "LayerNorm": Variant(lambda stax: [stax.LayerNorm(), stax.Relu()]),
    "Dropout": Variant(lambda stax: [stax.Relu(), stax.Dropout(0.9)]),
    "mask_constant": Variant(masked=True),
    "Value and gradient in the inputs": Variant(moving=(0, 1)),
    "Value and gradient in W_std and b_std": Variant(moving=(2, 3)),
}
