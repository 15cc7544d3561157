"""Steps that change no value, and steer how JAX types or XLA compiles a program."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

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
