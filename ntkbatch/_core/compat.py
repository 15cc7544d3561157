"""The only place that knows how JAX's versions differ."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.extend.core
import numpy as np
from jax.interpreters import batching, partial_eval

ffi: Any = importlib.import_module("jax.ffi" if hasattr(jax, "ffi") else "jax.extend.ffi")
enable_x64: Any = importlib.import_module(
    "jax" if hasattr(jax, "enable_x64") else "jax.experimental"
).enable_x64
InconclusiveDimensionOperation: Any = importlib.import_module(
    "jax.errors" if hasattr(jax.errors, "InconclusiveDimensionOperation") else "jax.core"
).InconclusiveDimensionOperation


def shard_map(function: Any, mesh: Any, in_specs: Any, out_specs: Any) -> Any:
    """`shard_map` without its check of which values differ between devices."""
    specs = {"mesh": mesh, "in_specs": in_specs, "out_specs": out_specs}
    if hasattr(jax, "shard_map"):
        return jax.shard_map(function, check_vma=False, **specs)
    module = importlib.import_module("jax.experimental.shard_map")
    return module.shard_map(function, check_rep=False, **specs)


def allow_in_shard_map(primitive: Any) -> None:
    """Tells older JAX that a primitive's results vary wherever one of its operands does."""
    if not hasattr(jax, "shard_map"):
        module = importlib.import_module("jax.experimental.shard_map")
        module.register_standard_rewrite(primitive)
        module.register_standard_check(primitive)


def register_batching(primitive: Any, rule: Callable[..., tuple[object, object]]) -> None:
    """`rule(operands, axes, **params)` gives results and their axes. Some axis is not None."""

    def batched(_: object, operands: Any, axes: Any, **params: object) -> tuple[object, object]:
        if any(axis is not None for axis in axes):
            return rule(operands, axes, **params)
        results = primitive.bind(*operands, **params)
        return results, [None] * len(results) if primitive.multiple_results else None

    if hasattr(batching, "fancy_primitive_batchers"):
        batching.fancy_primitive_batchers[primitive] = batched
    else:
        batching.primitive_batchers[primitive] = rule


def register_pruning(primitive: Any, rule: Callable[[list[bool], Any], Any]) -> None:
    """`rule(used results, equation)` gives the operands in use, and the equation that is left."""

    def pruned(used: list[bool], *rest: Any) -> Any:
        return rule(used, next(item for item in rest if hasattr(item, "outvars")))

    partial_eval.dce_rules[primitive] = pruned


def type_of(value: Any) -> Any:
    return (getattr(jax, "typeof", None) or jax.core.get_aval)(value)  # type: ignore[attr-defined]


def varying_axes(value: Any) -> frozenset[Any]:
    """The axes of an enclosing `shard_map` along which `value` differs, where JAX tracks them."""
    if not isinstance(value, jax.core.Tracer):
        return frozenset()
    manual = getattr(value.aval, "manual_axis_type", None)
    return frozenset(manual.varying if manual else getattr(value.aval, "vma", ()))


def vary(value: Any, axes: frozenset[Any]) -> Any:
    """Marks `value` as differing along `axes`. Does nothing outside a `shard_map`."""
    missing = tuple(axes - varying_axes(value))
    if not missing or not is_per_device():
        return value
    if hasattr(jax.lax, "pcast"):
        return jax.lax.pcast(value, missing, to="varying")
    return jax.lax.pvary(value, missing)  # type: ignore[attr-defined]


def vary_together(tree: Any, others: Any = ()) -> Any:
    """Marks every array in `tree` as differing wherever one of them, or one of `others`, does."""
    axes = frozenset().union(*map(varying_axes, jax.tree.leaves((tree, others))))
    return jax.tree.map(lambda value: vary(value, axes), tree)


def shaped_array(shape: tuple[int, ...], dtype: Any, varying: frozenset[Any]) -> Any:
    aval: Any = jax.core.ShapedArray(shape, dtype)
    if not varying:
        return aval
    mesh = jax.sharding.get_abstract_mesh()
    aval = aval.update(sharding=jax.sharding.NamedSharding(mesh, jax.P(*[None] * len(shape))))
    if hasattr(aval, "manual_axis_type"):
        return aval.update(manual_axis_type=aval.manual_axis_type.update(varying=varying))
    return aval.update(vma=varying)


def is_per_device() -> bool:
    """Whether the caller is inside `pmap` or `shard_map`."""
    if hasattr(jax.sharding, "get_abstract_mesh") and jax.sharding.get_abstract_mesh().manual_axes:
        return True
    if hasattr(jax, "set_mesh"):
        return False
    return bool(jax.core.nonempty_axis_env_DO_NOT_USE())  # type: ignore[attr-defined]


def has_ambient_mesh() -> bool:
    """Whether the caller is under `jax.set_mesh`, or inside a `shard_map`."""
    return hasattr(jax, "set_mesh") and not jax.sharding.get_abstract_mesh().empty


def ambient_mesh() -> Any:
    """The devices of `jax.set_mesh`, or None. Not to be asked under a transform."""
    with contextlib.suppress(ValueError):
        if has_ambient_mesh() and not (mesh := jax.sharding.get_mesh()).empty:
            return mesh
    return None


def explicit_mesh(values: Any) -> Any:
    """The mesh whose shardings are part of the types of `values` or of new arrays, if any."""
    if not hasattr(jax, "set_mesh") or is_per_device():
        return None
    meshes = [jax.sharding.get_abstract_mesh(), *(type_of(x).sharding.mesh for x in values)]
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def in_like_shard_map(function: Any) -> Any:
    """`function` inside a `shard_map` like the caller's, to be run once outside of that.

    Returns None if this process has too few devices to make one.
    """
    outer = jax.sharding.get_abstract_mesh()
    local = jax.local_devices(backend=getattr(outer.abstract_device, "platform", None))
    if outer.size > len(local):
        return None
    devices = np.reshape(local[: outer.size], outer.axis_sizes)
    mesh, axes = jax.sharding.Mesh(devices, outer.axis_names), frozenset(outer.manual_axes)
    specs: Any = {"in_specs": jax.P(), "out_specs": jax.P(tuple(axes))}

    def stacked(*args: Any) -> Any:
        return jax.tree.map(lambda x: vary(x[None], axes), function(*args))

    mapped = jax.shard_map(stacked, mesh=mesh, axis_names=axes, **specs)
    return lambda *args: jax.tree.map(lambda x: x[0], mapped(*args))


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Leaves every enclosing trace and mesh, so that programs can be compiled and run."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.core.eval_context())
        stack.enter_context(jax.disable_jit(False))
        if has_ambient_mesh():
            with contextlib.suppress(ValueError):  # Refused while an axis name is bound.
                stack.enter_context(jax.set_mesh(None))
            stack.enter_context(jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())))
        yield


def is_tracing() -> bool:
    """Whether the caller is under any transform, whose tracers a closure might then hold."""
    state: Any = getattr(jax.extend.core, "get_opaque_trace_state", None)
    state = state or functools.partial(jax.core.get_opaque_trace_state, "flax")  # type: ignore[attr-defined]
    current = state()
    with jax.core.eval_context():
        return bool(current != state())


def tracing_context() -> tuple[Any, ...]:
    """The settings under which one function traces to different programs."""
    config: Any = jax.config
    return config.jax_enable_x64, config.jax_default_matmul_precision, is_per_device()


def is_exported(context: Any) -> bool:
    """Whether a lowering rule, given its `context`, is being run by `jax.export`."""
    return bool(context.module_context.lowering_parameters.for_export)


def bind(primitive: Any, operands: Any, params: dict[str, Any]) -> list[Any]:
    """The results of one equation of a jaxpr."""
    found = primitive.get_bind_params(params)
    functions, params = found if isinstance(found, tuple) else ((), found)
    results = primitive.bind(*functions, *operands, **params)
    return list(results) if primitive.multiple_results else [results]


@contextlib.contextmanager
def lowering_in_x64(context: Any) -> Iterator[Any]:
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


def on_device(device: Any) -> Any:
    """The sharding of an array that lies whole on one device."""
    make = getattr(jax.sharding, "make_single_device_sharding", None)
    return (make or jax.sharding.SingleDeviceSharding)(device)
