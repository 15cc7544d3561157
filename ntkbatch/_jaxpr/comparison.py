"""Whether two jaxprs compute the same function, or would if their arrays had the same sizes."""

import hashlib
import itertools
from collections.abc import Hashable, Iterator, Sequence

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal
from jax.interpreters import partial_eval

from ntkbatch._core import compat
from ntkbatch._jaxpr import equations, links

_COUNTER = itertools.count()
# The parameters of primitives that have nothing to do with the number of examples.
_SETTINGS = (
    *("fft_lengths", "k", "length", "lhs_dilation", "new_dtype", "padding", "reverse"),
    *("rhs_dilation", "sizes", "window_dimensions", "window_strides", "y"),
)
_SLICING = "start_indices", "strides"


def live(closed: ClosedJaxpr) -> Jaxpr:
    """Without the equations that no result needs."""
    wanted = [True] * len(closed.out_avals)
    return partial_eval.dce_jaxpr(closed.jaxpr, wanted, instantiate=True)[0]


def digest(closed: ClosedJaxpr, names: Sequence[object] | None = None) -> list[str]:
    """Equal for jaxprs with equal results, when arguments of the same name are equal.

    Of a function with its own derivative only the value counts.
    """
    return _digest(closed.jaxpr, closed.consts, names)


def _digest(jaxpr: Jaxpr, consts: Sequence[object], names: Sequence[object] | None) -> list[str]:
    def rule(eqn: JaxprEqn, operands: list[str]) -> list[str]:
        if eqn.primitive.name in equations.CALLS | equations.CUSTOM_CALLS:
            return _digest(*equations.inner_jaxpr(eqn.params), operands)
        params = {name: _parameter(value) for name, value in eqn.params.items()}
        text = _hashed(repr((eqn.primitive.name, operands, params)).encode())
        return [f"{text} {index} {var.aval}" for index, var in enumerate(eqn.outvars)]

    operands = list(map(str, range(len(jaxpr.invars)) if names is None else names))
    values = list(map(_constant, consts))
    return equations.interpret(jaxpr, values, operands, rule, lambda atom: _constant(atom.val))


def _parameter(value: object) -> object:
    if isinstance(value, ClosedJaxpr | Jaxpr):
        return _digest(*equations.inner_jaxpr({"jaxpr": value}), None)
    if type(value) in (tuple, list):
        return list(map(_parameter, value))  # type: ignore[call-overload]
    if isinstance(value, np.ndarray | jax.Array):
        return _constant(value)
    # The text of an object that is known by its identity may be that of another.
    by_identity = type(value).__hash__ is object.__hash__ and not isinstance(value, type | None)
    return _unique() if by_identity else value


def _constant(value: object) -> str:
    if not _is_readable(value):
        return _unique()
    if isinstance(value, jax.Array) and not isinstance(value.dtype, np.dtype):
        with compat.outside_transforms():
            value = jax.random.key_data(value)
    array = np.asarray(value)
    return f"{array.dtype} {array.shape} {_hashed(array.tobytes())}"


def _is_readable(value: object) -> bool:
    return not isinstance(value, jax.core.Tracer) and getattr(value, "is_fully_addressable", True)


def _hashed(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _unique() -> str:
    return f"unknown {next(_COUNTER)}"


def outline(closed: ClosedJaxpr) -> list[Hashable]:
    """The operations of a jaxpr, with their operands and constants, but without its shapes.

    If it differs between two numbers of examples, the function uses the number, as in `x / len(x)`.
    What only rearranges entries is left out, and axes count from the end, since for one example JAX
    and `squeeze` drop the axis of examples.
    """
    return list(_outline(live(closed), closed.consts))


def _outline(jaxpr: Jaxpr, consts: Sequence[object]) -> Iterator[Hashable]:
    yield from map(_value, consts)
    sources: dict[object, Hashable] = {
        var: index for index, var in enumerate((*jaxpr.constvars, *jaxpr.invars))
    }
    steps = itertools.count()

    def read(atoms: Sequence[object]) -> tuple[Hashable, ...]:
        return tuple(_value(x.val) if isinstance(x, Literal) else sources[x] for x in atoms)

    for eqn in jaxpr.eqns:
        name, params = eqn.primitive.name, eqn.params
        if name in links.REARRANGING:
            sources[eqn.outvars[0]] = read(eqn.invars)[0]
        else:
            yield name, read(eqn.invars), tuple(map(params.get, _SETTINGS))
            step = next(steps)
            sources.update((var, (step, index)) for index, var in enumerate(eqn.outvars))
        yield from _edges(eqn)
        if name in links.MIXING:
            # A sum over a constant array as long as the set is its size by another name.
            shape = equations.shapes_of(eqn.invars)[0]
            yield tuple((a - len(shape), shape[a]) for a in links.mixed_axes(name, params))
        for inner in equations.inner_jaxprs(params):
            yield from _outline(*inner)
    yield read(jaxpr.outvars)


def _edges(eqn: JaxprEqn) -> list[Hashable]:
    """Where it cuts or pads the axes that it does not leave whole."""
    name, params = eqn.primitive.name, eqn.params
    if name == "pad":
        return [config for config in params["padding_config"] if any(config)]
    if name not in ("slice", "dynamic_slice"):
        return []
    before, after = (equations.shapes_of(atoms)[0] for atoms in (eqn.invars, eqn.outvars))
    starts, strides = (params.get(key) or (None,) * len(after) for key in _SLICING)
    return [(starts[a], size, strides[a]) for a, size in enumerate(after) if size != before[a]]


def _value(constant: object) -> Hashable:
    return _constant(constant) if _is_readable(constant) else id(constant)
