"""A kernel function together with its training set: every kernel that a predictor asks for."""

import contextlib
import dataclasses
import functools
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ntkbatch._core import arrays, compat
from ntkbatch._core.node import Node
from ntkbatch._core.traits import KernelFunction
from ntkbatch._core.types import AnyArray, TreeDef
from ntkbatch._engine import family, matvec
from ntkbatch._engine.analysis.tiled_call import Bound
from ntkbatch._engine.batch import BatchedKernel
from ntkbatch._engine.options import BatchOptions
from ntkbatch._engine.tiler import Tiler
from ntkbatch._network import rescaling
from ntkbatch._network.kernel_fn import KernelFn
from ntkbatch._network.rule import KernelRule, requirements_of
from ntkbatch._predict.kernels import checks, padding
from ntkbatch._predict.kernels.example_set import ExampleSet
from ntkbatch._predict.kernels.kernel_result import kernel_in, require_matrix
from ntkbatch._predict.kernels.watching import Trained
from ntkbatch._predict.numerics import host, placement, precision
from ntkbatch._runtime import memory
from ntkbatch._runtime.devices import default_device

INPUT_SHARE = 0.25
"""Inputs that take no more of the limit are read from disk, and `fit` puts them on the device."""
_DIAGONAL_BLOCK, _CHEAP_BLOCK, _CHEAP_PAIR_SECONDS = 64, 512, 1e-8
"""Where pairs take less than that, a further call costs more than those of a larger block."""
_WATCHED = 8
_Result = TypeVar("_Result")

Name: TypeAlias = str | None
"""A kernel: "nngp", "ntk", or None for the result of a function that takes no `get`."""


class _Static(NamedTuple):
    """The keywords that are shared by all examples, without their arrays."""

    treedef: TreeDef
    leaves: tuple[object, ...]


class Source(Node):
    """A pytree whose leaves are the network's hyperparameters, the inputs and array keywords."""

    _children = ("function", "train", "arrays")
    function: KernelFunction | None
    """One of the library's kernel functions, or None."""
    train: ExampleSet
    arrays: list[AnyArray | None]
    user_tiler: Tiler | None
    """What runs any other function, and keeps its programs."""
    static: _Static
    options: BatchOptions
    out: pathlib.Path | None
    wide: bool
    """Whether kernels are computed in float64, and come as `Double`s, while JAX's flag is off."""
    trained: Trained | None = None
    """Any code of the user's, as it was when a predictor was trained with it."""

    def __init__(self, tiler: Tiler, x: object, keywords: Mapping[str, Any]) -> None:
        """From inputs that are arrays already."""
        function = tiler.function if isinstance(tiler.function, KernelFunction) else None
        keywords = {**tiler.keywords, **keywords}
        if function is not None:
            keywords.pop("get", None)
        options, train = tiler.with_store(None).options, ExampleSet.taken_from(x, keywords)
        leaves, treedef = jax.tree.flatten(keywords)
        asked = keywords.get("compute_dtype") if function is not None else None
        self._set(
            function=function,
            train=train,
            arrays=[leaf if arrays.is_array(leaf) else None for leaf in leaves],
            user_tiler=Tiler(tiler.kernel_fn, options) if function is None else None,
            static=_Static(treedef, tuple(None if arrays.is_array(x) else x for x in leaves)),
            options=options,
            out=tiler.out,
            wide=asked is not None and np.dtype(asked) == np.float64 and precision.can_widen(),
        )

    @classmethod
    def checked(
        cls,
        tiler: Tiler,
        x: object,
        keywords: Mapping[str, object],
        name: str,
        labels: int,
        reads: bool = True,
    ) -> Self:
        """From a user's inputs, the argument `name`, for which there are so many `labels`.

        It keeps copies of the arrays that the user may go on to change, and if it `reads`,
        of small ones on disk.
        """
        x = checks.training_inputs(x, name, tiler.function, labels)
        if not isinstance(tiler.function, KernelFunction):
            tiler = tiler.with_function(placement.with_own_arguments(tiler.kernel_fn))
        limit = memory.limit(tiler.options.memory_limit, (default_device(),))[0]
        given = cls(tiler, x, keywords)
        source = placement.owned(given, INPUT_SHARE * limit * reads)
        source = source.replace(train=jax.tree.map(placement.in_one_piece, source.train))
        checks.require_finite(source.train, source.keywords, name)
        return source

    def replace(self, **changes: object) -> Self:
        return self._replace(**changes)

    def watched(self, name: Name) -> Self:
        """For a predictor that is trained now. `test` then refuses a function that has changed."""
        is_ours = self.is_closed or (self.function is not None and self.network is None)
        if is_ours or self.trained:
            return self
        few = np.linspace(0, self.count - 1, min(self.count, _WATCHED)).astype(int)
        examples = self.train.take(few, self.axis)
        call = self._arguments((name,), examples, examples)
        return self._replace(trained=Trained(self.tiler.function, *call))

    def require_unchanged(self) -> None:
        if self.trained:
            self.trained.require_unchanged()

    def with_options(self, **changes: Any) -> Self:
        return self._replace(options=dataclasses.replace(self.options, **changes))

    @property
    def tiler(self) -> Tiler:
        if self.user_tiler is not None:
            return dataclasses.replace(self.user_tiler, options=self.options)
        assert self.function is not None
        return Tiler(self.function, self.options)

    @property
    def kernel_fn(self) -> BatchedKernel:
        """With `train.x` and `train_keywords`, what would make this source again."""
        tiler = self.tiler.with_store(self.out)
        return BatchedKernel(tiler.kernel_fn, tiler.options, tiler.out)

    @property
    def keywords(self) -> dict[str, Any]:
        """Those that all examples share."""
        pairs = zip(self.static.leaves, self.arrays, strict=True)
        return self.static.treedef.unflatten(a if a is not None else s for s, a in pairs)

    @property
    def train_keywords(self) -> dict[str, object]:
        return self.keywords | {name: (rows, None) for name, rows in self.train.paired.items()}

    @property
    def axis(self) -> int:
        """The axis of the inputs that counts examples."""
        requirements = getattr(self.function, "input_req", {})
        axis = self.keywords.get("batch_axis", requirements.get("batch_axis", 0))
        return axis % jax.tree.leaves(self.train.x)[0].ndim

    @property
    def count(self) -> int:
        return self.train.size(self.axis)

    @property
    def itemsize(self) -> int:
        return 8 if self.wide else jnp.result_type(float).itemsize

    @property
    def progress(self) -> bool | None:
        """Whether a loop on the host shows a bar. While it is traced, there is nothing to show."""
        return not compat.is_tracing() and self.options.progress

    @property
    def network(self) -> KernelRule | None:
        """The network of `stax`, if the kernel function is its own."""
        return self.function.layer if isinstance(self.function, KernelFn) else None

    @property
    def is_closed(self) -> bool:
        """Whether it runs no code of the user's, which may close over values of a transform."""
        return self.network is not None and not requirements_of(self.network).opaque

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
        return free and self.network is not None and precision.can_widen()

    def takes_operands(self, test: object) -> bool:
        """Whether a program traced for any arrays like its own and `test` loses nothing.

        It would round float64 inputs, and could not see that they are too large for float32.
        """
        if self.network is None or not self.is_closed:
            return False
        data = jax.tree.leaves((self.train, test))
        if self.wide:
            return not any(np.result_type(x) == np.float64 for x in data)
        reach = rescaling.reach(self.train.x, self.axis, self.keywords.get("mask_constant"))
        return not rescaling.outgrows_float32(self.network, reach)

    def resident_bytes(self, limit: int) -> int:
        """Of its inputs on the device. Larger ones than `fit` copies there are the user's."""
        leaves = jax.tree.leaves(self.train)
        inputs = sum(x.size * x.dtype.itemsize for x in leaves if isinstance(x, Array))
        return inputs * (inputs <= INPUT_SHARE * limit)

    def epsilon(self, dtype: np.dtype) -> float:
        """The relative size of the last digit that `run` keeps of a kernel of this type."""
        kept = precision.DOUBLE_EPSILON if self.wide else jnp.finfo(jnp.result_type(float)).eps
        return float(max(kept, jnp.finfo(dtype).eps if jnp.issubdtype(dtype, jnp.floating) else 0))

    def test(self, x: object, keywords: Mapping[str, object], name: str) -> ExampleSet:
        """New inputs. Of `keywords`, the pairs are for them, and the others are as in training."""
        self.require_unchanged()
        return checks.test_set(
            x, keywords, name, self.train, self.keywords, self.network is not None
        )

    def run(self, function: Callable[..., _Result], *args: object) -> _Result:
        """`function` in the precision of the kernels. Results may be marked as `Double`."""
        if self.wide:
            return precision.call(function, *args)
        return precision.all_rounded(function(*precision.all_rounded(args)))

    def run_on_host(self, function: Callable[..., _Result], *args: object) -> _Result:
        """As `run`, for a function that takes NumPy arrays too. It may return them."""
        if not host.serves(self.train, args):
            return self.run(function, *args)
        return host.call(function, *args) if self.wide else self.run(function, *host.fetched(args))

    def kernels(
        self,
        names: tuple[Name, ...],
        first: ExampleSet,
        second: ExampleSet | None,
        on_host: bool = False,
    ) -> dict[Name, AnyArray]:
        """To be called inside `run`, as are the methods below.

        `on_host` is for a caller that would take them to NumPy anyway, which spares a copy.
        """
        with self._full_products():
            bound = self._bind(names, first, second)
            result = self.tiler.run(bound)
        sizes = first.size(self.axis), (second or first).size(self.axis)
        return {name: padding.cut(kernel_in(result, name), sizes, bound, on_host) for name in names}

    def is_pairwise(self, name: Name, examples: ExampleSet) -> bool:
        """Whether the kernel of two examples is the same whichever others are in their sets."""
        calls = [(examples, self.train), *[(self.train, None)] * (not self.is_closed)]
        with self._full_products():
            return all(padding.is_pairwise(self._bind((name,), *s).tiled.job) for s in calls)

    def family_parts(
        self, functions: Sequence[family.AnyKernelFn], most: int, name: Name
    ) -> list[list[int]]:
        """`family.parts` for the training set's kernel."""
        return family.parts(functions, most, *self._arguments((name,), self.train, None))

    def family_kernels(
        self,
        functions: Sequence[family.AnyKernelFn],
        name: Name,
        first: ExampleSet,
        second: ExampleSet | None,
    ) -> AnyArray:
        """The kernel of each of `functions` in place of its own, for one of `family_parts`."""
        args, keywords = self._arguments((name,), first, second)
        with self._full_products():
            return kernel_in(family.kernels(self.tiler, functions, args, keywords), name)

    def bound(self, name: Name) -> Bound:
        """The call for the training set's kernel, read and not run."""
        return self.tiler.bind(*self._arguments((name,), self.train, None))

    def train_kernels(self, names: tuple[Name, ...]) -> dict[Name, AnyArray]:
        if self.out is None:
            return self.kernels(names, self.train, None)
        return {name: np.asarray(kernel[...]) for name, kernel in self.stored(names).items()}

    def stored(self, names: tuple[Name, ...]) -> dict[Name, Any]:
        """The training set's kernels as Zarr arrays, written to `out` unless they are there."""
        args, keywords = self._arguments(names, self.train, None)
        with self._full_products():
            result = self.tiler.with_store(self.out)(*args, **keywords)
        return {name: kernel_in(result, name) for name in names}

    def products(
        self, names: tuple[Name, ...], first: ExampleSet | None, v: Array
    ) -> dict[Name, AnyArray]:
        """K v, with the training set as K's columns, and as its rows unless `first` is given."""
        sets = (self.train, None) if first is None else (first, self.train)
        with self._full_products():
            bound = self._bind(names, *sets)
        if (size := bound.tiled.layout.sizes[1]) != self.count:
            v = padding.with_zeros(v, size)
        layout = bound.tiled.layout
        outputs = range(len(layout.ports))
        places = layout.assemble(outputs, None)
        place = {name: kernel_in(places, name) for name in names}
        wanted = sorted(set(place.values()))
        with self._full_products():
            results = matvec.products(bound, v, [index in wanted for index in outputs])
        sizes = (sets[0].size(self.axis),)
        return {n: padding.cut(results[wanted.index(place[n])], sizes, bound, False) for n in names}

    def diagonal(self, name: Name, examples: ExampleSet) -> Array:
        """k(x, x) for each example, from small blocks along the diagonal."""
        # Under a transform, a result cannot be brought from one set of devices to another.
        devices = {} if compat.is_tracing() else {"mesh": None, "device_count": 1}
        local = self.with_options(progress=False, **devices)

        def of(block: ExampleSet) -> Array:
            kernel = local.kernels((name,), block, None, on_host=True)[name]
            require_matrix(kernel.shape)
            return host.floats(kernel).diagonal()

        side, limit = _DIAGONAL_BLOCK, self.options.memory_limit
        has_room = padding.has_room(self.itemsize * _CHEAP_BLOCK**2, limit)
        if examples.size(self.axis) > side and has_room and host.serves(examples):
            with self._full_products():
                job = local._bind((name,), examples.take(slice(side), self.axis), None).tiled.job
            is_known = padding.is_pairwise(job) and not job.untraceable
            if is_known and padding.pair_seconds(job) < _CHEAP_PAIR_SECONDS:
                side = _CHEAP_BLOCK
        return host.placed(examples.in_blocks(of, self.axis, side, False))

    def _bind(self, names: tuple[Name, ...], first: ExampleSet, second: ExampleSet | None) -> Bound:
        """The call, perhaps on sets with further examples, which `padding.cut` takes out again."""
        limit = self.options.memory_limit

        def call(tiler: Tiler, *sets: Any) -> Bound:
            return tiler.bind(*self._arguments(names, *sets))

        padded = None
        if self.options.mesh is None and not self.is_shared:
            steady = self.tiler.with_options(memory_limit=limit and padding.steady(limit))
            sets = first, second
            padded = padding.bind(
                functools.partial(call, steady), sets, self.axis, limit, self.is_closed
            )
        return padded or call(self.tiler, first, second)

    def _arguments(
        self, names: tuple[Name, ...], first: ExampleSet, second: ExampleSet | None
    ) -> tuple[tuple[object, ...], dict[str, object]]:
        get = () if names == (None,) else (names[0] if len(names) == 1 else names,)
        other = first if second is None else second
        pairs: dict[str, object] = {k: (rows, other.paired[k]) for k, rows in first.paired.items()}
        if first.rng is not None:
            keys = tuple(k[0] if type(k) is tuple else k for k in (first.rng, self.keywords["rng"]))
            pairs["rng"] = first.rng if second is None else keys
        return (first.x, second and second.x, *get), self.keywords | pairs

    def _full_products(self) -> contextlib.AbstractContextManager[object]:
        """By default a user's products keep 11 bits on recent GPUs and 8 on TPUs.

        Every estimate of rounding here counts on all the bits of the kernel's type.
        """
        is_chosen = jax.config.jax_default_matmul_precision is not None  # type: ignore[attr-defined]
        if is_chosen or self.is_closed:
            return contextlib.nullcontext()
        return jax.default_matmul_precision("highest")
