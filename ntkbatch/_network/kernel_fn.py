"""A network's kernel function: checks a call, and finds the compiled one of its kind."""

import contextlib
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from ntkbatch._core import arguments, cache, compat, wide
from ntkbatch._core import get as getting
from ntkbatch._core.spelling import suggestion
from ntkbatch._core.traits import KernelFunction, Traits
from ntkbatch._network import inputs, keywords, lowering
from ntkbatch._network.compiled import Compiled
from ntkbatch._network.state import Context
from ntkbatch._runtime.devices import device_of

if TYPE_CHECKING:
    from ntkbatch._network.layer import Layer

_OPTIONS = (
    "x2",
    "get",
    "pattern",
    "mask_constant",
    "diagonal_batch",
    "diagonal_spatial",
    "backend",
    "compute_dtype",
    "batch_axis",
    "channel_axis",
    "rng",
)


class KernelFn(KernelFunction):
    """The kernels of `layer` at infinite width. A pytree whose leaves are its hyperparameters."""

    _children = ("layer",)
    layer: "Layer"

    def __init__(self, layer: "Layer") -> None:
        self._set(layer=layer)

    def __call__(
        self,
        x1_or_kernel: Any,
        x2: Any = None,
        get: Any = None,
        *,
        pattern: Any = None,
        mask_constant: float | None = None,
        diagonal_batch: bool | None = None,
        diagonal_spatial: bool | None = None,
        backend: str = "auto",
        compute_dtype: Any = None,
        **kwargs: Any,
    ) -> Any:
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
            backend: "native" (C++), "xla" (fused), "reference" (layer by layer), or "auto".
            compute_dtype: "float64" or "float32". Without `jax_enable_x64`, a result computed in
                float64 is rounded to float32 at the end.
            **kwargs: `batch_axis` and `channel_axis` of the inputs, for layers that name none; and
                keywords for layers of your own. Any other is refused, but for an unused `rng`.
        """
        operands, compiled, x1, second, get, kw = self._bind(
            x1_or_kernel,
            x2,
            get,
            pattern=pattern,
            mask_constant=mask_constant,
            diagonal_batch=diagonal_batch,
            diagonal_spatial=diagonal_spatial,
            backend=backend,
            compute_dtype=compute_dtype,
            **kwargs,
        )
        return compiled(operands, x1, second, x2 is x1_or_kernel, get, kw)

    def _packed(self, *args: Any, **kwargs: Any) -> KernelFunction:
        (program, packed, static), compiled, *_ = self._bind(*args, **kwargs)
        return _Packed((program, packed), static, jax.tree.structure(self.layer), compiled.widens)

    def _bind(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The packed hyperparameters and what `_prepare` gives, in a type that suits the data."""
        from ntkbatch._network import rescaling  # It imports the layers, which import this.

        compiled, x1, x2, get, kw = self._prepare(*args, **kwargs)
        data = x1, None if x2 is x1 else x2
        reach = rescaling.reach(data, compiled.route.traits.example_axis, kw["mask_constant"])
        free = kwargs.get("compute_dtype") is None and compiled.route.platform != "tpu"
        if free and compiled.dtype == np.float32 and rescaling.outgrows_float32(self.layer, reach):
            kwargs["compute_dtype"] = "float64"
            compiled = self._prepare(*args, **kwargs)[0]
        return compiled.pack(self.layer, reach), compiled, x1, x2, get, kw

    def _traits(self, *args: Any, **kwargs: Any) -> Traits:
        return self._prepare(*args, **kwargs)[0].route.traits

    def _prepare(
        self,
        x1_or_kernel: Any,
        x2: Any = None,
        get: Any = None,
        *,
        pattern: Any = None,
        mask_constant: float | None = None,
        diagonal_batch: bool | None = None,
        diagonal_spatial: bool | None = None,
        backend: str = "auto",
        compute_dtype: Any = None,
        **kwargs: Any,
    ) -> tuple[Compiled, Any, Any, getting.Get, dict[str, Any]]:
        keywords.check("kernel_fn", kwargs, _OPTIONS, self.layer)
        needs = keywords.requirements_of(self.layer)
        for name in ("batch_axis", "channel_axis"):
            if (axis := kwargs.pop(name, None)) is not None:
                given: dict[str, Any] = {name: arguments.integer(name, axis)}
                needs = needs._replace(**given)
        kw = kwargs if needs.foreign else {}
        kw |= {"pattern": pattern, "mask_constant": keywords.mask_constant(mask_constant)}
        if backend not in lowering.BACKENDS:
            hint = suggestion(str(backend), lowering.BACKENDS)
            raise ValueError(f"{backend!r} is not a backend. {hint}")
        x1, x2 = inputs.checked(x1_or_kernel, x2, self._takes_one_input)
        get = getting.canonical(get)
        fields = getting.names_in(get)
        if get is not None and "ntk" in fields:
            _require_ntk(x1)
        diagonal = tuple(d if d is None else bool(d) for d in (diagonal_batch, diagonal_spatial))
        dtype = _float_type(compute_dtype)
        data, nesting = jax.tree.flatten((x1, x2))
        platform = device_of(*data).platform

        hyperparameters, structure = jax.tree.flatten(self.layer)
        # A function of the user's may close over a tracer, which must not be kept.
        fleeting = needs.opaque and compat.is_tracing()
        programs = (
            cache.ProgramCache()
            if fleeting
            else cache.programs_for(self.layer, (KernelFn, structure))
        )
        outline = keywords.outline(kw)
        shapes = tuple(getattr(x, "shape", ()) for x in data)
        options = frozenset(fields), diagonal, backend, needs, tuple(outline.values())
        key = nesting, shapes, options, platform, dtype, wide.is_needed(dtype)
        if key not in programs:
            # Placeholders stand in for the hyperparameters, which may be traced or abstract.
            layer = jax.tree.unflatten(structure, [1.0] * len(hyperparameters))
            sources = inputs.describe(x1, x2, needs, diagonal[0], diagonal[1], Context(outline))
            found = lowering.find(layer, sources, dtype, backend, platform, "ntk" in fields)
            if inputs.is_kernel(inputs.leaves(x1)[0]):
                found = found._replace(traits=found.traits._replace(example_axis=0))
            programs[key] = Compiled(found._replace(eager=needs.foreign), fields, dtype)
        return programs[key], x1, x2, get, kw

    @property
    def _takes_one_input(self) -> bool:
        return self.layer._nesting(None) == 0

    @property
    def input_req(self) -> dict[str, Any]:
        """What the network needs of its input's kernel, as keywords for `stax.requires`."""
        needs = keywords.requirements_of(self.layer)
        found = {
            "batch_axis": needs.batch_axis,
            "channel_axis": needs.channel_axis,
            "diagonal_batch": False if needs.full_batch else None,
            "diagonal_spatial": needs.diagonal,
        }
        return {name: value for name, value in found.items() if value is not None}

    @property
    def __name__(self) -> str:
        return self.layer._name

    def __repr__(self) -> str:
        return f"{self.layer!r}.kernel_fn"


class _Packed(KernelFunction):
    """A `KernelFn` whose hyperparameters are packed, for one kind of call on sets of any size."""

    _children = ("arrays",)
    arrays: Any
    static: Any
    structure: Any
    widens: bool

    def __init__(self, arrays: Any, static: Any, structure: Any, widens: bool) -> None:
        self._set(arrays=arrays, static=static, structure=structure, widens=widens)

    def _examples(self, x: Any) -> Any:
        return wide.protected(x) if self.widens else x

    def __call__(self, x1: Any, x2: Any, *args: Any, **kwargs: Any) -> Any:
        compiled, *checked, get, kw = self._prepare(x1, x2, *args, **kwargs)
        given = jax.tree.leaves((x1, x2), wide.is_words)
        x1, x2 = jax.tree.unflatten(jax.tree.structure(checked), given) if self.widens else checked
        return compiled((*self.arrays, self.static), x1, x2, False, get, kw)

    def _traits(self, *args: Any, **kwargs: Any) -> Traits:
        return self._prepare(*args, **kwargs)[0].route.traits

    def _prepare(self, x1: Any, x2: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        blank = KernelFn(self.structure.unflatten([1.0] * self.structure.num_leaves))
        kwargs |= {"compute_dtype": "float64"} if self.widens else {}
        return blank._prepare(*wide.outlined((x1, x2)), *args, **kwargs)


def _float_type(compute_dtype: Any) -> np.dtype:
    if compute_dtype is None:
        return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))
    with contextlib.suppress(TypeError, ValueError):
        if np.dtype(compute_dtype) in (np.float32, np.float64):
            return np.dtype(compute_dtype)
    raise ValueError(
        f'`compute_dtype` must be None, "float32" or "float64", but is {compute_dtype!r}.'
    )


def _require_ntk(x1: Any) -> None:
    if any(inputs.is_kernel(k) and k.ntk is None for k in inputs.leaves(x1)):
        raise ValueError(
            "`get` asks for the NTK, but the input Kernel's `ntk` is None. Make that Kernel with "
            "get=None."
        )
