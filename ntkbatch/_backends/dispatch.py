"""The table of backends: chooses one for a program, and runs the one chosen."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax import Array

from ntkbatch._backends import fallback
from ntkbatch._backends.cuda.backend import CudaBackend
from ntkbatch._backends.culprit import Origins, culprit
from ntkbatch._backends.derivatives import Forms, gradients_of, reversible
from ntkbatch._backends.native.backend import NativeBackend
from ntkbatch._backends.protocol import Backend, Cotangents, Workload
from ntkbatch._backends.xla.backend import XlaBackend
from ntkbatch._core.types import TreeDef
from ntkbatch._program import structure
from ntkbatch._program.ops import Program

PORTABLE: Backend = XlaBackend()
"""It runs every program, on any device."""
BACKENDS: dict[str, Backend] = {
    backend.name: backend for backend in (NativeBackend(), CudaBackend(), PORTABLE)
}
"""The fastest first."""


class Choice(NamedTuple):
    backend: Backend
    reason: str
    declined: tuple[str, ...] = ()
    """Why each faster one cannot serve."""


def choose(program: Program, workload: Workload, asked: str, origins: Origins) -> Choice:
    """The backend that is asked for by name, or under "auto" the fastest that can run `program`."""
    if asked != "auto":
        backend = BACKENDS[asked]
        if obstacle := backend.obstacle(program, workload):
            raise refusal(asked, obstacle, culprit(backend, program, workload, obstacle, origins))
        return Choice(backend, f'backend="{asked}" was asked for.')
    declined = []
    for backend in BACKENDS.values():
        if not backend.is_automatic(workload.platform):
            continue
        if not (obstacle := backend.obstacle(program, workload)):
            break
        who = culprit(backend, program, workload, obstacle, origins)
        declined.append(f'{who} rules out "{backend.name}". {obstacle}' if who else obstacle)
    reason = " ".join([f'"{backend.name}" is the fastest that can serve.', *declined])
    return Choice(backend, reason, tuple(declined))


def refusal(backend: str, obstacle: str, who: str | None = None) -> ValueError:
    return ValueError(
        f'backend="{backend}" cannot serve {who or "this call"}: {obstacle.rstrip(".")}. Pass '
        'backend="auto" to use the fastest one that can.'
    )


def kernels(
    program: Program, x1: Array, x2: Array | None, *, backend: str, ntk: bool, platform: str
) -> tuple[Array, Array | None]:
    """`Backend.kernels`, under any transform."""
    own = BACKENDS[backend]
    results = _everywhere(
        own,
        lambda b: functools.partial(b.kernels, ntk=ntk, platform=platform),
        own.backward.kernels if own.backward else None,
        program,
        x1,
        x2,
    )
    return results[0], results[1] if ntk else None


def variances(program: Program, x: Array, *, backend: str, platform: str) -> Array:
    """`Backend.variances`, under any transform."""
    own = BACKENDS[backend]
    return _everywhere(
        own,
        lambda b: functools.partial(b.variances, platform=platform),
        own.backward.variances if own.backward else None,
        program,
        x,
    )[0]


def _everywhere(
    backend: Backend,
    method: Callable[[Backend], Callable[..., object]],
    gradients: Callable[..., list[Array]] | None,
    program: Program,
    *inputs: Array | None,
) -> list[Array]:
    """The arrays that a backend's method gives. The portable one does what it cannot do itself."""
    tree: TreeDef
    operands, tree = jax.tree.flatten((program, *inputs))
    is_tabulated = bool(structure.tables(program))

    def on(backend: Backend, *leaves: Array) -> list[Array]:
        return jax.tree.leaves(method(backend)(*tree.unflatten(leaves)))

    if backend.portable:
        return on(backend, *operands)
    own, portable = functools.partial(on, backend), functools.partial(on, PORTABLE)

    def values(*leaves: Array) -> list[Array]:
        found = own(*leaves)
        return fallback.where_missing(found, lambda: portable(*leaves)) if is_tabulated else found

    def pullback(leaves: Sequence[Array], given: Cotangents) -> list[Array]:
        assert gradients is not None
        found = gradients(*tree.unflatten(leaves), given)
        exact = functools.partial(gradients_of, portable, leaves, given)
        return fallback.where_missing(found, exact) if is_tabulated else found

    return fallback.call(values, Forms(portable, gradients and reversible(own, pullback)), operands)
