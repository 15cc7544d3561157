"""Notices when a user's function no longer computes what a compiled program does.

Reading the function's constants is quick, and settles most calls. If one of them has changed, the
function is traced again, and only a different jaxpr costs a new program.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, MutableMapping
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
    """Watches `subject`: functions that have run before, and their static arguments."""

    def __init__(self, subject: object, digest: Digest) -> None:
        self._subject = subject
        before = constants.of(subject, private=True)
        self._digest = digest()
        after = constants.of(subject, private=True)
        self._logs = {path for path in before if _is_log(before[path], after.get(path))}
        """The paths of what the function changes by running: a count or a record of its calls."""
        self._snapshot = constants.snapshot(subject)

    def is_unchanged(self, digest: Digest | None) -> bool:
        """Without a `digest`, any change to a constant counts."""
        snapshot = constants.snapshot(self._subject)
        if snapshot == self._snapshot or (self._logs and self._differs_in_logs_only(snapshot)):
            return True
        with contextlib.suppress(Exception):  # Whatever is wrong will be met again, and reported.
            if digest is not None and digest() == self._digest:
                self._snapshot = constants.snapshot(self._subject)
                return True
        return False

    def _differs_in_logs_only(self, snapshot: Iterable[tuple[str, Hashable]]) -> bool:
        old, new = dict(self._snapshot), dict(snapshot)
        entries = tuple(f"{path}[" for path in self._logs)
        return all(path.startswith(entries) for path in old.keys() ^ new.keys()) and all(
            old[path] == new[path] for path in (old.keys() & new.keys()) - self._logs
        )


def _is_log(before: object, after: object) -> bool:
    """Whether a constant was counted up or added to. Part of a list may be a setting instead."""
    if isinstance(before, tuple) and isinstance(after, tuple):
        pairs = zip(before, after, strict=False)
        return len(before) < len(after) or (bool(before) and all(_is_log(*pair) for pair in pairs))
    return type(before) is int and type(after) is int and before < after


def static_parts(value: Any) -> list[object]:
    """The functions, classes and other objects in a tree structure, or in tuples of those."""
    if type(value) is _TREEDEF:
        return [
            part for item in (value.node_data(), *value.children()) for part in static_parts(item)
        ]
    if type(value) in (tuple, list):
        return [part for item in value for part in static_parts(item)]
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("ntkbatch."):
        return static_parts(list(vars(value).values()))  # It may hold a library's model.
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
