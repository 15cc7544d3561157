"""Notices when a user's function no longer computes what a compiled program does.

Reading the function's constants is quick, and settles most calls. If one of them has changed, the
function is traced again, and only a different jaxpr costs a new program.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, MutableMapping
from typing import Any, TypeVar

import jax

from ntkbatch._core import compat, constants
from ntkbatch._jaxpr import comparison

Result = TypeVar("Result")
Digest = Callable[[], object]
"""Traces the function as it is now, and describes the jaxpr."""
_TREEDEF: Any = type(jax.tree.structure(0))
_CONTAINERS = tuple, list, dict, type(None)


class Watch:
    """Watches `subject`: functions, and the static arguments that they are called with."""

    def __init__(self, subject: object, digest: Digest) -> None:
        self._subject = subject
        before = constants.snapshot(subject)
        self._digest = digest()
        self._snapshot = constants.snapshot(subject)
        self._counts_calls = before != self._snapshot

    def is_unchanged(self, digest: Digest | None) -> bool:
        """Without a `digest`, any change to a constant counts."""
        if constants.snapshot(self._subject) == self._snapshot:
            return True
        with contextlib.suppress(Exception):  # Whatever is wrong will be met again, and reported.
            if digest is not None and digest() == self._digest:
                self._snapshot = constants.snapshot(self._subject)
                return True
        return False

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """Around a call of the function, so that counting or logging its calls is no change."""
        follows = self._counts_calls and self.is_unchanged(None)
        yield
        if follows:
            self._snapshot = constants.snapshot(self._subject)


def static_parts(value: Any) -> list[object]:
    """The functions, classes and other objects in a tree structure, or in tuples of those."""
    if type(value) is _TREEDEF:
        return [
            part for item in (value.node_data(), *value.children()) for part in static_parts(item)
        ]
    if type(value) in (tuple, list):
        return [part for item in value for part in static_parts(item)]
    is_plain = isinstance(value, str | int | float | None) or any(value is c for c in _CONTAINERS)
    return [] if is_plain else [value]


def run_compiled(
    programs: MutableMapping[Hashable, tuple[Watch, Callable[..., Result]]],
    function: Callable[..., Result],
    *args: object,
    probe: Callable[..., object] | None = None,
) -> Result:
    """`jit(function)(*args)`, compiled again if the user's code that it runs has changed.

    `probe` runs the same code of the user's, and may be quicker to trace than `function`.
    """
    leaves, treedef = jax.tree.flatten(args)
    key = treedef, tuple((x.shape, x.dtype) for x in leaves), compat.tracing_context()

    def digest() -> object:
        # JAX keeps a function's jaxprs as long as the function, so each trace needs a new one.
        return comparison.digest(jax.make_jaxpr(lambda *xs: (probe or function)(*xs))(*args))

    entry = programs.get(key)
    if entry is not None and entry[0].is_unchanged(digest):
        return entry[1](*args)
    compiled = jax.jit(functools.wraps(function)(lambda *args: function(*args)))
    result = compiled(*args)
    programs[key] = Watch((function, static_parts(treedef)), digest), compiled
    return result
