"""Functions and the models of Flax, Equinox and Keras, behind one way of calling them.

No library is imported here. Whoever has one of its models has imported it already.
"""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from ntkbatch._core.types import PyTree
from ntkbatch._empirical.mixed import Mixed

Method = str | Callable[..., object] | None
Keywords = dict[str, Any]
"""A model's own keyword arguments."""


def library_class(module: str, name: str) -> Any:
    """A class for `isinstance`, which matches nothing if its library has not been imported."""
    return getattr(sys.modules.get(module), name, ())


class Caller:
    """The static part of a model. Equal callers compute the same function."""

    def __call__(
        self, params: PyTree, x: object, keywords: Keywords, rows: frozenset[str]
    ) -> object:
        """The outputs. `rows` names the keywords that have a row for each example."""
        raise NotImplementedError

    def apply(self, params: PyTree, args: tuple[object, ...], keywords: Keywords) -> object:
        """The outputs, for arguments that are not known to be a set of examples."""
        if len(args) != 1:
            raise TypeError(
                f"A model takes one input by position, but got {len(args)}. Name the others."
            )
        return self(params, args[0], keywords, frozenset())

    def complete(self, given: object, own: object) -> object:
        """The tree to call with, from the user's `params` and what the model holds."""
        if given is None:
            raise TypeError("`params` is missing. Pass the parameters at which to take the kernel.")
        return given

    def describe(self, params: PyTree) -> list[tuple[str, bool]]:
        """For each leaf, its name and whether the library regards it as a parameter."""
        variable, described = library_class("flax.nnx", "Variable"), []
        for path, node in jax.tree_util.tree_leaves_with_path(
            params, is_leaf=lambda x: isinstance(x, variable)
        ):
            name = "/".join(map(_key_name, path))
            described += [(name, self._counts(node))] * len(jax.tree.leaves(node))
        return described

    def _counts(self, node: object) -> bool:
        variable, param = (library_class("flax.nnx", name) for name in ("Variable", "Param"))
        return isinstance(node, param) or not isinstance(node, variable)


def _key_name(key: object) -> str:
    return str(next((getattr(key, n) for n in ("key", "name", "idx") if hasattr(key, n)), key))


def _bound(model: object, method: Method) -> Callable[..., object]:
    if method is None or isinstance(method, str):
        return getattr(model, method or "__call__")
    return lambda *args, **kwargs: method(model, *args, **kwargs)


def _takes(function: Callable[..., object], name: str) -> bool:
    return name in inspect.signature(function).parameters


@dataclasses.dataclass(frozen=True, eq=False)
class _Function(Caller):
    f: Callable[..., object]

    def __call__(
        self, params: PyTree, x: object, keywords: Keywords, rows: frozenset[str]
    ) -> object:
        return self.f(params, x, **keywords)

    def apply(self, params: PyTree, args: tuple[object, ...], keywords: Keywords) -> object:
        return self.f(params, *args, **keywords)


@dataclasses.dataclass(frozen=True)
class _Linen(Caller):
    identity: object
    module: Any = dataclasses.field(compare=False)
    method: Method

    def __call__(
        self, params: PyTree, x: object, keywords: Keywords, rows: frozenset[str]
    ) -> object:
        variables = params if "params" in params else {"params": params}
        keywords = dict(keywords)
        if "rng" in keywords and not _takes(self._target, "rng"):
            # Flax draws every stream that it is not given from "params".
            keywords["rngs"] = {"params": keywords.pop("rng"), **keywords.get("rngs", {})}
        apply = functools.partial(self.module.apply, variables, x, method=self.method, **keywords)
        if keywords.get("mutable", False) is not False:
            return apply()[0]
        try:  # Not mutable at first: some modules take that as the sign of training mode.
            return apply()
        except library_class("flax.errors", "ModifyScopeVariableError"):
            return apply(mutable=[name for name in variables if name != "params"])[0]

    @property
    def _target(self) -> Callable[..., object]:
        return self.method if callable(self.method) else _bound(self.module, self.method)

    def complete(self, given: object, own: object) -> object:
        if not isinstance(given, Mapping):
            raise TypeError(
                f"`params` must be the variables from `module.init`, not {type(given).__name__}."
            )
        return given

    def describe(self, params: PyTree) -> list[tuple[str, bool]]:
        bare = "params" not in params
        return [(name, bare or name.startswith("params/")) for name, _ in super().describe(params)]


@dataclasses.dataclass(frozen=True)
class _Nnx(Caller):
    graph: object
    method: Method

    def __call__(
        self, params: PyTree, x: object, keywords: Keywords, rows: frozenset[str]
    ) -> object:
        return _bound(sys.modules["flax.nnx"].merge(self.graph, params), self.method)(x, **keywords)

    def complete(self, given: object, own: object) -> object:
        nnx = sys.modules["flax.nnx"]
        if given is None:
            return own
        if not isinstance(given, nnx.Module | nnx.State):
            raise TypeError(
                "`params` must be None, a module like this one, or an `nnx.State` of it, not "
                f"{type(given).__name__}."
            )
        merged = nnx.merge_state(own, given if isinstance(given, nnx.State) else nnx.state(given))
        if len(jax.tree.leaves(merged)) != len(jax.tree.leaves(own)):
            raise ValueError("`params` holds variables that the module does not have.")
        return merged

    def _counts(self, node: object) -> bool:
        return isinstance(node, sys.modules["flax.nnx"].Param)


@dataclasses.dataclass(frozen=True)
class _Equinox(Caller):
    method: Method

    def __call__(
        self, params: PyTree, x: object, keywords: Keywords, rows: frozenset[str]
    ) -> object:
        function, shared = _bound(params, self.method), dict(keywords)
        mapped = {name: shared.pop(name) for name in rows}
        if "rng" in shared and not _takes(function, "rng"):
            mapped["key"] = jax.random.split(shared.pop("rng"), jax.tree.leaves(x)[0].shape[0])
        return jax.vmap(lambda one, own: function(one, **own, **shared))(x, mapped)

    def complete(self, given: object, own: object) -> object:
        if given is None:
            return own
        if type(given) is not type(own):
            raise TypeError(
                f"`params` must be None or a {type(own).__name__}, not {type(given).__name__}."
            )
        # What `eqx.partition` left out comes from the model.
        return sys.modules["equinox"].combine(given, own)


@dataclasses.dataclass(frozen=True)
class _Keras(Caller):
    identity: object
    model: Any = dataclasses.field(compare=False)
    method: Method
    trainable: tuple[str, ...]

    def __call__(
        self, params: PyTree, x: object, keywords: Keywords, rows: frozenset[str]
    ) -> object:
        variables = [*self.model.trainable_variables, *self.model.non_trainable_variables]
        with sys.modules["keras"].StatelessScope(list(zip(variables, params, strict=True))):
            return _bound(self.model, self.method)(x, **keywords)

    def complete(self, given: object, own: PyTree) -> object:
        if given is None:
            return own
        count = len(self.trainable)
        if not isinstance(given, list | tuple) or len(given) != count:
            raise ValueError(
                f"`params` must be None, or a list of {count} arrays that stand for the model's "
                "`trainable_variables`."
            )
        return [*given, *own[count:]]

    def describe(self, params: PyTree) -> list[tuple[str, bool]]:
        fixed = len(params) - len(self.trainable)
        return [(name, True) for name in self.trainable] + [("", False)] * fixed


class Model:
    """A caller and the arrays that the model holds, as a pytree.

    The models of NNX and Keras change as they train, so they are read again for every call.
    """

    def __init__(self, f: object, method: Method = None) -> None:
        self._read = _reader(f, method)

    def read(self) -> tuple[Caller, Mixed]:
        return self._read()

    def _flatten(self) -> tuple[tuple[Mixed], Caller]:
        caller, own = self.read()
        return (own,), caller

    @classmethod
    def _unflatten(cls, caller: Caller, children: Sequence[Mixed]) -> "Model":
        model = object.__new__(cls)
        model._read = _Unchanging(caller, *children)
        return model


jax.tree_util.register_pytree_node(Model, Model._flatten, Model._unflatten)


@dataclasses.dataclass(frozen=True)
class _Unchanging:
    caller: Caller
    own: Mixed

    def __call__(self) -> tuple[Caller, Mixed]:
        return self.caller, self.own


def _reader(f: object, method: Method) -> Callable[[], tuple[Caller, Mixed]]:
    kinds = ("flax.linen", "Module"), ("flax.nnx", "Module"), ("equinox", "Module")
    linen, nnx, equinox, keras = (
        isinstance(f, library_class(*kind)) for kind in (*kinds, ("keras", "Layer"))
    )
    if not (linen or nnx or equinox or keras):
        return _Unchanging(_function(f, method), Mixed(None))
    if inspect.ismethod(method):  # `model.encode` is bound to the model, and not to our copy.
        method = method.__func__
    if not callable(method) and not callable(getattr(type(f), method or "__call__", None)):
        raise ValueError(
            f"{type(f).__name__} has no method {method or '__call__'!r}. Name one with `method=`."
        )
    if linen:
        return _Unchanging(_Linen(f if _is_hashable(f) else object(), f, method), Mixed(None))
    if equinox:
        return _Unchanging(_Equinox(method), Mixed(f))
    if nnx:
        return functools.partial(_read_nnx, f, method)
    return functools.partial(_read_keras, f, method, object())


def _function(f: object, method: Method) -> Caller:
    if not callable(f):
        raise TypeError(
            "`f` must be a function `f(params, x)`, such as a network's `apply_fn`, or a model of "
            f"Flax, Equinox or Keras, not {type(f).__name__}."
        )
    if method is not None:
        raise ValueError("`method=` picks a method of a model, but `f` is a plain function.")
    return _Function(f)


def _is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _read_nnx(module: object, method: Method) -> tuple[Caller, Mixed]:
    graph, state = sys.modules["flax.nnx"].split(module)
    return _Nnx(graph, method), Mixed(state)


def _read_keras(model: Any, method: Method, identity: object) -> tuple[Caller, Mixed]:
    backend = sys.modules["keras"].backend.backend()
    if backend != "jax":
        raise ValueError(
            f"Keras runs on {backend}. Set KERAS_BACKEND=jax before it is first imported."
        )
    if not model.built:
        raise ValueError("The Keras model has no weights yet. Call it once, or `build` it.")
    trainable = model.trainable_variables
    values = [variable.value for variable in (*trainable, *model.non_trainable_variables)]
    return _Keras(identity, model, method, tuple(v.path for v in trainable)), Mixed(values)
