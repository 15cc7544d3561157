"""The `get` argument: which fields of a kernel the caller wants, and in what container."""

import collections
import functools
from collections.abc import Sequence
from typing import Any, cast

from ntkbatch._core.kernel import FIELDS
from ntkbatch._core.spelling import suggestion

Get = str | tuple[str, ...] | None


def canonical(get: object, known: Sequence[str] = FIELDS) -> Get:
    """`get` checked and lower-cased, with a list made a tuple so that it can be hashed."""
    if get is None:
        return None
    asked = (get,) if isinstance(get, str) else get
    if not isinstance(asked, list | tuple) or not all(isinstance(name, str) for name in asked):
        raise TypeError(
            f"`get` must be None, a name such as 'ntk', or a tuple of names, but is {get!r}."
        )
    if not get:
        raise ValueError("`get` is empty. Name a field, such as 'ntk', or pass None for all.")
    names = tuple(name.lower() for name in asked)
    if len(set(names)) < len(names):
        raise ValueError(f"`get` names a field twice: {get!r}. Name each once.")
    for name in names:
        if name not in known:
            raise KeyError(f"`get` names {name!r}, which is no field. {suggestion(name, known)}")
    return names[0] if isinstance(get, str) else names


def names_in(get: Get, known: Sequence[str] = FIELDS) -> tuple[str, ...]:
    """The fields that a canonical `get` asks for."""
    if get is None:
        return tuple(known)
    return (get,) if isinstance(get, str) else get


def select(kernel: object, get: Get, type_name: str = "AnalyticKernel") -> Any:
    """The kernel itself, one of its fields, or a namedtuple of fields in the order asked."""
    if get is None:
        return kernel
    if isinstance(get, str):
        return getattr(kernel, get)
    return named_tuple(type_name, get)(*(getattr(kernel, name) for name in get))


@functools.cache
def named_tuple(type_name: str, fields: tuple[str, ...]) -> Any:
    """One class for each name and fields, so that results of separate calls are equal trees."""
    cls = cast(Any, collections.namedtuple(type_name, fields))
    # Pickle finds a class by its name in a module, which these don't have.
    cls.__reduce__ = lambda self: (_rebuild, (type_name, fields, tuple(self)))
    return cls


def _rebuild(type_name: str, fields: tuple[str, ...], values: tuple[object, ...]) -> object:
    return named_tuple(type_name, fields)(*values)
