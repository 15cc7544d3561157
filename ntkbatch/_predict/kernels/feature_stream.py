"""A set's features, a block of examples at a time, shared out among devices and processes."""

import dataclasses
import logging
import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from ntkbatch._core import accuracy, arrays, compat
from ntkbatch._core.division import ceil_div
from ntkbatch._core.types import Device, PyTree, Shape
from ntkbatch._engine.loops import mesh
from ntkbatch._features.feature_map import FeatureMap, feature_map
from ntkbatch._predict import ridge
from ntkbatch._predict.kernels.example_set import ExampleSet
from ntkbatch._predict.kernels.source import Name, Source
from ntkbatch._predict.linalg.normal_equations import NormalEquations
from ntkbatch._predict.tracing import reports
from ntkbatch._runtime import processes
from ntkbatch._runtime.devices import default_device
from ntkbatch._runtime.progress import Progress

logger = logging.getLogger("ntkbatch")
_POOR_ERROR = 0.25
_FEW_ROWS, _MOST_ROWS = 8, 1024
_FEATURE_BYTES = 48
"""For each feature of a block: it, and the few arrays like it in float64 that are made from it."""


class FeatureOptions(NamedTuple):
    """What only the solver "features" takes."""

    rank: int
    key: int | tuple[int, ...]
    """For the landmarks: a seed, or the data of a random key."""
    chooses_ridge: bool


def made(source: Source, name: Name, options: FeatureOptions, limit: int) -> FeatureMap:
    """The map of the kernel `name`, with landmarks from the training set."""
    assert source.function is not None and name is not None
    key: Any = options.key if isinstance(options.key, int) else np.array(options.key, np.uint32)
    try:
        phi = feature_map(
            source.function, source.train.x, name, rank=options.rank, key=key, memory_limit=limit
        )
    except FloatingPointError as error:
        raise accuracy.NonFiniteError(str(error)) from None
    if phi.error > _POOR_ERROR and phi.rank < source.count:
        logger.warning(
            "The %d features miss the %s by %.0f%%, so predictions may be far from the exact "
            "kernel's. Raise `rank`, or standardize the examples if they saturate an activation.",
            *(phi.rank, name.upper(), 100 * phi.error),
        )
    if not source.is_shared:
        return phi
    # Process 0's, since processors that round differently may choose other landmarks.
    own = np.frombuffer(pickle.dumps(phi._fields()) * (jax.process_index() == 0), np.uint8)
    first = np.pad(own, (0, processes.gathered(np.array(len(own)))[0] - len(own)))
    processes.merge_shares(first)
    return FeatureMap._from_fields(pickle.loads(first.data), source.function, limit)


def nbytes(tree: PyTree) -> int:
    return sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(tree))


def least_bytes(width: int) -> int:
    """For blocks that are not too slow."""
    return 2 * _FEW_ROWS * _FEATURE_BYTES * width


@dataclasses.dataclass(frozen=True)
class FeatureStream:
    source: Source
    maps: Sequence[FeatureMap]
    rows: int
    """The most examples in a block."""

    @classmethod
    def within(cls, source: Source, maps: Sequence[FeatureMap], room: int) -> Self:
        """Half of the `room` is for the blocks, and half for the maps' own tiles."""
        example = sum(x.size for x in jax.tree.leaves(source.train.x)) // source.count
        row = _FEATURE_BYTES * sum(phi.rank for phi in maps) + 16 * example
        rows = 2 ** int(math.log2(min(max(room // 2 // row, 1), _MOST_ROWS)))
        return cls(
            source, [phi._replace(_memory_limit=max(room - rows * row, 1)) for phi in maps], rows
        )

    @property
    def is_shared(self) -> bool:
        return self.source.is_shared

    def blocks(self, examples: ExampleSet) -> Iterator[tuple[slice, list[np.ndarray]]]:
        """This process's share of the rows, each block with its features by every map."""
        axis, devices = self.source.axis, self._devices()
        first, step = (jax.process_index(), jax.process_count()) if self.is_shared else (0, 1)
        if not (count := examples.size(axis)):
            return
        # All blocks have one size, so that one program serves. The last overlaps the one before.
        size = ceil_div(count, max(ceil_div(count, self.rows), step * len(devices)))
        starts = range(0, count, size)[first::step]
        with compat.outside_transforms():
            copies = [_moved(self.maps, device) for device in devices[: len(starts)]]
        x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]

        def read(start: int) -> PyTree:
            stop = min(start + size, count)
            return jax.tree.map(arrays.in_memory, examples.take(slice(stop - size, stop), axis).x)

        def features(x: PyTree, device: Device, maps: Sequence[FeatureMap]) -> list[jax.Array]:
            with compat.outside_transforms(), compat.enable_x64(x64), jax.default_device(device):
                return [phi(_moved(x, device)) for phi in maps]

        with (
            Progress(count, self.source.progress, "example") as bar,
            ThreadPoolExecutor(len(devices)) as threads,
        ):
            for at in range(0, len(starts), len(devices)):
                turn = starts[at : at + len(devices)]
                # A map waits for its device, so each gets a thread. The first turn compiles.
                each = threads.map if at and len(turn) > 1 else map
                found = list(each(features, map(read, turn), devices, copies))
                for start, results in zip(turn, found, strict=True):
                    rows = slice(start, min(start + size, count))
                    yield rows, [np.asarray(x, np.float64)[start - rows.stop :] for x in results]
                    bar.move_to(rows.stop)
            bar.move_to(count)

    def collected(
        self, examples: ExampleSet, shape: Shape, function: Callable[..., np.ndarray]
    ) -> np.ndarray:
        """`function(rows, *features)`, which gives an array of `shape` for each example."""
        results = np.zeros((examples.size(self.source.axis), *shape))
        for rows, features in self.blocks(examples):
            with np.errstate(all="ignore"):  # A NaN is found and reported afterwards.
                results[rows] = function(rows, *features)
        if self.is_shared:
            processes.merge_shares(results)
        return results

    def summed(
        self,
        examples: ExampleSet,
        y: np.ndarray,
        scales: np.ndarray | None = None,
        kept: np.ndarray | None = None,
    ) -> tuple[NormalEquations, np.ndarray]:
        """The normal equations of the one map, and the features of the examples numbered `kept`."""
        side, kept = self.maps[0].rank, np.zeros(0, int) if kept is None else kept
        equations = NormalEquations.empty(side, y.shape[1])
        sample = np.zeros((len(kept), side), jnp.result_type(float))
        for rows, (features,) in self.blocks(examples):
            equations.add(features, y[rows], None if scales is None else scales[rows])
            inside = (rows.start <= kept) & (kept < rows.stop)
            sample[inside] = features[kept[inside] - rows.start]
            if not np.isfinite(equations.moments).all():
                break
        if self.is_shared:
            equations.sum_over_processes()
            processes.merge_shares(sample)
        reports.require_finite(equations.moments, "The features' sum", ridge.FINITE_FEATURES)
        return equations, sample

    def agreed(self, value: np.ndarray) -> np.ndarray:
        """Process 0's, since processors of different kinds may round differently."""
        return processes.gathered(value)[0] if self.is_shared else value

    def _devices(self) -> list[Device]:
        """Several CPU devices share their cores, so those are used only if they are asked for."""
        options, home = self.source.options, default_device()
        if (asked := mesh.requested_mesh(options, home)) is not None:
            return list(asked.local_devices)
        spreads = options.device_count == -1 and home.platform != "cpu"
        return jax.local_devices(backend=home.platform) if spreads else [home]


def _moved(tree: PyTree, device: Device) -> PyTree:
    """With its JAX arrays on `device`. The map itself moves those of NumPy, a tile at a time."""

    def moved(leaf: object) -> object:
        is_away = isinstance(leaf, jax.Array) and leaf.devices() != {device}
        return jax.device_put(leaf, device) if is_away else leaf

    return jax.tree.map(moved, tree)
