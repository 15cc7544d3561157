"""Taking some of a list of values by a list of flags, and putting them back."""

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")


def pick(which: Sequence[bool], values: Sequence[T]) -> list[T]:
    return [value for chosen, value in zip(which, values, strict=True) if chosen]


def drop(which: Sequence[bool], values: Sequence[T]) -> list[T]:
    return pick([not chosen for chosen in which], values)


def merge(which: Sequence[bool], picked: Sequence[T], dropped: Sequence[U]) -> list[T | U]:
    """The inverse of `pick` and `drop`."""
    first, second = iter(picked), iter(dropped)
    return [next(first) if chosen else next(second) for chosen in which]


def substitute(which: Sequence[bool], picked: Sequence[T], values: Sequence[U]) -> list[T | U]:
    """`values`, with `picked` in the places that `which` marks."""
    return merge(which, picked, drop(which, values))
