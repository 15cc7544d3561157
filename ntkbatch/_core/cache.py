"""Compiled programs, shared between functions of one structure and freed with the last of them."""

import collections
import weakref
from collections.abc import Hashable
from typing import Any

import jax

from ntkbatch._core.types import TreeDef

_RECENT = 4


class ProgramCache(dict[Hashable, Any]):
    """What has been traced, planned or compiled for one structure. Holds no function or tracer."""


_by_structure: weakref.WeakValueDictionary[Hashable, ProgramCache] = weakref.WeakValueDictionary()
_by_owner: weakref.WeakKeyDictionary[object, ProgramCache] = weakref.WeakKeyDictionary()
# A loop that builds a network, calls it and drops it would otherwise compile on every pass.
_recent: collections.deque[ProgramCache] = collections.deque(maxlen=_RECENT)
_structures: weakref.WeakKeyDictionary[object, TreeDef] = weakref.WeakKeyDictionary()


def structure_of(node: object) -> TreeDef:
    """That of an immutable pytree. Walking a network takes longer than a small kernel does."""
    if node not in _structures:
        _structures[node] = jax.tree.structure(node)
    return _structures[node]


def programs_for(owner: object, structure: Hashable) -> ProgramCache:
    """The cache for `structure`, kept while `owner` lives or while it is among the newest few."""
    programs = _by_owner.get(owner)
    if programs is None:
        programs = _by_structure.get(structure)
        if programs is None:
            programs = _by_structure[structure] = ProgramCache()
            _recent.append(programs)
        _by_owner[owner] = programs
    return programs
