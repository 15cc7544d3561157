"""A call to the host from traced code, which knows the index of each value under `vmap`.

`jax.debug.callback` does not, and `vmap` puts a copy of it in the program for every value.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from jax.typing import ArrayLike

from ntkbatch._core import compat

Listener: TypeAlias = Callable[[tuple[int, ...], list[np.ndarray], list[bool]], None]
"""Takes the index along the mapped axes, the values there, and whether each of them is mapped."""
_Levels: TypeAlias = tuple[tuple[int | None, ...], ...]
"""For each `vmap`, from the outermost, the axis of each operand."""


def call(listener: Listener, due: ArrayLike, values: Sequence[ArrayLike]) -> None:
    """Calls `listener` when the program runs, wherever `due` is true."""
    _callback_p.bind(due, *values, listener=listener, levels=())


def _run(*operands: ArrayLike, listener: Listener, levels: _Levels) -> list[Array]:
    mapped = [any(axes[place] is not None for axes in levels) for place in range(len(operands))]

    def visit(index: tuple[int, ...], arrays: list[np.ndarray]) -> None:
        if not arrays[0].any():
            return
        if len(index) == len(levels):
            listener(index, arrays[1:], mapped[1:])
            return
        pairs = list(zip(arrays, levels[len(index)], strict=True))
        for i in range(next(x.shape[axis] for x, axis in pairs if axis is not None)):
            visit((*index, i), [x if axis is None else x.take(i, axis) for x, axis in pairs])

    if np.asarray(operands[0]).any():
        visit((), list(map(np.asarray, operands)))
    return []


def _lowered(due: Array, *values: Array, listener: Listener, levels: _Levels) -> list[Array]:
    def run(*operands: ArrayLike) -> None:
        _run(*operands, listener=listener, levels=levels)

    lax.cond(due.any(), lambda: jax.debug.callback(run, due, *values), lambda: None)
    return []


def _batched(
    operands: Sequence[Array], axes: Sequence[int | None], *, listener: Listener, levels: _Levels
) -> tuple[list[Array], list[int]]:
    return _callback_p.bind(*operands, listener=listener, levels=(tuple(axes), *levels)), []


@functools.cache
def _effects() -> object:
    return jax.make_jaxpr(lambda: jax.debug.callback(print))().effects


_callback_p = Primitive("ntkbatch_callback")
_callback_p.multiple_results = True
_callback_p.def_impl(_run)
_callback_p.def_effectful_abstract_eval(lambda *_, **params: ([], _effects()))
compat.register_batching(_callback_p, _batched)
ad.primitive_jvps[_callback_p] = lambda primals, _, **params: (
    _callback_p.bind(*primals, **params),
    [],
)
mlir.register_lowering(_callback_p, mlir.lower_fun(_lowered))
compat.allow_in_shard_map(_callback_p)
