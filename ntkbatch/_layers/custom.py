"""Layers written by the user as three functions, and the decorators that help to write them."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from ntkbatch._core import covariance, symbolic
from ntkbatch._core.kernel import Kernel
from ntkbatch._core.types import PyTree, Shape
from ntkbatch._network import input_state, inputs, masks
from ntkbatch._network.kernel_fn import KernelFn
from ntkbatch._network.layer import Layer, Shapes
from ntkbatch._network.masks import Inputs
from ntkbatch._network.options import passing
from ntkbatch._network.requirements import ALL_PAIRS, Bool, Diagonal, Requirements
from ntkbatch._network.state import Draw, KernelState, Keywords, States
from ntkbatch._network.static_function import StaticFunction

Function = Callable[..., Any]


def is_triple(parts: Sequence[object]) -> bool:
    """Whether they are functions. A layer that is only used in one way may have None for some."""
    return any(map(callable, parts)) and all(part is None or callable(part) for part in parts)


class Custom(Layer):
    """A user's `(init_fn, apply_fn, kernel_fn)`. Its `kernel_fn` maps a `Kernel` to a `Kernel`."""

    functions: tuple[Function, ...]
    name: str
    built: StaticFunction
    """Keeps a layer that is built anew from sharing programs with an older one."""

    def __init__(
        self, init_fn: object, apply_fn: object, kernel_fn: Function, name: str = "Layer"
    ) -> None:
        self._set(
            functions=(init_fn, apply_fn, kernel_fn), name=name, built=StaticFunction(kernel_fn)
        )

    @property
    def _name(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"{self.name}(...)"

    def _function(self, index: int, place: str) -> Function:
        if self.functions[index] is None:
            name = ("init_fn", "apply_fn", "kernel_fn")[index]
            raise NotImplementedError(f"{self._at(place)} has None for its {name}. Give it one.")
        return self.functions[index]

    def _requirements(self) -> Requirements:
        return _requirements_from(self.functions[2])._replace(opaque=True, foreign=True)

    def _init(self, rng: Array, shape: Shapes, place: str) -> tuple[Shapes, PyTree]:
        return self._function(0, place)(rng, shape)

    def _apply(self, params: object, inputs: Inputs, options: Keywords, place: str) -> Inputs:
        return _call(self._function(1, place), (params, inputs), options)

    def _kernel(self, states: States, place: str) -> States:
        who, given = self._at(place), inputs.leaves(states)
        context = given[0].context
        for k in given:
            self._check_layout(k, who)
        kernels = jax.tree.map(lambda k: Kernel(**k.pinned().asdict()), states)
        outputs = inputs.adopted(_call(self._function(2, place), (kernels,), context.keywords))
        results, structure = jax.tree.flatten(outputs, is_leaf=inputs.is_kernel)
        if not results or not all(map(inputs.is_kernel, results)):
            raise TypeError(
                f"The kernel_fn of {who} must return a Kernel or a list of them, but returned a "
                f"{type(outputs).__name__}. End it with `return k.replace(nngp=..., ...)`."
            )
        has_params = True
        for name in ("shape1", "shape2"):
            shapes, has_params = self._finite_shapes(states, name, given[0].nngp.dtype)
            if len(shapes) == len(results):
                results = [k.replace(**{name: s}) for k, s in zip(results, shapes, strict=True)]
        inherited = frozenset().union(*(k.weights for k in given))
        # Its params may be fresh weights, or only scale a Gaussian that it passes on.
        passed = (k.weights for k in given if k.is_gaussian)
        own = frozenset([Draw(who), *(w._replace(certain=False) for ws in passed for w in ws)])
        diagonal = self._requirements().diagonal

        def state(k: Kernel) -> KernelState:
            try:
                dry = inputs.describe_kernel(k, source=f"The Kernel that {who} returned")
            except ValueError as error:
                if not _is_readout(k, given[0]):
                    raise
                flaw = f"{error} Or reduce `cov1` and `cov2` as `nngp` is, or make it the last."
                return KernelState(**k.asdict(), origin=who, context=context, flaw=flaw)
            return input_state.from_kernel(dry, k, given[0].nngp.dtype, True).replace(
                origin=who,
                weights=own if has_params and k.is_gaussian else inherited,
                uncorrelated=all(k.uncorrelated for k in given)
                if diagonal is None
                else diagonal.output == Bool.MAYBE,
                context=context,
            )

        return jax.tree.unflatten(structure, list(map(state, results)))

    def _finite_shapes(
        self, states: States, name: str, dtype: np.dtype
    ) -> tuple[list[Shape], bool]:
        """The shapes of the finite layer's outputs, if it has any, and whether it has params."""
        shapes: list[Shape] = []
        has_params = True
        given = jax.tree.map(lambda k: getattr(k, name), states)
        x = jax.tree.map(lambda k: jax.ShapeDtypeStruct(getattr(k, name), dtype), states)
        options = inputs.leaves(states)[0].context.keywords

        def finite(rng: Array, x: object) -> None:
            nonlocal shapes, has_params
            declared, params = self.functions[0](rng, given)
            shapes = [tuple(map(_size, s)) for s in jax.tree.leaves(declared, is_leaf=_is_shape)]
            has_params = bool(jax.tree.leaves(params))
            own = {key: _part(value, name == "shape2") for key, value in options.items()}
            outputs = _call(
                self.functions[1], (params, x), own | {"rng": rng, "mask_constant": None}
            )
            shapes = [y.shape for y in jax.tree.leaves(outputs)]

        # A layer may exist at infinite width only. The Kernel's own shapes then stand.
        with contextlib.suppress(Exception):
            jax.eval_shape(finite, jax.ShapeDtypeStruct((2,), np.uint32), x)
        return shapes, has_params


def _is_readout(k: Kernel, before: Kernel) -> bool:
    """Whether `nngp` and `ntk` alike lost spatial axes. At a network's end nothing else counts."""
    shape, old = np.shape(k.nngp), before.nngp.shape
    return shape[:2] == old[:2] and len(shape) < len(old) and np.shape(k.ntk) in ((), shape)


def _size(n: int) -> int:
    return n if symbolic.any_in([n]) else int(n)


def _is_shape(value: object) -> bool:
    return isinstance(value, list | tuple) and not any(isinstance(v, list | tuple) for v in value)


def _part(value: object, second: bool) -> object:
    return value[second] if isinstance(value, tuple) and len(value) == 2 else value


def _call(function: Function, args: tuple[object, ...], options: Keywords) -> Any:
    """Calls a user's function with as many of the keywords as it takes."""
    with passing(options):
        return function(*args, **_accepted(function, options))


def _accepted(function: Function, options: Keywords) -> Keywords:
    parameters = inspect.signature(function, follow_wrapped=False).parameters
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return options
    return {name: value for name, value in options.items() if name in parameters}


def _requirements_from(kernel_fn: Function) -> Requirements:
    # `jax.jit` and the like hide a function's requirements, but say what they wrap.
    kernel_fn = inspect.unwrap(kernel_fn, stop=lambda f: hasattr(f, "input_req"))
    if isinstance(kernel_fn, KernelFn):
        return kernel_fn.layer._requirements()
    given: Mapping[str, Any] = getattr(kernel_fn, "input_req", {})
    diagonal = given.get("diagonal_spatial")
    if isinstance(diagonal, bool):
        diagonal = Diagonal(Bool.YES, Bool.YES) if diagonal else ALL_PAIRS
    return Requirements(
        given.get("batch_axis"),
        given.get("channel_axis"),
        Diagonal() if diagonal is None else diagonal,
        full_batch=given.get("diagonal_batch") is False,
    )


def layer(layer_fn: Function) -> Callable[..., Layer]:
    """Decorates a function that returns `(init_fn, apply_fn, kernel_fn)`, to return a layer.

    The `kernel_fn` written maps a `Kernel` to a `Kernel`. The layer's takes arrays too, and `get`
    and all the other options.

    Returns:
        A function that takes the arguments of `layer_fn`, and returns a layer.

    Example:
        >>> @stax.layer
        ... def Times(c):
        ...     return lambda rng, shape: (shape, ()), lambda params, x: c * x, lambda k: c * k
        >>> print(Times(3.0).kernel_fn(np.ones((1, 2)), None, "nngp"))
        [[9.]]
    """
    name = getattr(layer_fn, "__name__", "Layer")

    @functools.wraps(layer_fn)
    def make(*args: object, **kwargs: object) -> Layer:
        made = layer_fn(*args, **kwargs)
        if isinstance(made, Layer):
            return made
        if not isinstance(made, list | tuple) or len(made) != 3 or not is_triple(made):
            raise TypeError(
                f"{name} must return (init_fn, apply_fn, kernel_fn), but returned {made!r}. For "
                "a mask_fn as well, put `@supports_masking(...)` under `@layer`."
            )
        return Custom(made[0], made[1], made[2], name)

    return make


def requires(**static_reqs: int | Diagonal) -> Callable[[Function], Function]:
    """Decorates a `kernel_fn` with what it needs of its input `Kernel`.

    The network computes its input's kernel to suit, and raises a `ValueError` where it cannot.

    Args:
        **static_reqs: Any of `batch_axis` and `channel_axis`; `diagonal_batch=False`; and
            `diagonal_spatial`, as False or a `Diagonal`.

    Returns:
        The decorator. The function that it returns has the keywords as `input_req`.

    Example:
        >>> rule = stax.requires(diagonal_spatial=False)(lambda k: k)
        >>> dict(rule.input_req)
        {'diagonal_spatial': False}
    """

    def decorate(kernel_fn: Function) -> Function:
        def checked(k: object, **kwargs: object) -> object:
            if inputs.is_kernel(k):
                _check(getattr(kernel_fn, "__name__", "kernel_fn"), _requirements_from(checked), k)
            return kernel_fn(k, **_accepted(kernel_fn, kwargs))

        _named_after(kernel_fn, checked)
        checked.input_req = types.MappingProxyType(static_reqs)  # type: ignore[attr-defined]
        return checked

    return decorate


def _check(name: str, needs: Requirements, k: Kernel) -> None:
    wanted: dict[str, int] = {
        axis: getattr(needs, axis) % len(k.shape1)
        for axis in ("batch_axis", "channel_axis")
        if getattr(needs, axis) is not None
    }
    if needs.full_batch:
        wanted["diagonal_batch"] = False
    if needs.diagonal is not None and needs.diagonal.input == Bool.NO and len(k.shape1) > 2:
        wanted["diagonal_spatial"] = False
    for field, value in wanted.items():
        found = getattr(k, field)
        if value != (found % len(k.shape1) if field.endswith("axis") else found):
            raise ValueError(
                f"{name} requires {field}={value}, but its input has {field}={found}. Compute "
                f"the input with `{field}={value}`."
            )


def supports_masking(remask_kernel: bool) -> Callable[[Function], Function]:
    """Decorates a function that returns `(init_fn, apply_fn, kernel_fn[, mask_fn])`, under `layer`.

    Its `apply_fn` then gets plain inputs, with zeros for the hidden entries, and `mask=`.
    `mask_fn(mask, input_shape)` gives the output's mask; without it, that is the input's.

    Args:
        remask_kernel: Whether to zero the covariances of hidden outputs after `kernel_fn`.

    Returns:
        The decorator.

    Example:
        >>> @stax.layer
        ... @stax.supports_masking(remask_kernel=False)
        ... def Same():
        ...     return lambda rng, shape: (shape, ()), lambda params, x: x, lambda k: k
        >>> print(Same().apply_fn((), np.array([[1.0, -9.0]]), mask_constant=-9.0).masked_value)
        [[1. 0.]]
    """

    def decorate(layer_fn: Function) -> Function:
        @functools.wraps(layer_fn)
        def make(*args: object, **kwargs: object) -> tuple[Function, Function, Function]:
            init_fn, apply_fn, kernel_fn, *rest = layer_fn(*args, **kwargs)

            def mask_fn(mask: object, shape: Shapes) -> object:
                return None if not jax.tree.leaves(mask) else rest[0](mask, shape) if rest else mask

            return (
                init_fn,
                _masking_apply(apply_fn, mask_fn),
                _masking_kernel(kernel_fn, mask_fn, remask_kernel),
            )

        return make

    return decorate


def _masking_apply(apply_fn: Function, mask_fn: Function) -> Function:
    def apply(
        params: object, inputs: Inputs, *, mask_constant: float | None = None, **kwargs: object
    ) -> Inputs:
        x, mask = masks.split(inputs, mask_constant)
        outputs = _call(apply_fn, (params, x), kwargs | {"mask": mask})
        return masks.join(outputs, mask_fn(mask, jax.tree.map(np.shape, x)))

    return _named_after(apply_fn, apply)


def _masking_kernel(kernel_fn: Function, mask_fn: Function, remask: bool) -> Function:
    def hide(k: Any, mask1: Any, mask2: Any) -> object:
        if isinstance(k, list | tuple):
            each = [m if isinstance(m, list | tuple) else [m] * len(k) for m in (mask1, mask2)]
            parts = [hide(*part) for part in zip(k, *each, strict=True)]
            return parts if isinstance(k, list) else tuple(parts)
        if remask and mask1 is not None:
            k = k.reverse() if k.is_reversed else k
            return k.replace(**covariance.masked(k, mask1, mask2))
        return k.replace(mask1=mask1, mask2=mask2)

    def kernel(k: object, **kwargs: object) -> object:
        def field(name: str) -> object:
            return jax.tree.map(lambda one: getattr(one, name), k, is_leaf=inputs.is_kernel)

        hidden = [mask_fn(field(f"mask{i}"), field(f"shape{i}")) for i in (1, 2)]
        return hide(_call(kernel_fn, (k,), kwargs), *hidden)

    kernel.input_req = getattr(kernel_fn, "input_req", {})  # type: ignore[attr-defined]
    return _named_after(kernel_fn, kernel)


def _named_after(original: Function, wrapper: Function) -> Function:
    wrapper.__name__ = getattr(original, "__name__", wrapper.__name__)
    return wrapper
