"""A user's function freed from the explicit mesh of the arrays that it closes over.

Such a mesh spreads from those arrays through the types of all that is computed from them, and JAX
then runs the function on no other devices. So its equations are traced again, on plain types.
"""

import functools
from collections.abc import Callable, Sequence

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var

from ntkbatch._core import compat
from ntkbatch._core.types import AnyArray
from ntkbatch._engine.jobs import transfer
from ntkbatch._jaxpr.equations import inner_jaxprs

_SHARDING_PARAMS = ("sharding", "out_sharding")


def has_mesh(jaxpr: Jaxpr) -> bool:
    """Whether the type of some value in `jaxpr` binds it to the devices of an explicit mesh."""
    shardings = (getattr(var.aval, "sharding", None) for eqn in jaxpr.eqns for var in eqn.outvars)
    if any(getattr(getattr(s, "mesh", None), "explicit_axes", None) for s in shardings):
        return True
    if any(map(compat.keeps_explicit_mesh, jaxpr.eqns)):
        return True
    return any(has_mesh(sub) for eqn in jaxpr.eqns for sub, _ in inner_jaxprs(eqn.params))


def wrap(function: Callable[..., Sequence[AnyArray]]) -> Callable[..., Sequence[AnyArray]]:
    """`function` of arrays alone, which closes over no tracer, for any devices."""

    def freed(*args: AnyArray) -> Sequence[AnyArray]:
        types = [transfer.describe(arg).spec() for arg in args]
        with compat.outside_transforms():  # Inside `shard_map` it could close over no such array.
            closed = jax.make_jaxpr(function)(*types)
        return evaluate(closed.jaxpr, closed.consts, *args)

    return freed


def evaluate(jaxpr: Jaxpr, consts: Sequence[AnyArray], *args: AnyArray) -> Sequence[AnyArray]:
    """`eval_jaxpr`, with results whose types have only the meshes of `args`."""
    if not has_mesh(jaxpr):
        return jax.core.eval_jaxpr(jaxpr, consts, *args)
    variables = (*jaxpr.constvars, *jaxpr.invars)
    values = dict(zip(variables, (*map(_plain, consts), *args), strict=True))

    def read(atoms: Sequence[Var | Literal]) -> Sequence[AnyArray]:
        return [_plain(atom.val) if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        results = operands = read(eqn.invars)
        if eqn.primitive.name in ("jit", "pjit"):
            results = evaluate(eqn.params["jaxpr"].jaxpr, eqn.params["jaxpr"].consts, *operands)
        elif eqn.primitive.name not in ("reshard", "mesh_cast"):
            params = {
                name: None if name in _SHARDING_PARAMS else _retraced(value)
                for name, value in eqn.params.items()
            }
            results = compat.bind(eqn.primitive, operands, params)
        values.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _plain(constant: AnyArray) -> AnyArray:
    if isinstance(constant, jax.core.Tracer) or not isinstance(constant, jax.Array):
        return constant
    if jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key):
        return constant
    return transfer.to_numpy(constant)


def _retraced(param: object) -> object:
    if type(param) is tuple:  # The branches of a `cond`.
        return tuple(map(_retraced, param))
    if not isinstance(param, ClosedJaxpr):
        return param
    types = [
        jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)
        for aval in param.in_avals
    ]
    return jax.make_jaxpr(functools.partial(evaluate, param.jaxpr, param.consts))(*types)
