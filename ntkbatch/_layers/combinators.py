"""Layers made of other layers."""

import functools
import textwrap
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any, TypeGuard, TypeVar

import jax
from jax import Array

from ntkbatch._core.types import PyTree
from ntkbatch._layers.custom import Custom, is_triple
from ntkbatch._network import masks
from ntkbatch._network.kernel_fn import KernelFn
from ntkbatch._network.layer import Layer, Shapes, method_of
from ntkbatch._network.masks import Inputs
from ntkbatch._network.requirements import Requirements
from ntkbatch._network.rule import KernelRule
from ntkbatch._network.state import Keywords, ScaledStates, States

T = TypeVar("T")


class Combinator(Layer):
    _children = ("layers",)
    layers: tuple[Layer, ...]

    def __init__(self, *layers: object) -> None:
        name = type(self).__name__
        if not layers:
            raise ValueError(f"{name} needs at least one layer. Use Identity() for none.")
        self._set(layers=tuple(as_layer(x, f"{name}[{i}]") for i, x in enumerate(layers)))

    def _placed(self, place: str) -> list[tuple[Layer, str]]:
        prefix = f"{place}.{type(self).__name__}" if place else type(self).__name__
        return [(layer, f"{prefix}[{i}]") for i, layer in enumerate(self.layers)]

    def _parts(self) -> tuple[Layer, ...]:
        return self.layers

    def _keys(self, rng: Array | None) -> Any:
        count = len(self.layers)
        return [None] * count if rng is None else jax.random.split(rng, count)

    def _check_params(self, params: object, place: str) -> None:
        if not isinstance(params, list | tuple) or len(params) != len(self.layers):
            raise ValueError(
                f"{self._at(place)} has {len(self.layers)} layers, and needs a list of params "
                "with an entry for each. Pass the params that this network's init_fn returned."
            )

    def __repr__(self) -> str:
        body = "".join(f"{layer!r},\n" for layer in self.layers)
        return f"{type(self).__name__}(\n{textwrap.indent(body, '    ')})"


class serial(Combinator):
    """The layers one after another. Its params are a list with an entry for each.

    Returns:
        A network, which is itself a layer and unpacks to `(init_fn, apply_fn, kernel_fn)`.

    Example:
        >>> init_fn, apply_fn, kernel_fn = stax.serial(stax.Dense(64), stax.Relu(), stax.Dense(2))
        >>> kernel_fn(np.ones((5, 3)), np.ones((4, 3)), "ntk").shape
        (5, 4)
    """

    def _init(self, rng: Array, shape: Shapes, place: str) -> tuple[Shapes, PyTree]:
        params = []
        keys = chained_keys(rng, len(self.layers))
        for (layer, at), key in zip(self._placed(place), keys, strict=True):
            shape, entry = layer._init(key, shape, at)
            params.append(entry)
        return shape, params

    def _apply(self, params: PyTree, inputs: Inputs, options: Keywords, place: str) -> Inputs:
        self._check_params(params, place)
        steps = zip(self._placed(place), params, self._keys(options.get("rng")), strict=True)
        for (layer, at), entry, key in steps:
            inputs = layer._apply(entry, inputs, options | {"rng": key}, at)
        return inputs

    def _kernel(self, states: States, place: str) -> States:
        for layer, at in self._chain(place):
            states = layer._kernel(states, at)
        return states

    def _kernel_in_units(self, items: ScaledStates, place: str) -> ScaledStates:
        for layer, at in self._chain(place):
            items = layer._kernel_in_units(items, at)
        return items

    def _requirements(self) -> Requirements:
        return functools.reduce(Requirements.then, (layer._requirements() for layer in self.layers))

    def _nesting(self, later: int | None) -> int | None:
        for layer in reversed(self.layers):
            later = layer._nesting(later)
        return later

    def _chain(self, place: str) -> Iterator[tuple[KernelRule, str]]:
        for layer, at in self._placed(place):
            yield from layer._chain(at)


class parallel(Combinator):
    """Each layer on its own input, from a list or tuple of inputs to one of outputs.

    Returns:
        A layer whose params are a tuple with an entry for each branch.

    Example:
        >>> branches = stax.parallel(stax.serial(stax.Relu(), stax.Dense(3)), stax.Identity())
        >>> residual = stax.serial(stax.FanOut(2), branches, stax.FanInSum())
        >>> residual.init_fn(jax.random.key(0), (-1, 3))[0]
        (-1, 3)
    """

    def _init(self, rng: Array, shape: Shapes, place: str) -> tuple[Shapes, PyTree]:
        steps = zip(self._branches(shape, place), self._keys(rng), strict=True)
        results = [layer._init(key, one, at) for (layer, at, one), key in steps]
        shapes, params = zip(*results, strict=True)
        return shapes, params

    def _apply(self, params: PyTree, inputs: Inputs, options: Keywords, place: str) -> Inputs:
        self._check_params(params, place)
        if masks.is_masked(inputs):
            inputs = masks.join(*inputs.astuple())
        keys = self._keys(options.get("rng"))
        steps = zip(self._branches(inputs, place), params, keys, strict=True)
        outputs = [
            layer._apply(p, x, options | {"rng": key}, at) for (layer, at, x), p, key in steps
        ]
        return _like(inputs, outputs)

    def _kernel(self, states: States, place: str) -> States:
        return _like(
            states, [layer._kernel(k, at) for layer, at, k in self._branches(states, place)]
        )

    def _kernel_in_units(self, items: ScaledStates, place: str) -> ScaledStates:
        branches = self._branches(items, place)
        return _like(items, [layer._kernel_in_units(x, at) for layer, at, x in branches])

    def _requirements(self) -> Requirements:
        return functools.reduce(
            Requirements.beside, (layer._requirements() for layer in self.layers)
        )

    def _nesting(self, later: int | None) -> int | None:
        return 1 + max(layer._nesting(later and later - 1) or 0 for layer in self.layers)

    def _branches(self, inputs: T, place: str) -> list[tuple[Layer, str, T]]:
        if not is_several(inputs) or len(inputs) != len(self.layers):
            raise ValueError(
                f"{self._at(place)} needs a list of {len(self.layers)} inputs, one for each of "
                f"its layers, but got {len(inputs) if is_several(inputs) else 'a single input'}. "
                f"Put FanOut({len(self.layers)}) before it, or pass that many inputs."
            )
        return [(*placed, x) for placed, x in zip(self._placed(place), inputs, strict=True)]


def is_several(inputs: object) -> TypeGuard[Sequence[Any]]:
    """Whether `inputs` is a list of arrays, kernels or shapes, rather than one of them."""
    return isinstance(inputs, list | tuple) and not all(
        isinstance(x, Integral | None) for x in inputs
    )


@functools.partial(jax.jit, static_argnums=1)
def chained_keys(rng: Array, count: int) -> Array:
    """The keys that `rng, key = split(rng)` gives, `count` times over.

    Unrolled under `jit`, a chain of eight splits takes XLA minutes to compile.
    """
    return jax.lax.scan(lambda key, _: tuple(jax.random.split(key)), rng, length=count)[1]


def _like(inputs: object, outputs: list[T]) -> Sequence[T]:
    return outputs if isinstance(inputs, list) else tuple(outputs)


def as_layer(value: object, place: str) -> Layer:
    if isinstance(value, Layer):
        return value
    if isinstance(value, type) and issubclass(value, Layer):
        raise TypeError(f"{place} is the class {value.__name__}. Call it: {value.__name__}(...).")
    if isinstance(value, list | tuple) and len(value) == 3 and is_triple(value):
        layer = value[2].layer if isinstance(value[2], KernelFn) else None
        methods = tuple(map(method_of, value[:2]))
        if isinstance(layer, Layer) and methods == (layer._init_fn, layer._apply_fn):
            return layer  # One of ours, unpacked and packed again.
        return Custom(*value)
    hint = " Unpack a list of layers with `*`." if isinstance(value, list | tuple) else ""
    raise TypeError(f"{place} must be a layer, but is a {type(value).__name__}.{hint}")
