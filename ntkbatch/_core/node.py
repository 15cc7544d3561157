"""The immutable pytree that layers, kernel functions and fused operations are made of."""

from collections.abc import Hashable, Iterable
from typing import Any, ClassVar, NoReturn, Self

import jax


class Node:
    """An immutable pytree with an identity hash.

    The fields named in `_children` hold JAX data or other pytrees. Every other field is static
    and must be hashable. Constructors check their arguments and store them with `_set`.
    """

    _children: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        # Not `register_dataclass`: it can give two classes with the same fields equal treedefs,
        # and `jit` then runs one network's program for another.
        jax.tree_util.register_pytree_with_keys(
            cls, cls._flatten_with_keys, cls._unflatten, cls._flatten
        )

    def _set(self, **fields: object) -> None:
        self.__dict__.update(fields)

    def _replace(self, **fields: object) -> Self:
        """A copy with these fields changed, unchecked."""
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, **fields)
        return twin

    def _flatten(self) -> tuple[list[object], object]:
        fields, names = self.__dict__, self._children
        static = tuple(item for item in fields.items() if item[0] not in names)
        return [fields[name] for name in names], (type(self), static)

    def _flatten_with_keys(self) -> tuple[list[tuple[Hashable, object]], object]:
        children, static = self._flatten()
        keys = map(jax.tree_util.GetAttrKey, self._children)
        return list(zip(keys, children, strict=True)), static

    @classmethod
    def _unflatten(cls, static: Any, children: Iterable[object]) -> Self:
        # JAX passes placeholders as children, which a constructor would reject.
        node = object.__new__(cls)
        node.__dict__.update(static[1])
        node.__dict__.update(zip(cls._children, children, strict=True))
        return node

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(
            f"{type(self).__name__} is immutable, so `{name}` cannot be set. Build a new one, or "
            "change its hyperparameters with `jax.tree.map`."
        )

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} is immutable, so `{name}` cannot be deleted.")
