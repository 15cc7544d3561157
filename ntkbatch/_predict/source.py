"""A kernel function together with its training set: every kernel that a predictor asks for."""

import dataclasses
import pathlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from ntkbatch._core import arrays, compat
from ntkbatch._core.division import ceil_div
from ntkbatch._core.node import Node
from ntkbatch._core.traits import KernelFunction
from ntkbatch._engine import matvec
from ntkbatch._engine.analysis import call
from ntkbatch._engine.batch import BatchedKernel, batch, tiler_of
from ntkbatch._engine.jobs import transfer
from ntkbatch._engine.options import Options
from ntkbatch._engine.tiler import Tiler
from ntkbatch._network.kernel_fn import KernelFn
from ntkbatch._network.keywords import requirements_of
from ntkbatch._predict import precision, reports
from ntkbatch._predict.precision import Double
from ntkbatch._predict.solver_choice import Problem
from ntkbatch._predict.training import field
from ntkbatch._runtime import memory, processes
from ntkbatch._runtime.devices import default_device
from ntkbatch._runtime.progress import Progress

_DIAGONAL_BLOCK = 64


class Examples(NamedTuple):
    """A set of inputs, with the keywords that have a row for each, such as `pattern`."""

    x: Any
    paired: dict[str, Any]
    rng: Any = None
    """A test set's own key, if it has one."""

    def count(self, axis: int) -> int:
        return jax.tree.leaves(self.x)[0].shape[axis]

    def take(self, index: Any, axis: int) -> "Examples":
        def rows(array: Any) -> Any:
            before = (slice(None),) * axis
            if not arrays.is_stored(array) or isinstance(index, slice):
                return array[(*before, index)]
            distinct, places = np.unique(index, return_inverse=True)  # HDF5 reads no row twice.
            return getattr(array, "oindex", array)[(*before, distinct)].take(places, axis)

        return Examples(jax.tree.map(rows, self.x), jax.tree.map(rows, self.paired), self.rng)


class _Static(NamedTuple):
    """The keywords that are shared by all examples, without their arrays."""

    treedef: Any
    leaves: tuple[Any, ...]


class Source(Node):
    """A pytree whose leaves are the network's hyperparameters, the inputs and array keywords.

    Its methods take the `names` of kernels, and return a dict by name. The name None stands for
    the result of a function that takes no `get`.
    """

    _children = ("ours", "train", "arrays")
    ours: Any
    train: Examples
    arrays: list[Any]
    foreign: BatchedKernel | None
    static: _Static
    options: Options
    out: pathlib.Path | None
    wide: bool
    """Whether kernels are computed in float64, and come as `Double`s, while JAX's flag is off."""

    def __init__(self, kernel_fn: Any, x: Any, keywords: Mapping[str, Any], name: str) -> None:
        batched = tiler_of(kernel_fn)
        ours = batched.function if isinstance(batched.function, KernelFunction) else None
        keywords = batched.keywords | dict(keywords)
        if ours is not None:
            keywords.pop("get", None)
        x = arrays.as_examples(x, name)
        if not all(leaf.ndim for leaf in jax.tree.leaves(x) or [np.zeros(())]):
            raise ValueError(f"`{name}` must be an array with an axis of examples.")
        options = batched.with_store(None).options
        train = Examples(x, _taken_pairs(keywords, x))
        leaves, treedef = jax.tree.flatten(keywords)
        asked = keywords.get("compute_dtype") if ours is not None else None
        self._set(
            ours=ours,
            train=train,
            arrays=[leaf if arrays.is_array(leaf) else None for leaf in leaves],
            foreign=BatchedKernel(batched.kernel_fn, options, None) if ours is None else None,
            static=_Static(treedef, tuple(None if arrays.is_array(x) else x for x in leaves)),
            options=options,
            out=batched.out,
            wide=asked is not None and np.dtype(asked) == np.float64 and precision.can_widen(),
        )
        self.require_finite(train, name)

    def replace(self, **changes: Any) -> Self:
        other = object.__new__(type(self))
        other._set(**self.__dict__ | changes)
        return other

    def with_options(self, **changes: Any) -> Self:
        return self.replace(options=dataclasses.replace(self.options, **changes))

    @property
    def keywords(self) -> dict[str, Any]:
        pairs = zip(self.static.leaves, self.arrays, strict=True)
        return self.static.treedef.unflatten(a if a is not None else s for s, a in pairs)

    @property
    def axis(self) -> int:
        """The axis of the inputs that counts examples."""
        requirements = getattr(self.ours, "input_req", {})
        axis = self.keywords.get("batch_axis", requirements.get("batch_axis", 0))
        return axis % jax.tree.leaves(self.train.x)[0].ndim

    @property
    def count(self) -> int:
        return self.train.count(self.axis)

    @property
    def itemsize(self) -> int:
        return 8 if self.wide else jnp.result_type(float).itemsize

    @property
    def progress(self) -> bool | None:
        """Whether a loop on the host shows a bar. While it is traced, there is nothing to show."""
        return not compat.is_tracing() and self.options.progress

    @property
    def is_stax(self) -> bool:
        return isinstance(self.ours, KernelFn)

    @property
    def is_closed(self) -> bool:
        """Whether it runs no code of the user's, which may close over values of a transform."""
        return self.is_stax and not requirements_of(self.ours.layer).opaque

    @property
    def is_shared(self) -> bool:
        """Whether other processes take part in its calls."""
        mesh = self.options.mesh
        return jax.process_count() > 1 and (
            self.out is not None or bool(mesh and mesh.is_multi_process)
        )

    @property
    def can_widen(self) -> bool:
        """Whether its kernels could be computed again, in float64."""
        free = "compute_dtype" not in self.keywords and self.out is None and not self.wide
        return self.is_stax and free and precision.can_widen() and not reports.is_traced(self)

    def problem(self, columns: int, held: int = 0) -> Problem:
        """What the choice of a solver depends on."""
        limit, origin = memory.limit(self.options.memory_limit, (default_device(),))
        if limit != self.options.memory_limit:
            # Free memory moves all the time, and each new limit is planned and compiled anew.
            limit -= limit % 2 ** max(limit.bit_length() - 3, 0)
        limit = processes.least(limit) if self.is_shared else limit
        return Problem(self.count, columns, self.itemsize, limit, origin, held)

    def require_square(self, shape: tuple[int, ...]) -> None:
        if len(shape) != 2:
            raise ValueError(
                f"`fit` needs one number for each pair of examples, but the kernel has shape "
                f"{shape}. End the network with Flatten or GlobalAvgPool, or use `trace_axes`."
            )

    def require_finite(self, examples: Examples, name: str) -> None:
        mask = self.keywords.get("mask_constant")
        if mask is None or (not reports.is_traced(mask) and np.isfinite(mask)):
            reports.require_finite(examples.x, f"`{name}`")

    def test(self, x: Any, keywords: Mapping[str, Any], name: str) -> Examples:
        """New inputs. Of `keywords`, the pairs are for them, and the others are as in training."""
        x, keywords, shared = arrays.as_examples(x, name), dict(keywords), self.keywords
        if not keywords.keys() <= {*shared, *self.train.paired}:
            unknown = sorted(keywords.keys() - {*shared, *self.train.paired})
            raise KeyError(f"The keywords {unknown} were not given with the training set.")
        paired, rng = _taken_pairs(keywords, x), keywords.pop("rng", None)
        if x is not self.train.x and (missing := sorted(self.train.paired.keys() - paired.keys())):
            raise ValueError(
                f"`{missing[0]}` was given for the training set, so give it for `{name}` too, as "
                f"`{missing[0]}=(for_test, for_test)`, with a row for each example."
            )
        for key, value in keywords.items():
            if not _same(value, shared.get(key)):
                raise ValueError(
                    f"`{key}` differs from the one that was given with the training set. Both "
                    "sets need the same kernel, so leave it out here."
                )
        if self.is_stax or (not isinstance(rng, tuple) and _same(rng, shared.get("rng"))):
            rng = None
        examples = Examples(x, self.train.paired | paired, rng)
        if not reports.is_traced(examples):  # A check would keep the program from being exported.
            self.require_finite(examples, name)
        return examples

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function` in the precision of the kernels. Results may be marked as `Double`."""
        if self.wide:
            return precision.call(function, *args)
        return precision.rounded(function(*precision.rounded(args)))

    def kernels(self, names: tuple[Any, ...], first: Examples, second: Examples | None) -> Any:
        """To be called inside `run`, as are the methods below."""
        batched, args, keywords = self._call(names, first, second)
        result = batched(*args, **keywords)
        return {name: on_one_device(_field(result, name)) for name in names}

    def train_kernels(self, names: tuple[Any, ...]) -> Any:
        if self.out is None:
            return self.kernels(names, self.train, None)
        return {name: np.asarray(kernel[...]) for name, kernel in self.stored(names).items()}

    def stored(self, names: tuple[Any, ...]) -> Any:
        """The training set's kernels, written to `out` unless they are there."""
        batched, args, keywords = self._call(names, self.train, None)
        result = batched.with_store(self.out)(*args, **keywords)
        return {name: _field(result, name) for name in names}

    def products(self, names: tuple[Any, ...], first: Examples | None, v: Any) -> Any:
        """K v, with the training set as K's columns, and as its rows unless `first` is given."""
        sets = (self.train, None) if first is None else (first, self.train)
        batched, args, keywords = self._call(names, *sets)
        bound = batched.bind(args, keywords)
        layout = bound.tiled.layout
        places = layout.assemble(range(len(layout.ports)), None)
        chosen = sorted({_field(places, name) for name in names})
        found = matvec.products(bound, v, [i in chosen for i in range(len(layout.ports))])
        return {name: on_one_device(found[chosen.index(_field(places, name))]) for name in names}

    def diagonal(self, name: Any, examples: Examples) -> Any:
        """k(x, x) for each example, from small blocks along the diagonal."""
        # Under a transform, a result cannot be brought from one set of devices to another.
        devices = {} if compat.is_tracing() else {"mesh": None, "device_count": 1}
        local = self.with_options(progress=False, **devices)

        def of(block: Examples) -> Any:
            kernel = local.kernels((name,), block, None)[name]
            self.require_square(kernel.shape)
            return jnp.diagonal(jnp.asarray(kernel, float))

        return self.in_blocks(of, examples, _DIAGONAL_BLOCK, False)

    def in_blocks(
        self, function: Callable[[Examples], Any], examples: Examples, most: int, show: bool | None
    ) -> Any:
        """A number for each example, from blocks of one size, so that one program serves."""
        axis, count = self.axis, examples.count(self.axis)
        if count <= most:
            return function(examples)
        blocks = ceil_div(count, most)
        index = np.minimum(np.arange(blocks * ceil_div(count, blocks)), count - 1)
        index = index.reshape(blocks, -1)
        if compat.is_tracing():
            examples = jax.tree.map(lambda x: jnp.asarray(x[...]), examples)
            each = jax.checkpoint(lambda rows: function(examples.take(rows, axis)))
            return jax.lax.map(each, index).ravel()[:count]
        found = []
        with Progress(blocks, show, "block") as bar:
            for rows in index:
                found.append(np.asarray(function(examples.take(rows, axis))))
                bar.advance()
        return jnp.asarray(np.concatenate(found)[:count])

    def batched(self) -> Tiler:
        if self.foreign is None:
            return Tiler(self.ours, self.options)
        return dataclasses.replace(tiler_of(self.foreign), options=self.options)

    def _call(self, names: tuple[Any, ...], first: Examples, second: Examples | None) -> Any:
        get = () if names == (None,) else (names[0] if len(names) == 1 else names,)
        other = first if second is None else second
        pairs = {name: (rows, other.paired[name]) for name, rows in first.paired.items()}
        if first.rng is not None:
            keys = tuple(k[0] if type(k) is tuple else k for k in (first.rng, self.keywords["rng"]))
            pairs["rng"] = first.rng if second is None else keys
        return self.batched(), (first.x, second and second.x, *get), self.keywords | pairs


def batched_with(
    kernel_fn: Any, memory_limit: Any, mesh: Any, out: Any, progress: Any
) -> BatchedKernel:
    """`kernel_fn` batched. If it is already, with its own options where these are the defaults."""
    if not isinstance(kernel_fn, BatchedKernel):
        return batch(kernel_fn, memory_limit=memory_limit, mesh=mesh, out=out, progress=progress)
    own = tiler_of(kernel_fn).options
    return batch(
        kernel_fn.__wrapped__,
        own.batch_size,
        own.device_count if mesh is None else -1,
        memory_limit=own.memory_limit if memory_limit is None else memory_limit,
        strategy=own.strategy,
        mesh=own.mesh if mesh is None else mesh,
        out=tiler_of(kernel_fn).out if out is None else out,
        progress=own.progress if progress == "auto" and own.progress is not None else progress,
    )


def _field(result: Any, name: Any) -> Any:
    if name is None and not (arrays.is_array(result) or isinstance(result, int)):
        raise ValueError('With get=None, `kernel_fn(x1, x2)` must return an array. Try get="ntk".')
    found = field(result, name, "The result of `kernel_fn`")
    if not (arrays.is_array(found) or isinstance(found, int)):
        raise ValueError(
            f"`kernel_fn` must return one kernel, but returned {type(result).__name__}. End the "
            "network with a single output."
        )
    return found


def marked(kernels: Any) -> Any:
    """Results of `Source.run` that keep their precision."""
    return jax.tree.map(Double, kernels)


def on_one_device(array: Any) -> Any:
    """A result that was left spread over a mesh, whole on this process's default device."""
    if not isinstance(array, jax.Array) or reports.is_traced(array) or compat.has_ambient_mesh():
        return array
    if len(array.sharding.device_set) == 1 and not array.committed:
        return array
    if array.devices() == {default_device()}:
        return array
    return jnp.asarray(np.asarray(transfer.to_host(array)))


def _taken_pairs(keywords: dict[str, Any], x: Any) -> dict[str, Any]:
    """Removes the (for x1, for x2) pairs from `keywords`, and returns their first halves."""
    names = [name for name, value in keywords.items() if call.is_pair(name, value, x, x, True)]
    return {name: arrays.as_examples(keywords.pop(name)[0], name) for name in names}


def _same(a: Any, b: Any) -> bool:
    def same(a: Any, b: Any) -> bool:
        if a is b or reports.is_traced((a, b)):
            return True
        if isinstance(a, jax.Array) and not isinstance(a.dtype, np.dtype):
            return bool((a == b).all())
        return np.array_equal(a, b) or bool(np.all(a != a) and np.all(b != b))

    structure: Any = jax.tree.structure(a)
    return structure == jax.tree.structure(b) and jax.tree.all(jax.tree.map(same, a, b))
