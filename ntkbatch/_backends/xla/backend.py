"""Plain JAX as a `Backend`: one rolled loop over blocks of pairs."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ntkbatch._backends.protocol import BackwardPass, Speed, Workload
from ntkbatch._backends.xla import blocks, input_kernel
from ntkbatch._backends.xla.block_state import BlockState
from ntkbatch._backends.xla.interpreter import Pooled, joined, results_of, run
from ntkbatch._core import sameness, symbolic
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


class _Side(NamedTuple):
    """One set. Every array has a leading axis of examples."""

    examples: input_kernel.Examples
    masks: jax.Array | None
    numbers: jax.Array | None
    """Their places in the set, which only Dropout reads."""
    pooled: Pooled = None

    @classmethod
    def of(cls, program: Program, x: jax.Array) -> "_Side":
        numbers = lax.iota(np.int32, x.shape[0]) if structure.drops(program) else None
        if not (count := structure.mask_channels(program)):
            return cls(input_kernel.examples(x), None, numbers)
        masks = lax.stop_gradient(x[..., -count:]).reshape(
            x.shape[0], math.prod(x.shape[1:-1]), count
        )
        return cls(input_kernel.examples(x[..., :-count]), masks.swapaxes(1, 2), numbers)


class XlaBackend:
    name = "xla"
    portable = True
    backward: BackwardPass | None = None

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
        both = _Side.of(program, x1 if x2 is None else jnp.concatenate([x1, x2]))
        pooled = blocks.over_examples(
            lambda one: _alone(program, one, spatial, platform)[1], both, pairs
        )
    first = _Side.of(program, x1)._replace(pooled=jax.tree.map(lambda q: q[:n1], pooled))
    second = None
    if x2 is not None:
        second = _Side.of(program, x2)._replace(pooled=jax.tree.map(lambda q: q[n1:], pooled))

    def block(first: _Side, second: _Side) -> tuple[jax.Array, jax.Array | None]:
        pooled = jax.tree.map(_side_by_side, first.pooled, second.pooled)
        state = input_kernel.initial(
            program, first.examples, second.examples, spatial, ntk, platform
        )
        state, _, read = run(program, _knowing(state, first, second), pooled)
        finite = _finite(first.examples)[:, None] & _finite(second.examples)[None, :]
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


def _knowing(state: BlockState, first: _Side, second: _Side) -> BlockState:
    """The input kernel, with what masks and Dropout read."""
    if first.numbers is not None and second.numbers is not None:
        state = state.replace(diagonal=first.numbers[:, None] == second.numbers[None])
    if first.masks is None or second.masks is None:
        return state
    if state.same is not None:
        state = state.replace(same=state.same & sameness.same_examples(first.masks, second.masks))
    return state.replace(masks=jnp.concatenate([first.masks, second.masks]))


def _variances(program: Program, x: jax.Array, platform: str) -> jax.Array:
    side = _Side.of(program, x)
    variances = blocks.over_examples(
        lambda one: _alone(program, one, x.shape[1:-1], platform)[0].nngp[0, 0, 0],
        side,
        _pairs_per_block(program, x, platform),
    )
    return jnp.where(_finite(side.examples), variances, jnp.nan)


def _alone(
    program: Program, example: _Side, spatial: Shape, platform: str
) -> tuple[BlockState, Pooled]:
    one = jax.tree.map(lambda array: array[None], example)
    state = input_kernel.initial(program, one.examples, None, spatial, ntk=False, platform=platform)
    return run(program, state.replace(masks=one.masks), None)[:2]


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
