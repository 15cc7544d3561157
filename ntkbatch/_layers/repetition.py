"""One layer many times over, in a program whose size doesn't depend on how many."""

import textwrap
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import Array, lax

from ntkbatch._core import arguments, compat
from ntkbatch._core.kernel import MATRICES
from ntkbatch._core.types import PyTree
from ntkbatch._layers.combinators import as_layer, chained_keys
from ntkbatch._network import masks
from ntkbatch._network.layer import Layer, Shapes
from ntkbatch._network.masks import Inputs
from ntkbatch._network.requirements import Requirements
from ntkbatch._network.state import UNEVEN, Changes, Draw, KernelState, Keywords, States

_CARRIED = (*MATRICES, "x1_is_x2", "mask1", "mask2", "same", "means")
_STATIC = (
    *("shape1", "shape2", "batch_axis", "channel_axis"),
    *("diagonal_batch", "diagonal_spatial", "is_gaussian", "centred", "uncorrelated"),
    *("has_means", "is_fixed"),
)


class repeat(Layer):
    """`serial(*[layer] * n)` as a loop. Its params are the layer's, with a leading axis of size n.

    The finite layer must keep its input's shape.

    Returns:
        A layer whose compiled size doesn't depend on `n`.

    Example:
        >>> deep = stax.repeat(stax.serial(stax.Dense(3, 2**0.5), stax.Relu()), 100)
        >>> print(f"{deep.kernel_fn(np.ones((1, 3)), None, 'ntk').item():.1f}")
        100.0
    """

    _children = ("layer",)
    layer: Layer
    n: int

    def __init__(self, layer: object, n: int) -> None:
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

    def _parts(self) -> tuple[Layer, ...]:
        return (self.layer,)

    @property
    def _passes(self) -> int:
        return self.n

    def _with_passes(self, count: int) -> Layer:
        return self._replace(n=count)

    def _gains(self) -> Iterator[float]:
        once = list(self.layer._gains())
        yield from (*once, sum(once) * (self.n - 1))

    def _nesting(self, later: int | None) -> int | None:
        return self.layer._nesting(later) if self.n else later

    def _init(self, rng: Array, shape: Shapes, place: str) -> tuple[Shapes, PyTree]:
        def params(key: Array) -> object:
            after, drawn = self.layer._init(key, shape, self._inner(place))
            if jax.tree.leaves(after) != jax.tree.leaves(shape):
                raise ValueError(
                    f"{self._at(place)} needs a layer that keeps its input's shape, but this one "
                    f"turns {shape} into {after}. Put a layer before it that gives it the shape "
                    "that it keeps, or use `serial`."
                )
            return drawn

        return shape, lax.map(params, chained_keys(rng, self.n))

    def _apply(self, params: PyTree, inputs: Inputs, options: Keywords, place: str) -> Inputs:
        def step(x: Inputs, each: tuple[object, Array | None]) -> tuple[Inputs, None]:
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

    def _kernel(self, states: States, place: str) -> States:
        inner, count = self._inner(place), self.n
        given = {draw.identity for k in jax.tree.leaves(states) for draw in k.weights}

        def aged(draw: Draw) -> Draw:
            """Each pass has weights of its own."""
            if draw.identity in given | {UNEVEN} or self._at(place) in draw.passes:
                return draw
            return draw._replace(passes=(*draw.passes, self._at(place)))

        def step(states: States) -> States:
            states = jax.tree.map(
                lambda k: k.replace(weights=frozenset(map(aged, k.weights))), states
            )
            return self.layer._kernel(states, inner)

        # Passes are taken one by one until one leaves everything but the values as it found it.
        while count:
            if jax.tree.leaves(states)[0].is_dry:
                after = step(states)
                if _statics(after) == _statics(states):
                    last = step(after) if count > 1 else after
                    return _repeated(states, last, after, count, self._at(place))
                states = after
            elif (looped := self._loop(step, states, count)) is not None:
                return looped
            else:
                states = step(states)
            count -= 1
        return states

    def _loop(self, step: Callable[[States], States], states: States, count: int) -> States | None:
        """`step` applied `count` times, or None if its output is not of its input's kind."""
        traced = []  # The output's static fields. Its tracers must not outlive the trace.

        def body(carried: list[Changes]) -> list[Changes]:
            after = step(_holding(states, carried))
            traced.append(jax.tree.map(lambda k: k.replace(**dict.fromkeys(_CARRIED)), after))
            return _carried(after)

        start = _carried(states)
        types = _types(jax.eval_shape(body, start))
        if types != _types(start) or _statics(traced[0]) != _statics(states):
            return None
        keywords = jax.tree.leaves(states)[0].context.keywords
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


def _repeated(before: States, last: States, first: States, count: int, who: str) -> States:
    """The dry states `last`, with the operations from `before` to `first` done `count` times."""
    if not isinstance(last, KernelState):
        return jax.tree.map(lambda k: k.replace(program=f"{who} has several inputs"), last)
    assert isinstance(before, KernelState) and isinstance(first, KernelState)
    if isinstance(first.program, str) or isinstance(before.program, str):
        return last
    # Packing folds these into a loop.
    return last.replace(program=before.program + first.program[len(before.program) :] * count)


def _carried(states: States) -> list[Changes]:
    return [{name: getattr(k, name) for name in _CARRIED} for k in jax.tree.leaves(states)]


def _holding(states: States, carried: list[Changes]) -> States:
    arrays = iter(carried)
    return jax.tree.map(lambda k: k.replace(**next(arrays)), states)


def _statics(states: States) -> object:
    return jax.tree.map(lambda k: tuple(getattr(k, name) for name in _STATIC), states)


def _types(tree: object) -> object:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(jnp.shape(a), jnp.result_type(a)) for a in leaves]
