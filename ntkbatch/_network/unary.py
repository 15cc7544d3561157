"""The base of most layers: those from one array to one array."""

from typing import Self, cast

import jax.numpy as jnp
from jax import Array

from ntkbatch._core import arguments, covariance
from ntkbatch._core.types import Shape
from ntkbatch._network import masks
from ntkbatch._network.layer import Layer, Params, Shapes
from ntkbatch._network.masks import Inputs
from ntkbatch._network.requirements import DEFAULT_AXES, Bool
from ntkbatch._network.state import (
    RAW,
    Changes,
    KernelState,
    Keywords,
    Scaled,
    ScaledStates,
    States,
)
from ntkbatch._program import ops


class Unary(Layer):
    """A subclass gives its output's shape, its finite form (`_params`, `_forward`), its kernel rule
    (`_describe` for the static fields, `_rule` for the matrices) and its fused form (`_lower`).
    """

    _reads_mask = False
    """Whether its rule needs each position to be hidden in all channels or in none."""
    _is_homogeneous = False
    """Whether scaling its input's kernel scales its output's alike, and by little else."""
    _keeps_means = False
    """Whether its input's means give its output's, and a fixed input gives a fixed output."""

    def _nesting(self, later: int | None) -> int | None:
        return 0

    def _shape(self, shape: Shape, who: str) -> Shape:
        return shape

    def _params(self, rng: Array, shape: Shape) -> Params:
        return ()

    def _forward(self, params: Params, x: Array) -> Array:
        raise NotImplementedError

    def _run(
        self, params: Params, x: Array, mask: Array | None, options: Keywords, who: str
    ) -> Array:
        """`_forward`, for a layer that reads the mask or a keyword."""
        return self._forward(params, x)

    def _mask(self, mask: Array, shape: Shape) -> Array:
        """The output's mask, from that of an input of this shape."""
        return mask

    def _describe(self, k: KernelState, who: str) -> Changes:
        """The static fields that change, shapes aside. Raises if the input doesn't suit."""
        return {}

    def _rule(self, k: KernelState) -> KernelState:
        """The output's matrices, from the input `k`."""
        raise NotImplementedError

    def _means(self, k: KernelState) -> tuple[Array, ...]:
        """The output's `means`, for a layer that has them. By default it is linear."""
        return tuple(self._run((), *each, k.context.keywords, k.who) for each in k.each_set())

    def _lower(self, k: KernelState) -> ops.Op | ops.Program | str:
        """The rule as operations that can be fused, or the rest of a sentence on why not."""
        return "has no fused form"

    def _rescaled(self, item: Scaled, place: str) -> Scaled | None:
        """The output for an input in any unit, or None if the layer needs true values."""
        return (
            item.holding(self._kernel(item.k, place), item.value) if self._is_homogeneous else None
        )

    def _kernel_in_units(self, items: ScaledStates, place: str) -> ScaledStates:
        output = self._for(items.k)._rescaled(items, place) if isinstance(items, Scaled) else None
        return output or super()._kernel_in_units(items, place)

    def _for(self, k: KernelState) -> Self:
        """With the axes of `k` in place of default ones, if the call's keywords override those."""
        if not k.overrides_axes or k.batch_axis is None:
            return self
        axes = {
            name: getattr(k, name)
            for name, default in DEFAULT_AXES.items()
            if vars(self).get(name) == default and getattr(k, name) != default % len(k.shape1)
        }
        return self._replace(**axes) if axes else self

    def _init(self, rng: Array, shape: Shapes, place: str) -> tuple[Shapes, Params]:
        who = self._at(place)
        if not isinstance(shape, list | tuple):
            raise TypeError(f"{who} needs a shape such as (-1, 784), but got {shape!r}.")
        if any(isinstance(size, list | tuple) for size in shape):
            raise _not_one(who)
        unknown = None if any(size is None for size in shape) else -1
        sizes = tuple(-1 if n is None else arguments.integer("input_shape", n) for n in shape)
        after = tuple(unknown if n == -1 else n for n in self._checked_shape(sizes, who))
        return cast(Shape, after), self._params(rng, sizes)

    def _apply(self, params: Params, inputs: Inputs, options: Keywords, place: str) -> Inputs:
        x, mask = masks.split(inputs, options["mask_constant"])
        if isinstance(x, list | tuple):
            raise _not_one(self._at(place))
        outputs = self._run(params, x, mask, options, self._at(place))
        return masks.join(outputs, None if mask is None else self._output_mask(mask, x.shape))

    def _output_mask(self, mask: Array, shape: Shape) -> Array:
        channels = self._requirements().channel_axis
        if channels is not None:
            mask = covariance.full_mask(mask, shape, channels)
        return self._mask(mask, shape)

    def _kernel(self, states: States, place: str) -> KernelState:
        who, k = self._at(place), states
        if not isinstance(k, KernelState):
            raise _not_one(who)
        if k.batch_axis is None:
            raise ValueError(
                f"{who} follows {k.origin}, which sums over the batch axis, and a kernel needs "
                "one. Make that the last layer."
            )
        if (adapted := self._for(k)) is not self:
            return adapted._kernel(k, place)
        shapes = {name: self._checked_shape(getattr(k, name), who) for name in ("shape1", "shape2")}
        self._check_layout(k, who)
        static = self._describe(k, who) | shapes
        if "is_gaussian" in static:
            static.setdefault("centred", False)
        static.setdefault("has_means", self._keeps_means and (k.has_means or k.has_mean_zero))
        static.setdefault("is_fixed", self._keeps_means and k.is_fixed)
        if (diagonal := self._requirements().diagonal) is not None:
            static["uncorrelated"] = diagonal.output == Bool.MAYBE
        if self._reads_mask and RAW in k.weights:
            k.context.whole_positions = who
        if not k.is_dry:
            k = k.replace(who=who)
            return self._with_means(k, self._filled(k, static))
        if not isinstance(k.program, str):
            op = self._lower(k)
            if self._reads_mask and k.is_masked_by_channel:
                op = "may get positions that are hidden in only some of their channels"
            steps = op if isinstance(op, tuple) else (op,)
            static["program"] = f"{who} {op}" if isinstance(op, str) else (*k.program, *steps)
            k.context.origins.update({step: who for step in steps if not isinstance(step, str)})
        return k.replace(**static)

    def _filled(self, k: KernelState, static: Changes) -> KernelState:
        if k.mask1 is None:
            return self._rule(k).replace(**static)
        hidden = [
            None if mask is None else self._output_mask(mask, shape)
            for mask, shape in ((k.mask1, k.shape1), (k.mask2, k.shape2))
        ]
        result = self._rule(_by_position(k) if self._reads_mask else k).replace(**static)
        if result.batch_axis is None:
            return result.replace(mask1=hidden[0], mask2=hidden[1])
        return result.hidden(*hidden)

    def _with_means(self, k: KernelState, output: KernelState) -> KernelState:
        if output.has_mean_zero or not (output.has_means and k.context.needs_means):
            return output.replace(means=None)
        output = output.replace(means=self._means(k))
        shown = (m if mask is None else jnp.where(mask, 0, m) for m, mask in output.each_set())
        return output.replace(means=tuple(shown))

    def _checked_shape(self, shape: Shape, who: str) -> Shape:
        needs = self._requirements()
        axes = [axis for axis in (needs.batch_axis, needs.channel_axis) if axis is not None]
        if not all(-len(shape) <= axis < len(shape) for axis in axes):
            raise ValueError(
                f"{who} has an input of shape {shape}, which lacks its batch or channel axis "
                f"{tuple(axes)}. Change the layer's axes or the input's shape."
            )
        return self._shape(shape, who)


class Axial(Unary):
    """A layer that is told which axes count examples and channels. The rest are spatial."""

    batch_axis: int
    channel_axis: int

    def _set_axes(self, batch_axis: int, channel_axis: int) -> None:
        self._set(
            batch_axis=arguments.integer("batch_axis", batch_axis),
            channel_axis=arguments.integer("channel_axis", channel_axis),
        )

    def _spatial_axes(self, ndim: int) -> list[int]:
        others = (self.batch_axis % ndim, self.channel_axis % ndim)
        return [axis for axis in range(ndim) if axis not in others]


def _by_position(k: KernelState) -> KernelState:
    """With masks of one channel. A position that is only partly hidden has no rule, and gets NaN.

    Where the inputs are concrete, the kernel function has refused such a mask already.
    """
    axis, given = k.channel_axis, ((k.mask1, k.shape1), (k.mask2, k.shape2))
    full = [covariance.full_mask(mask, shape, axis) for mask, shape in given if mask is not None]
    whole = [mask.all(axis, keepdims=True) for mask in full]
    changes = dict(zip(("mask1", "mask2"), whole, strict=False))
    if any(mask.shape[axis] > 1 for mask in full):
        partly = [a.any(axis, keepdims=True) & ~b for a, b in zip(full, whole, strict=True)]
        for m in covariance.matrices(k):
            first, second = (
                covariance.on_side(m, side, partly[-which], axis)
                for side, which in enumerate(m.sets)
            )
            changes[m.name] = jnp.where(first | second, jnp.nan, m.value)
    return k.replace(**changes)


def _not_one(who: str) -> TypeError:
    return TypeError(
        f"{who} takes one input, but got several. Merge them with FanInSum first, or give each "
        "its own layer with `parallel`."
    )
