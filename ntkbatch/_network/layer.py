"""What every layer is: a pytree that unpacks to `(init_fn, apply_fn, kernel_fn)`."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, ClassVar, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from ntkbatch._core import arrays
from ntkbatch._core.spelling import check_keywords, check_near_misses
from ntkbatch._core.types import PyTree, Shape
from ntkbatch._network import options
from ntkbatch._network.kernel_fn import KernelFn
from ntkbatch._network.masks import Inputs
from ntkbatch._network.rule import KernelRule
from ntkbatch._network.state import Keywords
from ntkbatch.typing import ApplyFn, InitFn

Shapes: TypeAlias = Shape | Sequence["Shapes"]
Params: TypeAlias = Sequence[Array | None]
"""Those of one layer. None stands for an absent bias."""


class Layer(KernelRule):
    """A layer or a whole network. A subclass adds `_init` and `_apply` for the finite network."""

    __slots__ = ("_functions",)  # Outside `__dict__`, so no part of the pytree.
    _functions: tuple[InitFn, ApplyFn, KernelFn]
    _retired: ClassVar[tuple[str, ...]] = ()
    """Keywords of older releases of neural-tangents, which it accepts to no effect."""

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if "__init__" in vars(cls):
            cls.__init__ = _with_suggestions(cls.__init__)  # type: ignore[method-assign]

    def _init(self, rng: Array, shape: Shapes, place: str) -> tuple[Shapes, PyTree]:
        raise NotImplementedError

    def _apply(self, params: PyTree, inputs: Inputs, options: Keywords, place: str) -> Inputs:
        raise NotImplementedError

    @property
    def init_fn(self) -> InitFn:
        """`init_fn(rng, input_shape)` gives the finite network's `(output_shape, params)`."""
        return self[0]

    @property
    def apply_fn(self) -> ApplyFn:
        """`apply_fn(params, inputs)` gives the finite network's outputs."""
        return self[1]

    @property
    def kernel_fn(self) -> KernelFn:
        """`kernel_fn(x1, x2, get)` gives the infinite network's kernels."""
        return self[2]

    def _init_fn(self, rng: Array, input_shape: Shapes) -> tuple[Shapes, PyTree]:
        return self._init(rng, input_shape, "")

    def _apply_fn(
        self,
        params: PyTree,
        inputs: object,
        *,
        mask_constant: float | None = None,
        **kwargs: object,
    ) -> Inputs:
        known = "mask_constant", "pattern", "rng"
        options.check_names("apply_fn", kwargs, known, self, _refuse_near_misses)
        examples = arrays.as_examples(inputs, "inputs", self._nesting(None) == 0)
        examples = jax.tree.map(_loaded, examples)
        keywords = kwargs | {"mask_constant": options.checked_mask_constant(mask_constant)}
        return self._apply(params, examples, keywords, "")

    def __getitem__(self, index: int | slice) -> Any:
        if not hasattr(self, "_functions"):
            # They refer to a copy: a cycle would keep tracers and programs until a collection.
            twin = self._replace()
            finite = (_named(method, self._name) for method in (twin._init_fn, twin._apply_fn))
            object.__setattr__(self, "_functions", (*finite, KernelFn(twin)))
        return self._functions[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self[:])

    def __len__(self) -> int:
        return 3

    def __getstate__(self) -> dict[str, object]:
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


def _refuse_near_misses(who: str, given: Collection[str], known: Collection[str]) -> None:
    """Others pass, since training loops give such keywords as `train=` to any model."""
    words = {name.partition("_")[0] for name in known}
    check_keywords(who, [name for name in given if name.partition("_")[0] in words], known)
    check_near_misses(who, given, known)


def _named(method: Callable[..., object], name: str) -> Callable[..., object]:
    function = functools.partial(method)
    vars(function)["__name__"] = name
    return function


def method_of(function: object) -> object:
    """The method behind a layer's `init_fn` or `apply_fn`. Any other function stays as it is."""
    if isinstance(function, functools.partial) and not (function.args or function.keywords):
        return function.func
    return function


def _loaded(x: object) -> Array:
    """Integers stay so, for a user's embedding, unless JAX's would wrap around."""
    array = arrays.in_memory(x)
    return jnp.asarray(array, float if arrays.wraps_around(array) else None)


def _show(value: object) -> str:
    return str(value) if arrays.is_array(value) else repr(value)


def _with_suggestions(init: Callable[..., None]) -> Callable[..., None]:
    parameters = list(inspect.signature(init).parameters.values())[1:]
    known = [p.name for p in parameters if p.kind is not p.VAR_POSITIONAL]

    @functools.wraps(init)
    def checked(self: Layer, *args: object, **kwargs: object) -> None:
        kwargs = {name: value for name, value in kwargs.items() if name not in self._retired}
        check_keywords(type(self).__name__, kwargs, known)
        init(self, *args, **kwargs)

    return checked
