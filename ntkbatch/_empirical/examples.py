"""Which axes of a set's inputs and outputs count examples, and whether examples interact."""

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr
from jax.interpreters import partial_eval

from ntkbatch._core import symbolic
from ntkbatch._core.types import Shape, TreeDef
from ntkbatch._empirical import channels_last, mixed, sets
from ntkbatch._empirical.finite_network import Network
from ntkbatch._empirical.mixed import Mixed
from ntkbatch._engine.jobs import transfer
from ntkbatch._jaxpr import comparison, independence
from ntkbatch._jaxpr.independence import Coupled, Fact, Random, Unproven

Result = TypeVar("Result")
AxisList = tuple[int | None, ...]
_NOMINAL_SIZE = 32


class Rigid(Unproven):
    """The network fails on other numbers of examples, so it cannot be run on one at a time."""


def nominal(size: int) -> int:
    """A size to plan with, where the true one may be symbolic."""
    return _NOMINAL_SIZE if symbolic.any_in([size]) else size


class Study(NamedTuple):
    """What holds of a network on a set, whatever the number of its examples."""

    inputs: AxisList
    """The axis of examples of each array of the set."""
    outputs: AxisList
    types: tuple[jax.ShapeDtypeStruct, ...]
    """Of the outputs, on the set that was studied."""
    treedef: TreeDef
    independent: bool = False
    """Whether the outputs are those of single examples, set side by side."""
    proven: bool = False
    """Whether that was read from the jaxpr, and not taken from `vmap_axes`."""
    obstacle: str | None = None
    """Why tiles would certainly be wrong, as a clause that follows "because"."""
    convolves: bool = False

    @property
    def shapes(self) -> list[Shape]:
        return [output.shape for output in self.types]


@dataclasses.dataclass(frozen=True)
class Examples:
    """A network on one set."""

    network: Network
    data: Mixed
    rows: frozenset[str]
    study: Study

    @property
    def count(self) -> int:
        return count_of(self.data, self.study.inputs)

    def outputs(self, weights: Sequence[Array]) -> list[Array]:
        leaves = jax.tree.leaves(sets.outputs(self.network, weights, self.data, self.rows))
        # The reshape undoes a `squeeze` that took the axis of a single example with it.
        return [y.reshape(shape) for y, shape in zip(leaves, self.shapes, strict=True)]

    @property
    def shapes(self) -> Sequence[Shape]:
        study = self.study
        if study.independent:
            pairs = zip(study.shapes, study.outputs, strict=True)
            return [_with_size(shape, axis, self.count) for shape, axis in pairs]
        return study.shapes

    def one(self, values: Sequence[Array]) -> "Examples":
        """A set of one example, from arrays that have lost their axis of examples to `vmap`."""
        pairs = zip(values, self.study.inputs, strict=True)
        data = [x if axis is None else jnp.expand_dims(x, axis) for x, axis in pairs]
        return dataclasses.replace(self, data=self.data.holding(data))

    def each(self, function: Callable[["Examples"], Result]) -> Result:
        """`function` of each example alone, stacked along a leading axis."""
        return jax.vmap(lambda *xs: function(self.one(xs)), self.study.inputs)(*self.data.arrays)


def _with_size(shape: Sequence[int], axis: int | None, size: int) -> Shape:
    return tuple(size if index == axis else own for index, own in enumerate(shape))


def _counts(data: Mixed, axes: AxisList) -> list[int]:
    return [x.shape[axis] for x, axis in zip(data.arrays, axes, strict=True) if axis is not None]


def count_of(data: Mixed, axes: AxisList) -> int:
    return _counts(data, axes)[0]


def resized(data: Mixed, axes: AxisList, count: int) -> Mixed:
    """The types of a set like `data`, with `count` examples."""
    specs = zip(map(transfer.describe, data.arrays), axes, strict=True)
    return data.holding(
        [dataclasses.replace(p, shape=_with_size(p.shape, axis, count)).spec() for p, axis in specs]
    )


def study(network: Network, data: Mixed, rows: frozenset[str], vmap_axes: object) -> Study:
    def trace(data: Mixed) -> tuple[ClosedJaxpr, object]:
        def run(data: Mixed, network: Network) -> object:
            return sets.outputs(network, network.weights, data, rows)

        return jax.make_jaxpr(run, return_shape=True)(data, network)

    closed, tree = trace(data)
    leaves, treedef = jax.tree.flatten(tree)
    _require_real(leaves)
    inputs, outputs = _declared(vmap_axes, data, rows, tree)
    assumed = Study(
        inputs, outputs, tuple(leaves), treedef, convolves=channels_last.convolves(closed.jaxpr)
    )
    counts = _counts(data, inputs)
    agree = bool(counts) and all(count == counts[0] for count in counts)
    if vmap_axes is not None and not agree:
        raise ValueError(f"`vmap_axes` must name axes of one length, but they have {counts}.")
    if _reads_key(closed.jaxpr, data):
        assumed = assumed._replace(
            obstacle="its outputs depend on `rng`, as under Dropout, and a tile would draw other "
            "random numbers than the whole does"
        )
    try:
        if not agree:
            raise Unproven
        proven = _prove(trace, closed, data, assumed)
    except Unproven as error:
        if isinstance(error, Coupled) and vmap_axes is not None:
            raise ValueError(
                f"`vmap_axes` says that the network treats examples independently, but {error}. "
                "Pass vmap_axes=None, or use the network in inference mode."
            ) from None
        if isinstance(error, Coupled | Random):
            return assumed._replace(obstacle=assumed.obstacle or str(error))
        if vmap_axes is None or isinstance(error, Rigid):
            return assumed
    else:
        if vmap_axes is None or proven == outputs:
            return assumed._replace(outputs=proven, independent=True, proven=True)
        raise ValueError(
            f"`vmap_axes` puts the examples of the outputs on axes {outputs}, but they are on "
            f"{proven}. Mend it, or pass vmap_axes=None."
        )
    for shape, axis in zip(assumed.shapes, outputs, strict=True):
        if axis is not None and shape[axis] != counts[0]:
            raise ValueError(
                f"`vmap_axes` puts {counts[0]} examples on axis {axis} of an output of {shape}."
            )
    return assumed._replace(independent=not assumed.obstacle)


def by_running(network: Network, data: Mixed, rows: frozenset[str]) -> Study:
    """The little that can be learnt of a network that cannot be traced."""
    leaves, treedef = jax.tree.flatten(sets.outputs(network, network.weights, data, rows))
    _require_real(leaves)
    types = tuple(jax.ShapeDtypeStruct(y.shape, y.dtype) for y in leaves)
    return Study((None,) * len(data.arrays), (None,) * len(leaves), types, treedef)


def _require_real(outputs: Sequence[Array]) -> None:
    for output in outputs:
        if not jnp.issubdtype(output.dtype, jnp.floating):
            raise TypeError(
                f"A kernel needs real floating-point outputs, but the network gives {output.dtype} "
                f"of shape {output.shape}. Return only the outputs whose kernel you want."
            )


def _declared(
    vmap_axes: Any, data: Mixed, rows: frozenset[str], outputs: object
) -> tuple[AxisList, AxisList]:
    """The axes of examples that `vmap_axes` names, or else the leading ones."""
    x, keywords = data.tree()
    named: dict[str, object] = dict.fromkeys(rows, 0)
    if type(vmap_axes) is tuple and len(vmap_axes) == 3 and isinstance(vmap_axes[2], dict | None):
        into, out, named = vmap_axes[0], vmap_axes[1], named | (vmap_axes[2] or {})
    else:
        into = out = 0 if vmap_axes is None else vmap_axes

    def axis_of(array: Array, axis: int | None) -> int | None:
        rank = len(array.shape)
        if axis is None or (vmap_axes is None and not rank):
            return None
        return range(rank)[operator.index(axis)]

    try:
        given = mixed.spread((into, {name: named.get(name) for name in keywords}), (x, keywords))
        return (
            tuple(map(axis_of, data.arrays, data.of_arrays(given))),
            tuple(map(axis_of, jax.tree.leaves(outputs), mixed.spread(out, outputs))),
        )
    except (IndexError, TypeError, ValueError) as error:
        raise ValueError(
            f"vmap_axes={vmap_axes!r} does not fit the network's inputs and outputs ({error}). "
            "Give an axis, a triple (input axes, output axes, {keyword: axis}), or None."
        ) from None


def _reads_key(jaxpr: Jaxpr, data: Mixed) -> bool:
    x, keywords = data.tree()
    keys = data.of_arrays(mixed.spread((False, {n: n == "rng" for n in keywords}), (x, keywords)))
    if not any(keys):
        return False
    used = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]
    return any(map(operator.and_, keys, used))


def _prove(
    trace: Callable[[Mixed], tuple[ClosedJaxpr, object]],
    closed: ClosedJaxpr,
    data: Mixed,
    assumed: Study,
) -> AxisList:
    """The outputs' axes of examples. Raises `Unproven`."""
    inputs = assumed.inputs
    real = count_of(data, inputs)
    count = max(nominal(real), 2)

    def at(size: int) -> ClosedJaxpr:
        try:
            return closed if size == real else trace(resized(data, inputs, size))[0]
        except Exception:
            raise Rigid("it fails on another number of examples") from None

    large, other = at(count), 3 if count == 2 else 2
    given = [Fact.following([axis]) for axis in inputs] + [Fact()] * (
        len(large.in_avals) - len(inputs)
    )
    facts = independence.Reader((count,)).follow(large.jaxpr, given)
    try:
        independence.require(facts)
        if any(len(fact.axes) > 1 for fact in facts):
            raise Coupled("its examples are coupled: an output pairs them with each other")
    except (Coupled, Random):
        raise
    except Unproven:
        at(other)  # `vmap_axes` may vouch for the rest, but not that other sizes can run.
        raise
    small, single = at(other), at(1)
    outlines = [comparison.outline(closed) for closed in (large, small, single)]
    if not outlines[0] == outlines[1] == outlines[2] or len(single.out_avals) != len(facts):
        raise Unproven("it uses the number of examples")
    axes = []
    for index, fact in enumerate(facts):
        shape = large.out_avals[index].shape
        axis = next((a for a, n in enumerate(small.out_avals[index].shape) if n != shape[a]), None)
        expected = [_with_size(shape, axis, size) for size in (count, other, real, 1)]
        actual = [shape, small.out_avals[index].shape, assumed.shapes[index]]
        one = math.prod(single.out_avals[index].shape) == math.prod(expected[3])
        if actual != expected[:3] or not one or not fact.follows_only([axis]):
            raise Unproven("an output has no axis with one entry for each example")
        axes.append(axis)
    return tuple(axes)
