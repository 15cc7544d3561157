"""Works out which offsets each stage needs, and writes the integers that `src/call.h` describes."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ntkbatch._backends.native import library, steps
from ntkbatch._backends.native.steps import Reader, Stage, UnsupportedError
from ntkbatch._core.types import AnyArray, Shape, TreeDef
from ntkbatch._program import ops, unit_table, units
from ntkbatch._program.structure import mask_channels, tables

RECTANGLE, TRIANGLE, VARIANCES = range(3)
_LARGEST = 2**31 - 1
_DENSE_COLUMNS = 3
_INPUT_PLACE = 2
_NOT_NEEDED = (-1, -1)
# The tails of readouts hold their pooled cells all at once. More would outweigh a tile's scratch.
_MOST_HELD = 2**15


class _Reach(NamedTuple):
    """The largest output offset that a stage must compute along each axis."""

    own: Shape
    joint: Shape
    """With the needs of the stages that go on from its buffers."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Schedule:
    """How the C++ runs one structure of program on one shape of example."""

    integers: np.ndarray
    """The header from `dense` on, the stages, the steps, and their activations' data."""
    leaves: tuple[tuple[int, Shape], ...]
    """The index and shape of each leaf, in the order of their places among the coefficients."""
    cells: int
    """How many cells one pair takes through steps."""
    products: int
    """How many products of inputs one pair needs."""
    outputs: int
    """How many results one set of coefficients gives."""
    dense: bool
    sensitivity: int
    """The greatest of its listed activations."""
    spatial: Shape
    masks: int
    """How many of the input's last channels are the factors of masks."""
    places: ops.Program | None
    """If the program needs units, the same with each coefficient's place for its value."""

    def __repr__(self) -> str:
        return f"Schedule({self.cells} cells)"

    @property
    def needs_distances(self) -> bool:
        """Whether even the NNGP needs the distances, which cells carry only beside the NTK."""
        return not self.dense and self.sensitivity != library.TO_COVARIANCE

    def flattened(self, x: jax.Array) -> jax.Array:
        """(n, features): each example's values, and then its masks, one after another."""
        channels = x.shape[-1] - self.masks
        parts = [x[..., :channels], jnp.moveaxis(x[..., channels:], -1, 1)] if self.masks else [x]
        return jnp.concatenate([a.reshape(a.shape[0], math.prod(a.shape[1:])) for a in parts], 1)

    def coefficients(self, program: ops.Program, dtype: np.dtype) -> AnyArray:
        """The program's numbers as one set, (1, size)."""
        values = jax.tree.leaves(program)
        numpy = jnp if any(isinstance(value, jax.Array) for value in values) else np
        parts = [np.array(unit_table.CONSTANTS, dtype)]
        for index, shape in self.leaves:
            parts.append(numpy.broadcast_to(numpy.asarray(values[index], dtype), shape).reshape(-1))
        return numpy.concatenate(parts)[None]

    def unit_table(self, ntk: bool) -> np.ndarray:
        """The integers that `src/units.h` describes."""
        if self.places is None:
            return np.zeros(1, np.int32)
        count = len(unit_table.CONSTANTS) + sum(math.prod(shape) for _, shape in self.leaves)
        table = unit_table.Table(1, ntk)
        table.redirect(table.chain(self.places, table.inputs[0], self.spatial), unit_table.ORDINARY)
        rows, changes = table.arrays(count)
        return np.concatenate([[len(rows)], rows.ravel(), changes.ravel()], dtype=np.int32)


def find(program: ops.Program, example_shape: Shape) -> Schedule:
    """Raises `UnsupportedError` for a program that the C++ cannot run."""
    return _schedule(jax.tree.structure(tuple(program)), tuple(example_shape), tables(program))


@functools.lru_cache(maxsize=64)
def _schedule(structure: TreeDef, example_shape: Shape, _tables: tuple[bytes, ...]) -> Schedule:
    program = structure.unflatten(range(structure.num_leaves))
    masks = mask_channels(program)
    spatial, channels = example_shape[:-1], example_shape[-1] - masks
    if not math.prod(example_shape):
        raise UnsupportedError(f"The examples, of shape {example_shape}, are empty.")
    reader = Reader(program, spatial)
    stages = reader.stages
    reaches = list(zip(_reaches(stages, True), _reaches(stages, False), strict=True))

    table = _INPUT_PLACE + math.prod(example_shape) if spatial else 0
    starts: dict[bytes, int] = {}  # of each activation's data
    stage_rows: list[int] = []
    step_rows: list[int] = []
    count = cells = products = held = 0
    for index, (stage, (pairs, selves)) in enumerate(zip(stages, reaches, strict=True)):
        joined, resumes = [stages[place] for place in stage.joined], index != stage.joined[0]
        if not resumes:
            _check_joined(joined, pairs.joint)
        widest = reaches[stage.joined[0]][0].joint
        cyclic = [_is_cyclic(joined, axis, widest[axis]) for axis in range(2)]
        variances = -1
        if index and not resumes and any(map(_activates, joined)):
            variances, table = table, table + max(math.prod(stage.sizes), 2)
        entry = steps.Value(0, stage.sizes)
        stage_rows += [count, count + stage.tail, count + len(stage.steps), stage.result.buffer]
        stage_rows += [stage.output, resumes, next((i for i in stage.joined if i > index), 0)]
        stage_rows += [variances, *stage.sizes, *_spacing(stage, entry, pairs.joint), *cyclic]
        stage_rows += [*pairs.joint, *selves.joint, *pairs.own, *selves.own]
        stage_rows += [stage.sink, stage.normalize_edges, *stage.pool[0], *stage.pool[1]]
        count += len(stage.steps)
        loaded = 0 if resumes else _cells(stage, entry, pairs.joint)
        cells, products = cells + loaded, products or loaded * channels
        held += loaded if index and stages[index - 1].joined[-1] >= index else 0
        for number, step in enumerate(stage.steps):
            reach = pairs.joint if number < stage.tail else pairs.own
            activation = step.activation
            start = starts.setdefault(activation.data, sum(map(len, starts)) // 4)
            step_rows += [step.source.buffer, step.addend, step.target, activation.code]
            step_rows += [activation.sensitivity, activation.degree, start]
            step_rows += [step.scaling, _INPUT_PLACE + math.prod(spatial) * (channels + step.mask)]
            step_rows += [*step.affine, step.gain, *step.parameters, table]
            step_rows += [*_spacing(stage, step.source, reach), *step.slides[0], *step.slides[1]]
            table += step.columns * math.prod(s.outputs for s in step.slides)
            table += 0 if spatial else _DENSE_COLUMNS
            cells += _cells(stage, step.source, reach)
    if table > _LARGEST:
        raise UnsupportedError("One example has more activations than the native kernels index.")
    if held > _MOST_HELD:
        raise UnsupportedError("The native kernels cannot hold the pools of so many readouts.")

    work = min(cells + products // 16, _LARGEST)
    header = [not spatial, channels, masks, len(stages), count, reader.buffers, reader.outputs]
    leaves = tuple((leaf, shape) for leaf, (_, shape) in reader.leaves.items())
    data = np.frombuffer(b"".join(starts), np.int32)
    rows = [*header, table, work, len(data), *stage_rows, *step_rows]
    integers = np.concatenate([np.array(rows, np.int32), data])
    activations = [step.activation for stage in stages for step in stage.steps]
    sensitivity = max((a.sensitivity for a in activations if a != library.RECTIFIER), default=0)
    places = None
    if units.are_needed(program):
        places = structure.unflatten(
            first + np.arange(math.prod(shape)).reshape(shape)
            for _, (first, shape) in sorted(reader.leaves.items())
        )
    return Schedule(
        integers,
        leaves,
        cells,
        products,
        reader.outputs,
        not spatial,
        sensitivity,
        example_shape[:-1],
        masks,
        places,
    )


def _activates(stage: Stage) -> bool:
    """Whether any of its steps reads variances."""
    return any(step.columns for step in stage.steps)


def _reaches(stages: list[Stage], to_the_end: bool) -> list[_Reach]:
    """Unless `to_the_end`, only the variances that activations read are wanted."""
    reaches: list[_Reach] = []
    joints: dict[int, Shape] = {}  # by the first of the joined stages
    output = -1
    for stage in reversed(stages):
        if stage.output != output:
            output, wanted = stage.output, (0, 0) if to_the_end else None  # of the sink's output
        joined = [stages[place] for place in stage.joined]
        own = _own_reach(stage, joined, wanted)
        joint = joints[stage.joined[0]] = tuple(map(max, own, joints.get(stage.joined[0], own)))
        reaches.append(_Reach(own, joint))
        if joint != _NOT_NEEDED:
            wanted = (joint[0] * stage.result.strides[0], joint[1] * stage.result.strides[1])
    return reaches[::-1]


def _own_reach(stage: Stage, joined: list[Stage], wanted: Shape | None) -> Shape:
    if wanted is None and not _activates(stage):
        return _NOT_NEEDED
    reach = [0, 0]
    for axis, slide in enumerate(stage.pool):
        if wanted is not None and stage.sink != steps.MEAN_OF_DIAGONAL:
            reach[axis] = slide.inputs - 1
            if stage.sink == steps.POOL and not _wraps(joined, axis):
                reach[axis] = min(reach[axis], wanted[axis] * slide.stride + slide.size - 1)
        if slide.wraps:
            raise UnsupportedError("The native kernels have no AvgPool that wraps around.")
    return tuple(reach)


def _check_joined(joined: list[Stage], reach: Shape) -> None:
    """Joined stages visit the same offsets, and a stride would leave some out."""
    for axis, far in enumerate(reach):
        if far and len({stage.result.strides[axis] for stage in joined}) > 1:
            raise UnsupportedError(
                "Before a pool, the native kernels take no stride between two readouts."
            )


def _wraps(joined: list[Stage], axis: int) -> bool:
    return any(step.slides[axis].wraps for stage in joined for step in stage.steps)


def _is_cyclic(joined: list[Stage], axis: int, reach: int) -> bool:
    """Whether offsets count modulo the length. Raises if the steps would mix offsets either way."""
    if not reach:
        return False
    if not joined[0].aligned[axis]:
        raise UnsupportedError(
            "Before a pool, the native kernels need the branches of a sum to have equal strides."
        )
    if not _wraps(joined, axis):
        return False
    for slide in (step.slides[axis] for stage in joined for step in stage.steps):
        if slide.inputs != slide.outputs * slide.stride or slide.pads != slide.wraps:
            raise UnsupportedError(
                "Before a pool, the native kernels cannot mix CIRCULAR with other padding, or with "
                "strides that do not divide the image."
            )
    return True


def _spacing(stage: Stage, value: steps.Value, reach: Shape) -> Shape:
    """The offsets of `value` that reach the stage's output are the multiples of these."""
    strides = zip(stage.result.strides, value.strides, reach, strict=True)
    return tuple(total // so_far if far else 1 for total, so_far, far in strides)


def _cells(stage: Stage, value: steps.Value, reach: Shape) -> int:
    axes = zip(value.sizes, _spacing(stage, value, reach), reach, strict=True)
    return math.prod((2 * far + 1) * n - spacing * far * (far + 1) for n, spacing, far in axes)
