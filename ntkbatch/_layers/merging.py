"""Layers that merge a list of inputs into one."""

import functools
import itertools
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ntkbatch._core import arguments, arrays, covariance
from ntkbatch._core.kernel import MATRICES
from ntkbatch._core.types import Shape
from ntkbatch._layers.combinators import is_several
from ntkbatch._network import masks
from ntkbatch._network.layer import Layer, Params, Shapes
from ntkbatch._network.masks import Inputs
from ntkbatch._network.requirements import Requirements
from ntkbatch._network.state import (
    RAW,
    UNEVEN,
    Changes,
    Draw,
    KernelState,
    Keywords,
    Scaled,
    ScaledStates,
    States,
)
from ntkbatch._program import ops


class FanIn(Layer):
    def _shape(self, shapes: list[Shape], who: str, name: str = "shape") -> Shape:
        _check_equal(name, shapes, who)
        return shapes[0]

    def _forward(self, xs: Sequence[Array]) -> Array:
        raise NotImplementedError

    def _mask(self, given: Sequence[Array | None], shapes: list[Shape]) -> Array | None:
        """An output is hidden where all the inputs are."""
        if all(mask is None for mask in given):
            return None
        blank = jnp.zeros((1,) * len(shapes[0]), bool)
        return functools.reduce(jnp.logical_and, [blank if m is None else m for m in given])

    def _describe(self, states: Sequence[KernelState], who: str) -> Changes:
        """The static fields that change. Raises if the inputs don't suit."""
        raise NotImplementedError

    def _rule(self, states: Sequence[KernelState]) -> Changes:
        raise NotImplementedError

    def _lower(self, states: Sequence[KernelState], who: str) -> ops.Program | str:
        return f"{who} has no fused form"

    def _requirements(self) -> Requirements:
        return Requirements(diagonal=None)

    def _nesting(self, later: int | None) -> int | None:
        return 1

    def _init(self, rng: Array, shape: Shapes, place: str) -> tuple[Shapes, Params]:
        return self._shape([tuple(one) for one in self._flat(shape, place)], self._at(place)), ()

    def _apply(self, params: Params, inputs: Inputs, options: Keywords, place: str) -> Inputs:
        xs, given = masks.split(inputs, options["mask_constant"])
        xs = self._flat(xs, place)
        return masks.join(self._forward(xs), self._mask(given, [x.shape for x in xs]))

    def _kernel(self, states: States, place: str) -> KernelState:
        states = self._flat(states, place)
        who, first = self._at(place), states[0]
        if len(states) == 1:
            return first

        def each(name: str) -> list[Any]:
            return [getattr(k, name) for k in states]

        for k in states:
            k.require_no_flaw(who)
        static: Changes = {
            name: self._shape(each(name), who, name) for name in ("shape1", "shape2")
        }
        for name in ("batch_axis", "channel_axis", "diagonal_batch"):
            _check_equal(name, each(name), who)
        if first.batch_axis is None:
            raise ValueError(f"{who} follows {first.origin}, which must be the last layer.")
        _check_equal("x2=None", [k.cov2 is None for k in states], who)
        if first.spatial:
            _check_equal("diagonal_spatial", each("diagonal_spatial"), who)
        static["weights"] = frozenset().union(*each("weights"))
        static |= {"centred": False, "means": None, "has_means": False, "is_fixed": False}
        static["uncorrelated"] = all(each("uncorrelated"))
        static |= self._describe(states, who)
        if first.is_dry:
            program = self._lower(states, who)
            if not isinstance(program, str):
                first.context.origins[program[-1]] = who
            return first.replace(**static, program=program)
        hidden = {f"mask{i}": self._mask(each(f"mask{i}"), each(f"shape{i}")) for i in (1, 2)}
        equal = functools.reduce(operator.and_, each("x1_is_x2"))
        return first.replace(**static, **hidden, **self._rule(states), x1_is_x2=equal)

    def _flat(self, inputs: object, place: str) -> list[Any]:
        if not is_several(inputs) or any(map(is_several, inputs)):
            got = "nested lists" if is_several(inputs) else "a single input"
            raise TypeError(
                f"{self._at(place)} needs a list of inputs, but got {got}. Give each FanOut one "
                "FanIn layer after it."
            )
        return list(inputs)


class FanInSum(FanIn):
    """The sum of a list of inputs of one shape: K' = sum K and T' = sum T.

    The cross terms vanish if all inputs but one have mean zero and come from weights of their
    own. So all but one must end in a Dense or Conv, with Dropout after it or not. That one may be
    anything, such as an identity skip around a block. The sum is Gaussian if all of them are.

    Returns:
        A layer with no params, from a list of inputs to one output.

    Example:
        >>> print(stax.FanInSum().apply_fn((), [np.array([[1.0, 2.0]]), np.array([[3.0, 4.0]])]))
        [[4. 6.]]
    """

    def __init__(self) -> None:
        pass

    def _forward(self, xs: Sequence[Array]) -> Array:
        return functools.reduce(operator.add, map(arrays.as_inexact, xs))

    def _describe(self, states: Sequence[KernelState], who: str) -> Changes:
        shifted = [i for i, k in enumerate(states) if not k.has_mean_zero]
        if len(shifted) > 1:
            a, b = shifted[:2]
            raise NotImplementedError(
                f"{who} needs all its inputs but one to have mean zero, but input {a} follows "
                f"{states[a].origin} and input {b} follows {states[b].origin}. End one of those "
                "branches with a Dense or Conv."
            )
        _check_independent(states, who)
        others = shifted or [i for i, k in enumerate(states) if not k.is_gaussian]
        if not others:
            return {}
        origin = f"{who}, whose input {others[0]} is not Gaussian"
        changes: Changes = {"is_gaussian": False, "centred": not shifted, "origin": origin}
        for i in shifted:
            changes |= {"means": states[i].means, "has_means": states[i].has_means}
        return changes

    def _rule(self, states: Sequence[KernelState]) -> Changes:
        return _folded(states, operator.add)

    def _gains(self) -> Iterator[float]:
        yield 1.0

    def _kernel_in_units(self, items: ScaledStates, place: str) -> ScaledStates:
        parts = self._flat(items, place)
        ledger = parts[0].ledger
        total = ledger.table.total([item.value for item in parts])
        k = self._kernel([item.in_unit(ledger.unit(total)) for item in parts], place)
        return Scaled(k, total, ledger)

    def _lower(self, states: Sequence[KernelState], who: str) -> ops.Program | str:
        return _sum_of([k.program for k in states], [()] * len(states))


class FanInProd(FanIn):
    """The entrywise product of independent inputs: K' = K1 K2 and T' = T1 K2 + K1 T2.

    Returns:
        A layer with no params, from a list of inputs to one output.

    Example:
        >>> print(stax.FanInProd().apply_fn((), [np.array([[1.0, 2.0]]), np.array([[3.0, 4.0]])]))
        [[3. 8.]]
    """

    def __init__(self) -> None:
        pass

    def _forward(self, xs: Sequence[Array]) -> Array:
        return functools.reduce(operator.mul, map(arrays.as_inexact, xs))

    def _describe(self, states: Sequence[KernelState], who: str) -> Changes:
        # A mean over channels of a product is the product of the means only if all factors but
        # one are alike in every channel.
        uneven = [i for i, k in enumerate(states) if k.weights & {RAW, UNEVEN}]
        if len(uneven) > 1:
            a, b = uneven[:2]
            raise NotImplementedError(
                f"{who} cannot multiply input {a}, which follows {states[a].origin}, by input {b}, "
                f"which follows {states[b].origin}: the channels of both differ in variance. End "
                "one of those branches with a Dense or Conv."
            )
        _check_independent(states, who)
        return {"is_gaussian": False, "origin": who}

    def _rule(self, states: Sequence[KernelState]) -> Changes:
        product = _folded(states, operator.mul)
        if product["ntk"] is not None:
            nngp, ntk = states[0].nngp, states[0].ntk
            for k in states[1:]:
                nngp, ntk = nngp * k.nngp, ntk * k.nngp + nngp * k.ntk
            product["ntk"] = ntk
        return product


class FanInConcat(FanIn):
    """Its inputs side by side along `axis`.

    Along the channels, K' is the mean of the inputs' kernels, weighted by their finite widths.
    Along another axis the inputs must be Gaussian and independent, and K' is block diagonal.

    Returns:
        A layer with no params, from a list of inputs to one output.

    Example:
        >>> print(stax.FanInConcat().apply_fn((), [np.array([[1.0, 2.0]]), np.array([[3.0, 4.0]])]))
        [[1. 2. 3. 4.]]
    """

    axis: int

    def __init__(self, axis: int = -1) -> None:
        self._set(axis=arguments.integer("axis", axis))

    def _shape(self, shapes: list[Shape], who: str, name: str = "shape") -> Shape:
        first = shapes[0]
        if not -len(first) <= self.axis < len(first):
            raise ValueError(f"{who} has axis={self.axis}, which {first} lacks. Change `axis`.")
        axis = self.axis % len(first)
        rests = [(len(shape), *shape[:axis], *shape[axis + 1 :]) for shape in shapes]
        if len(set(rests)) > 1:
            _check_equal(f"{name}, axis {axis} aside", shapes, who)
        sizes = [shape[axis] for shape in shapes]
        unknown = [size for size in sizes if size in (-1, None)]
        return (*first[:axis], unknown[0] if unknown else sum(sizes), *first[axis + 1 :])

    def _forward(self, xs: Sequence[Array]) -> Array:
        return jnp.concatenate(xs, self.axis)

    def _mask(self, given: Sequence[Array | None], shapes: list[Shape]) -> Array | None:
        if all(mask is None for mask in given):
            return None
        common = list(lax.broadcast_shapes(*(self._thin(m.shape) for m in given if m is not None)))
        parts = []
        for mask, shape in zip(given, shapes, strict=True):
            common[self.axis] = shape[self.axis]
            parts.append(jnp.broadcast_to(False if mask is None else mask, common))
        return jnp.concatenate(parts, self.axis)

    def _thin(self, shape: Shape) -> Shape:
        return tuple(1 if axis == self.axis % len(shape) else n for axis, n in enumerate(shape))

    def _axis_of(self, k: KernelState) -> int:
        return self.axis % len(k.shape1)

    def _shares(self, states: Sequence[KernelState]) -> list[float]:
        widths = [k.shape1[self.axis] for k in states]
        return [width / sum(widths) for width in widths]

    def _describe(self, states: Sequence[KernelState], who: str) -> Changes:
        first = states[0]
        if self._axis_of(first) == first.channel_axis:
            weights = frozenset([UNEVEN]).union(*(k.weights for k in states))
            return {"is_gaussian": False, "origin": who, "weights": weights}
        for i, k in enumerate(states):
            if not k.is_gaussian:
                raise NotImplementedError(
                    f"{who} needs Gaussian inputs on any axis but the channels, but input {i} "
                    f"follows {k.origin}. End that branch with a Dense or Conv."
                )
        _check_independent(states, who)
        if self._axis_of(first) == first.batch_axis:
            first.context.obstacle = f"{who} joins along the batch axis"
        return {}

    def _rule(self, states: Sequence[KernelState]) -> Changes:
        first, axis = states[0], self._axis_of(states[0])
        if axis == first.channel_axis:
            shares = self._shares(states)
            scaled = [k * share**0.5 for k, share in zip(states, shares, strict=True)]
            return _folded(scaled, operator.add)
        if any(k.ntk is None for k in states):
            states = [k.replace(ntk=None) for k in states]
        else:
            states = [k.replace(ntk=jnp.broadcast_to(k.ntk, k.nngp.shape)) for k in states]
        joined: Changes = dict.fromkeys(MATRICES)
        for parts in zip(*map(covariance.matrices, states), strict=True):
            blocks = [m.value for m in parts]
            joined[parts[0].name] = _block_diagonal(blocks, *parts[0].where[axis])
        same = [k.same for k in states]
        if axis == first.batch_axis:
            return joined | {"same": _block_diagonal(same, 0, 1)}
        return joined | {"same": functools.reduce(operator.and_, same)}

    def _lower(self, states: Sequence[KernelState], who: str) -> ops.Program | str:
        if self._axis_of(states[0]) != states[0].channel_axis:
            return f"{who} has a fused form only along the channels"
        return _sum_of(
            [k.program for k in states], [(ops.scaling(s**0.5),) for s in self._shares(states)]
        )


def _block_diagonal(blocks: Sequence[Array], rows: int, columns: int) -> Array:
    """The blocks along the diagonal of two axes, which are one if only a diagonal is held."""
    if rows == columns:
        return jnp.concatenate(blocks, rows)
    edges = [0, *itertools.accumulate(block.shape[columns] for block in blocks)]
    padded = []
    for i, block in enumerate(blocks):
        widths = [(0, 0, 0)] * block.ndim
        widths[columns] = (edges[i], edges[-1] - edges[i + 1], 0)
        padded.append(lax.pad(block, np.zeros((), block.dtype), widths))
    return jnp.concatenate(padded, rows)


def _folded(states: Sequence[KernelState], join: Callable[[Array, Array], Array]) -> Changes:
    def fold(join: Callable[[Array, Array], Array], name: str) -> Array | None:
        values = [getattr(k, name) for k in states]
        return None if any(v is None for v in values) else functools.reduce(join, values)

    return {name: fold(join, name) for name in MATRICES} | {"same": fold(operator.and_, "same")}


def _check_independent(states: Sequence[KernelState], who: str) -> None:
    seen: frozenset[Draw] = frozenset()
    for i, k in enumerate(states):
        if shared := {w for w in seen & k.weights if w.certain}:
            raise NotImplementedError(
                f"{who} needs uncorrelated inputs, but input {i} and an earlier one both come "
                f"from {min(shared)} with no weights between, and their kernels lack the cross "
                "terms. End one of those branches with a Dense or Conv."
            )
        earlier, own = ({w.identity for w in ws} for ws in (seen, k.weights))
        if doubtful := earlier & own:
            warnings.warn(
                f"{who} takes input {i} to be independent of the earlier ones, but cannot tell: "
                f"they may both come from {min(doubtful)}. The kernel is right if that branch "
                "ends in random weights of its own.",
                stacklevel=2,
            )
        seen |= k.weights


def _check_equal(name: str, values: Sequence[object], who: str) -> None:
    if any(value != values[0] for value in values):
        raise ValueError(
            f"{who} needs inputs that agree in {name}, but got {values}. Give the branches equal "
            "widths, strides, padding and axes."
        )


def _sum_of(given: list[ops.Program | str], endings: Sequence[ops.Program]) -> ops.Program | str:
    """The operations that all the programs start with, and then a `Sum` of their remainders."""
    programs = []
    for program in given:
        if isinstance(program, str):
            return program
        programs.append(program)
    shared = 0
    for step in zip(*programs, strict=False):
        if any(op is not step[0] for op in step):
            break
        shared += 1
    branches = (p[shared:] + ending for p, ending in zip(programs, endings, strict=True))
    return (*programs[0][:shared], ops.Sum(tuple(branches)))
