"""Exporting a function for sets of any size."""

import jax
import jax.export

from ntkbatch._backends.cuda import gpu
from ntkbatch._backends.native import library


def like(x, size, axis=0):
    """The type of `x`, with another length along one axis."""
    return jax.ShapeDtypeStruct((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype)


def exported(function, *sets):
    """With a symbol of its own for the first axis of each set."""
    sizes = jax.export.symbolic_shape("rows, columns, values")
    program = jax.export.export(jax.jit(function))(*map(like, sets, sizes))
    assert_portable(program)
    return program.call


def assert_portable(program):
    text = program.mlir_module()
    assert f"@{library.TARGET}" not in text
    assert f"@{gpu.TARGET}" not in text
    assert "callback" not in "".join(line for line in text.splitlines() if "custom_call" in line)
