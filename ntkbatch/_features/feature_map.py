"""`feature_map`, and what it returns."""

import numbers
import os
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ntkbatch import _storage
from ntkbatch._core import arguments, arrays, compat
from ntkbatch._core.node import Node
from ntkbatch._core.types import AnyArray, Shape
from ntkbatch._engine.batch import BatchedKernel, tiler_of
from ntkbatch._features import building, program, records, tiling
from ntkbatch._features.steps import Steps
from ntkbatch._features.widths import Widths
from ntkbatch._network import inputs
from ntkbatch._network.kernel_fn import KernelFn
from ntkbatch._runtime import files, memory

FORMAT = 1
_RECORD = "ntkbatch_feature_map"
_PROBE_TOLERANCE = 1e-3


class FeatureMap(Node):
    """Features whose inner products approximate a kernel. `feature_map` makes one.

    It is a pytree, so pass it to a jitted function as an argument.

    Attributes:
        rank: The number of columns that it gives.
        error: Its relative Frobenius error against the exact kernel, on examples that were not
            used as landmarks.
        get: The kernel that it approximates, "nngp" or "ntk".

    Example:
        >>> network = stax.serial(stax.Dense(1), stax.Relu(), stax.Dense(1))
        >>> x = np.random.default_rng(0).normal(size=(200, 3))
        >>> phi = nb.feature_map(network.kernel_fn, x, "nngp", rank=32)
        >>> print(phi.rank, phi.get, phi.error < 0.01)
        32 nngp True
    """

    _children = ("_steps", "_kernel_fn", "error")
    _steps: Steps
    _kernel_fn: KernelFn
    error: float
    get: str
    rank: int
    _shape: Shape
    """That of one example."""
    _axis: int
    _dtype: np.dtype
    _memory_limit: int | None

    def __call__(self, x: object) -> Array:
        """Computes the features of some examples, a tile at a time.

        Args:
            x: Examples like those that the map was built from. They may lie on disk.

        Returns:
            An array of shape (examples, `rank`).

        Example:
            >>> network = stax.serial(stax.Dense(1), stax.Relu(), stax.Dense(1))
            >>> x = np.random.default_rng(0).normal(size=(200, 3))
            >>> print(nb.feature_map(network.kernel_fn, x, "ntk", rank=32)(x[:5]).shape)
            (5, 32)
        """
        examples, axis = _examples(x), self._axis
        if examples.shape[:axis] + examples.shape[axis + 1 :] != self._shape:
            raise ValueError(
                f"`x` has shape {examples.shape}, but the feature map was built for examples of "
                f"shape {self._shape}, counted along axis {axis}. Reshape `x`, or build another."
            )
        _require_enabled(self._dtype)
        return tiling.features(self._steps, examples, axis, self._dtype, self._memory_limit)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the map to one file, which holds arrays and no code.

        Returns:
            None. `FeatureMap.load` reads the file, in this release and in later ones.

        Example:
            >>> import os, tempfile
            >>> network = stax.serial(stax.Dense(1), stax.Relu(), stax.Dense(1))
            >>> phi = nb.feature_map(network.kernel_fn, np.eye(8), "ntk")
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     phi.save(f"{folder}/phi.npz")
            ...     print(os.listdir(folder))
            ['phi.npz']
        """
        target, members = files.checked(path, None), list[np.ndarray]()
        record = {name: _storage.encode(value, members) for name, value in self._fields().items()}
        try:
            record["network"] = _storage.encode(self._kernel_fn.layer, members)
        except _storage.NotData:
            record["network"] = None
        _storage.write(target, _RECORD, record, members)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        kernel_fn: Callable[..., object] | None = None,
        *,
        memory_limit: int | str | None = None,
    ) -> "FeatureMap":
        """Reads a file that `save` wrote.

        Args:
            path: The file.
            kernel_fn: Needed only if the network holds your own functions, as in `Elementwise`.
            memory_limit: As for `feature_map`. A file does not keep it.

        Returns:
            The feature map.

        Example:
            >>> import tempfile
            >>> network = stax.serial(stax.Dense(1), stax.Relu(), stax.Dense(1))
            >>> phi = nb.feature_map(network.kernel_fn, np.eye(8), "ntk")
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     phi.save(f"{folder}/phi.npz")
            ...     print(nb.FeatureMap.load(f"{folder}/phi.npz").rank)
            8
        """
        file = pathlib.Path(path).expanduser()
        fields = _storage.read(file, _RECORD, FORMAT, "feature map", "build it again")
        if kernel_fn is None and fields["network"] is None:
            raise ValueError(
                f"{file} was built with code that a file cannot hold. Pass it again: "
                "`FeatureMap.load(path, kernel_fn)`."
            )
        phi = cls._from_fields(fields, kernel_fn or fields["network"].kernel_fn, memory_limit)
        if kernel_fn is not None:
            example, expected = fields["probe"]
            error = np.abs(np.asarray(phi._unlimited()(example)) - expected).max()
            if not error <= _PROBE_TOLERANCE * np.abs(expected).max():
                raise ValueError(
                    f"{file} was built with another network than that of `kernel_fn`. Pass the "
                    "same function, with the same hyperparameters."
                )
        return phi

    def _fields(self) -> dict[str, object]:
        """All but the network, as NumPy arrays and scalars in plain lists, tuples and dicts."""
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(self)):
            raise ValueError("A feature map cannot be saved under `jit`, `vmap` or `grad`.")
        shape = (*self._shape[: self._axis], 1, *self._shape[self._axis :])
        example = np.random.default_rng(0).normal(size=shape).astype(self._dtype)
        return {
            "format": FORMAT,
            "get": self.get,
            "error": float(self.error),
            "shape": shape,
            "dtype": self._dtype.name,
            "steps": records.records_of(self._steps),
            "probe": (example, np.asarray(self._unlimited()(example))),
        }

    @classmethod
    def _from_fields(
        cls,
        fields: Mapping[str, Any],
        kernel_fn: Callable[..., object],
        memory_limit: int | str | None = None,
    ) -> "FeatureMap":
        if fields["format"] > FORMAT:
            raise ValueError("This feature map is from a later release. Upgrade ntkbatch.")
        ours, dtype, shape = _ours(kernel_fn), np.dtype(fields["dtype"]), fields["shape"]
        _require_enabled(dtype)
        lowered = program.lower(ours, shape, fields["get"])
        steps, axis = records.steps_of(fields["steps"], ours, lowered.program), lowered.batch_axis
        return cls._made(
            steps, ours, fields["error"], fields["get"], shape, axis, dtype, memory_limit
        )

    @classmethod
    def _made(
        cls,
        steps: Steps,
        kernel_fn: KernelFn,
        error: float,
        get: str,
        shape: Shape,
        axis: int,
        dtype: np.dtype,
        memory_limit: int | str | None,
    ) -> "FeatureMap":
        phi, shape = cls(), (*shape[:axis], *shape[axis + 1 :])
        phi._set(_steps=steps, _kernel_fn=kernel_fn, error=error, get=get, _shape=shape)
        phi._set(_axis=axis, _dtype=dtype, _memory_limit=_bytes(memory_limit))
        phi._set(rank=tiling.width_of(steps, shape, dtype))
        return phi

    def _unlimited(self) -> "FeatureMap":
        return self._replace(_memory_limit=None)

    def __getstate__(self) -> dict[str, object]:
        given = {"kernel_fn": self._kernel_fn, "memory_limit": self._memory_limit}
        return {"fields": self._fields(), **given}

    def __repr__(self) -> str:
        error = f"{self.error:.2%}" if isinstance(self.error, float) else self.error
        return f"FeatureMap(get={self.get!r}, rank={self.rank}, error={error})"


def feature_map(
    kernel_fn: Callable[..., object],
    x: object,
    get: str,
    *,
    rank: int = 2048,
    key: Array | int | None = None,
    memory_limit: int | str | None = None,
) -> FeatureMap:
    """Builds features phi for which `phi(a) @ phi(b).T` approximates `kernel_fn(a, b, get)`.

    Their cost is linear in the number of examples, where a kernel's is quadratic. They come from
    the Nyström method, with landmarks from `x`: patches inside each activation if the network has
    pools, and whole examples if not.

    Args:
        kernel_fn: That of a network of Dense, Conv, pools, Flatten, residual sums, LayerNorm and
            activations, whose output has no spatial axes.
        x: Examples like those that the map will be given. Only a sample is read, so they may be a
            memory map, or a Zarr or HDF5 array.
        get: "nngp" or "ntk".
        rank: The most columns that the map may give. More cost more, and lower its error.
        key: A JAX key or an integer, which decides the sample and the landmarks. None is as 0.
        memory_limit: What building the map, and each call of it, may take: bytes, or text such as
            "2GiB". By default, 75% of what is free.

    Returns:
        A `FeatureMap`, whose `error` is measured against the exact kernel.

    Example:
        >>> conv = stax.Conv(64, (3, 3), padding="SAME", W_std=1.4, b_std=0.1)
        >>> network = stax.serial(conv, stax.Relu(), stax.GlobalAvgPool(), stax.Dense(10))
        >>> x = np.random.default_rng(0).normal(size=(100, 8, 8, 1))
        >>> phi = nb.feature_map(network.kernel_fn, x, "nngp", rank=128)
        >>> print(phi(x).shape, phi.error < 0.01)
        (100, 128) True
    """
    ours, examples = _ours(kernel_fn), _examples(x)
    if not isinstance(get, str) or get.lower() not in ("nngp", "ntk"):
        raise ValueError(f'`get` must be "nngp" or "ntk", but is {get!r}. Build a map for each.')
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((ours, examples, key))):
        raise TypeError(
            "`feature_map` chooses landmarks by their values, so it cannot run under `jit`, `vmap` "
            "or `grad`. Build the map first: calling it works under all three."
        )
    get, dtype = get.lower(), np.dtype(jax.dtypes.canonicalize_dtype(np.float64))
    widths, limit = Widths(arguments.positive("rank", rank)), _bytes(memory_limit)
    with compat.outside_transforms():
        problem = building.Problem(ours, examples, get, widths, _generator(key), dtype, limit)
        steps, error = problem.solved()
    return FeatureMap._made(steps, ours, error, get, examples.shape, problem.axis, dtype, limit)


def _ours(kernel_fn: Callable[..., object]) -> KernelFn:
    inner = tiler_of(kernel_fn).kernel_fn if isinstance(kernel_fn, BatchedKernel) else kernel_fn
    if not isinstance(inner, KernelFn):
        raise TypeError(
            f"Features are built from a network's layers, but `kernel_fn` is a "
            f"{type(inner).__name__}. Pass the `kernel_fn` of a `stax` network, not wrapped."
        )
    return inner


def _examples(x: object) -> AnyArray:
    examples = arrays.as_examples(x, "x", one_input=True)
    if not hasattr(examples, "dtype"):
        raise TypeError(
            f"`x` is a {type(examples).__name__}, but features serve networks of one input. Pass "
            "one array of examples."
        )
    return inputs.checked_set(examples, "x")  # type: ignore[return-value]


def _generator(key: Array | int | None) -> np.random.Generator:
    if key is None or isinstance(key, numbers.Integral):
        return np.random.default_rng(int(key or 0) % 2**64)
    if isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    if not isinstance(key, jax.Array | np.ndarray) or key.dtype != np.uint32 or key.ndim != 1:
        raise TypeError(f"`key` must be one JAX key, an integer or None, but is {key!r}.")
    return np.random.default_rng(np.asarray(key))


def _bytes(memory_limit: int | str | None) -> int | None:
    return None if memory_limit is None else memory.parse_bytes(memory_limit)


def _require_enabled(dtype: np.dtype) -> None:
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(
            "This feature map was built in float64, and its matrices would magnify the rounding "
            "of float32. Enable `jax_enable_x64`, or build the map again without it."
        )
