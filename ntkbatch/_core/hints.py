"""Steps that change no value, and steer how JAX types or XLA compiles a program."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from ntkbatch._core import compat

T = TypeVar("T")


@jax.custom_jvp
def stored(array: jax.Array) -> jax.Array:
    """`array`, written to memory if several steps read it.

    XLA repeats cheap steps inside each of their readers, and on a CPU does not vectorize them
    inside a padding. It never repeats a division, and cannot tell that this one changes nothing.
    """
    return array / jnp.where(array == np.inf, 2, 1).astype(array.dtype)


@stored.defjvp
def _stored_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return stored(*primals), tangents[0]


def vary_like(carry: T, sources: object) -> T:
    """Under `shard_map`, a loop's carry must vary from the start over every axis it ever will.

    A choice between two equal arrays tells JAX so, and XLA removes it.
    """
    leaves = jax.tree.leaves(lax.stop_gradient(sources))
    either = sum(jnp.ravel(leaf)[0] for leaf in leaves) > 0
    return jax.tree.map(lambda array: lax.select(either, array, array), carry)


def at_run_time(array: jax.Array) -> jax.Array:
    """`array`, which XLA takes as unknown even if it is a constant of the program.

    XLA evaluates steps on constants while it compiles, at microseconds for each entry.
    """
    return _at_run_time_p.bind(array)


# Older JAX can neither map nor differentiate a barrier, and a tangent needs none.
_at_run_time_p = Primitive("ntkbatch_at_run_time")
_at_run_time_p.def_impl(lambda array: array)
_at_run_time_p.def_abstract_eval(lambda array: array)
mlir.register_lowering(_at_run_time_p, mlir.lower_fun(lax.optimization_barrier, False))
ad.primitive_jvps[_at_run_time_p] = lambda primals, tangents: (at_run_time(*primals), *tangents)
compat.register_batching(_at_run_time_p, lambda operands, axes: (at_run_time(*operands), axes[0]))
compat.allow_in_shard_map(_at_run_time_p)
