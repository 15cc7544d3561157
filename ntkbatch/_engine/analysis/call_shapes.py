"""Finds out how a call can be cut: which axes follow the examples, going in and coming out."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ntkbatch._core.traits import Traits
from ntkbatch._engine.analysis.call import Call, Form, Role
from ntkbatch._engine.analysis.layout import Layout, NotTileable, Sample
from ntkbatch._engine.jobs import transfer
from ntkbatch._engine.jobs.job import BlockSpec

_TRACER_ERRORS = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)
# Our functions trace as fast at any size, so one look at sizes that no other axis has is enough.
_UNLIKELY_SIZES = ((100_003, 100_019),)
_SMALL_SIZES = ((2, 3), (5, 4))


@dataclasses.dataclass(frozen=True)
class CallShapes:
    """What is known of a call's structure. It holds none of the call's arrays."""

    form: Form
    foreign: Callable[..., Any] | None
    """The function, unless it is one of ours and so travels among the operands."""
    inputs: tuple[BlockSpec, ...]
    sizes: tuple[int, int]
    traits: Traits
    layout: Layout = None  # type: ignore[assignment]
    takes_none: bool = False
    """The call has `x2=None`, and the function accepts that."""
    zipped: bool = False
    """Example i of x1 meets only example i of x2, so both follow the rows."""
    obstacle: str | None = None
    untraceable: str | None = None

    @property
    def is_known(self) -> bool:
        """Whether it is all our own code: symmetric, separable, and closed over nothing."""
        return self.foreign is None and not self.traits.opaque

    def invoke(self, blocks: Sequence[Any], alone: bool, on_diagonal: Any = True) -> Any:
        ours, args, kwargs = self.form.arguments(blocks, alone, on_diagonal)
        function: Any = self.foreign if ours is None else ours._configured(self.traits.settings)
        return function(*args, **kwargs)

    def zip(self) -> "CallShapes":
        def on_rows(port: BlockSpec) -> BlockSpec:
            axis = port.axes[0] if port.axes[1] is None else port.axes[1]
            return dataclasses.replace(port, axes=(axis, None))

        return dataclasses.replace(self, inputs=tuple(map(on_rows, self.inputs)), zipped=True)

    def uncut(self, reason: str) -> "CallShapes":
        """The call as one piece. Raises what the function raises, if it fails even so."""
        inputs = tuple(dataclasses.replace(port, axes=(None, None)) for port in self.inputs)
        whole = dataclasses.replace(self, inputs=inputs, obstacle=reason, zipped=False)
        alone = whole.sample_alone(self.sizes, None)
        layout = Layout.whole(alone or whole.sample(self.sizes, False, None))
        return dataclasses.replace(whole, layout=layout, takes_none=alone is not None)

    def sample(self, tile: Sequence[int], alone: bool, operands: list[Any] | None) -> Sample:
        """The result at a small size: traced, or run on real examples if `operands` are given."""
        if operands is not None:
            result = self.invoke(self.real_blocks(operands, tile), alone)
            return Sample.of(result, *tile)
        seen = []
        jax.eval_shape(
            lambda *blocks: seen.append(Sample.of(self.invoke(blocks, alone), *tile)),
            *(port.spec(tile) for port in self.inputs),
        )
        return seen[0]

    def sample_alone(self, tile: Sequence[int], operands: list[Any] | None) -> Sample | None:
        if not self.form.alone:
            return None
        try:
            return self.sample(tile, True, operands)
        except Exception:
            if self.foreign is None:
                raise
            return None  # As in neural-tangents, such a function is given x2 = x1.

    def real_blocks(self, operands: list[Any], tile: Sequence[int]) -> list[Any]:
        """Examples spread evenly over each set, repeated if there are too few."""
        blocks = []
        for port, block in zip(self.inputs, operands, strict=True):
            for axis, side in zip(port.axes, tile, strict=True):
                if axis is not None:
                    picks = np.linspace(0, port.shape[axis] - 1, side).astype(int)
                    parts = [block[(*[slice(None)] * axis, slice(i, i + 1))] for i in picks]
                    join = jax.numpy if isinstance(block, jax.Array) else np
                    block = join.concatenate(parts, axis)
            blocks.append(block if isinstance(block, jax.Array) else np.asarray(block))
        return blocks


def survey(
    call: Call, traced: bool, may_skip_jax: bool, memory_limit: int | None = None
) -> CallShapes:
    form = call.form
    ports = [transfer.describe(operand) for operand in call.operands]
    ours, args, kwargs = form.arguments([port.spec() for port in ports], form.alone)
    if ours is None:
        traits = Traits("xla", "The function is compiled by XLA as it is written.")
    else:
        traits = ours._traits_within(memory_limit, args, kwargs)
    axis = 0 if form.from_kernel else traits.example_axis
    foreign = call.function if ours is None else None
    sizes, problem = _set_sizes(ports, form.roles, axis)
    start = CallShapes(form, foreign, tuple(ports), sizes, traits)
    if not all(kernel.diagonal_batch for kernel in form.kernels(call.operands)):
        problem = "its input Kernel has `diagonal_batch=False`, which pairs examples of one set"
    problem = traits.obstacle or problem
    if problem or axis is None:
        return start.uncut(problem or "its inputs count their examples on different axes")
    inputs = (_following(port, role, axis) for port, role in zip(ports, form.roles, strict=True))
    start = dataclasses.replace(start, inputs=tuple(inputs))
    if foreign is not None and may_skip_jax and not traced and _is_wider_in_numpy(start, call):
        return _untraced(start, call, "it computes in NumPy, in a precision that JAX would cut")
    try:
        return _with_layout(start, None)
    except NotTileable as error:
        reason = str(error)
    except Exception as error:
        reason = (
            f"it fails on a part of the examples ({_summary(error)}). An array with a row for "
            "each example must be passed to the batched function as `keyword=(for_x1, for_x2)`"
        )
    try:
        return start.uncut(reason)
    except Exception as error:
        if foreign is None or (traced and not isinstance(error, _TRACER_ERRORS)):
            raise
        if traced:
            raise TypeError(
                f"The kernel function cannot be traced ({_summary(error)}), so it cannot run "
                "under `jit`, `vmap` or `grad`. Call it outside them, or write it in `jax.numpy`."
            ) from error
        cause = _summary(error)
    return _untraced(start, call, cause)


def _is_wider_in_numpy(start: CallShapes, call: Call) -> bool:
    """`a @ b.T` can be traced, but on 64-bit NumPy arrays a direct call would not involve JAX."""
    pairs = zip(start.inputs, call.operands, strict=True)
    if 0 in start.sizes or all(port.dtype.itemsize >= x.dtype.itemsize for port, x in pairs):
        return False
    blocks, leaves = start.real_blocks(call.operands, (2, 2)), []
    with contextlib.suppress(Exception):  # Whatever is wrong will be met again, and reported.
        jax.eval_shape(lambda: leaves.extend(jax.tree.leaves(start.invoke(blocks, False))))
    return bool(leaves) and not any(isinstance(leaf, jax.Array) for leaf in leaves)


def _untraced(start: CallShapes, call: Call, cause: str) -> CallShapes:
    inputs = tuple(
        dataclasses.replace(port, dtype=operand.dtype)
        for port, operand in zip(start.inputs, call.operands, strict=True)
    )
    traits = Traits("python", "Of what the function allocates, only NumPy's arrays are counted.")
    start = dataclasses.replace(start, inputs=inputs, traits=traits, untraceable=cause)
    if 0 in start.sizes:  # No example to show it, so show it blank ones.
        blank = [np.ones(port.block_shape((1, 1)), port.dtype) for port in inputs]
        unit = tuple(
            dataclasses.replace(port, shape=block.shape)
            for port, block in zip(inputs, blank, strict=True)
        )
        found = _with_layout(dataclasses.replace(start, inputs=unit), blank)
        return dataclasses.replace(found, inputs=inputs)
    return _with_layout(start, call.operands)


def _with_layout(start: CallShapes, operands: list[Any] | None) -> CallShapes:
    tiles = _UNLIKELY_SIZES if start.is_known else _SMALL_SIZES
    can_zip = start.sizes[0] == start.sizes[1] and not start.form.from_kernel
    found = start
    try:
        samples = [start.sample(tile, False, operands) for tile in tiles]
    except Exception:
        if not can_zip or (start.foreign is None and not start.traits.zipped):
            raise
        found = start.zip()
        samples = [found.sample((side, side), False, operands) for side, _ in tiles]
    alone = found.sample_alone((tiles[0][0],) * 2, operands)
    layout = Layout.learn(samples, alone, start.sizes)
    axes = [port.axes for port in layout.ports.values()]
    if all(pair == (None, None) for pair in axes):
        raise NotTileable("no part of its result has an axis of examples")
    if alone and can_zip and not found.zipped and all(columns is None for _, columns in axes):
        found = start.zip()
    return dataclasses.replace(found, layout=layout, takes_none=alone is not None)


def _set_sizes(
    ports: Sequence[BlockSpec], roles: Sequence[Role], axis: int | None
) -> tuple[tuple[int, int], str | None]:
    sizes, problem = [], None
    for name, wanted in (("x1", Role.ROWS), ("x2", Role.COLUMNS)):
        shapes = [port.shape for port, role in zip(ports, roles, strict=True) if role == wanted]
        if not shapes or () in shapes:
            raise ValueError(
                f"`{name}` needs an axis of examples, but has shapes {shapes}. Pass one example "
                f"as `{name}[None]`."
            )
        counts = [shape[axis or 0] for shape in shapes]
        sizes.append(counts[0])
        if len(set(counts)) > 1:
            problem = f"the arrays in `{name}` have different numbers of examples, {counts}"
    return (sizes[0], sizes[1]), problem


def _following(port: BlockSpec, role: Role, axis: int) -> BlockSpec:
    if role == Role.SHARED:
        return port
    axis %= len(port.shape)
    axes = {Role.ROWS: (axis, None), Role.COLUMNS: (None, axis), Role.BOTH: (0, 1)}
    return dataclasses.replace(port, axes=axes[role])


def _summary(error: Exception) -> str:
    first_line = next(iter(str(error).splitlines()), "")
    return f"{type(error).__name__}: {first_line[:160].rstrip('.')}"
