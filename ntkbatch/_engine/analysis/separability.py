"""A numerical check that an entry of a user's kernel depends on its own two examples alone."""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ntkbatch._core import compat
from ntkbatch._engine.analysis.call import Call, Role
from ntkbatch._engine.analysis.call_shapes import CallShapes
from ntkbatch._engine.analysis.layout import NotTileable
from ntkbatch._engine.jobs import transfer
from ntkbatch._engine.jobs.hoisting import Traced
from ntkbatch._engine.jobs.job import BlockSpec, Tile, tile_of
from ntkbatch._engine.loops import symbolic_sizes

_LARGEST_INVENTED = 2**22
_COUPLED = (
    "its examples are coupled: an entry of the result changes with the other examples in the "
    "call, or with their number or order, as it does with batch statistics or a random mask"
)


def probe(shapes: CallShapes, call: Call) -> bool:
    """Raises `NotTileable` if examples are coupled. Returns whether x1 is compared with x2."""
    compute = _runner(shapes)
    if compute is None:
        warnings.warn(
            "Inside a `shard_map` over several machines, `batch` cannot check that the kernel "
            "function treats examples independently. Call it once outside to have that checked.",
            stacklevel=2,
        )
        return False
    outputs = list(shapes.layout.ports.values())
    with compat.outside_transforms():
        blocks, twins = _blocks(shapes, call)
        zipped_alone = shapes.zipped and shapes.takes_none
        differing = _differing(
            shapes.inputs, outputs, blocks, lambda b, entry: compute(b, zipped_alone)
        )
        # Entry (0, 0) has equal examples. If it alone differs, the function asks if x1 is x2.
        coupled = bool(differing - {(0, 0)})
        if shapes.takes_none and not shapes.zipped:
            # A tile on the diagonal is called with `x2=None`, and any other with two sets.
            coupled |= bool(
                _differing(
                    shapes.inputs,
                    outputs,
                    twins,
                    lambda b, entry: compute(b, entry is None or entry[0] == entry[1]),
                )
            )
    if coupled:
        raise NotTileable(_COUPLED)
    return bool(differing)


def _runner(shapes: CallShapes) -> Callable[[list[Any], bool], list[Any]] | None:
    """The function on tiles of side 1 or 2, with invented values for tracers that it captures."""

    def compute(alone: bool, *blocks: Any) -> list[Any]:
        result = shapes.invoke(blocks, alone, False)
        return shapes.layout.blocks(result, tile_of(shapes.inputs, blocks, (1, 1)))

    if shapes.untraceable:
        return lambda blocks, alone: compute(alone, *blocks)
    captured: list[Any] = []
    modes = {shapes.takes_none} if shapes.zipped else {False, shapes.takes_none}
    with jax.default_matmul_precision("highest"):
        traces: dict[tuple[Tile, bool], Traced] = {
            (tile, alone): Traced(
                functools.partial(compute, alone), [p.block(tile) for p in shapes.inputs], captured
            )
            for tile in ((2, 1 if shapes.zipped else 2), (1, 1))
            for alone in modes
        }
    extra = [transfer.describe(tracer) for tracer in captured]

    def evaluate(alone: bool, values: list[Any], blocks: list[Any]) -> list[Any]:
        values, blocks = (
            [compat.vary(x, spec.varying) for spec, x in zip(specs, xs, strict=True)]
            for specs, xs in ((extra, values), (shapes.inputs, blocks))
        )
        return traces[tile_of(shapes.inputs, blocks, (1, 1)), alone](values, *blocks)

    functions = {alone: functools.partial(evaluate, alone) for alone in modes}
    if any(spec.varying for spec in (*shapes.inputs, *extra)):
        functions = {alone: compat.in_like_shard_map(f) for alone, f in functions.items()}
    if None in functions.values():
        return None
    compiled = {alone: jax.jit(f) for alone, f in functions.items()}
    with compat.outside_transforms():
        values = [_invented(spec, np.random.default_rng(i)) for i, spec in enumerate(extra)]
    return lambda blocks, alone: compiled[alone](values, blocks)


def _blocks(shapes: CallShapes, call: Call) -> tuple[list[Any], list[Any]]:
    """Blocks with rows (a, b) and columns (a, c), and blocks with (a, b) for both.

    The verdict is kept for other values, so whatever JAX traces is invented, large arguments aside.
    """
    rng, roles = np.random.default_rng(0), call.form.roles

    def value(spec: BlockSpec, role: Role, operand: Any) -> Any:
        known = role == Role.SHARED and not isinstance(operand, jax.core.Tracer)
        if known and (spec.nbytes > _LARGEST_INVENTED or not spec.is_inexact):
            return transfer.read(operand, spec)
        return _invented(spec, rng)

    if shapes.untraceable:
        spread = shapes.real_blocks(call.operands, (2, 3))
        spans = slice(None), slice(0, 2)
        blocks = [_part(spec, x, spans) for spec, x in zip(shapes.inputs, spread, strict=True)]
    else:
        blocks = list(map(value, shapes.inputs, roles, call.operands))
    twins = list(blocks)
    rows, columns = (call.form.with_role(r, range(len(roles))) for r in (Role.ROWS, Role.COLUMNS))
    kinds = [[(blocks[i].shape, blocks[i].dtype) for i in side] for side in (rows, columns)]
    if not shapes.zipped and kinds[0] == kinds[1]:
        for i, j in zip(rows, columns, strict=True):
            join = jnp if isinstance(blocks[j], jax.Array) else np
            first = _part(shapes.inputs[i], blocks[i], (slice(0, 1), slice(None)))
            second = _part(shapes.inputs[j], blocks[j], (slice(None), slice(1, 2)))
            blocks[j] = join.concatenate([first, second], shapes.inputs[j].axes[1])
            twins[j] = twins[i]
    return blocks, twins


def _part(spec: BlockSpec, block: Any, spans: Sequence[slice]) -> Any:
    return block if spec.axes == (None, None) else block[spec.window(spans)]


def _differing(
    inputs: Sequence[BlockSpec],
    outputs: Sequence[BlockSpec],
    blocks: list[Any],
    compute: Callable[[list[Any], Any], Sequence[Any]],
) -> set[tuple[int, ...]]:
    """The entries of a 2 x 2 tile that come out otherwise when computed singly."""
    together = [np.asarray(block) for block in compute(blocks, None)]
    differing = set()
    for entry in itertools.product((0, 1), repeat=2):
        spans = [slice(index, index + 1) for index in entry]
        single = [_part(spec, block, spans) for spec, block in zip(inputs, blocks, strict=True)]
        for spec, whole, part in zip(outputs, together, compute(single, entry), strict=True):
            if not _agree(whole[spec.window(spans)], np.asarray(part), whole, entry[0] == entry[1]):
                differing.add(entry)
    return differing


def _agree(expected: np.ndarray, actual: np.ndarray, whole: np.ndarray, identical: bool) -> bool:
    if not jnp.issubdtype(whole.dtype, jnp.inexact):
        return np.array_equal(expected, actual)
    # An arccos near 1 turns rounding errors into their square roots.
    tolerance = max(3 * float(jnp.finfo(whole.dtype).eps) ** 0.5, 1e-6) * (3 if identical else 1)
    expected, actual, whole = (x.astype(complex) for x in (expected, actual, whole))
    scale = np.abs(whole[np.isfinite(whole)]).max(initial=0)
    return np.allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True)


def _invented(spec: BlockSpec, rng: np.random.Generator) -> Any:
    """Plausible values for two examples, or for an argument whose value is not known yet."""
    shape = symbolic_sizes.require_fixed(spec.block((2, 2))).shape
    if jax.dtypes.issubdtype(spec.dtype, jax.dtypes.prng_key):
        return jax.random.split(jax.random.key(rng.integers(2**31)), shape)
    if not jnp.issubdtype(spec.dtype, jnp.inexact):
        return np.asarray(rng.integers(0, 2 if spec.dtype == bool else 4, shape)).astype(spec.dtype)
    if spec.axes == (None, None) and len(shape) > 1:  # Weights: centred, so that nothing saturates.
        values = rng.standard_normal(shape) / max(1, math.prod(shape[:-1])) ** 0.5
    elif None not in spec.axes:  # Covariances: below the variances.
        values = rng.uniform(0.01, 0.1, shape)
    else:  # Positive, for logarithms and roots.
        values = rng.uniform(0.2, 1, shape)
    return np.asarray(values).astype(spec.dtype)
