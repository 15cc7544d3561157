"""The table of backends: chooses one for a program, and runs the one chosen."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from ntkbatch._backends import fallback
from ntkbatch._backends.cuda.backend import CudaBackend
from ntkbatch._backends.culprit import Origins, culprit
from ntkbatch._backends.native.backend import NativeBackend
from ntkbatch._backends.protocol import Backend, Workload
from ntkbatch._backends.xla.backend import XlaBackend
from ntkbatch._core.sameness import pin
from ntkbatch._core.types import PyTree, TreeDef
from ntkbatch._program import structure
from ntkbatch._program.ops import Program

T = TypeVar("T")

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
    run = _everywhere(backend, lambda b: functools.partial(b.kernels, ntk=ntk, platform=platform))
    return run(program, x1, x2)


def variances(program: Program, x: Array, *, backend: str, platform: str) -> Array:
    """`Backend.variances`, under any transform."""
    run = _everywhere(backend, lambda b: functools.partial(b.variances, platform=platform))
    return run(program, x)


def _everywhere(name: str, method: Callable[[Backend], Callable[..., T]]) -> Callable[..., T]:
    """A backend's method. The portable one gives its derivatives, and replaces it in an export."""
    own, portable = method(BACKENDS[name]), method(PORTABLE)
    if BACKENDS[name].portable:
        return own

    def primal(program: Program, *args: object) -> T:
        results = own(program, *args)
        if structure.tables(program):
            results = fallback.where_missing(results, lambda: portable(program, *args))
        return fallback.unless_exported(results, portable, program, *args)

    function = jax.custom_jvp(primal)

    def jvp(primals: PyTree, tangents: PyTree) -> tuple[T, T]:
        tree: TreeDef
        values, tree = jax.tree.flatten(primals)
        moving = {
            index: tangent
            for index, tangent in enumerate(tree.flatten_up_to(tangents))
            if not isinstance(tangent, jax.custom_derivatives.SymbolicZero)
        }

        def of_moving(changed: dict[int, Array]) -> T:
            return portable(*tree.unflatten(changed.get(i, v) for i, v in enumerate(values)))

        value, slope = jax.jvp(of_moving, ({i: jnp.asarray(values[i]) for i in moving},), (moving,))
        # Reverse mode recomputes each block anyway, so XLA's own values are then dead code.
        return jax.tree.map(pin, value, primal(*lax.stop_gradient(primals))), slope

    function.defjvp(jvp, symbolic_zeros=True)
    return function
