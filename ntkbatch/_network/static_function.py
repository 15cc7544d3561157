"""A user's function as a static field of a layer."""

import sys
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class StaticFunction(Generic[T]):
    """Equal only to itself, so that a layer built anew is traced anew.

    The function may read a variable that has changed since, whatever its own `==` says. Only those
    of Python and JAX themselves are known not to, and share programs between layers.
    """

    def __init__(self, function: Callable[..., T]) -> None:
        self.function = function
        module = str(getattr(function, "__module__", ""))
        exported = getattr(sys.modules.get(module), str(getattr(function, "__name__", "")), None)
        self._is_pure = exported is function and module.partition(".")[0] in ("builtins", "jax")

    def __call__(self, *args: object) -> T:
        return self.function(*args)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StaticFunction) and hash(other) == hash(self)

    def __hash__(self) -> int:
        return id(self.function if self._is_pure else self)

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", None) or repr(self.function)
