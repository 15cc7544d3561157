"""A network's kernel function: checks a call, and finds the compiled one of its kind."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from ntkbatch._core import cache, compat, wide
from ntkbatch._core.traits import Family, KernelFunction, Traits
from ntkbatch._core.types import PyTree, TreeDef
from ntkbatch._network import inputs, lowering, rescaling, sharing
from ntkbatch._network.compiled import CompiledCall, PackedNetwork
from ntkbatch._network.inputs import Examples
from ntkbatch._network.options import KernelOptions
from ntkbatch._network.readouts import Readouts
from ntkbatch._network.rule import KernelRule, requirements_of
from ntkbatch._runtime.devices import device_of, has_float64


class _Call(NamedTuple):
    compiled: CompiledCall
    x1: Examples
    x2: Examples | None
    options: KernelOptions


class KernelFn(KernelFunction):
    """The kernels of `layer` at infinite width. A pytree whose leaves are its hyperparameters."""

    _children = ("layer",)
    _takes_compute_dtype = True
    layer: KernelRule

    def __init__(self, layer: KernelRule) -> None:
        self._set(layer=layer)

    def __call__(
        self,
        x1_or_kernel: object,
        x2: object = None,
        get: object = None,
        *,
        pattern: object = None,
        mask_constant: float | None = None,
        diagonal_batch: bool | None = None,
        diagonal_spatial: bool | None = None,
        backend: str = "auto",
        compute_dtype: object = None,
        **kwargs: object,
    ) -> PyTree:
        """Computes the kernels between two sets of examples, in the widest enabled float type.

        Args:
            x1_or_kernel: An array of examples, a `Kernel`, or nested lists or tuples of either.
            x2: The second set of examples. None means the first again.
            get: "nngp", "ntk" or another field of `Kernel`; a tuple of them, for a namedtuple;
                or None, for the whole `Kernel`.
            pattern: The graphs that `Aggregate` layers read, as (for x1, for x2).
            mask_constant: Entries of the inputs that equal this number, or NaN, are hidden.
            diagonal_batch: False gives `cov1` and `cov2` two batch axes.
            diagonal_spatial: True keeps only pairs of equal positions. By default that is done
                when the output depends on no others.
            backend: "native" (C++), "cuda" (NVIDIA GPUs), "xla" (fused), "reference" (layer by
                layer), or "auto".
            compute_dtype: "float64" or "float32". Without `jax_enable_x64`, a result computed in
                float64 is rounded to float32 at the end.
            **kwargs: `batch_axis` and `channel_axis` of the inputs, for layers that name none or
                keep the default; and keywords for layers of your own. Any other is refused, but
                for an unused `rng`.

        Returns:
            For each output of the network, what `get` names. A kernel has the shape (n1, n2),
            followed by any spatial axes of the output.

        Example:
            >>> _, _, kernel_fn = stax.serial(stax.Dense(512), stax.Relu(), stax.Dense(1))
            >>> print(kernel_fn(np.array([[1.0, 1.0], [2.0, 2.0]]), None, "ntk").round(3))
            [[1. 2.]
             [2. 4.]]
        """
        kwargs |= {"pattern": pattern, "mask_constant": mask_constant, "backend": backend}
        kwargs |= {"diagonal_batch": diagonal_batch, "diagonal_spatial": diagonal_spatial}
        network, call = self._bind(x1_or_kernel, x2, get, compute_dtype=compute_dtype, **kwargs)
        return call.compiled(network, call.x1, call.x2, call.options, x2 is x1_or_kernel)

    def _traits(self, *args: object, **kwargs: object) -> Traits:
        return self._read(*args, **kwargs).compiled.lowering.traits

    def _packed(self, *args: object, **kwargs: object) -> KernelFunction:
        network, call = self._bind(*args, **kwargs)
        sources = jax.tree.leaves(call.compiled.lowering.sources)
        if any(0 in k.shape1 + k.shape2 for k in sources):
            return self  # Nothing is fused for an empty set, so its packing suits no other size.
        return _Packed(network, cache.structure_of(self.layer), call.compiled.widens)

    @classmethod
    def _families(cls, functions: Sequence[Self], most: int) -> list[Family]:
        return [
            Family(places, cls(layer) if len(places) > 1 else functions[places[0]])
            for places, layer in sharing.families([f.layer for f in functions], most)
        ]

    def _stands_in(self, last: Self, /, *args: object, **kwargs: object) -> bool:
        assert isinstance(self.layer, Readouts)
        try:
            alone = last._read(*args, **kwargs)
            if not {"nngp", "ntk"}.issuperset(alone.options.fields):
                return False
            together = self._read(*args, **kwargs)
        except (TypeError, ValueError, NotImplementedError):
            return False  # If a member is at fault, its own call says so in its own terms.
        return self.layer.is_as_fast(together.compiled.lowering, alone.compiled.lowering)

    def _bind(self, *args: object, **kwargs: object) -> tuple[PackedNetwork, _Call]:
        """The call in a type that suits its data, and the hyperparameters packed for it."""
        compiled, x1, x2, options = call = self._read(*args, **kwargs)
        how, constant = compiled.lowering, options.keywords["mask_constant"]
        reach = rescaling.reach((x1, None if x2 is x1 else x2), how.traits.example_axis, constant)
        free = options.compute_dtype is None and has_float64(how.platform)
        if free and options.dtype == np.float32 and rescaling.outgrows_float32(self.layer, reach):
            call = self._compiled(x1, x2, options._replace(compute_dtype=np.dtype(np.float64)))
        return call.compiled.pack(self.layer, reach), call

    def _read(
        self, x1_or_kernel: object, x2: object = None, get: object = None, **keywords: object
    ) -> _Call:
        sets = inputs.checked(x1_or_kernel, x2, self._takes_one_input)
        options = KernelOptions.checked(self.layer, get, keywords)
        lacks_ntk = any(inputs.is_kernel(k) and k.ntk is None for k in inputs.leaves(sets))
        if lacks_ntk and options.get is not None and options.ntk:
            raise ValueError(
                "`get` asks for the NTK, but the input Kernel's `ntk` is None. Make that Kernel "
                "with get=None."
            )
        return self._compiled(*sets, options)

    def _compiled(self, x1: Examples, x2: Examples | None, options: KernelOptions) -> _Call:
        data, nesting = jax.tree.flatten((x1, x2))
        platform = device_of(*data).platform
        structure = cache.structure_of(self.layer)
        # A function of the user's may close over a tracer, which must not be kept.
        if options.requirements.opaque and compat.is_tracing():
            programs = cache.ProgramCache()
        else:
            programs = cache.programs_for(self.layer, (KernelFn, structure))
        shapes = tuple(getattr(x, "shape", ()) for x in data)
        key = nesting, shapes, options.key(), platform, wide.is_needed(options.dtype)
        if key not in programs:
            outline = options.outline()
            sources = inputs.describe(x1, x2, outline)
            how = lowering.choose(_with_placeholders(structure), sources, outline, platform)
            if inputs.is_kernel(inputs.leaves(x1)[0]):
                how = how._replace(traits=how.traits._replace(example_axis=0))
            programs[key] = CompiledCall(how, outline)
        return _Call(programs[key], x1, x2, options)

    @property
    def _takes_one_input(self) -> bool:
        return self.layer._nesting(None) == 0

    @property
    def input_req(self) -> dict[str, Any]:
        """What the network needs of its input's kernel, as keywords for `stax.requires`."""
        needs = requirements_of(self.layer)
        keywords = {
            "batch_axis": needs.batch_axis,
            "channel_axis": needs.channel_axis,
            "diagonal_batch": False if needs.full_batch else None,
            "diagonal_spatial": needs.diagonal,
        }
        return {name: value for name, value in keywords.items() if value is not None}

    @property
    def __name__(self) -> str:
        return self.layer._name

    def __repr__(self) -> str:
        return f"{self.layer!r}.kernel_fn"


class _Packed(KernelFunction):
    """A `KernelFn` whose hyperparameters are packed, for one kind of call on sets of any size."""

    _children = ("network",)
    network: PackedNetwork
    structure: TreeDef
    widens: bool

    def __init__(self, network: PackedNetwork, structure: TreeDef, widens: bool) -> None:
        self._set(network=network, structure=structure, widens=widens)

    def _examples(self, x: object) -> object:
        return wide.protected(x) if self.widens else x

    def __call__(self, x1: object, x2: object, *args: object, **kwargs: object) -> PyTree:
        compiled, first, second, options = self._read(x1, x2, *args, **kwargs)
        if self.widens:
            given = jax.tree.leaves((x1, x2), wide.is_words)
            first, second = jax.tree.unflatten(jax.tree.structure((first, second)), given)
        return compiled(self.network, first, second, options)

    def _traits(self, *args: object, **kwargs: object) -> Traits:
        return self._read(*args, **kwargs).compiled.lowering.traits

    def _read(self, x1: object, x2: object, *args: object, **kwargs: object) -> _Call:
        kwargs |= {"compute_dtype": "float64"} if self.widens else {}
        kernel_fn = KernelFn(_with_placeholders(self.structure))
        return kernel_fn._read(*wide.outlined((x1, x2)), *args, **kwargs)


def _with_placeholders(structure: TreeDef) -> KernelRule:
    """A network for a dry run, since its own hyperparameters may be traced or abstract."""
    return structure.unflatten([1.0] * structure.num_leaves)
