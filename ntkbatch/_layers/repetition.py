"""One layer many times over, in a program whose size doesn't depend on how many."""

import textwrap
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ntkbatch._core import arguments, compat
from ntkbatch._core.kernel import MATRICES
from ntkbatch._layers.combinators import as_layer, chained_keys
from ntkbatch._network import inputs, masks
from ntkbatch._network.layer import Layer, Options
from ntkbatch._network.requirements import Requirements
from ntkbatch._network.state import KernelState

_CARRIED = (*MATRICES, "x1_is_x2", "mask1", "mask2", "same")
_STATIC = (
    *("shape1", "shape2", "batch_axis", "channel_axis"),
    *("diagonal_batch", "diagonal_spatial", "is_gaussian", "centred", "uncorrelated"),
)


class repeat(Layer):
    """`serial(*[layer] * n)` as a loop. Its params are the layer's, with a leading axis of size n.

    The finite layer must keep its input's shape.
    """

    _children = ("layer",)
    layer: Layer
    n: int

    def __init__(self, layer: Any, n: int) -> None:
        count = arguments.integer("n", n)
        if count < 0:
            raise ValueError(f"`n` must be at least 0, but is {count}.")
        self._set(layer=as_layer(layer, "repeat's layer"), n=count)

    def _inner(self, place: str) -> str:
        return f"{place}.repeat" if place else "repeat"

    def _requirements(self) -> Requirements:
        needs = self.layer._requirements()
        return (
            needs if self.n == 1 else needs.then(needs) if self.n else Requirements(diagonal=None)
        )

    def _nesting(self, later: int | None) -> int | None:
        return self.layer._nesting(later) if self.n else later

    def _init(self, rng: Array, shape: Any, place: str) -> tuple[Any, Any]:
        def params(key: Array) -> Any:
            after, found = self.layer._init(key, shape, self._inner(place))
            if jax.tree.leaves(after) != jax.tree.leaves(shape):
                raise ValueError(
                    f"{self._at(place)} needs a layer that keeps its input's shape, but this one "
                    f"turns {shape} into {after}. Put a layer before it that gives it the shape "
                    "that it keeps, or use `serial`."
                )
            return found

        return shape, lax.map(params, chained_keys(rng, self.n))

    def _apply(self, params: Any, inputs: Any, options: Options, place: str) -> Any:
        def step(x: Any, each: Any) -> tuple[Any, None]:
            return self.layer._apply(
                each[0], x, options | {"rng": each[1]}, self._inner(place)
            ), None

        rng = options.get("rng")
        each = params, None if rng is None else jax.random.split(rng, self.n)
        x, count = masks.join(*masks.split(inputs, options["mask_constant"])), self.n
        # A loop carries one type. The first pass may widen the values, or narrow the mask.
        while count:
            first = jax.tree.map(lambda a: a[0], each)
            if _types(jax.eval_shape(step, x, first)[0]) == _types(x):
                return lax.scan(step, compat.vary_together(x, each), each, count)[0]
            x, each, count = step(x, first)[0], jax.tree.map(lambda a: a[1:], each), count - 1
        return x

    def _kernel(self, states: Any, place: str) -> Any:
        inner, count = self._inner(place), self.n
        earlier = f", in an earlier pass of {self._at(place)}"

        def aged(k: KernelState) -> KernelState:
            """Each pass has weights of its own."""
            old = {w for w in k.weights if f" at {inner}" in w and not w.endswith(earlier)}
            return k.replace(weights=k.weights - old | {w + earlier for w in old})

        def step(states: Any) -> Any:
            return self.layer._kernel(jax.tree.map(aged, states), inner)

        # Passes are taken one by one until one leaves everything but the values as it found it.
        while count:
            if inputs.leaves(states)[0].is_dry:
                after = step(states)
                if _statics(after) == _statics(states):
                    return _repeated(states, step(after) if count > 1 else after, after, count)
                states = after
            elif (looped := self._loop(step, states, count)) is not None:
                return looped
            else:
                states = step(states)
            count -= 1
        return states

    def _loop(self, step: Any, states: Any, count: int) -> Any:
        """`step` applied `count` times, or None if its output is not of its input's kind."""
        traced = []  # The output's static fields. Its tracers must not outlive the trace.

        def body(carried: Any) -> Any:
            after = step(_holding(states, carried))
            traced.append(jax.tree.map(lambda k: k.replace(**dict.fromkeys(_CARRIED)), after))
            return _carried(after)

        start = _carried(states)
        types = _types(jax.eval_shape(body, start))
        if types != _types(start) or _statics(traced[0]) != _statics(states):
            return None
        keywords = inputs.leaves(states)[0].context.keywords
        # Inside `shard_map`, a loop's carry must differ between devices wherever its inputs do.
        start = compat.vary_together(start, (self.layer, keywords))
        again = jax.checkpoint(
            lambda c, _: (compat.vary_together(body(c), start), None), prevent_cse=False
        )
        end = lax.scan(again, start, None, count)[0]
        return _holding(traced[0], end)

    def __repr__(self) -> str:
        body = textwrap.indent(f"{self.layer!r},\n{self.n},\n", "    ")
        return f"repeat(\n{body})"


def _repeated(before: Any, last: Any, first: Any, count: int) -> Any:
    """The dry states `last`, with the operations from `before` to `first` done `count` times."""
    if not isinstance(last, KernelState):
        return jax.tree.map(lambda k: k.replace(program="a repeat has several inputs"), last)
    if isinstance(first.program, str):
        return last
    # Fusion folds these into a loop.
    return last.replace(program=before.program + first.program[len(before.program) :] * count)


def _carried(states: Any) -> list[dict[str, Any]]:
    return [{name: getattr(k, name) for name in _CARRIED} for k in inputs.leaves(states)]


def _holding(states: Any, carried: list[dict[str, Any]]) -> Any:
    arrays = iter(carried)
    return jax.tree.map(lambda k: k.replace(**next(arrays)), states)


def _statics(states: Any) -> Any:
    return jax.tree.map(lambda k: tuple(getattr(k, name) for name in _STATIC), states)


def _types(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(jnp.shape(a), jnp.result_type(a)) for a in leaves]
