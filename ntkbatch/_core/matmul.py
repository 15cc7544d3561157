"""The precision at which a user's code multiplies matrices."""

import contextlib

import jax


def precision() -> str:
    """The user's choice, or else the dtype's own. JAX would round to TF32 or bfloat16."""
    return jax.config.jax_default_matmul_precision or "highest"  # type: ignore[attr-defined]


def full_precision() -> contextlib.AbstractContextManager[object]:
    return jax.default_matmul_precision(precision())
