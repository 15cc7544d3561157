"""What every layer is: a pytree that unpacks to `(init_fn, apply_fn, kernel_fn)`."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ntkbatch._core import arguments, arrays, covariance
from ntkbatch._core.node import Node
from ntkbatch._core.spelling import check_keywords
from ntkbatch._network import keywords, masks
from ntkbatch._network.kernel_fn import KernelFn
from ntkbatch._network.requirements import Bool, Requirements
from ntkbatch._network.state import RAW, KernelState, Shape
from ntkbatch._program import ops

Options = dict[str, Any]


class Layer(Node):
    """A layer or a whole network.

    A subclass defines `_init` and `_apply` for the finite network and `_kernel` for the infinite
    one. Each takes the layer's place in the tree, such as "serial[2].parallel[0]", for errors.
    """

    __slots__ = ("_functions",)  # Outside `__dict__`, so no part of the pytree.
    _functions: tuple[Callable[..., Any], Callable[..., Any], KernelFn]
    _opaque = False
    """Whether it calls a function of the user's."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "__init__" in vars(cls):
            cls.__init__ = _with_suggestions(cls.__init__)  # type: ignore[method-assign]

    def _init(self, rng: Array, shape: Any, place: str) -> tuple[Any, Any]:
        raise NotImplementedError

    def _apply(self, params: Any, inputs: Any, options: Options, place: str) -> Any:
        """`options` are apply_fn's keywords. Inputs and outputs may be `MaskedArray`s."""
        raise NotImplementedError

    def _kernel(self, states: Any, place: str) -> Any:
        """Maps a state, or nested lists of them, to the output's. Raises if they don't suit."""
        raise NotImplementedError

    def _requirements(self) -> Requirements:
        return Requirements(opaque=self._opaque)

    def _nesting(self, later: int | None) -> int | None:
        """How deep in lists its input lies, if the next layer's is `later` deep. None: unknown."""
        return None

    def _check_layout(self, k: KernelState, who: str) -> None:
        needs = self._requirements()
        for name in ("batch_axis", "channel_axis"):
            wanted, found = getattr(needs, name), getattr(k, name)
            if wanted is not None and wanted % len(k.shape1) != found:
                raise ValueError(
                    f"{who} has {name}={wanted}, but its input, of shape {k.shape1}, has "
                    f"{name}={found}. Give it the `{name}` (or `dimension_numbers`) that the "
                    "layers before it produce."
                )
        if needs.diagonal is not None and k.diagonal_spatial and k.spatial:
            enough = Bool.MAYBE if k.uncorrelated else Bool.YES
            if needs.diagonal.input < enough:
                raise ValueError(
                    f"{who} needs the covariance of every pair of positions, but its input has "
                    "diagonal_spatial=True. Compute the input with `diagonal_spatial=False`."
                )
        if needs.full_batch and k.diagonal_batch:
            raise ValueError(
                f"{who} needs the covariance of every pair of examples, but its input has "
                "diagonal_batch=True. Compute the input with `diagonal_batch=False`."
            )

    def _chain(self, place: str) -> Iterator[tuple["Layer", str]]:
        """The layers that run one after another, with their places."""
        yield self, place

    def _at(self, place: str) -> str:
        return f"{self._name} at {place}" if place else self._name

    @property
    def _name(self) -> str:
        return type(self).__name__

    @property
    def init_fn(self) -> Callable[..., Any]:
        """`init_fn(rng, input_shape)` gives the finite network's `(output_shape, params)`."""
        return self[0]

    @property
    def apply_fn(self) -> Callable[..., Any]:
        """`apply_fn(params, inputs)` gives the finite network's outputs."""
        return self[1]

    @property
    def kernel_fn(self) -> KernelFn:
        """`kernel_fn(x1, x2, get)` gives the infinite network's kernels."""
        return self[2]

    def _init_fn(self, rng: Array, input_shape: Any) -> tuple[Any, Any]:
        return self._init(rng, input_shape, "")

    def _apply_fn(
        self, params: Any, inputs: Any, *, mask_constant: float | None = None, **kwargs: Any
    ) -> Any:
        keywords.check("apply_fn", kwargs, ("mask_constant", "pattern", "rng"), self)
        inputs = arrays.as_examples(inputs, "inputs", self._nesting(None) == 0)
        inputs = jax.tree.map(lambda x: jnp.asarray(arrays.in_memory(x)), inputs)
        options = kwargs | {"mask_constant": keywords.mask_constant(mask_constant)}
        return self._apply(params, inputs, options, "")

    def __getitem__(self, index: Any) -> Any:
        if not hasattr(self, "_functions"):
            # They refer to a copy: a cycle would keep tracers and programs until a collection.
            twin = copy.copy(self)
            object.__setattr__(self, "_functions", (twin._init_fn, twin._apply_fn, KernelFn(twin)))
        return self._functions[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self[:])

    def __len__(self) -> int:
        return 3

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__

    def __repr__(self) -> str:
        shown = []
        for name, parameter in inspect.signature(type(self)).parameters.items():
            value = getattr(self, name)
            if parameter.default is parameter.empty:
                shown.append(_show(value))
            elif arrays.is_array(value) or value not in (parameter.default, (parameter.default,)):
                shown.append(f"{name}={_show(value)}")
        return f"{type(self).__name__}({', '.join(shown)})"


class Unary(Layer):
    """A layer from one array to one array.

    A subclass gives its output's shape, its finite form (`_params`, `_forward`), its kernel rule
    (`_describe` for the static fields, `_rule` for the matrices) and its fused form (`_lower`).
    """

    _reads_mask = False
    """Whether its rule needs each position to be hidden in all channels or in none."""

    def _nesting(self, later: int | None) -> int | None:
        return 0

    def _shape(self, shape: Shape, who: str) -> Shape:
        return shape

    def _params(self, rng: Array, shape: Shape) -> Any:
        return ()

    def _forward(self, params: Any, x: Array) -> Array:
        raise NotImplementedError

    def _run(self, params: Any, x: Array, mask: Array | None, options: Options, who: str) -> Array:
        """`_forward`, for a layer that reads the mask or a keyword."""
        return self._forward(params, x)

    def _mask(self, mask: Array, shape: Shape) -> Array:
        """The output's mask, from that of an input of this shape."""
        return mask

    def _describe(self, k: KernelState, who: str) -> dict[str, Any]:
        """The static fields that change, shapes aside. Raises if the input doesn't suit."""
        return {}

    def _rule(self, k: KernelState) -> KernelState:
        """The output's matrices, from the input `k`."""
        raise NotImplementedError

    def _lower(self, k: KernelState) -> ops.Op | ops.Program | str:
        """The rule as operations that can be fused, or the rest of a sentence on why not."""
        return "has no fused form"

    def _init(self, rng: Array, shape: Any, place: str) -> tuple[Any, Any]:
        who = self._at(place)
        if not isinstance(shape, list | tuple):
            raise TypeError(f"{who} needs a shape such as (-1, 784), but got {shape!r}.")
        if any(isinstance(size, list | tuple) for size in shape):
            raise _not_one(who)
        unknown = None if any(size is None for size in shape) else -1
        shape = tuple(-1 if n is None else arguments.integer("input_shape", n) for n in shape)
        after = tuple(unknown if n == -1 else n for n in self._checked_shape(shape, who))
        return after, self._params(rng, shape)

    def _apply(self, params: Any, inputs: Any, options: Options, place: str) -> Any:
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

    def _kernel(self, states: Any, place: str) -> Any:
        who, k = self._at(place), states
        if not isinstance(k, KernelState):
            raise _not_one(who)
        if k.batch_axis is None:
            raise ValueError(
                f"{who} follows {k.origin}, which sums over the batch axis, and a kernel needs "
                "one. Make that the last layer."
            )
        shapes = {name: self._checked_shape(getattr(k, name), who) for name in ("shape1", "shape2")}
        self._check_layout(k, who)
        static = self._describe(k, who) | shapes
        if "is_gaussian" in static:
            static.setdefault("centred", False)
        if (diagonal := self._requirements().diagonal) is not None:
            static["uncorrelated"] = diagonal.output == Bool.MAYBE
        if self._reads_mask and RAW in k.weights:
            k.context.whole_positions = who
        if not k.is_dry:
            return self._filled(k.replace(who=who), static)
        if not isinstance(k.program, str):
            op = self._lower(k)
            steps = op if isinstance(op, tuple) else (op,)
            static["program"] = f"{who} {op}" if isinstance(op, str) else (*k.program, *steps)
        return k.replace(**static)

    def _filled(self, k: KernelState, static: dict[str, Any]) -> KernelState:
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


def _show(value: Any) -> str:
    return str(value) if arrays.is_array(value) else repr(value)


def _with_suggestions(init: Callable[..., None]) -> Any:
    parameters = list(inspect.signature(init).parameters.values())[1:]
    known = [p.name for p in parameters if p.kind is not p.VAR_POSITIONAL]

    @functools.wraps(init)
    def checked(self: Layer, *args: Any, **kwargs: Any) -> None:
        check_keywords(type(self).__name__, kwargs, known)
        init(self, *args, **kwargs)

    return checked
