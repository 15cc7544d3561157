"""Which devices a job runs on, and its loop spread over them with `shard_map`."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from jax.typing import ArrayLike

from ntkbatch._core import compat
from ntkbatch._core.division import ceil_div
from ntkbatch._core.types import Device
from ntkbatch._engine.jobs.job import COLUMNS, ROWS, BlockSpec, Job, Tile
from ntkbatch._engine.loops.loop import Index, Loop
from ntkbatch._engine.options import BatchOptions
from ntkbatch._runtime.progress import Report


def mesh_of(devices: Sequence[Device]) -> Mesh:
    return Mesh(np.array(devices), ("devices",))


def requested_mesh(options: BatchOptions, home: Device) -> Mesh | None:
    """The mesh that the options name, if they name one. `home` is the device of the data."""
    if options.mesh is not None:
        # With automatic axes, whatever the user's are: any size may then be padded and cropped.
        return Mesh(options.mesh.devices, options.mesh.axis_names)
    if options.device_count <= 1:
        return None
    devices = jax.local_devices(backend=home.platform)
    if options.device_count > len(devices):
        raise ValueError(
            f"device_count={options.device_count}, but this process has {len(devices)} "
            f"{home.platform} device(s). Lower it, or pass `mesh=` to use other machines' devices."
        )
    return mesh_of(devices[: options.device_count])


def context_mesh(arrays: Sequence[object]) -> Mesh | None:
    """The mesh on which new arrays must lie, as under `jax.set_mesh`, if there is one.

    Under a transform JAX tells only its axes, and then `arrays` tell its devices.
    """
    if not compat.has_ambient_mesh():
        return None
    axes = jax.sharding.get_abstract_mesh()
    shardings = (getattr(array, "sharding", None) for array in arrays)
    meshes = [compat.ambient_mesh(), *(s.mesh for s in shardings if isinstance(s, NamedSharding))]
    for mesh in meshes:
        if isinstance(mesh, Mesh) and mesh.shape == axes.shape:
            return Mesh(mesh.devices, mesh.axis_names, axis_types=axes.axis_types)
    return None


def moved_to(mesh: Mesh | jax.sharding.AbstractMesh, sharding: Sharding | None) -> NamedSharding:
    """`sharding` on the user's own mesh if that has the same axes, or else replicated."""
    if isinstance(sharding, NamedSharding) and sharding.mesh.shape == mesh.shape:
        return NamedSharding(mesh, sharding.spec)
    return NamedSharding(mesh, PartitionSpec())


@dataclasses.dataclass(frozen=True)
class ShardedLoop:
    """A job on a mesh: each mesh axis splits one of the job's dimensions."""

    job: Job
    mesh: Mesh
    names: tuple[tuple[str, ...], ...]
    """For each dimension, the mesh axes that split it."""

    @classmethod
    def of(cls, job: Job, mesh: Mesh) -> "ShardedLoop":
        """Gives each mesh axis the dimension that it splits with least padding.

        Mapped dimensions come first, since their pieces never need to be exchanged.
        """
        dims = list(range(len(job.sizes) - 1, COLUMNS, -1))
        if not job.obstacle:
            dims += [ROWS] if job.square else [ROWS, COLUMNS]
        left = list(job.sizes)
        names: list[tuple[str, ...]] = [() for _ in left]
        for name, parts in mesh.shape.items():
            if parts > 1 and dims:
                waste = {dim: -left[dim] % parts / left[dim] for dim in dims}
                dim = min(dims, key=lambda dim: (waste[dim], len(names[dim])))
                names[dim] += (name,)
                left[dim] = ceil_div(left[dim], parts)
        return cls(job, mesh, tuple(names))

    def with_private_axes(self) -> "ShardedLoop":
        """Under other names, since JAX reserves those of axes along which a `vmap` is sharded."""
        private = {name: f"ntkbatch_{name}" for name in self.mesh.axis_names}
        names = tuple(tuple(private[name] for name in group) for group in self.names)
        return ShardedLoop(self.job, Mesh(self.mesh.devices, tuple(private.values())), names)

    @property
    def shards(self) -> Tile:
        return tuple(math.prod(self.mesh.shape[name] for name in names) for names in self.names)

    def sharding(self, spec: BlockSpec) -> NamedSharding:
        """How a whole array is laid out. JAX only has shards of equal size."""
        split = [
            (spec.shape[axis], parts)
            for axis, parts in zip(spec.axes, self.shards, strict=True)
            if axis is not None
        ]
        if all(size % parts == 0 for size, parts in split):
            return NamedSharding(self.mesh, self._partition(spec))
        pieces = {a: math.gcd(spec.shape[a], self.mesh.size) for a in spec.axes if a is not None}
        axis = max(pieces, key=pieces.__getitem__)
        mesh = Mesh(self.mesh.devices.reshape(pieces[axis], -1), ("shards", "copies"))
        return NamedSharding(mesh, PartitionSpec(*[None] * axis, "shards"))

    def bytes_per_device(self, spec: BlockSpec) -> int:
        return math.prod(self.sharding(spec).shard_shape(spec.shape)) * spec.dtype.itemsize

    def run(
        self, tile: Tile, *operands: jax.Array, report: Report | None = None
    ) -> list[jax.Array]:
        job = self.job

        def report_once(step: jax.Array, steps: ArrayLike) -> None:
            speaks = lax.axis_index(self.mesh.axis_names) == 0
            lax.cond(speaks, lambda: report and report(step, steps), lambda: None)

        # Positions come in as data: jaxlib 0.4.38 fails on an `axis_index` that goes unused.
        def share(indices: list[jax.Array], *pieces: jax.Array) -> list[jax.Array]:
            position: list[Index] = [
                i[0] if names else 0 for i, names in zip(indices, self.names, strict=True)
            ]
            loop = Loop(job, tile, self.shards, position)
            totals = loop.run(*pieces, report=report and report_once)
            return [self._summed(*pair) for pair in zip(job.outputs, totals, strict=True)]

        totals = compat.shard_map(
            share,
            self.mesh,
            (
                [PartitionSpec(names or None) for names in self.names],
                *map(self._partition, job.inputs),
            ),
            [self._partition(spec) for spec in job.outputs],
        )(
            [jnp.arange(parts, dtype=jnp.int32) for parts in self.shards],
            *(
                self._mirrored(spec, self._padded(spec, operand))
                for spec, operand in zip(job.inputs, operands, strict=True)
            ),
        )
        return [
            lax.slice(self._mirrored(spec, total), (0,) * len(spec.shape), spec.shape)
            for spec, total in zip(job.outputs, totals, strict=True)
        ]

    def _partition(self, spec: BlockSpec) -> PartitionSpec:
        by_axis = dict(zip(spec.axes, self.names, strict=True))
        return PartitionSpec(*(by_axis.get(axis) or None for axis in range(len(spec.shape))))

    def _padded(self, spec: BlockSpec, array: jax.Array) -> jax.Array:
        """Data are padded with their last example, and cotangents with zeros."""
        for dim, (axis, once) in enumerate(zip(spec.axes, spec.once, strict=True)):
            parts = self.shards[ROWS if self.job.square and dim == COLUMNS else dim]
            if axis is not None and (missing := -spec.shape[axis] % parts):
                # Not by concatenating, which jaxlib 0.4.38 gets wrong for some shardings.
                size, widths = spec.shape[axis], [(0, 0, 0)] * len(spec.shape)
                widths[axis] = 0, missing, 0
                if once:
                    array = lax.pad(array, jnp.zeros((), array.dtype), widths)
                else:
                    array = array.take(np.minimum(np.arange(size + missing), size - 1), axis)
        return array

    def _mirrored(self, spec: BlockSpec, array: jax.Array) -> jax.Array:
        """Each device computes half of its own rows; one exchange supplies the other half."""
        if not spec.mirror or self.shards[ROWS] == 1:
            return array
        sharding = NamedSharding(self.mesh, self._partition(spec))
        return array + lax.with_sharding_constraint(array.transpose(spec.mirror), sharding)

    def _summed(self, spec: BlockSpec, total: jax.Array) -> jax.Array:
        absent = [names for axis, names in zip(spec.axes, self.names, strict=True) if axis is None]
        names = tuple(name for group in absent for name in group)
        return lax.psum(total, names).astype(spec.dtype) if names else total
