"""Plain JAX as a `Backend`: one rolled loop over blocks of pairs."""

import math

import jax
import jax.numpy as jnp

from ntkbatch._backends.protocol import Speed, Workload
from ntkbatch._backends.xla import blocks, input_kernel
from ntkbatch._backends.xla.block_state import BlockState
from ntkbatch._backends.xla.interpreter import Pooled, joined, results_of, run
from ntkbatch._core import symbolic
from ntkbatch._core.hints import vary_like
from ntkbatch._core.types import Shape
from ntkbatch._program import structure, units
from ntkbatch._program.ops import Program

# Entries of one array over a block of pairs. A CPU keeps a few such arrays in its cache; an
# accelerator needs enough of them to hide the launch of each kernel.
_CPU_ENTRIES = 2**18
_ACCELERATOR_ENTRIES = 2**24
# One operation on one float32 entry of the NNGP, on one CPU core, roughly.
_ENTRY_SECONDS = 1e-9
_MULTIPLY_SECONDS = 1.5e-11


_Side = tuple[input_kernel.Examples, Pooled]


class XlaBackend:
    name = "xla"
    portable = True

    def is_automatic(self, platform: str) -> bool:
        return True

    def obstacle(self, program: Program, workload: Workload) -> str | None:
        return None

    def speed(self, program: Program, workload: Workload) -> Speed:
        spatial = workload.example_shape[:-1]
        entries = structure.entries_visited(program, spatial) * (1.5 if workload.ntk else 1)
        seconds = entries * _ENTRY_SECONDS + math.prod(workload.example_shape) * _MULTIPLY_SECONDS
        return Speed(seconds * workload.dtype.itemsize / 4, 1 if spatial else 16)

    def kernels(
        self, program: Program, x1: jax.Array, x2: jax.Array | None, *, ntk: bool, platform: str
    ) -> tuple[jax.Array, jax.Array | None]:
        program, x1, x2 = units.plain(program, x1, x2, ntk)
        return _kernels(structure.fold(program, x1.shape[1:-1], x1.dtype), x1, x2, ntk, platform)

    def variances(self, program: Program, x: jax.Array, *, platform: str) -> jax.Array:
        program, x, _ = units.plain(program, x, None, False)
        return _variances(structure.fold(program, x.shape[1:-1], x.dtype), x, platform)


def _kernels(
    program: Program, x1: jax.Array, x2: jax.Array | None, ntk: bool, platform: str
) -> tuple[jax.Array, jax.Array | None]:
    spatial = x1.shape[1:-1]
    pairs = _pairs_per_block(program, x1, platform)
    n1, n2 = x1.shape[0], (x1 if x2 is None else x2).shape[0]
    if x2 is not None and not spatial and not symbolic.any_in((n1, n2)) and n2 < n1:
        # Without positions, it is the second examples that fill the vector lanes.
        return jax.tree.map(jnp.matrix_transpose, _kernels(program, x2, x1, ntk, platform))

    pooled = None
    if structure.activates_after_pool(program):
        both = input_kernel.examples(x1 if x2 is None else jnp.concatenate([x1, x2]))
        pooled = blocks.over_examples(
            lambda one: _alone(program, one, spatial, platform)[1], both, pairs
        )
    first = input_kernel.examples(x1), jax.tree.map(lambda q: q[:n1], pooled)
    second = (
        None if x2 is None else (input_kernel.examples(x2), jax.tree.map(lambda q: q[n1:], pooled))
    )

    def block(first: _Side, second: _Side) -> tuple[jax.Array, jax.Array | None]:
        pooled = jax.tree.map(_side_by_side, first[1], second[1])
        state, _, read = run(
            program,
            input_kernel.initial(program, first[0], second[0], spatial, ntk, platform),
            pooled,
        )
        finite = _finite(first[0])[:, None] & _finite(second[0])[None, :]
        results = joined([*read, results_of(state)])
        return jax.tree.map(
            lambda k: jnp.where(finite[None], k, jnp.nan).reshape(*outputs, *finite.shape), results
        )

    outputs = (count + 1,) if (count := structure.readouts(program)) else ()
    zeros = jnp.zeros((*outputs, n1, n2), x1.dtype)
    blank = vary_like((zeros, zeros if ntk else None), (program, x1, x2))
    # Each block copies its inputs, which outweigh its pairs if it is long and thin.
    shape = blocks.block_shape(
        n1, n2, pairs, longest=16 * _entries(platform) // math.prod(x1.shape[1:])
    )
    return blocks.over_pairs(block, first, second, blank, shape)


def _variances(program: Program, x: jax.Array, platform: str) -> jax.Array:
    examples = input_kernel.examples(x)
    variances = blocks.over_examples(
        lambda one: _alone(program, one, x.shape[1:-1], platform)[0].nngp[0, 0, 0],
        examples,
        _pairs_per_block(program, x, platform),
    )
    return jnp.where(_finite(examples), variances, jnp.nan)


def _alone(
    program: Program, example: input_kernel.Examples, spatial: Shape, platform: str
) -> tuple[BlockState, Pooled]:
    one = jax.tree.map(lambda array: array[None], example)
    state = input_kernel.initial(program, one, None, spatial, ntk=False, platform=platform)
    return run(program, state, None)[:2]


def _side_by_side(first: jax.Array, second: jax.Array) -> jax.Array:
    """Two arrays (n, *loops, 1, P) from `_alone`, as one (*loops, n1 + n2, P)."""
    return jnp.moveaxis(jnp.concatenate([first, second])[..., 0, :], 0, -2)


def _pairs_per_block(program: Program, x: jax.Array, platform: str) -> int:
    entries = math.prod(x.shape[1:-1]) ** (2 if structure.pools(program) else 1)
    # A block holds the results of all its readouts, which may outweigh its few working arrays.
    return _entries(platform) // max(entries, structure.readouts(program) // 4)


def _entries(platform: str) -> int:
    return _CPU_ENTRIES if platform == "cpu" else _ACCELERATOR_ENTRIES


def _finite(examples: input_kernel.Examples) -> jax.Array:
    return jnp.all(jnp.isfinite(examples.variance), axis=1)
