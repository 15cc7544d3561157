"""The only place that knows how JAX's versions differ."""

import contextlib
import functools
import importlib
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.extend.backend
import jax.extend.core
import numpy as np
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import batching, mlir, partial_eval
from jax.sharding import AbstractMesh, Mesh, PartitionSpec, Sharding
from jax.typing import DTypeLike

from ntkbatch._core.types import Device, Shape

_Arguments = ParamSpec("_Arguments")
_Tree = TypeVar("_Tree")
_Pruned = tuple[list[bool], JaxprEqn | None]
_GPU_PLATFORMS = ("cuda", "rocm")

ffi = importlib.import_module("jax.ffi" if hasattr(jax, "ffi") else "jax.extend.ffi")
enable_x64: Callable[[bool], contextlib.AbstractContextManager[None]] = importlib.import_module(
    "jax" if hasattr(jax, "enable_x64") else "jax.experimental"
).enable_x64
InconclusiveDimensionOperation: type[Exception] = importlib.import_module(
    "jax.errors" if hasattr(jax.errors, "InconclusiveDimensionOperation") else "jax.core"
).InconclusiveDimensionOperation


def shard_map(
    function: Callable[_Arguments, _Tree], mesh: Mesh, in_specs: object, out_specs: object
) -> Callable[_Arguments, _Tree]:
    """`shard_map` without its check of which values differ between devices."""
    specs: dict[str, Any] = {"mesh": mesh, "in_specs": in_specs, "out_specs": out_specs}
    if hasattr(jax, "shard_map"):
        return jax.shard_map(function, check_vma=False, **specs)
    module = importlib.import_module("jax.experimental.shard_map")
    return module.shard_map(function, check_rep=False, **specs)


def allow_in_shard_map(primitive: Primitive) -> None:
    """Tells older JAX that a primitive's results vary wherever one of its operands does."""
    if not hasattr(jax, "shard_map"):
        module = importlib.import_module("jax.experimental.shard_map")
        module.register_standard_rewrite(primitive)
        module.register_standard_check(primitive)


def register_batching(primitive: Primitive, rule: Callable[..., tuple[object, object]]) -> None:
    """`rule(operands, axes, **params)` gives results and their axes. Some axis is not None."""

    def batched(
        _: object, operands: Sequence[jax.Array], axes: Sequence[int | None], **params: object
    ) -> tuple[object, object]:
        if any(axis is not None for axis in axes):
            return rule(operands, axes, **params)
        results = primitive.bind(*operands, **params)
        return results, [None] * len(results) if primitive.multiple_results else None

    batching.fancy_primitive_batchers[primitive] = batched


def register_pruning(primitive: Primitive, rule: Callable[[list[bool], JaxprEqn], _Pruned]) -> None:
    """`rule(used results, equation)` gives the operands in use, and the equation that is left."""

    def pruned(used: list[bool], *rest: object) -> _Pruned:
        return rule(used, next(item for item in rest if isinstance(item, JaxprEqn)))

    partial_eval.dce_rules[primitive] = pruned


def type_of(value: object) -> jax.core.ShapedArray:
    return (getattr(jax, "typeof", None) or jax.core.get_aval)(value)  # type: ignore[attr-defined]


def varying_axes(value: object) -> frozenset[Hashable]:
    """The axes of an enclosing `shard_map` along which `value` differs, where JAX tracks them."""
    if not isinstance(value, jax.core.Tracer):
        return frozenset()
    manual = getattr(value.aval, "manual_axis_type", None)
    return frozenset(manual.varying if manual else getattr(value.aval, "vma", ()))


def vary(value: _Tree, axes: frozenset[Hashable]) -> _Tree:
    """Marks `value` as differing along `axes`. Does nothing outside a `shard_map`."""
    missing = tuple(axes - varying_axes(value))
    if not missing or not is_per_device():
        return value
    if hasattr(jax.lax, "pcast"):
        return jax.lax.pcast(value, missing, to="varying")
    return jax.lax.pvary(value, missing)  # type: ignore[attr-defined]


def vary_together(tree: _Tree, others: object = ()) -> _Tree:
    """Marks every array in `tree` as differing wherever one of them, or one of `others`, does."""
    axes = frozenset().union(*map(varying_axes, jax.tree.leaves((tree, others))))
    return jax.tree.map(lambda value: vary(value, axes), tree)


def shaped_array(
    shape: Shape, dtype: DTypeLike, varying: frozenset[Hashable]
) -> jax.core.ShapedArray:
    aval: Any = jax.core.ShapedArray(shape, dtype)
    if not varying:
        return aval
    mesh = jax.sharding.get_abstract_mesh()
    aval = aval.update(
        sharding=jax.sharding.NamedSharding(mesh, PartitionSpec(*[None] * len(shape)))
    )
    if hasattr(aval, "manual_axis_type"):
        return aval.update(manual_axis_type=aval.manual_axis_type.update(varying=varying))
    return aval.update(vma=varying)


def _abstract_mesh() -> AbstractMesh | None:
    """That of `jax.set_mesh` or of an enclosing `shard_map`, where JAX keeps one."""
    if not hasattr(jax.sharding, "get_abstract_mesh"):
        return None
    mesh = jax.sharding.get_abstract_mesh()
    return mesh if getattr(mesh, "axis_names", ()) else None


def is_per_device() -> bool:
    """Whether the caller is inside `pmap` or `shard_map`."""
    if getattr(_abstract_mesh(), "manual_axes", ()):
        return True
    if jax.__version_info__ >= (0, 8) and getattr(jax.config, "jax_pmap_shmap_merge", True):
        return False  # `pmap` is a `shard_map`.
    return bool(jax.core.nonempty_axis_env_DO_NOT_USE())  # type: ignore[attr-defined]


def has_ambient_mesh() -> bool:
    """Whether the caller is under `jax.set_mesh`, or inside a `shard_map`."""
    return _abstract_mesh() is not None


def ambient_mesh() -> Mesh | None:
    """The devices of `jax.set_mesh`, or None. Not to be asked under a transform."""
    if not has_ambient_mesh():
        return None
    with contextlib.suppress(ValueError):
        if hasattr(jax.sharding, "get_mesh"):
            mesh = jax.sharding.get_mesh()
        else:
            mesh = jax.device_put(np.False_, PartitionSpec()).sharding.mesh
        return None if mesh.empty else mesh
    return None


def explicit_mesh(values: Iterable[object]) -> AbstractMesh | None:
    """The mesh whose shardings are part of the types of `values` or of new arrays, if any."""
    if not hasattr(jax, "typeof") or is_per_device():
        return None
    meshes = [_abstract_mesh(), *(type_of(x).sharding.mesh for x in values)]
    return next((mesh for mesh in meshes if getattr(mesh, "explicit_axes", ())), None)


def auto_axes(
    function: Callable[_Arguments, _Tree], out_sharding: object
) -> Callable[_Arguments, _Tree]:
    """`function` with the axes of an explicit mesh left to the compiler."""
    keyword = "out_sharding" if jax.__version_info__ >= (0, 6, 1) else "out_shardings"
    return _explicit_sharding().auto_axes(function, **{keyword: out_sharding})


def reshard(array: jax.Array, sharding: Sharding) -> jax.Array:
    """`array` with `sharding`, on an explicit mesh, as a part of its type."""
    return _explicit_sharding().reshard(array, sharding)


def _explicit_sharding() -> types.ModuleType:
    name = "jax.sharding" if hasattr(jax.sharding, "auto_axes") else "jax.experimental.shard"
    return importlib.import_module(name)


def no_abstract_mesh() -> contextlib.AbstractContextManager[object]:
    """Traces as if there were no `jax.set_mesh`, so that the jaxpr can run on any devices."""
    if not has_ambient_mesh() or is_per_device() or not hasattr(jax.sharding, "use_abstract_mesh"):
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(AbstractMesh((), ()))


def keeps_explicit_mesh(eqn: Any) -> bool:
    """Whether an equation was traced under one, by a JAX whose `no_abstract_mesh` does nothing."""
    mesh = getattr(eqn.ctx, "cur_abstract_mesh", None)
    return not hasattr(jax.sharding, "use_abstract_mesh") and bool(
        getattr(mesh, "explicit_axes", 0)
    )


def in_like_shard_map(function: Callable[..., _Tree]) -> Callable[..., _Tree] | None:
    """`function` inside a `shard_map` like the caller's, to be run once outside of that.

    Returns None if there are too few devices to make one, or JAX cannot leave the caller's.
    """
    outer = jax.sharding.get_abstract_mesh()
    device = getattr(outer, "abstract_device", None)
    local = jax.local_devices(backend=getattr(device, "platform", None))
    if outer.size > len(local) or not hasattr(jax.sharding, "use_abstract_mesh"):
        return None
    devices = np.reshape(local[: outer.size], outer.axis_sizes)
    mesh, axes = Mesh(devices, outer.axis_names), frozenset(outer.manual_axes)
    whole, split = PartitionSpec(), PartitionSpec(tuple(axes))

    def stacked(*args: object) -> _Tree:
        return jax.tree.map(lambda x: vary(x[None], axes), function(*args))

    mapped = jax.shard_map(stacked, mesh=mesh, axis_names=axes, in_specs=whole, out_specs=split)
    return lambda *args: jax.tree.map(lambda x: x[0], mapped(*args))


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Leaves every enclosing trace and mesh, so that programs can be compiled and run."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.core.eval_context())
        stack.enter_context(jax.disable_jit(False))
        if has_ambient_mesh():
            with contextlib.suppress(ValueError):  # Refused while an axis name is bound.
                stack.enter_context(_no_mesh())
            if hasattr(jax.sharding, "use_abstract_mesh"):
                stack.enter_context(jax.sharding.use_abstract_mesh(AbstractMesh((), ())))
        yield


def _no_mesh() -> contextlib.AbstractContextManager[object]:
    if jax.__version_info__ >= (0, 10, 2):
        return jax.set_mesh(None)
    set_mesh = getattr(jax, "set_mesh", None) or jax.sharding.use_mesh  # type: ignore[attr-defined]
    return set_mesh(Mesh(np.empty((), object), ()))


def is_tracing() -> bool:
    """Whether the caller is under any transform, whose tracers a closure might then hold."""
    state = getattr(jax.extend.core, "get_opaque_trace_state", None)
    state = state or functools.partial(jax.core.get_opaque_trace_state, "flax")  # type: ignore[attr-defined]
    current = state()
    with jax.core.eval_context():
        return bool(current != state())


def _traces() -> Any:
    return jax.extend.core if hasattr(jax.extend.core, "set_current_trace") else jax.core


def current_trace() -> object:
    """The innermost transform, for `in_trace`."""
    with _traces().take_current_trace() as trace:
        return trace


def in_trace(trace: object) -> contextlib.AbstractContextManager[object]:
    """Leaves the transforms that were entered since `current_trace` gave `trace`."""
    return _traces().set_current_trace(trace)


def tracing_context() -> Hashable:
    """The settings under which one function traces to different programs."""
    config: Any = jax.config
    return config.jax_enable_x64, config.jax_default_matmul_precision, is_per_device()


def is_exported(context: mlir.LoweringRuleContext) -> bool:
    """Whether a lowering rule, given its `context`, is being run by `jax.export`."""
    return bool(context.module_context.lowering_parameters.for_export)


def export_platforms(names: Iterable[str]) -> tuple[str, ...]:
    """Platforms as `jax.export` knows them. "gpu" is this machine's kind, or else either kind."""
    known: list[str] = []
    for name in map(str.lower, names):
        if name == "gpu":
            local = jax.extend.backend.backends()
            known += [kind for kind in _GPU_PLATFORMS if kind in local] or _GPU_PLATFORMS
        else:
            known.append(name)
    return tuple(dict.fromkeys(known))


def bind(
    primitive: Primitive, operands: Iterable[object], params: Mapping[str, object]
) -> list[jax.Array]:
    """The results of one equation of a jaxpr."""
    prepared = primitive.get_bind_params(params)
    functions, params = prepared if isinstance(prepared, tuple) else ((), prepared)
    results = primitive.bind(*functions, *operands, **params)
    return list(results) if primitive.multiple_results else [results]


@contextlib.contextmanager
def lowering_in_x64(context: mlir.LoweringRuleContext) -> Iterator[mlir.LoweringRuleContext]:
    """Enables 64-bit types within a lowering rule, and gives the `context` to go on with.

    JAX hands every function its symbolic sizes as the default integer, which changes here. So they
    are converted, and no function that was emitted outside is reused.
    """
    if context.dim_var_values and not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        ir = importlib.import_module("jax.extend.mlir.ir")
        convert = importlib.import_module("jax.extend.mlir.dialects.stablehlo").convert
        int64 = ir.RankedTensorType.get([], ir.IntegerType.get_signless(64))
        module, caches = context.module_context, ("lowering_cache", "cached_primitive_lowerings")
        context = context.replace(
            module_context=module.replace(**{name: {} for name in caches if hasattr(module, name)}),
            dim_var_values=[convert(int64, size) for size in context.dim_var_values],
        )
    with enable_x64(True):
        yield context


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a `scan`'s operands are constants, and how many are carried."""
    if "num_carry" in params:
        return params["num_consts"], params["num_carry"]
    constants, carry, _ = params["ft_in"].unpack()
    return len(constants), len(carry)


reshaped_in_place = jax.jit(
    jax.numpy.reshape,
    static_argnums=1,
    donate_argnums=0 if jax.__version_info__ >= (0, 8, 3) else (),
)
"""Gives up its argument, where JAX can reuse a buffer for another shape. Older ones warn."""


def on_device(device: Device) -> Sharding:
    """The sharding of an array that lies whole on one device."""
    make = getattr(jax.sharding, "make_single_device_sharding", None)
    return (make or jax.sharding.SingleDeviceSharding)(device)
