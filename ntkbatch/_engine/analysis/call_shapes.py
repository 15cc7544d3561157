"""Finds out how a call can be cut: which axes follow the examples, going in and coming out."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from ntkbatch._core import matmul
from ntkbatch._core.traits import Traits
from ntkbatch._core.types import AnyArray
from ntkbatch._engine.analysis.call import Call, Flag, Form, Role
from ntkbatch._engine.analysis.layout import Layout, NotTileable, Sample
from ntkbatch._engine.jobs import transfer
from ntkbatch._engine.jobs.job import BlockSpec, Tile, tile_of

_TRACER_ERRORS = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)
# Our functions trace as fast at any size, so one look at sizes that no other axis has is enough.
_UNLIKELY_SIZES = ((100_003, 100_019),)
_SMALL_SIZES = ((2, 3), (5, 4))


@dataclasses.dataclass(frozen=True)
class CallShapes:
    """What is known of a call's structure. It holds none of the call's arrays."""

    form: Form
    foreign: Callable[..., object] | None
    """The function, unless it is one of own and so travels among the operands."""
    inputs: tuple[BlockSpec, ...]
    sizes: tuple[int, int]
    traits: Traits
    layout: Layout = None  # type: ignore[assignment]
    has_one_set: bool = False
    """The call has `x2=None` and the function accepts that, or x2 is the very object x1."""
    zipped: bool = False
    """Example i of x1 meets only example i of x2, so both follow the rows."""
    obstacle: str | None = None
    untraceable: str | None = None
    precision: str = dataclasses.field(default_factory=matmul.precision)
    """That of the products in a user's code."""

    @property
    def is_known(self) -> bool:
        """Whether it is all our own code: symmetric, separable, and closed over nothing."""
        return self.foreign is None and not self.traits.opaque

    def invoke(self, blocks: Sequence[object], alone: bool, on_diagonal: Flag = True) -> object:
        own, args, kwargs = self.form.arguments(blocks, alone, on_diagonal)
        function = self.foreign if own is None else own._configured(self.traits.settings)
        assert function is not None
        if self.is_known:
            return function(*args, **kwargs)
        with jax.default_matmul_precision(self.precision):
            return function(*args, **kwargs)

    def compute(self, alone: bool, *blocks: AnyArray) -> list[AnyArray]:
        """The arrays of the result for some examples, which are not known to be x1 and x2."""
        tile = tile_of(self.inputs, blocks, self.sizes if self.obstacle else (1, 1))
        return self.layout.blocks(self.invoke(blocks, alone, False), tile)

    def trace(self, tile: Tile, alone: bool) -> ClosedJaxpr:
        avals = [spec.block(tile).aval() for spec in self.inputs]
        return jax.make_jaxpr(lambda *blocks: self.compute(alone, *blocks))(*avals)

    def plainest_calls(self) -> list[tuple[Tile, bool]]:
        """Small tiles that the function takes, each with whether it is given one set."""
        if self.obstacle or self.zipped:
            return [((2, 2), self.has_one_set)]
        return [((2, 3), False), *[((2, 2), True)] * self.has_one_set]

    def zip(self) -> "CallShapes":
        def on_rows(spec: BlockSpec) -> BlockSpec:
            axis = spec.axes[0] if spec.axes[1] is None else spec.axes[1]
            return dataclasses.replace(spec, axes=(axis, None))

        return dataclasses.replace(self, inputs=tuple(map(on_rows, self.inputs)), zipped=True)

    def uncut(self, reason: str) -> "CallShapes":
        """The call as one piece. Raises what the function raises, if it fails even so."""
        inputs = tuple(dataclasses.replace(spec, axes=(None, None)) for spec in self.inputs)
        whole = dataclasses.replace(self, inputs=inputs, obstacle=reason, zipped=False)
        alone = whole.sample_alone(self.sizes, None)
        layout = Layout.whole(alone or whole.sample(self.sizes, False, None))
        return dataclasses.replace(whole, layout=layout, has_one_set=alone is not None)

    def sample(self, tile: Sequence[int], alone: bool, operands: list[AnyArray] | None) -> Sample:
        """The result at a small size: traced, or run on real examples if `operands` are given."""
        if operands is not None:
            result = self.invoke(self.real_blocks(operands, tile), alone)
            return Sample.of(result, *tile)
        seen = []
        jax.eval_shape(
            lambda *blocks: seen.append(Sample.of(self.invoke(blocks, alone), *tile)),
            *(spec.spec(tile) for spec in self.inputs),
        )
        return seen[0]

    def sample_alone(self, tile: Sequence[int], operands: list[AnyArray] | None) -> Sample | None:
        if not (self.form.alone or self.form.aliased):
            return None
        try:
            return self.sample(tile, True, operands)
        except Exception:
            if self.foreign is None:
                raise
            return None  # As in neural-tangents, such a function is given x2 = x1.

    def real_blocks(self, operands: list[AnyArray], tile: Sequence[int]) -> list[AnyArray]:
        """Examples spread evenly over each set, repeated if there are too few."""
        blocks = []
        for spec, block in zip(self.inputs, operands, strict=True):
            for axis, side in zip(spec.axes, tile, strict=True):
                if axis is not None:
                    picks = np.linspace(0, spec.shape[axis] - 1, side).astype(int)
                    windows = [(*[slice(None)] * axis, slice(i, i + 1)) for i in picks]
                    parts = [transfer.sliced(block, window) for window in windows]
                    join = jax.numpy if isinstance(parts[0], jax.Array) else np
                    block = join.concatenate(parts, axis)
            blocks.append(block if isinstance(block, jax.Array) else np.asarray(block))
        return blocks


def infer(
    call: Call, traced: bool, may_skip_jax: bool, memory_limit: int | None = None
) -> CallShapes:
    form = call.form
    specs = [transfer.describe(operand) for operand in call.operands]
    own, args, kwargs = form.arguments([spec.spec() for spec in specs], form.alone)
    if own is None:
        traits = Traits("xla", "The function is compiled by XLA as it is written.")
    else:
        traits = own._traits_within(memory_limit, args, kwargs)
    axis = 0 if form.from_kernel else traits.example_axis
    foreign = call.function if own is None else None
    sizes, problem = _set_sizes(specs, form.roles, axis)
    start = CallShapes(form, foreign, tuple(specs), sizes, traits)
    if not all(kernel.diagonal_batch for kernel in form.kernels(call.operands)):
        problem = "its input Kernel has `diagonal_batch=False`, which pairs examples of one set"
    problem = traits.obstacle or problem
    if problem or axis is None:
        return start.uncut(problem or "its inputs count their examples on different axes")
    inputs = (_following(spec, role, axis) for spec, role in zip(specs, form.roles, strict=True))
    start = dataclasses.replace(start, inputs=tuple(inputs))
    if foreign is not None and may_skip_jax and not traced and _is_wider_in_numpy(start, call):
        return untraced(start, call, "it computes in NumPy, in a precision that JAX would cut")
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
    return untraced(start, call, cause)


def _is_wider_in_numpy(start: CallShapes, call: Call) -> bool:
    """`a @ b.T` can be traced, but on 64-bit NumPy arrays a direct call would not involve JAX."""
    pairs = zip(start.inputs, call.operands, strict=True)
    if 0 in start.sizes or all(spec.dtype.itemsize >= x.dtype.itemsize for spec, x in pairs):
        return False
    blocks, leaves = start.real_blocks(call.operands, (2, 2)), []
    with contextlib.suppress(Exception):  # Whatever is wrong will be met again, and reported.
        jax.eval_shape(lambda: leaves.extend(jax.tree.leaves(start.invoke(blocks, False))))
    return bool(leaves) and not any(isinstance(leaf, jax.Array) for leaf in leaves)


def untraced(start: CallShapes, call: Call, cause: str) -> CallShapes:
    """The call as one whose function runs uncompiled, on the arrays as they were given."""
    inputs = tuple(
        dataclasses.replace(spec, dtype=operand.dtype)
        for spec, operand in zip(start.inputs, call.operands, strict=True)
    )
    traits = Traits("python", "Of what the function allocates, only NumPy's arrays are counted.")
    start = dataclasses.replace(start, inputs=inputs, traits=traits, untraceable=cause)
    if 0 in start.sizes:  # No example to show it, so show it blank ones.
        blank: list[AnyArray] = [np.ones(spec.block_shape((1, 1)), spec.dtype) for spec in inputs]
        unit = tuple(
            dataclasses.replace(spec, shape=block.shape)
            for spec, block in zip(inputs, blank, strict=True)
        )
        shapes = _with_layout(dataclasses.replace(start, inputs=unit), blank)
        return dataclasses.replace(shapes, inputs=inputs)
    return _with_layout(start, call.operands)


def _with_layout(start: CallShapes, operands: list[AnyArray] | None) -> CallShapes:
    tiles = _UNLIKELY_SIZES if start.is_known else _SMALL_SIZES
    can_zip = start.sizes[0] == start.sizes[1] and not start.form.from_kernel
    shapes = start
    try:
        samples = [start.sample(tile, False, operands) for tile in tiles]
    except Exception:
        if not can_zip or (start.foreign is None and not start.traits.zipped):
            raise
        shapes = start.zip()
        samples = [shapes.sample((side, side), False, operands) for side, _ in tiles]
    alone = shapes.sample_alone((tiles[0][0],) * 2, operands)
    layout = Layout.learn(samples, alone, start.sizes)
    axes = [spec.axes for spec in layout.ports.values()]
    if all(pair == (None, None) for pair in axes):
        raise NotTileable("no part of its result has an axis of examples")
    if alone and can_zip and not shapes.zipped and all(columns is None for _, columns in axes):
        shapes = start.zip()
    return dataclasses.replace(shapes, layout=layout, has_one_set=alone is not None)


def _set_sizes(
    specs: Sequence[BlockSpec], roles: Sequence[Role], axis: int | None
) -> tuple[tuple[int, int], str | None]:
    sizes, problem = [], None
    for name, wanted in (("x1", Role.ROWS), ("x2", Role.COLUMNS)):
        shapes = [spec.shape for spec, role in zip(specs, roles, strict=True) if role == wanted]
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


def _following(spec: BlockSpec, role: Role, axis: int) -> BlockSpec:
    if role == Role.SHARED:
        return spec
    axis %= len(spec.shape)
    axes = {Role.ROWS: (axis, None), Role.COLUMNS: (None, axis), Role.BOTH: (0, 1)}
    return dataclasses.replace(spec, axes=axes[role])


def _summary(error: Exception) -> str:
    first_line = next(iter(str(error).splitlines()), "")
    return f"{type(error).__name__}: {first_line[:160].rstrip('.')}"
